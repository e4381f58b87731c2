use flyball_control_loop::Sandbox;
use serde_json::{Value, json};

use super::*;

const NAME: &str = "kubernetes.io/csi/disks.example^7";

/// Nodes `a` and `b`, and a claim `data` that is bound to a volume with this access mode.
fn cluster(access: &str) -> Sandbox {
    let mut sandbox = Sandbox::new(Attachments);
    for node in ["a", "b"] {
        sandbox.put::<Node>(node, json!({}));
    }
    let csi = json!({"driver": "disks.example", "volumeHandle": "7"});
    let claim = json!({"namespace": "default", "name": "data"});
    sandbox.put::<Volume>("disk", json!({"spec": {"accessModes": [access], "csi": csi, "claimRef": claim}}));
    sandbox.put::<Claim>("data", json!({"spec": {"volumeName": "disk"}}));
    sandbox
}

fn run_pod_on(sandbox: &mut Sandbox, node: &str) {
    let volumes = json!([{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]);
    sandbox.put::<PodView>(node, json!({"spec": {"nodeName": node, "volumes": volumes}}));
}

fn as_attacher(sandbox: &mut Sandbox, node: &str, patch: Value) {
    sandbox.settle();
    let id = VolumeId::of(&sandbox.get("disk")).unwrap();
    sandbox.put::<Attachment>(&id.attachment(node).name, patch);
}

/// The nodes that have an attachment, and then those that list the volume as attached.
fn state(sandbox: &mut Sandbox) -> String {
    sandbox.converge();
    let mut attachments: Vec<_> =
        sandbox.list::<Attachment>().into_iter().map(|it| it.spec.node_name).collect();
    attachments.sort();
    let listing =
        sandbox.list::<Node>().into_iter().filter(|node| attached_to(node).any(|name| name == NAME));
    let listing: Vec<_> = listing.map(|node| node.metadata.name).collect();
    format!("{}|{}", attachments.concat(), listing.concat())
}

/// The volume is mounted on `a`, whose pod is gone, and a pod on `b` waits for it.
fn on_the_move() -> Sandbox {
    let mut sandbox = cluster("ReadWriteOnce");
    run_pod_on(&mut sandbox, "a");
    assert_eq!(state(&mut sandbox), "a|");
    as_attacher(&mut sandbox, "a", json!({"status": {"attached": true}}));
    sandbox.put::<Node>("a", json!({"status": {"volumesInUse": [NAME]}}));
    sandbox.remove::<PodView>("a");
    run_pod_on(&mut sandbox, "b");
    assert_eq!(state(&mut sandbox), "a|a");
    sandbox
}

#[test]
fn a_volume_moves_only_once_it_is_unmounted_and_detached() {
    let mut sandbox = on_the_move();
    assert!(sandbox.events().concat().contains("Multi-Attach error"));
    as_attacher(&mut sandbox, "a", json!({"metadata": {"finalizers": ["attacher"]}}));
    sandbox.put::<Node>("a", json!({"status": {"volumesInUse": []}}));
    assert_eq!(state(&mut sandbox), "a|");
    as_attacher(&mut sandbox, "a", json!({"metadata": {"finalizers": []}}));
    assert_eq!(state(&mut sandbox), "b|");
}

#[test]
fn a_node_that_is_gone_or_switched_off_holds_nothing() {
    let mut sandbox = on_the_move();
    sandbox.remove::<Node>("a");
    assert_eq!(state(&mut sandbox), "b|");

    let mut sandbox = on_the_move();
    sandbox.put::<Node>(
        "a",
        json!({"spec": {"taints": [{"key": Taint::OUT_OF_SERVICE, "effect": "NoExecute"}]}}),
    );
    assert_eq!(state(&mut sandbox), "b|");
}

#[test]
fn nothing_is_detached_unless_the_node_was_told_first() {
    let mut sandbox = on_the_move();
    sandbox.forbid(|write| write.subresource == "status");
    sandbox.put::<Node>("a", json!({"status": {"volumesInUse": []}}));
    sandbox.settle();
    assert_eq!(sandbox.list::<Attachment>()[0].spec.node_name, "a");
}

#[test]
fn the_access_mode_and_the_driver_decide_how_many_nodes_get_it() {
    for (access, attaches, expected) in
        [("ReadWriteOnce", true, "a|"), ("ReadWriteMany", true, "ab|"), ("ReadWriteMany", false, "|")]
    {
        let mut sandbox = cluster(access);
        sandbox.put::<CsiDriver>("disks.example", json!({"spec": {"attachRequired": attaches}}));
        run_pod_on(&mut sandbox, "a");
        run_pod_on(&mut sandbox, "b");
        assert_eq!(state(&mut sandbox), expected);
    }
}

#[test]
fn a_pod_hears_of_a_failed_attachment_and_needs_none_once_it_has_finished() {
    let mut sandbox = cluster("ReadWriteOnce");
    run_pod_on(&mut sandbox, "a");
    as_attacher(&mut sandbox, "a", json!({"status": {"attachError": {"message": "no slot"}}}));
    assert_eq!(state(&mut sandbox), "a|");
    assert!(sandbox.events().concat().contains("no slot"));
    sandbox.put::<PodView>("a", json!({"status": {"phase": "Succeeded"}}));
    assert_eq!(state(&mut sandbox), "|");
}
