use futures::future::join_all;

use super::*;

const SNAPSHOT: WatchStart = WatchStart::Snapshot { not_older_than: Revision::ZERO };

/// All that the watch has to say for now.
pub async fn batches(watch: &mut Watch) -> Vec<WatchBatch> {
    let mut batches = Vec::new();
    while let Some(Some(batch)) = soon(watch.next()).await {
        batches.push(batch.unwrap());
    }
    batches
}

pub async fn changes_seen(watch: &mut Watch) -> Vec<String> {
    let changes = batches(watch).await.into_iter().flat_map(|batch| batch.changes);
    changes.map(|change| format!("{:?} {}", change.kind, change.object.key().name)).collect()
}

fn labelled(resource: &str, selector: &str) -> Selection {
    Selection { labels: selector.parse().unwrap(), ..Selection::all(resource) }
}

async fn create_many(cluster: &Cluster, resource: &str, count: usize, body: Value) {
    let create = async |n| cluster.create(&format!("{resource} n{n:04}"), body.clone()).await.unwrap();
    join_all((0..count).map(create)).await;
}

#[tokio::test(start_paused = true)]
async fn close_changes_are_debounced_only_for_many_watchers() {
    for (watchers, sizes) in [(3, &[1, 1, 1][..]), (200, &[1, 2])] {
        let cluster = Cluster::start().await;
        let watch = |_| cluster.watch([Selection::all("configmaps")], WatchStart::Now);
        let mut watches = join_all((0..watchers).map(watch)).await;
        tokio::time::sleep(Duration::from_secs(1)).await;
        let write = async {
            for name in ["a", "b", "c"] {
                cluster.create(&format!("configmaps {name}"), json!({})).await.unwrap();
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        };
        let read = async {
            for &size in sizes {
                assert_eq!(watches[0].next().await.unwrap().unwrap().changes.len(), size);
            }
        };
        tokio::join!(write, read);
    }
}

#[tokio::test(start_paused = true)]
async fn several_kinds_arrive_in_commit_order_without_gap_or_repeat() {
    let cluster = Cluster::start().await;
    let (start, selections) = (cluster.revision(), ["configmaps", "secrets"].map(Selection::all));
    let mut live = cluster.watch(selections.clone(), WatchStart::Now).await;
    tokio::join!(
        create_many(&cluster, "configmaps", 600, json!({})),
        create_many(&cluster, "secrets", 300, json!({}))
    );
    let mut resumed = cluster.watch(selections, WatchStart::After(start)).await;
    for watch in [&mut live, &mut resumed] {
        let mut reached = start;
        for batch in batches(watch).await {
            for change in batch.changes {
                reached.0 += 1;
                assert_eq!(change.object.revision(), reached);
            }
            assert_eq!(batch.revision, reached);
        }
        assert_eq!(reached.0, start.0 + 900);
    }
}

#[tokio::test(start_paused = true)]
async fn a_snapshot_comes_in_chunks_of_one_revision() {
    let cluster = Cluster::start().await;
    create_many(&cluster, "configmaps", 5, json!({"data": {"bulk": "x".repeat(75_000)}})).await;
    let (mut watch, revision) =
        (cluster.watch([Selection::all("configmaps")], SNAPSHOT).await, cluster.revision());
    cluster.delete("configmaps n0004").await.unwrap();
    let shape: Vec<_> =
        batches(&mut watch).await.iter().map(|it| (it.part, it.revision, it.changes.len())).collect();
    let (chunk, end) = ((Part::Snapshot, revision, 2), (Part::SnapshotEnd, revision, 1));
    assert_eq!(shape, [chunk, chunk, end, (Part::Changes, cluster.revision(), 1)]);
}

#[tokio::test(start_paused = true)]
async fn leaving_a_selector_is_a_deletion_at_the_revision_of_the_change() {
    let cluster = Cluster::start().await;
    let mut watch = cluster.watch([labelled("configmaps", "state=on")], SNAPSHOT).await;
    let label = |state| cluster.patch("configmaps one", json!({"metadata": {"labels": {"state": state}}}));
    cluster.create("configmaps one", json!({})).await.unwrap();
    label("on").await.unwrap();
    cluster.patch("configmaps one", json!({"data": {"a": "1"}})).await.unwrap();
    assert_eq!(changes_seen(&mut watch).await, ["Added one", "Modified one"]);
    let left = revision_of(&label("off").await.unwrap());
    let change = batches(&mut watch).await.remove(0).changes.remove(0);
    let last = change.object.to_value(Detail::Full);
    assert_eq!((change.kind, revision_of(&last)), (ChangeKind::Deleted, left));
    assert_eq!(last["metadata"]["labels"]["state"], "on");
}

#[tokio::test(start_paused = true)]
async fn a_slow_watcher_expires_while_narrow_and_quiet_ones_go_on() {
    let cluster = Cluster::with(Config {
        watch_cache: Retention { bytes: 10_000, ..Retention::default() },
        ..config()
    })
    .await;
    let start = cluster.revision();
    let named = Selection {
        namespace: "default".into(),
        fields: "metadata.name=mine".parse().unwrap(),
        ..Selection::all("configmaps")
    };
    let mut slow = cluster.watch([Selection::all("configmaps")], WatchStart::Now).await;
    let mut narrow = cluster.watch([named], WatchStart::Now).await;
    cluster.create("secrets quiet", json!({})).await.unwrap();
    create_many(&cluster, "configmaps", 100, json!({})).await;
    cluster.create("configmaps mine", json!({})).await.unwrap();

    assert_eq!(refusal(slow.next().await.unwrap()), ErrorReason::Expired);
    assert!(slow.next().await.is_none());
    assert_eq!(changes_seen(&mut narrow).await, ["Added mine"]);
    let mut quiet = cluster.watch([Selection::all("secrets")], WatchStart::After(start)).await;
    assert_eq!(changes_seen(&mut quiet).await, ["Added quiet"]);
}

#[tokio::test(start_paused = true)]
async fn a_mass_deletion_leaves_no_watcher_behind() {
    let cluster = Cluster::with(Config {
        watch_cache: Retention { bytes: 10_000, ..Retention::default() },
        ..config()
    })
    .await;
    create_many(&cluster, "configmaps", 100, json!({})).await;
    let all = Selection { namespace: "default".into(), ..Selection::all("configmaps") };
    let mut slow = cluster.watch([all.clone()], WatchStart::Now).await;
    cluster.api.delete_collection(&user(), &all, Default::default(), Default::default()).await.unwrap();
    assert_eq!(changes_seen(&mut slow).await.len(), 100);
}

#[tokio::test(start_paused = true)]
async fn progress_is_paced_and_whole_objects_are_not() {
    let cluster = Cluster::start().await;
    let selections = vec![Selection::all("configmaps")];
    let mut watch = cluster.api.watch(&user(), selections, WatchStart::Now, Progress::Always).await.unwrap();
    for (written, delay) in [("secrets unwatched", 20), ("configmaps watched", 0)] {
        let start = tokio::time::Instant::now();
        let heard = async { (watch.next().await, start.elapsed()) };
        let ((batch, elapsed), _) = tokio::join!(biased; heard, cluster.create(written, json!({})));
        assert_eq!(batch.unwrap().unwrap().revision, cluster.revision());
        assert_eq!(elapsed.as_millis(), delay, "{written}");
    }
}

#[tokio::test(start_paused = true)]
async fn bookmarks_keep_a_watch_resumable_while_the_watch_cache_is_trimmed() {
    let cluster = Cluster::start().await;
    let (start, selection) = (cluster.revision(), labelled("configmaps", "never"));
    let watch =
        async |progress| cluster.api.watch(&user(), vec![selection.clone()], WatchStart::Now, progress).await;
    let (mut marked, mut eager) =
        (watch(Progress::Bookmarks).await.unwrap(), watch(Progress::Always).await.unwrap());
    cluster.create("secrets elsewhere", json!({})).await.unwrap();
    assert_eq!(batches(&mut eager).await[0].revision, cluster.revision());
    cluster.create("configmaps unselected", json!({})).await.unwrap();
    assert!(batches(&mut marked).await.is_empty());
    let bookmark = marked.next().await.unwrap().unwrap();
    assert_eq!((bookmark.revision, bookmark.changes.len()), (cluster.revision(), 0));

    pass(600).await;
    let mut stale = cluster.watch([selection.clone()], WatchStart::After(start)).await;
    assert_eq!(refusal(stale.next().await.unwrap()), ErrorReason::Expired);
    let mut resumed = cluster.watch([selection], WatchStart::After(bookmark.revision)).await;
    assert!(soon(resumed.next()).await.is_none());
}

#[tokio::test(start_paused = true)]
async fn after_a_restart_only_the_current_revision_resumes() {
    let cluster = Cluster::start().await;
    let earlier = cluster.revision();
    cluster.create("configmaps one", json!({})).await.unwrap();
    let cluster = cluster.after_crash(config()).await;
    for resource in ["configmaps", "secrets", "*"] {
        let mut stale = cluster.watch([Selection::all(resource)], WatchStart::After(earlier)).await;
        assert_eq!(refusal(stale.next().await.unwrap()), ErrorReason::Expired);
    }
    let mut current =
        cluster.watch([Selection::all("configmaps")], WatchStart::After(cluster.revision())).await;
    cluster.delete("configmaps one").await.unwrap();
    assert_eq!(changes_seen(&mut current).await, ["Deleted one"]);
}

#[tokio::test(start_paused = true)]
async fn a_revision_from_the_future_is_refused_and_not_served_stale() {
    let cluster = Cluster::start().await;
    let start = WatchStart::Snapshot { not_older_than: Revision(u64::MAX) };
    let watch = cluster.api.watch(&user(), vec![Selection::all("secrets")], start, Progress::Never).await;
    assert_eq!(refusal(watch.map(drop)), ErrorReason::Timeout);
}

#[tokio::test(start_paused = true)]
async fn the_wildcard_adds_the_metadata_of_all_else_but_events() {
    let cluster = Cluster::start().await;
    let mut watch = cluster.watch(["*", "secrets"].map(Selection::all), SNAPSHOT).await;
    let snapshot = batches(&mut watch).await.remove(0);
    assert!(
        snapshot.served.is_some() && snapshot.changes.iter().any(|it| it.object.key().name == "kube-system")
    );
    cluster.create("secrets whole", json!({})).await.unwrap();
    cluster.create("events unseen", json!({"involvedObject": {"namespace": "default"}})).await.unwrap();
    cluster.create("configmaps partial", json!({})).await.unwrap();
    let batch = batches(&mut watch).await.remove(0);
    let seen: Vec<_> =
        batch.changes.iter().map(|it| (it.object.key().name.as_str(), it.metadata_only)).collect();
    assert_eq!(seen, [("whole", false), ("partial", true)]);
    assert!(batch.served.is_none());
    cluster.api.shut_down();
    assert!(watch.next().await.is_none());
}

#[tokio::test(start_paused = true)]
async fn pages_show_one_revision_until_it_expires() {
    let cluster = Cluster::start().await;
    create_many(&cluster, "configmaps", 5, json!({})).await;
    let list = async |continue_token: &str| {
        let options =
            ListOptions { limit: 2, continue_token: continue_token.into(), ..ListOptions::default() };
        cluster.api.list(&user(), &Selection::all("configmaps"), &options).await
    };
    let first = list("").await.unwrap();
    cluster.delete("configmaps n0002").await.unwrap();
    cluster.patch("configmaps n0003", json!({"data": {"a": "1"}})).await.unwrap();
    cluster.create("configmaps n0002-later", json!({})).await.unwrap();
    let second = list(&first.continue_token).await.unwrap();
    let third = list(&second.continue_token).await.unwrap();

    let pages = [&first, &second, &third];
    assert_eq!(pages.map(|page| page.remaining), [Some(3), Some(1), None]);
    let objects: Vec<_> = pages.iter().flat_map(|page| &page.objects).collect();
    let names: Vec<_> = objects.iter().map(|object| object.key().name.as_str()).collect();
    assert_eq!(names, ["n0000", "n0001", "n0002", "n0003", "n0004"]);
    assert!(
        third.revision == first.revision && objects.iter().all(|object| object.revision() <= first.revision)
    );
    assert_eq!(refusal(list("rubbish").await), ErrorReason::BadRequest);
    pass(600).await;
    let expired = list(&first.continue_token).await.unwrap_err();
    assert_eq!(expired.reason, ErrorReason::Expired);

    let latest = list(expired.to_status()["metadata"]["continue"].as_str().unwrap()).await.unwrap();
    let names: Vec<_> = latest.objects.iter().map(|object| object.key().name.as_str()).collect();
    assert_eq!(names, ["n0002-later", "n0003"]);
    assert!(latest.revision > first.revision && latest.remaining.is_some());
}

#[tokio::test(start_paused = true)]
async fn a_continue_token_expires_after_five_minutes_though_nothing_has_changed() {
    let cluster = Cluster::start().await;
    create_many(&cluster, "configmaps", 3, json!({})).await;
    let list = async |continue_token: &str| {
        let options =
            ListOptions { limit: 1, continue_token: continue_token.into(), ..ListOptions::default() };
        cluster.api.list(&user(), &Selection::all("configmaps"), &options).await
    };
    let first = list("").await.unwrap();
    pass(299).await;
    let second = list(&first.continue_token).await.unwrap();
    pass(3).await;
    let expired = list(&second.continue_token).await.err().unwrap();
    assert_eq!(expired.reason, ErrorReason::Expired);
    let rest = list(&expired.details.unwrap().continue_token.unwrap()).await.unwrap();
    assert_eq!(rest.objects[0].key().name, "n0002");
}
