//! Counts the commits that revoke credentials, so that open streams need not look at any other commit.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use tokio::sync::Notify;

/// Revocations that were loaded count as one, so at zero there is none to look up.
#[derive(Default)]
pub struct RevocationCounter {
    count: AtomicU64,
    incremented: Notify,
}

impl RevocationCounter {
    pub(super) fn increment(&self) {
        self.count.fetch_add(1, SeqCst);
        self.incremented.notify_waiters();
    }

    pub fn get(&self) -> u64 {
        self.count.load(SeqCst)
    }

    pub async fn moves_from(&self, count: u64) {
        let incremented = self.incremented.notified();
        if self.get() == count {
            incremented.await;
        }
    }
}
