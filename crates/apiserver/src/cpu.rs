//! Shares the async threads among callers, by measuring how long their futures take to poll.
//!
//! Nothing has to know which requests are costly. A caller whose polls have used up a time slice waits until
//! every other ready task has run. A caller whose single polls are long has them moved off the async threads.

mod meter;
mod stopwatch;
#[cfg(test)]
mod tests;

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use tokio::{
    runtime::Handle,
    sync::{Mutex, OwnedSemaphorePermit, Semaphore},
    task::yield_now,
};

pub use self::meter::CpuMeter;

/// For each async thread. A request is polled about ten times, and each time may wait a slice for each busy caller.
const SLICE_NANOS: u64 = 1_000_000;
/// A poll that takes longer than this adds its time to the caller's debt. A caller in debt is polled off the
/// async threads.
const LONG_POLL_NANOS: u64 = 2_000_000;
/// What a short poll takes off the debt. It is a few times the cost of changing threads.
const REPAYMENT_NANOS: u64 = 100_000;
const MAX_DEBT_NANOS: u64 = 1_000_000_000;

pub struct CpuPool {
    workers: usize,
    /// One permit for each long poll that may run at a time.
    threads: Arc<Semaphore>,
}

impl CpuPool {
    /// Must be made on a multi-threaded runtime, and used there.
    pub fn new() -> Self {
        let workers = Handle::current().metrics().num_workers();
        Self { workers, threads: Arc::new(Semaphore::new(2 * workers + 2)) }
    }

    pub fn share(&self) -> Arc<CpuShare> {
        self.share_with(MAX_DEBT_NANOS)
    }

    /// For the control plane, whose work comes in small pieces. It takes turns, but never changes threads.
    pub fn trusted_share(&self) -> Arc<CpuShare> {
        self.share_with(0)
    }

    fn share_with(&self, max_debt: u64) -> Arc<CpuShare> {
        Arc::new(CpuShare {
            max_debt,
            slice: SLICE_NANOS * self.workers as u64,
            spent: AtomicU64::new(0),
            debt: AtomicU64::new(0),
            line: Mutex::new(()),
            own_threads: Arc::new(Semaphore::new(self.workers.div_ceil(2))),
            all_threads: self.threads.clone(),
        })
    }
}

/// One caller's use of the CPU. Times are in nanoseconds.
pub struct CpuShare {
    slice: u64,
    max_debt: u64,
    /// Of the current slice.
    spent: AtomicU64,
    debt: AtomicU64,
    /// Held by the first of the caller's waiting tasks. The others queue for it in order.
    line: Mutex<()>,
    own_threads: Arc<Semaphore>,
    all_threads: Arc<Semaphore>,
}

/// The right to poll once off the async threads.
type ThreadPermits = [OwnedSemaphorePermit; 2];

impl CpuShare {
    /// Moves the next polls off the async threads, for work that is known to be long.
    pub async fn expect_long_poll(&self) {
        self.debt.fetch_max(LONG_POLL_NANOS.min(self.max_debt), Relaxed);
        yield_now().await;
    }

    /// Counts the encryption and sending of an answer, which happen outside any metered poll.
    pub fn charge_for_sending(&self, bytes: usize) {
        // About a nanosecond for each byte.
        self.spent.fetch_add(bytes as u64, Relaxed);
    }

    fn may_run_at_once(&self) -> bool {
        self.spent.load(Relaxed) < self.slice && self.debt.load(Relaxed) == 0 && self.line.try_lock().is_ok()
    }

    async fn wait_for_turn(self: Arc<Self>) -> Option<ThreadPermits> {
        let _first = self.line.lock().await;
        if self.spent.load(Relaxed) >= self.slice {
            // tokio resumes this task after it has polled for I/O and run the tasks that were ready.
            yield_now().await;
            self.spent.store(0, Relaxed);
        }
        if self.debt.load(Relaxed) == 0 {
            return None;
        }
        let own = self.own_threads.clone().acquire_owned().await.ok()?;
        Some([own, self.all_threads.clone().acquire_owned().await.ok()?])
    }

    fn record(&self, nanos: u64, was_moved: bool) {
        if nanos > LONG_POLL_NANOS {
            self.debt.update(Relaxed, Relaxed, |debt| (debt + nanos).min(self.max_debt));
        } else if was_moved {
            self.debt.update(Relaxed, Relaxed, |debt| debt.saturating_sub(REPAYMENT_NANOS));
        }
        if !was_moved {
            self.spent.fetch_add(nanos, Relaxed);
        }
    }
}
