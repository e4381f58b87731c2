//! The Deployment controller runs here together with the ReplicaSet controller.

use std::collections::BTreeMap;

use expect_test::expect;
use flyball_api::{
    kinds::{Phase, Pod},
    well_known::annotations,
};
use flyball_control_loop::{Sandbox, Verb};
use serde_json::{Value, json};

use super::*;
use crate::{
    replica_set::Replicator,
    testing::{merged, pod_names, report, template, workload},
};

fn rolling(surge: impl Into<Value>, unavailable: impl Into<Value>) -> Value {
    json!({"type": "RollingUpdate", "rollingUpdate": {"maxSurge": surge.into(), "maxUnavailable": unavailable.into()}})
}

fn declared(spec: Value) -> Sandbox {
    let mut sandbox = Sandbox::new(Deployments).and(Replicator::<ReplicaSet>::default());
    let defaults = json!({"strategy": rolling("25%", "25%"), "progressDeadlineSeconds": 600, "revisionHistoryLimit": 10});
    sandbox.put::<Deployment>("web", workload("v1", merged(defaults, spec)));
    sandbox
}

fn deployed(spec: Value) -> Sandbox {
    let mut sandbox = declared(spec);
    run(&mut sandbox, |_| {});
    sandbox
}

/// Plays the nodes, one pod at a time, until nothing moves. Pods whose image starts with `bad` never
/// get ready. `check` sees every state on the way.
fn run(sandbox: &mut Sandbox, check: impl Fn(&Sandbox)) {
    loop {
        while sandbox.step().is_some() {
            check(sandbox);
        }
        if let Some(pod) = pod_names(sandbox, |pod| pod.status.phase == Phase::Pending).first() {
            let is_bad =
                sandbox.get::<Pod>(pod).spec.containers[0].image.as_ref().unwrap().starts_with("bad");
            report(sandbox, pod, Phase::Running, !is_bad);
        } else if let Some(pod) = pod_names(sandbox, |pod| pod.metadata.is_deleting()).first() {
            sandbox.remove::<PodView>(pod);
        } else {
            return sandbox.converge();
        }
    }
}

fn edit(sandbox: &mut Sandbox, spec: Value) {
    sandbox.put::<Deployment>("web", json!({"spec": spec}));
}

fn roll(sandbox: &mut Sandbox, image: &str) {
    edit(sandbox, json!({"template": template(image)}));
    run(sandbox, |_| {});
}

/// Each ReplicaSet as `image=size`, by revision.
fn sizes(sandbox: &Sandbox) -> String {
    let describe = |set: ReplicaSet| {
        let image = set.template().unwrap().spec.as_ref().unwrap().containers[0].image.clone().unwrap();
        (revisions::number_of(&set.metadata), format!("{image}={}", set.replicas()))
    };
    let by_revision: BTreeMap<_, _> = sandbox.list().into_iter().map(describe).collect();
    by_revision.into_values().collect::<Vec<_>>().join(" ")
}

fn reason(sandbox: &Sandbox, condition: &str) -> SmolStr {
    sandbox.get::<Deployment>("web").status.conditions.get(condition).unwrap().reason.clone()
}

#[test]
fn the_first_plan_creates_a_replica_set_at_full_size() {
    let mut sandbox = declared(json!({"replicas": 3}));
    expect![[r#"
        create ReplicaSet web-vcxp69pfbx: NewTemplate { replicas: 3 }
        patch Deployment web/status: Status
        wait: ProgressDeadline
        wake at 601s"#]]
    .assert_eq(&sandbox.step().unwrap());
    run(&mut sandbox, |_| {});
    assert_eq!(reason(&sandbox, "Progressing"), "NewReplicaSetAvailable");
    assert_eq!(sandbox.get::<Deployment>("web").status.available_replicas, 3);
}

#[test]
fn a_rolling_update_keeps_its_bounds_at_every_step() {
    for (replicas, surge, unavailable) in [(1, 1, 0), (1, 0, 1), (4, 1, 0), (4, 0, 1), (7, 2, 3), (3, 9, 0)] {
        let mut sandbox = deployed(json!({"replicas": replicas, "strategy": rolling(surge, unavailable)}));
        for image in ["v2", "bad3", "bad4", "v5"] {
            edit(&mut sandbox, json!({"template": template(image)}));
            run(&mut sandbox, |sandbox| {
                assert!(pod_names(sandbox, PodView::is_active).len() <= replicas + surge);
                assert!(
                    pod_names(sandbox, |pod| pod.is_active() && pod.is_ready()).len()
                        >= replicas - unavailable
                );
            });
        }
        assert_eq!(sizes(&sandbox), format!("v1=0 v2=0 bad3=0 bad4=0 v5={replicas}"));
    }
}

#[test]
fn surge_rounds_up_and_unavailability_down() {
    for (replicas, strategy, stuck_at) in [
        (5, rolling("30%", "30%"), "v1=4 bad=3"),
        (3, rolling("1%", "33%"), "v1=3 bad=1"),
        (3, rolling(0, "10%"), "v1=2 bad=1"),
        (2, rolling(i32::MAX, 0), "v1=2 bad=2"),
    ] {
        let mut sandbox = deployed(json!({"replicas": replicas, "strategy": strategy}));
        roll(&mut sandbox, "bad");
        assert_eq!(sizes(&sandbox), stuck_at);
    }
}

#[test]
fn recreate_never_runs_two_templates_at_once() {
    let mut sandbox =
        deployed(json!({"replicas": 3, "strategy": {"type": "Recreate", "rollingUpdate": null}}));
    edit(&mut sandbox, json!({"template": template("v2")}));
    run(&mut sandbox, |sandbox| {
        let pods = sandbox.list::<PodView>();
        assert!(pods.iter().all(|pod| pod.metadata.labels == pods[0].metadata.labels));
    });
    assert_eq!(sizes(&sandbox), "v1=0 v2=3");
}

#[test]
fn recreate_goes_on_when_the_last_old_pod_is_released() {
    let mut sandbox =
        deployed(json!({"replicas": 1, "strategy": {"type": "Recreate", "rollingUpdate": null}}));
    let pod = pod_names(&sandbox, |_| true).remove(0);
    sandbox.put::<PodView>(&pod, json!({"metadata": {"finalizers": ["example.com/hold"]}}));
    edit(&mut sandbox, json!({"template": template("v2")}));
    sandbox.settle();
    assert_eq!(sizes(&sandbox), "v1=0");
    sandbox.put::<PodView>(&pod, json!({"metadata": {"ownerReferences": null}}));
    sandbox.settle();
    assert_eq!(sizes(&sandbox), "v1=0 v2=1");
}

#[test]
fn scaling_during_a_rollout_is_shared_in_proportion() {
    let mut sandbox = deployed(json!({"replicas": 10, "strategy": rolling(3, 2)}));
    roll(&mut sandbox, "bad");
    assert_eq!(sizes(&sandbox), "v1=8 bad=5");
    edit(&mut sandbox, json!({"replicas": 15}));
    run(&mut sandbox, |_| {});
    assert_eq!(sizes(&sandbox), "v1=11 bad=7");
    edit(&mut sandbox, json!({"replicas": 0}));
    run(&mut sandbox, |_| {});
    assert_eq!(sizes(&sandbox), "v1=0 bad=0");
}

#[test]
fn a_paused_deployment_scales_but_does_not_roll() {
    let mut sandbox = deployed(json!({"replicas": 2}));
    edit(&mut sandbox, json!({"paused": true, "replicas": 3}));
    roll(&mut sandbox, "v2");
    sandbox.advance(9999);
    roll(&mut sandbox, "v3");
    assert_eq!(
        (sizes(&sandbox).as_str(), reason(&sandbox, "Progressing").as_str()),
        ("v1=3", "DeploymentPaused")
    );
    edit(&mut sandbox, json!({"paused": false}));
    run(&mut sandbox, |sandbox| assert_ne!(reason(sandbox, "Progressing"), "ProgressDeadlineExceeded"));
    assert_eq!(sizes(&sandbox), "v1=0 v3=3");
}

#[test]
fn going_back_reuses_a_replica_set_under_a_new_number_and_history_is_trimmed() {
    let mut sandbox = deployed(json!({"revisionHistoryLimit": 2}));
    ["v2", "v3", "v1", "v4"].into_iter().for_each(|image| roll(&mut sandbox, image));
    assert_eq!(sizes(&sandbox), "v3=0 v1=0 v4=1");
    assert_eq!(
        sandbox.get::<Deployment>("web").metadata.annotation(annotations::DEPLOYMENT_REVISION),
        Some("5")
    );
    let histories = sandbox.list::<ReplicaSet>().into_iter();
    let histories = histories
        .filter_map(|mut set| set.metadata.annotations.remove("deployment.kubernetes.io/revision-history"));
    assert_eq!(histories.collect::<Vec<_>>(), ["1"]);
}

#[test]
fn a_stalled_rollout_is_reported_at_its_deadline_and_a_new_one_starts_afresh() {
    let mut sandbox = deployed(json!({"progressDeadlineSeconds": 60}));
    roll(&mut sandbox, "bad");
    for (seconds, expected) in [(60, "ReplicaSetUpdated"), (1, "ProgressDeadlineExceeded")] {
        sandbox.advance(seconds);
        sandbox.settle();
        assert_eq!(reason(&sandbox, "Progressing"), expected);
    }
    assert_eq!(reason(&sandbox, "Available"), "MinimumReplicasAvailable");
    edit(&mut sandbox, json!({"template": template("bad2")}));
    run(&mut sandbox, |sandbox| assert_ne!(reason(sandbox, "Progressing"), "ProgressDeadlineExceeded"));
}

#[test]
fn a_recreation_after_a_stalled_one_starts_afresh() {
    let recreate = json!({"type": "Recreate", "rollingUpdate": null});
    let mut sandbox = deployed(json!({"progressDeadlineSeconds": 60, "strategy": recreate}));
    roll(&mut sandbox, "bad");
    sandbox.advance(61);
    sandbox.settle();
    assert_eq!(reason(&sandbox, "Progressing"), "ProgressDeadlineExceeded");
    edit(&mut sandbox, json!({"template": template("v2")}));
    run(&mut sandbox, |sandbox| assert_ne!(reason(sandbox, "Progressing"), "ProgressDeadlineExceeded"));
}

#[test]
fn a_wrong_clock_neither_ends_a_rollout_early_nor_lets_it_stall_unreported() {
    let (right, ahead) = (jiff::Timestamp::UNIX_EPOCH, "1971-02-05T00:00:00Z".parse().unwrap());
    for (before, after) in [(right, ahead), (ahead, right)] {
        let mut sandbox = deployed(json!({"progressDeadlineSeconds": 60}));
        sandbox.set_clock(before);
        roll(&mut sandbox, "bad");
        sandbox.set_clock(after);
        for (seconds, expected) in [(0, "ReplicaSetUpdated"), (61, "ProgressDeadlineExceeded")] {
            sandbox.advance(seconds);
            sandbox.settle();
            assert_eq!(reason(&sandbox, "Progressing"), expected);
        }
    }
}

#[test]
fn losing_a_pod_after_the_rollout_starts_no_deadline() {
    let mut sandbox = deployed(json!({}));
    let pod = pod_names(&sandbox, |_| true).remove(0);
    report(&mut sandbox, &pod, Phase::Running, false);
    sandbox.settle();
    sandbox.advance(9999);
    sandbox.converge();
    assert_eq!(reason(&sandbox, "Progressing"), "NewReplicaSetAvailable");
    assert_eq!(reason(&sandbox, "Available"), "MinimumReplicasUnavailable");
}

#[test]
fn a_template_that_admission_alters_still_gets_one_replica_set() {
    let mut sandbox = declared(json!({}));
    sandbox.admit(|write| {
        if let (Verb::Create(set), "ReplicaSet") = (&mut write.verb, write.resource.kind.as_str()) {
            std::sync::Arc::make_mut(set)["spec"]["template"]["spec"]["priorityClassName"] =
                json!("injected");
        }
        Ok(())
    });
    run(&mut sandbox, |_| {});
    assert_eq!(sizes(&sandbox), "v1=1");
}

#[test]
fn a_name_that_is_taken_counts_as_a_collision() {
    let taken = deployed(json!({})).list::<ReplicaSet>().remove(0).metadata.name;
    let mut sandbox = declared(json!({}));
    sandbox.put::<ReplicaSet>(
        &taken,
        json!({"spec": {"replicas": 0, "selector": {"matchLabels": {"app": "other"}}}}),
    );
    run(&mut sandbox, |_| {});
    let status = sandbox.get::<Deployment>("web").status;
    assert_eq!((status.collision_count, status.available_replicas), (Some(1), 1));
}

#[test]
fn refusals_show_in_the_deployments_conditions() {
    for (kind, condition, expected) in
        [("ReplicaSet", "Progressing", "ReplicaSetCreateError"), ("Pod", "ReplicaFailure", "FailedCreate")]
    {
        let mut sandbox = declared(json!({}));
        sandbox.forbid(move |write| write.resource.kind == kind);
        sandbox.settle();
        assert_eq!(reason(&sandbox, condition), expected);
    }
}

#[test]
fn no_pod_is_given_up_for_a_replica_set_that_is_refused() {
    let mut sandbox = deployed(json!({"replicas": 4}));
    sandbox.forbid(|write| matches!(write.verb, Verb::Create(_)));
    edit(&mut sandbox, json!({"template": template("v2")}));
    sandbox.settle();
    assert_eq!(sizes(&sandbox), "v1=4");
}
