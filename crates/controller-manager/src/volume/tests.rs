use flyball_api::{
    kinds::{
        ClaimPhase, Node, PersistentVolume as Volume, PersistentVolumeClaim as Claim, PodView, StorageClass,
        VolumePhase,
    },
    volumes::{LOCAL_FOLDER, LOCAL_PROVISIONER, LOCAL_ROOT, SELECTED_NODE, SIMULATED_ROOT},
};
use flyball_control_loop::Sandbox;
use serde_json::{Value, json};

use super::*;
use crate::testing::merged;

fn storage() -> Sandbox {
    let mut sandbox = Sandbox::new(Claims::default()).and(Volumes).and(EphemeralClaims);
    let class = json!({"provisioner": LOCAL_PROVISIONER, "volumeBindingMode": "WaitForFirstConsumer", "reclaimPolicy": "Delete"});
    sandbox.put::<StorageClass>("local", class);
    sandbox.put::<Node>("n1", json!({"metadata": {"annotations": {"flyball/volume-root": "/srv"}}}));
    sandbox
}

fn offer(sandbox: &mut Sandbox, name: &str, size: &str, spec: Value) {
    let spec =
        merged(json!({"capacity": {"storage": size}, "persistentVolumeReclaimPolicy": "Retain"}), spec);
    sandbox.put::<Volume>(
        name,
        json!({"metadata": {"finalizers": ["kubernetes.io/pv-protection"]}, "spec": spec}),
    );
    sandbox.settle();
}

fn claim(sandbox: &mut Sandbox, name: &str, spec: Value) {
    let spec = merged(json!({"resources": {"requests": {"storage": "2Gi"}}}), spec);
    sandbox.put::<Claim>(
        name,
        json!({"metadata": {"finalizers": ["kubernetes.io/pvc-protection"]}, "spec": spec}),
    );
}

fn bindings(sandbox: &mut Sandbox) -> String {
    sandbox.settle();
    let bound = sandbox.list::<Claim>().into_iter().filter(|claim| claim.status.phase == ClaimPhase::Bound);
    let bindings: Vec<_> =
        bound.map(|claim| format!("{}={}", claim.metadata.name, claim.volume().unwrap())).collect();
    sandbox.converge();
    bindings.join(" ")
}

/// A claim `data` of the class `local`, for which the scheduler has chosen `node`. Returns its volume's name.
fn provisioned(sandbox: &mut Sandbox, node: &str) -> String {
    claim(sandbox, "data", json!({"storageClassName": "local"}));
    assert_eq!(bindings(sandbox), "");
    let uid = sandbox.put::<Claim>("data", json!({"metadata": {"annotations": {SELECTED_NODE: node}}}));
    sandbox.converge();
    format!("pvc-{uid}")
}

#[test]
fn each_claim_gets_the_smallest_volume_that_is_left() {
    let mut sandbox = storage();
    for (name, size) in [("huge", "9Gi"), ("snug", "3Gi"), ("tiny", "1Gi")] {
        offer(&mut sandbox, name, size, json!({}));
    }
    ["a", "b", "c"].into_iter().for_each(|name| claim(&mut sandbox, name, json!({})));
    assert_eq!(bindings(&mut sandbox), "a=snug b=huge");
    assert_eq!(sandbox.get::<Claim>("a").status.capacity.amount("storage").to_string(), "3Gi");
    offer(&mut sandbox, "late", "2Gi", json!({}));
    assert_eq!(bindings(&mut sandbox), "a=snug b=huge c=late");
}

#[test]
fn a_binding_can_be_arranged_from_either_side() {
    let mut sandbox = storage();
    offer(&mut sandbox, "reserved", "2Gi", json!({"claimRef": {"namespace": "default", "name": "expected"}}));
    offer(&mut sandbox, "wanted", "9Gi", json!({}));
    claim(&mut sandbox, "choosy", json!({"volumeName": "wanted"}));
    claim(&mut sandbox, "rival", json!({"volumeName": "wanted"}));
    claim(&mut sandbox, "stranger", json!({}));
    claim(&mut sandbox, "expected", json!({}));
    assert_eq!(bindings(&mut sandbox), "choosy=wanted expected=reserved");
}

#[test]
fn a_new_leader_finishes_a_binding_that_was_cut_short() {
    let mut sandbox = storage();
    offer(&mut sandbox, "first", "3Gi", json!({}));
    claim(&mut sandbox, "data", json!({}));
    sandbox.forbid(|write| write.resource.kind == "PersistentVolumeClaim");
    offer(&mut sandbox, "larger", "4Gi", json!({}));
    offer(&mut sandbox, "snugger", "2Gi", json!({}));
    sandbox.forbid(|_| false);
    sandbox.restart();
    assert_eq!(bindings(&mut sandbox), "data=first");
}

#[test]
fn a_released_volume_keeps_its_data_and_is_not_given_to_a_new_claim_of_the_same_name() {
    for (policy, phase) in [("Retain", VolumePhase::Released), ("Delete", VolumePhase::Failed)] {
        let mut sandbox = storage();
        offer(&mut sandbox, "disk", "2Gi", json!({"persistentVolumeReclaimPolicy": policy}));
        claim(&mut sandbox, "data", json!({}));
        sandbox.settle();
        sandbox.delete::<Claim>("data");
        sandbox.settle();
        claim(&mut sandbox, "data", json!({}));
        assert_eq!(
            (bindings(&mut sandbox).as_str(), sandbox.get::<Volume>("disk").status.phase),
            ("", phase)
        );
    }
}

#[test]
fn a_local_volume_is_made_on_the_selected_node_and_goes_with_its_claim() {
    let mut sandbox = storage();
    let name = provisioned(&mut sandbox, "n1");
    assert_eq!(bindings(&mut sandbox), format!("data={name}"));
    assert_eq!(sandbox.get::<Volume>(&name).spec.local.unwrap().path, format!("/srv/{name}"));
    sandbox.delete::<Claim>("data");
    sandbox.converge();
    assert_awaits_its_agent(&sandbox, &name);
}

fn assert_awaits_its_agent(sandbox: &Sandbox, volume: &str) {
    let meta = sandbox.get::<Volume>(volume).metadata;
    assert!(meta.is_deleting() && meta.finalizers == [LOCAL_FOLDER], "{meta:?}");
}

#[test]
fn a_local_volume_waits_for_no_agent_if_it_is_retained_or_its_node_keeps_no_folders() {
    let excuses: [fn(&mut Sandbox, &str); 3] = [
        |sandbox, name| {
            _ = sandbox.put::<Volume>(name, json!({"spec": {"persistentVolumeReclaimPolicy": "Retain"}}))
        },
        |sandbox, _| {
            _ = sandbox.put::<Node>("n1", json!({"metadata": {"annotations": {LOCAL_ROOT: SIMULATED_ROOT}}}))
        },
        |sandbox, _| sandbox.remove::<Node>("n1"),
    ];
    for excuse in excuses {
        let mut sandbox = storage();
        let name = provisioned(&mut sandbox, "n1");
        sandbox.delete::<Claim>("data");
        sandbox.converge();
        excuse(&mut sandbox, &name);
        sandbox.converge();
        assert!(sandbox.list::<Volume>().is_empty());
    }
}

#[test]
fn a_claim_whose_selected_node_is_gone_is_handed_back_to_the_scheduler() {
    let mut sandbox = storage();
    provisioned(&mut sandbox, "gone");
    assert_eq!(sandbox.get::<Claim>("data").metadata.annotation(SELECTED_NODE), None);
}

#[test]
fn a_volume_deleted_before_its_claim_lasts_while_in_use_and_is_then_reclaimed() {
    let mut sandbox = storage();
    let name = provisioned(&mut sandbox, "n1");
    let mut finalizers = sandbox.get::<Volume>(&name).metadata.finalizers;
    finalizers.push("kubernetes.io/pv-protection".into());
    sandbox.put::<Volume>(&name, json!({"metadata": {"finalizers": finalizers}}));
    sandbox.put::<PodView>(
        "user",
        json!({"spec": {"nodeName": "n1", "volumes": [{"persistentVolumeClaim": {"claimName": "data"}}]}}),
    );
    sandbox.delete::<Volume>(&name);
    sandbox.delete::<Claim>("data");
    assert_eq!(bindings(&mut sandbox), format!("data={name}"));
    sandbox.remove::<PodView>("user");
    sandbox.settle();
    assert!(sandbox.list::<Claim>().is_empty());
    assert_awaits_its_agent(&sandbox, &name);
}

#[test]
fn a_volume_deleted_halfway_through_a_binding_goes() {
    let mut sandbox = storage();
    claim(&mut sandbox, "data", json!({"storageClassName": "static"}));
    let uid = sandbox.get::<Claim>("data").metadata.uid;
    let spec = json!({"storageClassName": "static", "claimRef": {"namespace": "default", "name": "data", "uid": uid}});
    let metadata = json!({"finalizers": ["kubernetes.io/pv-protection"]});
    sandbox.put::<Volume>("half", json!({"metadata": metadata, "spec": spec}));
    sandbox.delete::<Volume>("half");
    assert_eq!(bindings(&mut sandbox), "");
    assert!(sandbox.list::<Volume>().is_empty());
}

#[test]
fn a_claim_whose_volume_vanishes_is_lost() {
    let mut sandbox = storage();
    let name = provisioned(&mut sandbox, "n1");
    sandbox.remove::<Volume>(&name);
    sandbox.settle();
    assert_eq!(sandbox.get::<Claim>("data").status.phase, ClaimPhase::Lost);
}

#[test]
fn a_waiting_claim_takes_a_new_default_class_and_is_put_to_its_provisioner() {
    let mut sandbox = storage();
    claim(&mut sandbox, "data", json!({}));
    sandbox.settle();
    let default = json!({"annotations": {"storageclass.kubernetes.io/is-default-class": "true"}});
    sandbox.put::<StorageClass>("fast", json!({"metadata": default, "provisioner": "example.com/csi"}));
    sandbox.settle();
    let claim = sandbox.get::<Claim>("data");
    assert_eq!(
        claim.metadata.annotation("volume.kubernetes.io/storage-provisioner"),
        Some("example.com/csi")
    );
}

#[test]
fn an_ephemeral_volume_gets_a_claim_that_its_pod_owns() {
    let mut sandbox = storage();
    let volume = json!({"name": "scratch", "ephemeral": {"volumeClaimTemplate": {"spec": {"storageClassName": "local"}}}});
    sandbox.put::<PodView>("my-pod", json!({"spec": {"volumes": [volume]}}));
    for _ in 0..2 {
        sandbox.settle();
        assert!(
            sandbox
                .get::<Claim>("my-pod-scratch")
                .metadata
                .is_controlled_by(&sandbox.get::<PodView>("my-pod").metadata)
        );
        sandbox.remove::<Claim>("my-pod-scratch");
    }
}

#[test]
fn a_prebound_volume_wins_over_the_claims_class() {
    for (size, expected) in [("2Gi", "data=restored"), ("1Gi", "")] {
        let mut sandbox = storage();
        offer(&mut sandbox, "restored", size, json!({"claimRef": {"namespace": "default", "name": "data"}}));
        claim(&mut sandbox, "data", json!({"storageClassName": "local"}));
        assert_eq!(bindings(&mut sandbox), expected);
    }
}

#[test]
fn a_stopped_pod_that_waits_for_its_ephemeral_claim_does_not_hold_it() {
    let mut sandbox = storage();
    let volume = json!({"name": "scratch", "ephemeral": {"volumeClaimTemplate": {"spec": {}}}});
    let metadata = json!({"finalizers": ["foregroundDeletion"]});
    sandbox
        .put::<PodView>("p", json!({"metadata": metadata, "spec": {"nodeName": "n1", "volumes": [volume]}}));
    sandbox.settle();
    claim(&mut sandbox, "p-scratch", json!({}));
    sandbox.delete::<PodView>("p");
    sandbox.delete::<Claim>("p-scratch");
    sandbox.settle();
    assert!(sandbox.find::<Claim>("p-scratch").is_some());

    sandbox.put::<PodView>("p", json!({"metadata": {"deletionGracePeriodSeconds": 0}}));
    sandbox.settle();
    assert!(sandbox.find::<Claim>("p-scratch").is_none());
}

#[test]
fn a_stopped_pod_that_waits_for_its_dependents_holds_no_claim() {
    for (finalizer, is_held) in [("foregroundDeletion", false), ("example.com/other", true)] {
        let mut sandbox = storage();
        claim(&mut sandbox, "data", json!({}));
        let spec = json!({"nodeName": "n1", "volumes": [{"persistentVolumeClaim": {"claimName": "data"}}]});
        sandbox.put::<PodView>("p", json!({"metadata": {"finalizers": [finalizer]}, "spec": spec}));
        sandbox.delete::<PodView>("p");
        sandbox.delete::<Claim>("data");
        sandbox.settle();
        assert!(sandbox.find::<Claim>("data").is_some());

        sandbox.put::<PodView>("p", json!({"metadata": {"deletionGracePeriodSeconds": 0}}));
        sandbox.settle();
        assert_eq!(sandbox.find::<Claim>("data").is_some(), is_held, "{finalizer}");
    }
}
