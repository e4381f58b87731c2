//! Containers from pull to removal: how they fail, what confines them, and what they outlast.

use std::fs;

use flyball_tests::{
    Run, block_until, eventually, program,
    rig::{
        BUSYBOX, Node, Options, PRIVATE_BUSYBOX, PRIVATE_REGISTRY, REGISTRY, REGISTRY_PASSWORD,
        REGISTRY_USER, Rig, is_ready,
    },
};
use serde_json::{Value, json};

pub const IDLE: &str = "trap exit TERM; sleep 9999 & wait";

pub fn one_node() -> Rig {
    Rig::with(Options { nodes: 1, ..Options::default() })
}

/// One container, called `main`. `container` and `spec` add to it and to the pod.
pub fn pod(name: &str, script: &str, container: Value, spec: Value) -> Value {
    let with = |mut base: Value, extra: Value| {
        base.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
        base
    };
    let container =
        with(json!({"name": "main", "image": BUSYBOX, "command": ["sh", "-c", script]}), container);
    let spec = with(json!({"containers": [container]}), spec);
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec})
}

pub fn apply(rig: &Rig, pods: &[Value]) {
    rig.apply(&json!({"apiVersion": "v1", "kind": "List", "items": pods}).to_string());
}

pub fn main_status(pod: &Value) -> &Value {
    &pod["status"]["containerStatuses"][0]
}

/// Waits until kubectl's STATUS column shows `status`, and returns the pod.
pub async fn shows(rig: &Rig, name: &str, status: &str) -> Value {
    block_until(&format!("{name} shows {status}"), || {
        rig.kubectl("get pod --no-headers").arg(name).succeeds().split_whitespace().nth(2) == Some(status)
    });
    rig.object("pods", name).await
}

async fn output(rig: &Rig, name: &str) -> String {
    shows(rig, name, "Completed").await;
    rig.kubectl("logs").arg(name).succeeds()
}

pub fn has_event(rig: &Rig, pod: &str, text: &str) {
    block_until(&format!("{pod} has the event {text}"), || {
        rig.kubectl(&format!("get events --field-selector involvedObject.name={pod}"))
            .succeeds()
            .contains(text)
    });
}

fn why_says(rig: &Rig, pod: &str, phrases: &[&str]) {
    block_until(&format!("`flyball why` says {phrases:?} of {pod}"), || {
        let mut why = rig.control.command(program("flyball"));
        let output = why.args(["why", "pod", pod]).env("KUBECONFIG", rig.dir().join("kubeconfig")).output();
        let said = String::from_utf8(output.unwrap().stdout).unwrap();
        phrases.iter().all(|phrase| said.contains(phrase))
    });
}

fn tasks(node: &Node) -> Vec<String> {
    let mut tasks: Vec<_> = node.ctr("tasks list").succeeds().lines().skip(1).map(String::from).collect();
    tasks.sort();
    tasks
}

fn kill(node: &Node, id: &str) {
    node.ctr("tasks kill --signal KILL").arg(id.trim_start_matches("containerd://")).succeeds();
}

#[tokio::test]
#[ignore = "needs root and containerd: cargo xtask e2e containers"]
async fn failures_look_as_they_do_on_kubernetes() {
    let rig = one_node();
    let (none, never) = (json!({}), json!({"restartPolicy": "Never"}));
    let absent = format!("{REGISTRY}/absent:1");
    apply(
        &rig,
        &[
            pod("missing", IDLE, json!({"image": absent}), none.clone()),
            pod("unpulled", IDLE, json!({"image": absent, "imagePullPolicy": "Never"}), none.clone()),
            pod("misnamed", IDLE, json!({"image": "Capital"}), none.clone()),
            pod(
                "crashing",
                "echo boom; exit 3",
                json!({"terminationMessagePolicy": "FallbackToLogsOnError"}),
                none,
            ),
            pod(
                "greedy",
                "sleep 1; exec tail /dev/zero",
                json!({"resources": {"limits": {"memory": "32Mi"}}}),
                never.clone(),
            ),
            pod("unstartable", "", json!({"command": ["absent"]}), never),
            pod(
                "huge",
                IDLE,
                json!({"resources": {"requests": {"cpu": "9999"}}}),
                json!({"nodeName": "node-0"}),
            ),
        ],
    );
    shows(&rig, "missing", "ImagePullBackOff").await;
    for event in ["Pulling image", "Failed to pull image", "Back-off pulling image"] {
        has_event(&rig, "missing", event);
    }
    why_says(&rig, "missing", &[&format!("cannot get the image {absent}"), "not found"]);
    rig.kubectl("set image pod/missing").arg(format!("main={BUSYBOX}")).succeeds();
    let mended = rig.ready("missing").await;
    assert!(
        main_status(&mended)["imageID"].as_str().unwrap().starts_with(&format!("{REGISTRY}/busybox@sha256:"))
    );
    assert!(main_status(&mended)["containerID"].as_str().unwrap().starts_with("containerd://"));

    shows(&rig, "unpulled", "ErrImageNeverPull").await;
    shows(&rig, "misnamed", "InvalidImageName").await;
    shows(&rig, "unstartable", "StartError").await;
    shows(&rig, "huge", "OutOfcpu").await;
    let greedy = shows(&rig, "greedy", "OOMKilled").await;
    assert_eq!(main_status(&greedy)["state"]["terminated"]["exitCode"], 137);
    why_says(&rig, "greedy", &["it was killed at its memory limit of 32Mi"]);

    let crashed_thrice = |pod: &Value| {
        let status = main_status(pod);
        status["restartCount"].as_u64() >= Some(2)
            && status["state"]["waiting"]["reason"] == "CrashLoopBackOff"
    };
    let crashing = rig.until("pods", "crashing", crashed_thrice).await;
    let last = &main_status(&crashing)["lastState"]["terminated"];
    assert_eq!((&last["exitCode"], &last["message"]), (&json!(3), &json!("boom\n")));
    assert_eq!(rig.kubectl("logs crashing --previous").succeeds(), "boom\n");
    let labels = r#"labels."io.kubernetes.pod.name"==crashing,labels."io.kubernetes.container.name"==main"#;
    assert!(rig.nodes[0].ctr("containers list --quiet").arg(labels).succeeds().lines().count() <= 2);
}

#[tokio::test]
#[ignore = "needs root and containerd: cargo xtask e2e containers"]
async fn a_private_image_needs_its_pull_secret() {
    let rig = one_node();
    for (name, password) in [("wrong", "guess"), ("right", REGISTRY_PASSWORD)] {
        let login = format!("--docker-server={PRIVATE_REGISTRY} --docker-username={REGISTRY_USER}");
        rig.kubectl(&format!("create secret docker-registry {name} {login} --docker-password={password}"))
            .succeeds();
    }
    let private = json!({"image": PRIVATE_BUSYBOX, "imagePullPolicy": "Always"});
    let secrets = json!([{"name": "absent"}, {"name": "wrong"}, {"name": "right"}]);
    apply(&rig, &[pod("member", IDLE, private.clone(), json!({"imagePullSecrets": secrets}))]);
    rig.ready("member").await;
    has_event(&rig, "member", "FailedToRetrieveImagePullSecret");
    apply(&rig, &[pod("stranger", IDLE, private, json!({}))]);
    shows(&rig, "stranger", "ImagePullBackOff").await;
    for text in [rig.nodes[0].agent().log(), rig.kubectl("get events,pods -o json").succeeds()] {
        assert!(!text.contains(REGISTRY_PASSWORD));
    }
}

#[tokio::test]
#[ignore = "needs root and containerd: cargo xtask e2e containers"]
async fn a_security_setting_holds_or_the_pod_does_not_run() {
    let rig = one_node();
    let secured = |shared: Value| json!({"restartPolicy": "Never", "securityContext": shared});
    let shared = json!({
        "runAsUser": 5, "runAsGroup": 6, "fsGroup": 7, "supplementalGroups": [8],
        "seccompProfile": {"type": "RuntimeDefault"},
        "sysctls": [{"name": "net.ipv4.tcp_fin_timeout", "value": "33"}],
    });
    let own = json!({"securityContext": {
        "readOnlyRootFilesystem": true, "allowPrivilegeEscalation": false,
        "capabilities": {"drop": ["ALL"], "add": ["NET_BIND_SERVICE"]},
    }});
    let report = "id -u; id -G; grep -E '^(CapBnd|NoNewPrivs|Seccomp):' /proc/self/status
        cat /proc/sys/net/ipv4/tcp_fin_timeout; touch /tmp/file 2>&1; echo done >/dev/termination-log";
    let (non_root, numbered) =
        (secured(json!({"runAsNonRoot": true})), rig.publish("user:1", json!({"User": "1000"})));
    let mount = "mount -t tmpfs none /tmp 2>/dev/null && echo mounted || echo refused";
    apply(
        &rig,
        &[
            pod("confined", report, own, secured(shared)),
            pod("plain", mount, json!({}), secured(json!({}))),
            pod("labelled", "echo runs", json!({}), secured(json!({"seLinuxOptions": {"level": "s0:c1"}}))),
            pod("root", "id -u", json!({}), non_root.clone()),
            pod("user", "id -u", json!({"image": numbered}), non_root),
            pod(
                "unsafe",
                "",
                json!({}),
                secured(json!({"sysctls": [{"name": "kernel.msgmax", "value": "1"}]})),
            ),
        ],
    );
    let expected = "5\n6 7 8\nCapBnd:\t0000000000000400\nNoNewPrivs:\t1\nSeccomp:\t2\n33\n\
        touch: /tmp/file: Read-only file system\n";
    assert_eq!(output(&rig, "confined").await, expected);
    assert_eq!(
        main_status(&rig.object("pods", "confined").await)["state"]["terminated"]["message"],
        "done\n"
    );
    assert_eq!(output(&rig, "plain").await, "refused\n");
    assert_eq!(output(&rig, "labelled").await, "runs\n");
    assert_eq!(output(&rig, "user").await, "1000\n");
    shows(&rig, "root", "CreateContainerConfigError").await;
    assert_eq!(shows(&rig, "unsafe", "SysctlForbidden").await["status"]["phase"], "Failed");
}

#[tokio::test]
#[ignore = "needs root and containerd: cargo xtask e2e containers"]
async fn a_pod_gets_the_names_namespaces_and_limits_that_it_asks_for() {
    let rig = one_node();
    let node = &rig.nodes[0];
    rig.apply("{apiVersion: node.k8s.io/v1, kind: RuntimeClass, metadata: {name: own}, handler: runc}");
    let named = json!({
        "restartPolicy": "Never", "runtimeClassName": "own", "hostname": "db", "subdomain": "set",
        "setHostnameAsFQDN": true, "hostAliases": [{"ip": "192.0.2.7", "hostnames": ["alias"]}],
    });
    let sidecar = json!({"name": "side", "image": BUSYBOX, "restartPolicy": "Always", "command": ["sh", "-c", IDLE, "marker"]});
    let sharing =
        json!({"restartPolicy": "Never", "shareProcessNamespace": true, "initContainers": [sidecar]});
    let on_host = json!({"restartPolicy": "Never", "hostNetwork": true, "hostPID": true, "hostIPC": true});
    let namespaces = "for kind in net pid ipc; do readlink /proc/self/ns/$kind; done";
    let server = json!({
        "ports": [{"containerPort": 80, "hostPort": 8080}],
        "readinessProbe": {"httpGet": {"port": 80, "path": "/hostname"}},
        "resources": {"requests": {"cpu": "100m"}, "limits": {"cpu": "500m", "memory": "64Mi"}},
    });
    let flood =
        "yes $(printf %01000d 0) | head -n 11000; until [ -e /tmp/stop ]; do echo more; sleep 1; done";
    apply(
        &rig,
        &[
            pod("named", "hostname; sed -n '1p;$p' /etc/hosts", json!({}), named),
            pod("sharing", "ps | grep -c '[m]arker'", json!({}), sharing),
            pod("on-host", namespaces, json!({}), on_host),
            pod("server", "exec httpd -f -h /etc", server, json!({})),
            pod("talker", flood, json!({}), json!({})),
        ],
    );
    assert_eq!(
        output(&rig, "named").await,
        "db.set.default.svc.cluster.local\n# Kubernetes-managed hosts file.\n192.0.2.7\talias\n"
    );
    assert_ne!(output(&rig, "sharing").await, "0\n");
    assert_eq!(output(&rig, "on-host").await, node.sh(namespaces).succeeds());

    let uid = |pod: &Value| pod["metadata"]["uid"].as_str().unwrap().to_owned();
    let server = uid(&rig.ready("server").await);
    let fetch = format!("busybox wget -qO- http://{}:8080/hostname", node.address);
    assert_eq!(rig.outside.sh(&fetch).succeeds(), "server\n");
    let cgroup = format!("{}/burstable/pod{server}", node.cgroup_parent);
    let limit = fs::read_to_string(format!("/sys/fs/cgroup/memory{cgroup}/memory.limit_in_bytes"))
        .or_else(|_| fs::read_to_string(format!("/sys/fs/cgroup{cgroup}/memory.max")));
    assert_eq!(limit.unwrap(), "67108864\n");
    block_until("the pod has metrics", || rig.kubectl("top pod server").output().unwrap().status.success());

    rig.kubectl(&format!("debug server --image {BUSYBOX} --target main -c look -- cat /proc/1/comm"))
        .succeeds();
    let has_looked =
        |pod: &Value| pod["status"]["ephemeralContainerStatuses"][0]["state"]["terminated"].is_object();
    assert!(is_ready(&rig.until("pods", "server", has_looked).await));
    assert_eq!(rig.kubectl("logs server -c look").succeeds(), "httpd\n");

    let logs = node.state_dir.join(format!("pods/{}/containers/main/0", uid(&rig.ready("talker").await)));
    block_until("the log goes on in a new file", || {
        logs.join("log.1").exists()
            && fs::read_to_string(logs.join("log")).is_ok_and(|log| log.contains("more"))
    });
}

#[tokio::test]
#[ignore = "needs root and containerd: cargo xtask e2e containers"]
async fn containers_outlast_every_restart_and_leave_nothing_behind() {
    let rig = Rig::start();
    let traces = |node: &Node| {
        let look = format!(
            "ctr -n k8s.io containers list --quiet; ip -o link show type veth | grep -v ' eth0@'
            grep -e {state}/pods -e /run/netns/ -e /run/containerd/ /proc/self/mounts; ls {state}/pods
            iptables-save -t nat | grep CNI-DN-; nft list ruleset | grep -e 7070 -e 8080
            find {state} /var/lib/cni -name '10.*'; find /sys/fs/cgroup -type d -path '*{cgroup}/*pod*'; true",
            state = node.state_dir.display(),
            cgroup = node.cgroup_parent,
        );
        node.sh(&format!("set +e; {look}")).succeeds()
    };
    // With no tolerance for failure, so that a probe that is cut off from the runtime would show.
    let probed = json!({
        "livenessProbe": {"exec": {"command": ["true"]}, "periodSeconds": 1, "failureThreshold": 1, "timeoutSeconds": 60},
        "ports": [{"containerPort": 80, "hostPort": 8080}],
    });
    let names = ["on-node-0", "on-node-1"];
    let mut pods = names.map(|name| pod(name, IDLE, probed.clone(), json!({"nodeName": &name[3..]})));
    pods.iter_mut().for_each(|pod| pod["metadata"]["labels"] = json!({"app": "web"}));
    apply(&rig, &pods);
    rig.kubectl("create service clusterip web --tcp 7070:80").succeeds();
    let first = rig.ready(names[0]).await;
    rig.ready(names[1]).await;
    let before: Vec<_> = rig.nodes.iter().map(tasks).collect();

    for node in &rig.nodes {
        node.agent().kill();
        node.agent().start().ready();
        node.containerd.kill();
        node.containerd.start();
        node.wait_for_runtime();
    }
    rig.restart_control_plane();
    // A new pod on each node shows that all are back at work.
    let later = ["later-node-0", "later-node-1"];
    apply(
        &rig,
        &later
            .map(|name| pod(name, "", json!({}), json!({"nodeName": &name[6..], "restartPolicy": "Never"}))),
    );
    for name in later {
        shows(&rig, name, "Completed").await;
    }
    block_until("only the first containers run", || rig.nodes.iter().map(tasks).eq(before.iter().cloned()));
    assert_eq!(main_status(&rig.ready(names[0]).await), main_status(&first));

    // Exits are still noticed: a container's, and then a sandbox's.
    let node = &rig.nodes[0];
    let has_restarted =
        |times: u64| move |pod: &Value| is_ready(pod) && main_status(pod)["restartCount"] == times;
    kill(node, main_status(&first)["containerID"].as_str().unwrap());
    let restarted = rig.until("pods", names[0], has_restarted(1)).await;
    assert_ne!(restarted["status"]["conditions"], first["status"]["conditions"], "it was unready meanwhile");
    let sandbox = r#"labels."io.kubernetes.pod.name"==on-node-1,labels."io.cri-containerd.kind"==sandbox"#;
    kill(&rig.nodes[1], rig.nodes[1].ctr("containers list --quiet").arg(sandbox).succeeds().trim());
    rig.until("pods", names[1], has_restarted(1)).await;

    // One pod goes while its agent is away, and the rest in the usual way.
    node.agent().kill();
    rig.kubectl("delete pod on-node-0 --force").succeeds();
    node.agent().start().ready();
    assert_ne!(traces(&rig.nodes[1]), "");
    rig.kubectl("delete service web").succeeds();
    rig.kubectl("delete pods --all").succeeds();
    for node in &rig.nodes {
        eventually("nothing is left", async || {
            let left = traces(node);
            eprint!("{left}");
            left.is_empty().then_some(())
        })
        .await;
    }
}
