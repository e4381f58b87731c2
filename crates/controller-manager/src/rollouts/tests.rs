//! Rollbacks run here together with the workloads' own controllers. What the API server makes of a
//! restart's empty patch is tested there.

use expect_test::expect;
use flyball_api::{
    kinds::{ConfigMap, Node, Phase, Pod, PodView, ReplicaSet, Secret},
    rollouts::{AUTO_ROLLBACK, CONFIG_DIGESTS, LAST_AVAILABLE, RESTART_ON_CONFIG_CHANGE, RESTARTED},
};
use flyball_control_loop::{Sandbox, Verb};
use serde_json::{Value, json};

use super::{kinds::RolloutKind, *};
use crate::{
    daemon_set::DaemonSets,
    deployment::Deployments,
    replica_set::Replicator,
    stateful_set::StatefulSets,
    testing::{merged, pod_images, pod_names, report, run_nodes, template, workload},
};

fn annotated(annotations: Value) -> Value {
    json!({"metadata": {"annotations": annotations}})
}

fn restarting(wish: &str) -> Sandbox {
    let mut sandbox = Sandbox::new(Restarts::<Deployment>::default());
    let volumes =
        json!([{"name": "a", "configMap": {"name": "app"}}, {"name": "b", "secret": {"secretName": "keys"}}]);
    let web = workload("v1", json!({"template": {"spec": {"volumes": volumes}}}));
    sandbox.put::<Deployment>("web", merged(web, annotated(json!({RESTART_ON_CONFIG_CHANGE: wish}))));
    sandbox
}

#[test]
fn changes_to_a_workloads_sources_are_gathered_into_one_check() {
    let mut sandbox = restarting("true");
    expect!["patch Deployment web: ConfigMayHaveChanged"].assert_eq(&sandbox.settle());
    sandbox.put::<ConfigMap>("keys", json!({}));
    sandbox.put::<ConfigMap>("elsewhere/app", json!({}));
    sandbox.put::<Deployment>("web", json!({"status": {"replicas": 1}}));
    expect!["idle"].assert_eq(&sandbox.settle());

    sandbox.put::<ConfigMap>("app", json!({}));
    sandbox.put::<Secret>("keys", json!({}));
    expect![[r#"
        wait: MoreMayChange
        wake at 1s"#]]
    .assert_eq(&sandbox.settle());
    sandbox.advance(1);
    expect!["patch Deployment web: ConfigMayHaveChanged"].assert_eq(&sandbox.settle());

    sandbox.put::<Deployment>("web", annotated(json!({RESTART_ON_CONFIG_CHANGE: null})));
    sandbox.put::<ConfigMap>("app", json!({"data": {"a": "b"}}));
    expect!["idle"].assert_eq(&sandbox.settle());
}

#[test]
fn a_workload_that_does_not_ask_is_never_planned() {
    let mut sandbox = restarting("false");
    sandbox.put::<ConfigMap>("app", json!({}));
    assert_eq!(sandbox.step(), None);
}

#[test]
fn a_restart_has_one_event_and_a_new_leader_checks_again() {
    let mut sandbox = restarting("true");
    sandbox.settle();
    let template = annotated(json!({RESTARTED: "generation 2: Secret keys changed"}));
    let restarted =
        merged(annotated(json!({CONFIG_DIGESTS: "new"})), json!({"spec": {"template": template}}));
    sandbox.put::<Deployment>("web", restarted);
    sandbox.settle();
    sandbox.restart();
    expect!["patch Deployment web: ConfigMayHaveChanged"].assert_eq(&sandbox.settle());
    assert_eq!(
        sandbox.events(),
        ["web ConfigChanged: The pods have a new template, because Secret keys changed"]
    );
}

/// Two pods of `image`, in a workload that keeps no history.
fn started<K: RolloutKind>(image: &str, spec: Value) -> Sandbox {
    let mut sandbox = Sandbox::new(Rollbacks::<K>::default())
        .and(Deployments)
        .and(Replicator::<ReplicaSet>::default())
        .and(StatefulSets::default())
        .and(DaemonSets::default());
    for node in ["n1", "n2"] {
        sandbox.put::<Node>(node, json!({}));
    }
    let usual = json!({
        "replicas": 2, "revisionHistoryLimit": 0, "progressDeadlineSeconds": 600,
        "strategy": {"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}},
    });
    sandbox.put::<K>(
        "web",
        merged(workload(image, merged(usual, spec)), annotated(json!({AUTO_ROLLBACK: "true"}))),
    );
    run_nodes(&mut sandbox);
    sandbox
}

fn proven<K: RolloutKind>(spec: Value) -> Sandbox {
    let mut sandbox = started::<K>("v1", spec);
    pass(&mut sandbox, 10);
    sandbox
}

fn pass(sandbox: &mut Sandbox, seconds: u64) {
    sandbox.advance(seconds);
    sandbox.settle();
}

fn roll<K: RolloutKind>(sandbox: &mut Sandbox, image: &str) {
    sandbox.put::<K>("web", json!({"spec": {"template": template(image)}}));
    run_nodes(sandbox);
}

/// Has a pod of `image` back off after so many restarts.
fn crash(sandbox: &mut Sandbox, image: &str, restarts: i32) {
    let runs_it = |pod: &Pod| pod.spec.containers[0].image.as_deref() == Some(image);
    let name = sandbox.list::<Pod>().into_iter().find(runs_it).unwrap().metadata.name;
    let state = json!({"waiting": {"reason": "CrashLoopBackOff"}});
    let container = json!({"name": "main", "image": image, "imageID": "", "ready": false, "restartCount": restarts, "state": state});
    report(sandbox, &name, Phase::Running, false);
    sandbox.put::<PodView>(&name, json!({"status": {"containerStatuses": [container]}}));
}

fn image<K: RolloutKind>(sandbox: &Sandbox) -> String {
    json!(sandbox.get::<K>("web").pod_template())["spec"]["containers"][0]["image"].as_str().unwrap().into()
}

/// The events of the rollback controller, up to their reason why.
fn verdicts(sandbox: &mut Sandbox) -> Vec<String> {
    let events = sandbox.events().into_iter();
    events.filter_map(|event| Some(event.split_once(", because")?.0.to_owned())).collect()
}

macro_rules! for_each_kind {
    ($test:ident) => {
        $test::<Deployment>();
        $test::<StatefulSet>();
        $test::<DaemonSet>();
    };
}

#[test]
fn a_template_is_recorded_after_ten_steady_seconds_and_gone_back_to() {
    let mut sandbox = started::<StatefulSet>("v1", json!({}));
    sandbox.advance(9);
    expect!["idle"].assert_eq(&sandbox.settle());
    sandbox.advance(1);
    expect!["patch StatefulSet web/status: StayedAvailable"].assert_eq(&sandbox.settle());

    roll::<StatefulSet>(&mut sandbox, "bad");
    crash(&mut sandbox, "bad", 1);
    expect![[r#"
        wait: ProgressDeadline
        wake at 610s"#]]
    .assert_eq(&sandbox.settle());
    crash(&mut sandbox, "bad", 2);
    expect![[r#"
        patch StatefulSet web: Failed { from: 2, to: 1, failure: CrashLoop { pod: "web-1", container: "main", restarts: 2 }, restart: None }
        wait: ProgressDeadline
        wake at 610s"#]]
    .assert_eq(&sandbox.step().unwrap());
    assert_eq!(
        sandbox.events().pop().unwrap(),
        "web RolledBack: Rolled back from revision 2 to revision 1, \
         because container main of pod web-1 is in a crash loop, after 2 restarts"
    );
}

#[test]
fn a_crash_loop_goes_back_to_the_last_available_revision_once_for_each_attempt() {
    fn test<K: RolloutKind>() {
        let mut sandbox = proven::<K>(json!({}));
        roll::<K>(&mut sandbox, "bad-but-quiet");
        for _ in 0..2 {
            roll::<K>(&mut sandbox, "bad");
            crash(&mut sandbox, "bad", 2);
            run_nodes(&mut sandbox);
            assert_eq!(pod_images(&sandbox), "v1 v1");
            assert!(pod_names(&sandbox, |pod| !pod.is_ready()).is_empty());
            assert_eq!(verdicts(&mut sandbox).len(), 1);
        }
        // As when a ConfigMap is at fault.
        crash(&mut sandbox, "v1", 5);
        pass(&mut sandbox, 1000);
        assert_eq!((image::<K>(&sandbox), verdicts(&mut sandbox)), ("v1".into(), vec![]));
    }
    for_each_kind!(test);
}

#[test]
fn a_moment_of_availability_proves_nothing_and_prunes_nothing() {
    fn test<K: RolloutKind>() {
        let mut sandbox = proven::<K>(json!({}));
        roll::<K>(&mut sandbox, "v2");
        pass(&mut sandbox, 9);
        assert!(sandbox.get::<K>("web").is_fully_available());
        crash(&mut sandbox, "v2", 2);
        run_nodes(&mut sandbox);
        assert_eq!(pod_images(&sandbox), "v1 v1");

        roll::<K>(&mut sandbox, "v3");
        pass(&mut sandbox, 10);
        crash(&mut sandbox, "v3", 2);
        sandbox.settle();
        assert_eq!(image::<K>(&sandbox), "v3");
        assert_eq!(sandbox.list::<K::Revision>().len(), 1);
    }
    for_each_kind!(test);
}

#[test]
fn old_pods_do_not_count_and_the_deadline_does() {
    fn test<K: RolloutKind>() {
        let mut sandbox = proven::<K>(json!({}));
        roll::<K>(&mut sandbox, "bad");
        sandbox.forbid(|write| matches!(write.verb, Verb::Delete(_)));
        crash(&mut sandbox, "v1", 5);
        sandbox.settle();
        pass(&mut sandbox, 599);
        assert_eq!(image::<K>(&sandbox), "bad");
        pass(&mut sandbox, 2);
        assert_eq!(verdicts(&mut sandbox), ["web RolledBack: Rolled back from revision 2 to revision 1"]);
    }
    for_each_kind!(test);
}

#[test]
fn with_no_good_revision_it_says_so_once() {
    fn test<K: RolloutKind>() {
        let mut sandbox = started::<K>("bad", json!({}));
        for restarts in 2..5 {
            crash(&mut sandbox, "bad", restarts);
            pass(&mut sandbox, 1000);
        }
        assert_eq!(verdicts(&mut sandbox), ["web NoGoodRevision: Revision 1 has failed"]);
        assert_eq!(sandbox.get::<K>("web").meta().annotation(LAST_AVAILABLE), None);
    }
    for_each_kind!(test);
}

#[test]
fn a_rollout_that_its_user_holds_back_is_left_alone() {
    for strategy in [json!({"type": "OnDelete"}), json!({"rollingUpdate": {"partition": 1}})] {
        let mut sandbox = proven::<StatefulSet>(json!({"updateStrategy": strategy}));
        roll::<StatefulSet>(&mut sandbox, "v2");
        pass(&mut sandbox, 1000);
        assert_eq!(image::<StatefulSet>(&sandbox), "v2");
    }

    let mut sandbox = proven::<Deployment>(json!({}));
    roll::<Deployment>(&mut sandbox, "bad");
    for (paused, expected) in [(true, "bad"), (false, "v1")] {
        sandbox.put::<Deployment>("web", json!({"spec": {"paused": paused}}));
        crash(&mut sandbox, "bad", 2);
        sandbox.settle();
        assert_eq!(image::<Deployment>(&sandbox), expected);
    }
}

#[test]
fn a_deadline_can_be_set_and_a_rollback_names_the_revision_that_it_judged() {
    let mut sandbox = proven::<DaemonSet>(json!({}));
    sandbox.put::<DaemonSet>("web", annotated(json!({"flyball/progress-deadline-seconds": "30"})));
    roll::<DaemonSet>(&mut sandbox, "bad");
    let judged = json!(sandbox.get::<DaemonSet>("web").metadata.revision);
    sandbox.forbid(
        move |write| !matches!(&write.verb, Verb::Patch(it) if it["metadata"]["resourceVersion"] == judged),
    );
    sandbox.advance(30);
    expect!["patch DaemonSet web: Failed { from: 2, to: 1, failure: ProgressDeadline, restart: None }"]
        .assert_eq(&sandbox.step().unwrap());
    assert_eq!(image::<DaemonSet>(&sandbox), "v1");
}

#[test]
fn a_rollback_names_the_restart_that_it_takes_back() {
    let mut sandbox = proven::<Deployment>(json!({}));
    let restarted = annotated(json!({RESTARTED: "generation 2: Secret keys changed"}));
    sandbox.put::<Deployment>("web", json!({"spec": {"template": merged(template("bad"), restarted)}}));
    run_nodes(&mut sandbox);
    crash(&mut sandbox, "bad", 2);
    sandbox.settle();
    let words = r#"takes back the restart for "Secret keys changed""#;
    assert!(sandbox.events().iter().any(|event| event.contains(words)));
}
