use super::*;
use crate::json::items;

#[tokio::test(start_paused = true)]
async fn the_systems_objects_exist_and_come_back() {
    let cluster = Cluster::start().await;
    for name in ["default", "kube-public", "kube-system"] {
        assert_eq!(refusal(cluster.delete(&format!("namespaces {name}")).await), ErrorReason::Forbidden);
    }
    assert!(cluster.get("namespaces kube-node-lease").await.is_ok());
    let critical = "priorityclasses.scheduling.k8s.io system-node-critical";
    assert_eq!(cluster.get(critical).await.unwrap()["value"], 2_000_001_000);
    cluster.delete("services kubernetes").await.unwrap();
    pass(1).await;
    assert_eq!(cluster.get("services kubernetes").await.unwrap()["spec"]["clusterIP"], "10.96.0.1");
}

#[tokio::test(start_paused = true)]
async fn an_event_expires_an_hour_after_its_last_write() {
    let cluster = Cluster::start().await;
    let remaining = || cluster.api.cache().select(&Selection::all("events")).len();
    for path in ["events once", "events again"] {
        cluster.create(path, kinds::sample("events")).await.unwrap();
    }
    pass(1800).await;
    cluster.patch("events again", json!({"count": 2})).await.unwrap();
    pass(1795).await;
    assert_eq!(remaining(), 2);
    pass(10).await;
    assert_eq!(remaining(), 1);
    pass(1800).await;
    assert_eq!(remaining(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_restart_does_not_prolong_an_event() {
    let cluster = Cluster::start().await;
    cluster.create("events old", kinds::sample("events")).await.unwrap();
    let later = Config { clock: Arc::new(|| "2030-01-01T01:00:01Z".parse().unwrap()), ..config() };
    let cluster = cluster.after_crash(later).await;
    pass(1).await;
    assert_eq!(refusal(cluster.get("events old").await), ErrorReason::NotFound);
}

#[tokio::test(start_paused = true)]
async fn a_wrong_clock_neither_shortens_nor_prolongs_an_event() {
    for wrong in ["2031-02-05T00:00:00Z", "2028-11-27T00:00:00Z"] {
        let cluster = Cluster::start().await;
        cluster.create("events old", kinds::sample("events")).await.unwrap();
        let cluster =
            cluster.after_crash(Config { clock: Arc::new(|| wrong.parse().unwrap()), ..config() }).await;
        pass(3500).await;
        cluster.get("events old").await.unwrap();
        pass(200).await;
        assert_eq!(refusal(cluster.get("events old").await), ErrorReason::NotFound, "{wrong}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_seed_replays_exactly() {
    let run = async || {
        let cluster = Cluster::start().await;
        let mut generated = pod(json!({}));
        generated["metadata"] = json!({"generateName": "pod-"});
        tokio::join!(
            cluster.create("pods", generated),
            cluster.create("services web", kinds::sample("services"))
        )
        .0
        .unwrap();
        cluster.store.subscribe().await.unwrap().0
    };
    assert_eq!(run().await, run().await);
}

fn advertising(last: u8, secure_port: u16) -> Config {
    Config { advertise_address: Some([192, 0, 2, last].into()), secure_port, ..config() }
}

/// Those of the `kubernetes` Service's slices, which its Endpoints must agree with.
async fn api_endpoints(cluster: &Cluster) -> Vec<String> {
    let pairs = |group: &Value, list: &str, pointer: &str| -> Vec<String> {
        let pair =
            |item: &Value| format!("{}:{}", text(item.pointer(pointer).unwrap()), group["ports"][0]["port"]);
        items(&group[list]).iter().map(pair).collect()
    };
    let slices = cluster.api.cache().select(&Selection::all("endpointslices.discovery.k8s.io"));
    let sliced: Vec<_> =
        slices.iter().flat_map(|it| pairs(&it.to_value(Detail::Full), "endpoints", "/addresses/0")).collect();
    let endpoints = cluster.get("endpoints kubernetes").await.unwrap_or_default();
    let listed = items(&endpoints["subsets"]).iter().flat_map(|subset| pairs(subset, "addresses", "/ip"));
    assert_eq!(listed.collect::<Vec<_>>(), sliced);
    sliced
}

#[tokio::test(start_paused = true)]
async fn a_lone_server_lists_itself_and_then_writes_nothing() {
    let cluster = Cluster::with(advertising(1, 6443)).await;
    pass(1).await;
    cluster.delete("endpoints kubernetes").await.unwrap();
    cluster.patch("endpointslices.discovery.k8s.io kubernetes", json!({"endpoints": []})).await.unwrap();
    pass(1).await;
    assert_eq!(api_endpoints(&cluster).await, ["192.0.2.1:6443"]);
    let revision = cluster.revision();
    pass(60).await;
    assert_eq!(cluster.revision(), revision);

    let cluster = cluster.after_crash(config()).await;
    pass(10).await;
    assert!(api_endpoints(&cluster).await.is_empty());
}

#[tokio::test(start_paused = true)]
async fn servers_list_each_other_until_one_dies() {
    let first = Cluster::with(advertising(1, 6443)).await;
    pass(60).await;
    let second = Cluster::on(first.store.clone(), advertising(2, 6443)).await;
    let third = Cluster::on(first.store.clone(), advertising(3, 7443)).await;
    for _ in 0..30 {
        pass(1).await;
        assert_eq!(api_endpoints(&third).await, ["192.0.2.1:6443", "192.0.2.2:6443", "192.0.2.3:7443"]);
    }
    first.api.shut_down();
    second.api.shut_down();
    pass(10).await;
    assert_eq!(api_endpoints(&third).await, ["192.0.2.3:7443"]);
}
