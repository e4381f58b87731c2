use crate::testing::{assert_invalid_fields, definition_of, patched, row, stored, yaml};

const V2: &str = "{apiVersion: autoscaling/v2, kind: HorizontalPodAutoscaler,
    spec: {scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: a}, maxReplicas: 4}}";
const CPU: &str =
    "{type: Resource, resource: {name: cpu, target: {type: Utilization, averageUtilization: 50}}}";
const OTHERS: &str = "{type: Pods, pods: {metric: {name: m}, target: {type: Value, averageValue: '1'}}},
    {type: Object, object: {describedObject: {kind: A, name: b}, metric: {name: m}, target: {type: AverageValue, averageValue: '2'}}},
    {type: External, external: {metric: {name: m, selector: {matchLabels: {a: b}}}, target: {type: Value, value: '3'}}},
    {type: ContainerResource, containerResource: {name: memory, container: a, target: {type: AverageValue, averageValue: 1Gi}}}";

#[test]
fn both_versions_are_validated_alike() {
    for object in [V2.to_owned(), V2.replace("/v2", "/v1")] {
        assert_eq!(row(&stored(V2)), "one | Deployment/a | cpu: <unknown>/80% | 1 | 4 | 0 | 60m");
        assert_invalid_fields(
            &object,
            &[("spec: {minReplicas: 5}", "spec.maxReplicas")],
            &[("status: {desiredReplicas: -1}", "status.desiredReplicas")],
        );
    }
    assert_invalid_fields(
        V2,
        &[
            ("spec: {scaleTargetRef: {apiVersion: v1}}", "spec.scaleTargetRef.apiVersion"),
            ("spec: {metrics: [{type: Pods}]}", "spec.metrics[0].pods"),
            ("spec: {behavior: {scaleUp: {selectPolicy: Any}}}", "spec.behavior.scaleUp.selectPolicy"),
        ],
        &[],
    );
}

#[test]
fn a_round_trip_through_v1_loses_nothing() {
    let view = definition_of(&yaml(&V2.replace("/v2", "/v1"))).conversion.unwrap();
    let status = "status: {currentReplicas: 2, conditions: [{type: AbleToScale, status: 'True', lastTransitionTime: '2025-01-01T00:00:00Z'}],
        currentMetrics: [{type: Resource, resource: {name: cpu, current: {averageUtilization: 7, averageValue: 7m}}}]}";
    for (metrics, cpu) in [
        (CPU.into(), Some(50)),
        (OTHERS.into(), None),
        (format!("{CPU}, {OTHERS}, {CPU}"), Some(50)),
        (format!("{OTHERS}, {CPU}"), Some(50)),
    ] {
        let spec = format!("spec: {{metrics: [{metrics}], behavior: {{scaleDown: {{selectPolicy: Min}}}}}}");
        let original = patched(&stored(&patched(&yaml(V2), &spec).to_string()), status);
        let mut object = original.clone();
        view.read(&mut object);
        assert_eq!(object["spec"]["targetCPUUtilizationPercentage"].as_i64(), cpu);
        assert_eq!(object["status"]["currentCPUUtilizationPercentage"], 7);
        view.write(&mut object);
        assert_eq!(object, original);
    }
}
