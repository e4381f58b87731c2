use expect_test::expect;
use flyball_control_loop::Sandbox;
use serde_json::json;

use super::*;
use crate::testing::{pod_names, report};

fn with_pod_on_n1() -> Sandbox {
    let mut sandbox = Sandbox::new(PodCollector::keeping(2));
    sandbox.put::<Node>("n1", json!({}));
    sandbox.put::<PodView>("a", json!({"spec": {"nodeName": "n1"}}));
    assert_eq!(sandbox.settle(), "idle");
    sandbox
}

#[test]
fn the_pods_of_a_deleted_node_fail_and_go_after_the_quarantine() {
    let mut sandbox = with_pod_on_n1();
    sandbox.delete::<Node>("n1");
    expect![[r#"
        wait: NodeMissing
        wake at 40s"#]]
    .assert_eq(&sandbox.settle());
    sandbox.advance(40);
    expect![[r#"
        patch Pod a/status: NodeMissing
        then delete Pod a: NodeMissing"#]]
    .assert_eq(&sandbox.settle());
}

#[test]
fn a_node_that_comes_back_in_time_keeps_its_pods() {
    let mut sandbox = with_pod_on_n1();
    sandbox.delete::<Node>("n1");
    sandbox.settle();
    sandbox.advance(39);
    sandbox.put::<Node>("n1", json!({}));
    sandbox.advance(1);
    assert_eq!(sandbox.settle(), "idle");
}

#[test]
fn a_deleted_pod_waits_for_its_node_until_that_is_out_of_service() {
    let mut sandbox = with_pod_on_n1();
    sandbox.delete::<PodView>("a");
    assert_eq!(sandbox.settle(), "idle");
    sandbox.put::<Node>(
        "n1",
        json!({"spec": {"taints": [{"key": Taint::OUT_OF_SERVICE, "effect": "NoExecute"}]}}),
    );
    sandbox.converge();
    assert!(sandbox.find::<PodView>("a").is_none());
}

#[test]
fn a_pod_that_is_deleted_before_it_is_placed_counts_as_failed() {
    let mut sandbox = with_pod_on_n1();
    sandbox.put::<PodView>("b", json!({"metadata": {"finalizers": ["hold"]}}));
    sandbox.delete::<PodView>("b");
    sandbox.converge();
    assert_eq!(sandbox.get::<PodView>("b").status.phase, Phase::Failed);
}

#[test]
fn only_the_newest_finished_pods_are_kept() {
    let mut sandbox = with_pod_on_n1();
    for name in ["z", "y", "x", "w"] {
        sandbox.advance(1);
        sandbox.put::<PodView>(name, json!({}));
        report(&mut sandbox, name, Phase::Succeeded, false);
    }
    sandbox.converge();
    assert_eq!(pod_names(&sandbox, |_| true), ["a", "w", "x"]);
}
