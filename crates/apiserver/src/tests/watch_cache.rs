//! Whose watches and pages outlast another writer's changes, and what that may cost.

use futures::FutureExt;

use super::{watches::changes_seen, *};

const RETENTION_BYTES: usize = 100_000;

async fn cluster() -> Cluster {
    Cluster::with(Config {
        watch_cache: Retention { bytes: RETENTION_BYTES, ..Retention::default() },
        ..config()
    })
    .await
}

fn config_maps(namespace: &str) -> Selection {
    Selection { namespace: namespace.into(), ..Selection::all("configmaps") }
}

async fn rewrite(cluster: &Cluster, path: &str, times: usize, bytes: usize) {
    for round in 0..times {
        let data = json!({"data": {"round": round.to_string(), "bulk": "x".repeat(bytes)}});
        cluster.patch(path, data).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_flood_in_one_namespace_expires_no_paged_list_and_no_watch_of_another() {
    for (times, bytes) in [(300, 10), (60, 5_000), (30, 100_000)] {
        let cluster = cluster().await;
        for path in ["default/a", "default/busy", "kube-public/a", "kube-public/b"] {
            cluster.create(&format!("configmaps {path}"), json!({})).await.unwrap();
        }
        let page = async |namespace, token: &str| {
            let options = ListOptions { limit: 1, continue_token: token.into(), ..ListOptions::default() };
            cluster.api.list(&user(), &config_maps(namespace), &options).await.unwrap()
        };
        let mut first_pages = Vec::new();
        for namespace in ["kube-public", "default", ""] {
            first_pages.push((namespace, page(namespace, "").await));
        }
        let start = WatchStart::After(cluster.revision());
        rewrite(&cluster, "configmaps kube-public/b", 1, 10).await;
        rewrite(&cluster, "configmaps default/busy", times, bytes).await;

        assert!(cluster.api.cache().usage().watch_cache < 12 * RETENTION_BYTES);
        assert_eq!(
            changes_seen(&mut cluster.watch([config_maps("kube-public")], start).await).await,
            ["Modified b"]
        );
        for namespace in ["default", ""] {
            let mut behind = cluster.watch([config_maps(namespace)], start).await;
            assert_eq!(refusal(behind.next().await.unwrap()), ErrorReason::Expired, "{bytes} bytes");
        }
        for (namespace, first) in first_pages {
            let second = page(namespace, &first.continue_token).await;
            assert!(second.revision == first.revision && second.objects[0].revision() <= first.revision);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_few_changes_of_a_large_object_expire_nobody() {
    let cluster = cluster().await;
    cluster.create("configmaps large", json!({})).await.unwrap();
    let start = WatchStart::After(cluster.revision());
    rewrite(&cluster, "configmaps large", 8, RETENTION_BYTES).await;
    assert_eq!(changes_seen(&mut cluster.watch([config_maps("")], start).await).await.len(), 8);
}

#[tokio::test(start_paused = true)]
async fn abandoned_paged_lists_keep_a_bounded_amount_and_only_for_a_while() {
    let cluster = cluster().await;
    for name in ["a", "b"] {
        cluster.create(&format!("configmaps {name}"), json!({})).await.unwrap();
    }
    for round in 0..60 {
        let options = ListOptions { limit: 1, ..ListOptions::default() };
        cluster.api.list(&user(), &config_maps(""), &options).await.unwrap();
        rewrite(&cluster, "configmaps a", 1, 100_000 + round).await;
    }
    assert!(cluster.api.cache().usage().watch_cache < 24 * RETENTION_BYTES);
    pass(600).await;
    assert_eq!(cluster.api.cache().usage().watch_cache, 0);
}

#[tokio::test(start_paused = true)]
async fn a_long_scan_yields_and_loses_nothing_when_it_is_cancelled() {
    let cluster = Cluster::start().await;
    let selection = Selection { fields: "type=wanted".parse().unwrap(), ..Selection::all("secrets") };
    let before = cluster.revision();
    for (name, kind) in [("a", "other"), ("b", "other"), ("c", "other"), ("d", "wanted")] {
        let secret = json!({"type": kind, "stringData": {"bulk": "x".repeat(200_000)}});
        cluster.create(&format!("secrets {name}"), secret).await.unwrap();
    }
    let (user, options) = (user(), ListOptions::default());
    assert!(cluster.api.list(&user, &selection, &options).now_or_never().is_none());
    assert_eq!(cluster.api.list(&user, &selection, &options).await.unwrap().objects.len(), 1);
    for start in [WatchStart::Snapshot { not_older_than: before }, WatchStart::After(before)] {
        let mut watch = cluster.watch([selection.clone()], start).await;
        assert!(watch.next().now_or_never().is_none());
        assert_eq!(changes_seen(&mut watch).await, ["Added d"]);
    }
}
