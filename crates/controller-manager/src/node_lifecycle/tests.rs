use std::{ops::Range, time::Duration};

use flyball_api::kinds::{Lease, Phase, PodView, Taint, TaintEffect};
use flyball_control_loop::Sandbox;
use serde_json::{Value, json};

use super::*;
use crate::testing::{pod_names, report};

/// Ready nodes `n0`, `n1` and so on, each with a ready pod of its name that tolerates its loss for 300 s.
fn cluster(nodes: usize) -> Sandbox {
    let mut sandbox = Sandbox::new(Monitor::new(Duration::from_secs(50))).and(Evictor::default());
    let toleration =
        |key| json!({"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 300});
    for name in (0..nodes).map(|n| format!("n{n}")) {
        set_ready(&mut sandbox, &name, "True");
        add_pod(
            &mut sandbox,
            &name,
            &name,
            json!([toleration(Taint::NOT_READY), toleration(Taint::UNREACHABLE)]),
        );
    }
    sandbox.converge();
    sandbox
}

fn add_pod(sandbox: &mut Sandbox, name: &str, node: &str, tolerations: Value) {
    sandbox.put::<PodView>(name, json!({"spec": {"nodeName": node, "tolerations": tolerations}}));
    report(sandbox, name, Phase::Running, true);
}

fn set_ready(sandbox: &mut Sandbox, node: &str, status: &str) {
    let ready = json!({"type": "Ready", "status": status, "lastHeartbeatTime": sandbox.now(), "lastTransitionTime": sandbox.now()});
    sandbox.put::<Node>(node, json!({"status": {"conditions": [ready]}}));
}

/// Lets time pass in steps of 10 s, while the nodes in `alive` renew their leases.
fn pass(sandbox: &mut Sandbox, seconds: u64, alive: Range<usize>) {
    for _ in 0..seconds / 10 {
        sandbox.advance(10);
        for node in alive.clone() {
            sandbox.put::<Lease>(
                &format!("kube-node-lease/n{node}"),
                json!({"spec": {"renewTime": sandbox.now()}}),
            );
        }
        sandbox.settle();
    }
}

fn taints(sandbox: &Sandbox, node: &str) -> Vec<String> {
    let taints = sandbox.get::<Node>(node).spec.taints;
    taints.iter().map(|taint| taint.to_string().replace("node.kubernetes.io/", "")).collect()
}

fn given_up(sandbox: &Sandbox) -> usize {
    let is_evicting =
        |node: &&Node| node.spec.taints.iter().any(|taint| taint.effect == TaintEffect::NoExecute);
    sandbox.list::<Node>().iter().filter(is_evicting).count()
}

fn evicted(sandbox: &Sandbox) -> Vec<String> {
    pod_names(sandbox, |pod| pod.metadata.is_deleting())
}

#[test]
fn a_silent_node_is_marked_after_its_grace_and_its_pods_go_after_their_toleration() {
    let mut sandbox = cluster(3);
    pass(&mut sandbox, 40, 1..3);
    assert!(sandbox.get::<Node>("n0").is_ready());
    pass(&mut sandbox, 10, 1..3);
    assert_eq!(taints(&sandbox, "n0"), ["unreachable:NoSchedule", "unreachable:NoExecute"]);
    assert_eq!(pod_names(&sandbox, PodView::is_ready), ["n1", "n2"]);
    pass(&mut sandbox, 290, 1..3);
    assert!(evicted(&sandbox).is_empty());
    pass(&mut sandbox, 10, 1..3);
    assert_eq!(evicted(&sandbox), ["n0"]);
    assert!(sandbox.get::<PodView>("n0").status.conditions.is_true("DisruptionTarget"));
    sandbox.converge();
}

#[test]
fn a_node_that_comes_back_loses_its_taints_and_keeps_its_pods() {
    let mut sandbox = cluster(3);
    pass(&mut sandbox, 200, 1..3);
    set_ready(&mut sandbox, "n0", "True");
    report(&mut sandbox, "n0", Phase::Running, true);
    pass(&mut sandbox, 400, 0..3);
    assert_eq!(
        (taints(&sandbox, "n0").len(), pod_names(&sandbox, |pod| pod.is_active() && pod.is_ready()).len()),
        (0, 3)
    );
}

#[test]
fn pods_become_unready_when_an_unready_node_falls_silent() {
    let mut sandbox = cluster(3);
    set_ready(&mut sandbox, "n0", "False");
    pass(&mut sandbox, 10, 0..3);
    assert_eq!(taints(&sandbox, "n0"), ["not-ready:NoSchedule", "not-ready:NoExecute"]);
    report(&mut sandbox, "n0", Phase::Running, true);
    pass(&mut sandbox, 10, 0..3);
    assert!(sandbox.get::<PodView>("n0").is_ready());
    pass(&mut sandbox, 50, 1..3);
    assert_eq!(taints(&sandbox, "n0"), ["unreachable:NoSchedule", "unreachable:NoExecute"]);
    assert!(!sandbox.get::<PodView>("n0").is_ready());
}

#[test]
fn lost_nodes_are_evicted_one_at_a_time() {
    let mut sandbox = cluster(10);
    pass(&mut sandbox, 40, 3..10);
    for expected in [1, 2, 3, 3] {
        pass(&mut sandbox, 10, 3..10);
        assert_eq!(given_up(&sandbox), expected);
    }
}

#[test]
fn when_most_nodes_fall_silent_together_no_pod_is_evicted() {
    for alive in [0..0, 0..3] {
        let mut sandbox = cluster(10);
        pass(&mut sandbox, 1000, alive);
        assert_eq!((given_up(&sandbox), evicted(&sandbox).len()), (0, 0));
    }
}

#[test]
fn halted_evictions_are_a_warning_only_for_a_node_that_stays_down_with_pods() {
    for (has_pod, seconds, is_warned) in [(true, 40, false), (false, 100, false), (true, 60, true)] {
        let mut sandbox = cluster(1);
        if !has_pod {
            sandbox.remove::<PodView>("n0");
        }
        set_ready(&mut sandbox, "n0", "False");
        pass(&mut sandbox, seconds, 0..1);
        assert_eq!(sandbox.events().iter().any(|event| event.contains("EvictionsHalted")), is_warned);
    }
}

#[test]
fn after_an_outage_of_the_control_plane_nodes_have_their_whole_grace() {
    let mut sandbox = cluster(3);
    sandbox.advance(3600);
    sandbox.restart();
    pass(&mut sandbox, 40, 0..0);
    assert!(sandbox.list::<Node>().iter().all(Node::is_ready));
}

#[test]
fn each_pod_tolerates_a_taint_for_as_long_as_it_says() {
    let mut sandbox = cluster(1);
    for (name, seconds) in [("brief", json!(20)), ("forever", Value::Null), ("huge", json!(i64::MAX))] {
        add_pod(&mut sandbox, name, "n0", json!([{"operator": "Exists", "tolerationSeconds": seconds}]));
    }
    sandbox.put::<Node>(
        "n0",
        json!({"spec": {"unschedulable": true, "taints": [{"key": "repair", "effect": "NoExecute"}]}}),
    );
    sandbox.settle();
    assert_eq!(taints(&sandbox, "n0"), ["repair:NoExecute", "unschedulable:NoSchedule"]);
    assert_eq!(evicted(&sandbox), ["n0"]);
    pass(&mut sandbox, 20, 0..1);
    assert_eq!(evicted(&sandbox), ["brief", "n0"]);
}

#[test]
fn pod_ranges_never_overlap_and_are_reused() {
    let mut sandbox = Sandbox::new(PodRanges::new("10.0.0.0/22".parse().unwrap()));
    for (node, ranges) in [
        ("large", json!(["10.0.0.0/23"])),
        ("small", json!(["10.0.2.128/25"])),
        ("a", json!([])),
        ("b", json!([])),
    ] {
        sandbox.put::<Node>(node, json!({"spec": {"podCIDRs": ranges}}));
    }
    sandbox.converge();
    assert_eq!(["a", "b"].map(|node| sandbox.get::<Node>(node).spec.pod_cidr), ["10.0.3.0/24", ""]);
    sandbox.delete::<Node>("small");
    sandbox.settle();
    assert_eq!(sandbox.get::<Node>("b").spec.pod_cidr, "10.0.2.0/24");
}
