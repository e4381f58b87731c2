//! Controllers at work on real processes.

use std::fs;

use flyball_api::kinds::{Deployment, PersistentVolume, PodView};
use flyball_tests::{Cluster, Run, eventually, until};
use rustix::process::Signal;
use serde_json::{Value, json};

/// A workload `work`, whose pods run `script` with `$SHARED` naming the cluster's folder.
pub fn workload(cluster: &Cluster, api_version: &str, kind: &str, script: &str) -> Value {
    let container = json!({
        "name": "main", "image": "none", "command": ["sh", "-c", script],
        "env": [{"name": "SHARED", "value": cluster.dir()}], "resources": {"requests": {"cpu": "20m"}},
    });
    let labels = json!({"app": "work"});
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": "work"}, "spec": {
        "selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": {"containers": [container]}},
    }})
}

async fn ready_pods(cluster: &Cluster) -> Vec<PodView> {
    cluster.list::<PodView>().await.into_iter().filter(|pod| pod.is_active() && pod.is_ready()).collect()
}

#[tokio::test]
async fn a_jobs_processes_run_to_completion_through_a_failure() {
    let cluster = Cluster::up("--nodes 2");
    let script =
        r#"mkdir "$SHARED/failed-once" 2>/dev/null && exit 3; echo $JOB_COMPLETION_INDEX >> "$SHARED/done""#;
    let mut job = workload(&cluster, "batch/v1", "Job", script);
    job["spec"]["template"]["spec"]["restartPolicy"] = json!("Never");
    job["spec"] = json!({"completions": 3, "parallelism": 2, "completionMode": "Indexed", "template": job["spec"]["template"]});
    cluster.apply(&job.to_string());

    let status = eventually("the Job is complete", async || {
        let job: Value = serde_json::from_str(&cluster.flyball("get job work -o json").succeeds()).unwrap();
        job["status"]["completionTime"].is_string().then(|| job["status"].clone())
    })
    .await;
    assert_eq!([&status["succeeded"], &status["failed"]], [3, 1]);
    let mut done: Vec<_> =
        fs::read_to_string(cluster.dir().join("done")).unwrap().lines().map(String::from).collect();
    done.sort();
    assert_eq!(done, ["0", "1", "2"]);
}

#[tokio::test]
async fn an_autoscaler_follows_real_cpu_use_up_and_down() {
    let cluster = Cluster::unstarted();
    cluster.flyball("up --port 0 --nodes 1").env("FLYBALL_AUTOSCALER_SECONDS", "1").succeeds();
    let script = r#"until [ -e "$SHARED/rest" ]; do :; done; exec sleep 9999"#;
    cluster.apply(&workload(&cluster, "apps/v1", "Deployment", script).to_string());
    let spec = json!({
        "scaleTargetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": "work"}, "maxReplicas": 2,
        "behavior": {"scaleDown": {"stabilizationWindowSeconds": 0}},
    });
    let autoscaler = json!({"apiVersion": "autoscaling/v2", "kind": "HorizontalPodAutoscaler", "metadata": {"name": "work"}, "spec": spec});
    cluster.apply(&autoscaler.to_string());

    until("a second pod runs", async || ready_pods(&cluster).await.len() == 2).await;
    fs::write(cluster.dir().join("rest"), "").unwrap();
    until("one pod is enough", async || {
        cluster.find::<Deployment>("work").await.unwrap().spec.replicas == Some(1)
    })
    .await;
}

#[tokio::test]
async fn a_file_in_a_local_volume_survives_its_pod_and_goes_with_its_claim() {
    let cluster = Cluster::up("--nodes 2");
    let mut set = workload(&cluster, "apps/v1", "StatefulSet", "echo run >> data/runs; exec sleep 9999");
    let claim = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Mi"}}});
    set["spec"]["volumeClaimTemplates"] = json!([{"metadata": {"name": "data"}, "spec": claim}]);
    set["spec"]["template"]["spec"]["containers"][0]["volumeMounts"] =
        json!([{"name": "data", "mountPath": "/data"}]);
    cluster.apply(&set.to_string());

    let volume =
        eventually("a volume is made", async || cluster.list::<PersistentVolume>().await.pop()).await;
    let runs = || fs::read_to_string(volume.spec.local.as_ref().unwrap().path.clone() + "/runs").ok();
    until("the pod has written", async || runs().as_deref() == Some("run\n")).await;
    cluster.flyball("delete pod work-0").succeeds();
    until("its successor has added to the file", async || runs().as_deref() == Some("run\nrun\n")).await;

    cluster.flyball("delete statefulset work").succeeds();
    cluster.flyball("delete pvc data-work-0").succeeds();
    until("the folder is reclaimed", async || runs().is_none()).await;
}

#[tokio::test]
async fn the_pods_of_a_killed_node_move_to_another() {
    let cluster = Cluster::unstarted();
    let impatient = [("FLYBALL_NODE_GRACE_SECONDS", "8"), ("FLYBALL_HEARTBEAT_SECONDS", "1")];
    cluster.flyball("up --port 0 --nodes 2").envs(impatient).succeeds();
    let mut deployment = workload(&cluster, "apps/v1", "Deployment", "exec sleep 9999");
    let toleration = json!({"key": "node.kubernetes.io/unreachable", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 1});
    deployment["spec"]["template"]["spec"]["tolerations"] = json!([toleration]);
    cluster.apply(&deployment.to_string());

    let pod = eventually("the pod is ready", async || ready_pods(&cluster).await.pop()).await;
    cluster.signal(&pod.node().unwrap().replace("node", "node-agent"), Signal::KILL);
    until("it is ready on the other node", async || {
        ready_pods(&cluster).await.iter().any(|other| other.node() != pod.node())
    })
    .await;
}
