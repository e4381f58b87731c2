//! Shares the async threads among callers, by measuring how long their futures take to poll.
//!
//! Nothing has to know which requests are costly. A caller whose polls have used up a time slice waits until
//! every other ready task has run. A caller whose single polls are long has them moved off the async threads.

#[cfg(test)]
mod tests;

use std::{
    cell::Cell,
    sync::{
        Arc,
        atomic::{
            AtomicBool, AtomicU64,
            Ordering::{Relaxed, SeqCst},
        },
    },
    task::{Context, Poll, Wake, Waker, ready},
    time::{Duration, Instant},
};

use futures::{FutureExt, future::BoxFuture, task::AtomicWaker};
use rustix::time::{ClockId, clock_gettime};
use tokio::{
    runtime::Handle,
    sync::{Mutex, OwnedSemaphorePermit, Semaphore},
    task::{block_in_place, yield_now},
    time::sleep,
};

/// For each async thread. A request is polled about ten times, and each time may wait a slice for each busy caller.
const SLICE_NANOS: u64 = 1_000_000;
/// A poll that takes longer than this adds its time to the caller's debt. A caller in debt is polled off the
/// async threads.
const LONG_POLL_NANOS: u64 = 2_000_000;
/// What a short poll takes off the debt. It is a few times the cost of changing threads.
const REPAYMENT_NANOS: u64 = 100_000;
const MAX_DEBT_NANOS: u64 = 1_000_000_000;
/// With one async thread there are at most two cores, and the store needs the other. So while others are being
/// served, a caller that has had this long off the async threads pauses for as long.
const OFF_THREAD_PERIOD: Duration = Duration::from_millis(20);

pub struct CpuPool {
    workers: usize,
    /// Those of all callers.
    polls: Arc<AtomicU64>,
    /// One permit for each long poll that may run at a time.
    threads: Arc<Semaphore>,
}

impl CpuPool {
    /// Must be made on a multi-threaded runtime, and used there.
    pub fn new() -> Self {
        let workers = Handle::current().metrics().num_workers();
        Self { workers, polls: Arc::default(), threads: Arc::new(Semaphore::new(2 * workers + 2)) }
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
            throttle: (self.workers == 1 && max_debt > 0).then(|| Throttle::new(self.polls.clone())),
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
    throttle: Option<Throttle>,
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
        if self.throttle.as_ref().is_some_and(Throttle::is_due) {
            sleep(OFF_THREAD_PERIOD).await;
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
        if let Some(throttle) = &self.throttle {
            throttle.record(if was_moved { nanos } else { 0 });
        }
        if !was_moved {
            self.spent.fetch_add(nanos, Relaxed);
        }
    }
}

/// Tells when a caller must pause. See [`OFF_THREAD_PERIOD`].
#[derive(Default)]
struct Throttle {
    all_polls: Arc<AtomicU64>,
    own_polls: AtomicU64,
    /// How many polls the other callers had made when this period began.
    other_polls: AtomicU64,
    off_thread_nanos: AtomicU64,
}

impl Throttle {
    fn new(all_polls: Arc<AtomicU64>) -> Self {
        Self { all_polls, ..Self::default() }
    }

    fn record(&self, off_thread_nanos: u64) {
        self.all_polls.fetch_add(1, Relaxed);
        self.own_polls.fetch_add(1, Relaxed);
        self.off_thread_nanos.fetch_add(off_thread_nanos, Relaxed);
    }

    fn is_due(&self) -> bool {
        if Duration::from_nanos(self.off_thread_nanos.load(Relaxed)) < OFF_THREAD_PERIOD {
            return false;
        }
        self.off_thread_nanos.store(0, Relaxed);
        let others = self.all_polls.load(Relaxed).saturating_sub(self.own_polls.load(Relaxed));
        self.other_polls.swap(others, Relaxed) != others
    }
}

/// Polls one future or stream on a caller's share.
///
/// Once it has returned `Pending`, it must be polled again when woken, or be dropped. Otherwise it keeps its place
/// in line, and the caller's other tasks wait behind it.
pub struct CpuMeter {
    share: Arc<CpuShare>,
    waiting: Option<BoxFuture<'static, Option<ThreadPermits>>>,
    readiness: Arc<Readiness>,
}

/// Whether the work itself has been woken. hyper polls a body whenever its connection stirs, and if such polls
/// joined the line, idle watches would keep waking each other.
struct Readiness {
    is_ready: AtomicBool,
    task: AtomicWaker,
}

impl Wake for Readiness {
    fn wake(self: Arc<Self>) {
        self.is_ready.store(true, SeqCst);
        self.task.wake();
    }
}

impl CpuMeter {
    pub fn new(share: Arc<CpuShare>) -> Self {
        let readiness = Arc::new(Readiness { is_ready: AtomicBool::new(true), task: AtomicWaker::new() });
        Self { share, waiting: None, readiness }
    }

    pub fn poll<T>(
        &mut self,
        context: &mut Context,
        work: &mut dyn FnMut(&mut Context) -> Poll<T>,
    ) -> Poll<T> {
        self.readiness.task.register(context.waker());
        if !self.readiness.is_ready.load(SeqCst) {
            return Poll::Pending;
        }
        let permits = ready!(self.poll_turn(context));
        self.readiness.is_ready.store(false, SeqCst);
        let waker = Waker::from(self.readiness.clone());
        let context = &mut Context::from_waker(&waker);
        let stopwatch = Stopwatch::start();
        let outcome = if permits.is_some() { block_in_place(|| work(context)) } else { work(context) };
        self.share.record(stopwatch.nanos(), permits.is_some());
        self.readiness.is_ready.fetch_or(outcome.is_ready(), SeqCst);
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

/// Times a poll. One that the kernel has preempted must not count as long: each change of threads spreads the heap
/// over one more thread. The thread's CPU clock tells, but takes a system call, so it is read only now and then.
#[derive(Clone, Copy)]
struct Stopwatch {
    start: Instant,
    /// From up to `MAX_READING_AGE` before the start.
    cpu_nanos: u64,
}

impl Stopwatch {
    const MAX_READING_AGE: Duration = Duration::from_micros(250);

    fn start() -> Self {
        thread_local!(static READING: Cell<Option<Stopwatch>> = const { Cell::new(None) });
        let start = Instant::now();
        let recent = READING.get().filter(|reading| start - reading.start < Self::MAX_READING_AGE);
        let reading = recent.unwrap_or_else(|| Self { start, cpu_nanos: thread_cpu_nanos() });
        READING.set(Some(reading));
        Self { start, ..reading }
    }

    fn nanos(self) -> u64 {
        let elapsed = self.start.elapsed().as_nanos() as u64;
        if elapsed > LONG_POLL_NANOS { elapsed.min(thread_cpu_nanos() - self.cpu_nanos) } else { elapsed }
    }
}

fn thread_cpu_nanos() -> u64 {
    Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default().as_nanos() as u64
}
