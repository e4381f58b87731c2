//! Pod Security, as a workload meets it on the real programs.

use std::{fs, process::Command};

use flyball_api::kinds::Pod;
use flyball_tests::{Cluster, Run, block_until, eventually, program};

const WORKLOAD: &str = "
apiVersion: apps/v1
kind: Deployment
metadata: {name: spy}
spec:
  selector: {matchLabels: {app: spy}}
  template:
    metadata: {labels: {app: spy}}
    spec: {hostPID: true, containers: [{name: app, image: none}]}
";

const EDITOR: &str = "
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: editor}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: edit}
subjects: [{kind: User, name: editor}]
";

fn label(cluster: &Cluster, level: &str) {
    let labels =
        ["enforce", "audit"].map(|mode| format!("pod-security.kubernetes.io/{mode}: {level}")).join(", ");
    cluster.apply(&format!(
        "{{apiVersion: v1, kind: Namespace, metadata: {{name: default, labels: {{{labels}}}}}}}"
    ));
}

#[test]
fn a_refused_workload_is_forecast_explained_and_logged_and_starts_once_it_is_allowed() {
    const REFUSAL: &str = r#"violates PodSecurity "baseline:latest": host namespaces"#;
    let cluster = Cluster::up("--runtime simulated --managers 1");
    let says = |command: &str, code, phrase: &str| {
        let output = cluster.flyball(command).output().unwrap();
        output.status.code() == Some(code) && String::from_utf8(output.stdout).unwrap().contains(phrase)
    };
    label(&cluster, "baseline");
    cluster.write("spy.yaml", WORKLOAD);
    assert!(says("plan -f spy.yaml", 1, REFUSAL));
    cluster.apply(EDITOR);
    cluster.flyball("kubeconfig editor --out editor.conf").succeeds();
    let mut as_editor = Command::new(program("flyball"));
    as_editor.args("plan -f spy.yaml --kubeconfig editor.conf".split(' ')).current_dir(cluster.scratch());
    block_until("an editor's plan names the refusal", || {
        String::from_utf8(as_editor.output().unwrap().stdout).unwrap().contains(REFUSAL)
    });
    cluster.flyball("apply -f spy.yaml").succeeds();
    block_until("why names the refusal", || says("why deployment/spy", 1, REFUSAL));

    let log = fs::read_to_string(cluster.dir().join("logs/apiserver-0.log")).unwrap();
    let facts =
        ["audit-violations", "resource=pods", "system:kube-controller-manager", "Forbidden", "hostPID"];
    assert!(log.lines().any(|line| facts.iter().all(|fact| line.contains(fact))), "{log}");

    label(&cluster, "privileged");
    block_until("the pod runs", || says("why deployment/spy", 0, ""));
}

#[tokio::test]
async fn a_pod_cannot_escape_the_checks_for_linux_by_claiming_to_be_for_windows() {
    let cluster = Cluster::up("--runtime process --nodes 1 --managers 1");
    label(&cluster, "restricted");
    cluster.apply(
        "{apiVersion: v1, kind: Pod, metadata: {name: sly}, spec: {os: {name: windows},
        securityContext: {runAsNonRoot: true}, containers: [{name: app, image: none, command: ['true']}]}}",
    );
    let status = eventually("the node refuses the pod", async || {
        let status = cluster.find::<Pod>("sly").await?.status;
        status.reason.is_some().then_some(status)
    })
    .await;
    assert_eq!(status.reason.as_deref(), Some("PodOSNotSupported"));
}
