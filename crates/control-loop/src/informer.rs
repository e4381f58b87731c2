//! Keeps a [`Snapshot`] current from one watch.
//!
//! The snapshot moves from one whole revision to another, and never backwards unless the store itself has.
//! A broken watch is resumed; when that is no longer possible, a new snapshot is swapped in and reported as
//! the difference from the old one, so no deletion is missed.

mod interests;
#[cfg(test)]
mod tests;
mod updates;

use std::mem;

use flyball_client::Client;
use futures::{StreamExt, stream::BoxStream};

pub use self::interests::Interests;
pub(crate) use self::interests::log_unreadable;
use self::updates::{Update, Updates};
use crate::{AnyChange, Snapshot};

/// Keeps a [`Snapshot`] current from one watch, which it resumes or replaces when it breaks.
///
/// An object that does not decode as its type is logged, and listers pass over it.
///
/// ```no_run
/// # use flyball_control_loop::{kinds::PodView, *};
/// # async fn count() -> Result<(), Box<dyn std::error::Error>> {
/// let mut interests = Interests::default();
/// interests.select::<PodView>(|pods| pods.namespace("shop").labels("tier=web"));
/// let mut informer = Informer::new(&connect()?, interests);
/// loop {
///     informer.next().await;
///     println!("{} are ready", informer.snapshot().all::<PodView>().filter(|pod| pod.is_ready()).count());
/// }
/// # }
/// ```
pub struct Informer {
    updates: BoxStream<'static, Update>,
    snapshot: Snapshot,
    resyncs: bool,
    has_relisted: bool,
}

impl Informer {
    /// Nothing is sent before the first call of [`next`](Self::next).
    pub fn new(client: &Client, interests: Interests) -> Self {
        let snapshot = Snapshot::default();
        snapshot.declare(Some(interests.declared()));
        let resyncs = interests.resyncs;
        Self {
            updates: Updates::new(client.clone(), interests).into_stream(),
            snapshot,
            resyncs,
            has_relisted: false,
        }
    }

    /// Empty, and at revision zero, until [`next`](Self::next) has returned once.
    pub fn snapshot(&self) -> &Snapshot {
        &self.snapshot
    }

    /// Whether the last call of [`next`](Self::next) replaced the whole snapshot. The new one may lack writes that
    /// were answered earlier, if the store has been put back.
    pub fn has_relisted(&self) -> bool {
        self.has_relisted
    }

    /// Waits until the snapshot has moved on, and says what changed, which may be nothing.
    /// Cancelling it loses nothing.
    pub async fn next(&mut self) -> Vec<AnyChange> {
        let update = self.updates.next().await.expect("the stream of updates never ends");
        self.has_relisted = matches!(update, Update::Whole(_));
        match update {
            Update::Whole(snapshot) => {
                let earlier = mem::replace(&mut self.snapshot, snapshot);
                self.snapshot.declare(earlier.declare(None));
                let mut changes = self.snapshot.changes_since(&earlier);
                if self.resyncs && !earlier.revision().is_zero() {
                    changes.extend(self.snapshot.changes_since(&Snapshot::default()));
                }
                changes
            }
            Update::Step(step) => step.apply_to(&mut self.snapshot),
        }
    }
}
