//! The sample controller, deployed from its manifests as two pods under its own ServiceAccount.

use std::{fs, process::Command};

use flyball_control_loop::{
    Api, CustomKind, ObjectKey,
    kinds::{Deployment, Event, Lease, PodView, Service},
};
use flyball_sample_controller::{Website, WebsiteSpec};
use flyball_tests::{Cluster, Run, eventually, program, until};
use rustix::process::{Pid, Signal, kill_process};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use xtask::repository;

use crate::{NO_NODES, Running};

const HOME: &str = "sample-controller";

#[tokio::test]
#[ignore = "needs kubectl: cargo xtask e2e operators"]
async fn the_sample_controller_creates_repairs_and_removes_and_outlives_its_leader() {
    let cluster = Cluster::up("--nodes 1 --managers 1");
    let client = cluster.client();
    let deployments = Api::<Deployment>::new(&client, "default");
    // The controller comes first, and waits for its kind.
    for manifest in ["sample-controller/controller", "sample-controller/crd", "examples/website"] {
        cluster.apply(&fs::read_to_string(repository().join(format!("deploy/{manifest}.yaml"))).unwrap());
    }
    let site = ready(&cluster, 2).await;
    let pod = Api::<PodView>::new(&client, "default").list(&site.status.selector).await.unwrap().remove(0);
    assert_eq!(pod.metadata.label("samples.flyball.dev/website"), Some("blog"));
    let table = cluster.kubectl("get site --no-headers").succeeds();
    let row: Vec<_> = table.split_whitespace().take(4).collect();
    assert_eq!(row, ["blog", "2", "2", &site.status.address.unwrap()]);

    cluster.kubectl("delete service blog").succeeds();
    deployments.update("blog", |deployment| deployment.spec.replicas = Some(5)).await.unwrap();
    until("both are repaired", async || {
        let replicas = deployments.get("blog").await.unwrap().unwrap().spec.replicas;
        replicas == Some(2) && cluster.find::<Service>("blog").await.is_some()
    })
    .await;
    until("the repair is announced", async || {
        cluster.list::<Event>().await.iter().any(|event| event.message == "Updated Deployment blog")
    })
    .await;

    cluster.kubectl("-n sample-controller rollout status deployment/sample-controller").succeeds();
    let (first, pid) = leader(&cluster).await.unwrap();
    kill_process(Pid::from_raw(pid).unwrap(), Signal::KILL).unwrap();
    cluster.kubectl("scale site/blog --replicas 1").succeeds();
    ready(&cluster, 1).await;
    let (second, _) = leader(&cluster).await.unwrap();
    assert_ne!(first, second);
    let metrics = metrics(&cluster, &second).await;
    for line in [
        r#"flyball_leading{lease="sample-controller"} 1"#,
        r#"flyball_queue_depth{controller="sample-controller"}"#,
        r#"flyball_reconcile_errors_total{controller="sample-controller"} 0"#,
        r#"flyball_reconcile_seconds_count{controller="sample-controller"}"#,
    ] {
        assert!(metrics.contains(line), "expected {line} in:\n{metrics}");
    }

    cluster.kubectl("delete site blog").succeeds();
    until("its objects are collected", async || {
        let pods = Api::<PodView>::new(&client, "default").list("").await.unwrap();
        let is_served = cluster.find::<Service>("blog").await.is_some();
        pods.is_empty() && !is_served && deployments.get("blog").await.unwrap().is_none()
    })
    .await;
}

#[tokio::test]
async fn a_controller_that_is_confined_to_a_namespace_leaves_the_others_alone() {
    let cluster = Cluster::up(NO_NODES);
    cluster.apply(&Website::definition().to_string());
    let site =
        Website::new("blog", WebsiteSpec { image: "blog".into(), command: None, port: 80, replicas: 1 });
    for namespace in ["default", "kube-public"] {
        Api::new(&cluster.client(), namespace).create(site.clone()).await.unwrap();
    }
    let mut controller = Command::new(program("flyball-sample-controller"));
    controller
        .args(["--watch-namespace", "kube-public", "--kubeconfig"])
        .arg(cluster.dir().join("kubeconfig"));
    let _controller = Running::start(&mut controller);
    let has_address = |site: &Website| site.status.address.is_some();
    until("a Website is served", async || cluster.list::<Website>().await.iter().any(has_address)).await;
    let deployments = cluster.list::<Deployment>().await;
    assert_eq!(
        Vec::from_iter(deployments.iter().map(|it| it.metadata.key().to_string())),
        ["kube-public/blog"]
    );
}

async fn ready(cluster: &Cluster, replicas: i32) -> Website {
    let is_ready = |Website { status, .. }: &Website| {
        status.conditions.is_true("Ready") && status.ready_replicas == replicas
    };
    eventually("the Website is ready", async || cluster.find::<Website>("blog").await.filter(is_ready)).await
}

/// The pod that holds the Lease, and its process.
async fn leader(cluster: &Cluster) -> Option<(String, i32)> {
    let lease = cluster.client().find::<Lease>(&ObjectKey::new(HOME, HOME)).await.unwrap()?;
    let holder = lease.spec.holder_identity?;
    let (pod, pid) = holder.split_once('_')?;
    Some((pod.into(), pid.parse().unwrap()))
}

async fn metrics(cluster: &Cluster, pod: &str) -> String {
    let pod = Api::<PodView>::new(&cluster.client(), HOME).get(pod).await.unwrap().unwrap();
    let port = pod.spec.containers[0].ports[0].container_port;
    let mut connection = TcpStream::connect((pod.status.pod_ip.unwrap().as_str(), port)).await.unwrap();
    connection.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").await.unwrap();
    let mut page = String::new();
    connection.read_to_string(&mut page).await.unwrap();
    page
}
