use super::*;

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
