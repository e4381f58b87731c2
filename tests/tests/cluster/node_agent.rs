//! The node agent and its `process` runtime, in a whole cluster.

use std::{
    fs,
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use flyball_api::{
    Kind, ObjectKey,
    kinds::{Event, Node, PersistentVolume, PersistentVolumeClaim, Pod, PodMetrics, PodView, Service},
    proto::{DeleteRequest, Deletion, PatchRequest, Target},
};
use flyball_tests::{Cluster, Run, eventually, program, state, until};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::{config_map, hello, hello_pods};

/// A pod whose shell script sees [`out`] as `./out`. `container` and `spec` add to it.
fn apply_pod(cluster: &Cluster, name: &str, script: &str, mut container: Value, mut spec: Value) {
    let append = |list: &mut Value, item| {
        *list = list.as_array().into_iter().flatten().cloned().chain([item]).collect()
    };
    (container["name"], container["image"], container["command"]) =
        (json!("main"), json!("none"), json!(["sh", "-c", script]));
    append(&mut container["volumeMounts"], json!({"name": "out", "mountPath": "/out"}));
    append(
        &mut spec["volumes"],
        json!({"name": "out", "hostPath": {"path": out(cluster), "type": "DirectoryOrCreate"}}),
    );
    append(&mut spec["containers"], container);
    cluster.apply(
        &json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}).to_string(),
    );
}

fn out(cluster: &Cluster) -> PathBuf {
    cluster.dir().with_file_name("out")
}

async fn line_in(cluster: &Cluster, file: &str) -> String {
    let line =
        async || Some(fs::read_to_string(out(cluster).join(file)).ok()?.strip_suffix('\n')?.to_owned());
    eventually(&format!("{file} is written"), line).await
}

/// Waits until a pod's status has `expected` at a JSON pointer, and returns the status.
async fn status_has(cluster: &Cluster, pod: &str, pointer: &str, expected: impl Into<Value>) -> Value {
    let expected = expected.into();
    let status = async || {
        Some(json!(cluster.find::<Pod>(pod).await?.status))
            .filter(|it| it.pointer(pointer) == Some(&expected))
    };
    eventually(&format!("{pod} has {expected} at {pointer}"), status).await
}

async fn event_says(cluster: &Cluster, text: &str) {
    until(text, async || cluster.list::<Event>().await.iter().any(|event| event.message.contains(text)))
        .await;
}

fn target<K: Kind>(name: &str) -> Target {
    Target::new(
        K::resource(),
        &ObjectKey::new(if K::resource().is_namespaced() { "default" } else { "" }, name),
    )
}

async fn delete<K: Kind>(cluster: &Cluster, name: &str, grace_period_seconds: Option<i64>) {
    let deletion = Some(Deletion { grace_period_seconds, ..Deletion::default() });
    cluster
        .client()
        .delete(DeleteRequest { target: Some(target::<K>(name)), deletion, options: None })
        .await
        .unwrap();
}

async fn delete_pod(cluster: &Cluster, name: &str) {
    delete::<Pod>(cluster, name, None).await;
    until("the pod is gone", async || cluster.find::<PodView>(name).await.is_none()).await;
}

#[tokio::test]
async fn pods_outlive_their_agent_and_the_next_one_catches_up() {
    let cluster = Cluster::up("--nodes 1");
    for name in ["kept", "exited", "removed"] {
        let script = format!("trap 'exit 9' USR1; echo $$$$ > out/{name}; sleep 600 & wait");
        apply_pod(&cluster, name, &script, json!({}), json!({"restartPolicy": "Never"}));
        status_has(&cluster, name, "/phase", "Running").await;
    }
    let pid = async |name| line_in(&cluster, name).await.parse::<i32>().unwrap();
    let (kept, exited, removed) = (pid("kept").await, pid("exited").await, pid("removed").await);
    let agent = cluster.pid("node-agent-0");
    cluster.signal("node-agent-0", Signal::KILL);
    kill_process(Pid::from_raw(exited).unwrap(), Signal::USR1).unwrap();
    delete::<Pod>(&cluster, "removed", Some(0)).await;
    until("both have exited", async || state(agent).or(state(exited)).is_none()).await;
    cluster.flyball("up").succeeds();

    status_has(&cluster, "exited", "/containerStatuses/0/state/terminated/exitCode", 9).await;
    until("the removed pod is stopped", async || state(removed).is_none()).await;
    assert!(state(kept).is_some() && cluster.find::<PodView>("kept").await.unwrap().is_ready());
    delete_pod(&cluster, "kept").await;
    assert_eq!(state(kept), None);
}

#[tokio::test]
async fn hooks_probes_and_restarts_reach_real_processes() {
    let cluster = Cluster::up("--nodes 1");
    let exec = |script| json!({"exec": {"command": ["sh", "-c", script]}});
    let mut liveness = exec("! rm out/sick");
    (liveness["periodSeconds"], liveness["timeoutSeconds"], liveness["failureThreshold"]) =
        (json!(1), json!(600), json!(1));
    let container =
        json!({"livenessProbe": liveness, "lifecycle": {"preStop": exec("echo preStop >> out/story")}});
    let script = "trap 'echo TERM >> out/story; exit' TERM; echo up >> out/story; sleep 600 & wait";
    apply_pod(&cluster, "web", script, container, json!({"terminationGracePeriodSeconds": 600}));

    assert_eq!(line_in(&cluster, "story").await, "up");
    fs::write(out(&cluster).join("sick"), "").unwrap();
    status_has(&cluster, "web", "/containerStatuses/0/restartCount", 1).await;
    event_says(&cluster, "Liveness probe failed").await;
    until("it is up again", async || line_in(&cluster, "story").await.ends_with("up")).await;
    delete_pod(&cluster, "web").await;
    assert_eq!(line_in(&cluster, "story").await, "up\npreStop\nTERM\nup\npreStop\nTERM");

    cluster.apply(
        "{apiVersion: v1, kind: Pod, metadata: {name: nginx}, spec: {containers: [{name: a, image: nginx}]}}",
    );
    status_has(&cluster, "nginx", "/containerStatuses/0/state/waiting/reason", "NeedsCriRuntime").await;
    event_says(&cluster, "use --runtime cri").await;
}

#[tokio::test]
async fn a_pod_waits_for_its_configuration_and_then_follows_it() {
    let cluster = Cluster::up("--nodes 1");
    let container = json!({
        "env": [
            {"name": "NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
            {"name": "CPU", "valueFrom": {"resourceFieldRef": {"resource": "requests.cpu", "divisor": "1m"}}},
            {"name": "WORD", "valueFrom": {"secretKeyRef": {"name": "secret", "key": "word"}}},
        ],
        "envFrom": [{"prefix": "MAP_", "configMapRef": {"name": "settings"}}],
        "resources": {"requests": {"cpu": "0.01"}},
        "volumeMounts": [{"name": "settings", "mountPath": "/etc/app"}],
    });
    let volumes = json!({"volumes": [{"name": "settings", "configMap": {"name": "settings"}}]});
    let script = "echo $HOME > out/home; echo $(NAME) $CPU $WORD $MAP_key > out/env; exec sleep 600";
    apply_pod(&cluster, "app", script, container, volumes);

    let waiting = "/containerStatuses/0/state/waiting/message";
    status_has(
        &cluster,
        "app",
        waiting,
        "cannot mount volume \"settings\": configmap \"settings\" not found",
    )
    .await;
    cluster.apply(&config_map("settings", "one"));
    status_has(&cluster, "app", waiting, "secret \"secret\" not found").await;
    cluster.apply("{apiVersion: v1, kind: Secret, metadata: {name: secret}, stringData: {word: hush}}");
    assert_eq!(line_in(&cluster, "env").await, "app 10 hush one");

    let home = PathBuf::from(line_in(&cluster, "home").await);
    let read = |file: &str| fs::read_to_string(home.join(file)).unwrap_or_default();
    assert_eq!(read("etc/app/key"), "one");
    cluster.apply(&config_map("settings", "two"));
    until("the file is updated", async || read("etc/app/key") == "two").await;
    for file in ["token", "ca.crt", "namespace"] {
        until(file, async || {
            !read(&format!("var/run/secrets/kubernetes.io/serviceaccount/{file}")).is_empty()
        })
        .await;
    }
    delete_pod(&cluster, "app").await;
    until("the working folder is removed", async || !home.exists()).await;
}

#[tokio::test]
async fn a_local_volume_outlives_its_pod_and_goes_with_its_claim_unless_retained() {
    let cluster = Cluster::up("--nodes 1");
    let mut folders = Vec::new();
    for (claim, policy) in [("retained", "Retain"), ("scratch", "Delete")] {
        let spec = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Mi"}}});
        cluster.apply(&json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": claim}, "spec": spec}).to_string());
        for _ in 0..2 {
            let container =
                json!({"volumeMounts": [{"name": "data", "mountPath": "/data", "subPath": "part"}]});
            let spec = json!({"restartPolicy": "Never", "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": claim}}]});
            apply_pod(&cluster, "writer", "echo x >> data/file", container, spec);
            status_has(&cluster, "writer", "/phase", "Succeeded").await;
            delete_pod(&cluster, "writer").await;
        }
        let volume = cluster.list::<PersistentVolume>().await.remove(0);
        let (name, folder) = (&volume.metadata.name, volume.spec.local.unwrap().path);
        assert_eq!(fs::read_to_string(Path::new(&folder).join("part/file")).unwrap(), "x\nx\n");
        // The agent sees neither the change of policy nor the deletion happen.
        let agent = cluster.pid("node-agent-0");
        cluster.signal("node-agent-0", Signal::KILL);
        until("the agent is dead", async || state(agent).is_none()).await;
        patch(
            &cluster,
            target::<PersistentVolume>(name),
            json!({"spec": {"persistentVolumeReclaimPolicy": policy}}),
        )
        .await;
        delete::<PersistentVolume>(&cluster, name, None).await;
        delete::<PersistentVolumeClaim>(&cluster, claim, None).await;
        cluster.flyball("up").succeeds();
        until("the volume is gone", async || cluster.list::<PersistentVolume>().await.is_empty()).await;
        folders.push(PathBuf::from(folder));
    }
    assert!(!folders[1].exists());
    assert!(folders[0].join("part/file").exists());
}

async fn patch(cluster: &Cluster, target: Target, patch: Value) {
    let request = PatchRequest { target: Some(target), json: patch.to_string(), ..PatchRequest::default() };
    cluster.client().patch(request).await.unwrap();
}

#[tokio::test]
async fn a_service_spreads_requests_and_outlives_an_agent() {
    let cluster = Cluster::up("--nodes 2");
    cluster.apply(&hello(2));
    let pods = hello_pods(&cluster).await;
    let ports = json!([{"port": 8000, "targetPort": pods[0].spec.containers[0].ports[0].container_port}]);
    let spec = json!({"selector": {"app": "hello"}, "ports": ports});
    cluster.apply(
        &json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "front"}, "spec": spec})
            .to_string(),
    );
    let address = cluster.find::<Service>("front").await.unwrap().spec.cluster_ip.unwrap();
    let fetch = || {
        let (mut stream, mut page) = (TcpStream::connect((&*address, 8000))?, String::new());
        stream
            .write_all(b"GET / HTTP/1.1\r\n\r\n")
            .and_then(|()| stream.read_to_string(&mut page))
            .map(|_| page)
    };
    let reach_every_pod = async || {
        for pod in &pods {
            until("the pod answers", async || fetch().is_ok_and(|page| page.contains(&*pod.metadata.name)))
                .await;
        }
    };
    reach_every_pod().await;
    let agent = cluster.pid("node-agent-0");
    cluster.signal("node-agent-0", Signal::KILL);
    until("the agent is dead", async || state(agent).is_none()).await;
    reach_every_pod().await;
}

#[tokio::test]
async fn a_local_traffic_policy_keeps_each_pod_on_its_own_node() {
    let cluster = Cluster::up("--nodes 2");
    cluster.apply(&hello(2));
    let servers = hello_pods(&cluster).await;
    assert_ne!(servers[0].node(), servers[1].node());
    let ports = json!([{"port": 8000, "targetPort": servers[0].spec.containers[0].ports[0].container_port}]);
    let spec = json!({"selector": {"app": "hello"}, "ports": ports, "internalTrafficPolicy": "Local"});
    cluster.apply(
        &json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "near"}, "spec": spec})
            .to_string(),
    );
    let address = cluster.find::<Service>("near").await.unwrap().spec.cluster_ip.unwrap();
    for (server, other) in [(&servers[0], &servers[1]), (&servers[1], &servers[0])] {
        // The client does not bind its pod's address, so its source is 127.0.0.1.
        let name = format!("client-{}", server.node().unwrap());
        let fetch = format!(
            r#"exec 3<>/dev/tcp/{address}/8000 && printf "GET / HTTP/1.1\r\n\r\n" >&3 && grep hello- <&3"#
        );
        let script = format!(
            "for _ in $(seq 20); do until bash -c '{fetch}'; do sleep 0.1; done; done >pages; mv pages out/{name}"
        );
        apply_pod(
            &cluster,
            &name,
            &script,
            json!({}),
            json!({"nodeName": server.node(), "restartPolicy": "Never"}),
        );
        status_has(&cluster, &name, "/phase", "Succeeded").await;
        let pages = line_in(&cluster, &name).await;
        assert!(pages.contains(&*server.metadata.name) && !pages.contains(&*other.metadata.name), "{pages}");
    }
}

#[tokio::test]
async fn a_node_that_was_taken_for_lost_comes_back() {
    let cluster = Cluster::up("--nodes 1 --managers 0 --schedulers 0");
    let unknown = json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}});
    patch(&cluster, target::<Node>("node-0").subresource("status"), unknown).await;
    until("the node is ready", async || cluster.find::<Node>("node-0").await.unwrap().is_ready()).await;
}

async fn kill(cluster: &Cluster, daemon: &str) {
    let pid = cluster.pid(daemon);
    cluster.signal(daemon, Signal::KILL);
    until("the daemon is dead", async || state(pid).is_none()).await;
}

fn daemon_named(cluster: &Cluster, role: &str) -> String {
    cluster.daemons().into_iter().find(|(name, _)| name.starts_with(role)).unwrap().0
}

#[tokio::test]
async fn a_deleted_node_stays_gone_until_its_agent_starts_again() {
    for runtime in ["process", "simulated"] {
        let cluster = Cluster::up(&format!("--nodes 1 --managers 0 --schedulers 0 --runtime {runtime}"));
        let agent = daemon_named(&cluster, "node-agent");
        let log = || fs::read_to_string(cluster.dir().join(format!("logs/{agent}.log"))).unwrap();
        for is_watched in [true, false] {
            let noticed = log().matches("the Node was deleted").count();
            if is_watched {
                delete::<Node>(&cluster, "node-0", None).await;
            } else {
                cluster.freeze(&agent).await;
                kill(&cluster, &daemon_named(&cluster, "apiserver")).await;
                cluster.flyball("up").succeeds();
                delete::<Node>(&cluster, "node-0", None).await;
                kill(&cluster, &daemon_named(&cluster, "apiserver")).await;
                cluster.flyball("up").succeeds();
                cluster.signal(&agent, Signal::CONT);
            }
            until("the agent has noticed", async || log().matches("the Node was deleted").count() > noticed)
                .await;
            assert!(cluster.find::<Node>("node-0").await.is_none());
            kill(&cluster, &agent).await;
            cluster.flyball("up").succeeds();
            assert!(cluster.find::<Node>("node-0").await.unwrap().is_ready());
        }
    }
}

#[tokio::test]
async fn a_node_that_the_store_has_lost_registers_again() {
    for is_restore in [true, false] {
        let cluster = Cluster::up("--nodes 0 --managers 0 --schedulers 0");
        let (server, data) = (daemon_named(&cluster, "apiserver"), cluster.dir().join("data"));
        let (backup, copy) = (cluster.scratch().join("backup"), cluster.scratch().join("copy"));
        cluster.flyball("backup").arg(&backup).succeeds();
        kill(&cluster, &server).await;
        Command::new("cp").arg("-a").args([&data, &copy]).succeeds();
        cluster.flyball("up --nodes 1").succeeds();
        let (uid, agent) =
            (cluster.find::<Node>("node-0").await.unwrap().metadata.uid, cluster.pid("node-agent-0"));
        // Its watch has passed the Node once it runs a later pod.
        let spec =
            json!({"nodeName": "node-0", "restartPolicy": "Never", "automountServiceAccountToken": false});
        apply_pod(&cluster, "later", "true", json!({}), spec);
        status_has(&cluster, "later", "/phase", "Succeeded").await;

        kill(&cluster, &server).await;
        if is_restore {
            let mut restore = Command::new(program("flyball-apiserver"));
            restore.args(["restore", "--force"]).arg(&backup).arg("--data-dir").arg(&data);
            restore.arg("--pki-dir").arg(cluster.dir().join("pki")).succeeds();
        } else {
            fs::remove_dir_all(&data).unwrap();
            fs::rename(&copy, &data).unwrap();
        }
        cluster.flyball("up").succeeds();
        let is_back = |node: Node| node.is_ready() && node.metadata.uid != uid;
        until("the node is back", async || cluster.find("node-0").await.is_some_and(is_back)).await;
        assert_eq!(cluster.pid("node-agent-0"), agent);
    }
}

#[tokio::test]
async fn probes_expand_references_and_a_post_start_hook_is_not_repeated() {
    let cluster = Cluster::up("--nodes 1");
    let probe = json!({"exec": {"command": ["ls", "$(DIR)"]}, "periodSeconds": 1, "timeoutSeconds": 600});
    let mut container = json!({
        "env": [{"name": "DIR", "value": "out/go"}],
        "lifecycle": {"postStart": {"exec": {"command": ["sh", "-c", "echo '$(DIR)' >> out/hook"]}}},
        "startupProbe": probe, "readinessProbe": probe, "livenessProbe": probe,
    });
    container["startupProbe"]["failureThreshold"] = 600.into();
    apply_pod(&cluster, "web", "exec sleep 600", container, json!({}));
    event_says(&cluster, "Startup probe failed").await;
    kill(&cluster, "node-agent-0").await;
    cluster.flyball("up").succeeds();
    fs::write(out(&cluster).join("go"), "").unwrap();
    status_has(&cluster, "web", "/containerStatuses/0/ready", true).await;
    assert_eq!(line_in(&cluster, "hook").await, "$(DIR)");
}

#[tokio::test]
async fn a_busy_pod_is_measured() {
    let cluster = Cluster::up("--nodes 1");
    apply_pod(&cluster, "busy", "while :; do :; done", json!({}), json!({}));
    let is_busy = |metrics: &PodMetrics| metrics.containers[0].usage.amount("cpu").millis() > 0;
    until("it is seen to be busy", async || cluster.list::<PodMetrics>().await.iter().any(is_busy)).await;
}

#[tokio::test]
#[ignore = "needs kubectl: cargo xtask e2e clients"]
async fn kubectl_reads_and_follows_logs() {
    let cluster = Cluster::up("--nodes 1");
    let script = "echo first >&2; mkdir once && exit 1; until test -e out/go; do sleep 0.1; done; echo last";
    apply_pod(&cluster, "talker", script, json!({}), json!({"restartPolicy": "OnFailure"}));
    status_has(&cluster, "talker", "/containerStatuses/0/restartCount", 1).await;
    assert_eq!(cluster.kubectl("logs talker --previous").succeeds(), "first\n");

    let mut follower = cluster.kubectl("logs talker --follow").stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(follower.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert_eq!(lines.next().unwrap(), "first");
    fs::write(out(&cluster).join("go"), "").unwrap();
    assert_eq!(lines.last().unwrap(), "last");
    assert!(follower.wait().unwrap().success());
    assert!(cluster.kubectl("logs talker --tail 1 --timestamps").succeeds().ends_with("Z last\n"));
}

#[tokio::test]
async fn a_pod_gains_an_ephemeral_container_and_one_that_does_not_fit_is_refused() {
    let cluster = Cluster::up("--nodes 1");
    apply_pod(&cluster, "web", "exec sleep 600", json!({}), json!({}));
    status_has(&cluster, "web", "/phase", "Running").await;
    let debug = json!({"name": "debug", "image": "none", "command": ["sh", "-c", "exit 4"]});
    let request = PatchRequest {
        target: Some(target::<Pod>("web").subresource("ephemeralcontainers")),
        json: json!({"spec": {"ephemeralContainers": [debug]}}).to_string(),
        ..PatchRequest::default()
    };
    cluster.client().patch(request).await.unwrap();
    status_has(&cluster, "web", "/ephemeralContainerStatuses/0/state/terminated/exitCode", 4).await;
    assert!(cluster.find::<PodView>("web").await.unwrap().is_ready());

    let huge = json!({"resources": {"requests": {"cpu": "9999"}}});
    apply_pod(&cluster, "huge", "true", huge, json!({"nodeName": "node-0"}));
    assert_eq!(status_has(&cluster, "huge", "/reason", "OutOfcpu").await["phase"], "Failed");
}
