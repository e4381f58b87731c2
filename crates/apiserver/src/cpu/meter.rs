//! Polls a future or a stream when its caller's share allows, and charges the time to that share.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{Context, Poll, Wake, Waker, ready},
};

use futures::{FutureExt, future::BoxFuture, task::AtomicWaker};
use tokio::task::block_in_place;

use super::{CpuShare, ThreadPermits, stopwatch::Stopwatch};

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

    pub(super) fn poll_turn(&mut self, context: &mut Context) -> Poll<Option<ThreadPermits>> {
        if self.waiting.is_none() && self.share.may_run_at_once() {
            return Poll::Ready(None);
        }
        let waiting = self.waiting.get_or_insert_with(|| self.share.clone().wait_for_turn().boxed());
        let permits = ready!(waiting.poll_unpin(context));
        self.waiting = None;
        Poll::Ready(permits)
    }
}
