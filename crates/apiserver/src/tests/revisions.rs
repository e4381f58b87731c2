//! A store that is put back to an earlier state.

use super::{watches::changes_seen, *};
use crate::revisions::HighWaterMark;

/// As a data folder, which no other server shares.
struct Private(MemoryStore);

impl Store for Private {
    fn commit(&self, transaction: Transaction) -> BoxFuture<'static, Result<u64, CommitError>> {
        self.0.commit(transaction)
    }

    fn subscribe(&self) -> BoxFuture<'static, Result<(Snapshot, Feed), StoreError>> {
        self.0.subscribe()
    }

    fn is_shared(&self) -> bool {
        false
    }

    fn skip_to(&self, next: u64) {
        self.0.skip_to(next);
    }
}

async fn start_on(store: Arc<dyn Store>, config: Config) -> Cluster {
    let api = Api::start(store, config).await.unwrap();
    Cluster { api, store: Arc::default(), options: WriteOptions::own() }
}

async fn start_on_copy(copy: &Snapshot, config: Config) -> Cluster {
    start_on(Arc::new(Private(copy.clone().into())), config).await
}

async fn copy_with_one_config_map() -> Snapshot {
    let cluster = Cluster::start().await;
    cluster.create("configmaps shared", json!({})).await.unwrap();
    cluster.store.subscribe().await.unwrap().0
}

fn showing(time: &'static str) -> Config {
    Config { clock: Arc::new(|| time.parse().unwrap()), ..config() }
}

#[tokio::test(start_paused = true)]
async fn a_revision_from_a_lost_state_has_expired_however_far_the_store_has_come() {
    // The clock is enough, and so is the mark where the clock is wrong.
    for (later, is_marked) in [("2030-01-01T00:00:01Z", false), ("1999-01-01T00:00:00Z", true)] {
        let copy = copy_with_one_config_map().await;
        let first = start_on_copy(&copy, showing("2030-01-01T00:00:00Z")).await;
        let lost =
            revision_of(&first.patch("configmaps shared", json!({"data": {"a": "lost"}})).await.unwrap());
        let served_revision = if is_marked { lost } else { Revision::ZERO };
        let second = start_on_copy(&copy, Config { served_revision, ..showing(later) }).await;
        for value in ["1", "2", "3"] {
            let written = second.patch("configmaps shared", json!({"data": {"a": value}})).await.unwrap();
            assert!(revision_of(&written) > lost);
        }

        let all = Selection::all("configmaps");
        let mut watch = second.watch([all.clone()], WatchStart::After(lost)).await;
        assert_eq!(refusal(watch.next().await.unwrap()), ErrorReason::Expired);
        assert!(watch.next().await.is_none());
        let exactly = ListOptions { revision_match: RevisionMatch::Exactly(lost), ..ListOptions::default() };
        let page = second.api.list(&user(), &all, &exactly).await;
        assert_eq!(refusal(page.map(drop)), ErrorReason::Expired);
    }
}

#[tokio::test(start_paused = true)]
async fn a_watch_that_was_up_to_date_resumes_after_a_restart() {
    let copy = copy_with_one_config_map().await;
    let cluster = start_on_copy(&copy, config()).await;
    cluster.create("configmaps new", json!({})).await.unwrap();
    let start = WatchStart::After(Revision(copy.revision));
    assert_eq!(
        changes_seen(&mut cluster.watch([Selection::all("configmaps")], start).await).await,
        ["Added new"]
    );
}

#[tokio::test(start_paused = true)]
async fn a_new_cluster_skips_nothing_and_the_history_never_does() {
    let new = start_on(Arc::new(Private(MemoryStore::new())), config()).await;
    assert!(revision_of(&new.create("configmaps first", json!({})).await.unwrap()) < Revision(100));

    let restarted = start_on_copy(&copy_with_one_config_map().await, config()).await;
    restarted.create("configmaps second", json!({})).await.unwrap();
    let records = restarted.api.cache().hidden_under("history/configmaps/");
    let keys: Vec<_> = records.iter().map(|(key, _)| &**key).collect();
    assert_eq!(keys, ["history/configmaps/default/second/2", "history/configmaps/default/shared/1"]);
}

#[tokio::test(start_paused = true)]
async fn the_mark_is_written_again_after_a_write_of_it_has_failed() {
    let (cluster, folder) = (Cluster::start().await, tempfile::tempdir().unwrap());
    let mark = HighWaterMark::read(folder.path()).unwrap();
    let mut following = std::pin::pin!(mark.follow(cluster.api.cache(), false));
    let mut run_for_a_while = async || {
        tokio::time::timeout(std::time::Duration::from_secs(5), &mut following).await.unwrap_err();
    };
    let obstacle = folder.path().join("revision");
    std::fs::create_dir(&obstacle).unwrap();
    run_for_a_while().await;
    std::fs::remove_dir(&obstacle).unwrap();
    let written = revision_of(&cluster.create("configmaps new", json!({})).await.unwrap());
    run_for_a_while().await;
    assert!(HighWaterMark::read(folder.path()).unwrap().at_start >= written.0);
}

/// A shared store whose commits go to `copy`, once there is one.
#[derive(Default)]
struct Replaceable {
    original: MemoryStore,
    copy: Mutex<Option<MemoryStore>>,
}

impl Store for Replaceable {
    fn commit(&self, transaction: Transaction) -> BoxFuture<'static, Result<u64, CommitError>> {
        self.copy.lock().as_ref().unwrap_or(&self.original).commit(transaction)
    }

    fn subscribe(&self) -> BoxFuture<'static, Result<(Snapshot, Feed), StoreError>> {
        self.original.subscribe()
    }
}

#[tokio::test(start_paused = true)]
async fn a_server_fails_when_its_store_goes_back_under_it() {
    let store = Arc::new(Replaceable::default());
    let cluster = start_on(store.clone(), config()).await;
    let (copy, _) = store.subscribe().await.unwrap();
    cluster.create("configmaps lost", json!({})).await.unwrap();
    *store.copy.lock() = Some(copy.into());
    assert_eq!(refusal(cluster.api.refresh().await), ErrorReason::ServiceUnavailable);
    let failure = soon(cluster.api.failure()).await.unwrap();
    assert!(failure.to_string().contains("put back to an earlier state"), "{failure}");
}
