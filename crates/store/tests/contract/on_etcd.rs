//! What only etcd does to a store: other users, compaction, limits and a quota.

use std::time::Duration;

use flyball_store::{EtcdConfig, Location, Renumbering};

use super::*;

#[tokio::test]
#[ignore = "needs etcd: cargo xtask e2e store"]
async fn the_feed_reaches_every_reported_revision_beside_other_users_and_a_lost_member() -> Outcome {
    let etcd = Etcd::start("")?;
    let lost = Etcd::start("")?.config.servers.clone();
    let servers = [lost, etcd.config.servers.clone()].concat();
    let store = EtcdStore::open(&EtcdConfig { servers, ..etcd.config.clone() }).await?;
    let neighbour =
        EtcdStore::open(&EtcdConfig { prefix: "/test/inner".into(), ..etcd.config.clone() }).await?;
    let (_, mut feed) = store.subscribe().await?;
    neighbour.commit(put("a", "theirs")).await?;
    let revision = store.commit(put("a", "ours")).await?;
    neighbour.commit(put("b", "theirs")).await?;
    assert_eq!(store.commit(Transaction::new()).await?, revision);
    assert_eq!(feed.try_next().await?, Some(Commit { revision, writes: put("a", "ours").writes }));
    assert_eq!(
        store.subscribe().await?.0,
        Snapshot { revision, entries: vec![entry("a", "ours", revision)] }
    );
    Ok(())
}

#[tokio::test]
#[ignore = "needs etcd: cargo xtask e2e store"]
async fn history_is_compacted_and_a_feed_that_needs_it_says_so() -> Outcome {
    let etcd = Etcd::start("")?;
    let compaction = Some(Duration::from_millis(50));
    let store = EtcdStore::open(&EtcdConfig { compaction, ..etcd.config.clone() }).await?;
    // A feed opens its watch when it is first read.
    let (_, mut feed) = store.subscribe().await?;
    while !etcd.control("get --rev 2 /test/head")?.contains("compacted") {
        store.commit(put("a", "")).await?;
    }
    assert!(matches!(feed.next().await, Some(Err(StoreError::Compacted))));
    assert!(feed.next().await.is_none());
    Ok(())
}

#[tokio::test]
#[ignore = "needs etcd: cargo xtask e2e store"]
async fn a_write_past_etcds_limits_is_refused_with_the_flag_to_raise() -> Outcome {
    let etcd = Etcd::start("")?;
    let store = EtcdStore::open(&etcd.config).await?;
    let many = (0..200).fold(Transaction::new(), |all, key| all.put(key.to_string(), ""));
    for transaction in [put("a", vec![0; 1_700_000]), put("a", vec![0; 3 << 20]), many] {
        let outcome = store.commit(transaction).await;
        assert!(matches!(&outcome, Err(CommitError::Refused(why)) if why.contains("--max-")), "{outcome:?}");
    }
    assert_eq!(store.commit(put("a", "")).await?, 2);
    Ok(())
}

#[tokio::test]
#[ignore = "needs etcd: cargo xtask e2e store"]
async fn a_full_etcd_is_read_refuses_writes_and_recovers() -> Outcome {
    let etcd = Etcd::start("--quota-backend-bytes 4194304")?;
    let store = EtcdStore::open(&etcd.config).await?;
    let first = loop {
        if let Err(refusal) = store.commit(put("a", vec![0; 200_000])).await {
            break refusal;
        }
    };
    assert!(first.to_string().contains("space quota"), "{first}");
    // etcd may raise its alarm a moment after it has answered.
    while !etcd.control("alarm list")?.contains("NOSPACE") {}
    let next = store.commit(put("b", "")).await;
    assert!(matches!(&next, Err(CommitError::OverQuota(why)) if why.contains("space quota")), "{next:?}");
    assert_eq!(EtcdStore::open(&etcd.config).await?.subscribe().await?.0.entries.len(), 1);

    let revision = store.commit(Transaction::new().delete("a")).await?;
    for step in [&*format!("compact --physical {}", revision + 1), "defrag", "alarm disarm"] {
        etcd.control(step)?;
    }
    store.commit(put("b", "")).await?;
    Ok(())
}

#[tokio::test]
#[ignore = "needs etcd: cargo xtask e2e store"]
async fn only_a_store_that_is_behind_is_renumbered() -> Outcome {
    let etcd = Etcd::start("")?;
    let (location, before) = (Location::Etcd(etcd.config.clone()), EtcdStore::open(&etcd.config).await?);
    let revision = before.commit(put("a", "kept")).await?;
    let open = async |served| location.open_with(Some(Renumbering { served, next: |_| 1000 })).await;
    assert_eq!(open(revision).await?.commit(Transaction::new()).await?, revision);
    let snapshot = open(revision + 1).await?.subscribe().await?.0;
    assert!(matches!(before.commit(put("a", "late")).await, Err(CommitError::Closed)));
    assert_eq!(snapshot, Snapshot { revision: 1002, entries: vec![entry("a", "kept", 1001)] });
    Ok(())
}

#[tokio::test]
#[ignore = "needs etcd: cargo xtask e2e store"]
async fn a_restored_snapshot_is_renumbered_once_though_no_served_revision_is_known() -> Outcome {
    let open = async |etcd: &Etcd| {
        let renumbering = Renumbering { served: 0, next: |used| used + 1000 };
        Location::Etcd(etcd.config.clone()).open_with(Some(renumbering)).await
    };
    let original = Etcd::start("")?;
    let store = open(&original).await?;
    for key in 0..20 {
        store.commit(put(&key.to_string(), "kept")).await?;
    }
    let restored = original.restored_from_snapshot()?;
    let lost = store.commit(put("a", "lost")).await?;
    assert_eq!(open(&original).await?.commit(Transaction::new()).await?, lost);

    let renumbered = open(&restored).await?;
    let (snapshot, _) = renumbered.subscribe().await?;
    assert!(snapshot.revision > lost && snapshot.entries.len() == 20, "{snapshot:?}");
    assert_eq!(open(&restored).await?.commit(Transaction::new()).await?, snapshot.revision);
    renumbered.commit(put("a", "not fenced")).await?;
    Ok(())
}
