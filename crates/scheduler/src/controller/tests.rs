use expect_test::expect;
use flyball_control_loop::Sandbox;
use itertools::Itertools;
use serde_json::{Value, json};

use super::*;
use crate::testing::*;

fn sandbox(cpus: &[&str]) -> Sandbox {
    let mut sandbox = Sandbox::new(Scheduler::default());
    for (number, cpu) in cpus.iter().enumerate() {
        let name = format!("n{number}");
        sandbox.put::<Node>(&name, node(&name, cpu));
    }
    sandbox
}

fn submit(sandbox: &mut Sandbox, count: usize, pod: Value) {
    (0..count).for_each(|number| _ = sandbox.put::<PodView>(&format!("p{number}"), pod.clone()));
}

/// The nodes of the pods, in the order of the pods' names.
fn placements(sandbox: &Sandbox) -> String {
    sandbox.list::<PodView>().iter().map(|pod| pod.node().map_or("-", SmolStr::as_str)).join(" ")
}

#[test]
fn a_pod_is_bound_or_told_every_reason() {
    let mut sandbox = sandbox(&["1", "2"]);
    sandbox.put::<Node>("n0", json!({"spec": {"taints": [{"key": "gpu", "effect": "NoSchedule"}]}}));
    sandbox.put::<PodView>("a", pod("500m"));
    sandbox.put::<PodView>("b", pod("2").claiming(&["data"]));
    sandbox.converge();
    let expected = expect![[r#"
        a Scheduled: Successfully assigned default/a to n1
        b FailedScheduling: 0/2 nodes are available: persistentvolumeclaim "data" not found, 2 Insufficient cpu (needs 2, at most 1500m free), 1 node(s) had untolerated taint gpu:NoSchedule."#]];
    expected.assert_eq(&sandbox.events().join("\n"));
    let condition = &sandbox.get::<PodView>("b").status.conditions.0[0];
    assert_eq!(
        (&*condition.type_, condition.is_true(), &*condition.reason),
        ("PodScheduled", false, "Unschedulable")
    );
}

#[test]
fn gated_and_foreign_pods_are_left_alone() {
    let mut sandbox = sandbox(&["1"]);
    sandbox.put::<PodView>("foreign", pod("0").spec(json!({"schedulerName": "other"})));
    sandbox.put::<PodView>("gated", pod("0").spec(json!({"schedulingGates": [{"name": "g"}]})));
    assert_eq!(sandbox.settle(), "wait: Gated");
    sandbox.put::<PodView>("gated", json!({"spec": {"schedulingGates": null}}));
    sandbox.converge();
    assert_eq!(placements(&sandbox), "- n0");
}

#[test]
fn no_node_is_overcommitted_when_each_plan_has_a_new_leader() {
    let mut sandbox = sandbox(&["2", "3"]);
    submit(&mut sandbox, 7, pod("1"));
    for _ in 0..7 {
        sandbox.step();
        sandbox.restart();
    }
    sandbox.converge();
    assert_eq!(placements(&sandbox).split(' ').sorted().join(" "), "- - n0 n0 n1 n1 n1");
}

#[test]
fn unconfirmed_decisions_count() {
    let apart = app("db").affinity("podAntiAffinity", REQUIRED, json!([term("db", HOST)]));
    for (pods, expected) in [
        (vec![pod("4"); 5], 4),
        (vec![apart; 5], 4),
        (vec![spreading(json!({"minDomains": 3})); 5], 2),
        ((0..5).map(|number| pod("0").claiming(&[&format!("c{number}")])).collect(), 1),
        (vec![pod("0").claiming(&["c0"]); 5], 1),
    ] {
        let mut cluster = zoned(pods);
        cluster.insert(object::<StorageClass>("static", class("")));
        cluster.insert(object::<PersistentVolume>("disk", volume("1Gi", ZONE, "a")));
        (0..5).for_each(|it| {
            cluster.insert(object::<PersistentVolumeClaim>(&format!("c{it}"), claim("static", "1Gi")))
        });
        let mut scheduler = Scheduler { cache: NodeCache::of(&cluster), ..Scheduler::default() };
        let plans = cluster
            .all::<PodView>()
            .map(|pod| scheduler.schedule(pod, None, &cluster, Timestamp::UNIX_EPOCH).to_string());
        assert_eq!(
            plans.filter(|plan| plan.contains("Fits") || plan.contains("FirstConsumer")).count(),
            expected
        );
    }
}

#[test]
fn a_refused_binding_gives_its_room_back() {
    let mut sandbox = sandbox(&["1"]);
    sandbox.forbid(|write| write.key.name == "p0");
    submit(&mut sandbox, 2, pod("1"));
    sandbox.settle();
    assert_eq!(placements(&sandbox), "- n0");
    assert_eq!(sandbox.events()[0], "p0 FailedScheduling: forbidden");
}

#[test]
fn pods_go_round_a_cluster_too_large_to_score_whole() {
    let mut sandbox = sandbox(&["4"; 250]);
    submit(&mut sandbox, 250, pod("1"));
    sandbox.settle();
    assert_eq!(placements(&sandbox).split(' ').unique().count(), 250);
}

#[test]
fn a_preemptor_keeps_its_room_while_the_victim_stops() {
    let mut sandbox = sandbox(&["2"]);
    sandbox.put::<PodView>("victim", pod("1").on("n0"));
    sandbox.put::<PodView>("urgent", pod("2").priority(9));
    expect![[r#"
        patch Pod urgent/status: Unschedulable(0/1 nodes are available: 1 Insufficient cpu (needs 2, at most 1 free).)
        then patch Pod victim/status: MakingRoom
        then delete Pod victim: Preempted(by pod default/urgent on node n0)"#]].assert_eq(&sandbox.settle());
    assert_eq!(sandbox.get::<PodView>("urgent").status.nominated_node_name.unwrap(), "n0");
    assert_eq!(sandbox.get::<PodView>("victim").status.conditions.0[0].reason, "PreemptionByScheduler");
    assert_eq!(sandbox.events()[1], "victim Preempted: Preempted by pod default/urgent on node n0");

    sandbox.put::<PodView>("opportunist", pod("1"));
    sandbox.converge();
    sandbox.remove::<PodView>("victim");
    sandbox.settle();
    assert_eq!(placements(&sandbox), "- n0");
}

#[test]
fn a_nomination_yields_to_a_higher_priority() {
    let mut sandbox = sandbox(&["1"]);
    sandbox.put::<PodView>("victim", pod("1").on("n0"));
    for (name, priority) in [("first", 1), ("second", 2)] {
        sandbox.put::<PodView>(name, pod("1").priority(priority));
        sandbox.settle();
    }
    assert_eq!(sandbox.get::<PodView>("first").status.nominated_node_name, None);
    sandbox.remove::<PodView>("victim");
    sandbox.settle();
    assert_eq!(placements(&sandbox), "- n0");
}

#[test]
fn nobody_is_evicted_without_a_nomination() {
    for (policy, is_refused) in [("Never", false), ("PreemptLowerPriority", true)] {
        let mut sandbox = sandbox(&["1"]);
        sandbox.forbid(move |write| is_refused && write.key.name == "urgent");
        sandbox.put::<PodView>("resident", pod("1").on("n0"));
        sandbox.put::<PodView>("urgent", pod("1").priority(9).spec(json!({"preemptionPolicy": policy})));
        sandbox.settle();
        assert!(sandbox.get::<PodView>("resident").is_active());
    }
}

#[test]
fn a_budget_is_not_spent_twice_before_its_status_catches_up() {
    let mut sandbox = sandbox(&["1", "1", "1"]);
    let budget =
        json!({"spec": {"selector": {"matchLabels": {"app": "db"}}}, "status": {"disruptionsAllowed": 1}});
    sandbox.put::<PodDisruptionBudget>("db", budget);
    for (node, app, priority) in [("n0", "db", 0), ("n1", "db", 0), ("n2", "web", 5)] {
        sandbox.put::<PodView>(node, pod("1").on(node).label("app", app).priority(priority));
    }
    submit(&mut sandbox, 2, pod("1").priority(9));
    sandbox.settle();
    assert_eq!(["n0", "n1", "n2"].map(|name| sandbox.get::<PodView>(name).is_active()), [false, true, false]);
}

#[test]
fn the_first_consumer_chooses_the_node_and_keeps_its_room() {
    let mut sandbox = sandbox(&["1"]);
    sandbox.put::<StorageClass>("dynamic", class("example.com/disks"));
    sandbox.put::<PersistentVolumeClaim>("data", claim("dynamic", "1Gi"));
    sandbox.put::<PodView>("a", pod("1").claiming(&["data"]));
    sandbox.put::<PodView>("b", pod("1"));
    sandbox.converge();
    assert_eq!(
        sandbox.get::<PersistentVolumeClaim>("data").metadata.annotation(volumes::SELECTED_NODE),
        Some("n0")
    );
    assert_eq!(placements(&sandbox), "- -");

    sandbox.put::<PersistentVolume>("made", volume("1Gi", HOST, "n0"));
    sandbox.put::<PersistentVolumeClaim>("data", bound_to("made"));
    sandbox.converge();
    assert_eq!(placements(&sandbox), "n0 -");
}

#[test]
fn the_smallest_volume_in_reach_is_reserved_when_one_appears() {
    let mut sandbox = sandbox(&["1"]);
    sandbox.put::<StorageClass>("static", class("kubernetes.io/no-provisioner"));
    let uid = sandbox.put::<PersistentVolumeClaim>("data", claim("static", "1Gi"));
    sandbox.put::<PodView>("a", pod("1").claiming(&["data"]));
    sandbox.settle();
    for (name, size, info) in [("far", "1Gi", "n9"), ("huge", "9Gi", "n0"), ("snug", "2Gi", "n0")] {
        sandbox.put::<PersistentVolume>(name, volume(size, HOST, info));
    }
    sandbox.converge();
    let holders =
        sandbox.list::<PersistentVolume>().into_iter().map(|it| it.spec.claim_ref?.uid).collect_vec();
    assert_eq!(holders, [None, None, Some(uid)]);

    sandbox.put::<PersistentVolumeClaim>("data", bound_to("snug"));
    sandbox.converge();
    assert_eq!(placements(&sandbox), "n0");
}

#[test]
fn a_claim_for_one_pod_passes_from_one_to_the_next() {
    let mut sandbox = sandbox(&["1", "1"]);
    sandbox.put::<PersistentVolume>("disk", json!({}));
    sandbox.put::<PersistentVolumeClaim>(
        "data",
        bound_to("disk").spec(json!({"accessModes": ["ReadWriteOncePod"]})),
    );
    submit(&mut sandbox, 2, pod("0").claiming(&["data"]));
    sandbox.settle();
    assert_eq!(placements(&sandbox), "n0 -");
    sandbox.remove::<PodView>("p0");
    sandbox.settle();
    assert_eq!(placements(&sandbox), "n1");
}

#[test]
fn a_pod_goes_to_the_node_that_its_volume_was_made_for_even_if_others_reach_it() {
    let mut sandbox = sandbox(&["1", "1"]);
    sandbox.put::<StorageClass>("fast", class("example.com/csi"));
    sandbox.put::<PersistentVolumeClaim>("data", claim("fast", "1Gi"));
    sandbox.put::<PodView>("a", pod("1").claiming(&["data"]));
    sandbox.settle();
    sandbox.put::<PersistentVolume>("disk", json!({}));
    sandbox.put::<PersistentVolumeClaim>("data", bound_to("disk"));
    sandbox.settle();
    let claim = sandbox.get::<PersistentVolumeClaim>("data");
    assert_eq!(Some(placements(&sandbox).as_str()), claim.metadata.annotation(volumes::SELECTED_NODE));
}

#[test]
fn a_node_takes_no_more_volumes_than_its_driver_allows() {
    let mut sandbox = sandbox(&["1"]);
    let allow = |count: u32| json!({"spec": {"drivers": [{"name": "d", "allocatable": {"count": count}}]}});
    sandbox.put::<CsiNode>("n0", allow(1));
    for (name, claim) in [("a", "x"), ("b", "x"), ("c", "y"), ("d", "z")] {
        sandbox.put::<PersistentVolume>(claim, json!({"spec": {"csi": {"driver": "d"}}}));
        sandbox.put::<PersistentVolumeClaim>(claim, bound_to(claim));
        sandbox.put::<PodView>(name, pod("0").claiming(&[claim]));
        sandbox.settle();
    }
    assert_eq!(placements(&sandbox), "n0 n0 - -");
    assert!(sandbox.events().concat().contains("1 node(s) exceed max volume count (driver d)"));
    sandbox.remove::<PodView>("d");
    sandbox.put::<CsiNode>("n0", allow(2));
    sandbox.settle();
    assert_eq!(placements(&sandbox), "n0 n0 n0");
}

#[test]
fn a_wait_for_the_first_node_or_for_a_claim_is_a_warning_only_once_it_has_lasted() {
    for (cpus, pod) in [(&[][..], pod("1")), (&["1"][..], pod("1").claiming(&["data"]))] {
        let mut sandbox = sandbox(cpus);
        sandbox.put::<PodView>("p", pod);
        let plans = sandbox.settle();
        assert!(
            plans.starts_with("patch Pod p/status: NotYet(") && plans.ends_with("wake at 30s"),
            "{plans}"
        );
        sandbox.advance(30);
        assert!(sandbox.settle().starts_with("wait: Overdue("));
        sandbox.converge();
    }
}
