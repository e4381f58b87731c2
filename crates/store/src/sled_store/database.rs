//! All the use of sled: reading everything once, then writing batches that are atomic and durable.

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;
use std::sync::Arc;
use std::{io, iter};

use super::damaged;
use super::folder::{self, Folder};
use super::record::{self, Extent, Head};
use super::space::Space;
use crate::table::{FIRST_REVISION, Row};
use crate::{Key, Revision, Snapshot};

/// Only writes go through sled's cache, to find the pages that they change.
const CACHE_BYTES: u64 = 4 << 20;

pub struct Database {
    sled: sled::Db,
    log: File,
    extents: HashMap<Key, Extent>,
    /// Sums over `extents`.
    chunks: u64,
    record_bytes: u64,
    /// That of the head.
    revision: Revision,
    next_slot: u64,
    /// The descriptor through which a replacement reaches its files.
    _directory: Option<File>,
    // Last, so that the folder stays locked until sled has stopped writing.
    folder: Arc<Folder>,
}

pub struct Contents {
    pub snapshot: Snapshot,
    /// See [`Head::journaled`].
    pub journaled: Revision,
}

impl Database {
    pub fn open(folder: Folder) -> io::Result<(Self, Contents)> {
        catch_panic(|| {
            let mut database = Self::at(&folder.sled(), None, Arc::new(folder))?;
            if database.folder.is_new() {
                database.note_journaled(FIRST_REVISION)?;
            }
            let contents = database.read()?;
            // Even reading writes to the log, when sled comes across a page that is due to be split.
            database.sync()?;
            database.folder.finish_opening()?;
            Ok((database, contents))
        })
    }

    /// An empty database beside the one in use, which is whole once it has been written to.
    pub fn create_replacement(folder: Arc<Folder>) -> io::Result<Self> {
        let directory = folder.create_replacement()?;
        // sled keeps the path that it is given, and this one stays true when the directory is renamed.
        let path = format!("/proc/self/fd/{}", directory.as_raw_fd());
        let database = catch_panic(|| Self::at(path.as_ref(), Some(directory), folder))?;
        folder::sync_new_files(path.as_ref())?;
        Ok(database)
    }

    fn at(path: &Path, directory: Option<File>, folder: Arc<Folder>) -> io::Result<Self> {
        Ok(Self {
            sled: sled::Config::new().path(path).cache_capacity(CACHE_BYTES).flush_every_ms(None).open()?,
            log: folder::open_log(path)?,
            extents: HashMap::new(),
            chunks: 0,
            record_bytes: 0,
            revision: FIRST_REVISION,
            next_slot: 0,
            _directory: directory,
            folder,
        })
    }

    pub fn folder(&self) -> &Arc<Folder> {
        &self.folder
    }

    /// The length of sled's file.
    pub fn log_bytes(&self) -> io::Result<u64> {
        Ok(self.log.metadata()?.len())
    }

    /// What the entries take after compression.
    pub fn record_bytes(&self) -> u64 {
        self.record_bytes
    }

    pub fn space(&self) -> io::Result<Space> {
        Ok(Space::new(self.folder.available()?).with_log(self.log_bytes()?, self.chunks))
    }

    /// Stores or removes each row, as it is at `journaled`, and moves the head to `revision`.
    ///
    /// After an error the database must not be used again: sled would serve what it failed to write.
    pub fn write<'a>(
        &mut self,
        rows: impl Iterator<Item = (&'a Key, Option<&'a Row>)>,
        revision: Revision,
        journaled: Revision,
    ) -> io::Result<()> {
        let mut batch = sled::Batch::default();
        rows.for_each(|(key, row)| self.stage(key, row, &mut batch));
        batch.insert(Head::KEY, Head { revision, entries: self.extents.len() as u64, journaled }.encode());
        self.revision = revision;
        catch_panic(|| {
            self.sled.apply_batch(batch)?;
            self.sync()
        })
    }

    /// From now on the folder is refused unless its journal reaches `journaled`.
    pub fn note_journaled(&mut self, journaled: Revision) -> io::Result<()> {
        self.write(iter::empty(), self.revision, journaled)
    }

    /// sled's flush ends in `sync_file_range`, which saves neither the file's size nor the drive's cache.
    fn sync(&self) -> io::Result<()> {
        self.sled.flush()?;
        self.log.sync_data()
    }

    fn read(&mut self) -> io::Result<Contents> {
        let sled = self.sled.clone();
        let mut pairs = scan(&sled);
        let head = pairs.next().transpose()?.filter(|(key, _)| key == Head::KEY);
        let head = head.and_then(|(_, head)| Head::decode(&head));
        let head = head.ok_or_else(|| damaged("the database has lost its revision"))?;
        let mut entries = Vec::new();
        while let Some((extent, entry)) = record::read(&mut pairs)? {
            self.next_slot = extent.slot.saturating_add(1);
            self.add_extent(entry.key.clone(), extent);
            entries.push(entry);
        }
        if entries.len() as u64 != head.entries {
            return Err(damaged(format!("the database holds {} of {} entries", entries.len(), head.entries)));
        }
        self.revision = head.revision;
        entries.sort_unstable_by(|a, b| a.key.cmp(&b.key));
        Ok(Contents { snapshot: Snapshot { revision: head.revision, entries }, journaled: head.journaled })
    }

    fn stage(&mut self, key: &Key, row: Option<&Row>, batch: &mut sled::Batch) {
        let old = self.remove_extent(key).unwrap_or_else(|| self.new_extent());
        let mut new = Extent { bytes: 0, ..old };
        if let Some(Row { value, revision }) = row {
            for (number, chunk) in (0..).zip(record::encode(key, value, *revision)) {
                new.bytes += chunk.len() as u32;
                batch.insert(record::chunk_key(new.slot, number), chunk);
            }
            self.add_extent(key.clone(), new);
        }
        for surplus in new.chunks()..old.chunks() {
            batch.remove(record::chunk_key(old.slot, surplus));
        }
    }

    fn add_extent(&mut self, key: Key, extent: Extent) {
        self.chunks += u64::from(extent.chunks());
        self.record_bytes += u64::from(extent.bytes);
        self.extents.insert(key, extent);
    }

    fn remove_extent(&mut self, key: &Key) -> Option<Extent> {
        let extent = self.extents.remove(key)?;
        self.chunks -= u64::from(extent.chunks());
        self.record_bytes -= u64::from(extent.bytes);
        Some(extent)
    }

    fn new_extent(&mut self) -> Extent {
        self.next_slot += 1;
        Extent { slot: self.next_slot - 1, bytes: 0 }
    }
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
