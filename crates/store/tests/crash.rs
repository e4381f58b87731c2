//! A store on sled whose process is killed, or whose disk fails.

mod workload;

use std::env;
use std::process::Command;

use flyball_store::{CommitError, SledStore, Store, StoreError, Transaction};
use futures::StreamExt;
use tempfile::tempdir;
use workload::{Outcome, Progress, Writer, write_if_asked};

#[tokio::test]
async fn kills_during_writes_lose_nothing() -> Outcome {
    write_if_asked().await?;
    let (folder, mut progress) = (tempdir()?, Progress::default());
    for _ in 0..6 {
        Writer::start("kills_during_writes_lose_nothing", folder.path())?
            .kill_while_writing(&mut progress)?;
        progress.verify(folder.path()).await?;
    }
    Ok(())
}

#[tokio::test]
async fn kills_during_a_compaction_lose_nothing() -> Outcome {
    write_if_asked().await?;
    let (folder, mut progress) = (tempdir()?, Progress::default());
    for leftover in ["sled.new", "sled.new", "sled.old"].repeat(2) {
        Writer::start("kills_during_a_compaction_lose_nothing", folder.path())?
            .kill_while_compacting(leftover, &mut progress)?;
        progress.verify(folder.path()).await?;
    }
    Ok(())
}

#[tokio::test]
async fn kills_during_recovery_lose_nothing() -> Outcome {
    write_if_asked().await?;
    let (folder, mut progress) = (tempdir()?, Progress::default());
    let start = || Writer::start("kills_during_recovery_lose_nothing", folder.path());
    let mut start_up = progress.verify(folder.path()).await?;
    for _ in 0..3 {
        start()?.kill_while_writing(&mut progress)?;
        for _ in 0..5 {
            start()?.kill_within(start_up, &mut progress)?;
        }
        start_up = progress.verify(folder.path()).await?;
    }
    Ok(())
}

#[tokio::test]
async fn kills_during_the_first_start_do_not_block_the_next() -> Outcome {
    write_if_asked().await?;
    let start_up = Progress::default().verify(tempdir()?.path()).await?;
    for _ in 0..15 {
        let (folder, mut progress) = (tempdir()?, Progress::default());
        let writer = Writer::start("kills_during_the_first_start_do_not_block_the_next", folder.path())?;
        writer.kill_within(start_up, &mut progress)?;
        progress.verify(folder.path()).await?;
    }
    Ok(())
}

/// Runs itself again under a limit on the size of files, past which writing fails.
#[tokio::test]
async fn an_io_error_ends_the_feed_and_closes_the_store() -> Outcome {
    const FOLDER_VARIABLE: &str = "FLYBALL_TEST_LIMITED_FOLDER";
    if let Some(folder) = env::var_os(FOLDER_VARIABLE) {
        return write_past_the_limit(SledStore::open(folder.as_ref())?).await;
    }
    let folder = tempdir()?;
    let limited = Command::new("sh")
        .args(["-c", r#"trap '' XFSZ; ulimit -f 2048; exec "$@""#, "sh"])
        .arg(env::current_exe()?)
        .args(["an_io_error_ends_the_feed_and_closes_the_store", "--exact"])
        .env(FOLDER_VARIABLE, folder.path())
        .output()?;
    assert!(limited.status.success(), "{}", String::from_utf8_lossy(&limited.stdout));
    let (snapshot, _) = SledStore::open(folder.path())?.subscribe().await?;
    assert_eq!(snapshot.entries.iter().map(|entry| &*entry.key).collect::<Vec<_>>(), ["fits"]);
    Ok(())
}

async fn write_past_the_limit(store: SledStore) -> Outcome {
    store.commit(Transaction::new().put("fits", "")).await?;
    let (_, feed) = store.subscribe().await?;
    let failed = store.commit(Transaction::new().put("too much", vec![1; 3 << 20])).await;
    assert!(matches!(failed, Err(CommitError::OutcomeUnknown(_))), "{failed:?}");
    let fed: Vec<_> = feed.collect().await;
    assert!(matches!(fed[..], [Err(StoreError::Failed(_))]), "{fed:?}");
    assert!(matches!(store.commit(Transaction::new().put("later", "")).await, Err(CommitError::Closed)));
    assert!(matches!(store.subscribe().await, Err(StoreError::Closed)));
    Ok(())
}
