//! Mounts inside other mounts, subPaths of the volumes that the agent fills, and what `stop-pods` unmounts.

use flyball_tests::{Run, program, rig::Rig, until};
use serde_json::json;

use crate::{
    csi_driver::Driver,
    storage::{apply_pod, claim, event_says, mounts, one_node, pod_spec, run},
};

/// The ConfigMap `map` and the Secret `secret`, whose keys `a` and `b` both hold `value`.
fn configure(rig: &Rig, value: &str) {
    for (kind, name, field) in [("ConfigMap", "map", "data"), ("Secret", "secret", "stringData")] {
        let data = json!({"a": value, "b": value});
        rig.apply(
            &json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, field: data}).to_string(),
        );
    }
}

fn apply_claim(rig: &Rig, name: &str, class: &str) {
    let claim = json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": claim(class)});
    rig.apply(&claim.to_string());
}

#[tokio::test]
#[ignore = "needs root and containerd: cargo xtask e2e containers"]
async fn mounts_inside_read_only_volumes_work_and_outlast_updates() {
    let rig = one_node();
    configure(&rig, "1");
    apply_claim(&rig, "data", "local");
    let items = json!([{"key": "a", "path": "tls/a"}, {"key": "b", "path": "b"}]);
    let name = json!({"path": "name", "fieldRef": {"fieldPath": "metadata.name"}});
    let volumes = json!([
        {"name": "map", "configMap": {"name": "map"}},
        {"name": "secret", "secret": {"secretName": "secret", "items": items}},
        {"name": "mixed", "projected": {"sources": [{"downwardAPI": {"items": [name]}}]}},
        {"name": "disk", "emptyDir": {}},
        {"name": "sealed", "emptyDir": {}},
        {"name": "claim", "persistentVolumeClaim": {"claimName": "data", "readOnly": true}},
    ]);
    let mount = |name, path, sub_path| json!({"name": name, "mountPath": path, "subPath": sub_path, "readOnly": name == "sealed"});
    let asked = json!([
        mount("disk", "/conf/more", ""),
        mount("map", "/conf/", ""),
        mount("secret", "/conf/file", "b"),
        mount("secret", "/conf/b", "b"),
        mount("map", "/plain", ""),
        mount("secret", "/run/secrets", ""),
        mount("disk", "/run/secrets/tls/deep/more", ""),
        mount("secret", "/part", "tls"),
        mount("disk", "/part/more", ""),
        mount("claim", "/claim", ""),
        mount("sealed", "/claim/x/sealed", ""),
        mount("mixed", "/claim/x/sealed/mixed", ""),
        mount("map", "/claim/x/sealed/mixed/y/file", "a"),
    ]);
    apply_pod(&rig, "app", pod_spec(asked, volumes));
    rig.ready("app").await;
    run(&rig, "app", "echo -n kept >/conf/more/file").await;

    rig.nodes[0].agent().restart().ready();
    configure(&rig, "2");
    let following = "cat /conf/a /plain/a /plain/b /run/secrets/tls/a /run/secrets/b";
    until("the files follow", async || run(&rig, "app", following).await == "22222").await;
    for (script, expected) in [
        ("cat /conf/more/file /run/secrets/tls/deep/more/file /part/more/file", "keptkeptkept"),
        ("cat /conf/file /conf/b /part/a /claim/x/sealed/mixed/y/file /claim/x/sealed/mixed/name", "1111app"),
        ("ls /plain", "a\nb\n"),
        ("for it in /conf /part /claim /claim/x/sealed; do touch $it/new || echo -n no; done", "nononono"),
    ] {
        assert_eq!(run(&rig, "app", script).await, expected, "{script}");
    }
}

#[tokio::test]
#[ignore = "needs root and containerd: cargo xtask e2e containers"]
async fn a_sub_path_keeps_its_files_and_one_that_is_no_key_is_named() {
    let rig = one_node();
    configure(&rig, "1");
    let secret =
        json!({"secretName": "secret", "items": [{"key": "a", "path": "tls/a"}], "defaultMode": 0o400});
    let volumes =
        json!([{"name": "secret", "secret": secret}, {"name": "map", "configMap": {"name": "map"}}]);
    let mut asked = mounts(&["secret", "map"]);
    asked.as_array_mut().unwrap().extend([
        json!({"name": "secret", "mountPath": "/tls", "subPath": "tls"}),
        json!({"name": "map", "mountPath": "/late", "subPath": "late"}),
    ]);
    let mut spec = pod_spec(asked, volumes);
    spec["securityContext"] = json!({"runAsUser": 1000, "fsGroup": 2000});
    apply_pod(&rig, "app", spec);
    rig.ready("app").await;

    configure(&rig, "2");
    until("the volume follows", async || run(&rig, "app", "cat /secret/tls/a").await == "2").await;
    assert_eq!(run(&rig, "app", "cat /tls/a; stat -c ' %a %g' /tls/a").await, "1 440 2000\n");
    event_says(&rig, r#"The subPath "late" is no key or file of volume "map""#).await;
    rig.kubectl(r#"patch configmap map -p {"data":{"late":"3"}}"#).succeeds();
    until("the new key arrives", async || run(&rig, "app", "cat /map/late || true").await == "3").await;
}

#[tokio::test]
#[ignore = "needs root and containerd: cargo xtask e2e containers"]
async fn no_tmpfs_of_a_pod_is_swapped_if_the_kernel_can_prevent_it() {
    let rig = one_node();
    let node = &rig.nodes[0];
    configure(&rig, "1");
    let volumes = json!([
        {"name": "secret", "secret": {"secretName": "secret"}},
        {"name": "memory", "emptyDir": {"medium": "Memory"}},
    ]);
    let mut asked = mounts(&["secret", "memory"]);
    asked.as_array_mut().unwrap().push(json!({"name": "secret", "mountPath": "/key", "subPath": "a"}));
    apply_pod(&rig, "app", pod_spec(asked, volumes));
    rig.ready("app").await;
    let probe = "mkdir /run/probe; mount -t tmpfs -o noswap probe /run/probe";
    let has_noswap = node.sh(probe).output().unwrap().status.success();
    let table = run(&rig, "app", "grep -E ' /(secret|memory|key|.*serviceaccount) tmpfs' /proc/mounts").await;
    assert_eq!(
        table.lines().map(|line| line.contains("noswap")).collect::<Vec<_>>(),
        [has_noswap; 4],
        "{table}"
    );
}

#[tokio::test]
#[ignore = "needs root and containerd: cargo xtask e2e containers"]
async fn stop_pods_unmounts_csi_volumes_and_the_next_agent_mounts_them_again() {
    let rig = one_node();
    let (node, driver) = (&rig.nodes[0], Driver::start(&rig));
    apply_claim(&rig, "data", "disks");
    let volumes = json!([{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]);
    apply_pod(
        &rig,
        "app",
        pod_spec(json!([{"name": "data", "mountPath": "/data", "subPath": "part"}]), volumes),
    );
    let first = rig.ready("app").await;
    run(&rig, "app", "echo kept >/data/file").await;

    node.agent().stop();
    node.command(program("flyball-node-agent"))
        .args(["stop-pods", "--state-dir"])
        .arg(&node.state_dir)
        .succeeds();
    assert!(driver.array().published.is_empty());
    assert!(driver.array().staged.is_empty());
    assert!(!node.sh("cat /proc/self/mounts").succeeds().contains("/var/lib/kubelet"));

    node.agent().start().ready();
    let container = |pod: &serde_json::Value| pod["status"]["containerStatuses"][0].clone();
    rig.until("pods", "app", |pod| {
        container(pod)["ready"] == true && container(pod)["containerID"] != container(&first)["containerID"]
    })
    .await;
    assert_eq!(run(&rig, "app", "cat /data/file").await, "kept\n");
}
