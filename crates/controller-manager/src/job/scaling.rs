//! Which pods a running Job keeps, deletes and creates.

use std::collections::BTreeSet;

use flyball_api::kinds::{Job, Pod, PodView};
use flyball_control_loop::Context;
use jiff::Timestamp;

use super::{
    accounting::Accounting,
    awaits_terminating_pods, index_count, is_suspended,
    job_pod::{self, IndexFailures},
    retries::retry_time,
};
use crate::workload::{MAX_PODS_PER_PLAN, availability::Availability, surplus};

#[derive(Default)]
pub struct Scaling<'a> {
    pub kept: Vec<&'a PodView>,
    pub to_delete: Vec<&'a PodView>,
    pub to_create: Vec<Pod>,
    /// When a pod that is held back by earlier failures may start.
    pub retry_at: Option<Timestamp>,
}

impl<'a> Scaling<'a> {
    pub fn delete_all(pods: &[&'a PodView]) -> Self {
        Self { to_delete: pods.iter().copied().filter(|pod| pod.is_active()).collect(), ..Self::default() }
    }
}

pub fn decide<'a>(
    job: &Job,
    pods: &[&'a PodView],
    accounting: &Accounting,
    pause: Option<Timestamp>,
    cx: &Context,
) -> Scaling<'a> {
    let active: Vec<_> = pods.iter().copied().filter(|pod| pod.is_active()).collect();
    let wanted = wanted(job, accounting, active.len());
    let mut scaling = Scaling::default();
    let mut taken = BTreeSet::new();
    for pod in surplus::choose(&active, active.len(), Availability::new(None, cx)).into_iter().rev() {
        let has_work = || match job_pod::index(job, pod) {
            Some(index) => accounting.is_open(index) && !taken.contains(&index),
            None => index_count(job).is_none(),
        };
        if scaling.kept.len() < wanted && has_work() {
            taken.extend(job_pod::index(job, pod));
            scaling.kept.push(pod);
        } else {
            scaling.to_delete.push(pod);
        }
    }

    let awaited: Vec<_> =
        pods.iter().filter(|pod| awaits_terminating_pods(job) && job_pod::is_terminating(pod)).collect();
    taken.extend(awaited.iter().filter_map(|pod| job_pod::index(job, pod)));
    let missing = wanted.saturating_sub(active.len() + awaited.len()).min(MAX_PODS_PER_PLAN);
    if missing > 0 && scaling.to_delete.is_empty() {
        scaling.retry_at = pause.filter(|time| cx.now < *time);
        match (scaling.retry_at, index_count(job)) {
            (Some(_), _) => {}
            (None, None) => scaling.to_create = vec![job_pod::plain(job); missing],
            (None, Some(count)) => {
                let settled = accounting.completed_indexes.union(&accounting.failed_indexes);
                let vacant = settled.absent_below(count).filter(|index| !taken.contains(index));
                scaling.create_for_indexes(vacant, missing, job, accounting, cx);
            }
        }
    }
    scaling
}

impl Scaling<'_> {
    /// An index that is in its own backoff is skipped for a higher one.
    fn create_for_indexes(
        &mut self,
        vacant: impl Iterator<Item = u32>,
        most: usize,
        job: &Job,
        accounting: &Accounting,
        cx: &Context,
    ) {
        for index in vacant {
            let last_try = accounting.to_retry.get(&index);
            let index_failures = last_try.map(|pod| IndexFailures::after(job, pod)).unwrap_or_default();
            match last_try.map(|pod| retry_time(job_pod::end(pod, cx), index_failures.total())) {
                Some(time) if cx.now < time => {
                    self.retry_at = Some(self.retry_at.map_or(time, |other| other.min(time)))
                }
                _ => self.to_create.push(job_pod::indexed(job, index, index_failures)),
            }
            if self.to_create.len() == most {
                break;
            }
        }
    }
}

fn wanted(job: &Job, accounting: &Accounting, active: usize) -> usize {
    let natural = |number: i32| usize::try_from(number).unwrap_or_default();
    let parallelism = natural(job.spec.parallelism.unwrap_or(1));
    match job.spec.completions {
        _ if is_suspended(job) => 0,
        Some(completions) => parallelism.min(natural(completions.saturating_sub(accounting.succeeded))),
        // One success says that the shared queue is empty. The other pods finish what they have taken.
        None if accounting.succeeded > 0 => active,
        None => parallelism,
    }
}
