//! The real kubectl and grpcurl.

use std::{
    io::{BufRead, BufReader},
    process::{Command, Stdio},
};

use flyball_tests::{Cluster, Run};
use serde_json::{Value, json};

use crate::{config_map, demo::tour, hello, hello_pods};

/// One tier of an application, as people write them for real clusters.
const TIER: &str = "---
apiVersion: v1
kind: Service
metadata: {name: TIER}
spec:
  selector: {tier: TIER}
  ports: [{port: 80}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: TIER}
spec:
  replicas: 2
  selector: {matchLabels: {tier: TIER}}
  template:
    metadata: {labels: {tier: TIER}}
    spec:
      containers:
        - name: main
          image: example.com/TIER:1
          ports: [{containerPort: 80}]
          resources: {requests: {cpu: 100m, memory: 100Mi}}
";

fn grpcurl(cluster: &Cluster, request: Option<Value>, method: &str) -> Command {
    let mut command = Command::new("grpcurl");
    command.current_dir(cluster.dir().join("pki"));
    command.args("-max-time 120 -cacert ca.crt -cert admin.pem -key admin.pem".split(' '));
    command.args(request.map(|request| format!("-d={request}")));
    command.args([cluster.kubeconfig().server.trim_start_matches("https://"), method]);
    command
}

#[test]
#[ignore = "needs kubectl: cargo xtask e2e clients"]
fn kubectl_applies_an_application_on_simulated_nodes() {
    let cluster = Cluster::up("--runtime simulated");
    cluster
        .write("app.yaml", &["front", "cache", "database"].map(|tier| TIER.replace("TIER", tier)).concat());
    assert_eq!(cluster.kubectl("apply -f app.yaml").succeeds().matches("created").count(), 6);
    cluster
        .kubectl("wait deployments --all --for=jsonpath={.status.availableReplicas}=2 --timeout=120s")
        .succeeds();
    assert_eq!(cluster.kubectl("get deployments").succeeds().matches("2/2").count(), 3);
}

#[tokio::test]
#[ignore = "needs grpcurl: cargo xtask e2e clients"]
async fn grpcurl_lists_gets_and_watches() {
    let cluster = Cluster::up("--runtime simulated");
    assert!(grpcurl(&cluster, None, "list").succeeds().contains("flyball.v1.Objects"));

    cluster.apply(&hello(1));
    let name = hello_pods(&cluster).await.remove(0).metadata.name;
    let request = json!({"target": {"resource": "pods", "namespace": "default", "name": name}});
    let reply = grpcurl(&cluster, Some(request), "flyball.v1.Objects/Get").succeeds();
    assert!(reply.contains(r#"\"phase\":\"Running\""#), "{reply}");

    let request = json!({"selections": [{"resource": "configmaps"}]});
    let mut watch =
        grpcurl(&cluster, Some(request), "flyball.v1.Objects/Watch").stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines().map(Result::unwrap);
    let is_open = lines.any(|line| line.contains("SNAPSHOT_END"));
    cluster.apply(&config_map("late", "legible"));
    let is_streamed = lines.any(|line| line.contains("legible"));
    watch.kill().unwrap();
    watch.wait().unwrap();
    assert!(is_open && is_streamed);
}

#[test]
#[ignore = "needs kubectl and grpcurl: cargo xtask e2e clients"]
fn what_the_demo_suggests_works() {
    let cluster = Cluster::unstarted();
    let said = tour(&cluster);
    let suggested = |part: &str| {
        let line = said.lines().skip_while(|line| !line.ends_with("Try:")).find(|line| line.contains(part));
        Command::new("sh")
            .env("KUBECACHEDIR", cluster.dir().join("cache"))
            .args(["-c", line.unwrap()])
            .succeeds()
    };
    assert!(suggested(" logs ").contains("listening on 127."));
    assert!(suggested(" get pods ").contains("Running"));
    assert!(suggested(" scale ").contains("scaled"));
    assert!(suggested(" list").contains("flyball.v1.Objects"));
    assert!(suggested(" down ").contains("is down"));
}
