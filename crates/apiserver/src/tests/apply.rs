//! Applies and patches whose outcome depends on a kind's defaults, subresources or versions.

use flyball_api::document;

use super::*;

const DEPLOYMENT: &str = "deployments.apps one";

fn yaml(text: &str) -> Value {
    document::read_yaml(text.as_bytes()).unwrap().value
}

/// Applies the sample of the kind, with the fields of `changes` in place of its own.
async fn apply(cluster: &Cluster, manager: &str, path: &str, changes: &str) -> Outcome {
    fn overlay(base: &mut Value, changes: Value) {
        match changes {
            Value::Object(fields) if base.is_object() => {
                fields.into_iter().for_each(|(name, value)| overlay(&mut base[name], value));
            }
            other => *base = other,
        }
    }
    let mut config = kinds::sample(cluster.target(path).resource.as_str());
    overlay(&mut config, yaml(changes));
    let cluster = cluster.using(|options| options.field_manager = manager.into());
    cluster.patch_as(PatchType::Apply { force: false }, path, config).await
}

/// After `first`, applying `second` gives the spec that it gives by itself.
async fn assert_leaves_nothing(resource: &str, first: &str, second: &str) {
    let cluster = Cluster::start().await;
    let (changed, fresh) = (format!("{resource} changed"), format!("{resource} fresh"));
    apply(&cluster, "me", &changed, first).await.unwrap();
    let expected = apply(&cluster, "me", &fresh, second).await.unwrap();
    for _ in 0..2 {
        let outcome = apply(&cluster, "me", &changed, second).await;
        assert_eq!(
            outcome.map(|it| it["spec"].clone()),
            Ok(expected["spec"].clone()),
            "{first}, then {second}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn defaults_give_way_when_the_variant_changes() {
    let surge = "spec: {strategy: {rollingUpdate: {maxSurge: 1}}}";
    for (resource, first, second) in [
        ("deployments.apps", "{}", "spec: {strategy: {type: Recreate}}"),
        ("deployments.apps", "{}", "spec: {strategy: {type: Recreate, rollingUpdate: null}}"),
        ("deployments.apps", surge, "spec: {strategy: {type: Recreate, rollingUpdate: null}}"),
        ("deployments.apps", "spec: {strategy: {type: Recreate}}", "{}"),
        ("daemonsets.apps", "{}", "spec: {updateStrategy: {type: OnDelete}}"),
        ("statefulsets.apps", "{}", "spec: {updateStrategy: {type: OnDelete}}"),
        ("services", "spec: {clusterIP: None}", "spec: {clusterIP: None, selector: {a: b}}"),
        ("services", "spec: {type: LoadBalancer}", "spec: {type: ExternalName, externalName: a.b}"),
    ] {
        assert_leaves_nothing(resource, first, second).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_pod_template_keeps_nothing_of_an_earlier_variant() {
    let container = |fields: &str| format!("containers: [{{name: a, image: b, {fields}}}]");
    let probed = container("livenessProbe: {httpGet: {port: 80}}");
    for (first, second) in [
        ("volumes: [{name: a}]", "volumes: [{name: a, configMap: {name: b}}]"),
        ("volumes: [{name: a, secret: {secretName: b}}]", "volumes: [{name: a, secret: null, emptyDir: {}}]"),
        ("serviceAccountName: a", ""),
        ("serviceAccount: a", "serviceAccount: b"),
        (&probed, &container("livenessProbe: {tcpSocket: {port: 80}}")),
        (&probed, &container("livenessProbe: {httpGet: null, tcpSocket: {port: 80}}")),
        (&probed, &container("livenessProbe: null")),
        (&container("securityContext: {runAsUser: 1}"), &container("securityContext: null")),
    ] {
        let [first, second] = [first, second].map(|spec| format!("spec: {{template: {{spec: {{{spec}}}}}}}"));
        assert_leaves_nothing("deployments.apps", &first, &second).await;
        let [first, second] = [first, second].map(|job| format!("spec: {{jobTemplate: {{{job}}}}}"));
        assert_leaves_nothing("cronjobs.batch", &first, &second).await;
    }
}

#[tokio::test(start_paused = true)]
async fn only_what_nobody_owns_gives_way() {
    let cluster = Cluster::start().await;
    let recreate = "spec: {strategy: {type: Recreate}}";
    apply(&cluster, "other", DEPLOYMENT, "spec: {strategy: {rollingUpdate: {maxSurge: 1}}}").await.unwrap();
    assert_eq!(refusal(apply(&cluster, "me", DEPLOYMENT, recreate).await), ErrorReason::Invalid);
    assert_eq!(refusal(cluster.patch(DEPLOYMENT, yaml(recreate)).await), ErrorReason::Invalid);

    apply(&cluster, "other", DEPLOYMENT, "{}").await.unwrap();
    let both = "spec: {strategy: {type: Recreate, rollingUpdate: {maxSurge: 2}}}";
    assert_eq!(refusal(apply(&cluster, "me", DEPLOYMENT, both).await), ErrorReason::Invalid);
    assert_eq!(refusal(cluster.patch(DEPLOYMENT, yaml(both)).await), ErrorReason::Invalid);
    let patched = cluster.patch(DEPLOYMENT, yaml(recreate)).await.unwrap();
    assert_eq!(patched["spec"]["strategy"], json!({"type": "Recreate"}));
}

#[tokio::test(start_paused = true)]
async fn a_replace_keeps_what_it_states() {
    let cluster = Cluster::start().await;
    let named = "spec: {template: {spec: {serviceAccountName: a}}}";
    let mut object = apply(&cluster, "me", DEPLOYMENT, named).await.unwrap();
    object["spec"]["template"]["spec"].as_object_mut().unwrap().remove("serviceAccountName");
    let replaced = cluster.replace(DEPLOYMENT, object).await.unwrap();
    assert_eq!(replaced["spec"]["template"]["spec"]["serviceAccountName"], "a");
}

#[tokio::test(start_paused = true)]
async fn dropping_the_deprecated_spelling_keeps_the_service_account() {
    let cluster = Cluster::start().await;
    apply(&cluster, "me", DEPLOYMENT, "spec: {template: {spec: {serviceAccount: a}}}").await.unwrap();
    let respelt = yaml("spec: {template: {spec: {serviceAccount: null, serviceAccountName: a}}}");
    let patched = cluster.patch(DEPLOYMENT, respelt).await.unwrap();
    assert_eq!(patched["spec"]["template"]["spec"]["serviceAccountName"], "a");
}

#[tokio::test(start_paused = true)]
async fn a_network_policy_that_gains_egress_rules_keeps_its_types() {
    let cluster = Cluster::start().await;
    let policy = "networkpolicies.networking.k8s.io one";
    apply(&cluster, "me", policy, "spec: {ingress: [{}]}").await.unwrap();
    let widened = apply(&cluster, "me", policy, "spec: {ingress: [{}], egress: [{}]}").await.unwrap();
    assert_eq!(widened["spec"]["policyTypes"], json!(["Ingress"]));
}

#[tokio::test(start_paused = true)]
async fn a_network_policy_without_its_last_egress_rule_still_covers_egress() {
    let cluster = Cluster::start().await;
    let policy = "networkpolicies.networking.k8s.io one";
    apply(&cluster, "me", policy, "spec: {egress: [{}]}").await.unwrap();
    let emptied = apply(&cluster, "me", policy, "spec: {egress: []}").await.unwrap();
    assert_eq!(emptied["spec"]["policyTypes"], json!(["Ingress", "Egress"]));
}

#[tokio::test(start_paused = true)]
async fn a_patch_of_scale_may_name_the_parent() {
    let cluster = Cluster::start().await;
    apply(&cluster, "me", DEPLOYMENT, "{}").await.unwrap();
    let scale = format!("{DEPLOYMENT} scale");
    for (how, patch, replicas) in [
        (PatchType::Strategic, "{kind: Deployment, spec: {replicas: 2}}", 2),
        (PatchType::Merge, "{apiVersion: apps/v1, kind: Deployment, spec: {replicas: 3}}", 3),
    ] {
        cluster.patch_as(how, &scale, yaml(patch)).await.unwrap();
        let scaled = cluster.get(DEPLOYMENT).await.unwrap();
        assert_eq!((&scaled["kind"], &scaled["spec"]["replicas"]), (&json!("Deployment"), &json!(replicas)));
    }
    let misspelt = cluster.patch_as(PatchType::Apply { force: true }, &scale, yaml("spec: {replica: 4}"));
    assert_eq!(refusal(misspelt.await), ErrorReason::BadRequest);
}

#[tokio::test(start_paused = true)]
async fn managers_of_different_versions_conflict() {
    let cluster = Cluster::start().await;
    let [v1, v2] = ["v1", "v2"].map(|version| format!("horizontalpodautoscalers.autoscaling@{version} one"));
    let cpu = |percent: u8| {
        let target = format!("{{type: Utilization, averageUtilization: {percent}}}");
        format!("spec: {{metrics: [{{type: Resource, resource: {{name: cpu, target: {target}}}}}]}}")
    };
    apply(&cluster, "old", &v1, "spec: {targetCPUUtilizationPercentage: 50}").await.unwrap();
    let refused = apply(&cluster, "new", &v2, &cpu(60)).await.unwrap_err();
    assert!(refused.message.ends_with(r#""old": .spec.targetCPUUtilizationPercentage"#), "{refused}");

    apply(&cluster, "new", &v2, &cpu(50)).await.unwrap();
    let lower = "spec: {targetCPUUtilizationPercentage: 40}";
    let refused = apply(&cluster, "old", &v1, lower).await.unwrap_err();
    assert!(refused.message.ends_with(r#""new": .spec.metrics"#), "{refused}");
    let forced = cluster.patch_as(PatchType::Apply { force: true }, &v1, yaml(lower)).await.unwrap();
    assert!(!forced["metadata"]["managedFields"].to_string().contains("f:metrics"), "{forced}");
}

#[tokio::test(start_paused = true)]
async fn a_field_that_is_dropped_while_the_version_changes_is_removed() {
    let [v1, v2] = ["v1", "v2"].map(|version| format!("horizontalpodautoscalers.autoscaling@{version} one"));
    let cpu_target = |autoscaler: &Value| {
        autoscaler["spec"]["metrics"][0]["resource"]["target"]["averageUtilization"].clone()
    };
    let half = "spec: {targetCPUUtilizationPercentage: 50}";
    let half_in_v2 = "spec: {metrics: [{type: Resource, resource: {name: cpu, target: {type: Utilization, averageUtilization: 50}}}]}";
    // Each case has the applies of other managers, what the manager applies in v2, and the target that results.
    for (others, second, percent) in [
        (vec![], "{}", 80),
        (vec![], half_in_v2, 50),
        (vec![(&v1, half)], "{}", 50),
        (vec![(&v2, half_in_v2)], "{}", 50),
    ] {
        let cluster = Cluster::start().await;
        apply(&cluster, "me", &v1, half).await.unwrap();
        for (path, config) in &others {
            apply(&cluster, "other", path, config).await.unwrap();
        }
        let moved = apply(&cluster, "me", &v2, second).await.unwrap();
        assert_eq!(cpu_target(&moved), percent, "{others:?} {second}");
    }

    let cluster = Cluster::start().await;
    apply(&cluster, "me", &v2, "spec: {behavior: {scaleUp: {stabilizationWindowSeconds: 5}}}").await.unwrap();
    apply(&cluster, "me", &v1, half).await.unwrap();
    let moved = cluster.get(&v2).await.unwrap();
    assert_eq!((&moved["spec"]["behavior"], cpu_target(&moved)), (&Value::Null, json!(50)));
}
