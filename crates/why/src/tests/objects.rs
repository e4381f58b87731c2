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
    expect![[r#"
        service/web is healthy: 1 of 2 endpoints ready
        └─ note: port 80: its targetPort is 80, and the pods declare only 8080
           fix: correct targetPort, unless the program does listen there
    "#]]
    .assert_eq(&cluster.why("Service/web"));
    let two_ports =
        "spec: {ports: [{name: a, port: 80, targetPort: http}, {name: b, port: 443, targetPort: https}]}";
    expect![[r#"
        service/web is not healthy: it has no ready endpoints for port 443
        └─ port 443: no selected pod has a TCP port named https (their named ports: http)
           fix: correct targetPort, or give a container's port that name
    "#]]
    .assert_eq(&cluster.with("Service/web", two_ports).why("Service/web"));
}

#[test]
fn an_unbound_claim_is_compared_with_the_free_volumes() {
    let cluster = Cluster::new()
        .with(
            "PersistentVolumeClaim/data",
            "spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 5Gi}}}",
        )
        .with(
            "PersistentVolume/small",
            "{spec: {accessModes: [ReadWriteOnce], capacity: {storage: 1Gi}}, status: {phase: Available}}",
        );
    expect![[r#"
        persistentvolumeclaim/data is not healthy: it has no volume for its 5Gi
        └─ nothing provisions its class, and no volume offers 5Gi ReadWriteOnce of class ""; free volumes: small (1Gi ReadWriteOnce of class "")
           fix: create a PersistentVolume that fits, or use a class that provisions
    "#]].assert_eq(&cluster.why("PersistentVolumeClaim/data"));
    let cluster = cluster
        .with("StorageClass/late", "volumeBindingMode: WaitForFirstConsumer")
        .with("PersistentVolumeClaim/data", "spec: {storageClassName: late}");
    expect![[r#"
        persistentvolumeclaim/data is healthy: it gets its volume once a pod that uses it has a node
    "#]]
    .assert_eq(&cluster.why("PersistentVolumeClaim/data"));
}

#[test]
fn a_node_under_pressure_is_not_healthy_and_a_cordon_is_no_fault() {
    let cluster = Cluster::new().with("Node/n0", "spec: {unschedulable: true}");
    expect![[r#"
        node/n0 is healthy: it is ready
        └─ note: it is cordoned, so it gets no new pods
           fix: kubectl uncordon node/n0
    "#]]
    .assert_eq(&cluster.why("Node/n0"));
    let pressed =
        "status: {conditions: [{type: Ready, status: 'True'}, {type: DiskPressure, status: 'True'}]}";
    expect![[r#"
        node/n0 is not healthy: it is ready, but reports trouble
        ├─ DiskPressure is True
        │  fix: free some of the machine's disk
        └─ note: it is cordoned, so it gets no new pods
           fix: kubectl uncordon node/n0
    "#]]
    .assert_eq(&cluster.with("Node/n0", pressed).why("Node/n0"));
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
    expect![[r#"
        namespace/shop is not healthy: deleted 5m ago, and still here
        ├─ persistentvolumeclaim/data: deleted 5m ago, and still here
        │  └─ finalizer kubernetes.io/pvc-protection: it waits for the pods that use the claim to go
        │     └─ pod/user: deleted 5m 30s ago, and still here
        │        └─ gone has not confirmed that its containers have stopped
        │           fix: bring the node's agent back, or if the machine is off for good: kubectl delete pod/user -n shop --force
        │           └─ node/gone: it does not exist
        │              fix: join a node of that name, or leave nodeName to the scheduler
        ├─ website.example.com/it's: deleted 5m ago, and still here
        │  ├─ finalizer example.com/a: its controller has not lifted it
        │  │  fix: get that controller running, or skip its cleanup: kubectl patch "website.example.com/it's" -n shop --type merge -p '{"metadata":{"finalizers":["example.com/b"]}}'
        │  └─ finalizer example.com/b: its controller has not lifted it
        │     fix: get that controller running, or skip its cleanup: kubectl patch "website.example.com/it's" -n shop --type merge -p '{"metadata":{"finalizers":["example.com/a"]}}'
        └─ cannot list secrets
    "#]].assert_eq(&cluster.forbidding(&["secrets"]).why("Namespace/shop"));
}

#[test]
fn owners_that_wait_for_each_other_end_the_walk() {
    let cluster = Cluster::new()
        .with("ConfigMap/a", &deleted("foregroundDeletion"))
        .with("Secret/b", &deleted("foregroundDeletion"))
        .owned("ConfigMap/a", "Secret/b")
        .owned("Secret/b", "ConfigMap/a");
    expect![[r#"
        configmap/a is not healthy: deleted 5m ago, and still here
        └─ finalizer foregroundDeletion: it waits for the dependents to go
           └─ secret/b: deleted 5m ago, and still here
              └─ finalizer foregroundDeletion: it waits for the dependents to go
                 fix: wait
    "#]]
    .assert_eq(&cluster.why("ConfigMap/a"));
}
