//! The disk that a store on sled takes follows its live data.

mod fixtures;

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use flyball_store::{SledStore, Snapshot, Store, Transaction};
use futures::future::try_join_all;
use tempfile::tempdir;

use self::fixtures::{Outcome, incompressible, used_folder};

const MIB: u64 = 1 << 20;
const TIMEOUT: Duration = Duration::from_secs(120);

#[tokio::test]
async fn churn_does_not_add_up() -> Outcome {
    // Each large value lives for a while, and leaves a small one behind.
    const LIFETIME: u32 = 300;
    let folder = tempdir()?;
    let store = SledStore::open(folder.path())?;
    for rounds in Vec::from_iter(0..3000_u32).chunks(20) {
        let commits = rounds.iter().map(|round| {
            let made = Transaction::new().put(format!("large/{round}"), incompressible(60_000));
            let ended = format!("large/{}", round.wrapping_sub(LIFETIME));
            store.commit(made.put(format!("small/{round}"), incompressible(300)).delete(ended))
        });
        try_join_all(commits).await?;
    }
    assert_shrinks(store, folder.path()).await
}

#[tokio::test]
async fn a_mass_deletion_gives_the_room_back_without_a_further_commit() -> Outcome {
    let folder = tempdir()?;
    let store = SledStore::open(folder.path())?;
    let put = |key: u32| store.commit(Transaction::new().put(key.to_string(), incompressible(60_000)));
    try_join_all((0..1000).map(put)).await?;
    let delete = |key: u32| store.commit(Transaction::new().delete(key.to_string()));
    try_join_all((0..1000).filter(|key| key % 100 != 99).map(delete)).await?;
    assert_shrinks(store, folder.path()).await
}

#[tokio::test]
async fn a_folder_that_was_left_bloated_shrinks_once_it_is_opened() -> Outcome {
    let (folder, written) = used_folder().await?;
    fs::File::open(folder.path().join("sled/db"))?.lock()?;
    let sled = sled::Config::new().path(folder.path().join("sled")).flush_every_ms(None).open()?;
    let ballast = sled.open_tree("ballast")?;
    (0..10_000_u32).try_for_each(|key| ballast.insert(key.to_be_bytes(), incompressible(4000)).map(drop))?;
    drop((ballast, sled));
    assert!(!is_compact(folder.path(), &written));

    let store = SledStore::open(folder.path())?;
    assert_eq!(store.subscribe().await?.0, written);
    assert_shrinks(store, folder.path()).await
}

#[tokio::test]
async fn each_step_of_an_interrupted_compaction_leaves_a_whole_store() -> Outcome {
    for steps in [
        "mkdir sled.new",
        "cp -R sled sled.new; truncate -s 100 sled.new/db",
        "cp -R sled sled.new; mv sled sled.old",
        "cp -R sled sled.old",
        "cp -R sled sled.old; rm sled.old/db",
    ] {
        let (folder, written) = used_folder().await?;
        assert!(Command::new("sh").args(["-ec", steps]).current_dir(&folder).status()?.success());
        assert_eq!(SledStore::open(folder.path())?.subscribe().await?.0, written, "{steps}");
        assert!(is_compact(folder.path(), &written), "{steps}");
    }
    Ok(())
}

#[tokio::test]
async fn a_leftover_is_neither_served_in_place_of_a_lost_database_nor_removed() -> Outcome {
    for leftover in ["sled.new", "sled.old"] {
        let (folder, _) = used_folder().await?;
        fs::rename(folder.path().join("sled"), folder.path().join(leftover))?;
        let refusal = SledStore::open(folder.path()).err().ok_or("it opened")?.to_string();
        assert!(refusal.contains("`sled/db` is missing"), "{refusal}");
        assert!(folder.path().join(leftover).join("db").exists());
    }
    Ok(())
}

/// While the store is open and at rest, and with the same contents after a restart.
async fn assert_shrinks(store: SledStore, folder: &Path) -> Outcome {
    let ((written, _), began) = (store.subscribe().await?, Instant::now());
    while !is_compact(folder, &written) {
        let (used, live) = (used_bytes(folder) / MIB, live_bytes(&written) / MIB);
        assert!(began.elapsed() < TIMEOUT, "the store takes {used} MiB for {live} MiB of live data");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    drop(store);
    assert!(SledStore::open(folder)?.subscribe().await?.0 == written);
    Ok(())
}

/// The bounds are those of docs/architecture.md.
fn is_compact(folder: &Path, contents: &Snapshot) -> bool {
    used_bytes(folder) <= 3 * live_bytes(contents) + 17 * MIB
        && !["sled.new", "sled.old"].iter().any(|leftover| folder.join(leftover).exists())
}

fn live_bytes(contents: &Snapshot) -> u64 {
    contents.entries.iter().map(|entry| (entry.key.len() + entry.value.len()) as u64).sum()
}

fn used_bytes(folder: &Path) -> u64 {
    let files =
        ["sled", "journal"].into_iter().flat_map(|part| folder.join(part).read_dir()).flatten().flatten();
    files.filter_map(|file| file.metadata().ok()).map(|file| file.len()).sum()
}
