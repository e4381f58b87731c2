//! What every store promises, checked on each of them.

mod etcd;
mod on_etcd;
mod restore;

use bytes::Bytes;
use flyball_store::{
    Commit, CommitError, Entry, EtcdStore, Expected, MAX_KEY_BYTES, MAX_VALUE_BYTES, MemoryStore, SledStore,
    Snapshot, Store, StoreError, Transaction,
};
use futures::future::{join_all, try_join_all};
use futures::{FutureExt, StreamExt, TryStreamExt};

use self::etcd::{Etcd, LARGE_REQUESTS};

type Outcome = Result<(), Box<dyn std::error::Error>>;

macro_rules! contract {
    ($stores:tt: $($promise:ident),* $(,)?) => {$(
        mod $promise {
            use super::*;

            contract!(@tests $stores $promise);
        }
    )*};
    (@tests local $promise:ident) => {
        #[tokio::test]
        async fn memory() -> Outcome {
            $promise(Box::new(MemoryStore::new())).await
        }

        #[tokio::test]
        async fn sled() -> Outcome {
            let folder = tempfile::tempdir()?;
            $promise(Box::new(SledStore::open(folder.path())?)).await
        }
    };
    (@tests all $promise:ident) => {
        contract!(@tests local $promise);

        #[tokio::test]
        #[ignore = "needs etcd: cargo xtask e2e store"]
        async fn etcd() -> Outcome {
            let etcd = Etcd::start(LARGE_REQUESTS)?;
            $promise(Box::new(EtcdStore::open(&etcd.config).await?)).await
        }
    };
}

contract![all:
    a_commit_takes_one_revision,
    conditions_decide,
    a_conflict_names_its_condition_and_writes_nothing,
    one_of_several_rivals_wins,
    a_dropped_future_still_commits,
    the_last_write_to_a_key_counts,
    changing_nothing_takes_no_revision,
    feeds_continue_their_snapshots_under_contention,
    sizes_are_limited,
];

contract![local:
    commits_are_judged_in_the_order_of_the_calls,
    a_commit_is_fed_before_it_is_acknowledged,
    revisions_skip_forwards_only,
];

fn put(key: &str, value: impl Into<Bytes>) -> Transaction {
    Transaction::new().put(key, value)
}

fn entry(key: &str, value: impl Into<Bytes>, revision: u64) -> Entry {
    Entry { key: key.into(), value: value.into(), revision }
}

async fn a_commit_takes_one_revision(store: Box<dyn Store>) -> Outcome {
    assert_eq!(store.subscribe().await?.0, Snapshot { revision: 1, entries: vec![] });
    assert_eq!(store.commit(put("c", "1").put("b", "2").put("a", "3")).await?, 2);
    assert_eq!(store.commit(put("b", "").delete("c")).await?, 3);
    let entries = vec![entry("a", "3", 2), entry("b", "", 3)];
    assert_eq!(store.subscribe().await?.0, Snapshot { revision: 3, entries });
    Ok(())
}

async fn conditions_decide(store: Box<dyn Store>) -> Outcome {
    let written = store.commit(put("here", "value").put("gone", "")).await?;
    let deleted = store.commit(Transaction::new().delete("gone")).await?;
    for (key, expected, holds) in [
        ("here", Expected::Present, true),
        ("here", Expected::Absent, false),
        ("here", Expected::Revision(written), true),
        ("here", Expected::Revision(deleted), false),
        ("here", Expected::Value("value".into()), true),
        ("here", Expected::Value("other".into()), false),
        ("gone", Expected::Present, false),
        ("gone", Expected::Absent, true),
        ("gone", Expected::Revision(written), false),
        ("gone", Expected::Revision(0), false),
        ("gone", Expected::Value("".into()), false),
    ] {
        let outcome = store.commit(put("other", "").require(key, expected.clone())).await;
        assert_eq!(outcome.is_ok(), holds, "{key} {expected:?}: {outcome:?}");
    }
    Ok(())
}

async fn a_conflict_names_its_condition_and_writes_nothing(store: Box<dyn Store>) -> Outcome {
    store.commit(put("a", "1")).await?;
    let second = store.commit(put("b", "2").require("b", Expected::Absent).require("a", Expected::Absent));
    let error = second.await.expect_err("a exists");
    assert!(matches!(&error, CommitError::Conflict { condition: 1, key, revision: 2 } if &**key == "a"));
    assert_eq!(store.subscribe().await?.0, Snapshot { revision: 2, entries: vec![entry("a", "1", 2)] });
    Ok(())
}

async fn one_of_several_rivals_wins(store: Box<dyn Store>) -> Outcome {
    let rivals = (0..50).map(|_| store.commit(put("a", "").require("a", Expected::Absent)));
    let (won, lost): (Vec<_>, Vec<_>) = join_all(rivals).await.into_iter().partition(Result::is_ok);
    assert!(matches!(won[..], [Ok(2)]));
    assert!(lost.iter().all(|outcome| matches!(outcome, Err(CommitError::Conflict { revision: 2, .. }))));
    Ok(())
}

async fn commits_are_judged_in_the_order_of_the_calls(store: Box<dyn Store>) -> Outcome {
    let mut pending = vec![store.commit(put("count", "0"))];
    for count in 0..500 {
        let previous = Expected::Value(count.to_string().into());
        pending.push(store.commit(put("count", (count + 1).to_string()).require("count", previous)));
    }
    let revisions = try_join_all(pending.into_iter().rev()).await?;
    assert_eq!(revisions, (2..=502).rev().collect::<Vec<_>>());
    Ok(())
}

async fn a_dropped_future_still_commits(store: Box<dyn Store>) -> Outcome {
    drop(store.subscribe());
    let (_, mut feed) = store.subscribe().await?;
    drop(store.commit(put("a", "1")));
    assert_eq!(feed.try_next().await?, Some(Commit { revision: 2, writes: put("a", "1").writes }));
    Ok(())
}

async fn the_last_write_to_a_key_counts(store: Box<dyn Store>) -> Outcome {
    let (_, mut feed) = store.subscribe().await?;
    store.commit(put("c", "1").delete("a").put("b", "1").put("a", "2").delete("b").put("c", "2")).await?;
    let writes = put("a", "2").put("c", "2").writes;
    assert_eq!(feed.try_next().await?, Some(Commit { revision: 2, writes }));
    Ok(())
}

async fn changing_nothing_takes_no_revision(store: Box<dyn Store>) -> Outcome {
    store.commit(put("a", "1")).await?;
    let (_, feed) = store.subscribe().await?;
    assert_eq!(store.commit(Transaction::new().require("a", Expected::Present)).await?, 2);
    assert_eq!(store.commit(Transaction::new().delete("absent")).await?, 2);
    drop(store);
    assert_eq!(feed.count().await, 0);
    Ok(())
}

async fn a_commit_is_fed_before_it_is_acknowledged(store: Box<dyn Store>) -> Outcome {
    let (_, mut feed) = store.subscribe().await?;
    for transaction in [put("a", "1"), Transaction::new().delete("a")].into_iter().cycle().take(20) {
        let revision = store.commit(transaction.clone()).await?;
        let fed = feed.try_next().now_or_never().ok_or("the feed is behind")??;
        assert_eq!(fed, Some(Commit { revision, writes: transaction.writes }));
    }
    Ok(())
}

async fn feeds_continue_their_snapshots_under_contention(store: Box<dyn Store>) -> Outcome {
    let subscriptions = (0..4).map(async |writer| {
        let write = |n| store.commit(put(&format!("{writer}/{n}"), ""));
        let (before, subscription) = (try_join_all((0..50).map(write)), store.subscribe());
        let after = try_join_all((50..100).map(write));
        let (before, subscription, after) = tokio::join!(before, subscription, after);
        assert!(before.and(after).is_ok());
        subscription
    });
    for (snapshot, feed) in try_join_all(subscriptions).await? {
        assert_eq!(snapshot.entries.len() as u64, snapshot.revision - 1);
        let rest = feed.take(401 - snapshot.revision as usize);
        let revisions: Vec<_> = rest.map_ok(|commit| commit.revision).try_collect().await?;
        assert_eq!(revisions, (snapshot.revision + 1..=401).collect::<Vec<_>>());
    }
    Ok(())
}

async fn sizes_are_limited(store: Box<dyn Store>) -> Outcome {
    let (key, value) = ("k".repeat(MAX_KEY_BYTES), Bytes::from(vec![7; MAX_VALUE_BYTES]));
    for (transaction, culprit) in [
        (put(&format!("{key}k"), ""), "key"),
        (put("a", vec![7; MAX_VALUE_BYTES + 1]), "value"),
        (put("a", value.clone()).put("b", value.clone()), "transaction"),
    ] {
        let outcome = store.commit(transaction).await;
        assert!(matches!(outcome, Err(CommitError::TooLarge { part, .. }) if part == culprit), "{outcome:?}");
    }
    store.commit(put(&key, value.clone())).await?;
    assert!(store.subscribe().await?.0.entries == [entry(&key, value, 2)]);
    Ok(())
}

async fn revisions_skip_forwards_only(store: Box<dyn Store>) -> Outcome {
    store.skip_to(1000);
    assert_eq!(store.commit(Transaction::new()).await?, 1);
    assert_eq!(store.commit(put("a", "1")).await?, 1000);
    store.skip_to(500);
    assert_eq!(store.commit(put("b", "2")).await?, 1001);
    assert_eq!(store.subscribe().await?.0.entries, [entry("a", "1", 1000), entry("b", "2", 1001)]);
    Ok(())
}
