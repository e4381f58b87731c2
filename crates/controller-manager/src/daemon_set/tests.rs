use std::collections::BTreeSet;

use flyball_api::kinds::{Phase, Pod};
use flyball_control_loop::Sandbox;
use serde_json::{Value, json};

use super::*;
use crate::testing::{
    merged, pod_images, pod_names, report, run_nodes, run_nodes_checking, template, workload,
};

fn sandbox(nodes: usize, spec: Value) -> Sandbox {
    let mut sandbox = Sandbox::new(DaemonSets::default());
    for number in 1..=nodes {
        sandbox.put::<Node>(&format!("n{number}"), json!({}));
    }
    sandbox.put::<DaemonSet>("agent", workload("v1", spec));
    sandbox
}

fn running(nodes: usize, spec: Value) -> Sandbox {
    let mut sandbox = sandbox(nodes, spec);
    run_nodes(&mut sandbox);
    sandbox
}

fn rolling(surge: Value, unavailable: Value) -> Value {
    json!({"updateStrategy": {"rollingUpdate": {"maxSurge": surge, "maxUnavailable": unavailable}}})
}

fn set_image(sandbox: &mut Sandbox, image: &str) {
    sandbox.put::<DaemonSet>("agent", json!({"spec": {"template": template(image)}}));
}

fn roll_out(sandbox: &mut Sandbox, image: &str) -> String {
    set_image(sandbox, image);
    run_nodes(sandbox);
    let images = pod_images(sandbox);
    let mut images: Vec<_> = images.split(' ').collect();
    images.sort();
    images.join(" ")
}

fn tainted(key: &str, effect: &str) -> Value {
    json!({"spec": {"taints": [{"key": key, "effect": effect}]}})
}

/// The node of each active pod.
fn covered(sandbox: &mut Sandbox) -> String {
    sandbox.converge();
    let pods = sandbox.list::<PodView>();
    let mut nodes: Vec<_> = pods.iter().filter(|pod| pod.is_active()).filter_map(node_of).collect();
    nodes.sort();
    nodes.join(" ")
}

fn pod_on(sandbox: &Sandbox, node: &str) -> String {
    pod_names(sandbox, |pod| node_of(pod) == Some(node)).remove(0)
}

fn status(sandbox: &Sandbox) -> DaemonSetStatus {
    sandbox.get::<DaemonSet>("agent").status
}

#[test]
fn a_node_gets_a_pod_if_the_template_admits_it() {
    let zone = json!({"matchExpressions": [{"key": "zone", "operator": "Exists"}]});
    let affinity = json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [zone]}}});
    let in_zone = json!({"metadata": {"labels": {"zone": "a"}}});
    let no_network = tainted("node.kubernetes.io/network-unavailable", "NoSchedule");
    for (pod, node, gets_one) in [
        (json!({}), json!({}), true),
        (json!({"nodeSelector": {"zone": "a"}}), in_zone.clone(), true),
        (json!({"nodeSelector": {"zone": "b"}}), in_zone.clone(), false),
        (json!({"affinity": affinity}), in_zone, true),
        (json!({"affinity": affinity}), json!({}), false),
        (json!({"nodeName": "elsewhere"}), json!({}), false),
        (json!({}), tainted("gpu", "NoSchedule"), false),
        (json!({}), tainted("gpu", "PreferNoSchedule"), true),
        (json!({"tolerations": [{"key": "gpu", "operator": "Exists"}]}), tainted("gpu", "NoExecute"), true),
        (json!({}), tainted("node.kubernetes.io/unschedulable", "NoSchedule"), true),
        (json!({}), tainted("node.kubernetes.io/unreachable", "NoExecute"), true),
        (json!({}), no_network.clone(), false),
        (json!({"hostNetwork": true}), no_network, true),
    ] {
        let mut sandbox = sandbox(0, json!({"template": {"spec": pod}}));
        sandbox.settle();
        sandbox.put::<Node>("n1", node.clone());
        assert_eq!(covered(&mut sandbox) == "n1", gets_one, "{pod} on {node}");
    }
}

#[test]
fn a_pod_is_pinned_labelled_and_outlasts_its_nodes_troubles() {
    let brief = json!({"key": "node.kubernetes.io/not-ready", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 5});
    let mut sandbox = sandbox(1, json!({"template": {"spec": {"tolerations": [brief]}}}));
    sandbox.put::<DaemonSet>(
        "agent",
        json!({"metadata": {"annotations": {annotations::DAEMON_SET_TEMPLATE_GENERATION: "4"}}}),
    );
    assert_eq!(covered(&mut sandbox), "n1");

    let (pod, revision) = (sandbox.list::<Pod>().remove(0), sandbox.list::<ControllerRevision>().remove(0));
    assert_eq!(pod.spec.node_name, None);
    assert_eq!(pod.metadata.label(GENERATION_LABEL), Some("4"));
    assert_eq!(
        format!("agent-{}", pod.metadata.label(labels::CONTROLLER_REVISION_HASH).unwrap()),
        revision.metadata.name
    );
    let limits: Vec<_> =
        pod.spec.tolerations.iter().flatten().map(|toleration| toleration.toleration_seconds).collect();
    assert_eq!(limits, [None; 6]);
}

#[test]
fn no_schedule_spares_a_pod_and_no_execute_removes_it() {
    let mut sandbox = running(3, json!({}));
    sandbox.put::<Node>("n1", tainted("repair", "NoSchedule"));
    sandbox.put::<Node>("n2", tainted("repair", "NoExecute"));
    run_nodes(&mut sandbox);
    assert_eq!(covered(&mut sandbox), "n1 n3");
    let status = status(&sandbox);
    assert_eq!(
        (status.desired_number_scheduled, status.current_number_scheduled, status.number_misscheduled),
        (1, 1, 1)
    );
}

#[test]
fn changes_to_a_node_that_do_not_matter_cause_no_plan() {
    let mut sandbox = running(2, json!({}));
    sandbox.put::<Node>("n1", json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}}));
    sandbox.put::<Node>("n1", json!({"metadata": {"labels": {"rack": "7"}}}));
    sandbox.put::<Node>("n2", tainted("node.kubernetes.io/not-ready", "NoExecute"));
    assert_eq!(sandbox.step(), None);
}

#[test]
fn many_nodes_take_few_plans() {
    let mut sandbox = sandbox(1200, json!({}));
    assert!(std::iter::from_fn(|| sandbox.step()).count() < 10);
    assert_eq!(status(&sandbox).current_number_scheduled, 1200);
}

#[test]
fn duplicates_and_pods_waiting_for_a_removed_node_are_deleted() {
    let mut sandbox = running(1, json!({}));
    let first = pod_on(&sandbox, "n1");
    sandbox.put::<PodView>("a-second", merged(template("v1"), json!({"spec": {"nodeName": "n1"}})));
    sandbox.put::<Node>("n2", json!({}));
    assert_eq!(covered(&mut sandbox), "n1 n2");
    sandbox.remove::<Node>("n2");
    sandbox.converge();
    assert_eq!(pod_names(&sandbox, PodView::is_active), [first]);
}

#[test]
fn a_deleted_pod_is_replaced_once_it_has_stopped() {
    let mut sandbox = running(2, json!({}));
    let pod = pod_on(&sandbox, "n1");
    sandbox.delete::<PodView>(&pod);
    assert_eq!(covered(&mut sandbox), "n2");
    sandbox.remove::<PodView>(&pod);
    assert_eq!(covered(&mut sandbox), "n1 n2");
}

#[test]
fn the_event_for_a_pod_that_has_ended_says_how() {
    for (phase, reason) in [(Phase::Failed, "FailedDaemonPod"), (Phase::Succeeded, "SucceededDaemonPod")] {
        let mut sandbox = running(1, json!({}));
        let pod = pod_names(&sandbox, |_| true).remove(0);
        report(&mut sandbox, &pod, phase, false);
        sandbox.settle();
        assert!(sandbox.events().iter().any(|event| event.contains(reason)), "{reason}");
    }
}

#[test]
fn a_node_that_fails_its_pods_backs_off_alone() {
    let mut sandbox = running(2, json!({}));
    let mut starts = Vec::new();
    for second in 0..20 {
        sandbox.settle();
        let pod = pod_on(&sandbox, "n1");
        if sandbox.get::<PodView>(&pod).is_active() {
            starts.push(second);
            report(&mut sandbox, &pod, Phase::Failed, false);
        }
        sandbox.advance(1);
    }
    assert_eq!(starts, [0, 1, 2, 4, 8, 16]);

    let other = pod_on(&sandbox, "n2");
    report(&mut sandbox, &other, Phase::Failed, false);
    sandbox.settle();
    assert_ne!(pod_on(&sandbox, "n2"), other);
}

#[test]
fn min_ready_seconds_holds_back_availability_and_the_update() {
    let mut sandbox = running(2, json!({"minReadySeconds": 10}));
    let counts = |sandbox: &Sandbox| {
        let status = status(sandbox);
        (
            status.number_ready,
            status.number_available,
            status.number_unavailable,
            status.updated_number_scheduled,
        )
    };
    assert_eq!(counts(&sandbox), (2, 0, 2, 2));
    sandbox.advance(10);
    sandbox.settle();
    assert_eq!(counts(&sandbox), (2, 2, 0, 2));

    assert_eq!(roll_out(&mut sandbox, "v2"), "v1 v2");
    assert_eq!(counts(&sandbox), (2, 1, 1, 1));
    sandbox.advance(10);
    assert_eq!(roll_out(&mut sandbox, "v2"), "v2 v2");
}

#[test]
fn a_bad_template_spreads_no_further_than_the_strategy_allows() {
    for (spec, images) in [
        (json!({}), "bad v1 v1 v1"),
        (rolling(json!(0), json!("30%")), "bad bad v1 v1"),
        (rolling(json!(2), json!(0)), "bad bad v1 v1 v1 v1"),
        (rolling(json!("1%"), json!(0)), "bad v1 v1 v1 v1"),
        (json!({"updateStrategy": {"type": "OnDelete"}}), "v1 v1 v1 v1"),
    ] {
        assert_eq!(roll_out(&mut running(4, spec.clone()), "bad"), images, "{spec}");
    }
}

#[test]
fn three_bad_templates_in_a_row_leave_the_other_pods_serving() {
    for (spec, serving) in [(json!({}), 3), (rolling(json!(1), json!(0)), 4)] {
        let mut sandbox = running(4, spec);
        for image in ["bad1", "bad2", "bad3"] {
            assert_eq!(roll_out(&mut sandbox, image), format!("{image}{}", " v1".repeat(serving)));
        }
        assert_eq!(roll_out(&mut sandbox, "v2"), "v2 v2 v2 v2");
    }
}

#[test]
fn a_rolling_update_keeps_within_its_bounds_throughout() {
    for (surge, unavailable) in [(0, 1), (0, 2), (1, 0), (2, 0)] {
        let mut sandbox =
            running(5, merged(rolling(json!(surge), json!(unavailable)), json!({"revisionHistoryLimit": 0})));
        set_image(&mut sandbox, "v2");
        run_nodes_checking(&mut sandbox, |sandbox| {
            let active: Vec<_> = sandbox.list::<PodView>().into_iter().filter(PodView::is_active).collect();
            let served: BTreeSet<_> = active.iter().filter(|pod| pod.is_ready()).map(node_of).collect();
            assert!(served.len() >= 5 - unavailable && active.len() <= 5 + surge);
        });
        assert_eq!(pod_images(&sandbox), "v2 v2 v2 v2 v2");
        assert_eq!(
            (status(&sandbox).updated_number_scheduled, sandbox.list::<ControllerRevision>().len()),
            (5, 1)
        );
    }
}

#[test]
fn a_pod_that_is_going_completes_no_rollout() {
    let mut sandbox = running(1, json!({}));
    for image in ["v2", "v1"] {
        set_image(&mut sandbox, image);
        sandbox.converge();
    }
    let status = sandbox.get::<DaemonSet>("agent").status;
    assert_eq!((status.updated_number_scheduled, status.number_available), (0, 0));
}

#[test]
fn the_status_follows_a_foreground_deletion() {
    let mut sandbox = running(2, json!({}));
    sandbox.put::<DaemonSet>("agent", json!({"metadata": {"finalizers": ["foregroundDeletion"]}}));
    sandbox.delete::<DaemonSet>("agent");
    sandbox.remove::<ControllerRevision>(&sandbox.list::<ControllerRevision>()[0].metadata.name);
    sandbox.remove::<PodView>(&pod_names(&sandbox, |_| true)[0]);
    sandbox.converge();
    let status = sandbox.get::<DaemonSet>("agent").status;
    assert_eq!((status.current_number_scheduled, status.updated_number_scheduled), (1, 1));
}
