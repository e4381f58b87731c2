//! What a store on sled does with its folder.

mod fixtures;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use flyball_store::{MAX_KEY_BYTES, MAX_VALUE_BYTES, OpenError, SledStore, Snapshot, Store, Transaction};
use tempfile::{TempDir, tempdir};

use self::fixtures::{Outcome, folder_with, incompressible, used_folder};

async fn contents(folder: &Path) -> Outcome<Snapshot> {
    Ok(SledStore::open(folder)?.subscribe().await?.0)
}

/// What a kill would leave of a store that is at rest.
async fn copy_of(store: &SledStore, folder: &Path) -> Outcome<(TempDir, Snapshot)> {
    let (copy, (snapshot, _)) = (tempdir()?, store.subscribe().await?);
    assert!(Command::new("cp").arg("-RT").args([folder, copy.path()]).status()?.success());
    Ok((copy, snapshot))
}

fn refusal(folder: &Path) -> OpenError {
    SledStore::open(folder).err().expect("the folder should be refused")
}

#[tokio::test]
async fn values_of_every_size_survive_reopening_as_they_grow_and_shrink() -> Outcome {
    let folder = tempdir()?;
    let mut sizes: Vec<_> = (4070..4090).chain([0, 1, 8192, 300_000, MAX_VALUE_BYTES]).collect();
    for round in [0, 2, 1, 0] {
        let store = SledStore::open(folder.path())?;
        for (key, &size) in sizes.iter().enumerate() {
            let mut value = incompressible(size);
            value[..size * round / 2].fill(0);
            drop(store.commit(Transaction::new().put(key.to_string(), value).put("", "no name")));
        }
        let (written, _) = store.subscribe().await?;
        drop(store);
        assert_eq!(written.entries.len(), sizes.len() + 1);
        assert!(contents(folder.path()).await? == written);
        sizes.rotate_left(1);
    }
    Ok(())
}

#[tokio::test]
async fn values_of_every_size_come_back_from_sled() -> Outcome {
    let mut entries = Vec::new();
    for size in (4070..4090).chain([0, 1, 8192, 300_000, MAX_VALUE_BYTES]) {
        for halves_blank in 0..=2 {
            let mut value = incompressible(size);
            value[..size * halves_blank / 2].fill(0);
            entries.push((format!("{size}/{halves_blank}"), value));
        }
    }
    entries.push((String::new(), "no name".into()));
    entries.sort();
    let read = contents(folder_with(entries.clone()).await?.path()).await?.entries;
    assert!(read.into_iter().map(|entry| (entry.key.to_string(), entry.value.to_vec())).eq(entries));
    Ok(())
}

/// sled does not always recover from a power cut that finds it writing.
#[tokio::test]
async fn neither_commits_nor_restarts_change_a_database() -> Outcome {
    let (folder, _) = used_folder().await?;
    let log = || fs::read(folder.path().join("sled/db"));
    let before = log()?;
    for key in 0..6 {
        let transaction = Transaction::new().put(key.to_string(), incompressible(MAX_VALUE_BYTES));
        SledStore::open(folder.path())?.commit(transaction.delete("small")).await?;
    }
    assert!(log()? == before);
    Ok(())
}

#[tokio::test]
async fn the_revision_outlives_the_keys() -> Outcome {
    let (folder, _) = used_folder().await?;
    drop(SledStore::open(folder.path())?.commit(Transaction::new().delete("small").delete("large")));
    assert_eq!(contents(folder.path()).await?, Snapshot { revision: 3, entries: vec![] });
    assert_eq!(SledStore::open(folder.path())?.commit(Transaction::new().put("a", "")).await?, 4);
    Ok(())
}

#[tokio::test]
async fn no_page_is_large_enough_to_become_a_blob() -> Outcome {
    // Long keys that differ only at their ends are the worst for inner pages.
    let keys = (0..800).map(|n| format!("{}{n:0>2000}", n / 40)).chain(["k".repeat(MAX_KEY_BYTES)]);
    let entries = keys.map(|key| (key, incompressible(14_000)));
    let folder = folder_with(entries.chain([("large".into(), incompressible(MAX_VALUE_BYTES))])).await?;
    // A blob may be gone again by the end, but it would have changed this time. `conf` is written once, just after
    // `blobs` is made.
    let modified = |name| folder.path().join("sled").join(name).metadata()?.modified();
    assert!(modified("blobs")? <= modified("conf")?);
    Ok(())
}

#[test]
fn the_folder_is_private() -> Outcome {
    let parent = tempdir()?;
    let (new, existing) = (parent.path().join("new/store"), parent.path().join("existing"));
    fs::create_dir(&existing)?;
    fs::set_permissions(&existing, fs::Permissions::from_mode(0o755))?;
    for folder in [new, existing] {
        SledStore::open(&folder)?;
        assert_eq!(folder.metadata()?.permissions().mode() & 0o777, 0o700);
    }
    Ok(())
}

#[tokio::test]
async fn a_folder_in_use_is_refused_and_its_holder_goes_on() -> Outcome {
    let folder = tempdir()?;
    let holder = SledStore::open(folder.path())?;
    assert!(refusal(folder.path()).to_string().contains("is in use by another process"));
    assert_eq!(holder.commit(Transaction::new().put("a", "")).await?, 2);
    Ok(())
}

#[tokio::test]
async fn a_format_that_is_not_ours_is_refused_and_nothing_is_lost() -> Outcome {
    let (folder, written) = used_folder().await?;
    let format = folder.path().join("format");
    assert_eq!(fs::read_to_string(&format)?, "3\n");
    for (text, message) in [
        (Some("4\n"), "has format 4, and this version of Flyball reads format 3"),
        (Some("1\n"), "has format 1, and this version of Flyball reads format 3"),
        (Some("one"), "is damaged: its `format` file holds no number"),
        (None, "is damaged: it has a database but no `format` file"),
    ] {
        text.map_or_else(|| fs::remove_file(&format), |text| fs::write(&format, text))?;
        let refusal = refusal(folder.path()).to_string();
        assert!(refusal.contains(message), "{refusal}");
    }
    fs::write(&format, "2\n")?;
    assert_eq!(contents(folder.path()).await?, written);
    assert_eq!(fs::read_to_string(&format)?, "3\n");
    Ok(())
}

#[tokio::test]
async fn a_lost_database_is_not_taken_for_an_empty_one() -> Outcome {
    let losses: [fn(&Path) -> std::io::Result<()>; 3] =
        [|log| fs::remove_file(log), |log| fs::write(log, ""), |log| fs::write(log, [0xab; 9000])];
    for lose in losses {
        let (folder, _) = used_folder().await?;
        lose(&folder.path().join("sled/db"))?;
        for _attempt in 0..2 {
            let refusal = refusal(folder.path());
            assert!(matches!(refusal, OpenError::Damaged { .. }), "{refusal}");
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_lost_journal_is_not_taken_for_an_empty_one() -> Outcome {
    let (folder, _) = used_folder().await?;
    fs::remove_dir(folder.path().join("journal"))?;
    assert!(refusal(folder.path()).to_string().contains("is damaged: `journal` is missing"));
    Ok(())
}

#[tokio::test]
async fn sled_is_not_served_without_the_journal_files_that_complete_it() -> Outcome {
    let folder = tempdir()?;
    let store = SledStore::open(folder.path())?;
    // A file for each, and too few for a compaction.
    for round in 0..4 {
        store.commit(Transaction::new().put("large", vec![round; MAX_VALUE_BYTES])).await?;
    }
    let (copy, written) = copy_of(&store, folder.path()).await?;
    assert!(contents(copy.path()).await? == written);

    let (copy, _) = copy_of(&store, folder.path()).await?;
    fs::remove_file(copy.path().join(format!("journal/{:020}", written.revision)))?;
    let refusal = refusal(copy.path()).to_string();
    assert!(refusal.contains("is damaged: `journal` has lost the commits from 5 to 5"), "{refusal}");
    Ok(())
}

#[tokio::test]
async fn the_loss_of_the_newest_journal_files_is_not_taken_for_a_torn_write() -> Outcome {
    let (folder, _) = used_folder().await?;
    let store = SledStore::open(folder.path())?;
    // Three files.
    for key in 0..5 {
        store.commit(Transaction::new().put(key.to_string(), incompressible(1 << 20))).await?;
    }
    let (copy, _) = copy_of(&store, folder.path()).await?;
    for first in [7, 5, 3] {
        fs::remove_file(copy.path().join(format!("journal/{first:020}")))?;
        let refusal = refusal(copy.path()).to_string();
        assert!(refusal.contains(&format!("`journal` has lost the commits from {first} to 7")), "{refusal}");
    }
    Ok(())
}

/// In format 2, sled's own head says how far the journal had come.
#[tokio::test]
async fn a_head_that_is_ahead_of_the_journal_is_refused() -> Outcome {
    let (folder, _) = used_folder().await?;
    fs::File::open(folder.path().join("sled/db"))?.lock()?;
    sled::open(folder.path().join("sled"))?.insert("", [2, 2, 5].map(u64::to_be_bytes).concat())?;
    let refusal = refusal(folder.path()).to_string();
    assert!(refusal.contains("`journal` has lost the commits from 3 to 5"), "{refusal}");
    Ok(())
}

#[tokio::test]
async fn missing_chunks_are_noticed() -> Outcome {
    // Slot 0 holds the three chunks of "large", and slot 1 the only one of "small".
    for (slot, chunk) in [(0, 0), (0, 1), (0, 2), (1, 0)] {
        let (folder, _) = used_folder().await?;
        fs::File::open(folder.path().join("sled/db"))?.lock()?;
        let sled = sled::open(folder.path().join("sled"))?;
        assert!(sled.remove([0, 0, 0, 0, 0, 0, 0, slot, 0, chunk])?.is_some());
        drop(sled);
        let refusal = refusal(folder.path());
        assert!(matches!(refusal, OpenError::Damaged { .. }), "{refusal}");
    }
    Ok(())
}

#[tokio::test]
async fn a_half_written_index_does_not_block_the_next_start() -> Outcome {
    let (folder, written) = used_folder().await?;
    fs::write(folder.path().join("sled/snap.00000000FFFFFFFF.generating"), "half")?;
    assert_eq!(contents(folder.path()).await?, written);
    Ok(())
}

#[tokio::test]
async fn an_interrupted_first_start_begins_again() -> Outcome {
    let folder = tempdir()?;
    fs::write(folder.path().join("format.new"), "2\n")?;
    fs::create_dir(folder.path().join("sled"))?;
    fs::write(folder.path().join("sled/conf"), "segment_size: 52")?;
    assert_eq!(contents(folder.path()).await?, Snapshot { revision: 1, entries: vec![] });
    Ok(())
}

#[test]
fn a_file_in_place_of_the_folder_is_named() -> Outcome {
    let file = tempfile::NamedTempFile::new()?;
    let refusal = refusal(file.path()).to_string();
    assert!(refusal.starts_with(&format!("cannot open the data folder {:?}", file.path())), "{refusal}");
    Ok(())
}
