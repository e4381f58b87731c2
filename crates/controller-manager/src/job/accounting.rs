//! Counts each of a Job's pods exactly once.
//!
//! A result takes three writes: the pod's uid is listed in the status, the pod loses its finalizer, and the uid
//! is replaced by a count. The success of an index needs no uid, because listing an index twice changes
//! nothing.

use std::collections::{BTreeMap, BTreeSet};

use flyball_api::{
    Uid,
    indexes::Indexes,
    kinds::{Job, JobStatus, PodView},
};

use super::{
    failure_policy::{self, Action},
    index_count,
    job_pod::{self, IndexFailures},
    tracking::is_tracked,
    verdict::Verdict,
};
use crate::workload::{MAX_PODS_PER_PLAN, count};

/// All that is known of a Job's results, whether or not the status shows it yet.
pub struct Accounting<'a> {
    job: &'a Job,
    pub succeeded: i32,
    pub failed: i32,
    pub completed_indexes: Indexes,
    pub failed_indexes: Indexes,
    /// With `backoffLimitPerIndex`: the failed pod of each index that is due another try.
    pub to_retry: BTreeMap<u32, &'a PodView>,
    /// The pods that have the finalizer: those whose uid is in the status, and the others.
    listed: Vec<&'a PodView>,
    unlisted: Vec<&'a PodView>,
}

#[derive(PartialEq, Eq)]
enum Entry {
    Success,
    Failure,
    /// The pod loses its finalizer, and adds to neither count.
    Uncounted,
}

impl<'a> Accounting<'a> {
    pub fn new(job: &'a Job, pods: &[&'a PodView]) -> Self {
        let status = &job.status;
        let uncounted = status.uncounted_terminated_pods.clone().unwrap_or_default();
        let uids: BTreeSet<_> = uncounted.succeeded.iter().chain(&uncounted.failed).collect();
        let tracked = pods.iter().copied().filter(|pod| is_tracked(pod));
        let (listed, unlisted): (Vec<_>, Vec<_>) = tracked.partition(|pod| uids.contains(&pod.metadata.uid));
        let total = |counted: i32, uids: &[Uid], kind: Entry| {
            let fresh = unlisted.iter().filter(|pod| entry(job, pod, false).as_ref() == Some(&kind));
            counted.saturating_add(count(uids)).saturating_add(count(fresh))
        };
        let mut accounting = Self {
            job,
            succeeded: total(status.succeeded, &uncounted.succeeded, Entry::Success),
            failed: total(status.failed, &uncounted.failed, Entry::Failure),
            completed_indexes: Indexes::default(),
            failed_indexes: Indexes::default(),
            to_retry: BTreeMap::new(),
            listed,
            unlisted,
        };
        if let Some(count) = index_count(job) {
            accounting.settle_indexes(count, pods);
        }
        accounting
    }

    /// The first result of an index stands.
    fn settle_indexes(&mut self, count: u32, pods: &[&'a PodView]) {
        let job = self.job;
        let read = |text: &str| text.parse::<Indexes>().unwrap_or_default().below(count);
        let indexes_where = |holds: &dyn Fn(&PodView) -> bool| -> Vec<u32> {
            self.unlisted.iter().filter(|pod| holds(pod)).filter_map(|pod| job_pod::index(job, pod)).collect()
        };
        let (successes, failures) =
            (indexes_where(&job_pod::has_succeeded), indexes_where(&|pod| ends_index(job, pod)));
        let failed = read(job.status.failed_indexes.as_deref().unwrap_or_default());
        let completed = read(&job.status.completed_indexes)
            .union(&successes.into_iter().filter(|&index| !failed.contains(index)).collect());
        self.failed_indexes =
            failed.union(&failures.into_iter().filter(|&index| !completed.contains(index)).collect());
        self.succeeded = completed.count().try_into().unwrap_or(i32::MAX);
        self.completed_indexes = completed;

        if job.spec.backoff_limit_per_index.is_some() {
            let mut tries: Vec<_> =
                pods.iter().copied().filter(|pod| job_pod::counts_for_backoff(pod)).collect();
            tries.sort_by_cached_key(|pod| {
                (IndexFailures::before(pod).total(), !job_pod::has_failed(job, pod))
            });
            let mut latest: BTreeMap<_, _> =
                tries.into_iter().filter_map(|pod| Some((job_pod::index(job, pod)?, pod))).collect();
            latest.retain(|&index, pod| job_pod::has_failed(job, pod) && self.is_open(index));
            self.to_retry = latest;
        }
    }

    pub fn is_open(&self, index: u32) -> bool {
        !self.completed_indexes.contains(index) && !self.failed_indexes.contains(index)
    }

    /// The pods that have failed since the status was last written.
    pub fn new_failures(&self) -> impl Iterator<Item = &'a PodView> {
        self.unlisted.iter().copied().filter(|pod| job_pod::has_failed(self.job, pod))
    }

    /// The status with the results recorded, and the pods that may lose the finalizer once it is written.
    pub fn record(&self, verdict: Option<&Verdict>) -> (JobStatus, Vec<&'a PodView>) {
        let mut status = self.job.status.clone();
        let uncounted = status.uncounted_terminated_pods.get_or_insert_default();
        let still_tracked: BTreeSet<_> = self.listed.iter().map(|pod| &pod.metadata.uid).collect();
        for (uids, counted) in
            [(&mut uncounted.succeeded, &mut status.succeeded), (&mut uncounted.failed, &mut status.failed)]
        {
            *counted = counted.saturating_add(count(uids.extract_if(.., |uid| !still_tracked.contains(uid))));
        }

        let is_failing = verdict.is_some_and(Verdict::is_failure);
        let due =
            self.unlisted.iter().copied().filter(|pod| verdict.is_some() || !self.awaits_successor(pod));
        let entries = due.filter_map(|pod| Some((pod, entry(self.job, pod, is_failing)?)));
        let mut recorded = self.listed.clone();
        for (pod, entry) in entries.take(MAX_PODS_PER_PLAN.saturating_sub(self.listed.len())) {
            match entry {
                Entry::Success => uncounted.succeeded.push(pod.metadata.uid.clone()),
                Entry::Failure => uncounted.failed.push(pod.metadata.uid.clone()),
                Entry::Uncounted => {}
            }
            recorded.push(pod);
        }

        if index_count(self.job).is_some() {
            status.succeeded = self.succeeded;
            status.completed_indexes = self.completed_indexes.to_string();
            status.failed_indexes =
                self.job.spec.backoff_limit_per_index.map(|_| self.failed_indexes.to_string());
        }
        (status, recorded)
    }

    /// Such a pod keeps its finalizer until it is replaced, since only its annotations record how often its
    /// index has failed.
    fn awaits_successor(&self, pod: &PodView) -> bool {
        let last_try = job_pod::index(self.job, pod).and_then(|index| self.to_retry.get(&index));
        last_try.is_some_and(|last| last.metadata.uid == pod.metadata.uid)
    }
}

/// `None` while the pod may yet go either way.
fn entry(job: &Job, pod: &PodView, is_job_failing: bool) -> Option<Entry> {
    let is_indexed = index_count(job).is_some();
    if job_pod::has_succeeded(pod) {
        return Some(if is_indexed { Entry::Uncounted } else { Entry::Success });
    }
    (is_job_failing || job_pod::has_failed(job, pod)).then(|| {
        let is_stray = is_indexed && job_pod::index(job, pod).is_none();
        if is_stray || failure_policy::action(job, pod) == Action::Ignore {
            Entry::Uncounted
        } else {
            Entry::Failure
        }
    })
}

/// Whether the pod's failure is the last that its index is allowed.
fn ends_index(job: &Job, pod: &PodView) -> bool {
    let Some(limit) = job.spec.backoff_limit_per_index.filter(|_| job_pod::has_failed(job, pod)) else {
        return false;
    };
    match failure_policy::action(job, pod) {
        Action::Ignore => false,
        Action::FailIndex => true,
        Action::Count | Action::FailJob(_) => i64::from(IndexFailures::before(pod).counted) >= limit.into(),
    }
}
