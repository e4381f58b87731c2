//! `flyball/auto-rollback`: observes each new template, and rolls back one that fails.
//!
//! A template that stays fully available for a while is recorded as the one to roll back to. The recorded
//! template is never on trial, so a rollback is never rolled back, whatever happens to its pods. Both writes
//! name the revision of the workload that was evaluated, so they never overwrite a later edit.

use std::{collections::BTreeMap, fmt, marker::PhantomData, mem, time::Duration};

use flyball_api::{
    Object, ObjectKey, SmolStr, Uid,
    kinds::PodView,
    rollouts::{AUTO_ROLLBACK, LAST_AVAILABLE, MIN_HEALTHY_SECONDS, PROGRESS_DEADLINE, Restart},
};
use flyball_control_loop::{Context, Controller, Note, Outcome, Plan, Reason, Watches, Write, after_seconds};

use super::kinds::{Deadline, RolloutKind};
use crate::workload::count;

const DEFAULT_DEADLINE_SECONDS: u32 = 600;
/// A container that is down after this many restarts has failed three times.
const CRASH_LOOP_RESTARTS: i32 = 2;

#[derive(Clone, Default)]
pub struct Rollbacks<K> {
    trials: BTreeMap<ObjectKey, Trial>,
    kind: PhantomData<K>,
}

/// What has been seen of one spec in this term. A new leader starts the clocks again, which only delays a verdict.
#[derive(Clone, Default)]
struct Trial {
    spec: (Uid, i64),
    /// The restarts of all containers, for as long as the workload is fully available.
    steady: Option<Since<i64>>,
    /// The most pods that there have been and the most that were ready, for as long as some are missing.
    progress: Option<Since<(i32, i32)>>,
    has_warned: bool,
}

/// A measure, and the uptime at which it last moved.
#[derive(Clone, Copy)]
struct Since<T>(T, Duration);

#[derive(Debug)]
enum Failure {
    CrashLoop { pod: SmolStr, container: SmolStr, restarts: i32 },
    ProgressDeadline,
}

#[derive(Debug)]
enum Why {
    StayedAvailable,
    MustStayAvailable,
    ProgressDeadline,
    /// `restart` is the cause of one that is taken back with the template.
    Failed {
        from: u64,
        to: u64,
        failure: Failure,
        restart: Option<String>,
    },
    NoGoodRevision {
        from: u64,
        failure: Failure,
    },
}

impl Reason for Why {
    fn note(&self, outcome: Outcome) -> Option<Note> {
        Some(match (self, outcome) {
            (Self::Failed { from, to, failure, restart }, Outcome::Done(_)) => {
                let stale = restart.as_ref().map(|cause| {
                    format!(". That takes back the restart for \"{cause}\": older pods keep the data that they started with")
                });
                let stale = stale.unwrap_or_default();
                Note::warning(
                    "RolledBack",
                    format_args!(
                        "Rolled back from revision {from} to revision {to}, because {failure}{stale}"
                    ),
                )
            }
            (Self::Failed { to, .. }, Outcome::Refused(error)) => {
                Note::warning("FailedRollback", format_args!("Cannot roll back to revision {to}: {error}"))
            }
            (Self::NoGoodRevision { from, failure }, _) => Note::warning(
                "NoGoodRevision",
                format_args!(
                    "Revision {from} has failed, because {failure}. There is no fully available revision to go back to"
                ),
            ),
            _ => return None,
        })
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::CrashLoop { pod, container, restarts } => {
                write!(f, "container {container} of pod {pod} is in a crash loop, after {restarts} restarts")
            }
            Self::ProgressDeadline => f.write_str("the rollout passed its progress deadline"),
        }
    }
}

impl<K: RolloutKind> Controller for Rollbacks<K> {
    const NAME: &'static str = K::ROLLBACK_CONTROLLER;
    type Key = ObjectKey;

    fn watches(watches: &mut Watches<Self>) {
        watches.reads::<K::Revision>();
        watches.on::<K>(|_, change, trigger| {
            if change.states().any(|workload| workload.asks_for(AUTO_ROLLBACK)) {
                trigger.queue(change.latest().meta().key());
            }
        });
        watches.on::<PodView>(|this, change, trigger| {
            if !this.trials.is_empty() {
                let owner = K::owner_of(&change.latest().metadata, trigger.cluster);
                trigger
                    .queue_all(owner.map(|it| it.meta().key()).filter(|key| this.trials.contains_key(key)));
            }
        });
    }

    fn plan(&mut self, key: &ObjectKey, cx: &Context) -> Plan {
        let earlier = self.trials.remove(key);
        let Some(workload) = cx.cluster.get::<K>(key) else { return Plan::idle() };
        let (meta, id) = (workload.meta(), workload.template_id());
        if !workload.asks_for(AUTO_ROLLBACK)
            || meta.is_deleting()
            || meta.annotation(LAST_AVAILABLE) == Some(&id)
        {
            return Plan::idle();
        }
        let spec = (meta.uid.clone(), meta.generation);
        let trial = earlier.filter(|trial| trial.spec == spec).unwrap_or(Trial { spec, ..Trial::default() });
        self.trials.entry(key.clone()).or_insert(trial).evaluate(workload, id, cx)
    }
}

impl Trial {
    fn evaluate<K: RolloutKind>(&mut self, workload: &K, id: String, cx: &Context) -> Plan {
        let mut plan = Plan::about(workload);
        let Some(current) = workload.revision(&id, cx.cluster) else { return plan };
        let mut pods = workload.pods_of(current, cx.cluster);
        pods.retain(|pod| pod.is_active());

        match self.seconds_until_stable(workload, &pods, cx) {
            Some(..=0) => {
                // Through the status, which makes no new generation.
                let record = |it: &mut K| drop(it.meta_mut().annotations.insert(LAST_AVAILABLE.into(), id));
                plan.write(Write::update_status(workload, record), Why::StayedAvailable);
            }
            Some(seconds) => plan.wake_at(after_seconds(cx.now, seconds), Why::MustStayAvailable),
            None => {
                if let Some(failure) = self.failure(workload, current, &pods, cx, &mut plan) {
                    self.roll_back(workload, current, failure, cx, &mut plan);
                }
            }
        }
        plan
    }

    /// `None` unless the workload is fully available.
    fn seconds_until_stable(
        &mut self,
        workload: &impl RolloutKind,
        pods: &[&PodView],
        cx: &Context,
    ) -> Option<i64> {
        let before = self.steady.take();
        if !workload.is_fully_available() || pods.is_empty() || !pods.iter().all(|pod| pod.is_ready()) {
            return None;
        }
        self.progress = None;
        let restarts =
            pods.iter().flat_map(|pod| pod.container_statuses()).map(|it| i64::from(it.restart_count)).sum();
        Some(self.steady.insert(Since::of(restarts, before, cx)).seconds_until(MIN_HEALTHY_SECONDS, cx))
    }

    fn failure<K: RolloutKind>(
        &mut self,
        workload: &K,
        current: &K::Revision,
        pods: &[&PodView],
        cx: &Context,
        plan: &mut Plan,
    ) -> Option<Failure> {
        let is_overdue = match workload.deadline(current) {
            Deadline::Paused => return None,
            Deadline::NotExceeded => false,
            Deadline::Exceeded => true,
            Deadline::Untracked { pods: awaited, min_ready_seconds } => {
                let allowed =
                    i64::from(deadline_seconds(workload)) + i64::from(min_ready_seconds.unwrap_or_default());
                let left = self.progress(pods, awaited, cx).map(|since| since.seconds_until(allowed, cx));
                if let Some(seconds @ 1..) = left {
                    plan.wake_at(after_seconds(cx.now, seconds), Why::ProgressDeadline);
                }
                matches!(left, Some(..=0))
            }
        };
        pods.iter().find_map(|pod| crash_loop(pod)).or(is_overdue.then_some(Failure::ProgressDeadline))
    }

    /// `None` if the rollout waits for nothing. Only a new best is progress, so a pod that flaps buys no time.
    fn progress(&mut self, pods: &[&PodView], awaited: i32, cx: &Context) -> Option<Since<(i32, i32)>> {
        let (made, ready) = (count(pods), count(pods.iter().filter(|pod| pod.is_ready())));
        let (max_created, max_ready) = self.progress.map(|since| since.0).unwrap_or_default();
        let best = (made.max(max_created), ready.max(max_ready));
        self.progress = (ready < awaited).then(|| Since::of(best, self.progress, cx));
        self.progress
    }

    fn roll_back<K: RolloutKind>(
        &mut self,
        workload: &K,
        current: &K::Revision,
        failure: Failure,
        cx: &Context,
        plan: &mut Plan,
    ) {
        let from = K::number(current);
        let good =
            workload.meta().annotation(LAST_AVAILABLE).and_then(|id| workload.revision(id, cx.cluster));
        match good.and_then(|good| Some((good, K::template_of(good)?))) {
            // Admission had altered the template that was gone back to.
            Some((good, _)) if good.meta().uid == current.meta().uid => {}
            Some((good, template)) => {
                let restart =
                    Restart::of(workload.pod_template()).filter(|it| Restart::of(&template) != Some(*it));
                let restart = restart.map(|restart| restart.cause.to_owned());
                plan.write(
                    Write::update(workload, |workload| *workload.pod_template_mut() = template),
                    Why::Failed { from, to: K::number(good), failure, restart },
                );
            }
            None if mem::replace(&mut self.has_warned, true) => {}
            None => plan.wait(Why::NoGoodRevision { from, failure }),
        }
    }
}

impl<T: PartialEq> Since<T> {
    fn of(measure: T, before: Option<Self>, cx: &Context) -> Self {
        before.filter(|before| before.0 == measure).unwrap_or(Self(measure, cx.uptime))
    }

    /// Until the measure will have stood still for `seconds`.
    fn seconds_until(&self, seconds: i64, cx: &Context) -> i64 {
        seconds.saturating_sub_unsigned(cx.uptime.saturating_sub(self.1).as_secs())
    }
}

fn deadline_seconds(workload: &impl RolloutKind) -> u32 {
    let stated = workload.meta().annotation(PROGRESS_DEADLINE).and_then(|seconds| seconds.parse().ok());
    stated.filter(|seconds| *seconds > 0).unwrap_or(DEFAULT_DEADLINE_SECONDS)
}

fn crash_loop(pod: &PodView) -> Option<Failure> {
    let container = pod
        .container_statuses()
        .find(|it| it.restart_count >= CRASH_LOOP_RESTARTS && it.is_in_crash_loop_back_off())?;
    Some(Failure::CrashLoop {
        pod: pod.metadata.name.clone(),
        container: container.name.clone(),
        restarts: container.restart_count,
    })
}
