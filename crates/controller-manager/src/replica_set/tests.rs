use expect_test::expect;
use flyball_api::kinds::{ConfigMap, Namespace, Phase, ReplicaSet, ReplicationController, ResourceQuota};
use flyball_control_loop::Sandbox;
use serde_json::{Value, json};

use super::*;
use crate::testing::{merged, owned_by, pod_names, report, template, workload};

fn sandbox(spec: Value) -> Sandbox {
    let mut sandbox = Sandbox::new(Replicator::<ReplicaSet>::default());
    sandbox.put::<ReplicaSet>("web", workload("v1", spec));
    sandbox
}

fn scale(sandbox: &mut Sandbox, replicas: usize) {
    sandbox.put::<ReplicaSet>("web", json!({"spec": {"replicas": replicas}}));
}

fn active(sandbox: &Sandbox) -> Vec<String> {
    pod_names(sandbox, PodView::is_active)
}

fn status(sandbox: &Sandbox) -> ReplicaSetStatus {
    sandbox.get::<ReplicaSet>("web").status
}

#[test]
fn creates_and_deletes_exactly_the_difference() {
    let mut sandbox = sandbox(json!({"replicas": 3}));
    expect![[r#"
        patch ReplicaSet web/status: Status
        create Pod web-*: TooFew x3
        patch ReplicaSet web/status: Status"#]]
    .assert_eq(&sandbox.settle());
    assert_eq!(sandbox.events()[0], "web SuccessfulCreate: Created pod: web-2");

    for replicas in [1200, 1, 0] {
        scale(&mut sandbox, replicas);
        sandbox.converge();
        assert_eq!(
            (sandbox.list::<PodView>().len(), status(&sandbox).replicas as usize),
            (replicas, replicas)
        );
    }
}

#[test]
fn a_replication_controller_is_a_replica_set_with_a_plain_selector() {
    let mut sandbox = Sandbox::new(Replicator::<ReplicationController>::default());
    let spec = json!({"replicas": 2, "selector": {"app": "web"}, "template": template("v1")});
    sandbox.put::<ReplicationController>("web", json!({"spec": spec}));
    sandbox.converge();
    assert_eq!(sandbox.get::<ReplicationController>("web").status.fully_labeled_replicas, 2);
}

#[test]
fn adopts_matching_orphans_and_releases_strays() {
    let mut sandbox = sandbox(json!({"replicas": 1}));
    sandbox.put::<ConfigMap>("other", json!({}));
    let taken = json!({"metadata": {"ownerReferences": owned_by::<ConfigMap>(&sandbox, "other")}});
    sandbox.put::<PodView>("taken", merged(template("v1"), taken));
    sandbox.put::<PodView>("stranger", json!({}));
    sandbox.put::<PodView>("orphan", template("v1"));
    expect![[r#"
        patch Pod orphan: Adopt
        patch ReplicaSet web/status: Status"#]]
    .assert_eq(&sandbox.settle());

    sandbox.put::<PodView>("orphan", json!({"metadata": {"labels": {"app": "debugging"}}}));
    assert!(sandbox.settle().starts_with("patch Pod orphan: Release\n"));
    assert_eq!(sandbox.get::<PodView>("orphan").metadata.owner_references, []);
    assert_eq!(active(&sandbox).len(), 4);
}

#[test]
fn a_set_that_is_being_deleted_neither_adopts_nor_creates() {
    let mut sandbox = sandbox(json!({"replicas": 2}));
    sandbox.put::<ReplicaSet>("web", json!({"metadata": {"finalizers": ["hold"]}}));
    sandbox.delete::<ReplicaSet>("web");
    sandbox.put::<PodView>("orphan", template("v1"));
    expect!["patch ReplicaSet web/status: Status"].assert_eq(&sandbox.settle());
}

#[test]
fn gives_up_the_least_useful_pods_first() {
    let order = ["unplaced", "pending", "unready", "fresh", "cheap", "crowded", "younger", "older", "dear"];
    let mut sandbox = sandbox(json!({"replicas": order.len(), "minReadySeconds": 10}));
    for name in order.into_iter().rev() {
        sandbox.advance(if name == "fresh" { 60 } else { 1 });
        let cost = match name {
            "cheap" => "-1",
            "dear" | "fresh" => "1",
            _ => "0",
        };
        let node = match name {
            "unplaced" => None,
            "crowded" => Some("older"),
            _ => Some(name),
        };
        let fields = json!({"metadata": {"annotations": {"controller.kubernetes.io/pod-deletion-cost": cost}}, "spec": {"nodeName": node}});
        sandbox.put::<PodView>(name, merged(template("v1"), fields));
        if !["unplaced", "pending"].contains(&name) {
            report(&mut sandbox, name, Phase::Running, name != "unready");
        }
    }
    for (gone, name) in order.into_iter().enumerate() {
        scale(&mut sandbox, order.len() - gone - 1);
        assert!(sandbox.settle().contains(&format!("delete Pod {name}: TooMany")), "{name}");
    }
}

#[test]
fn a_ready_pod_becomes_available_after_min_ready_seconds() {
    let mut sandbox = sandbox(json!({"minReadySeconds": 10}));
    sandbox.settle();
    report(&mut sandbox, "web-2", Phase::Running, true);
    for (seconds, available) in [(0, 0), (9, 0), (1, 1)] {
        sandbox.advance(seconds);
        sandbox.settle();
        assert_eq!((status(&sandbox).ready_replicas, status(&sandbox).available_replicas), (1, available));
    }
}

#[test]
fn refused_pods_are_a_condition_and_come_at_once_when_the_quota_changes() {
    let mut sandbox = sandbox(json!({"replicas": 50}));
    sandbox.forbid(|write| write.resource.kind == "Pod");
    for _ in 0..20 {
        sandbox.advance(600);
        sandbox.settle();
    }
    assert_eq!(status(&sandbox).conditions.get(REPLICA_FAILURE).unwrap().reason, "FailedCreate");
    assert_eq!(sandbox.events()[0], "web FailedCreate: Error creating: forbidden");

    sandbox.forbid(|_| false);
    sandbox.put::<ResourceQuota>("elsewhere/quota", json!({}));
    assert_eq!(sandbox.settle(), "idle");
    sandbox.put::<ResourceQuota>("quota", json!({}));
    sandbox.settle();
    assert_eq!((active(&sandbox).len(), status(&sandbox).conditions.0.len()), (50, 0));
}

#[test]
fn refused_pods_come_at_once_when_their_namespace_is_relabelled() {
    let mut sandbox = sandbox(json!({"replicas": 2}));
    sandbox.forbid(|write| write.resource.kind == "Pod");
    for _ in 0..20 {
        sandbox.advance(600);
        sandbox.settle();
    }
    sandbox.forbid(|_| false);
    let relaxed = json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "baseline"}}});
    sandbox.put::<Namespace>("elsewhere", relaxed.clone());
    assert_eq!(sandbox.settle(), "idle");
    sandbox.put::<Namespace>("default", relaxed);
    sandbox.settle();
    assert_eq!(active(&sandbox).len(), 2);
}

#[test]
fn replacements_for_pods_that_keep_failing_back_off_and_do_not_pile_up() {
    let mut sandbox = sandbox(json!({"replicas": 3}));
    let mut rounds = Vec::new();
    for second in 0..100 {
        sandbox.settle();
        let failing = active(&sandbox);
        failing.iter().for_each(|pod| report(&mut sandbox, pod, Phase::Failed, false));
        rounds.extend(failing.first().map(|_| second));
        sandbox.advance(1);
    }
    assert_eq!(rounds, [0, 1, 3, 7, 15, 31, 63]);
    assert_eq!(sandbox.list::<PodView>().len(), FINISHED_PODS_KEPT);
}

#[test]
fn one_failed_pod_is_replaced_at_once() {
    let mut sandbox = sandbox(json!({}));
    for _ in 0..3 {
        sandbox.settle();
        let [pod] = &active(&sandbox)[..] else { panic!("expected one active pod") };
        report(&mut sandbox, pod, Phase::Running, true);
        sandbox.settle();
        report(&mut sandbox, pod, Phase::Failed, false);
    }
}
