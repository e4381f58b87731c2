//! Volumes of every kind, CSI, and eviction.

use std::{fs, path::Path};

use flyball_tests::{
    Run,
    rig::{BUSYBOX, Node, Options, Rig, is_ready},
    until,
};
use serde_json::{Value, json};

use crate::csi_driver::{self, Driver};

#[tokio::test]
#[ignore = "needs root and containerd: cargo xtask e2e containers"]
async fn a_stateful_set_keeps_its_data_on_local_and_csi_volumes() {
    let rig = Rig::start();
    let driver = Driver::start(&rig);
    for class in ["local", "disks"] {
        let mut spec =
            pod_spec(json!([{"name": "data", "mountPath": "/data", "subPath": "part"}]), json!([]));
        spec["securityContext"] = json!({"runAsUser": 1000, "fsGroup": 2000});
        let labels = json!({"app": class});
        let spec = json!({
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": spec},
            "volumeClaimTemplates": [{"metadata": {"name": "data"}, "spec": claim(class)}],
        });
        rig.apply(&json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": {"name": class}, "spec": spec}).to_string());
    }
    for pod in ["local-0", "disks-0"] {
        let first = rig.ready(pod).await;
        run(&rig, pod, "echo kept >/data/file").await;
        rig.kubectl(&format!("delete pod {pod}")).succeeds();
        successor(&rig, &first).await;
        assert_eq!(run(&rig, pod, "cat /data/file; stat -c %g /data/file").await, "kept\n2000\n");
    }
    assert!(run(&rig, "disks-0", "grep ' /data ' /proc/mounts").await.contains("noexec"));

    // The pod vanishes while its agent is away. Its disk stays until the next agent has unmounted it.
    let first = rig.ready("disks-0").await;
    let home = node_of(&rig, &first);
    home.agent().kill();
    driver.array().is_jammed = true;
    rig.kubectl(&format!("cordon {}", home.name)).succeeds();
    rig.kubectl("delete pod disks-0 --force --grace-period 0").succeeds();
    event_says(&rig, "Multi-Attach error").await;
    home.agent().start().ready();
    until("the agent has tried twice", async || driver.array().refusals >= 2).await;
    assert_eq!(rig.object("nodes", &home.name).await["status"]["volumesInUse"].as_array().unwrap().len(), 1);
    driver.array().is_jammed = false;
    assert_ne!(node_of(&rig, &successor(&rig, &first).await).name, home.name);
    assert_eq!(run(&rig, "disks-0", "cat /data/file").await, "kept\n");

    rig.kubectl("delete statefulsets,persistentvolumeclaims --all").succeeds();
    until_nothing_is_left(&rig).await;
    assert_eq!(fs::read_dir(&driver.disks).unwrap().count(), 0);
}

#[tokio::test]
#[ignore = "needs root and containerd: cargo xtask e2e containers"]
async fn a_csi_driver_serves_inline_raw_and_shared_volumes() {
    let rig = one_node();
    let node = &rig.nodes[0];
    rig.apply("{apiVersion: v1, kind: Secret, metadata: {name: own}, stringData: {password: hush}}");
    let inline = json!({"driver": csi_driver::NAME, "volumeAttributes": {"colour": "red"}, "nodePublishSecretRef": {"name": "own"}, "readOnly": true});
    let mut raw = claim("disks");
    raw["volumeMode"] = json!("Block");
    let shared = json!({"name": "shared", "persistentVolumeClaim": {"claimName": "shared"}});
    let volumes = json!([{"name": "inline", "csi": inline}, {"name": "raw", "ephemeral": {"volumeClaimTemplate": {"spec": raw}}}, shared]);
    let mut spec = pod_spec(mounts(&["inline", "shared"]), volumes);
    spec["containers"][0]["volumeDevices"] = json!([{"name": "raw", "devicePath": "/dev/raw"}]);
    apply_pod(&rig, "a", spec);
    apply_pod(&rig, "b", pod_spec(mounts(&["shared"]), json!([shared])));
    rig.apply(&json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "shared"}, "spec": claim("disks")}).to_string());

    let driver = Driver::start(&rig);
    rig.ready("a").await;
    let listed = json!([{"name": csi_driver::NAME, "nodeID": "id-of-node-0", "allocatable": {"count": 8}, "topologyKeys": [csi_driver::ZONE]}]);
    assert_eq!(rig.object("csinodes.storage.k8s.io", &node.name).await["spec"]["drivers"], listed);
    assert_eq!(run(&rig, "a", "cd /inline; cat colour password pod.name; ! touch x").await, "redhusha");
    let tokens: Value =
        serde_json::from_str(&run(&rig, "a", "cat /inline/serviceAccount.tokens").await).unwrap();
    assert!(tokens["disks"]["token"].is_string());
    assert_eq!(run(&rig, "a", "head -c 5 /dev/raw | wc -c; echo both >/shared/file").await, "5\n");

    node.agent().restart().ready();
    rig.ready("b").await;
    rig.kubectl("delete pod a").succeeds();
    assert_eq!(driver.array().staged.len(), 1);
    assert_eq!(driver.array().published.len(), 1);
    assert_eq!(run(&rig, "b", "cat /shared/file").await, "both\n");
    rig.kubectl("delete pods,persistentvolumeclaims --all").succeeds();
    until_nothing_is_left(&rig).await;

    node.sh("rm /var/lib/kubelet/plugins_registry/*").succeeds();
    rig.until("csinodes.storage.k8s.io", &node.name, |it| it["spec"]["drivers"][0].is_null()).await;
}

#[tokio::test]
#[ignore = "needs root and containerd: cargo xtask e2e containers"]
async fn a_pods_own_volumes_follow_their_sources_and_go_with_it() {
    let rig = one_node();
    let node = &rig.nodes[0];
    let configure = |value: &str| {
        rig.apply(&format!(
            "{{apiVersion: v1, kind: ConfigMap, metadata: {{name: map}}, data: {{key: {value}}}}}"
        ))
    };
    configure("one");
    rig.apply("{apiVersion: v1, kind: Secret, metadata: {name: secret}, stringData: {key: hush}}");
    node.sh("mkdir -p /var/lib/host/late").succeeds();
    let label = json!({"path": "colour", "fieldRef": {"fieldPath": "metadata.labels['colour']"}});
    let volumes = json!([
        {"name": "map", "configMap": {"name": "map"}},
        {"name": "secret", "secret": {"secretName": "secret", "defaultMode": 0o400}},
        {"name": "mixed", "projected": {"sources": [{"downwardAPI": {"items": [label]}}, {"serviceAccountToken": {"path": "token"}}]}},
        {"name": "disk", "emptyDir": {}},
        {"name": "memory", "emptyDir": {"medium": "Memory", "sizeLimit": "1Mi"}},
        {"name": "host", "hostPath": {"path": "/var/lib/host", "type": "Directory"}},
    ]);
    let mut asked = mounts(&["map", "secret", "mixed", "disk", "memory"]);
    asked.as_array_mut().unwrap().extend([
        json!({"name": "map", "mountPath": "/etc/key", "subPath": "key"}),
        json!({"name": "disk", "mountPath": "/part", "subPathExpr": "of/$(POD)"}),
        json!({"name": "disk", "mountPath": "/var/run"}),
        json!({"name": "host", "mountPath": "/host", "readOnly": true, "mountPropagation": "HostToContainer"}),
    ]);
    let mut spec = pod_spec(asked, volumes);
    spec["securityContext"] = json!({"runAsUser": 1000, "fsGroup": 2000});
    spec["containers"][0]["env"] =
        json!([{"name": "POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}]);
    apply_pod(&rig, "app", spec);
    let pod = rig.ready("app").await;
    node.sh("mount -t tmpfs late /var/lib/host/late; echo seen >/var/lib/host/late/file").succeeds();
    for (script, expected) in [
        ("cat /map/key /etc/key /secret/key; test -s /mixed/token", "oneonehush"),
        ("ls /var/run/secrets/kubernetes.io/serviceaccount/namespace | wc -l", "1\n"),
        (
            "stat -Lc '%a %g' /secret/key; stat -fc %T /secret /mixed /memory",
            "440 2000\ntmpfs\ntmpfs\ntmpfs\n",
        ),
        ("echo x >/part/file; stat -c %g /disk/of/app/file", "2000\n"),
        ("head -c 2000000 /dev/zero >/memory/full || wc -c </memory/full", "1048576\n"),
        ("grep -E ' /(map|secret|host) ' /proc/mounts | grep -c ' ro,'; cat /host/late/file", "3\nseen\n"),
    ] {
        assert_eq!(run(&rig, "app", script).await, expected, "{script}");
    }

    node.agent().restart().ready();
    configure("two");
    rig.kubectl("label pod app colour=blue").succeeds();
    until("the files follow", async || run(&rig, "app", "cat /map/key /mixed/colour").await == "twoblue")
        .await;
    assert_eq!(run(&rig, "app", "cat /etc/key /part/file; wc -c </memory/full").await, "onex\n1048576\n");

    // What is mounted inside a volume, as a privileged container might do, is not the pod's to delete.
    let inside =
        node.state_dir.join("pods").join(pod["metadata"]["uid"].as_str().unwrap()).join("volumes/disk/of");
    node.command("mount").args(["--rbind", "/var/lib/host"]).arg(inside).succeeds();
    node.agent().kill();
    rig.kubectl("delete pod app --force --grace-period 0").succeeds();
    node.agent().start().ready();
    until_nothing_is_left(&rig).await;
    assert_eq!(node.sh("cat /var/lib/host/late/file").succeeds(), "seen\n");
}

#[tokio::test]
#[ignore = "needs root and containerd: cargo xtask e2e containers"]
async fn a_sub_path_does_not_follow_a_link_out_of_its_volume() {
    let rig = one_node();
    rig.nodes[0].sh("mkdir /var/lib/outside").succeeds();
    let mut spec = pod_spec(
        json!([{"name": "disk", "mountPath": "/part", "subPath": "link/new"}]),
        json!([{"name": "disk", "emptyDir": {}}]),
    );
    let command = ["ln", "-s", "/var/lib/outside", "/disk/link"];
    spec["initContainers"] =
        json!([{"name": "link", "image": BUSYBOX, "command": command, "volumeMounts": mounts(&["disk"])}]);
    apply_pod(&rig, "app", spec);
    let is_refused = |pod: &Value| {
        pod["status"]["containerStatuses"][0]["state"]["waiting"]["message"]
            .to_string()
            .contains("leads outside")
    };
    rig.until("pods", "app", is_refused).await;
    assert_eq!(rig.nodes[0].sh("ls /var/lib/outside").succeeds(), "");
}

#[tokio::test]
#[ignore = "needs root and containerd: cargo xtask e2e containers"]
async fn pods_are_evicted_over_their_limits_and_in_order_when_the_disk_is_short() {
    let rig = Rig::with(Options { nodes: 1, start_agents: false, ..Options::default() });
    let node = &rig.nodes[0];
    node.command("mount").args(["-t", "tmpfs", "-o", "size=100M", "small"]).arg(&node.state_dir).succeeds();
    rig.start_agent(0, "--eviction-hard nodefs.available<30Mi --eviction-transition-seconds 5");
    rig.apply("{apiVersion: scheduling.k8s.io/v1, kind: PriorityClass, metadata: {name: high}, value: 10}");
    for (name, class, request, limit) in [
        ("modest", "", "30Mi", "0"),
        ("lowly", "", "0", "0"),
        ("important", "high", "0", "0"),
        ("capped", "", "0", "1Mi"),
    ] {
        let mut spec =
            pod_spec(mounts(&["disk"]), json!([{"name": "disk", "emptyDir": {"sizeLimit": limit}}]));
        spec["priorityClassName"] = json!(class);
        spec["containers"][0]["resources"] = json!({"requests": {"ephemeral-storage": request}});
        apply_pod(&rig, name, spec);
    }
    let fill = async |pod, mebibytes: u32| {
        rig.ready(pod).await;
        run(&rig, pod, &format!("dd if=/dev/zero of=/disk/file bs=1M count={mebibytes}")).await;
    };
    let pressure = |node: &Value| reports(node, "DiskPressure");
    fill("capped", 2).await;
    assert_eq!(
        eviction(&rig, "capped").await,
        "Usage of EmptyDir volume \"disk\" exceeds the limit \"1Mi\"."
    );

    fill("modest", 25).await;
    fill("lowly", 20).await;
    fill("important", 35).await;
    rig.until("nodes", &node.name, pressure).await;
    assert!(eviction(&rig, "lowly").await.starts_with("The node was low on resource: ephemeral-storage."));
    rig.until("nodes", &node.name, |node| !pressure(node)).await;
    for pod in ["modest", "important"] {
        assert!(is_ready(&rig.object("pods", pod).await), "{pod}");
    }
}

#[tokio::test]
#[ignore = "needs root and containerd: cargo xtask e2e containers"]
async fn a_node_that_stays_short_of_memory_keeps_only_its_critical_pods() {
    let rig = Rig::with(Options {
        nodes: 1,
        agent_flags: "--eviction-hard memory.available<1Ei",
        ..Options::default()
    });
    let node = &rig.nodes[0].name;
    for (name, class) in [("critical", "system-node-critical"), ("plain", "")] {
        let mut spec = pod_spec(json!([]), json!([]));
        (spec["nodeName"], spec["priorityClassName"]) = (json!(node), json!(class));
        apply_pod(&rig, name, spec);
    }
    rig.until("nodes", node, |node| reports(node, "MemoryPressure")).await;
    assert!(eviction(&rig, "plain").await.starts_with("The node was low on resource: memory."));
    rig.ready("critical").await;
}

/// Waits until a pod is evicted, and returns what it was told.
async fn eviction(rig: &Rig, pod: &str) -> String {
    let pod = rig.until("pods", pod, |pod| pod["status"]["phase"] == "Failed").await;
    assert_eq!(pod["status"]["reason"], "Evicted");
    pod["status"]["message"].as_str().unwrap().into()
}

fn reports(node: &Value, pressure: &str) -> bool {
    let mut conditions = node["status"]["conditions"].as_array().unwrap().iter();
    conditions.any(|it| it["type"] == pressure && it["status"] == "True")
}

pub fn one_node() -> Rig {
    Rig::with(Options { nodes: 1, ..Options::default() })
}

pub fn pod_spec(mounts: Value, volumes: Value) -> Value {
    let command = ["sh", "-c", "trap exit TERM; sleep 600 & wait"];
    json!({"containers": [{"name": "main", "image": BUSYBOX, "command": command, "volumeMounts": mounts}], "volumes": volumes})
}

/// Each volume at a path of its name.
pub fn mounts(volumes: &[&str]) -> Value {
    volumes.iter().map(|name| json!({"name": name, "mountPath": format!("/{name}")})).collect()
}

pub fn claim(class: &str) -> Value {
    json!({"storageClassName": class, "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Mi"}}})
}

pub fn apply_pod(rig: &Rig, name: &str, spec: Value) {
    rig.apply(
        &json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}).to_string(),
    );
}

/// Goes through containerd, and so works while an agent is still reconnecting.
pub async fn run(rig: &Rig, pod: &str, script: &str) -> String {
    let pod = rig.object("pods", pod).await;
    let container = pod["status"]["containerStatuses"][0]["containerID"]
        .as_str()
        .unwrap()
        .trim_start_matches("containerd://");
    node_of(rig, &pod).ctr(&format!("task exec --exec-id test {container} sh -ec")).arg(script).succeeds()
}

fn node_of<'a>(rig: &'a Rig, pod: &Value) -> &'a Node {
    rig.nodes.iter().find(|node| pod["spec"]["nodeName"] == node.name).unwrap()
}

/// Waits until the next pod of that name is ready.
async fn successor(rig: &Rig, pod: &Value) -> Value {
    let name = pod["metadata"]["name"].as_str().unwrap();
    rig.until("pods", name, |next| next["metadata"]["uid"] != pod["metadata"]["uid"] && is_ready(next)).await
}

pub async fn event_says(rig: &Rig, text: &str) {
    until(text, async || rig.kubectl("get events").succeeds().contains(text)).await;
}

async fn until_nothing_is_left(rig: &Rig) {
    let objects = || rig.kubectl("get pods,persistentvolumes,volumeattachments -o name").succeeds();
    until("no volume is left", async || objects().is_empty()).await;
    for node in &rig.nodes {
        let (state, kubelet) = (&node.state_dir, Path::new("/var/lib/kubelet"));
        let folders = [state.join("pods"), state.join("volumes"), state.join("csi"), kubelet.join("pods")];
        let is_empty = |folder| fs::read_dir(node.path(folder)).unwrap().count() == 0;
        until("the node's folders are empty", async || folders.iter().all(is_empty)).await;
        let mounts = node.sh("cat /proc/self/mounts").succeeds();
        assert!(
            ![state.as_path(), kubelet].iter().any(|folder| mounts.contains(folder.to_str().unwrap())),
            "{mounts}"
        );
        rig.until("nodes", &node.name, |node| !node["status"].to_string().contains("kubernetes.io/csi"))
            .await;
    }
}
