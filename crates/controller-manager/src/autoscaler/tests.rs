use expect_test::expect;
use flyball_api::kinds::{Deployment, PodMetrics};
use flyball_control_loop::Sandbox;
use serde_json::Value;

use super::*;
use crate::testing::{merged, template, workload};

fn utilization(resource: &str, percent: i32) -> Value {
    json!({"type": "Resource", "resource": {"name": resource, "target": {"type": "Utilization", "averageUtilization": percent}}})
}

fn at_once() -> Value {
    let rules = json!({"stabilizationWindowSeconds": 0, "policies": [{"type": "Pods", "value": 100, "periodSeconds": 1}]});
    json!({"behavior": {"scaleUp": rules, "scaleDown": rules}})
}

/// An autoscaler that holds CPU at 50%, of a Deployment whose pods request 100m and 100Mi.
fn autoscaled(replicas: i32, spec: Value) -> Sandbox {
    let mut sandbox = Sandbox::new(Autoscalers::every(15));
    sandbox.advance(1000);
    sandbox.put::<Deployment>("web", workload("v1", json!({"replicas": replicas})));
    let target = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": "web"});
    let defaults = json!({"scaleTargetRef": target, "minReplicas": 1, "maxReplicas": 50, "metrics": [utilization("cpu", 50)]});
    sandbox.put::<Autoscaler>("web", json!({"spec": merged(defaults, spec)}));
    sandbox
}

/// Each pod is its CPU use, `?` if unmeasured, or `!` and its CPU use if it has never been ready.
fn set_pods(sandbox: &mut Sandbox, pods: &str) {
    for (n, pod) in pods.split(' ').enumerate() {
        let (name, epoch) = (format!("web-{n}"), "1970-01-01T00:00:00Z");
        let ready = json!({"type": "Ready", "status": if pod.starts_with('!') { "False" } else { "True" }, "lastTransitionTime": epoch});
        let container =
            json!({"name": "main", "resources": {"requests": {"cpu": "100m", "memory": "100Mi"}}});
        let fields = json!({"spec": {"containers": [container]}, "status": {"phase": "Running", "startTime": epoch, "conditions": [ready]}});
        sandbox.put::<PodView>(&name, merged(template("v1"), fields));
        if pod != "?" {
            let containers =
                json!([{"name": "main", "usage": {"cpu": pod.trim_start_matches('!'), "memory": "80Mi"}}]);
            sandbox.put::<PodMetrics>(
                &name,
                json!({"timestamp": sandbox.now(), "window": "15s", "containers": containers}),
            );
        }
    }
}

/// The Deployment's size after the next look.
fn look(sandbox: &mut Sandbox) -> i32 {
    sandbox.settle();
    sandbox.advance(15);
    sandbox.get::<Deployment>("web").spec.replicas.unwrap()
}

fn condition(sandbox: &Sandbox, type_: &str) -> Condition {
    sandbox.get::<Autoscaler>("web").status.conditions.get(type_).unwrap().clone()
}

#[test]
fn an_evaluation_queries_then_scales_then_reports() {
    let mut sandbox = autoscaled(2, json!({}));
    set_pods(&mut sandbox, "100m 50m");
    expect![[r#"
        get deployments.apps web/scale
        list pods.metrics.k8s.io app=web
        patch Deployment web/scale: Rescale { to: 3, because: "cpu utilization above target" }
        then patch HorizontalPodAutoscaler web/status: Status
        wait: NextLook
        wake at 1015s"#]]
    .assert_eq(&sandbox.settle());
    assert_eq!(
        sandbox.events(),
        ["web SuccessfulRescale: New size: 3; reason: cpu utilization above target"]
    );
    let status = sandbox.get::<Autoscaler>("web").status;
    assert_eq!(status.current_metrics[0].resource.as_ref().unwrap().current.average_utilization, Some(75));
}

#[test]
fn a_steady_target_is_not_written_to_again() {
    let mut sandbox = autoscaled(2, json!({}));
    set_pods(&mut sandbox, "50m 50m");
    sandbox.converge();
    assert_eq!(condition(&sandbox, SCALING_ACTIVE).reason, "ValidMetricFound");
}

#[test]
fn the_size_follows_usage_with_caution() {
    for (replicas, pods, expected, case) in [
        (2, "100m 100m", 4, "twice the target"),
        (4, "10m 10m 10m 10m", 1, "a fifth of it"),
        (2, "55m 55m", 2, "within the tolerance"),
        (2, "56m 56m", 3, "just outside it"),
        (4, "10m 10m 10m ?", 3, "an unmeasured pod may be busy"),
        (4, "70m 70m ? ?", 4, "or idle"),
        (3, "60m 60m !900m", 3, "a pod that is starting counts as idle"),
        (2, "40m 40m 40m 40m", 2, "usage below the target adds nothing while a rollout surges"),
        (0, "900m", 0, "zero turns autoscaling off"),
        (70, "?", 50, "the bounds need no metrics"),
    ] {
        let mut sandbox = autoscaled(replicas, at_once());
        set_pods(&mut sandbox, pods);
        assert_eq!(look(&mut sandbox), expected, "{case}");
    }
}

#[test]
fn the_most_demanding_metric_wins_and_an_unknown_one_forbids_shrinking() {
    let value = json!({"type": "AverageValue", "averageValue": "20m"});
    let container = json!({"type": "ContainerResource", "containerResource": {"name": "cpu", "container": "main", "target": value}});
    let external = json!({"type": "External", "external": {"metric": {"name": "jobs"}, "target": value}});
    for (metrics, expected, reason) in [
        (json!([utilization("cpu", 80), utilization("memory", 20)]), 8, "ValidMetricFound"),
        (json!([container]), 4, "ValidMetricFound"),
        (json!([utilization("cpu", 10), external]), 8, "ValidMetricFound"),
        (json!([utilization("cpu", 100), external]), 2, "FailedGetExternalMetric"),
        (json!([utilization("example.com/gpu", 50)]), 2, "FailedGetResourceMetric"),
    ] {
        let mut sandbox = autoscaled(2, merged(at_once(), json!({"metrics": metrics})));
        set_pods(&mut sandbox, "40m 40m");
        assert_eq!(
            (look(&mut sandbox), condition(&sandbox, SCALING_ACTIVE).reason.as_str()),
            (expected, reason)
        );
    }
}

#[test]
fn custom_and_external_metrics_come_from_the_preferred_version_of_their_group() {
    let (custom, external) = ("/apis/custom.metrics.k8s.io", "/apis/external.metrics.k8s.io");
    let metric = json!({"name": "Queue_length", "selector": {"matchLabels": {"a": "b"}}});
    let (each, all) =
        (json!({"type": "AverageValue", "averageValue": "10"}), json!({"type": "Value", "value": "20"}));
    let of_object = |api_version, kind, target: &Value| {
        let object = json!({"apiVersion": api_version, "kind": kind, "name": "web"});
        json!({"type": "Object", "object": {"describedObject": object, "metric": metric, "target": target}})
    };
    let outside =
        |target: &Value| json!({"type": "External", "external": {"metric": metric, "target": target}});
    let of_pods = json!({"type": "Pods", "pods": {"metric": metric, "target": each}});
    let pods_path = "pods/%2A/Queue_length?labelSelector=app%3Dweb&metricLabelSelector=a%3Db";
    let object_path = "deployments.apps/web/Queue_length?metricLabelSelector=a%3Db";
    let external_path = "queue_length?labelSelector=a%3Db";
    for (spec, group, path, values, expected) in [
        (&of_pods, custom, pods_path, &["30", "10"][..], Ok(4)),
        (&of_pods, custom, pods_path, &["1"], Ok(2)),
        (&of_object("apps/v1", "Deployment", &all), custom, object_path, &["50"], Ok(5)),
        (&of_object("apps/v1", "Deployment", &each), custom, object_path, &["21"], Ok(2)),
        (&of_object("a.io/v1", "Unheard", &each), custom, object_path, &["50"], Err("FailedGetObjectMetric")),
        (&outside(&each), external, external_path, &["40", "21500m"], Ok(7)),
        (&outside(&each), external, external_path, &["0"], Ok(1)),
        (&outside(&all), external, external_path, &["60"], Ok(6)),
        (&outside(&all), external, external_path, &[], Err("FailedGetExternalMetric")),
        (&outside(&all), external, external_path, &["many"], Err("FailedGetExternalMetric")),
    ] {
        let mut sandbox = autoscaled(2, merged(at_once(), json!({"metrics": [spec]})));
        set_pods(&mut sandbox, "? ?");
        let item = |(n, value)| json!({"describedObject": {"name": format!("web-{n}")}, "value": value});
        let items: Value = values.iter().enumerate().map(item).collect();
        sandbox.serve(group, json!({"preferredVersion": {"version": "v9"}}));
        sandbox.serve(&format!("{group}/v9/namespaces/default/{path}"), json!({"items": items}));
        let (size, active) = (look(&mut sandbox), condition(&sandbox, SCALING_ACTIVE));
        let outcome = if active.is_true() { Ok(size) } else { Err(active.reason.as_str()) };
        assert_eq!(outcome, expected, "{spec} {values:?}: {}", active.message);
    }
}

#[test]
fn shrinking_waits_five_minutes_also_after_a_failover() {
    let mut sandbox = autoscaled(2, json!({}));
    set_pods(&mut sandbox, "1m 1m");
    assert!((0..10).all(|_| look(&mut sandbox) == 2));
    assert_eq!(condition(&sandbox, ABLE_TO_SCALE).reason, "ScaleDownStabilized");
    sandbox.restart();
    assert_eq!((0..).position(|_| look(&mut sandbox) == 1), Some(300 / 15));
}

#[test]
fn policies_pace_the_change() {
    let policies = json!([{"type": "Pods", "value": 3, "periodSeconds": 30}, {"type": "Percent", "value": 50, "periodSeconds": 30}]);
    let rules =
        |select| json!({"stabilizationWindowSeconds": 0, "selectPolicy": select, "policies": policies});
    for (behavior, from, usage, sizes) in [
        (Value::Null, 1, "9", [4, 8, 16, 32, 50]),
        (json!({"scaleUp": rules("Max")}), 4, "9", [7, 7, 11, 11, 17]),
        (json!({"scaleUp": rules("Min")}), 4, "9", [6, 6, 9, 9, 12]),
        (json!({"scaleUp": rules("Disabled")}), 4, "9", [4; 5]),
        (json!({"scaleDown": rules("Max")}), 20, "1m", [10, 10, 5, 5, 2]),
    ] {
        let mut sandbox = autoscaled(from, json!({"behavior": behavior}));
        set_pods(&mut sandbox, usage);
        assert_eq!(sizes.map(|_| look(&mut sandbox)), sizes, "{behavior}");
        assert!(condition(&sandbox, "ScalingLimited").is_true());
    }
}

#[test]
fn a_refused_change_is_reported_and_uses_up_no_allowance() {
    let rules = json!({"policies": [{"type": "Pods", "value": 1, "periodSeconds": 1800}]});
    let mut sandbox = autoscaled(1, json!({"behavior": {"scaleUp": rules}}));
    set_pods(&mut sandbox, "9");
    sandbox.forbid(|write| write.subresource == "scale");
    assert_eq!([look(&mut sandbox), look(&mut sandbox)], [1, 1]);
    assert_eq!(condition(&sandbox, ABLE_TO_SCALE).reason, "FailedUpdateScale");
    sandbox.forbid(|_| false);
    assert_eq!(look(&mut sandbox), 2);
    assert_eq!(condition(&sandbox, ABLE_TO_SCALE).reason, "SucceededRescale");
    assert!(sandbox.get::<Autoscaler>("web").status.last_scale_time.is_some());
}

#[test]
fn a_missing_target_is_a_condition() {
    for target in [json!({"name": "absent"}), json!({"kind": "Unheard"})] {
        let mut sandbox = autoscaled(1, json!({"scaleTargetRef": target}));
        sandbox.converge();
        assert_eq!(condition(&sandbox, ABLE_TO_SCALE).reason, "FailedGetScale");
    }
}

#[test]
fn autoscalers_whose_targets_share_pods_stand_still_until_one_goes() {
    let mut sandbox = autoscaled(1, at_once());
    sandbox.put::<Deployment>("twin", workload("v1", json!({"replicas": 1})));
    let target = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": "twin"});
    sandbox.put::<Autoscaler>("twin", json!({"spec": {"scaleTargetRef": target, "maxReplicas": 9}}));
    look(&mut sandbox);
    set_pods(&mut sandbox, "100m");
    assert_eq!(
        (look(&mut sandbox), condition(&sandbox, SCALING_ACTIVE).reason.as_str()),
        (1, "AmbiguousSelector")
    );
    sandbox.delete::<Autoscaler>("twin");
    assert_eq!(look(&mut sandbox), 2);
}

#[test]
fn a_pod_that_started_under_a_clock_that_was_ahead_warms_up_in_the_usual_time() {
    let mut sandbox = autoscaled(1, at_once());
    set_pods(&mut sandbox, "100m");
    let ahead = "1971-02-05T00:00:00Z";
    let ready = json!({"type": "Ready", "status": "True", "lastTransitionTime": ahead});
    sandbox.put::<PodView>("web-0", json!({"status": {"startTime": ahead, "conditions": [ready]}}));
    assert_eq!(look(&mut sandbox), 1);
    sandbox.advance(300);
    assert_eq!(look(&mut sandbox), 2);
}
