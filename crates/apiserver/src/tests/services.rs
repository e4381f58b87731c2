use std::collections::BTreeSet;

use futures::future::join_all;

use super::*;

fn service(mut spec: Value) -> Value {
    if spec["ports"].is_null() {
        spec["ports"] = json!([{"port": 80}]);
    }
    json!({"spec": spec})
}

/// With five addresses and four node ports to give.
async fn small_cluster() -> Cluster {
    let service_range = "10.0.0.0/29".parse().unwrap();
    Cluster::with(Config { service_range, node_ports: 30000..=30003, ..config() }).await
}

/// Besides that of the `kubernetes` Service.
fn claims(cluster: &Cluster) -> usize {
    cluster.api.cache().hidden_under(layout::ALLOCATIONS).len() - 1
}

#[tokio::test(start_paused = true)]
async fn racing_services_share_out_the_range_and_a_refused_one_takes_nothing() {
    let cluster = small_cluster().await;
    let create = async |n| cluster.create(&format!("services s{n}"), service(json!({}))).await;
    let created = join_all((0..6).map(create)).await;
    let addresses: BTreeSet<_> = created.iter().flatten().map(|it| text(&it["spec"]["clusterIP"])).collect();
    assert_eq!(addresses, ["10.0.0.2", "10.0.0.3", "10.0.0.4", "10.0.0.5", "10.0.0.6"].into());
    assert!(created.iter().find_map(|it| it.as_ref().err()).unwrap().message.contains("is full"));

    cluster.delete("services s0").await.unwrap();
    let invalid = service(json!({"type": "NodePort", "ports": [{"port": 65536}]}));
    assert_eq!(refusal(cluster.create("services bad", invalid).await), ErrorReason::Invalid);
    assert_eq!(refusal(create(1).await), ErrorReason::AlreadyExists);
    cluster.using(|options| options.dry_run = true).create("services dry", service(json!({}))).await.unwrap();
    assert_eq!(claims(&cluster), 4);
}

#[tokio::test(start_paused = true)]
async fn what_is_asked_for_must_be_in_range_and_free() {
    let cluster = small_cluster().await;
    let node_port = |port| json!({"type": "NodePort", "ports": [{"port": 80, "nodePort": port}]});
    cluster.create("services first", service(node_port(30001))).await.unwrap();
    let doubly_used = json!({
        "type": "LoadBalancer", "externalTrafficPolicy": "Local",
        "healthCheckNodePort": 30002, "ports": [{"port": 80, "nodePort": 30002}],
    });
    for (spec, field) in [
        (json!({"clusterIP": "10.0.0.1"}), "spec.clusterIPs"),
        (json!({"clusterIP": "10.0.0.7"}), "spec.clusterIPs"),
        (json!({"clusterIP": "10.1.0.2"}), "spec.clusterIPs"),
        (json!({"ipFamilies": ["IPv6"]}), "spec.ipFamilies[0]"),
        (json!({"ipFamilyPolicy": "RequireDualStack"}), "spec.ipFamilyPolicy"),
        (node_port(30001), "spec.ports[0].nodePort"),
        (node_port(80), "spec.ports[0].nodePort"),
        (doubly_used, "spec.healthCheckNodePort"),
    ] {
        let refused = cluster.create("services second", service(spec.clone())).await.unwrap_err();
        assert_eq!(refused.details.unwrap().causes[0].field, field, "{spec}");
    }
}

#[tokio::test(start_paused = true)]
async fn allocations_follow_every_change_of_type() {
    let cluster = small_cluster().await;
    let ports = json!([{"name": "t", "port": 53}, {"name": "u", "port": 53, "protocol": "UDP"}, {"name": "w", "port": 80}]);
    let manifest = service(json!({"type": "LoadBalancer", "externalTrafficPolicy": "Local", "ports": ports}));
    let created = cluster.create("services dns", manifest.clone()).await.unwrap();
    assert_eq!(created["spec"]["ports"][0]["nodePort"], created["spec"]["ports"][1]["nodePort"]);
    assert_eq!(claims(&cluster), 4);
    assert_eq!(cluster.replace("services dns", manifest).await.unwrap()["spec"], created["spec"]);

    for (spec, held) in [
        (json!({"allocateLoadBalancerNodePorts": false, "ports": ports}), 2),
        (json!({"type": "NodePort"}), 3),
        (json!({"type": "ClusterIP"}), 1),
        (json!({"type": "ExternalName", "externalName": "example.com"}), 0),
        (json!({"type": "NodePort", "externalName": null}), 3),
    ] {
        cluster.patch("services dns", json!({"spec": spec})).await.unwrap();
        assert_eq!(claims(&cluster), held, "{spec}");
    }
    cluster.patch("services dns", json!({"metadata": {"finalizers": ["a.io/hold"]}})).await.unwrap();
    cluster.delete("services dns").await.unwrap();
    assert_eq!(claims(&cluster), 3);
    cluster.patch("services dns", json!({"metadata": {"finalizers": null}})).await.unwrap();
    assert_eq!(claims(&cluster), 0);
}

const CIDRS: &str = "servicecidrs.networking.k8s.io";
const ADDRESSES: &str = "ipaddresses.networking.k8s.io";

async fn small_cluster_that_shows_addresses() -> Cluster {
    let cluster = small_cluster().await;
    let (api, range) = (cluster.api.clone(), "10.0.0.0/29".parse().unwrap());
    tokio::spawn(async move { crate::service_addresses::run(api.writer(), range).await });
    cluster
}

#[tokio::test(start_paused = true)]
async fn a_service_cidr_adds_a_range_and_stays_while_a_service_needs_it() {
    let cluster = small_cluster_that_shows_addresses().await;
    let extra = format!("{CIDRS} extra");
    for cidrs in [json!([]), json!(["10.1.0.1/24"]), json!(["10.1.0.0/24", "10.2.0.0/24"])] {
        assert_eq!(
            refusal(cluster.create(&extra, json!({"spec": {"cidrs": cidrs}})).await),
            ErrorReason::Invalid
        );
    }
    cluster.create(&extra, json!({"spec": {"cidrs": ["10.1.0.0/30"]}})).await.unwrap();
    let moved = cluster.patch(&extra, json!({"spec": {"cidrs": ["10.2.0.0/30"]}})).await;
    assert_eq!(refusal(moved), ErrorReason::Invalid);
    for n in 0..6 {
        let created = cluster.create(&format!("services s{n}"), service(json!({}))).await.unwrap();
        assert_eq!(created["spec"]["clusterIP"] == "10.1.0.2", n == 5);
    }
    pass(1).await;
    let default = cluster.get(&format!("{CIDRS} kubernetes")).await.unwrap();
    assert_eq!(default["spec"]["cidrs"], json!(["10.0.0.0/29"]));
    assert!(crate::json::has_condition(&default, "Ready"));

    cluster.delete(&extra).await.unwrap();
    pass(1).await;
    assert_eq!(cluster.get(&extra).await.unwrap()["status"]["conditions"][0]["reason"], "Terminating");
    let late = cluster.create("services late", service(json!({"clusterIP": "10.1.0.1"}))).await;
    assert_eq!(refusal(late), ErrorReason::Invalid);
    cluster.delete("services s5").await.unwrap();
    pass(1).await;
    assert_eq!(refusal(cluster.get(&extra).await), ErrorReason::NotFound);
}

#[tokio::test(start_paused = true)]
async fn an_ip_address_shows_a_service_or_keeps_its_address_from_them() {
    let cluster = small_cluster_that_shows_addresses().await;
    let (path, wanting) = (format!("{ADDRESSES} 10.0.0.3"), || service(json!({"clusterIP": "10.0.0.3"})));
    let reservation = || json!({"spec": {"parentRef": {"resource": "gateways", "name": "a"}}});
    cluster.create(&path, reservation()).await.unwrap();
    assert_eq!(refusal(cluster.create("services a", wanting()).await), ErrorReason::Invalid);
    cluster.delete(&path).await.unwrap();
    cluster.create("services a", wanting()).await.unwrap();
    pass(1).await;

    // Deleting what only shows the address does not free it.
    cluster.delete(&path).await.unwrap();
    assert_eq!(refusal(cluster.create(&path, reservation()).await), ErrorReason::AlreadyExists);
    pass(1).await;
    let parent = json!({"resource": "services", "namespace": "default", "name": "a"});
    assert_eq!(cluster.get(&path).await.unwrap()["spec"]["parentRef"], parent);

    let external = json!({"spec": {"type": "ExternalName", "externalName": "example.com"}});
    cluster.patch("services a", external).await.unwrap();
    pass(1).await;
    assert_eq!(refusal(cluster.get(&path).await), ErrorReason::NotFound);
}
