//! Copying the store, and putting the copy back while the daemons run on.

use std::{sync::Arc, time::Duration};

use fastrand::Rng;
use flyball_store::{Feed, MemoryStore, Snapshot, Store};
use futures::FutureExt;
use tokio::time::sleep;

use super::{Fault, World};

impl World {
    /// Whether the store is like a data folder. Putting a shared one back takes code that only etcd has.
    pub fn has_private_store(&self) -> bool {
        self.servers.len() == 1
    }

    /// Waits until the API server is up, and so neither stopped nor halfway through a start.
    pub async fn server_up(&self) {
        while self.servers[0].running().is_none() {
            sleep(Duration::from_millis(5)).await;
        }
    }

    /// A copy of the stopped server's folder, or a snapshot of the running one's disk.
    pub fn copy_store(&self) -> Snapshot {
        let (snapshot, _) = subscribe(&**self.store.lock());
        self.journal.note(format_args!("the store is copied at #{}", snapshot.revision));
        if self.draw(Rng::bool) {
            self.servers[0].crash(self.fault_duration(10..1_000));
        }
        snapshot
    }

    /// Returns the feed of the commits that follow `copy` from now on.
    pub fn put_back(&self, copy: Snapshot) -> Feed {
        let (server, downtime) = (&self.servers[0], self.fault_duration(10..3_000));
        self.journal.fault(Fault::StorePutBack, format_args!("to #{}, after {downtime:?}", copy.revision));
        server.crash(downtime);
        // The machine may have been put back whole, its high-water mark too, and may boot with a wrong clock.
        if self.draw(Rng::bool) {
            server.set_mark(subscribe(&**self.store.lock()).0.revision);
        } else if self.draw(Rng::bool) {
            self.jump(server);
        }
        let store = Arc::new(MemoryStore::from(copy));
        *self.store.lock() = store.clone();
        subscribe(&*store).1
    }
}

fn subscribe(store: &dyn Store) -> (Snapshot, Feed) {
    store.subscribe().now_or_never().and_then(Result::ok).expect("a store in memory answers at once")
}
