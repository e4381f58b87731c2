//! Which pods a running Job keeps, dismisses and starts.

use std::collections::BTreeSet;

use flyball_api::kinds::{Job, Pod, PodView};
use flyball_control_loop::Context;
use jiff::Timestamp;

use super::{
    awaits_terminating_pods, index_count, is_suspended,
    ledger::Ledger,
    retries::retry_time,
    worker::{self, Setbacks},
};
use crate::workload::{MOST_PODS_AT_ONCE, availability::Availability, surplus};

#[derive(Default)]
pub struct Staffing<'a> {
    pub kept: Vec<&'a PodView>,
    pub dismissed: Vec<&'a PodView>,
    pub hired: Vec<Pod>,
    /// When a pod that is held back by earlier failures may start.
    pub retry_at: Option<Timestamp>,
}

impl<'a> Staffing<'a> {
    pub fn nobody(pods: &[&'a PodView]) -> Self {
        Self { dismissed: pods.iter().copied().filter(|pod| pod.is_active()).collect(), ..Self::default() }
    }
}

pub fn decide<'a>(
    job: &Job,
    pods: &[&'a PodView],
    ledger: &Ledger,
    pause: Option<Timestamp>,
    cx: &Context,
) -> Staffing<'a> {
    let active: Vec<_> = pods.iter().copied().filter(|pod| pod.is_active()).collect();
    let wanted = wanted(job, ledger, active.len());
    let mut staffing = Staffing::default();
    let mut taken = BTreeSet::new();
    for pod in surplus::choose(&active, active.len(), Availability::new(None, cx)).into_iter().rev() {
        let has_work = || match worker::index(job, pod) {
            Some(index) => ledger.is_open(index) && !taken.contains(&index),
            None => index_count(job).is_none(),
        };
        if staffing.kept.len() < wanted && has_work() {
            taken.extend(worker::index(job, pod));
            staffing.kept.push(pod);
        } else {
            staffing.dismissed.push(pod);
        }
    }

    let awaited: Vec<_> =
        pods.iter().filter(|pod| awaits_terminating_pods(job) && worker::is_terminating(pod)).collect();
    taken.extend(awaited.iter().filter_map(|pod| worker::index(job, pod)));
    let vacancies = wanted.saturating_sub(active.len() + awaited.len()).min(MOST_PODS_AT_ONCE);
    if vacancies > 0 && staffing.dismissed.is_empty() {
        staffing.retry_at = pause.filter(|time| cx.now < *time);
        match (staffing.retry_at, index_count(job)) {
            (Some(_), _) => {}
            (None, None) => staffing.hired = vec![worker::plain(job); vacancies],
            (None, Some(count)) => {
                let settled = ledger.completed_indexes.union(&ledger.failed_indexes);
                let vacant = settled.absent_below(count).filter(|index| !taken.contains(index));
                staffing.hire_for(vacant, vacancies, job, ledger, cx);
            }
        }
    }
    staffing
}

impl Staffing<'_> {
    /// An index that waits for its own retry gives its turn to a higher one.
    fn hire_for(
        &mut self,
        vacant: impl Iterator<Item = u32>,
        most: usize,
        job: &Job,
        ledger: &Ledger,
        cx: &Context,
    ) {
        for index in vacant {
            let last_try = ledger.to_retry.get(&index);
            let setbacks = last_try.map(|pod| Setbacks::after(job, pod)).unwrap_or_default();
            match last_try.map(|pod| retry_time(worker::end(pod, cx), setbacks.total())) {
                Some(time) if cx.now < time => {
                    self.retry_at = Some(self.retry_at.map_or(time, |other| other.min(time)))
                }
                _ => self.hired.push(worker::indexed(job, index, setbacks)),
            }
            if self.hired.len() == most {
                break;
            }
        }
    }
}

fn wanted(job: &Job, ledger: &Ledger, active: usize) -> usize {
    let natural = |number: i32| usize::try_from(number).unwrap_or_default();
    let parallelism = natural(job.spec.parallelism.unwrap_or(1));
    match job.spec.completions {
        _ if is_suspended(job) => 0,
        Some(completions) => parallelism.min(natural(completions.saturating_sub(ledger.succeeded))),
        // One success says that the shared queue is empty. The other pods finish what they have taken.
        None if ledger.succeeded > 0 => active,
        None => parallelism,
    }
}
