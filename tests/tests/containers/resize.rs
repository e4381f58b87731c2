//! Resizing running containers in place.

use std::fs;

use flyball_tests::{Run, rig::Rig};
use serde_json::{Value, json};

use crate::lifecycle::{IDLE, apply, has_event, main_status, one_node, pod};

/// Prints the memory limit and the CPU quota, on either version of cgroups.
const LIMITS: &str = "cd /sys/fs/cgroup
    if [ -e memory.max ]; then cat memory.max; read quota period <cpu.max; echo $quota
    else cat memory/memory.limit_in_bytes cpu/cpu.cfs_quota_us; fi";

fn resources(cpu: &str, memory: &str) -> Value {
    let amounts = json!({"cpu": cpu, "memory": memory});
    json!({"requests": amounts, "limits": amounts})
}

fn resize(rig: &Rig, cpu: &str, memory: &str) {
    let patch = json!({"spec": {"containers": [{"name": "main", "resources": resources(cpu, memory)}]}});
    rig.kubectl("patch pod app --subresource resize --patch").arg(patch.to_string()).succeeds();
}

/// Waits until the agent has seen the pod's spec, and the conditions about a resize have just these reasons.
async fn settles(rig: &Rig, reasons: &[&str]) -> Value {
    rig.until("pods", "app", |pod| {
        let conditions = pod["status"]["conditions"].as_array().unwrap().iter();
        let resizes = conditions.filter(|it| it["type"].as_str().unwrap().starts_with("PodResize"));
        pod["status"]["observedGeneration"] == pod["metadata"]["generation"]
            && resizes.map(|it| it["reason"].as_str().unwrap_or_default()).eq(reasons.iter().copied())
    })
    .await
}

#[tokio::test]
#[ignore = "needs root and containerd: cargo xtask e2e containers"]
async fn a_running_container_is_resized_without_a_restart() {
    let rig = one_node();
    let node = &rig.nodes[0];
    let neighbour = json!({"resources": {"requests": {"cpu": "100m"}}});
    let app = json!({"resources": resources("200m", "64Mi")});
    apply(&rig, &[pod("app", IDLE, app, json!({})), pod("neighbour", IDLE, neighbour, json!({}))]);
    let first = rig.ready("app").await;
    rig.ready("neighbour").await;
    let limits = || rig.exec("app", LIMITS).succeeds();
    assert_eq!(limits(), "67108864\n20000\n");

    resize(&rig, "500m", "128Mi");
    let grown = settles(&rig, &[]).await;
    assert_eq!(main_status(&grown)["resources"], resources("500m", "128Mi"));
    assert_eq!(main_status(&grown)["allocatedResources"], json!({"cpu": "500m", "memory": "128Mi"}));
    assert_eq!(limits(), "134217728\n50000\n");

    rig.exec("app", "dd if=/dev/zero of=/dev/shm/held bs=1M count=48").succeeds();
    resize(&rig, "300m", "32Mi");
    settles(&rig, &["Error"]).await;
    has_event(&rig, "app", "more memory is in use");
    assert_eq!(limits(), "134217728\n50000\n");
    rig.exec("app", "rm /dev/shm/held").succeeds();
    settles(&rig, &[]).await;
    assert_eq!(limits(), "33554432\n30000\n");
    let cgroup = format!("{}/pod{}", node.cgroup_parent, first["metadata"]["uid"].as_str().unwrap());
    let of_pod = fs::read_to_string(format!("/sys/fs/cgroup/memory{cgroup}/memory.limit_in_bytes"))
        .or_else(|_| fs::read_to_string(format!("/sys/fs/cgroup{cgroup}/memory.max")));
    assert_eq!(of_pod.unwrap(), "33554432\n");

    resize(&rig, "9999", "64Mi");
    settles(&rig, &["Infeasible"]).await;

    // The next agent finds a spec that it must not apply yet.
    let cpus = rig.kubectl("get node node-0 -o jsonpath={.status.allocatable.cpu}").succeeds();
    node.agent().kill();
    resize(&rig, &cpus, "64Mi");
    node.agent().start().ready();
    let deferred = settles(&rig, &["Deferred"]).await;
    assert_eq!(main_status(&deferred)["resources"], resources("300m", "32Mi"));
    rig.kubectl("delete pod neighbour").succeeds();
    let last = settles(&rig, &[]).await;
    assert_eq!(limits(), format!("67108864\n{cpus}00000\n"));

    assert_eq!(main_status(&last)["containerID"], main_status(&first)["containerID"]);
    assert_eq!(main_status(&last)["restartCount"], 0);
}
