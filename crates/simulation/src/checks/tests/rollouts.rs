use flyball_api::rollouts::{AUTO_ROLLBACK, LAST_AVAILABLE, RESTART_ON_CONFIG_CHANGE, RESTARTED};

use super::*;

fn app(image: &str) -> Value {
    let container = json!({"image": image, "envFrom": [{"configMapRef": {"name": "config"}}]});
    json!({
        "metadata": {"annotations": {RESTART_ON_CONFIG_CHANGE: "true", AUTO_ROLLBACK: "true"}},
        "spec": {"replicas": 1, "template": {"metadata": {"labels": {"a": "b"}}, "spec": {"containers": [container]}}},
    })
}

fn restarted(restart: &str) -> Value {
    with(app("good"), "spec.template.metadata.annotations", json!({RESTARTED: restart}))
}

fn available(app: Value) -> Value {
    with(
        app,
        "status",
        json!({"observedGeneration": 0, "replicas": 1, "updatedReplicas": 1, "availableReplicas": 1}),
    )
}

fn recorded(mut app: Value) -> Value {
    app["metadata"]["annotations"][LAST_AVAILABLE] = json!("good");
    app
}

fn crashing(image: &str, restarts: u8) -> Value {
    let container = json!({"restartCount": restarts, "state": {"waiting": {"reason": "CrashLoopBackOff"}}});
    json!({
        "metadata": {"labels": {"a": "b"}},
        "spec": {"containers": [{"image": image}]},
        "status": {"containerStatuses": [container]},
    })
}

fn configured(check: &str) -> History {
    History::judged_by(check).put(CONFIG_MAPS, "config", json!({"data": 1})).put(
        STATEFUL_SETS,
        "db",
        app("good"),
    )
}

#[test]
fn restarts_that_are_doubled_or_dropped() {
    let once = || {
        let changed = configured("no restart is doubled").put(CONFIG_MAPS, "config", json!({"data": 2}));
        changed.put(STATEFUL_SETS, "db", restarted("first"))
    };
    let rewritten = once().remove(CONFIG_MAPS, "config").put(CONFIG_MAPS, "config", json!({"data": 2}));
    rewritten
        .put(STATEFUL_SETS, "db", restarted("second"))
        .ends_badly("statefulsets/db has had 2 restarts for 1 changes");
    once()
        .put(STATEFUL_SETS, "db", app("good"))
        .ends_badly("an edit of statefulsets/db has dropped its last restart");
}

#[test]
fn a_restart_is_owed_until_it_is_made() {
    let changed = || configured("no restart is lost").put(CONFIG_MAPS, "config", json!({"data": 2}));
    changed().ends_badly("statefulsets/db has not restarted for configmaps/config");
    assert_eq!(changed().put(STATEFUL_SETS, "db", restarted("first")).verdicts.pop(), Some(Ok(())));
}

#[test]
fn rollbacks_without_cause_or_to_the_wrong_template() {
    let is_sound = "statefulsets/db was rolled back, and had not failed";
    let up = || configured("no rollback without cause").put(STATEFUL_SETS, "db", available(app("good")));
    let bad = || up().put(STATEFUL_SETS, "db", recorded(app("bad")));
    let failed = || bad().put(PODS, "db-0", crashing("bad", 2));
    let back =
        |history: History, image| history.by_controller().put(STATEFUL_SETS, "db", recorded(app(image)));

    back(bad().put(PODS, "db-0", crashing("bad", 1)), "good").ends_badly(is_sound);
    back(bad().put(PODS, "db-0", crashing("good", 5)), "good").ends_badly(is_sound);
    back(failed().put(STATEFUL_SETS, "db", recorded(app("newer"))), "good").ends_badly(is_sound);
    back(back(failed(), "good").put(PODS, "db-0", crashing("good", 5)), "bad")
        .ends_badly("statefulsets/db was rolled back, and not to its last available template");
    up().put(STATEFUL_SETS, "db", app("bad"))
        .ends_badly("statefulsets/db has left an available template, and not recorded it");
    configured("no rollback without cause")
        .put(STATEFUL_SETS, "db", recorded(app("good")))
        .ends_badly("statefulsets/db has recorded a template that is not fully available");
}
