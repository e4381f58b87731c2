//! Fixtures that the controllers' tests share.

use flyball_api::{
    Kind, OwnerReference,
    kinds::{Phase, Pod, PodView},
};
use flyball_control_loop::Sandbox;
use serde_json::{Value, json};

/// `base`, with `patch` merged into it.
pub fn merged(mut base: Value, patch: Value) -> Value {
    json_patch::merge(&mut base, &patch);
    base
}

/// A workload whose pods are labelled `app=web` and run `image`, with more of its spec in `spec`.
pub fn workload(image: &str, spec: Value) -> Value {
    let selector = json!({"matchLabels": {"app": "web"}});
    json!({"spec": merged(json!({"selector": selector, "template": template(image)}), spec)})
}

pub fn template(image: &str) -> Value {
    json!({"metadata": {"labels": {"app": "web"}}, "spec": {"containers": [{"name": "main", "image": image}]}})
}

/// An `ownerReferences` list that names the `K` as controller.
pub fn owned_by<K: Kind>(sandbox: &Sandbox, name: &str) -> Value {
    json!([OwnerReference::controller(&sandbox.get::<K>(name))])
}

/// What a node reports of a pod. A pod that is on no node yet lands on `n1`.
pub fn report(sandbox: &mut Sandbox, pod: &str, phase: Phase, ready: bool) {
    let node = sandbox.get::<PodView>(pod).spec.node_name.unwrap_or("n1".into());
    let ready = json!({"type": "Ready", "status": if ready { "True" } else { "False" }, "lastTransitionTime": sandbox.now()});
    sandbox.put::<PodView>(
        pod,
        json!({"spec": {"nodeName": node}, "status": {"phase": phase, "conditions": [ready]}}),
    );
}

pub fn pod_names(sandbox: &Sandbox, filter: impl Fn(&PodView) -> bool) -> Vec<String> {
    sandbox
        .list::<PodView>()
        .iter()
        .filter(|pod| filter(pod))
        .map(|pod| pod.metadata.name.to_string())
        .collect()
}

/// The images of the pods that are not being deleted, in the order of the pods' names.
pub fn pod_images(sandbox: &Sandbox) -> String {
    let live = sandbox.list::<Pod>().into_iter().filter(|pod| !pod.metadata.is_deleting());
    live.map(|pod| image_of(&pod)).collect::<Vec<_>>().join(" ")
}

/// Converges while the nodes do their work: deleted pods go, and pending ones start. A pod gets
/// ready unless its image starts with `bad`.
pub fn run_nodes(sandbox: &mut Sandbox) {
    run_nodes_checking(sandbox, |_| {});
}

/// Like [`run_nodes`], and calls `check` each time that the controllers have had their turn.
pub fn run_nodes_checking(sandbox: &mut Sandbox, check: impl Fn(&Sandbox)) {
    loop {
        sandbox.settle();
        check(sandbox);
        let mut pods = sandbox.list::<PodView>().into_iter();
        let Some(pod) = pods.find(|pod| pod.metadata.is_deleting() || pod.status.phase == Phase::Pending)
        else {
            return sandbox.converge();
        };
        let name = &pod.metadata.name;
        if pod.metadata.is_deleting() {
            sandbox.remove::<PodView>(name);
        } else {
            sandbox.put::<PodView>(name, json!({"spec": {"nodeName": crate::daemon_set::node_of(&pod)}}));
            let is_good = !image_of(&sandbox.get(name)).starts_with("bad");
            report(sandbox, name, Phase::Running, is_good);
        }
    }
}

fn image_of(pod: &Pod) -> String {
    pod.spec.containers[0].image.clone().unwrap_or_default()
}
