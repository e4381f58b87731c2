//! Writes a pod's status whenever the stored one differs from what is observed.
//!
//! One write is in flight at a time, and it names the revision that it was planned on, so it never
//! undoes a condition that someone else has just set.

use std::{sync::Arc, time::Duration};

use flyball_api::{ApiError, Revision};
use flyball_node::{
    client::WRITE_RETRY,
    clock::Now,
    pod::{Pod, PodStatus},
};
use serde_json::json;
use tokio::time::Instant;
use tracing::warn;

use super::{Outcome, Worker};
use crate::plan::{self, Volumes};

/// A start that takes no longer than this is reported in one write, not step by step.
const STATUS_DELAY: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct StatusReporter {
    is_writing: bool,
    held_until: Option<Instant>,
    failures: u32,
    /// After a failure: when to try again, unless the pod has moved on from this revision.
    retry: Option<(Revision, Instant)>,
    /// A status whose write changed nothing, because the API server dropped the difference.
    dropped_status: Option<Box<PodStatus>>,
}

pub struct StatusWrite {
    base: Revision,
    status: PodStatus,
    result: Result<Pod, ApiError>,
}

impl Worker {
    /// Returns when to call it again, if a write has to wait.
    pub(super) fn report(&mut self, now: Now) -> Option<Instant> {
        let (observed, reporter, base) = (&self.observed, &mut self.reporter, self.pod.metadata.revision);
        if observed.gone || reporter.is_writing {
            return None;
        }
        let is_starting =
            observed.is_starting() || (self.volumes.is_some() && observed.volumes == Volumes::Preparing);
        // A container that has died must leave its Services at once, however quick its restart.
        let may_hold = is_starting && !self.pod.status.conditions.is_true("Ready");
        reporter.held_until = may_hold.then(|| reporter.held_until.unwrap_or(now.instant + STATUS_DELAY));
        let retry_at = reporter.retry.filter(|(revision, _)| *revision == base).map(|(_, at)| at);
        if let Some(later) = reporter.held_until.max(retry_at).filter(|later| now.instant < *later) {
            return Some(later);
        }
        let status = plan::status(&self.pod, observed, self.context.runtime.machine(), now);
        if status != self.pod.status && reporter.dropped_status.as_deref() != Some(&status) {
            reporter.is_writing = true;
            let (context, pod) = (self.context.clone(), self.pod.clone());
            self.spawn(async move {
                let result = context.client.patch(&*pod, "status", json!({"status": status})).await;
                Some(Outcome::Reported(Box::new(StatusWrite { base, status, result })))
            });
        }
        None
    }

    pub(super) fn on_status_written(
        &mut self,
        StatusWrite { base, status, result }: StatusWrite,
        now: Instant,
    ) {
        let StatusReporter { held_until, failures, .. } = self.reporter;
        self.reporter = StatusReporter { held_until, ..StatusReporter::default() };
        match result {
            Ok(pod) if pod.metadata.revision == base => self.reporter.dropped_status = Some(status.into()),
            // Whatever else the watch has shown meanwhile is at least as new, or from a store that went back.
            Ok(mut pod) if self.pod.metadata.revision == base => {
                // The answer has the resources that are asked for, and not those that were admitted.
                if self.pod.spec.pending_resize.is_some() {
                    pod.spec = self.pod.spec.clone();
                }
                self.update(Arc::new(pod));
            }
            Ok(_) => {}
            Err(error) => {
                let failures = failures.saturating_add(1);
                if !error.is_stale_view() && flyball_client::is_worth_warning(&error, failures) {
                    warn!(pod = %self.pod.metadata.key(), %error, failures, "cannot write the status");
                }
                self.reporter.failures = failures;
                self.reporter.retry = Some((base, now + WRITE_RETRY.after(failures)));
            }
        }
    }
}
