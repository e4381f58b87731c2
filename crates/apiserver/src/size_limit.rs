//! Refuses the commits that would take the store past its size limit, whichever store it is.
//!
//! What keeps a cluster alive, or lets its users make room, goes on when the store is full:
//!
//! | Write | On a full store |
//! |---|---|
//! | Whatever frees at least as much as it adds | Taken |
//! | A deletion mark, the removal of a finalizer, a node's status, a Lease's renewal, a term, credentials and their revocation | Taken. Each can add only so much to what exists |
//! | Any other small update, such as a pod's status, and a new small Lease | Taken from a reserve, until that is used up |
//! | The rest | Refused |

mod machine;

use std::sync::Arc;

use bytes::Bytes;
use flyball_api::{ResourceId, Revision, well_known::namespaces};
use flyball_store::{CommitError, Feed, Priority, Snapshot, Store, StoreError, Transaction, Write};
use futures::future::{self, BoxFuture, FutureExt};
use parking_lot::Mutex;

pub use self::machine::{default_size_limit, max_body_bytes};
use crate::cache::{Usage, memory_of};
use crate::registry::{LEASES, NODES};
use crate::{Cache, Stored, layout};

/// The reserve is the limit divided by this.
const RESERVE_DIVISOR: usize = 16;
/// More than a pod's first status adds.
const MAX_SMALL_GROWTH: usize = 4 << 10;
/// Twice a Lease with its `managedFields`.
const MAX_LEASE_BYTES: usize = 2 << 10;
/// Well above a node that lists its images and volumes.
const MAX_NODE_BYTES: usize = 256 << 10;
/// Where the daemons and the nodes have their Leases.
const SYSTEM_LEASE_NAMESPACES: [&str; 2] = [namespaces::SYSTEM, namespaces::NODE_LEASE];

/// A store that enforces the limit that is set on its cache.
pub struct SizeLimited {
    store: Arc<dyn Store>,
    cache: Cache,
    uncached: Arc<Mutex<Uncached>>,
}

/// What the cache's usage does not tell.
#[derive(Default)]
struct Uncached {
    /// What the commits that are under way add.
    in_flight: usize,
    /// What the reserve has given since the store was last within its limit. It is counted by itself, since
    /// a store may be any amount over a limit that has been lowered.
    reserve_used: usize,
}

/// Counts a commit as in flight until it is dropped.
struct Reservation {
    uncached: Arc<Mutex<Uncached>>,
    bytes: usize,
}

/// What becomes of a write that adds to a full store.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum WhenFull {
    Refuse,
    UseReserve,
    Accept,
}

impl SizeLimited {
    pub fn wrap(store: Arc<dyn Store>, cache: Cache) -> Arc<dyn Store> {
        Arc::new(Self { store, cache, uncached: Arc::default() })
    }

    fn reserve(&self, writes: &[Write]) -> Result<Reservation, CommitError> {
        let mut uncached = self.uncached.lock();
        let mut before = self.cache.usage();
        before.objects += uncached.in_flight;
        let mut bytes: usize = writes.iter().filter_map(|it| Some(memory_of(it.key(), it.value()?))).sum();
        // Far from the limit, nobody needs to know what the writes replace.
        if before.charged() + bytes <= before.limit.0 {
            uncached.reserve_used = 0;
        } else {
            let (after, when_full) = self.judge(writes, before);
            bytes = after.charged().saturating_sub(before.charged());
            match when_full {
                _ if bytes == 0 || after.is_within_limit() => {}
                WhenFull::Accept => {}
                WhenFull::UseReserve if uncached.reserve_used + bytes <= before.limit.0 / RESERVE_DIVISOR => {
                    uncached.reserve_used += bytes;
                }
                WhenFull::UseReserve | WhenFull::Refuse => return Err(store_is_full(before)),
            }
        }
        uncached.in_flight += bytes;
        Ok(Reservation { uncached: self.uncached.clone(), bytes })
    }

    /// The usage after `writes`, and the strictest verdict on any of them that adds to it.
    fn judge(&self, writes: &[Write], mut usage: Usage) -> (Usage, WhenFull) {
        let mut strictest = WhenFull::Accept;
        for write in writes {
            let (key, charged) = (write.key(), usage.charged());
            let when_full = if let Some((resource, name)) = layout::parse_object(key) {
                let old = self.cache.stored(&resource, &name);
                let decode =
                    |value: &Bytes| Stored::decode(&resource, name, value.clone(), Revision::ZERO).ok();
                let new = write.value().and_then(decode);
                usage.replace_object(key, old.as_deref(), new.as_ref());
                new.map_or(WhenFull::Refuse, |new| when_full(&resource, old.as_deref(), &new))
            } else {
                usage.replace_hidden(key, self.cache.hidden(key).as_ref().map(|it| &it.value), write.value());
                WhenFull::Refuse
            };
            if usage.charged() > charged && priority_of(write) == Priority::Normal {
                strictest = strictest.min(when_full);
            }
        }
        (usage, strictest)
    }
}

impl Store for SizeLimited {
    fn commit(&self, mut transaction: Transaction) -> BoxFuture<'static, Result<u64, CommitError>> {
        let reservation = match self.reserve(&transaction.writes) {
            Ok(reservation) => reservation,
            Err(refusal) => return future::err(refusal).boxed(),
        };
        transaction.priority = transaction.writes.iter().map(priority_of).min().unwrap_or_default();
        self.store.commit(transaction).inspect(|_| drop(reservation)).boxed()
    }

    fn subscribe(&self) -> BoxFuture<'static, Result<(Snapshot, Feed), StoreError>> {
        self.store.subscribe()
    }

    fn is_shared(&self) -> bool {
        self.store.is_shared()
    }

    fn skip_to(&self, next: u64) {
        self.store.skip_to(next);
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.uncached.lock().in_flight -= self.bytes;
    }
}

/// A write above the normal priority goes on when memory or the disk is full, even if it adds a key.
fn priority_of(write: &Write) -> Priority {
    let key = write.key();
    if key.starts_with(layout::REVOCATIONS) || key.starts_with(layout::ISSUED) {
        return Priority::Critical;
    }
    let is_high = write.value().is_none_or(|value| match layout::parse_object(key) {
        // These are small. Most are written together with an object, which is judged for itself.
        None => !key.starts_with(layout::HISTORY),
        Some((resource, name)) => {
            resource == LEASES
                && value.len() <= MAX_LEASE_BYTES
                && SYSTEM_LEASE_NAMESPACES.contains(&name.namespace.as_str())
        }
    });
    if is_high { Priority::High } else { Priority::Normal }
}

fn when_full(resource: &ResourceId, old: Option<&Stored>, new: &Stored) -> WhenFull {
    let is_small_lease = *resource == LEASES && new.size() <= MAX_LEASE_BYTES;
    let Some(old) = old else { return if is_small_lease { WhenFull::UseReserve } else { WhenFull::Refuse } };
    if is_small_lease || (*resource == NODES && new.size() <= MAX_NODE_BYTES) {
        WhenFull::Accept
    } else if new.size() > old.size() + MAX_SMALL_GROWTH {
        WhenFull::Refuse
    } else if new.is_deleting && (!old.is_deleting || finalizers(new) < finalizers(old)) {
        WhenFull::Accept
    } else {
        WhenFull::UseReserve
    }
}

/// A namespace has some in its spec.
fn finalizers(object: &Stored) -> usize {
    let count = |path| object.field(path)?.as_array().map(Vec::len);
    ["metadata.finalizers", "spec.finalizers"].into_iter().filter_map(count).sum()
}

fn store_is_full(usage: Usage) -> CommitError {
    CommitError::OverQuota(format!(
        "objects take {} MiB of memory, and the rest of its size limit of {} MiB is for the history and the \
         watch cache; delete some objects, or raise the API server's --store-mib",
        usage.objects >> 20,
        usage.limit.0 >> 20,
    ))
}
