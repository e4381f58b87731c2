use flyball_api::kinds::{ConfigMap, Phase, ReplicationController};
use flyball_control_loop::Sandbox;
use serde_json::{Value, json};

use super::*;
use crate::testing::{merged, owned_by, report, template};

/// Four ready pods of an owner that wants five, under a budget.
fn protected<Owner: Kind>(spec: Value) -> Sandbox {
    let mut sandbox = Sandbox::new(Budgets);
    sandbox.put::<Owner>("web", json!({"spec": {"replicas": 5}}));
    for name in ["a", "b", "c", "d"] {
        let owned = json!({"metadata": {"ownerReferences": owned_by::<Owner>(&sandbox, "web")}});
        sandbox.put::<PodView>(name, merged(template("v1"), owned));
        report(&mut sandbox, name, Phase::Running, true);
    }
    sandbox.put::<PodView>("stranger", json!({}));
    sandbox.put::<Budget>(
        "web",
        json!({"spec": merged(json!({"selector": {"matchLabels": {"app": "web"}}}), spec)}),
    );
    sandbox
}

/// Expected, healthy, desired and allowed.
fn counts(sandbox: &mut Sandbox) -> [i32; 4] {
    sandbox.settle();
    let status = sandbox.get::<Budget>("web").status;
    sandbox.converge();
    assert_eq!(status.conditions.is_true("DisruptionAllowed"), status.disruptions_allowed > 0);
    [status.expected_pods, status.current_healthy, status.desired_healthy, status.disruptions_allowed]
}

#[test]
fn a_number_counts_the_pods_and_a_share_counts_what_their_owner_wants() {
    for (spec, expected) in [
        (json!({"minAvailable": 2}), [4, 4, 2, 2]),
        (json!({"minAvailable": "50%"}), [5, 4, 3, 1]),
        (json!({"maxUnavailable": 1}), [5, 4, 4, 0]),
        (json!({"maxUnavailable": "21%"}), [5, 4, 3, 1]),
        (json!({}), [0, 4, 0, 0]),
        (json!({"minAvailable": 0, "selector": null}), [0, 0, 0, 0]),
    ] {
        assert_eq!(counts(&mut protected::<ReplicaSet>(spec.clone())), expected, "{spec}");
    }
}

#[test]
fn unready_and_terminating_pods_are_not_healthy() {
    let mut sandbox = protected::<ReplicaSet>(json!({"minAvailable": 1}));
    sandbox.settle();
    report(&mut sandbox, "a", Phase::Running, false);
    sandbox.delete::<PodView>("b");
    assert_eq!(counts(&mut sandbox), [4, 2, 1, 1]);
}

#[test]
fn a_deployments_size_counts_in_place_of_its_replica_sets() {
    let mut sandbox = protected::<ReplicaSet>(json!({"maxUnavailable": 1}));
    sandbox.put::<Deployment>("web", json!({"spec": {"replicas": 3}}));
    sandbox.put::<ReplicaSet>(
        "web",
        json!({"metadata": {"ownerReferences": owned_by::<Deployment>(&sandbox, "web")}}),
    );
    assert_eq!(counts(&mut sandbox), [3, 4, 2, 2]);
}

#[test]
fn another_kind_of_owner_is_asked_for_its_scale_whenever_it_changes() {
    let mut sandbox = protected::<ReplicationController>(json!({"maxUnavailable": 1}));
    assert_eq!(counts(&mut sandbox), [5, 4, 4, 0]);
    sandbox.put::<ReplicationController>("web", json!({"spec": {"replicas": 4}}));
    assert_eq!(counts(&mut sandbox), [4, 4, 3, 1]);
}

#[test]
fn an_owner_of_unknown_size_allows_no_disruption() {
    let mut sandbox = protected::<ConfigMap>(json!({"maxUnavailable": 9}));
    sandbox.remove::<ConfigMap>("web");
    assert_eq!(counts(&mut sandbox)[3], 0);
    assert!(sandbox.events()[0].contains("Cannot read the scale of ConfigMap web"));
}
