//! Shares the async threads among callers, by measuring how long their futures take to poll.
//!
//! Nothing has to know which requests are costly. A caller whose polls have used up a time slice waits until
//! every other ready task has run. A caller whose single polls are long has them moved off the async threads.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
    time::Instant,
};

use futures::{FutureExt, future::BoxFuture};
use tokio::{
    runtime::Handle,
    sync::{Mutex, OwnedSemaphorePermit, Semaphore},
    task::{block_in_place, yield_now},
};

/// For each async thread. A request is polled about ten times, and each time may wait a slice for each busy caller.
const SLICE_NANOS: u64 = 1_000_000;
/// A poll that takes longer than this adds its time to the caller's debt. A caller in debt is polled off the
/// async threads.
const LONG_POLL_NANOS: u64 = 2_000_000;
/// What a short poll takes off the debt. It is a few times the cost of changing threads, so a poll that was long
/// only because the kernel preempted it costs little afterwards.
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
        Arc::new(CpuShare {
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
        self.debt.fetch_max(LONG_POLL_NANOS, Relaxed);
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
            self.debt.update(Relaxed, Relaxed, |debt| (debt + nanos).min(MAX_DEBT_NANOS));
        } else if was_moved {
            self.debt.update(Relaxed, Relaxed, |debt| debt.saturating_sub(REPAYMENT_NANOS));
        }
        if !was_moved {
            self.spent.fetch_add(nanos, Relaxed);
        }
    }
}

/// Polls one future or stream on a caller's share.
///
/// Once it has returned `Pending`, it must be polled again when woken, or be dropped. Otherwise it keeps its place
/// in line, and the caller's other tasks wait behind it.
pub struct CpuMeter {
    share: Arc<CpuShare>,
    waiting: Option<BoxFuture<'static, Option<ThreadPermits>>>,
}

impl CpuMeter {
    pub fn new(share: Arc<CpuShare>) -> Self {
        Self { share, waiting: None }
    }

    pub fn poll<T>(
        &mut self,
        context: &mut Context,
        work: &mut dyn FnMut(&mut Context) -> Poll<T>,
    ) -> Poll<T> {
        let permits = ready!(self.poll_turn(context));
        let start = Instant::now();
        let outcome = if permits.is_some() { block_in_place(|| work(context)) } else { work(context) };
        self.share.record(start.elapsed().as_nanos() as u64, permits.is_some());
        outcome
    }

    fn poll_turn(&mut self, context: &mut Context) -> Poll<Option<ThreadPermits>> {
        if self.waiting.is_none() && self.share.may_run_at_once() {
            return Poll::Ready(None);
        }
        let waiting = self.waiting.get_or_insert_with(|| self.share.clone().wait_for_turn().boxed());
        let permits = ready!(waiting.poll_unpin(context));
        self.waiting = None;
        Poll::Ready(permits)
    }
}

#[cfg(test)]
mod tests {
    use std::{future::poll_fn, sync::mpsc, time::Duration};

    use super::*;

    async fn run_once<T>(share: Arc<CpuShare>, mut work: impl FnMut() -> T) -> T {
        let mut meter = CpuMeter::new(share);
        poll_fn(|context| meter.poll(context, &mut |_| Poll::Ready(work()))).await
    }

    #[tokio::test(flavor = "multi_thread", worker_threads = 1)]
    async fn after_a_long_poll_the_next_leaves_the_only_async_thread_free() {
        let share = CpuPool::new().share();
        run_once(share.clone(), || std::thread::sleep(Duration::from_nanos(2 * LONG_POLL_NANOS))).await;
        let blocked = tokio::spawn(run_once(share, || {
            let (sender, receiver) = mpsc::channel();
            tokio::spawn(async move { sender.send(()) });
            receiver.recv_timeout(Duration::from_secs(60))
        }));
        assert_eq!(blocked.await.unwrap(), Ok(()));
    }

    #[tokio::test]
    async fn a_caller_that_has_used_its_slice_goes_after_the_others() {
        let (pool, (order, polled)) = (CpuPool::new(), mpsc::channel());
        let (busy, quiet) = (pool.share(), pool.share());
        busy.charge_for_sending(SLICE_NANOS as usize);
        let tasks = [("busy", &busy), ("busy", &busy), ("quiet", &quiet)].map(|(name, share)| {
            let (order, mut meter) = (order.clone(), CpuMeter::new(share.clone()));
            tokio::spawn(async move {
                poll_fn(|context| meter.poll_turn(context)).await;
                order.send(name).unwrap();
            })
        });
        futures::future::try_join_all(tasks).await.unwrap();
        assert_eq!(Vec::from_iter(polled.try_iter()), ["quiet", "busy", "busy"]);
    }

    #[tokio::test]
    async fn short_polls_pay_off_a_debt() {
        let share = CpuPool::new().share();
        share.record(10 * LONG_POLL_NANOS, false);
        for _ in 0..10 * LONG_POLL_NANOS / REPAYMENT_NANOS {
            assert_ne!(share.debt.load(Relaxed), 0);
            share.record(1, true);
        }
        assert_eq!(share.debt.load(Relaxed), 0);
    }
}
