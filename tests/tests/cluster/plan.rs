//! `flyball plan`, on the real programs.

use flyball_api::kinds::{ConfigMap, Deployment, PodView};
use flyball_tests::{Cluster, Run, until};
use serde_json::{Value, json};

use crate::{SERVER_ONLY, config_map, hello, hello_pods};

/// The exit code, and all that was printed.
fn plan(cluster: &Cluster, manifest: &str, flags: &str) -> (i32, String) {
    cluster.write("planned.yaml", manifest);
    let source = if manifest.is_empty() { "" } else { "-f planned.yaml" };
    let output = cluster.flyball(&format!("plan {source} {flags}")).output().unwrap();
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[track_caller]
fn assert_says((code, said): (i32, String), expected_code: i32, phrase: &str) {
    assert!(code == expected_code && said.contains(phrase), "expected {phrase:?}; exit {code}:\n{said}");
}

#[tokio::test]
async fn a_plan_changes_nothing_and_then_comes_true() {
    let cluster = Cluster::up("--runtime simulated --managers 1");
    cluster.apply(&hello(2));
    let pods = hello_pods(&cluster).await;
    assert_says(plan(&cluster, &hello(2), ""), 0, "Healthy. No pod would change.");
    let node = pods[0].node().unwrap();
    assert_says(plan(&cluster, "", &format!("--drain {node}")), 0, &format!("evicted from {node}"));

    let quota =
        "{apiVersion: v1, kind: ResourceQuota, metadata: {name: few}, spec: {hard: {pods: 4}}}\n---\n";
    let manifest = quota.to_owned() + &hello(6);
    let (code, said) = plan(&cluster, &manifest, "-o json");
    let report: Value = serde_json::from_str(&said).unwrap();
    assert_eq!((code, &report["healthy"]), (1, &json!(false)));
    assert_eq!(report["objects"][1]["changes"], json!([{"path": "spec.replicas", "before": 2, "after": 6}]));
    let workload = &report["workloads"][0];
    assert_eq!(workload["after"], json!({"wanted": 6, "ready": 4}));
    assert_eq!(workload["problems"][0]["kind"], "refused");
    assert_eq!(cluster.list::<PodView>().await, pods);
    assert_eq!(cluster.flyball("get quota -o name").succeeds(), "");

    cluster.apply(&manifest);
    until("the quota has stopped the Deployment", async || {
        let status = cluster.find::<Deployment>("hello").await.unwrap().status;
        status.ready_replicas == 4 && status.conditions.is_true("ReplicaFailure")
    })
    .await;
}

#[tokio::test]
async fn a_pod_that_waits_for_a_config_map_starts_with_it() {
    let cluster = Cluster::up("--nodes 1 --managers 1");
    let pod = "{apiVersion: v1, kind: Pod, metadata: {name: idle}, spec: {terminationGracePeriodSeconds: 0, containers: [
        {name: main, image: none, command: [sleep, '600'], envFrom: [{configMapRef: {name: settings}}]}]}}";
    assert_says(plan(&cluster, pod, ""), 1, "1 cannot start: ConfigMap settings does not exist");
    cluster.apply(pod);
    let idle = async || cluster.find::<PodView>("idle").await.unwrap();
    until("the agent has tried the pod", async || idle().await.status.start_time.is_some()).await;

    assert_says(plan(&cluster, &config_map("other", "a"), ""), 0, "No pod would change");
    assert_says(plan(&cluster, &config_map("settings", "a"), ""), 0, "pod/idle: 1 pod started");
    assert!(!idle().await.is_ready());
    cluster.apply(&config_map("settings", "a"));
    until("the pod is ready", async || idle().await.is_ready()).await;
}

#[tokio::test]
async fn the_exit_code_tells_a_bad_answer_from_none() {
    let cluster = Cluster::up(SERVER_ONLY);
    assert_says(plan(&cluster, &hello(1), ""), 1, "1 unschedulable");
    assert_says(plan(&cluster, &hello(1).replace("replicas: 1", "replicas: -1"), ""), 1, "spec.replicas");
    assert_says(plan(&cluster, &hello(1).replace("apps/v1", "v1"), ""), 1, "it has Deployment in apps/v1");
    assert_says(plan(&cluster, "a: b: c", ""), 2, "planned.yaml, line 1");
    assert_says(plan(&cluster, "", "--drain nowhere"), 2, r#""nowhere" not found"#);
    assert_says(plan(&cluster, "", ""), 2, "--drain");

    cluster.apply(&config_map("a", "one"));
    assert_says(plan(&cluster, &config_map("a", r#""\e[2J""#), ""), 0, r"data.key: one -> \u{1b}[2J");
    assert_eq!(cluster.find::<ConfigMap>("a").await.unwrap().data["key"], "one");
    cluster.flyball("down").succeeds();
    assert_says(plan(&cluster, &hello(1), ""), 2, "cannot use the Flyball cluster");
}

#[test]
fn no_value_of_a_secret_is_printed() {
    let cluster = Cluster::up(SERVER_ONLY);
    let secret =
        |fields: &str| format!("{{apiVersion: v1, kind: Secret, metadata: {{name: login}}, {fields}}}");
    cluster.apply(&secret("stringData: {word: hunter2}"));
    for (fields, expected_code) in [
        ("stringData: {word: hunter3}", 0),
        ("data: {other: aHVudGVyNA==}", 0),
        ("data: {word: hunter5!}", 1),
        ("type: other, stringData: {word: hunter6}", 1),
    ] {
        for format in ["", "-o json"] {
            let (code, said) = plan(&cluster, &secret(fields), format);
            assert!(
                code == expected_code && !said.contains("hunter") && !said.contains("aHVudGVy"),
                "{said}"
            );
        }
    }
}
