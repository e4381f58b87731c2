use expect_test::expect;

use super::Cluster;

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
    expect![[""]].assert_eq(&cluster.why("Pod/big"));
}

#[test]
fn a_user_who_may_not_see_the_nodes_gets_the_schedulers_word() {
    let pod = "status: {conditions: [{type: PodScheduled, status: 'False', reason: Unschedulable, message: 1 Insufficient cpu}]}";
    expect![[""]].assert_eq(&Cluster::new().with("Pod/big", pod).forbidding(&["nodes"]).why("Pod/big"));
}

#[test]
fn a_pod_that_is_tied_to_a_node_is_judged_by_that_node_alone() {
    let pod = "spec:
  containers: [{name: app, resources: {requests: {cpu: '5'}}}]
  affinity: {nodeAffinity: {requiredDuringSchedulingIgnoredDuringExecution: {nodeSelectorTerms: [
    {matchFields: [{key: metadata.name, operator: In, values: [n1]}]}]}}}";
    let cluster = Cluster::new().with_node("n1", "{}").with("Pod/daemon", pod);
    expect![[""]].assert_eq(&cluster.why("Pod/daemon"));
    assert!(!cluster.reads.borrow().iter().any(|read| read.starts_with("pods status.phase")));
}

#[test]
fn a_pod_that_fits_waits_for_its_scheduler() {
    let cluster =
        Cluster::new().with("Pod/a", "{}").with("Lease/kube-scheduler", "spec: {holderIdentity: ''}");
    expect![[""]].assert_eq(&cluster.why("Pod/a"));
}

#[test]
fn required_references_count_and_only_until_the_container_runs() {
    let with_secret = || Cluster::new().with("Secret/db", "data: {user: aHVudGVyMg==}");
    let held_up =
        "state: {waiting: {reason: CreateContainerConfigError, message: secret db has no key password}}";
    let cluster = with_secret().with_pod("a", NEEDY, held_up);
    expect![[""]].assert_eq(&cluster.why("Pod/a"));
    expect![[""]].assert_eq(&cluster.forbidding(&["secrets", "configmaps"]).why("Pod/a"));
    expect![[""]]
        .assert_eq(&with_secret().with_pod("a", NEEDY, &format!("ready: true, {RUNNING}")).why("Pod/a"));
}

#[test]
fn a_crash_loop_shows_until_a_run_outlasts_the_last() {
    let why = |state: &str| Cluster::new().with_pod("a", "", &format!("{CRASHED}, {state}")).why("Pod/a");
    expect![[""]].assert_eq(&why(BACKING_OFF));
    expect![[""]].assert_eq(&why(&format!("ready: true, {RUNNING}")));
    expect![[""]].assert_eq(&why("ready: true, state: {running: {startedAt: '2030-01-01T00:59:00Z'}}"));
}

#[test]
fn a_kill_is_laid_to_a_probe_only_if_it_ended_that_run() {
    let killed_at = |time: &str| {
        Cluster::new()
            .with_pod("a", "livenessProbe: {tcpSocket: {port: 80}}", &format!("{CRASHED}, {BACKING_OFF}"))
            .with_event("a", time, "Unhealthy", "Liveness probe failed: connection refused")
            .with_event("a", time, "Killing", "Stopping container app: it failed its liveness probe")
            .why("Pod/a")
    };
    expect![[""]].assert_eq(&killed_at("00:58:02"));
    assert!(!killed_at("00:30:00").contains("probe"));
}

#[test]
fn memory_and_init_containers() {
    let pod = "spec: {initContainers: [{name: setup, resources: {limits: {memory: 64Mi}}}]}
status: {initContainerStatuses: [{name: setup, restartCount: 1, state: {terminated: {exitCode: 137, reason: OOMKilled}}}]}";
    let cluster =
        Cluster::new().with_pod("a", "", "state: {waiting: {reason: PodInitializing}}").with("Pod/a", pod);
    expect![[""]].assert_eq(&cluster.forbidding(&["pods/log"]).why("Pod/a"));
}

#[test]
fn a_lost_node_outweighs_what_it_last_said() {
    let lost =
        "status: {conditions: [{type: Ready, status: Unknown, lastTransitionTime: '2030-01-01T00:57:30Z'}]}";
    let cluster =
        Cluster::new().with_pod("a", "", &format!("{CRASHED}, {BACKING_OFF}")).with("Node/n0", lost);
    expect![[""]].assert_eq(&cluster.why("Pod/a"));
}
