//! All the use of sled. A database is written once, from start to end, and afterwards only read.
//!
//! sled 0.34 does not always recover from a power cut that finds it writing. So no database is relied on until it
//! has been closed, synced and read back, and none is ever updated. Later commits are in the journal.

use std::io;
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;

use super::damaged;
use super::folder;
use super::record::{self, Head};
use crate::{Entry, Revision};

/// Pages are written and read in order, so a cache saves nothing.
const CACHE_BYTES: u64 = 1 << 20;
/// How much sled is given between two flushes. It holds that in memory.
pub const STEP_BYTES: usize = 512 << 10;
/// More levels than sled's tree can have.
const MAX_DEPTH: usize = 8;

/// Passes each entry to `visit`, in no order.
pub fn read(path: &Path, visit: impl FnMut(Entry)) -> io::Result<Head> {
    Ok(read_and_repair(path, visit)?.0)
}

/// Also returns whether sled has written anything. It finishes a split of a page when it comes across one.
fn read_and_repair(path: &Path, mut visit: impl FnMut(Entry)) -> io::Result<(Head, bool)> {
    with_sled(path, |sled| {
        let mut pairs = scan(sled);
        let head = pairs.next().transpose()?.filter(|(key, _)| key == Head::KEY);
        let head = head.and_then(|(_, head)| Head::decode(&head));
        let head = head.ok_or_else(|| damaged("the database has lost its revision"))?;
        let mut entries = 0;
        while let Some(entry) = record::read(&mut pairs)? {
            visit(entry);
            entries += 1;
        }
        if entries != head.entries {
            return Err(damaged(format!("the database holds {entries} of {} entries", head.entries)));
        }
        Ok((head, sled.flush()? > 0))
    })
}

/// Makes a database at `path`, which is durable once the folder above it has been synced.
///
/// `before_step` is called before each [`STEP_BYTES`], and can stop the work with an error.
pub fn write(
    path: &Path,
    revision: Revision,
    entries: impl ExactSizeIterator<Item = Entry>,
    mut before_step: impl FnMut() -> io::Result<()>,
) -> io::Result<()> {
    let head = Head { revision, entries: entries.len() as u64, journaled: revision };
    with_sled(path, |sled| {
        sled.insert(Head::KEY, head.encode())?;
        let mut unflushed = STEP_BYTES;
        for (key, chunk) in (0..).zip(entries).flat_map(|(slot, entry)| record::encode(slot, &entry)) {
            if unflushed >= STEP_BYTES {
                sled.flush()?;
                before_step()?;
                unflushed = 0;
            }
            unflushed += key.len() + chunk.len();
            sled.insert(key, chunk)?;
        }
        // sled splits a full page when it next comes across it, which must not be left to a reader.
        (0..MAX_DEPTH).try_for_each(|_| sled.last().map(drop))?;
        Ok(())
    })?;
    // An opening writes sled's index if anything was written before it. So after a reading that has repaired nothing,
    // later ones only clear what is clear already.
    for _ in 0..MAX_DEPTH {
        // sled's threads let go of its lock a moment after it is dropped.
        folder::lock(&folder::open_log(path)?)?;
        if !read_and_repair(path, drop)?.1 {
            return Ok(());
        }
    }
    Err(damaged("sled changes its new database at each reading"))
}

/// The length of sled's file.
pub fn bytes(path: &Path) -> io::Result<u64> {
    Ok(folder::open_log(path)?.metadata()?.len())
}

/// Opens sled for `work`, and leaves whatever it has written on the disk.
fn with_sled<T>(path: &Path, work: impl FnOnce(&sled::Db) -> io::Result<T>) -> io::Result<T> {
    let outcome = catch_panic(|| {
        let sled = sled::Config::new().path(path).cache_capacity(CACHE_BYTES).flush_every_ms(None).open()?;
        let outcome = work(&sled)?;
        sled.flush()?;
        Ok(outcome)
    })?;
    // sled's flush ends in `sync_file_range`, which saves neither the file's size nor the drive's cache. Nor does it
    // sync the files that it creates and renames as it opens.
    [&path.join("db"), &path.join("conf"), path].into_iter().try_for_each(folder::sync)?;
    Ok(outcome)
}

/// Yields every pair without leaving the whole database in sled's cache.
///
/// Each of the cache's 256 shards evicts only after 64 accesses, and sled's iterator makes one access
/// to a page, so by itself it would leave up to 16,384 pages in memory.
fn scan(sled: &sled::Db) -> impl Iterator<Item = sled::Result<(sled::IVec, sled::IVec)>> {
    const EXTRA_ACCESSES: usize = 3;
    sled.iter().map(|pair| {
        let (key, value) = pair?;
        (0..EXTRA_ACCESSES).try_for_each(|_| sled.contains_key(&key).map(drop))?;
        Ok((key, value))
    })
}

/// sled panics on some kinds of corruption.
fn catch_panic<T>(work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    panic::catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err(damaged("sled found its pages inconsistent")))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use tempfile::{TempDir, tempdir};

    use super::*;
    use crate::sled_store::space::{ENTRY_BYTES, max_database_bytes};

    /// How long the values are, which do not compress, and how many.
    const SHAPES: [(usize, usize); 6] =
        [(0, 0), (0, 60_000), (200, 30_000), (1500, 8000), (4100, 3000), (60_000, 200)];

    fn written(value_bytes: usize, entries: usize) -> TempDir {
        let entry = |number: usize| {
            let mut value = vec![0; value_bytes];
            fastrand::Rng::with_seed(number as u64).fill(&mut value);
            Entry { key: format!("{number:05}").into(), value: value.into(), revision: 1 }
        };
        let path = tempdir().unwrap();
        write(path.path(), 1, (0..entries).map(entry), || Ok(())).unwrap();
        path
    }

    /// Without the zeros at its end. Each opening both clears a last segment that is free and cuts it off, in either order.
    fn contents(file: &Path) -> Vec<u8> {
        let mut bytes = fs::read(file).unwrap();
        bytes.truncate(bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1));
        bytes
    }

    /// Otherwise a compaction could run out of the room that was kept for it, or be due again at once.
    #[test]
    fn a_database_takes_no_more_than_is_expected_and_reading_leaves_it_as_it_is() {
        for (value_bytes, entries) in SHAPES.into_iter().chain((1..40).map(|entries| (10, entries))) {
            let path = written(value_bytes, entries);
            let (taken, live) =
                (bytes(path.path()).unwrap(), entries as u64 * (value_bytes as u64 + 5 + ENTRY_BYTES));
            assert!(
                taken <= max_database_bytes(live),
                "{taken} bytes for {live}, in values of {value_bytes}"
            );

            let files = || {
                folder::open_log(path.path()).unwrap().lock().unwrap();
                let paths = path.path().read_dir().unwrap().map(|entry| entry.unwrap().path());
                let files = paths.filter(|path| path.is_file()).map(|path| (contents(&path), path));
                std::collections::BTreeSet::from_iter(files)
            };
            let before = files();
            assert_eq!(read(path.path(), drop).unwrap().entries, entries as u64);
            assert!(files() == before, "reading changed a database of {entries} values of {value_bytes}");
        }
    }
}
