//! The leader's loop for one term: take in changes, plan the keys that are due, and perform the plans.

use std::{future, time::Duration};

use flyball_api::ApiError;
use futures::FutureExt;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep_until},
};

use super::debounce;
use crate::{
    AnyChange, Clock, Informer, Interests, Note, Snapshot,
    clock::JumpDetector,
    executor::{Executor, ends_term},
    metrics::ControllerMetrics,
    worker::{AnyWorker, Inputs, PlanId, PlanResult},
};

/// How many plans each controller may make before the watch is read again.
const PLANS_PER_TURN: usize = 64;
/// How many updates that have already arrived are applied before planning, so that one plan answers many changes.
const UPDATES_PER_TURN: usize = 256;

/// The state of one term. Dropping it cancels the plans in flight.
pub(super) struct Leadership {
    workers: Vec<Box<dyn AnyWorker>>,
    /// One for each worker.
    metrics: Vec<ControllerMetrics>,
    interests: Interests,
    executor: Executor,
    performing: JoinSet<(PlanInFlight, PlanResult)>,
    clock: Clock,
    term_start: Instant,
    jumps: JumpDetector,
}

/// A plan that is being performed.
struct PlanInFlight {
    /// The position of its worker.
    worker: usize,
    id: PlanId,
    started: Instant,
    debounced_until: Duration,
}

impl Leadership {
    pub fn new(
        workers: Vec<Box<dyn AnyWorker>>,
        interests: Interests,
        executor: Executor,
        clock: Clock,
    ) -> Self {
        Self {
            metrics: workers.iter().map(|worker| ControllerMetrics::new(worker.name())).collect(),
            workers,
            interests,
            executor,
            performing: JoinSet::new(),
            clock,
            term_start: Instant::now(),
            jumps: JumpDetector::new(clock.now()),
        }
    }

    /// Returns why the term is over or must be given up.
    pub async fn run(mut self, informer: &mut Informer) -> ApiError {
        self.observe(&informer.snapshot().additions(), informer.snapshot());
        loop {
            if let Err(why) = self.turn(informer).await {
                return why;
            }
        }
    }

    async fn turn(&mut self, informer: &mut Informer) -> Result<(), ApiError> {
        // Wake-ups, and the times that controllers remember, are wrong after a jump. A new term starts them
        // afresh.
        if let Some(jump) = self.jumps.jump(self.clock.now(), self.term_start.elapsed()) {
            return Err(ApiError::internal(format_args!("the clock has jumped by {} s", jump.as_secs())));
        }
        self.plan(informer.snapshot());
        let due = self.workers.iter().filter_map(|worker| worker.next_due()).min();
        let mut performed = None;
        tokio::select! {
            biased;
            Some(joined) = self.performing.join_next() => performed = Some(joined),
            changes = informer.next() => self.observe(&changes, informer.snapshot()),
            () = sleep_until_uptime(self.term_start, due) => {}
        }
        for _ in 0..UPDATES_PER_TURN {
            let Some(changes) = informer.next().now_or_never() else { break };
            self.observe(&changes, informer.snapshot());
        }
        while let Some(joined) = performed.take().or_else(|| self.performing.try_join_next()) {
            let (in_flight, result) = joined.map_err(ApiError::internal)?;
            if let Some(failure) = result.failure.as_ref().filter(|failure| ends_term(&failure.error)) {
                return Err(failure.error.clone());
            }
            self.finish(in_flight, result, self.inputs(informer.snapshot()));
        }
        self.observe(&[], informer.snapshot());
        Ok(())
    }

    fn observe(&mut self, changes: &[AnyChange], cluster: &Snapshot) {
        let inputs = self.inputs(cluster);
        self.workers.iter_mut().for_each(|worker| worker.observe(changes, inputs));
        for subject in changes.iter().filter_map(|change| self.interests.unreadable(change)) {
            let message = "A controller cannot read this object as its type, and leaves it alone";
            self.executor.recorder.record("informer", &subject, Note::warning("Unreadable", message));
        }
    }

    fn plan(&mut self, cluster: &Snapshot) {
        let inputs = self.inputs(cluster);
        let mut to_perform = Vec::new();
        for worker in 0..self.workers.len() {
            for _ in 0..PLANS_PER_TURN {
                let (started, listed) = (Instant::now(), cluster.listed());
                let Some((id, plan)) = self.workers[worker].plan_next(inputs) else { break };
                let debounced_until =
                    inputs.uptime + debounce::after(&plan, cluster.listed().wrapping_sub(listed));
                let in_flight = PlanInFlight { worker, id, started, debounced_until };
                if plan.is_noop() {
                    self.finish(in_flight, PlanResult::default(), inputs);
                } else {
                    let (executor, source) = (self.executor.clone(), self.workers[worker].name());
                    to_perform.push(async move { (in_flight, executor.perform(plan, source).await) });
                }
            }
            self.metrics[worker].queue_depth.set(self.workers[worker].queue_depth());
        }
        // Spawned in the same tick, so that their writes share one Batch call.
        self.performing.extend(to_perform);
    }

    fn finish(&mut self, in_flight: PlanInFlight, result: PlanResult, inputs: Inputs) {
        let PlanInFlight { worker, id, started, debounced_until } = in_flight;
        let (metrics, worker) = (&self.metrics[worker], &mut self.workers[worker]);
        metrics.time(started.elapsed());
        match &result.failure {
            Some(failure) if failure.error.is_stale_view() => _ = metrics.conflicts.inc(),
            failure if failure.is_some() || worker.has_panicked(id) => _ = metrics.errors.inc(),
            _ => {}
        }
        worker.finish(id, PlanResult { debounced_until, ..result }, inputs);
    }

    fn inputs<'a>(&self, cluster: &'a Snapshot) -> Inputs<'a> {
        Inputs { cluster, now: self.clock.now(), uptime: self.term_start.elapsed() }
    }
}

async fn sleep_until_uptime(term_start: Instant, uptime: Option<Duration>) {
    match uptime {
        Some(uptime) if uptime <= term_start.elapsed() => tokio::task::yield_now().await,
        Some(uptime) => sleep_until(term_start + uptime).await,
        None => future::pending().await,
    }
}
