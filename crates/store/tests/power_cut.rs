//! A store on sled on a disk of its own, which loses power or fills up.
//!
//! The disk is ext4 on a loop device. Its image holds only what the file system has sent to the device,
//! so a copy taken while it is mounted is what a power cut would leave. A kill alone proves nothing
//! about this, since the page cache outlives the process.

mod workload;

use std::fs::{self, File};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use fastrand::Rng;
use flyball_store::{CommitError, Priority, SledStore, Store, Transaction};
use rustix::fs::{FallocateFlags, fallocate, statvfs};
use tempfile::{TempDir, tempdir};
use workload::{Outcome, Progress, Writer, noise, write_if_asked};
use xshell::{Shell, cmd};

const DISK_BYTES: u64 = 384 << 20;

#[tokio::test]
#[ignore = "needs root: cargo xtask e2e store"]
async fn power_cuts_lose_nothing_acknowledged() -> Outcome {
    write_if_asked().await?;
    let start = |disk: &Disk| Writer::start("power_cuts_lose_nothing_acknowledged", &disk.store());
    let (mut disk, mut progress) = (Disk::new()?, Progress::default());
    let mut start_up = Progress::default().verify(&disk.root().join("other")).await?;
    // Each round goes on from what the cut before it left.
    for round in 0..30 {
        match round % 6 {
            0 => start(&disk)?.kill_within(start_up, &mut progress)?,
            1 | 2 => start(&disk)?.kill_while_writing(&mut progress)?,
            3 => start(&disk)?.kill_while_compacting("sled.new", &mut progress)?,
            4 => start(&disk)?.kill_while_compacting("sled.old", &mut progress)?,
            _ => {
                start(&disk)?.kill_while_writing(&mut progress)?;
                start(&disk)?.kill_within(2 * start_up, &mut progress)?;
            }
        }
        disk = disk.after_power_cut()?;
        start_up = progress.verify(&disk.store()).await?;
        println!("cut {round}: all of {} commits are there", progress.commits());
    }
    let written: usize = progress.writes().filter_map(|write| write.value().map(|value| value.len())).sum();
    let log = disk.store().join("sled/db").metadata()?.len();
    assert!(
        log > 1 << 20 && log < written as u64,
        "a log of {log} bytes for {written} written was never compacted"
    );
    Ok(())
}

#[tokio::test]
#[ignore = "needs root: cargo xtask e2e store"]
async fn a_full_disk_refuses_additions_allows_deletions_and_recovers() -> Outcome {
    let disk = Disk::new()?;
    let filler = disk.fill_up_to(100 << 20)?;
    let store = SledStore::open(&disk.store())?;
    let value = noise(200_000, &mut Rng::new());
    let put = |key: u64| store.commit(Transaction::new().put(key.to_string(), value.clone()));
    let mut keys = 0;
    let refusal = loop {
        match put(keys).await {
            Ok(_) => keys += 1,
            Err(refusal) => break refusal,
        }
    };
    assert!(keys > 0 && matches!(refusal, CommitError::DiskFull { .. }), "{refusal} after {keys} keys");
    let add =
        |key: u64, priority| Transaction { priority, ..Transaction::new().put(key.to_string(), "small") };
    store.commit(add(keys, Priority::High)).await?;
    let tight_filler = disk.fill_up_to(2 << 20)?;
    keys += 1;
    assert!(matches!(store.commit(add(keys, Priority::High)).await, Err(CommitError::DiskFull { .. })));
    store.commit(add(keys, Priority::Critical)).await?;
    drop(tight_filler);
    keys += 1;
    for key in 0..keys {
        store.commit(Transaction::new().delete(key.to_string())).await?;
    }
    put(0).await?;
    let last_filler = disk.fill_up_to(1 << 20)?;
    assert!(matches!(put(0).await, Err(CommitError::DiskFull { .. })));
    drop((filler, last_filler));
    assert_eq!(put(0).await?, 2 * keys + 3);
    drop(store);
    assert_eq!(SledStore::open(&disk.store())?.subscribe().await?.0.entries.len(), 1);
    Ok(())
}

#[tokio::test]
#[ignore = "needs root: cargo xtask e2e store"]
async fn a_store_on_a_disk_that_others_fill_opens_and_loses_nothing() -> Outcome {
    for free in [1 << 20, 16 << 20] {
        let disk = Disk::new()?;
        let store = SledStore::open(&disk.store())?;
        for key in 0..40 {
            store
                .commit(Transaction::new().put(key.to_string(), noise(100_000, &mut Rng::with_seed(key))))
                .await?;
        }
        let (written, _) = store.subscribe().await?;
        let filler = disk.fill_up_to(free)?;
        let refusal = store.commit(Transaction::new().put("late", "")).await;
        assert!(matches!(refusal, Err(CommitError::DiskFull { .. })), "{refusal:?}");
        drop(store);
        assert!(SledStore::open(&disk.store())?.subscribe().await?.0 == written);
        drop(filler);
        let disk = disk.after_power_cut()?;
        let store = SledStore::open(&disk.store())?;
        assert!(store.subscribe().await?.0 == written);
        store.commit(Transaction::new().put("late", "")).await?;
    }
    Ok(())
}

#[tokio::test]
#[ignore = "needs root: cargo xtask e2e store"]
async fn a_store_that_has_filled_its_disk_goes_on_taking_updates() -> Outcome {
    let disk = Disk::new()?;
    let store = SledStore::open(&disk.store())?;
    let put =
        |key: u64| store.commit(Transaction::new().put(key.to_string(), noise(1 << 20, &mut Rng::new())));
    let mut keys = 0;
    while put(keys).await.is_ok() {
        keys += 1;
    }
    assert!(keys > 40, "only {keys} MiB fit");
    for update in 0..2 * (DISK_BYTES >> 20) {
        let began = Instant::now();
        // A writer that outruns a compaction is refused until that has ended.
        while let Err(refusal) = put(update % keys).await {
            assert!(began.elapsed() < Duration::from_secs(120), "update {update}: {refusal}");
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }
    Ok(())
}

#[tokio::test]
#[ignore = "needs root: cargo xtask e2e store"]
async fn a_compaction_waits_for_room_and_gives_it_back() -> Outcome {
    let disk = Disk::new()?;
    let store = SledStore::open(&disk.store())?;
    for key in 0..60 {
        store
            .commit(Transaction::new().put(key.to_string(), noise(1 << 20, &mut Rng::with_seed(key))))
            .await?;
    }
    drop(store);
    let filler = disk.fill_up_to(24 << 20)?;
    let store = SledStore::open(&disk.store())?;
    let delete = |key: u64| store.commit(Transaction::new().delete(key.to_string()));
    for key in 0..50 {
        delete(key).await?;
    }
    assert!(
        disk.store().join("journal").read_dir()?.count() >= 30 && !disk.store().join("sled.new").exists()
    );

    drop(filler);
    delete(50).await?;
    let (written, _) = store.subscribe().await?;
    let began = Instant::now();
    while statvfs(disk.root()).map(|space| (space.f_blocks - space.f_bfree) * space.f_frsize)? > 30 << 20 {
        assert!(began.elapsed() < Duration::from_secs(120), "the store has not shrunk");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    let disk = disk.after_power_cut()?;
    assert!(SledStore::open(&disk.store())?.subscribe().await?.0 == written);
    Ok(())
}

#[tokio::test]
#[ignore = "needs root: cargo xtask e2e store"]
async fn a_copy_that_fits_only_because_it_compresses_is_made() -> Outcome {
    let disk = Disk::new()?;
    let store = SledStore::open(&disk.store())?;
    let put = |key: u8| store.commit(Transaction::new().put(key.to_string(), vec![key; 1 << 20]));
    for key in 0..40 {
        put(key).await?;
    }
    let _filler = disk.fill_up_to(30 << 20)?;
    put(0).await?;
    let began = Instant::now();
    while disk.store().join("journal").read_dir()?.count() > 0 {
        assert!(began.elapsed() < Duration::from_secs(120), "the journal has not gone");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    Ok(())
}

/// A mounted image. Dropping it unmounts it, which also detaches its loop device.
struct Disk(TempDir);

impl Disk {
    fn new() -> Outcome<Self> {
        let (shell, folder) = (Shell::new()?, tempdir()?);
        let image = folder.path().join("image");
        File::create(&image)?.set_len(DISK_BYTES)?;
        let eager = "lazy_itable_init=0,lazy_journal_init=0";
        cmd!(shell, "mkfs.ext4 -q -b 4096 -E {eager} {image}").quiet().run()?;
        Self::mount(folder)
    }

    fn mount(folder: TempDir) -> Outcome<Self> {
        let (shell, image, root) = (Shell::new()?, folder.path().join("image"), folder.path().join("root"));
        fs::create_dir(&root)?;
        // The journal must not save by its timer what the store forgot to sync.
        cmd!(shell, "mount -o loop,commit=600 {image} {root}").quiet().run()?;
        Ok(Self(folder))
    }

    fn after_power_cut(self) -> Outcome<Self> {
        let (shell, folder) = (Shell::new()?, tempdir()?);
        let (image, copy) = (self.0.path().join("image"), folder.path().join("image"));
        // A copy that overlaps the kernel's writeback mixes moments, as no power cut does.
        loop {
            let before = image.metadata()?.modified()?;
            cmd!(shell, "cp --sparse=always {image} {copy}").quiet().run()?;
            if image.metadata()?.modified()? == before {
                return Self::mount(folder);
            }
        }
    }

    /// Leaves only `free` bytes, until the file is dropped.
    fn fill_up_to(&self, free: u64) -> Outcome<File> {
        let (filler, space) = (tempfile::tempfile_in(self.root())?, statvfs(self.root())?);
        fallocate(&filler, FallocateFlags::empty(), 0, space.f_bavail * space.f_frsize - free)?;
        Ok(filler)
    }

    fn root(&self) -> PathBuf {
        self.0.path().join("root")
    }

    fn store(&self) -> PathBuf {
        self.root().join("data/store")
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        let root = self.root();
        // Lazily, since sled's threads may close their file a moment after the store is dropped.
        if let Err(error) = Shell::new().and_then(|shell| cmd!(shell, "umount --lazy {root}").quiet().run()) {
            eprintln!("{error}");
        }
    }
}
