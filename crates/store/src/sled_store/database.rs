//! All the use of sled: reading everything once, then writing batches that are atomic and durable.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::panic::{self, AssertUnwindSafe};

use super::damaged;
use super::folder::Folder;
use super::record::{self, Head, Place};
use super::room::Room;
use crate::table::{FIRST_REVISION, Row};
use crate::{Key, Revision, Snapshot};

/// Only writes go through sled's cache, to find the pages that they change.
const CACHE_BYTES: u64 = 4 << 20;

pub struct Database {
    sled: sled::Db,
    log: File,
    places: HashMap<Key, Place>,
    /// The sum over `places`.
    chunks: u64,
    next_slot: u64,
    // Last, so that the folder stays locked until sled has stopped writing.
    folder: Folder,
}

pub struct Contents {
    pub snapshot: Snapshot,
    /// See [`Head::journaled`].
    pub journaled: Revision,
}

impl Database {
    pub fn open(folder: Folder) -> io::Result<(Self, Contents)> {
        contain_panic(|| {
            let config = sled::Config::new().path(folder.sled()).cache_capacity(CACHE_BYTES);
            let sled = config.flush_every_ms(None).open()?;
            if folder.is_new() {
                let head = Head { revision: FIRST_REVISION, entries: 0, journaled: FIRST_REVISION };
                sled.insert(Head::KEY, head.encode())?;
            }
            let log = folder.open_log()?;
            let mut database = Self { sled, log, places: HashMap::new(), chunks: 0, next_slot: 0, folder };
            let contents = database.read()?;
            // Even reading writes to the log, when sled comes across a page that is due to be split.
            database.sync()?;
            database.folder.finish_opening()?;
            Ok((database, contents))
        })
    }

    pub fn folder(&self) -> &Folder {
        &self.folder
    }

    pub fn room(&self) -> io::Result<Room> {
        Ok(Room::new(self.folder.available()?).with_log(self.log.metadata()?.len(), self.chunks))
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
        batch.insert(Head::KEY, Head { revision, entries: self.places.len() as u64, journaled }.encode());
        contain_panic(|| {
            self.sled.apply_batch(batch)?;
            self.sync()
        })
    }

    /// sled's flush ends in `sync_file_range`, which saves neither the file's size nor the drive's cache.
    fn sync(&self) -> io::Result<()> {
        self.sled.flush()?;
        self.log.sync_data()
    }

    fn read(&mut self) -> io::Result<Contents> {
        let mut pairs = scan(&self.sled);
        let head = pairs.next().transpose()?.filter(|(key, _)| key == Head::KEY);
        let head = head.and_then(|(_, head)| Head::decode(&head));
        let head = head.ok_or_else(|| damaged("the database has lost its revision"))?;
        let mut entries = Vec::new();
        while let Some((place, entry)) = record::read(&mut pairs)? {
            self.next_slot = place.slot.saturating_add(1);
            self.chunks += u64::from(place.chunks);
            self.places.insert(entry.key.clone(), place);
            entries.push(entry);
        }
        if entries.len() as u64 != head.entries {
            return Err(damaged(format!("the database holds {} of {} entries", entries.len(), head.entries)));
        }
        entries.sort_unstable_by(|a, b| a.key.cmp(&b.key));
        Ok(Contents { snapshot: Snapshot { revision: head.revision, entries }, journaled: head.journaled })
    }

    fn stage(&mut self, key: &Key, row: Option<&Row>, batch: &mut sled::Batch) {
        let Place { slot, chunks: before } = self.places.remove(key).unwrap_or_else(|| self.new_place());
        let mut chunks = 0;
        if let Some(Row { value, revision }) = row {
            for chunk in record::encode(key, value, *revision) {
                batch.insert(record::chunk_key(slot, chunks), chunk);
                chunks += 1;
            }
            self.places.insert(key.clone(), Place { slot, chunks });
        }
        self.chunks = self.chunks + u64::from(chunks) - u64::from(before);
        for surplus in chunks..before {
            batch.remove(record::chunk_key(slot, surplus));
        }
    }

    fn new_place(&mut self) -> Place {
        self.next_slot += 1;
        Place { slot: self.next_slot - 1, chunks: 0 }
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
fn contain_panic<T>(work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    panic::catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err(damaged("sled found its pages inconsistent")))
}
