//! `flyball history` and `flyball undo`.

use std::{fs, path::Path, process::Command};

use flyball_api::kinds::Namespace;
use flyball_tests::{Cluster, Run, program, until};
use rustix::process::Signal;
use serde_json::Value;

use crate::{SERVER_ONLY, config_map, hello, hello_pods};

const VIEWER: &str = "
{apiVersion: rbac.authorization.k8s.io/v1, kind: RoleBinding, metadata: {name: ada},
 roleRef: {kind: ClusterRole, name: view}, subjects: [{kind: User, name: ada}]}";

fn secret(value: &str) -> String {
    format!("---\n{{apiVersion: v1, kind: Secret, metadata: {{name: login}}, data: {{key: {value}}}}}\n")
}

/// The lines of the output, less the numbers and times of the changes.
fn story(command: &mut Command) -> Vec<String> {
    let said = command.succeeds();
    said.lines().map(|line| line.split_once("Z  ").map_or(line, |(_, rest)| rest).trim().to_owned()).collect()
}

fn object(cluster: &Cluster, words: &str) -> Value {
    cluster.flyball(&format!("get {words} -o json")).succeeds().parse().unwrap()
}

fn holds(path: &Path, text: &str) -> bool {
    match fs::read_dir(path) {
        Ok(entries) => entries.flatten().any(|entry| holds(&entry.path(), text)),
        Err(_) => String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).contains(text),
    }
}

#[tokio::test]
async fn history_survives_a_kill_and_a_restore_and_shows_each_user_their_part() {
    const OLD: &str = "b2xkLXBhc3N3b3Jk";
    let cluster = Cluster::up(SERVER_ONLY);
    cluster.apply(VIEWER);
    cluster.apply(&(config_map("a", "first-value") + &secret(OLD)));
    cluster.apply(&(config_map("a", "second-value") + &secret("bmV3")));
    cluster.flyball("kubeconfig ada --out ada").succeeds();
    let everything = cluster.flyball("history").succeeds();

    let pid = cluster.pid("apiserver-0");
    cluster.signal("apiserver-0", Signal::KILL);
    until("the API server is gone", async || flyball_tests::state(pid).is_none()).await;
    let data = cluster.dir().join("data");
    assert!(holds(&data, "first-value") && !holds(&data, OLD));
    cluster.flyball("up").succeeds();
    assert_eq!(cluster.flyball("history --since 1h").succeeds(), everything);
    assert_eq!(
        story(&mut cluster.flyball("history secret/login --limit 1")),
        ["flyball-admin updated secret/login in default (flyball)", "~ data.key: (hidden)"]
    );
    assert!(!cluster.flyball("history -A -o json").succeeds().contains(OLD));

    let as_ada = |arguments: &str| {
        let mut command = Command::new(program("flyball"));
        command.args(arguments.split(' ')).env("KUBECONFIG", cluster.scratch().join("ada"));
        command
    };
    let visible = [
        "flyball-admin updated configmap/a in default (flyball)",
        "~ data.key: (hidden)",
        "flyball-admin created configmap/a in default (flyball)",
    ];
    assert_eq!(story(&mut as_ada("history -A")), visible);
    assert!(!as_ada("history -o json").succeeds().contains("first-value"));
    as_ada("history secret/login").fails_with(r#"User "ada" cannot get"#);
    as_ada("undo cm/a").fails_with(r#"User "ada" cannot update"#);

    for step in ["backup saved", "down", "restore saved --force", "up"] {
        cluster.flyball(step).succeeds();
    }
    assert_eq!(cluster.flyball("history").succeeds(), everything);
    cluster.flyball("undo secret/login").succeeds();
    assert_eq!(object(&cluster, "secret/login")["data"]["key"], OLD);
}

#[tokio::test]
async fn a_workload_and_a_whole_namespace_come_back() {
    let cluster = Cluster::up("--runtime simulated --nodes 1 --managers 1");
    cluster.apply(&hello(1));
    hello_pods(&cluster).await;
    cluster.apply(&hello(2));
    assert_eq!(story(&mut cluster.flyball("undo deploy/hello"))[1..], ["~ spec.replicas: 2 -> 1"]);
    cluster.flyball("delete deploy/hello").succeeds();
    assert!(cluster.flyball("undo deploy hello").succeeds().contains("note: the pods"));
    assert_eq!(hello_pods(&cluster).await.len(), 1);
    assert_eq!(cluster.flyball("history pods").succeeds(), "");

    cluster.apply("{apiVersion: v1, kind: Namespace, metadata: {name: shop}}");
    cluster.write("shop.yaml", &(hello(1) + &config_map("prices", "low") + &secret("bmV3")));
    cluster.flyball("apply -f shop.yaml -n shop").succeeds();
    cluster.flyball("delete namespace shop").succeeds();
    cluster.flyball("undo cm/prices -n shop").fails_with(r#"namespaces "shop" not found"#);
    let tried = cluster.flyball("undo ns/shop --dry-run").succeeds();
    assert!(tried.contains("+ deployment.apps/hello in shop"), "{tried}");
    assert_eq!(cluster.find::<Namespace>("shop").await, None);

    cluster.flyball("undo ns/shop").succeeds();
    assert_eq!(object(&cluster, "cm/prices -n shop")["data"]["key"], "low");
    assert_eq!(object(&cluster, "secret/login -n shop")["data"]["key"], "bmV3");
    until("the pod is back", async || {
        object(&cluster, "deploy/hello -n shop")["status"]["readyReplicas"] == 1
    })
    .await;
}

#[test]
fn an_undo_that_leaves_something_out_fails() {
    let cluster = Cluster::unstarted();
    cluster
        .flyball("up --port 0 --nodes 0 --managers 1 --schedulers 0")
        .env("FLYBALL_HISTORY_MIB", "1")
        .succeeds();
    cluster.apply("{apiVersion: v1, kind: Namespace, metadata: {name: shop}}");
    let maps: String =
        (0..10).map(|number| config_map(&format!("c{number}"), &"x".repeat(200_000))).collect();
    cluster.write("maps.yaml", &maps);
    cluster.flyball("apply -f maps.yaml -n shop").succeeds();
    cluster.flyball("delete namespace shop").succeeds();
    flyball_tests::block_until("the history is trimmed", || {
        !cluster.flyball("undo ns/shop --dry-run").output().unwrap().status.success()
    });
    let output = cluster.flyball("undo ns/shop").output().unwrap();
    let said = String::from_utf8(output.stdout).unwrap();
    let lost = 10 - said.matches("+ configmap/c").count();
    assert!(said.contains(&format!("not restored: {lost} of its configmaps")), "{said}");
    assert_eq!(output.status.code(), Some(1));
}
