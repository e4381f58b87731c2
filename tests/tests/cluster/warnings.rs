//! A healthy cluster raises no warning, in its events or its logs.

use std::{
    collections::BTreeSet,
    fs,
    sync::{Arc, Mutex},
};

use flyball_api::kinds::{Event, Job, PodView, StatefulSet};
use flyball_control_loop::Observer;
use flyball_tests::{Cluster, Run, until};
use rustix::process::Signal;

/// The pod comes before its claim, as it does when files are applied in the order of their names.
const APPLICATION: &str = r#"
---
apiVersion: v1
kind: Service
metadata: {name: hello}
spec: {type: NodePort, selector: {app: hello}, ports: [{port: 18082, targetPort: http}]}
---
apiVersion: batch/v1
kind: Job
metadata: {name: work}
spec:
  completions: 4
  parallelism: 2
  template:
    spec: {restartPolicy: Never, containers: [{name: main, image: none, command: ["true"]}]}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: db}
spec:
  replicas: 2
  selector: {matchLabels: {app: db}}
  persistentVolumeClaimRetentionPolicy: {whenDeleted: Delete, whenScaled: Delete}
  template:
    metadata: {labels: {app: db}}
    spec:
      containers: [{name: main, image: none, command: [sleep, "600"], volumeMounts: [{name: data, mountPath: /data}]}]
  volumeClaimTemplates:
    - metadata: {name: data}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Mi}}}
---
apiVersion: v1
kind: Pod
metadata: {name: single}
spec:
  containers: [{name: main, image: none, command: [sleep, "600"], volumeMounts: [{name: data, mountPath: /data}]}]
  volumes: [{name: data, persistentVolumeClaim: {claimName: single}}]
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: single}
spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Mi}}}
"#;

/// The example Deployment, with a probe that a busy machine does not fail.
fn hello(replicas: u32) -> String {
    crate::hello(replicas).replace("periodSeconds: 1", "periodSeconds: 60\n            timeoutSeconds: 60")
}

fn install(cluster: &Cluster, namespace: &str) {
    let namespace_object =
        format!("{{apiVersion: v1, kind: Namespace, metadata: {{name: {namespace}}}}}\n---\n");
    cluster.write("all.yaml", &(namespace_object + &hello(2) + APPLICATION));
    cluster.flyball(&format!("apply -n {namespace} -f all.yaml")).succeeds();
}

/// Waits until the one application that is installed has all its pods.
async fn settle(cluster: &Cluster, replicas: usize) {
    until("the application runs", async || {
        let pods = cluster.list::<PodView>().await;
        let running: Vec<_> = pods.iter().filter(|pod| !pod.is_finished()).collect();
        running.len() == replicas + 3
            && running.iter().all(|pod| pod.is_ready() && pod.is_active())
            && cluster.list::<Job>().await.iter().all(Job::is_finished)
            && cluster.list::<StatefulSet>().await.iter().all(|set| set.status.available_replicas == 2)
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_healthy_cluster_raises_no_warning_while_it_starts_churns_and_restarts() {
    let cluster = Cluster::up("--nodes 0");
    // Events go with their namespace, so they are collected as they come.
    let warnings = Arc::new(Mutex::new(BTreeSet::new()));
    let note = {
        let warnings = warnings.clone();
        move |event: &Event| {
            let line = format!("{}: {}: {}", event.metadata.key(), event.reason, event.message);
            warnings.lock().unwrap().extend((event.type_ != "Normal").then_some(line));
        }
    };
    let (client, observer) = (cluster.client(), Observer::default().on_add(note.clone()));
    tokio::spawn(async move { observer.run(&client).await });

    install(&cluster, "lasting");
    until("a pod has found no node", async || {
        cluster.list::<PodView>().await.iter().any(|pod| pod.status.conditions.get("PodScheduled").is_some())
    })
    .await;
    cluster.flyball("up --nodes 2").succeeds();
    settle(&cluster, 2).await;

    // Each namespace is deleted at a later moment of its start.
    for pods in [0, 2, 4, 6] {
        install(&cluster, "brief");
        until("some pods have a node", async || {
            let all = cluster.list::<PodView>().await;
            all.iter().filter(|pod| pod.metadata.namespace == "brief" && pod.node().is_some()).count() >= pods
        })
        .await;
        cluster.flyball("delete namespace brief").succeeds();
    }

    cluster.write("hello.yaml", &hello(3).replace("value: v1", "value: v2"));
    cluster.flyball("apply -n lasting -f hello.yaml").succeeds();
    cluster.flyball("delete pod db-0 -n lasting").succeeds();
    settle(&cluster, 3).await;

    for (daemon, pid) in cluster.daemons() {
        cluster.signal(&daemon, Signal::TERM);
        until("the daemon has stopped", async || flyball_tests::state(pid).is_none()).await;
        cluster.flyball("up").succeeds();
    }
    cluster.flyball("down").succeeds();
    cluster.flyball("up").succeeds();
    cluster.flyball("delete statefulset db -n lasting").succeeds();
    install(&cluster, "lasting");
    settle(&cluster, 2).await;
    cluster.list::<Event>().await.iter().for_each(note);
    cluster.flyball("delete namespace lasting").succeeds();
    cluster.flyball("down").succeeds();

    let mut warnings = Vec::from_iter(warnings.lock().unwrap().clone());
    let logs: Vec<_> =
        fs::read_dir(cluster.dir().join("logs")).unwrap().map(|log| log.unwrap().path()).collect();
    assert_eq!(logs.len(), 6, "{logs:?}");
    for log in logs {
        let text = fs::read_to_string(&log).unwrap();
        let lines =
            text.lines().filter(|line| [" WARN ", " ERROR ", "panicked"].iter().any(|it| line.contains(it)));
        warnings.extend(lines.map(|line| format!("{}: {line}", log.file_name().unwrap().display())));
    }
    assert!(warnings.is_empty(), "{}", warnings.join("\n"));
}
