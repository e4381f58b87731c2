use expect_test::expect;

use super::Cluster;

const READY: &str = "ready: true, state: {running: {}}";

fn deleted(finalizers: &str) -> String {
    format!("metadata: {{deletionTimestamp: '2030-01-01T00:55:00Z', finalizers: [{finalizers}]}}")
}

#[test]
fn a_service_with_a_ready_endpoint_on_each_port_is_healthy() {
    let slice = "metadata: {labels: {kubernetes.io/service-name: web}}
ports: [{name: a}]
endpoints: [{targetRef: {kind: Pod, name: one}}, {conditions: {ready: false}}]";
    let cluster = Cluster::new()
        .with_pod("one", "ports: [{name: http, containerPort: 8080}]", READY)
        .with("Pod/one", "metadata: {labels: {app: web}}")
        .with("EndpointSlice/web", slice)
        .with("Service/web", "spec: {selector: {app: web}, ports: [{name: a, port: 80, targetPort: 80}]}");
    expect![[""]].assert_eq(&cluster.why("Service/web"));
    let two_ports =
        "spec: {ports: [{name: a, port: 80, targetPort: http}, {name: b, port: 443, targetPort: https}]}";
    expect![[""]].assert_eq(&cluster.with("Service/web", two_ports).why("Service/web"));
}

#[test]
fn a_claim_is_set_beside_the_volumes_that_there_are() {
    let cluster = Cluster::new()
        .with(
            "PersistentVolumeClaim/data",
            "spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 5Gi}}}",
        )
        .with(
            "PersistentVolume/small",
            "{spec: {accessModes: [ReadWriteOnce], capacity: {storage: 1Gi}}, status: {phase: Available}}",
        );
    expect![[""]].assert_eq(&cluster.why("PersistentVolumeClaim/data"));
    let cluster = cluster
        .with("StorageClass/late", "volumeBindingMode: WaitForFirstConsumer")
        .with("PersistentVolumeClaim/data", "spec: {storageClassName: late}");
    expect![[""]].assert_eq(&cluster.why("PersistentVolumeClaim/data"));
}

#[test]
fn a_node_under_pressure_is_not_healthy_and_a_cordon_is_no_fault() {
    let cluster = Cluster::new().with("Node/n0", "spec: {unschedulable: true}");
    expect![[""]].assert_eq(&cluster.why("Node/n0"));
    let pressed =
        "status: {conditions: [{type: Ready, status: 'True'}, {type: DiskPressure, status: 'True'}]}";
    expect![[""]].assert_eq(&cluster.with("Node/n0", pressed).why("Node/n0"));
}

#[test]
fn a_namespace_is_held_by_what_is_being_deleted_in_it() {
    let cluster = Cluster::new()
        .with("Namespace/shop", &deleted(""))
        .with("ConfigMap/innocent", "{}")
        .with("Website/it's", &deleted("example.com/a, example.com/b"))
        .with("PersistentVolumeClaim/data", &deleted("kubernetes.io/pvc-protection"))
        .with(
            "Pod/user",
            "spec: {nodeName: gone, volumes: [{name: a, persistentVolumeClaim: {claimName: data}}]}",
        )
        .with("Pod/user", &deleted(""))
        .with("Pod/user", "metadata: {deletionGracePeriodSeconds: 30}");
    expect![[""]].assert_eq(&cluster.forbidding(&["secrets"]).why("Namespace/shop"));
}

#[test]
fn owners_that_wait_for_each_other_end_the_walk() {
    let cluster = Cluster::new()
        .with("ConfigMap/a", &deleted("foregroundDeletion"))
        .with("Secret/b", &deleted("foregroundDeletion"))
        .owned("ConfigMap/a", "Secret/b")
        .owned("Secret/b", "ConfigMap/a");
    expect![[""]].assert_eq(&cluster.why("ConfigMap/a"));
}
