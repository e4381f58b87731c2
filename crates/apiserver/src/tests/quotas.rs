//! Quotas and disruption budgets, which both hold under concurrent writes.

use futures::future::join_all;

use super::*;

async fn limited(hard: Value) -> Cluster {
    let cluster = Cluster::start().await;
    cluster.create("resourcequotas quota", json!({"spec": {"hard": hard}})).await.unwrap();
    cluster
}

fn requesting(cpu: &str) -> Value {
    pod(json!({"containers": [{"name": "main", "image": "app", "resources": {"requests": {"cpu": cpu}}}]}))
}

async fn create_pods(cluster: &Cluster, names: std::ops::Range<usize>) -> usize {
    let create = async |n| cluster.create(&format!("pods p{n}"), pod(json!({}))).await.is_ok();
    join_all(names.map(create)).await.into_iter().filter(|created| *created).count()
}

#[tokio::test(start_paused = true)]
async fn concurrent_creates_fill_a_quota_exactly_and_share_their_flushes() {
    let cluster = limited(json!({"pods": "150"})).await;
    let start = Instant::now();
    assert_eq!(create_pods(&cluster, 0..200).await, 150);
    assert!(start.elapsed() < Duration::from_millis(20), "each flush takes one virtual millisecond");
}

#[tokio::test(start_paused = true)]
async fn two_servers_on_one_store_keep_one_quota() {
    let first = limited(json!({"pods": "30"})).await;
    let second =
        Cluster::on(first.store.clone(), Config { random: fastrand::Rng::with_seed(8), ..config() }).await;
    let (a, b) = tokio::join!(create_pods(&first, 0..20), create_pods(&second, 20..40));
    assert!(a + b <= 30);
    assert_eq!(a + b + create_pods(&first, 40..80).await, 30);
}

#[tokio::test(start_paused = true)]
async fn a_failed_create_and_a_dry_run_charge_nothing() {
    let cluster = limited(json!({"pods": "2"})).await;
    cluster.create("pods a", pod(json!({}))).await.unwrap();
    assert_eq!(refusal(cluster.create("pods a", pod(json!({}))).await), ErrorReason::AlreadyExists);
    cluster.using(|options| options.dry_run = true).create("pods x", pod(json!({}))).await.unwrap();
    cluster.create("pods b", pod(json!({}))).await.unwrap();
    assert_eq!(refusal(cluster.create("pods c", pod(json!({}))).await), ErrorReason::Forbidden);
}

#[tokio::test(start_paused = true)]
async fn a_refusal_gives_the_numbers_and_a_finished_pod_gives_its_share_back() {
    let cluster = limited(json!({"requests.cpu": "1"})).await;
    cluster.create("pods a", requesting("600m")).await.unwrap();
    // Long enough for history to be forgotten.
    pass(1000).await;
    for (body, ending) in [
        (
            requesting("401m"),
            "exceeded quota: quota, requested: requests.cpu=401m, used: requests.cpu=600m, limited: requests.cpu=1",
        ),
        (pod(json!({})), "failed quota: quota: must specify requests.cpu for: main"),
    ] {
        assert_eq!(
            cluster.create("pods b", body).await.unwrap_err().message,
            format!(r#"pods "b" is forbidden: {ending}"#)
        );
    }
    cluster.patch("pods a status", json!({"status": {"phase": "Succeeded"}})).await.unwrap();
    cluster.create("pods b", requesting("1")).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn an_update_is_charged_for_what_it_adds() {
    let cluster = limited(json!({"services": "9", "services.nodeports": "0"})).await;
    cluster.create("services web", json!({"spec": {"ports": [{"port": 80}]}})).await.unwrap();
    cluster.patch("resourcequotas quota", json!({"spec": {"hard": {"services": "0"}}})).await.unwrap();
    cluster.patch("services web", json!({"metadata": {"labels": {"still": "editable"}}})).await.unwrap();
    let exposed = cluster.patch("services web", json!({"spec": {"type": "NodePort"}})).await;
    assert_eq!(refusal(exposed), ErrorReason::Forbidden);
}

/// Running pods `p0` to `p7`, of which `p0` is unready, under a budget with this status.
async fn protected(status: Value) -> Cluster {
    let cluster = Cluster::start().await;
    for n in 0..8 {
        cluster.create(&format!("pods p{n}"), pod(json!({"nodeName": "n1"}))).await.unwrap();
        let ready = json!({"type": "Ready", "status": if n == 0 { "False" } else { "True" }});
        cluster
            .patch(
                &format!("pods p{n} status"),
                json!({"status": {"phase": "Running", "conditions": [ready]}}),
            )
            .await
            .unwrap();
    }
    cluster
        .create("poddisruptionbudgets.policy all", json!({"spec": {"selector": {}, "minAvailable": 5}}))
        .await
        .unwrap();
    cluster.patch("poddisruptionbudgets.policy all status", json!({"status": status})).await.unwrap();
    cluster
}

async fn evict(cluster: &Cluster, n: usize) -> Outcome {
    cluster.create(&format!("pods p{n} eviction"), json!({})).await
}

#[tokio::test(start_paused = true)]
async fn concurrent_evictions_use_up_a_budget_exactly() {
    let cluster = protected(
        json!({"observedGeneration": 1, "disruptionsAllowed": 2, "currentHealthy": 7, "desiredHealthy": 5}),
    )
    .await;
    let outcomes = join_all((1..8).map(|n| evict(&cluster, n))).await;
    let refusals: Vec<_> = outcomes.into_iter().filter_map(Result::err).map(|error| error.reason).collect();
    assert_eq!(refusals, [ErrorReason::TooManyRequests; 5]);
    assert!(json::has_condition(&cluster.get("pods p1").await.unwrap(), "DisruptionTarget"));
    // An unready pod, and one that is going already, cost nothing.
    assert!(evict(&cluster, 0).await.is_ok() && evict(&cluster, 1).await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_budget_that_has_not_been_counted_allows_nothing() {
    let cluster = protected(json!({"disruptionsAllowed": 2})).await;
    assert_eq!(refusal(evict(&cluster, 1).await), ErrorReason::TooManyRequests);
}
