//! Conditional commits and an ordered change feed, over opaque keys and values.
//!
//! Every [`Store`] promises that:
//!
//! - A commit is atomic, and takes one revision however many keys it writes. Revisions only rise.
//! - A commit is judged against a state that holds every commit acknowledged before it was called.
//! - Nothing is seen before it is durable: not in a feed, a snapshot, an acknowledgement or a conflict.
//! - A feed carries every commit after its snapshot, in order and once, and so reaches every
//!   revision that the store reports.
//!
//! The stores in memory and on sled also prepare commits in the order of the calls, and feed each before
//! they acknowledge it. On etcd, commits that overlap may be judged in either order.

mod error;
mod etcd_store;
mod feed;
mod location;
mod memory;
mod restore;
mod sled_store;
mod table;
mod transaction;

use futures::future::BoxFuture;

pub use error::{CommitError, OpenError, StoreError};
pub use etcd_store::{EtcdConfig, EtcdStore};
pub use feed::{Commit, Entry, Feed, Snapshot};
pub use location::Location;
pub use memory::MemoryStore;
pub use restore::{Existing, Image, Renumbering, RestoreError};
pub use sled_store::SledStore;
pub use transaction::{
    Condition, Expected, MAX_KEY_BYTES, MAX_TRANSACTION_BYTES, MAX_VALUE_BYTES, Priority, Transaction, Write,
};

/// A point in a store's history. A new store is at 1, since clients of the API read 0 as "any".
pub type Revision = u64;

/// The most that a store may skip to. Clients read revisions as signed numbers, and it needs room to count on.
pub const MAX_REVISION: Revision = 1 << 62;

/// The name of a value. Stores give it no meaning.
pub type Key = std::sync::Arc<str>;

/// The durable state of a cluster.
pub trait Store: Send + Sync + 'static {
    /// Queues `transaction` before returning. The future only reports the outcome: commits made one
    /// after another share a flush, and dropping the future neither cancels nor delays anything.
    ///
    /// A transaction that changes nothing (it has no writes, or deletes only absent keys) takes no
    /// revision and is not fed. It returns the revision at which its conditions held.
    fn commit(&self, transaction: Transaction) -> BoxFuture<'static, Result<Revision, CommitError>>;

    /// Returns all that the store holds, and the feed of every later commit.
    fn subscribe(&self) -> BoxFuture<'static, Result<(Snapshot, Feed), StoreError>>;

    /// Whether others may commit too. If so, only an empty transaction tells the latest revision.
    fn is_shared(&self) -> bool {
        true
    }

    /// Has the next commit take the revision `next`, unless it would take a higher one. This writes nothing.
    /// A shared store ignores it: see [`Location::open_with`].
    fn skip_to(&self, _next: Revision) {}
}
