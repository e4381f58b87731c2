use expect_test::expect;

use super::{Cluster, Health};

const RUNNING: &str = "state: {running: {startedAt: '2030-01-01T00:59:55Z'}}";
const CRASHED: &str = "restartCount: 4, lastState: {terminated: {exitCode: 3, startedAt: '2030-01-01T00:58:00Z', finishedAt: '2030-01-01T00:58:02Z'}}";
const BACKING_OFF: &str = "state: {waiting: {reason: CrashLoopBackOff}}";
const NEEDY: &str = "env: [
      {name: A, valueFrom: {secretKeyRef: {name: db, key: password}}},
      {name: B, valueFrom: {secretKeyRef: {name: db, key: user}}},
      {name: C, valueFrom: {secretKeyRef: {name: db, key: spare, optional: true}}}],
    envFrom: [{configMapRef: {name: settings}}, {configMapRef: {name: extras, optional: true}}]";

#[test]
fn every_obstacle_of_every_node_is_given_once() {
    let mut cluster = Cluster::new()
        .with_pod("hog", "resources: {requests: {cpu: 2500m}}", RUNNING)
        .with("Node/n0", "metadata: {labels: {disk: ssd}}")
        .with(
            "Pod/big",
            "spec:
  nodeSelector: {disk: ssd}
  containers: [{name: app, resources: {requests: {cpu: '4', memory: 1Gi}}, envFrom: [{secretRef: {name: db}}]}]
  volumes: [{name: data, persistentVolumeClaim: {claimName: data}}]",
        );
    for index in 0..300 {
        let gpu = "spec: {unschedulable: true, taints: [{key: gpu, effect: NoSchedule}]}";
        cluster = cluster.with_node(&format!("gpu{index}"), gpu);
    }
    expect![[r#"
        pod/big is not healthy: it fits 0 of 301 nodes
        ├─ node/n0: the pod asks 4 cpu, and 1500m of 4 is free
        │  fix: lower the cpu request to 1500m, or add a node with 4 cpu free
        ├─ node/gpu0 and 299 more: 3 reasons
        │  ├─ not matched by the pod's nodeSelector disk=ssd
        │  │  fix: label a node to match, or change what the pod selects
        │  ├─ cordoned
        │  │  fix: kubectl uncordon node/gpu0
        │  └─ the taint gpu:NoSchedule is not tolerated
        │     fix: add a toleration, or remove the taint
        ├─ persistentvolumeclaim/data: it does not exist, and volume data names it
        │  fix: create persistentvolumeclaim/data in namespace shop, or correct the name
        └─ secret/db: it does not exist, and envFrom of container app names it
           fix: create secret/db in namespace shop, or correct the name
    "#]]
    .assert_eq(&cluster.why("Pod/big"));
}

#[test]
fn a_user_who_may_not_list_nodes_gets_the_schedulers_message() {
    let pod = "status: {conditions: [{type: PodScheduled, status: 'False', reason: Unschedulable, message: 1 Insufficient cpu}]}";
    expect![[r#"
        pod/big is not healthy: it has no node yet
        ├─ the scheduler found no node for it
        │  > 1 Insufficient cpu
        │  fix: ask less of a node, or add one that suits the pod
        └─ you may not read the nodes and all that is on them
    "#]]
    .assert_eq(&Cluster::new().with("Pod/big", pod).forbidding(&["nodes"]).why("Pod/big"));
}

#[test]
fn a_pod_that_is_tied_to_a_node_is_checked_against_that_node_alone() {
    let pod = "spec:
  containers: [{name: app, resources: {requests: {cpu: '5'}}}]
  affinity: {nodeAffinity: {requiredDuringSchedulingIgnoredDuringExecution: {nodeSelectorTerms: [
    {matchFields: [{key: metadata.name, operator: In, values: [n1]}]}]}}}";
    let cluster = Cluster::new().with_node("n1", "{}").with("Pod/daemon", pod);
    expect![[r#"
        pod/daemon is not healthy: it fits 0 of 1 node
        └─ node/n1: the pod asks 5 cpu, and 4 of 4 is free
           fix: lower the cpu request to 4, or add a node with 5 cpu free
    "#]]
    .assert_eq(&cluster.why("Pod/daemon"));
    assert!(!cluster.reads.borrow().iter().any(|read| read.starts_with("pods status.phase")));
}

#[test]
fn a_pod_that_fits_waits_for_its_scheduler() {
    let cluster =
        Cluster::new().with("Pod/a", "{}").with("Lease/kube-scheduler", "spec: {holderIdentity: ''}");
    expect![[r#"
        pod/a is not healthy: it has no node yet, although it fits 1 of 1 node
        └─ no scheduler is running: nobody holds the Lease kube-scheduler
           fix: start one; `flyball status` shows the daemons
    "#]]
    .assert_eq(&cluster.why("Pod/a"));
}

#[test]
fn required_references_count_and_only_until_the_container_runs() {
    let with_secret = || Cluster::new().with("Secret/db", "data: {user: aHVudGVyMg==}");
    let blocked_workloads =
        "state: {waiting: {reason: CreateContainerConfigError, message: secret db has no key password}}";
    let cluster = with_secret().with_pod("a", NEEDY, blocked_workloads);
    expect![[r#"
        pod/a is not healthy: not ready
        ├─ configmap/settings: it does not exist, and envFrom of container app names it
        │  fix: create configmap/settings in namespace shop, or correct the name
        └─ secret/db: it has no key password, which variable A of container app needs (its keys: user)
           fix: add password to secret/db, or correct the key
    "#]]
    .assert_eq(&cluster.why("Pod/a"));
    expect![[r#"
        pod/a is not healthy: not ready
        ├─ container app: it cannot start: CreateContainerConfigError
        │  > secret db has no key password
        │  fix: mend what the node's message names
        ├─ you may not read configmaps/settings
        └─ you may not read secrets/db
    "#]]
    .assert_eq(&cluster.forbidding(&["secrets", "configmaps"]).why("Pod/a"));
    expect![[r#"
        pod/a is healthy: it is running on n0
    "#]]
    .assert_eq(&with_secret().with_pod("a", NEEDY, &format!("ready: true, {RUNNING}")).why("Pod/a"));
}

#[test]
fn a_crash_loop_shows_until_a_run_outlasts_the_last() {
    let why = |state: &str| Cluster::new().with_pod("a", "", &format!("{CRASHED}, {state}")).why("Pod/a");
    expect![[r#"
        pod/a is not healthy: not ready
        └─ container app: crash loop: exit code 3, after 4 restarts
           > the previous run
           > \u{1b}[2Jpanic
           fix: mend what makes the program exit; for its whole log: kubectl logs pod/a -n shop -c app --previous
    "#]].assert_eq(&why(BACKING_OFF));
    expect![[r#"
        pod/a is not healthy: ready for the moment
        └─ container app: crash loop: exit code 3, after 4 restarts
           > the previous run
           > \u{1b}[2Jpanic
           fix: mend what makes the program exit; for its whole log: kubectl logs pod/a -n shop -c app --previous
    "#]].assert_eq(&why(&format!("ready: true, {RUNNING}")));
    expect![[r#"
        pod/a is healthy: it is running on n0
        └─ note: container app: 4 restarts; it last exited 1m 58s ago, with code 3
    "#]]
    .assert_eq(&why("ready: true, state: {running: {startedAt: '2030-01-01T00:59:00Z'}}"));
}

#[test]
fn a_node_that_restarts_now_and_then_makes_no_crash_loop() {
    let is_looping = |exit: &str| {
        let last = format!("{exit}, startedAt: '2030-01-01T00:55:00Z', finishedAt: '2030-01-01T00:59:00Z'");
        let status =
            format!("restartCount: 2, lastState: {{terminated: {{{last}}}}}, ready: true, {RUNNING}");
        Cluster::new().with_pod("a", "", &status).finding("Pod/a").unwrap().is_fault()
    };
    let exits = ["exitCode: 143", "exitCode: 0", "exitCode: 1", "exitCode: 137, reason: OOMKilled"];
    assert_eq!(exits.map(is_looping), [false, false, true, true]);
}

#[test]
fn free_memory_is_rounded_down() {
    let cluster = Cluster::new()
        .with("Node/n0", "status: {allocatable: {memory: 24681188Ki}}")
        .with("Pod/a", "spec: {containers: [{name: app, resources: {requests: {memory: 1Ti}}}]}");
    assert!(cluster.why("Pod/a").contains("asks 1Ti memory, and 24102Mi of 24102Mi is free"));
}

#[test]
fn a_node_that_is_not_ready_says_since_when() {
    let down = "status: {conditions: [{type: Ready, status: 'False', message: containerd is down}]}";
    expect![[r#"
        pod/a is not healthy: it fits 0 of 1 node
        └─ node/n0: it has not been ready for 1h
           > containerd is down
           fix: mend that on the machine; the agent's log says more
    "#]]
    .assert_eq(&Cluster::new().with("Node/n0", down).with("Pod/a", "{}").why("Pod/a"));
}

#[test]
fn a_kill_is_blamed_on_a_probe_only_if_it_ended_that_run() {
    let killed_at = |time: &str| {
        Cluster::new()
            .with_pod("a", "livenessProbe: {tcpSocket: {port: 80}}", &format!("{CRASHED}, {BACKING_OFF}"))
            .with_event("a", time, "Unhealthy", "Liveness probe failed: connection refused")
            .with_event("a", time, "Killing", "Stopping container app: it failed its liveness probe")
            .why("Pod/a")
    };
    expect![[r#"
        pod/a is not healthy: not ready
        └─ container app: crash loop: exit code 3, after 4 restarts
           > the previous run
           > \u{1b}[2Jpanic
           └─ it is killed because its liveness probe fails: connect to port 80, every 10s
              > Liveness probe failed: connection refused
              fix: make the program pass it, or correct livenessProbe, or give it more time
    "#]]
    .assert_eq(&killed_at("00:58:02"));
    assert!(!killed_at("00:30:00").contains("probe"));
}

#[test]
fn memory_and_init_containers() {
    let pod = "spec: {initContainers: [{name: setup, resources: {limits: {memory: 64Mi}}}]}
status: {initContainerStatuses: [{name: setup, restartCount: 1, state: {terminated: {exitCode: 137, reason: OOMKilled}}}]}";
    let cluster =
        Cluster::new().with_pod("a", "", "state: {waiting: {reason: PodInitializing}}").with("Pod/a", pod);
    expect![[r#"
        pod/a is not healthy: not ready
        └─ init container setup: crash loop: exit code 137, after 1 restart
           ├─ you may not read its log
           └─ it was killed at its memory limit of 64Mi
              fix: raise resources.limits.memory
    "#]]
    .assert_eq(&cluster.forbidding(&["pods/log"]).why("Pod/a"));
}

#[test]
fn a_lost_node_outweighs_what_it_last_said() {
    let lost =
        "status: {conditions: [{type: Ready, status: Unknown, lastTransitionTime: '2030-01-01T00:57:30Z'}]}";
    let cluster =
        Cluster::new().with_pod("a", "", &format!("{CRASHED}, {BACKING_OFF}")).with("Node/n0", lost);
    expect![[r#"
        pod/a is not healthy: not ready
        └─ node/n0: its agent is silent, and it was given up as lost 2m 30s ago
           fix: check that the machine is up, and that its node agent runs and reaches the API server
    "#]]
    .assert_eq(&cluster.why("Pod/a"));
}

#[test]
fn the_causes_of_a_failed_pull_are_told_apart() {
    let request = r#"failed to do request: Head "https://reg.test/v2/x509/manifests/timeout": "#;
    let status = "pulling from host reg.test failed with status code [manifests 1]: ";
    // The endings of containerd's messages.
    for (start, end, reason) in [
        (request, "dial tcp: lookup reg.test: Temporary failure in name resolution", "RegistryUnresolved"),
        (request, "dial tcp: lookup reg.test on 10.0.0.2:53: read udp: i/o timeout", "RegistryUnresolved"),
        (request, "dial tcp 10.9.9.1:5001: connect: connection refused", "RegistryUnreachable"),
        (request, "dial tcp 10.8.8.8:443: connect: network is unreachable", "RegistryUnreachable"),
        (request, "net/http: TLS handshake timeout", "RegistryUnreachable"),
        (request, "x509: certificate signed by unknown authority", "UntrustedCertificate"),
        (request, "x509: certificate is valid for 10.9.9.1, not 10.9.9.2", "UntrustedCertificate"),
        (request, "tls: first record does not look like a TLS handshake", "RegistryWithoutTls"),
        (status, "401 Unauthorized", "PullDenied"),
        (status, "429 Too Many Requests", "RateLimited"),
        (status, "503 Service Unavailable", "RegistryError"),
        (
            "failed to authorize: ",
            "failed to fetch anonymous token: unexpected status: 403 Forbidden",
            "PullDenied",
        ),
        ("failed to authorize: ", "dial tcp: lookup auth.test: no such host", "RegistryUnresolved"),
        ("", "pull access denied, repository does not exist or may require authorization", "PullDenied"),
        ("", "reg.test/x509:unauthorized: not found", "ImageNotFound"),
        ("", "no match for platform in manifest: not found", "WrongPlatform"),
        ("failed to copy: ", "write /var/lib/containerd/data: no space left on device", "DiskFull"),
    ] {
        let message =
            serde_json::json!(format!("Failed to pull image: failed to resolve reference: {start}{end}"));
        let waiting = format!("state: {{waiting: {{reason: ImagePullBackOff, message: {message}}}}}");
        let cluster = Cluster::new().with_pod("a", "", &waiting);
        assert_eq!(cluster.finding("Pod/a").unwrap().causes[0].causes[0].reason, Some(reason), "{end}");
        assert_eq!(cluster.why("Pod/a").contains("name or tag"), reason == "ImageNotFound", "{end}");
    }
}

#[test]
fn a_pod_on_a_node_waits_only_for_the_claims_that_it_mounts() {
    let volumes = "spec: {volumes: [{name: data, persistentVolumeClaim: {claimName: data}}]}";
    let pod = |mounts| {
        Cluster::new()
            .with_pod("a", mounts, "state: {waiting: {reason: ContainerCreating}}")
            .with("Pod/a", volumes)
    };
    assert!(!pod("").why("Pod/a").contains("persistentvolumeclaim"));
    let mounted = pod("volumeMounts: [{name: data, mountPath: /a}]");
    mounted.assert_is("Pod/a", Health::Unhealthy, "persistentvolumeclaim/data: it does not exist");
    let late = mounted
        .with("StorageClass/late", "volumeBindingMode: WaitForFirstConsumer")
        .with("PersistentVolumeClaim/data", "spec: {storageClassName: late}");
    late.assert_is(
        "PersistentVolumeClaim/data",
        Health::Unhealthy,
        "use a nodeSelector in place of nodeName",
    );
}
