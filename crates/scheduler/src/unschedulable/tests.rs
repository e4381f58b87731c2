use flyball_api::kinds::{Namespace, Node, PodView};
use flyball_control_loop::Sandbox;
use serde_json::{Value, json};

use crate::{Scheduler, testing::*};

/// Every plan that is due, idle ones included.
fn plans(sandbox: &mut Sandbox) -> Vec<String> {
    std::iter::from_fn(|| sandbox.step()).take(1000).collect()
}

fn waiting(bound: Vec<Value>, pods: impl IntoIterator<Item = Value>) -> Sandbox {
    let mut sandbox = Sandbox::new(Scheduler::default());
    sandbox.put::<Namespace>("default", json!({}));
    sandbox.put::<Node>("n", node("n", "4").label(ZONE, "a"));
    for (prefix, pods) in [("r", bound), ("w", pods.into_iter().collect())] {
        for (number, pod) in pods.into_iter().enumerate() {
            sandbox.put::<PodView>(&format!("{prefix}{number}"), pod);
        }
    }
    assert!(plans(&mut sandbox).iter().all(|plan| plan.contains("Unschedulable")));
    sandbox
}

#[test]
fn room_for_one_costs_one_plan_however_many_wait() {
    for step in [0, 1] {
        let pods = (0..100).map(|number| pod(&format!("{}m", 2500 + step * number)));
        let mut sandbox = waiting(vec![pod("3").on("n"), pod("1").on("n")], pods);
        sandbox.put::<PodView>("r0", json!({"status": {"phase": "Running"}}));
        sandbox.put::<Node>("n", json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}}));
        sandbox.remove::<PodView>("r1");
        assert_eq!(plans(&mut sandbox), [""; 0]);

        sandbox.remove::<PodView>("r0");
        assert_eq!(plans(&mut sandbox).len(), 1);
        assert!(sandbox.get::<PodView>("w0").node().is_some());
    }
}

#[test]
fn room_goes_by_priority_until_it_is_used_up() {
    let mut sandbox =
        waiting(vec![pod("4").on("n").priority(9)], [1, 1, 1, 2, 2].map(|it| pod("1").priority(it)));
    sandbox.remove::<PodView>("r0");
    let bound: Vec<_> =
        plans(&mut sandbox).iter().map(|plan| plan["create Pod ".len()..][..2].to_owned()).collect();
    assert_eq!(bound, ["w3", "w4", "w0", "w1"]);
}

#[test]
fn each_kind_of_wait_ends_with_its_cause() {
    let near = |term: Value| pod("0").affinity("podAffinity", REQUIRED, json!([term]));
    let apart = || pod("0").affinity("podAntiAffinity", REQUIRED, json!([term("db", ZONE)]));
    let in_red = term("db", ZONE).with(json!({"namespaceSelector": {"matchLabels": {"team": "red"}}}));
    let picky = || pod("0").spec(json!({"nodeSelector": {"disk": "ssd"}}));
    let cases: [(_, _, fn(&mut Sandbox)); 8] = [
        (vec![], pod("5"), |it| _ = it.put::<Node>("n", node("n", "5"))),
        (vec![], picky(), |it| _ = it.put::<Node>("n", json!({}).label("disk", "ssd"))),
        (vec![], picky(), |it| _ = it.put::<PodView>("w0", json!({"spec": {"nodeSelector": null}}))),
        (vec![pod("4").on("n")], pod("1"), |it| {
            _ = it.put::<PodView>("r0", json!({"status": {"phase": "Failed"}}))
        }),
        (vec![], near(term("db", ZONE)), |it| _ = it.put::<PodView>("db", app("db"))),
        (vec![app("db").on("n")], apart(), |it| _ = it.put::<PodView>("r0", app("cache"))),
        (vec![apart().on("n")], app("db"), |it| it.remove::<PodView>("r0")),
        (vec![app("db").on("n")], near(in_red), |it| {
            _ = it.put::<Namespace>("default", json!({}).label("team", "red"))
        }),
    ];
    for (number, (pods, pod, relieve)) in cases.into_iter().enumerate() {
        let mut sandbox = waiting(pods, [pod]);
        relieve(&mut sandbox);
        sandbox.converge();
        assert!(sandbox.get::<PodView>("w0").node().is_some(), "case {number}");
    }
}

#[test]
fn counts_follow_a_node_into_another_zone() {
    let apart = pod("0").affinity("podAntiAffinity", REQUIRED, json!([term("db", ZONE)]));
    let mut sandbox = waiting(vec![app("db").on("n")], [apart]);
    sandbox.put::<Node>("m", node("m", "4").label(ZONE, "a"));
    sandbox.settle();
    assert_eq!(sandbox.get::<PodView>("w0").node(), None);
    sandbox.put::<Node>("n", json!({}).label(ZONE, "b"));
    sandbox.converge();
    assert_eq!(sandbox.get::<PodView>("w0").node().unwrap(), "m");
}

#[test]
fn a_new_reason_is_reported_at_once_and_a_new_number_later() {
    let mut sandbox = waiting(vec![], [pod("5"), pod("5")]);
    let messages = |sandbox: &mut Sandbox| {
        sandbox.settle();
        ["w0", "w1"].map(|name| sandbox.get::<PodView>(name).status.conditions.0[0].message.clone())
    };
    let before = messages(&mut sandbox);
    sandbox.put::<Node>("n", node("n", "3"));
    assert_eq!(messages(&mut sandbox), before);
    sandbox.advance(30);
    assert_eq!(messages(&mut sandbox), [before[0].replace("most 4", "most 3"), before[1].clone()]);
    sandbox.put::<Node>("n", json!({"spec": {"unschedulable": true}}));
    assert!(messages(&mut sandbox).iter().all(|message| message.ends_with("1 node(s) were unschedulable.")));
}

#[test]
fn a_new_pod_reuses_a_recent_diagnosis_but_never_misses_room() {
    let mut sandbox = Sandbox::new(Scheduler::default());
    for name in (0..30).map(|number| format!("n{number}")) {
        sandbox.put::<Node>(&name, node(&name, "4"));
        sandbox.put::<PodView>(&name, pod(if name == "n0" { "2" } else { "3" }).on(&name));
    }
    let join = |sandbox: &mut Sandbox, name: &str| {
        sandbox.put::<PodView>(name, pod("4"));
        sandbox.settle();
        sandbox.get::<PodView>(name)
    };
    let first = join(&mut sandbox, "a");
    sandbox.put::<PodView>("small", pod("1").on("n0"));
    assert_eq!(join(&mut sandbox, "b").status.conditions, first.status.conditions);

    sandbox.remove::<PodView>("n1");
    sandbox.remove::<PodView>("n2");
    sandbox.remove::<PodView>("n3");
    join(&mut sandbox, "c");
    assert!(["a", "b", "c"].iter().all(|name| sandbox.get::<PodView>(name).node().is_some()));
}

#[test]
fn a_reused_diagnosis_still_expires() {
    let mut sandbox = Sandbox::new(Scheduler::default());
    let names = Vec::from_iter((0..30).map(|number| format!("n{number}")));
    for name in &names {
        sandbox.put::<Node>(name, node(name, "4"));
    }
    for (number, name) in names.iter().cycle().take(40).enumerate() {
        sandbox.put::<PodView>(&format!("small{number}"), pod("1").on(name));
        sandbox.put::<PodView>(&format!("large{number}"), pod("5"));
        sandbox.settle();
    }
    let message = |name: &str| sandbox.get::<PodView>(name).status.conditions.0[0].message.clone();
    assert_ne!(message("large39"), message("large0"));
}
