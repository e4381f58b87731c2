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

use flyball_api::{ApiError, Revision};
use flyball_client::Client;
use futures::{StreamExt, stream::BoxStream};

pub use self::interests::Interests;
pub(crate) use self::interests::log_unreadable;
use self::updates::{Update, Updates};
use crate::{AnyChange, Snapshot};

/// Keeps a [`Snapshot`] current from one watch, which it resumes or replaces when it breaks.
///
/// An object that does not decode as its type is logged, and listers skip it.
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
    client: Client,
    interests: Interests,
    updates: BoxStream<'static, Update>,
    snapshot: Snapshot,
    has_relisted: bool,
}

impl Informer {
    /// Nothing is sent before the first call of [`next`](Self::next).
    pub fn new(client: &Client, interests: Interests) -> Self {
        let snapshot = Snapshot::default();
        snapshot.declare(Some(interests.declared()));
        let updates = Updates::new(client.clone(), interests.clone()).into_stream();
        Self { client: client.clone(), interests, updates, snapshot, has_relisted: false }
    }

    /// Empty, and at revision zero, until [`next`](Self::next) has returned once.
    pub fn snapshot(&self) -> &Snapshot {
        &self.snapshot
    }

    /// Whether the last call of [`next`](Self::next) replaced the whole snapshot. The new one may lack writes that
    /// were answered earlier, if the store has been put back.
    #[doc(hidden)]
    pub fn has_relisted(&self) -> bool {
        self.has_relisted
    }

    /// Waits until the snapshot has moved on, and says what changed, which may be nothing.
    /// Cancelling it loses nothing.
    pub async fn next(&mut self) -> Vec<AnyChange> {
        let update = self.updates.next().await.expect("the stream of updates never ends");
        self.apply(update)
    }

    /// Waits until the snapshot shows the commit at `revision`, which is recent. The changes are not reported.
    ///
    /// A higher revision does not prove that: the snapshot may be from before the store was restored to an earlier
    /// state. So the watch is then resumed on a new call, which the server refuses for such a snapshot.
    pub(crate) async fn catch_up(&mut self, revision: Revision) -> Result<(), ApiError> {
        while self.snapshot.revision < revision {
            self.next().await;
        }
        if self.snapshot.revision > revision {
            let updates = Updates::new(self.client.clone(), self.interests.clone());
            self.updates = updates.resumed_after(self.snapshot.revision).await?.into_stream();
        }
        Ok(())
    }

    fn apply(&mut self, update: Update) -> Vec<AnyChange> {
        self.has_relisted = matches!(update, Update::Relist(_));
        match update {
            Update::Relist(snapshot) => {
                let earlier = mem::replace(&mut self.snapshot, snapshot);
                self.snapshot.declare(earlier.declare(None));
                self.snapshot.changes_since(&earlier, self.interests.resyncs)
            }
            Update::Delta(delta) => delta.apply_to(&mut self.snapshot),
        }
    }
}
