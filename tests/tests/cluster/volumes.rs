//! Volumes and variables on the `process` runtime: what is lost must not pass for what was there.

use std::{
    fs,
    path::{Path, PathBuf},
};

use flyball_api::{
    kinds::{Event, PersistentVolume, PodView},
    volumes::FOLDER_MISSING,
};
use flyball_tests::{Cluster, Run, eventually, state, until};
use rustix::process::Signal;
use serde_json::{Value, json};

const CLAIM: &str = "{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: data},
    spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Mi}}}}";

/// A pod that adds a line to `data/file` each time that it starts, and exits when that file is gone.
fn writer() -> String {
    let script = "echo x >>data/file; while test -e data/file; do sleep 0.2; done";
    let container = json!({
        "name": "main", "image": "none", "command": ["sh", "-c", script],
        "volumeMounts": [{"name": "data", "mountPath": "/data"}],
    });
    let volumes = json!([{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]);
    pod("writer", json!({"containers": [container], "volumes": volumes}))
}

fn pod(name: &str, spec: Value) -> String {
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}).to_string()
}

fn object(cluster: &Cluster, words: &str) -> Value {
    cluster.flyball(&format!("get {words} -o json")).succeeds().parse().unwrap()
}

/// Waits until the pod's first container waits with a message that holds `text`, and returns the message.
async fn waits_with(cluster: &Cluster, pod: &str, text: &str) -> String {
    let message = async || {
        let status = &object(cluster, &format!("pod {pod}"))["status"]["containerStatuses"][0];
        status["state"]["waiting"]["message"].as_str().filter(|it| it.contains(text)).map(String::from)
    };
    eventually(&format!("{pod} waits with {text:?}"), message).await
}

async fn only_volume(cluster: &Cluster) -> PersistentVolume {
    eventually("there is a volume", async || cluster.list().await.pop()).await
}

fn folder_of(volume: &PersistentVolume) -> PathBuf {
    volume.spec.local.as_ref().unwrap().path.clone().into()
}

async fn until_holds(file: PathBuf, text: &str) {
    until(&format!("{file:?} holds {text:?}"), async || fs::read_to_string(&file).is_ok_and(|it| it == text))
        .await;
}

async fn delete_and_restore(cluster: &Cluster, folder: &Path) {
    for step in ["delete pod writer", "delete pvc data"] {
        cluster.flyball(step).succeeds();
    }
    until("the volume is gone", async || cluster.list::<PersistentVolume>().await.is_empty()).await;
    assert!(!folder.exists());
    for step in ["down", "restore saved --force", "up"] {
        cluster.flyball(step).succeeds();
    }
}

/// Does as the message advises.
fn annotate(cluster: &Cluster, message: &str) {
    let command = message.split('`').nth(1).unwrap();
    let ["kubectl", "annotate", "pv", name, annotation, "--overwrite"] =
        command.split(' ').collect::<Vec<_>>()[..]
    else {
        panic!("{message}")
    };
    let (key, value) = annotation.split_once('=').unwrap();
    let metadata = json!({"name": name, "annotations": {key: value}});
    cluster.apply(&json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": metadata}).to_string());
}

#[tokio::test]
async fn a_lost_folder_is_made_again_only_when_somebody_asks() {
    let cluster = Cluster::up("--nodes 1");
    cluster.apply(CLAIM);
    cluster.apply(&writer());
    let folder = folder_of(&only_volume(&cluster).await);
    until_holds(folder.join("file"), "x\n").await;
    cluster.flyball("backup saved").succeeds();
    delete_and_restore(&cluster, &folder).await;

    // First it is lost to the restore, and then to a hand while the pod runs.
    for _ in 0..2 {
        let message = waits_with(&cluster, "writer", "its folder is gone").await;
        let why = cluster.flyball("why pod/writer").output().unwrap();
        let said = String::from_utf8(why.stdout).unwrap();
        assert!(!why.status.success() && said.contains("kubectl annotate pv") && !folder.exists(), "{said}");
        annotate(&cluster, &message);
        until_holds(folder.join("file"), "x\n").await;
        until("it runs", async || cluster.find::<PodView>("writer").await.unwrap().is_ready()).await;
        fs::remove_dir_all(&folder).unwrap();
    }
}

#[tokio::test]
async fn a_lost_folder_is_reported_on_its_volume_while_no_pod_uses_it() {
    let cluster = Cluster::up("--nodes 1");
    cluster.apply(CLAIM);
    cluster.apply(&writer());
    let folder = folder_of(&only_volume(&cluster).await);
    until_holds(folder.join("file"), "x\n").await;
    cluster.flyball("delete pod writer").succeeds();
    until("the pod is gone", async || cluster.find::<PodView>("writer").await.is_none()).await;
    let report = async || only_volume(&cluster).await.metadata.annotation(FOLDER_MISSING).map(String::from);
    assert_eq!(report().await, None);

    let elsewhere = cluster.scratch().join("moved");
    fs::rename(&folder, &elsewhere).unwrap();
    let message = eventually("the loss is reported", report).await;
    assert!(
        message.contains("kubectl annotate pv") && message.contains(folder.to_str().unwrap()),
        "{message}"
    );
    let volume = format!("pv/{}", only_volume(&cluster).await.metadata.name);
    for object in ["pvc/data", &volume] {
        crate::why::says(&cluster, object, crate::why::UNHEALTHY, &["its folder is missing"]);
    }
    fs::rename(&elsewhere, &folder).unwrap();
    until("the report is withdrawn", async || report().await.is_none()).await;
    crate::why::says(&cluster, "pvc/data", 0, &["is healthy"]);
}

#[tokio::test]
async fn a_pod_is_evicted_when_an_empty_dir_exceeds_its_size_limit() {
    let cluster = Cluster::up("--nodes 1");
    let pods = [("within", "", "1Gi"), ("on-disk", "", "1Mi"), ("in-memory", "Memory", "1Mi")];
    for (name, medium, limit) in pods {
        let container = json!({
            "name": "main", "image": "none", "volumeMounts": [{"name": "v", "mountPath": "/v"}],
            "command": ["sh", "-c", "head -c 2000000 /dev/urandom >v/file; exec sleep 600"],
        });
        let volumes = json!([{"name": "v", "emptyDir": {"medium": medium, "sizeLimit": limit}}]);
        cluster.apply(&pod(name, json!({"containers": [container], "volumes": volumes})));
    }
    let status = |name: &str| object(&cluster, &format!("pod {name}"))["status"].take();
    for name in ["on-disk", "in-memory"] {
        until("it has failed", async || status(name)["phase"] == "Failed").await;
        assert_eq!(status(name)["reason"], "Evicted");
        assert_eq!(status(name)["message"], r#"Usage of EmptyDir volume "v" exceeds the limit "1Mi"."#);
    }
    assert_eq!(status("within")["phase"], "Running");
}

#[tokio::test]
async fn a_backup_from_before_the_first_use_does_not_make_the_folder_again() {
    let cluster = Cluster::up("--nodes 1");
    let agent = cluster.pid("node-agent-0");
    cluster.signal("node-agent-0", Signal::KILL);
    until("the agent is dead", async || state(agent).is_none()).await;
    cluster.apply(CLAIM);
    cluster.apply(&writer());
    let folder = folder_of(&only_volume(&cluster).await);
    cluster.flyball("backup saved").succeeds();
    cluster.flyball("up").succeeds();
    until_holds(folder.join("file"), "x\n").await;

    delete_and_restore(&cluster, &folder).await;
    waits_with(&cluster, "writer", "its folder is gone").await;
    assert!(!folder.exists());
}

#[tokio::test]
async fn a_volume_moves_with_its_state_folder() {
    let (old, new) = (Cluster::up("--nodes 1"), Cluster::unstarted());
    old.apply(CLAIM);
    old.apply(&writer());
    let file = folder_of(&only_volume(&old).await).join("file");
    until_holds(file.clone(), "x\n").await;
    old.flyball("down").succeeds();
    let within = file.strip_prefix(old.dir().canonicalize().unwrap()).unwrap();
    fs::rename(old.dir(), new.dir()).unwrap();
    new.flyball("up").succeeds();
    until_holds(new.dir().join(within), "x\nx\n").await;
}

#[tokio::test]
async fn a_host_path_volume_without_a_type_is_made_once() {
    let cluster = Cluster::up("--nodes 1");
    let folder = cluster.scratch().join("disk");
    let spec = json!({
        "accessModes": ["ReadWriteOnce"], "capacity": {"storage": "1Mi"}, "hostPath": {"path": folder},
        "claimRef": {"namespace": "default", "name": "data"},
    });
    let volume =
        json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "disk"}, "spec": spec});
    for manifest in [&volume.to_string(), CLAIM, &writer()] {
        cluster.apply(manifest);
    }
    until_holds(folder.join("file"), "x\n").await;
    cluster.flyball("delete pod writer").succeeds();
    fs::remove_dir_all(&folder).unwrap();
    cluster.apply(&writer());
    waits_with(&cluster, "writer", "is gone").await;
    fs::create_dir(&folder).unwrap();
    until_holds(folder.join("file"), "x\n").await;
}

#[tokio::test]
async fn a_claim_is_bound_again_when_its_namespace_is_undone() {
    let cluster = Cluster::up("--nodes 1");
    cluster.apply(
        "{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: kept}, provisioner: flyball/local,
          reclaimPolicy: Retain, volumeBindingMode: WaitForFirstConsumer}",
    );
    for (class, note, lines) in
        [("local", "being deleted, and its data with it", 1), ("kept", "data is there", 2)]
    {
        let claim = CLAIM.replace("spec: {", &format!("spec: {{storageClassName: {class}, "));
        cluster.apply(&format!("{{apiVersion: v1, kind: Namespace, metadata: {{name: {class}}}}}"));
        cluster.write("app.yaml", &format!("---\n{claim}\n---\n{}", writer()));
        cluster.flyball(&format!("apply -f app.yaml -n {class}")).succeeds();
        let bound = async || {
            let claim = object(&cluster, &format!("pvc data -n {class}"));
            let name =
                claim["spec"]["volumeName"].as_str().filter(|_| claim["status"]["phase"] == "Bound")?;
            cluster.find::<PersistentVolume>(name).await
        };
        let volume = eventually("the claim is bound", &bound).await;
        until_holds(folder_of(&volume).join("file"), "x\n").await;
        // It stays for as long as one with a large folder might.
        let metadata = json!({"name": volume.metadata.name, "finalizers": ["example.com/slow"]});
        cluster.apply(
            &json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": metadata}).to_string(),
        );

        cluster.flyball(&format!("delete namespace {class}")).succeeds();
        let said = cluster.flyball(&format!("undo ns/{class}")).succeeds();
        assert!(said.contains(note), "{said}");
        let volume = eventually("the claim is bound again", &bound).await;
        until_holds(folder_of(&volume).join("file"), &"x\n".repeat(lines)).await;
    }
}

#[tokio::test]
async fn a_container_waits_rather_than_get_a_variable_with_other_bytes() {
    let cluster = Cluster::up("--nodes 1");
    let secret =
        |value| format!("{{apiVersion: v1, kind: Secret, metadata: {{name: db}}, data: {{word: {value}}}}}");
    // `caf` and the Latin-1 byte for `é`.
    cluster.apply(&secret("Y2Fm6Q=="));
    let variable = json!({"name": "word", "valueFrom": {"secretKeyRef": {"name": "db", "key": "word"}}});
    for (name, field, source) in
        [("one", "env", variable), ("all", "envFrom", json!({"secretRef": {"name": "db"}}))]
    {
        let script = format!("printf %s \"$word\" >{:?}; exec sleep 600", cluster.scratch().join(name));
        let container =
            json!({"name": "main", "image": "none", "command": ["sh", "-c", script], field: [source]});
        cluster.apply(&pod(name, json!({"containers": [container]})));
        let message = waits_with(&cluster, name, r#"the key "word" of secret "db" is not UTF-8"#).await;
        assert!(!message.contains("caf"), "{message}");
    }
    cluster.apply(&secret("Y2Fmw6k="));
    for name in ["one", "all"] {
        until_holds(cluster.scratch().join(name), "café").await;
    }
}

#[tokio::test]
async fn a_new_pod_waits_for_its_api_credentials() {
    let cluster = Cluster::up("--nodes 1 --managers 0");
    let seen = cluster.scratch().join("seen");
    let script = format!("ls var/run/secrets/kubernetes.io/serviceaccount/ >{seen:?}; exec sleep 600");
    let container = json!({"name": "main", "image": "none", "command": ["sh", "-c", script]});
    cluster.apply(&pod("early", json!({"nodeName": "node-0", "containers": [container]})));
    let is_told =
        async || cluster.list::<Event>().await.iter().any(|it| it.message.contains("cannot get a token"));
    until("an event says what it waits for", is_told).await;
    cluster.flyball("up --managers 1").succeeds();
    until_holds(seen, "ca.crt\nnamespace\ntoken\n").await;
}
