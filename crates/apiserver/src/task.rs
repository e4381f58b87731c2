//! What follows a request into the tasks that it spawns, such as a write that outlives its caller.

use std::{
    future::poll_fn,
    sync::{Arc, OnceLock},
};

use futures::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use tokio::task::JoinHandle;

use crate::cpu::{CpuMeter, CpuShare};

tokio::task_local! {
    static CURRENT: Arc<RequestContext>;
}

/// Collects a request's annotations for the audit log.
pub type AnnotationSink = Arc<Mutex<Vec<(&'static str, String)>>>;

pub struct RequestContext {
    cpu: Option<Arc<CpuShare>>,
    annotations: Option<AnnotationSink>,
    held: OnceLock<Box<dyn Send + Sync>>,
}

impl RequestContext {
    pub fn new(cpu: Option<Arc<CpuShare>>, annotations: Option<AnnotationSink>) -> Arc<Self> {
        Arc::new(Self { cpu, annotations, held: OnceLock::new() })
    }

    /// Keeps the request's `permits` until its last task has ended, so that hanging up does not free them.
    pub fn hold(&self, permits: Box<dyn Send + Sync>) {
        self.held.get_or_init(|| permits);
    }

    pub async fn run<T>(self: Arc<Self>, mut work: BoxFuture<'_, T>) -> T {
        let mut meter = self.cpu.clone().map(CpuMeter::new);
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

/// Adds an annotation to the current request's line in the audit log, if it has one.
pub fn annotate(key: &'static str, value: &str) {
    if let Ok(Some(sink)) = CURRENT.try_with(|context| context.annotations.clone()) {
        sink.lock().push((key, value.to_owned()));
    }
}
