//! The default store: a sled database and its journal in a folder of their own, behind one writer thread.
//!
//! What was acknowledged survives a kill or a power cut at any moment, start-up included. The contents
//! are read once, when the store opens, and are served from memory from then on.

mod compaction;
mod database;
mod disk;
mod folder;
mod group_commit;
mod journal;
mod record;
mod restore;
mod space;
mod writer;

use std::io;
use std::path::Path;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};

use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::BoxFuture;

use self::disk::Disk;
use self::folder::Folder;
pub(crate) use self::restore::restore;
use self::writer::{Request, Writer};
use crate::{CommitError, Feed, OpenError, Revision, Snapshot, Store, StoreError, Transaction};

/// Dropping the store waits for the commits that are queued, then releases its folder.
pub struct SledStore {
    requests: mpsc::Sender<Request>,
    // Dropped after `requests`, whose closing is what ends the thread.
    _writer: JoinOnDrop,
}

impl SledStore {
    /// Opens the store in `folder`, creating both if need be, and makes the folder private to its owner.
    ///
    /// Blocks while it reads the contents, and for a few seconds if another process holds the folder.
    pub fn open(folder: &Path) -> Result<Self, OpenError> {
        let failed = |cause| OpenError::from_io(folder, cause);
        let (disk, table) = Disk::open(Folder::claim(folder)?).map_err(failed)?;
        let writer = Writer::new(disk, table);
        let (requests, queue) = mpsc::channel();
        let thread = thread::Builder::new().name("store".into()).spawn(move || writer.run(&queue));
        Ok(Self { requests, _writer: JoinOnDrop(Some(thread.map_err(failed)?)) })
    }

    fn request<T: Send + 'static, E: Send + 'static>(
        &self,
        request: impl FnOnce(oneshot::Sender<Result<T, E>>) -> Request,
        closed: E,
    ) -> BoxFuture<'static, Result<T, E>> {
        let (reply, outcome) = oneshot::channel();
        // A writer that has stopped drops the request, and `reply` with it.
        let _ = self.requests.send(request(reply));
        outcome.map(|outcome| outcome.unwrap_or(Err(closed))).boxed()
    }
}

impl Store for SledStore {
    fn commit(&self, transaction: Transaction) -> BoxFuture<'static, Result<Revision, CommitError>> {
        self.request(|reply| Request::Commit(transaction, reply), CommitError::Closed)
    }

    fn subscribe(&self) -> BoxFuture<'static, Result<(Snapshot, Feed), StoreError>> {
        self.request(Request::Subscribe, StoreError::Closed)
    }

    fn is_shared(&self) -> bool {
        false
    }

    fn skip_to(&self, next: Revision) {
        // A writer that has stopped commits nothing more.
        let _ = self.requests.send(Request::SkipTo(next));
    }
}

impl OpenError {
    fn from_io(folder: &Path, cause: io::Error) -> Self {
        let folder = folder.to_owned();
        match cause.kind() {
            io::ErrorKind::WouldBlock => Self::InUse { folder },
            io::ErrorKind::InvalidData => Self::Damaged { folder, fault: cause },
            _ => Self::Io { folder, cause },
        }
    }
}

/// An error that surfaces as [`OpenError::Damaged`], as sled's own reports of corruption do.
fn damaged(fault: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, fault.into())
}

struct JoinOnDrop(Option<JoinHandle<()>>);

impl Drop for JoinOnDrop {
    fn drop(&mut self) {
        // A panic of the thread has been printed already.
        let _ = self.0.take().map(JoinHandle::join);
    }
}
