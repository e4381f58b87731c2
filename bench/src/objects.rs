//! The workloads of the simulated clusters. Their pod is the one that the comparison with Kubernetes uses.

use serde_json::{Value, json};

pub const NAMESPACE: &str = "default";
const PODS_PER_DEPLOYMENT: u32 = 100;

/// Deployments that have this many pods between them.
pub fn deployments(pods: u32) -> impl Iterator<Item = Value> {
    (0..pods.div_ceil(PODS_PER_DEPLOYMENT)).map(move |index| {
        deployment(&format!("web-{index}"), PODS_PER_DEPLOYMENT.min(pods - index * PODS_PER_DEPLOYMENT))
    })
}

pub fn deployment(name: &str, replicas: u32) -> Value {
    workload("Deployment", name, replicas)
}

pub fn replica_set(name: &str, replicas: u32) -> Value {
    workload("ReplicaSet", name, replicas)
}

/// The spec of a workload's pods.
pub fn template(workload: &mut Value) -> &mut Value {
    &mut workload["spec"]["template"]["spec"]
}

pub fn pod_spec() -> Value {
    include_str!("../pod.json").parse().expect("pod.json is JSON")
}

fn workload(kind: &str, name: &str, replicas: u32) -> Value {
    let labels = json!({"app": name});
    let template = json!({"metadata": {"labels": labels}, "spec": pod_spec()});
    json!({
        "apiVersion": "apps/v1",
        "kind": kind,
        "metadata": {"name": name},
        "spec": {"replicas": replicas, "selector": {"matchLabels": labels}, "template": template},
    })
}
