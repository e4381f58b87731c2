use expect_test::expect;

use super::{
    Cluster,
    Health::{Healthy, Unhealthy, Unknown},
    workloads::{NO_IMAGE, READY, deployment, running, with_owned_pod, workload},
};

fn shop() -> Cluster {
    running("{containers: []}").with("Namespace/shop", "{}").with("ConfigMap/a", "{}").with_service()
}

#[test]
fn a_namespace_has_the_causes_of_what_fails_in_it() {
    let cluster = shop().with("Website/mute", "{}");
    expect![[r#"
        namespace/shop is healthy: nothing in it is failing
        └─ note: nothing shows the health of website.example.com/mute
    "#]]
    .assert_eq(&cluster.why("Namespace/shop"));
    let cluster = cluster
        .with_pod("a", "", NO_IMAGE)
        .with("Website/mute", "status: {phase: Failed}")
        .with("Pod/bare", "{spec: {nodeName: n0}, status: {phase: Failed, reason: Evicted}}")
        .with("ConfigMap/a", "metadata: {deletionTimestamp: '2030-01-01T00:55:00Z'}");
    expect![[r#"
        namespace/shop is not healthy: something in it is failing
        ├─ deployment.apps/web: 1 of 1 pod available
        │  └─ replicaset.apps/web-1: 1 of 1 pod available
        │     └─ pod/a: not ready
        │        └─ container app: its node cannot get the image app:1
        │           > app:1: not found
        │           └─ the registry has no such image
        │              fix: correct the image's name or tag, or push it
        ├─ pod/bare: its node has ended it: Evicted
        │  fix: request what the pod really uses, or relieve its node
        ├─ configmap/a: deleted 5m ago, and still here
        └─ website.example.com/mute: its status shows a fault
           └─ status.phase is Failed
    "#]]
    .assert_eq(&cluster.why("Namespace/shop"));

    shop().forbidding(&["secrets", "rolebindings.rbac.authorization.k8s.io"]).assert_is(
        "Namespace/shop",
        Healthy,
        "",
    );
    shop().forbidding(&["services"]).assert_is("Namespace/shop", Unknown, "you may not read services");
}

#[test]
fn what_selects_a_workload_that_is_scaled_to_zero_does_not_count_against_its_namespace() {
    let shop = |replicas| {
        deployment(replicas, "{containers: []}")
            .with("Namespace/shop", "{}")
            .with("Service/web", "spec: {selector: {app: web}, ports: [{port: 80}]}")
            .with("PodDisruptionBudget/web", "spec: {minAvailable: 1, selector: {matchLabels: {app: web}}}")
            .with("Ingress/web", "spec: {defaultBackend: {service: {name: web, port: {number: 80}}}}")
            .with("Ingress/web", "status: {loadBalancer: {ingress: [{ip: 192.0.2.1}]}}")
    };
    expect![[r#"
        namespace/shop is healthy: nothing in it is failing
        └─ note: the workloads behind service/web, poddisruptionbudget.policy/web, ingress.networking.k8s.io/web want no pods
    "#]]
    .assert_eq(&shop(0).why("Namespace/shop"));
    shop(0).assert_is("PodDisruptionBudget/web", Unhealthy, "deployment.apps/web: it would make such pods");
    shop(1).assert_is("Namespace/shop", Unhealthy, "service/web: it has no ready endpoints");
    for (title, change, fault) in [
        ("Service/web", "spec: {selector: {app: typo}}", "app=typo matches no pod"),
        ("Service/web", "spec: {type: LoadBalancer}", "its load balancer has no address"),
        ("PodDisruptionBudget/web", "spec: {selector: {matchLabels: {app: typo}}}", "it protects none"),
    ] {
        shop(0).with(title, change).assert_is("Namespace/shop", Unhealthy, fault);
    }
}

#[test]
fn the_reads_do_not_grow_with_the_namespace() {
    let reads = |count: usize, status: &str, health| {
        let mut cluster = shop();
        for index in 0..count {
            let (set, pod, own) =
                (format!("StatefulSet/s{index}"), format!("p{index}"), format!("{{own: s{index}}}"));
            let spec =
                format!("{{containers: [{{name: app, envFrom: [{{configMapRef: {{name: c{index}}}}}]}}]}}");
            let counts = "{replicas: 1, updatedReplicas: 1, availableReplicas: 1}";
            cluster = with_owned_pod(workload(cluster, &set, 1, &spec), &pod, &set, status)
                .with(&set, &format!("{{spec: {{selector: {{matchLabels: {own}}}}}, status: {counts}}}"))
                .with(
                    format!("Pod/{pod}"),
                    &format!("{{metadata: {{labels: {own}}}, spec: {{nodeName: n{index}}}}}"),
                )
                .with(format!("ConfigMap/c{index}"), "{}")
                .with_node(&format!("n{index}"), "{}");
        }
        assert_eq!(cluster.finding("Namespace/shop").unwrap().health, health);
        cluster.reads.take().len()
    };
    let crashing = "restartCount: 3, state: {terminated: {exitCode: 1}}";
    for (status, health) in [(READY, Healthy), (crashing, Unhealthy)] {
        assert_eq!(reads(30, status, health), reads(90, status, health));
    }
}
