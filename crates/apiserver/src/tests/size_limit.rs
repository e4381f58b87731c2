//! What a full store refuses and what it still takes, and what large writes cost small ones.

use futures::future::join_all;

use super::*;

const LIMIT: SizeLimit = SizeLimit(4 << 20);
const LEASES: &str = "leases.coordination.k8s.io";

async fn cluster() -> Cluster {
    let history = HistoryLimits::of(LIMIT.history_bytes());
    let cluster = Cluster::with(Config { history, ..config() }).await;
    cluster.api.cache().set_size_limit(LIMIT);
    cluster
}

fn bulk(bytes: usize) -> Value {
    json!({"data": {"bulk": "x".repeat(bytes)}})
}

/// Returns how many ConfigMaps were taken.
async fn fill(cluster: &Cluster, prefix: &str, bytes: usize) -> usize {
    let mut count = 0;
    loop {
        match cluster.create(&format!("configmaps {prefix}-{count}"), bulk(bytes)).await {
            Ok(_) => count += 1,
            Err(error) => {
                assert!(error.message.starts_with("the store is full"), "{error}");
                return count;
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn writers_that_arrive_together_do_not_overshoot() {
    let cluster = cluster().await;
    let create = async |number| cluster.create(&format!("configmaps n{number}"), bulk(100_000)).await.is_ok();
    let taken = join_all((0..100).map(create)).await.into_iter().filter(|&is_taken| is_taken).count();
    assert!(taken > 0 && cluster.api.cache().usage().is_within_limit(), "{taken}");
}

#[tokio::test(start_paused = true)]
async fn a_small_write_passes_the_large_ones_that_wait_for_the_store() {
    let cluster = Cluster::start().await;
    let create = async |(number, bytes)| {
        revision_of(&cluster.create(&format!("configmaps n{number}"), bulk(bytes)).await.unwrap())
    };
    let revisions = join_all([900_000; 6].into_iter().chain([0]).enumerate().map(create)).await;
    assert_eq!(revisions.iter().filter(|&&large| large < revisions[6]).count(), 2);
}

#[tokio::test(start_paused = true)]
async fn deleting_makes_room_at_once_and_all_that_is_held_stays_within_the_limit() {
    let cluster = cluster().await;
    let count = fill(&cluster, "first", 100_000).await;
    for round in 0..100 {
        cluster.patch("configmaps first-0", bulk(100_000 - round)).await.unwrap();
    }
    // The watch cache is trimmed before each commit, so it may be over by the last one.
    let usage = cluster.api.cache().usage();
    assert!(usage.objects + usage.history + usage.watch_cache <= LIMIT.0 + 300_000, "{usage:?}");
    for number in 0..count {
        cluster.delete(&format!("configmaps first-{number}")).await.unwrap();
    }
    pass(1).await;
    assert!(fill(&cluster, "second", 99_000).await >= count);
}

#[tokio::test(start_paused = true)]
async fn small_updates_use_up_only_their_own_reserve() {
    let cluster = cluster().await;
    let held = json!({"metadata": {"finalizers": ["example.com/a", "example.com/b"]}});
    for (path, body) in
        [("configmaps held", held), ("nodes node", json!({})), (&format!("{LEASES} own"), json!({}))]
    {
        cluster.create(path, body).await.unwrap();
    }
    fill(&cluster, "large", 100_000).await;
    fill(&cluster, "small", 0).await;
    assert_eq!(
        refusal(cluster.patch("configmaps large-0", bulk(110_000)).await),
        ErrorReason::ServiceUnavailable
    );
    let mut bytes = 100_000;
    for step in [4000, 100, 1] {
        while cluster.patch("configmaps large-0", bulk(bytes + step)).await.is_ok() {
            bytes += step;
        }
    }
    assert!((300_000..400_000).contains(&bytes), "{bytes}");

    let ready = json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}});
    cluster.patch("nodes node status", ready).await.unwrap();
    cluster.patch(&format!("{LEASES} own"), json!({"spec": {"holderIdentity": "next"}})).await.unwrap();
    cluster.create(&format!("{LEASES} kube-node-lease/node"), json!({})).await.unwrap();
    cluster.delete("configmaps held").await.unwrap();
    let annotations = json!({"released": "by a controller that says so"});
    let release = json!({"metadata": {"finalizers": ["example.com/b"], "annotations": annotations}});
    cluster.patch("configmaps held", release).await.unwrap();
}
