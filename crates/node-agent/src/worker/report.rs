//! Writes a pod's status whenever it differs from the truth, whoever changed which.
//!
//! One write is in flight at a time, and it names the revision that it was planned on, so it never
//! undoes a condition that someone else has just set.

use std::{sync::Arc, time::Duration};

use flyball_api::{ApiError, Revision};
use jiff::Timestamp;
use serde_json::json;
use tracing::warn;

use super::{Outcome, Worker};
use crate::{
    context::WRITE_RETRY,
    plan::{self, Volumes, after},
    pod::{Pod, PodStatus},
};

/// A start that takes no longer than this is reported in one write, not step by step.
const QUICK_START: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Reporter {
    is_writing: bool,
    held_until: Option<Timestamp>,
    failures: u32,
    /// After a failure: when to try again, unless the pod has moved on from this revision.
    retry: Option<(Revision, Timestamp)>,
    /// A status whose write changed nothing, because the API server dropped the difference.
    futile: Option<Box<PodStatus>>,
}

pub struct Receipt {
    base: Revision,
    status: PodStatus,
    result: Result<Pod, ApiError>,
}

impl Worker {
    /// Says when to be called again, if a write has to wait.
    pub(super) fn report(&mut self, now: Timestamp) -> Option<Timestamp> {
        let (observed, reporter, base) = (&self.observed, &mut self.reporter, self.pod.metadata.revision);
        if observed.gone || reporter.is_writing {
            return None;
        }
        let is_starting =
            observed.is_starting() || (self.supplies.is_some() && observed.volumes == Volumes::Preparing);
        // A container that has died must leave its Services at once, however quick its restart.
        let may_hold = is_starting && !self.pod.status.conditions.is_true("Ready");
        // Neither wait may grow when the clock is set back.
        let latest = after(now, QUICK_START);
        reporter.held_until = may_hold.then(|| reporter.held_until.unwrap_or(latest).min(latest));
        reporter.retry = reporter.retry.filter(|(_, at)| *at <= after(now, WRITE_RETRY.longest));
        let retry_at = reporter.retry.filter(|(revision, _)| *revision == base).map(|(_, at)| at);
        if let Some(later) = reporter.held_until.max(retry_at).filter(|later| now < *later) {
            return Some(later);
        }
        let status = plan::status(&self.pod, observed, self.context.runtime.machine(), now);
        if status != self.pod.status && reporter.futile.as_deref() != Some(&status) {
            reporter.is_writing = true;
            let (context, pod) = (self.context.clone(), self.pod.clone());
            self.spawn(async move {
                let result = context.patch(&*pod, "status", json!({"status": status})).await;
                Some(Outcome::Reported(Box::new(Receipt { base, status, result })))
            });
        }
        None
    }

    pub(super) fn absorb_receipt(&mut self, Receipt { base, status, result }: Receipt, now: Timestamp) {
        let Reporter { held_until, failures, .. } = self.reporter;
        self.reporter = Reporter { held_until, ..Reporter::default() };
        match result {
            Ok(pod) if pod.metadata.revision == base => self.reporter.futile = Some(status.into()),
            // Whatever else the watch has shown meanwhile is at least as new, or from a store that went back.
            Ok(pod) if self.pod.metadata.revision == base => self.update(Arc::new(pod)),
            Ok(_) => {}
            Err(error) => {
                let failures = failures.saturating_add(1);
                if !error.is_stale_view() && flyball_client::is_worth_warning(&error, failures) {
                    warn!(pod = %self.pod.metadata.key(), %error, failures, "cannot write the status");
                }
                self.reporter.failures = failures;
                self.reporter.retry = Some((base, after(now, WRITE_RETRY.after(failures))));
            }
        }
    }
}
