//! What follows a request into the tasks that it spawns, such as a write that outlives its caller.

use std::{
    future::poll_fn,
    sync::{Arc, OnceLock},
};

use futures::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    task::JoinHandle,
};

use crate::cpu::{CpuMeter, CpuShare};

tokio::task_local! {
    static CURRENT: Arc<RequestContext>;
}

/// Collects a request's annotations for the audit log.
pub type AnnotationSink = Arc<Mutex<Vec<(String, String)>>>;

/// A store takes commits in order, so this much of each other caller's is what a commit may find ahead of it. It is
/// also enough for fifty pods to share a flush.
const MAX_COMMIT_BYTES_IN_FLIGHT: usize = 256 << 10;

/// What all the requests of one caller take turns at.
#[derive(Clone)]
pub struct Share {
    pub cpu: Option<Arc<CpuShare>>,
    commit_bytes: Arc<Semaphore>,
}

impl Share {
    pub fn new(cpu: Option<Arc<CpuShare>>) -> Self {
        Self { cpu, commit_bytes: Arc::new(Semaphore::new(MAX_COMMIT_BYTES_IN_FLIGHT)) }
    }
}

pub struct RequestContext {
    share: Share,
    annotations: Option<AnnotationSink>,
    held: OnceLock<Box<dyn Send + Sync>>,
}

impl RequestContext {
    pub fn new(share: &Share, annotations: Option<AnnotationSink>) -> Arc<Self> {
        Arc::new(Self { share: share.clone(), annotations, held: OnceLock::new() })
    }

    /// Keeps the request's `permits` until its last task has ended, so that hanging up does not free them.
    pub fn hold(&self, permits: Box<dyn Send + Sync>) {
        self.held.get_or_init(|| permits);
    }

    pub async fn run<T>(self: Arc<Self>, mut work: BoxFuture<'_, T>) -> T {
        let mut meter = self.share.cpu.clone().map(CpuMeter::new);
        let metered = poll_fn(|context| match &mut meter {
            Some(meter) => meter.poll(context, &mut |context| work.poll_unpin(context)),
            None => work.poll_unpin(context),
        });
        CURRENT.scope(self, metered).await
    }
}

/// As `tokio::spawn`, but `work` stays part of the current request, if there is one.
pub fn spawn<T: Send + 'static>(work: BoxFuture<'static, T>) -> JoinHandle<T> {
    match CURRENT.try_with(Arc::clone) {
        Ok(context) => tokio::spawn(context.run(work)),
        Err(_) => tokio::spawn(work),
    }
}

/// Waits until the current request's caller, if there is one, may send the store a commit of this size.
pub async fn turn_to_commit(bytes: usize) -> Option<OwnedSemaphorePermit> {
    let budget = CURRENT.try_with(|context| context.share.commit_bytes.clone()).ok()?;
    budget.acquire_many_owned(bytes.min(MAX_COMMIT_BYTES_IN_FLIGHT) as u32).await.ok()
}

/// Adds an annotation to the current request's line in the audit log, if it has one.
pub fn annotate(key: &str, value: &str) {
    if let Ok(Some(sink)) = CURRENT.try_with(|context| context.annotations.clone()) {
        sink.lock().push((key.to_owned(), value.to_owned()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_callers_commits_wait_for_its_own_and_for_nobody_elses() {
        let turn = |share, bytes| RequestContext::new(share, None).run(turn_to_commit(bytes).boxed());
        let (busy, quiet) = (Share::new(None), Share::new(None));
        let large = turn(&busy, 2 * MAX_COMMIT_BYTES_IN_FLIGHT).await;
        assert!(turn(&busy, 1).now_or_never().is_none());
        assert!(turn(&quiet, 1).now_or_never().is_some());
        drop(large);
        assert!(turn(&busy, 1).now_or_never().is_some());
    }
}
