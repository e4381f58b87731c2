use expect_test::expect;
use flyball_api::kinds::{ConfigMap, Phase, Pod};
use flyball_control_loop::Sandbox;
use serde_json::{Value, json};

use super::*;
use crate::{
    garbage_collector::GarbageCollector,
    testing::{merged, owned_by, pod_images, pod_names, report, run_nodes, template, workload},
};

fn sandbox(image: &str, spec: Value) -> Sandbox {
    let mut sandbox = Sandbox::new(StatefulSets::default()).and(GarbageCollector::default());
    sandbox.put::<StatefulSet>(
        "db",
        workload(image, merged(json!({"replicas": 3, "serviceName": "peers"}), spec)),
    );
    sandbox
}

fn running(spec: Value) -> Sandbox {
    let mut sandbox = sandbox("v1", spec);
    run_nodes(&mut sandbox);
    sandbox
}

fn edit(sandbox: &mut Sandbox, spec: Value) {
    sandbox.put::<StatefulSet>("db", json!({"spec": spec}));
}

/// Returns the pods' images once nothing moves on.
fn roll_out(sandbox: &mut Sandbox, image: &str) -> String {
    edit(sandbox, json!({"template": template(image)}));
    run_nodes(sandbox);
    pod_images(sandbox)
}

fn status(sandbox: &Sandbox) -> StatefulSetStatus {
    sandbox.get::<StatefulSet>("db").status
}

fn live(sandbox: &mut Sandbox) -> String {
    sandbox.converge();
    pod_names(sandbox, PodView::is_active).join(" ")
}

fn with_claims(policy: Value) -> Value {
    let claim = json!({"metadata": {"name": "data"}, "spec": {"storageClassName": "fast"}});
    json!({"replicas": 2, "volumeClaimTemplates": [claim], "persistentVolumeClaimRetentionPolicy": policy})
}

fn claims(sandbox: &mut Sandbox) -> String {
    run_nodes(sandbox);
    let claims = sandbox.list::<PersistentVolumeClaim>();
    claims.iter().map(|claim| claim.metadata.name.as_str()).collect::<Vec<_>>().join(" ")
}

fn revision_numbers(sandbox: &Sandbox) -> Vec<i64> {
    let mut numbers: Vec<_> =
        sandbox.list::<ControllerRevision>().iter().map(|revision| revision.revision).collect();
    numbers.sort();
    numbers
}

#[test]
fn a_pod_gets_its_identity_and_its_claims_first() {
    let mut sandbox = sandbox("v1", merged(with_claims(json!({})), json!({"ordinals": {"start": 5}})));
    let plans = sandbox.settle();
    assert!(
        plans.contains("create PersistentVolumeClaim data-db-5: MissingClaim\nthen create Pod db-5: Missing"),
        "{plans}"
    );

    let pod = sandbox.get::<Pod>("db-5");
    let label = |key| pod.metadata.label(key).unwrap();
    assert_eq!(
        [label("statefulset.kubernetes.io/pod-name"), label("apps.kubernetes.io/pod-index")],
        ["db-5", "5"]
    );
    assert_eq!(label("controller-revision-hash"), status(&sandbox).update_revision);
    assert_eq!((pod.spec.hostname.as_deref(), pod.spec.subdomain.as_deref()), (Some("db-5"), Some("peers")));
    assert_eq!(
        json!(pod.spec.volumes),
        json!([{"name": "data", "persistentVolumeClaim": {"claimName": "data-db-5"}}])
    );
    let claim = sandbox.get::<PersistentVolumeClaim>("data-db-5");
    assert_eq!((claim.class(), claim.metadata.label("app")), ("fast", Some("web")));
}

#[test]
fn in_order_each_pod_waits_until_those_before_it_are_available() {
    let mut sandbox = sandbox("v1", json!({"minReadySeconds": 10}));
    assert_eq!(live(&mut sandbox), "db-0");
    report(&mut sandbox, "db-0", Phase::Running, true);
    sandbox.advance(9);
    assert_eq!(live(&mut sandbox), "db-0");
    assert_eq!((status(&sandbox).ready_replicas, status(&sandbox).available_replicas), (1, 0));
    sandbox.advance(1);
    assert_eq!(live(&mut sandbox), "db-0 db-1");

    report(&mut sandbox, "db-0", Phase::Running, false);
    report(&mut sandbox, "db-1", Phase::Running, true);
    sandbox.advance(10);
    assert_eq!(live(&mut sandbox), "db-0 db-1");
}

#[test]
fn scaling_down_goes_from_the_top_one_by_one_unless_parallel() {
    for (policy, rounds) in [("OrderedReady", ["db-0 db-1", "db-0"]), ("Parallel", ["db-0", "db-0"])] {
        let mut sandbox = running(json!({"podManagementPolicy": policy}));
        edit(&mut sandbox, json!({"replicas": 1}));
        assert_eq!(live(&mut sandbox), rounds[0]);
        sandbox.remove::<PodView>("db-2");
        assert_eq!(live(&mut sandbox), rounds[1]);
    }
}

#[test]
fn a_huge_parallel_set_is_started_in_batches() {
    let spec =
        json!({"replicas": i32::MAX, "ordinals": {"start": i32::MAX}, "podManagementPolicy": "Parallel"});
    let mut sandbox = sandbox("v1", spec);
    while sandbox.find::<PodView>("db-2147483647").is_none() {
        sandbox.step().unwrap();
    }
    assert_eq!(sandbox.list::<PodView>().len(), workload::MAX_PODS_PER_PLAN);
}

#[test]
fn an_ordinal_has_no_second_pod_while_the_first_is_there() {
    let mut sandbox = running(json!({"podManagementPolicy": "Parallel"}));
    sandbox.delete::<PodView>("db-1");
    assert_eq!(live(&mut sandbox), "db-0 db-2");

    sandbox.remove::<PodView>("db-1");
    sandbox.put::<PodView>("db-1", json!({}));
    assert!(sandbox.settle().contains(r#"wait: NameTaken("db-1")"#));
    sandbox.remove::<PodView>("db-1");
    assert_eq!(live(&mut sandbox), "db-0 db-1 db-2");
}

#[test]
fn adopts_only_pods_whose_name_has_an_ordinal() {
    let mut sandbox = sandbox("v1", json!({"replicas": 1, "updateStrategy": {"type": "OnDelete"}}));
    for name in ["db-0", "db-00", "db-x", "other-0"] {
        sandbox.put::<PodView>(name, template("v1"));
    }
    sandbox.converge();
    assert_eq!(pod_names(&sandbox, |pod| pod.metadata.controller().is_some()), ["db-0"]);
    assert_eq!(sandbox.get::<PodView>("db-0").metadata.label("apps.kubernetes.io/pod-index"), Some("0"));
}

#[test]
fn a_pod_that_keeps_failing_is_made_anew_ever_more_slowly() {
    let mut sandbox = sandbox("v1", json!({"replicas": 1}));
    let mut starts = Vec::new();
    for second in 0..20 {
        sandbox.settle();
        if sandbox.get::<PodView>("db-0").is_active() {
            starts.push(second);
            report(&mut sandbox, "db-0", Phase::Failed, false);
        }
        sandbox.advance(1);
    }
    assert_eq!(starts, [0, 1, 2, 4, 8, 16]);
}

#[test]
fn an_update_goes_from_the_top_and_stops_where_it_must() {
    let partition = json!({"updateStrategy": {"rollingUpdate": {"partition": 2}}});
    for (spec, image, images) in [
        (json!({}), "v2", "v2 v2 v2"),
        (json!({}), "bad", "v1 v1 bad"),
        (json!({"podManagementPolicy": "Parallel"}), "bad", "v1 v1 bad"),
        (partition.clone(), "v2", "v1 v1 v2"),
        (merged(partition, json!({"ordinals": {"start": 4}})), "v2", "v1 v1 v2"),
        (json!({"updateStrategy": {"type": "OnDelete"}}), "v2", "v1 v1 v1"),
    ] {
        let mut sandbox = running(spec.clone());
        assert_eq!(roll_out(&mut sandbox, image), images, "{spec}");
        let status = status(&sandbox);
        assert_eq!(status.updated_replicas as usize, images.matches(image).count(), "{spec}");
        assert_eq!(status.current_revision == status.update_revision, !images.contains("v1"), "{spec}");
    }
}

#[test]
fn a_deleted_pod_takes_the_new_template_unless_it_is_below_the_partition() {
    for (strategy, images) in
        [(json!({"rollingUpdate": {"partition": 2}}), "v1 v1 v2"), (json!({"type": "OnDelete"}), "v2 v1 v1")]
    {
        let mut sandbox = running(json!({"updateStrategy": strategy, "revisionHistoryLimit": 0}));
        roll_out(&mut sandbox, "v2");
        sandbox.delete::<PodView>("db-0");
        run_nodes(&mut sandbox);
        assert_eq!(pod_images(&sandbox), images);
    }
}

#[test]
fn a_good_template_replaces_the_pod_that_a_bad_one_left_unready() {
    let mut sandbox = sandbox("bad", json!({}));
    assert_eq!(roll_out(&mut sandbox, "bad"), "bad");
    assert_eq!(roll_out(&mut sandbox, "v1"), "v1 v1 v1");
    assert_eq!(roll_out(&mut sandbox, "bad2"), "v1 v1 bad2");
    assert_eq!(roll_out(&mut sandbox, "v1"), "v1 v1 v1");

    roll_out(&mut sandbox, "bad3");
    sandbox.delete::<PodView>("db-0");
    assert_eq!(roll_out(&mut sandbox, "bad3"), "bad3 v1 bad3");
    assert_eq!(roll_out(&mut sandbox, "v2"), "v2 v2 v2");
}

#[test]
fn a_set_whose_pods_all_broke_after_their_rollout_takes_a_new_template() {
    for (image, images) in [("v2", "v2 v2 v2"), ("bad", "bad v1 v1")] {
        let mut sandbox = running(json!({}));
        for pod in ["db-0", "db-1", "db-2"] {
            report(&mut sandbox, pod, Phase::Running, false);
        }
        assert_eq!(roll_out(&mut sandbox, image), images);
    }
}

#[test]
fn a_refused_claim_holds_up_no_other_pod() {
    let spec = merged(with_claims(json!({})), json!({"replicas": 3, "podManagementPolicy": "Parallel"}));
    let mut sandbox = sandbox("v1", spec);
    sandbox.forbid(|write| write.key.name == "data-db-2");
    sandbox.settle();
    sandbox.advance(1);
    sandbox.settle();
    assert_eq!(pod_names(&sandbox, PodView::is_active), ["db-0", "db-1"]);
}

#[test]
fn a_bad_template_does_not_spread_to_a_pod_that_is_merely_unready() {
    let mut sandbox = running(json!({}));
    roll_out(&mut sandbox, "bad");
    report(&mut sandbox, "db-1", Phase::Running, false);
    assert_eq!(live(&mut sandbox), "db-0 db-1 db-2");
}

#[test]
fn history_serves_undo_and_keeps_to_its_limit() {
    let mut sandbox = sandbox("v1", json!({"replicas": 1, "revisionHistoryLimit": 2}));
    sandbox.put::<StatefulSet>(
        "db",
        json!({"metadata": {"annotations": {"kubernetes.io/change-cause": "start"}}}),
    );
    run_nodes(&mut sandbox);
    let first = sandbox.get::<ControllerRevision>(&status(&sandbox).update_revision);
    assert_eq!(
        first.data,
        json!({"spec": {"template": merged(template("v1"), json!({"$patch": "replace"}))}})
    );
    assert_eq!(first.metadata.annotation("kubernetes.io/change-cause"), Some("start"));

    for (image, numbers) in [("v2", &[1, 2][..]), ("v1", &[2, 3]), ("v3", &[2, 3, 4]), ("v4", &[3, 4, 5])] {
        roll_out(&mut sandbox, image);
        assert_eq!(revision_numbers(&sandbox), numbers, "{image}");
    }
    assert_eq!(sandbox.get::<ControllerRevision>(&first.metadata.name).revision, 3);
}

#[test]
fn a_revision_whose_name_is_taken_gets_another() {
    let taken = status(&running(json!({}))).update_revision;
    let mut sandbox = sandbox("v1", json!({}));
    sandbox.put::<ControllerRevision>(&taken, json!({"data": {"of": "somebody else"}}));
    expect!["patch StatefulSet db/status: NameTaken"].assert_eq(&sandbox.step().unwrap());
    run_nodes(&mut sandbox);
    assert_eq!((status(&sandbox).collision_count, status(&sandbox).ready_replicas), (Some(1), 3));
}

#[test]
fn the_retention_policy_decides_which_claims_outlive_their_pods() {
    for (policy, after_scaling, after_deletion) in [
        (json!({}), "data-db-0 data-db-1", "data-db-0 data-db-1"),
        (json!({"whenScaled": "Delete"}), "data-db-0", "data-db-0"),
        (json!({"whenDeleted": "Delete"}), "data-db-0 data-db-1", ""),
        (json!({"whenScaled": "Delete", "whenDeleted": "Delete"}), "data-db-0", ""),
    ] {
        let mut sandbox = running(with_claims(policy.clone()));
        let first = sandbox.get::<PersistentVolumeClaim>("data-db-0").metadata.uid;
        roll_out(&mut sandbox, "v2");
        edit(&mut sandbox, json!({"replicas": 1}));
        assert_eq!(claims(&mut sandbox), after_scaling, "{policy}");
        assert_eq!(sandbox.get::<PersistentVolumeClaim>("data-db-0").metadata.uid, first);
        sandbox.delete::<StatefulSet>("db");
        assert_eq!(claims(&mut sandbox), after_deletion, "{policy}");
    }
}

#[test]
fn going_back_to_retain_also_saves_the_claims_of_earlier_pods() {
    let mut sandbox = running(with_claims(json!({"whenDeleted": "Delete"})));
    edit(&mut sandbox, json!({"replicas": 1}));
    run_nodes(&mut sandbox);
    edit(&mut sandbox, json!({"persistentVolumeClaimRetentionPolicy": {"whenDeleted": "Retain"}}));
    sandbox.converge();
    sandbox.delete::<StatefulSet>("db");
    assert_eq!(claims(&mut sandbox), "data-db-0 data-db-1");
}

#[test]
fn scaling_back_up_in_time_saves_the_claim() {
    let mut sandbox = running(with_claims(json!({"whenScaled": "Delete"})));
    let before = sandbox.get::<PersistentVolumeClaim>("data-db-1").metadata.uid;
    for replicas in [1, 2] {
        edit(&mut sandbox, json!({"replicas": replicas}));
        sandbox.converge();
    }
    run_nodes(&mut sandbox);
    assert_eq!(sandbox.get::<PersistentVolumeClaim>("data-db-1").metadata.uid, before);
}

#[test]
fn a_pod_waits_for_a_departing_claim_and_leaves_a_foreign_one_alone() {
    let mut sandbox = sandbox("v1", with_claims(json!({"whenDeleted": "Delete"})));
    sandbox.put::<ConfigMap>("other", json!({}));
    let foreign = json!({"metadata": {"ownerReferences": owned_by::<ConfigMap>(&sandbox, "other")}});
    sandbox.put::<PersistentVolumeClaim>("data-db-0", foreign);
    sandbox.put::<PersistentVolumeClaim>("data-db-1", json!({"metadata": {"finalizers": ["in-use"]}}));
    sandbox.delete::<PersistentVolumeClaim>("data-db-1");
    run_nodes(&mut sandbox);
    assert_eq!(live(&mut sandbox), "db-0");
    assert_eq!(
        sandbox.get::<PersistentVolumeClaim>("data-db-0").metadata.controller().unwrap().name,
        "other"
    );

    sandbox.remove::<PersistentVolumeClaim>("data-db-1");
    assert_eq!(live(&mut sandbox), "db-0 db-1");
}

#[test]
fn the_current_revision_moves_only_once_the_pods_are_available() {
    let mut sandbox = running(json!({"replicas": 1}));
    let first = status(&sandbox).current_revision;
    edit(&mut sandbox, json!({"minReadySeconds": 10}));
    sandbox.advance(10);
    assert_eq!(roll_out(&mut sandbox, "v2"), "v2");
    assert_eq!((status(&sandbox).ready_replicas, status(&sandbox).current_revision), (1, first));
    sandbox.advance(10);
    sandbox.settle();
    assert_eq!(status(&sandbox).current_revision, status(&sandbox).update_revision);
}

#[test]
fn a_pod_that_became_ready_under_a_clock_that_was_ahead_waits_only_its_minimum() {
    let mut sandbox = sandbox("v1", json!({"replicas": 1, "minReadySeconds": 10}));
    let right = sandbox.now();
    sandbox.advance(400 * 86_400);
    run_nodes(&mut sandbox);
    sandbox.set_clock(right);
    for (seconds, available) in [(0, 0), (9, 0), (1, 1)] {
        sandbox.advance(seconds);
        sandbox.settle();
        assert_eq!(status(&sandbox).available_replicas, available);
    }
}

#[test]
fn the_status_follows_a_foreground_deletion() {
    let mut sandbox = running(json!({}));
    sandbox.put::<StatefulSet>("db", json!({"metadata": {"finalizers": ["foregroundDeletion"]}}));
    sandbox.delete::<StatefulSet>("db");
    sandbox.settle();
    assert!(sandbox.list::<ControllerRevision>().is_empty());
    sandbox.remove::<PodView>("db-2");
    sandbox.converge();
    assert_eq!((status(&sandbox).replicas, status(&sandbox).available_replicas), (2, 0));
}
