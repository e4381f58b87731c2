//! A store that forgets everything when dropped.

use futures::FutureExt;
use futures::future::{self, BoxFuture};
use parking_lot::Mutex;

use crate::feed::Subscribers;
use crate::table::Table;
use crate::{CommitError, Feed, Revision, Snapshot, Store, StoreError, Transaction};

/// Does all its work inside the call, with no thread, clock or randomness, so a simulation that uses
/// it replays exactly.
#[derive(Default)]
pub struct MemoryStore(Mutex<State>);

#[derive(Default)]
struct State {
    table: Table,
    subscribers: Subscribers,
}

impl MemoryStore {
    pub fn new() -> Self {
        Self::default()
    }
}

/// A copy of another store, with the same revisions.
impl From<Snapshot> for MemoryStore {
    fn from(snapshot: Snapshot) -> Self {
        Self(Mutex::new(State { table: snapshot.into(), subscribers: Subscribers::default() }))
    }
}

impl Store for MemoryStore {
    fn commit(&self, transaction: Transaction) -> BoxFuture<'static, Result<Revision, CommitError>> {
        future::ready(self.0.lock().commit(transaction)).boxed()
    }

    fn subscribe(&self) -> BoxFuture<'static, Result<(Snapshot, Feed), StoreError>> {
        let mut state = self.0.lock();
        future::ok((state.table.snapshot(), state.subscribers.add())).boxed()
    }

    fn skip_to(&self, next: Revision) {
        self.0.lock().table.skip_to(next);
    }
}

impl State {
    fn commit(&mut self, transaction: Transaction) -> Result<Revision, CommitError> {
        if let Some(commit) = self.table.prepare(transaction)? {
            self.table.apply(&commit);
            self.subscribers.publish(Ok(commit));
        }
        Ok(self.table.revision())
    }
}
