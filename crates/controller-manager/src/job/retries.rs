//! The backoff before a Job's next pod after failures.
//!
//! A pod that is deleted, as by an eviction, is remembered here, or a Job would spend its whole
//! `backoffLimit` in a moment. A new leader starts again from the pods that are still there.

use std::{collections::BTreeMap, time::Duration};

use flyball_api::{
    Uid,
    kinds::{Job, PodView},
};
use flyball_client::Backoff;
use flyball_control_loop::Context;
use jiff::Timestamp;

use super::job_pod;

const DELAY: Backoff = Backoff { first: Duration::from_secs(10), longest: Duration::from_secs(600) };
/// More failures than this make the delay no longer.
const FAILURES_KEPT: usize = 7;

/// One Job's failures since its last success.
#[derive(Clone, Default)]
pub struct RecentFailures {
    last_success: Option<Timestamp>,
    failures: BTreeMap<Uid, Timestamp>,
}

impl RecentFailures {
    /// Records the pods' results, and returns when the Job's backoff ends.
    pub fn pause(&mut self, job: &Job, pods: &[&PodView], cx: &Context) -> Option<Timestamp> {
        if job.spec.backoff_limit_per_index.is_some() {
            return None;
        }
        let successes =
            pods.iter().filter(|pod| job_pod::has_succeeded(pod)).map(|pod| job_pod::end(pod, cx));
        self.last_success = successes.chain(self.last_success).max();
        let failed =
            pods.iter().filter(|pod| job_pod::has_failed(job, pod) && job_pod::counts_for_backoff(pod));
        self.failures.extend(failed.map(|pod| (pod.metadata.uid.clone(), job_pod::end(pod, cx))));

        let mut failures = Vec::from_iter(std::mem::take(&mut self.failures));
        failures.retain(|(_, end)| Some(*end) > self.last_success);
        failures.sort_by_key(|(_, end)| *end);
        self.failures = failures.into_iter().rev().take(FAILURES_KEPT).collect();
        Some(retry_time(*self.failures.values().max()?, self.failures.len() as u32))
    }
}

pub fn retry_time(last_failure: Timestamp, failures: u32) -> Timestamp {
    last_failure.checked_add(DELAY.after(failures)).unwrap_or(Timestamp::MAX)
}
