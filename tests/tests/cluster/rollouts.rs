//! The two annotations, on real processes.

use std::fs;

use flyball_api::{
    kinds::{Deployment, Event, ReplicaSet, StatefulSet},
    rollouts::Workload,
};
use flyball_tests::{Cluster, Run, state, until};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::{
    config_map,
    why::{HEALTHY, UNHEALTHY, says},
    workloads::workload,
};

fn annotated(cluster: &Cluster, kind: &str, annotation: &str, script: &str) -> Value {
    let mut manifest = workload(cluster, "apps/v1", kind, script);
    manifest["metadata"]["annotations"] = json!({annotation: "true"});
    manifest["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] = json!(1);
    manifest
}

async fn is_available<K: Workload>(cluster: &Cluster) -> bool {
    cluster.find::<K>("work").await.unwrap().is_fully_available()
}

async fn events(cluster: &Cluster, reason: &str) -> Vec<String> {
    let all = cluster.list::<Event>().await.into_iter().map(|event| json!(event));
    all.filter(|event| event["reason"] == reason).map(|event| event["message"].to_string()).collect()
}

#[tokio::test]
async fn processes_restart_once_for_each_change_of_their_configuration() {
    let cluster = Cluster::up("--nodes 1");
    let secret = |value| {
        format!("---\napiVersion: v1\nkind: Secret\nmetadata: {{name: app}}\nstringData: {{word: {value}}}\n")
    };
    let script = r#"echo "$key $word" >> "$SHARED/runs"; exec sleep 9999"#;
    let mut web = annotated(&cluster, "Deployment", "flyball/restart-on-config-change", script);
    web["spec"]["template"]["spec"]["containers"][0]["envFrom"] =
        json!([{"configMapRef": {"name": "app"}}, {"secretRef": {"name": "app"}}]);
    let has_run = async |runs: &str| {
        let written = || fs::read_to_string(cluster.dir().join("runs")).unwrap_or_default();
        until(runs, async || written() == runs && is_available::<Deployment>(&cluster).await).await;
    };

    cluster.apply(&(config_map("app", "a") + &secret("one")));
    cluster.apply(&web.to_string());
    has_run("a one\n").await;
    cluster.apply(&config_map("app", "b"));
    has_run("a one\nb one\n").await;
    until("an event says why", async || events(&cluster, "ConfigChanged").await.len() == 1).await;

    cluster.apply(&web.to_string());
    for (name, pid) in
        cluster.daemons().into_iter().filter(|(name, _)| name.starts_with("controller-manager"))
    {
        cluster.signal(&name, Signal::KILL);
        until("the manager is gone", async || state(pid).is_none()).await;
    }
    cluster.apply(&secret("two"));
    cluster.flyball("up").succeeds();
    has_run("a one\nb one\nb two\n").await;
    assert_eq!(cluster.list::<ReplicaSet>().await.len(), 3);
}

#[tokio::test]
async fn a_process_that_keeps_crashing_gives_way_to_the_one_that_worked() {
    let cluster = Cluster::up("--nodes 1");
    let apply = |script| {
        let mut set = annotated(&cluster, "StatefulSet", "flyball/auto-rollback", script);
        set["spec"]["revisionHistoryLimit"] = json!(0);
        cluster.apply(&set.to_string());
    };
    let template = async || cluster.find::<StatefulSet>("work").await.unwrap().spec.template;
    apply("exec sleep 9999");
    until("the first revision is available", async || is_available::<StatefulSet>(&cluster).await).await;
    let good = template().await;

    apply("exit 3");
    until("it is back", async || template().await == good && is_available::<StatefulSet>(&cluster).await)
        .await;
    until("an event says so", async || !events(&cluster, "RolledBack").await.is_empty()).await;
    let said = events(&cluster, "RolledBack").await.concat();
    assert!(
        said.contains("from revision 2 to revision 1, because container main of pod work-0 is in a crash"),
        "{said}"
    );
    // The rollback has taken over no field, so this meets no conflict.
    apply("exec sleep 9998");
}

#[tokio::test]
async fn why_says_that_no_new_pod_can_start_after_a_bad_config_map_is_rolled_back() {
    let cluster = Cluster::up("--nodes 1 --managers 1");
    let script = r#"[ "$key" = good ] && exec sleep 9999"#;
    let mut web = annotated(&cluster, "Deployment", "flyball/restart-on-config-change", script);
    web["metadata"]["annotations"]["flyball/auto-rollback"] = json!("true");
    // Keeps a pod that is about to crash from replacing the one that runs.
    web["spec"]["minReadySeconds"] = json!(3);
    web["spec"]["template"]["spec"]["containers"][0]["envFrom"] = json!([{"configMapRef": {"name": "app"}}]);
    cluster.apply(&config_map("app", "good"));
    cluster.apply(&web.to_string());
    until("it is available", async || is_available::<Deployment>(&cluster).await).await;

    cluster.apply(&config_map("app", "bad"));
    until("it is rolled back", async || !events(&cluster, "RolledBack").await.is_empty()).await;
    until("it is available again", async || is_available::<Deployment>(&cluster).await).await;
    let undo = "undo configmap/app -n default";
    for question in ["deploy/work", "ns/default"] {
        says(&cluster, question, UNHEALTHY, &["1 of 1 pod available", "no new pod can start", undo]);
    }
    cluster.flyball(undo).succeeds();
    says(&cluster, "ns/default", HEALTHY, &[]);
}
