//! The kinds whose health lies in what they name.

use expect_test::expect;

use super::{
    Cluster,
    Health::{Healthy, Unhealthy, Unknown},
    workloads::{NO_IMAGE, deployment, running},
};

fn ingress(paths: &[&str], rest: &str) -> String {
    let paths: Vec<_> =
        paths.iter().map(|it| format!("{{pathType: Prefix, backend: {{service: {it}}}}}")).collect();
    format!("spec: {{rules: [{{http: {{paths: [{}]}}}}], {rest}}}", paths.join(", "))
}

#[test]
fn an_ingress_needs_an_address_and_all_that_it_names() {
    let [good, wrong_port, absent] = [
        "{name: web, port: {name: http}}",
        "{name: web, port: {number: 81}}",
        "{name: api, port: {number: 80}}",
    ];
    let broken =
        ingress(&[good, wrong_port, absent, absent], "ingressClassName: fast, tls: [{secretName: cert}]");
    expect![[r#"
        ingress.networking.k8s.io/a is not healthy: it has no address
        ├─ service/web: it has no port 81, which a backend names (its ports: 80 (http))
        │  fix: correct the port, or add it to the Service
        ├─ service/api: it does not exist, and a backend names it
        │  fix: create service/api in namespace shop, or correct the name
        ├─ secret/cert: it does not exist, and spec.tls names it
        │  fix: create secret/cert in namespace shop, or correct the name
        └─ no ingress controller has given it an address
           fix: run a controller for its class, and have it publish its address
           └─ ingressclass.networking.k8s.io/fast: it does not exist, and ingressClassName names it
              fix: create ingressclass.networking.k8s.io/fast, or correct the name
    "#]]
    .assert_eq(&Cluster::new().with_service().with("Ingress/a", &broken).why("Ingress/a"));

    let cluster = Cluster::new().with_service().with("Ingress/a", &ingress(&[good], ""));
    cluster.assert_is("Ingress/a", Unhealthy, "it names no IngressClass");
    let served = cluster.with("Ingress/a", "status: {loadBalancer: {ingress: [{ip: 10.0.0.1}]}}");
    served.assert_is("Ingress/a", Healthy, "its address is 10.0.0.1");
    let unready = served.with("EndpointSlice/web", "endpoints: [{conditions: {ready: false}}]");
    let unready = unready.with_pod("p", "", NO_IMAGE).with("Pod/p", "metadata: {labels: {app: web}}");
    for title in ["Ingress/a", "EndpointSlice/web"] {
        unready.assert_is(title, Unhealthy, "the registry has no such image");
    }
}

#[test]
fn no_built_in_kind_is_healthy_without_evidence() {
    let hook = |client: &str| format!("webhooks: [{{name: h, clientConfig: {client}}}]");
    let calling = |name: &str| format!("{{service: {{namespace: shop, name: {name}, port: 80}}}}");
    let binding = |role: &str, subjects: &str| {
        format!("{{roleRef: {{apiGroup: a, kind: Role, name: {role}}}, subjects: [{subjects}]}}")
    };
    let (robot, user) = ("{kind: ServiceAccount, name: robot}", "{kind: User, name: ada}");
    let budget = |app: &str, healthy: u8| {
        format!(
            "{{spec: {{selector: {{matchLabels: {{app: {app}}}}}}}, status: {{currentHealthy: {healthy}, desiredHealthy: 1}}}}"
        )
    };
    let quota = |used: u8| {
        format!(
            "{{spec: {{hard: {{pods: '2'}}}}, status: {{hard: {{pods: '2'}}, used: {{pods: '{used}'}}}}}}"
        )
    };
    let alias = |name: &str| format!("spec: {{type: ExternalName, externalName: {name}}}");
    let attachment =
        |status: &str| format!("{{spec: {{attacher: d, nodeName: n0, source: {{}}}}, status: {status}}}");
    let established = "status: {conditions: [{type: Established, status: 'True'}]}";
    let converting =
        format!("{{{established}, spec: {{conversion: {{webhook: {{clientConfig: {}}}}}}}}}", calling("api"));
    let aggregated = |name: &str, available: &str| {
        format!(
            "{{spec: {}, status: {{conditions: [{{type: Available, status: '{available}'}}]}}}}",
            calling(name)
        )
    };
    let (hooks, crd) = ("ValidatingWebhookConfiguration", "CustomResourceDefinition");
    let cases: &[(&str, &str, _, &str)] = &[
        (hooks, &hook(&calling("web")), Healthy, "1 of 1 webhook"),
        (hooks, &hook(&calling("api")), Unhealthy, "the writes that it should judge are refused"),
        (hooks, &hook("{url: 'https://example.test'}"), Unknown, "at a URL"),
        ("APIService", &aggregated("web", "True"), Healthy, "Available is True"),
        ("APIService", &aggregated("api", "False"), Unhealthy, "service/api: it does not exist"),
        (crd, established, Healthy, "Established is True"),
        (crd, "{}", Unknown, "no status"),
        (crd, &converting, Unhealthy, "service/api: it does not exist"),
        ("RoleBinding", &binding("reader", user), Healthy, "binds Role reader"),
        ("RoleBinding", &binding("writer", user), Unhealthy, "writer: it does not exist"),
        ("RoleBinding", &binding("reader", robot), Unhealthy, "serviceaccount/robot"),
        (
            "RoleBinding",
            &binding("reader", &format!("{robot}, {user}")),
            Healthy,
            "note: serviceaccount/robot",
        ),
        ("PodDisruptionBudget", &budget("web", 1), Healthy, "it holds up a drain"),
        ("PodDisruptionBudget", &budget("web", 0), Unhealthy, "too few pods"),
        ("PodDisruptionBudget", &budget("typo", 0), Unhealthy, "matches no pod"),
        ("ResourceQuota", &quota(2), Healthy, "note: pods: 2 of 2"),
        ("ResourceQuota", &quota(3), Unhealthy, "pods: 3 of 2"),
        ("ResourceQuota", "spec: {hard: {pods: '2'}}", Unhealthy, "has not been counted"),
        ("Service", &alias("example.test"), Unknown, "whether that answers"),
        ("Service", &alias("x.shop.svc.cluster.local"), Unknown, "whether that answers"),
        ("Service", &alias("web.shop.svc.cluster.local"), Healthy, "another name"),
        ("Service", &alias("api.shop.svc.cluster.local"), Unhealthy, "service/api: it does not exist"),
        ("Endpoints", "{}", Unhealthy, "it does not exist"),
        ("EndpointSlice", "endpoints: [{}]", Unhealthy, "no Service"),
        ("PersistentVolume", "status: {phase: Available}", Healthy, "free"),
        ("PersistentVolume", "{}", Unhealthy, "not on offer"),
        ("PersistentVolume", "status: {phase: Released}", Unhealthy, "remove spec.claimRef"),
        (
            "PersistentVolume",
            "{metadata: {labels: {flyball/node: gone}}, status: {phase: Bound}}",
            Unhealthy,
            "node/gone",
        ),
        (
            "PersistentVolumeClaim",
            "{spec: {volumeName: gone}, status: {phase: Bound}}",
            Unhealthy,
            "persistentvolume/gone",
        ),
        ("VolumeAttachment", &attachment("{attached: true}"), Healthy, "attached to n0"),
        ("VolumeAttachment", &attachment("{attached: false}"), Unhealthy, "has not attached"),
        (
            "VolumeAttachment",
            &attachment("{attached: false, attachError: {message: busy}}"),
            Unhealthy,
            "> busy",
        ),
        ("StorageClass", "provisioner: example.com/far", Unknown, "whether example.com/far runs"),
        ("CSIDriver", "{}", Unhealthy, "on no node"),
        ("Lease", "{}", Unhealthy, "nobody holds it"),
        ("NetworkPolicy", "{}", Unknown, "whether it is enforced"),
        ("ConfigMap", "{}", Healthy, "only holds data"),
    ];
    for &(kind, yaml, health, phrase) in cases {
        let (cluster, title) =
            (running("{containers: []}").with_service().with("Role/reader", "{}"), format!("{kind}/x"));
        cluster.with(&title, yaml).assert_is(&title, health, phrase);
    }
    let manual = Cluster::new().with_service().with("Service/web", "spec: {selector: null}");
    manual.assert_is("Service/web", Unknown, "it has no selector");
}

#[test]
fn a_quota_is_at_fault_while_it_keeps_a_pod_from_being_made() {
    let full = "{spec: {hard: {pods: '1'}}, status: {hard: {pods: '1'}, used: {pods: '1'}}}";
    let event = "{reason: FailedCreate, message: 'exceeded quota: team, requested: pods=1',
  metadata: {annotations: {flyball/cause: QuotaExceeded}},
  involvedObject: {apiVersion: apps/v1, kind: ReplicaSet, name: web-1}}";
    for (cluster, health) in
        [(deployment(1, "{containers: []}"), Unhealthy), (running("{containers: []}"), Healthy)]
    {
        cluster.with("ResourceQuota/team", full).with("Event/a", event).assert_is(
            "ResourceQuota/team",
            health,
            "1 of 1",
        );
    }
}

#[test]
fn a_bound_volume_that_cannot_be_mounted_is_not_healthy() {
    let waiting = r#"state: {waiting: {reason: ContainerCreating, message: 'cannot mount volume "v": its folder is gone'}}"#;
    let cluster = Cluster::new()
        .with("PersistentVolumeClaim/data", "{spec: {volumeName: disk}, status: {phase: Bound}}")
        .with(
            "PersistentVolume/disk",
            "{spec: {claimRef: {namespace: shop, name: data}}, status: {phase: Bound}}",
        );
    cluster.assert_is("PersistentVolumeClaim/data", Healthy, "bound to disk");
    let cluster = cluster
        .with_pod("a", "volumeMounts: [{name: v, mountPath: /v}]", waiting)
        .with("Pod/a", "spec: {volumes: [{name: v, persistentVolumeClaim: {claimName: data}}]}");
    for title in ["Pod/a", "PersistentVolumeClaim/data", "PersistentVolume/disk"] {
        cluster.assert_is(title, Unhealthy, "its folder is gone");
    }
}

#[test]
fn a_local_volume_whose_folder_is_missing_is_not_healthy_even_with_no_pod() {
    let cluster = Cluster::new()
        .with("PersistentVolumeClaim/data", "{spec: {volumeName: disk}, status: {phase: Bound}}")
        .with(
            "PersistentVolume/disk",
            "{spec: {claimRef: {namespace: shop, name: data}}, status: {phase: Bound}}",
        )
        .with("PersistentVolume/disk", "metadata: {annotations: {flyball/folder-missing: nothing at /disk}}");
    expect![[r#"
        persistentvolumeclaim/data is not healthy: it is bound to disk
        └─ persistentvolume/disk: its folder is missing from its node
           > nothing at /disk
           fix: put the folder back, or go on with an empty one: kubectl annotate persistentvolume/disk 'flyball/make-folder=empty' --overwrite
    "#]]
    .assert_eq(&cluster.why("PersistentVolumeClaim/data"));
    cluster.assert_is("PersistentVolume/disk", Unhealthy, "> nothing at /disk");
}
