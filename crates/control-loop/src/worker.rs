//! One controller for one term: its handlers, its queue and its plans in flight.
//!
//! A worker does no I/O and reads no clock, so the manager and the sandbox drive the same code.

mod erased;
#[cfg(test)]
mod tests;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, BinaryHeap, HashMap},
    fmt::Display,
    mem,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    time::Duration,
};

use flyball_api::{ObjectKey, ResourceId, Revision};
use flyball_client::Backoff;
use jiff::Timestamp;
use tracing::{debug, error, info_span, warn};

use self::erased::AnyController;
pub(crate) use self::erased::WorkerFactory;
use crate::{
    Answer, AnyChange, Context, Plan, Query, Refusal, Snapshot, Trigger,
    controller::{FutureTimes, Handlers, RetryState},
    queue::WorkQueue,
    snapshot::Declared,
};

const RETRY: Backoff = Backoff { first: Duration::from_millis(10), longest: Duration::from_secs(120) };
/// Further keys stay in the queue, so that they are planned on a fresher snapshot.
const MAX_PLANS_IN_FLIGHT: usize = 256;
/// Wake-ups are wall-clock times and timers are monotonic, so a distant wake-up is checked against the clock
/// again.
const MAX_SLEEP: Duration = Duration::from_secs(3600);

/// The snapshot and the time, which the manager or the sandbox supplies.
#[derive(Clone, Copy)]
pub(crate) struct Inputs<'a> {
    pub cluster: &'a Snapshot,
    pub now: Timestamp,
    pub uptime: Duration,
}

/// Identifies a plan while it is in flight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct PlanId(u64);

/// The result of performing a plan.
#[derive(Default)]
pub(crate) struct PlanResult {
    /// A snapshot at this revision shows every write that was made, and the cause of any conflict.
    pub revision: Revision,
    pub failure: Option<Refusal>,
    pub answer: Option<(Query, Answer)>,
    /// The uptime before which the key is not planned again.
    pub debounced_until: Duration,
}

/// A worker with its type of key erased.
pub(crate) trait AnyWorker: Send {
    fn name(&self) -> &'static str;
    /// Runs the handlers, and frees the keys whose writes the snapshot now shows or whose time has come.
    fn observe(&mut self, changes: &[AnyChange], inputs: Inputs);
    /// Plans the next key that is due. Every plan must come back through [`finish`](Self::finish).
    fn plan_next(&mut self, inputs: Inputs) -> Option<(PlanId, Plan)>;
    fn finish(&mut self, id: PlanId, result: PlanResult, inputs: Inputs);
    fn has_panicked(&self, id: PlanId) -> bool;
    /// The message of the latest panic, in a handler or a plan.
    fn take_panic(&mut self) -> Option<String>;
    /// How many keys are due.
    fn queue_depth(&self) -> usize;
    /// The uptime at which there is next something to plan.
    fn next_due(&self) -> Option<Duration>;
}

struct Worker<Key> {
    controller: Box<dyn AnyController<Key>>,
    handlers: Handlers<Key>,
    declared: Arc<Declared>,
    future_times: FutureTimes,
    panic: Option<String>,
    queue: WorkQueue<Key>,
    in_flight: HashMap<PlanId, Attempt<Key>>,
    /// Plans that have been performed, until the snapshot reaches their revision.
    unseen: BTreeSet<(Revision, PlanId)>,
    debounced: BinaryHeap<Reverse<Debounced<Key>>>,
    failing: BTreeMap<Key, RetryState>,
    answers: BTreeMap<Key, Vec<(Query, Answer)>>,
    /// Objects, each with the keys that wait for its next change.
    blocked: HashMap<(ResourceId, ObjectKey), BTreeSet<Key>>,
    last_id: u64,
}

/// A key that is not planned again before an uptime.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Debounced<Key> {
    until: Duration,
    key: Key,
    /// Its own wake-up.
    again: Option<Duration>,
}

struct Attempt<Key> {
    key: Key,
    again: Option<Duration>,
    debounced_until: Duration,
    panicked: bool,
}

/// Until it is dropped, the snapshot allows only the reads that one controller has declared.
struct ReadGuard<'a> {
    cluster: &'a Snapshot,
    earlier: Option<Arc<Declared>>,
}

impl<'a> ReadGuard<'a> {
    fn new(cluster: &'a Snapshot, declared: &Arc<Declared>) -> Self {
        Self { cluster, earlier: cluster.declare(Some(declared.clone())) }
    }
}

impl Drop for ReadGuard<'_> {
    fn drop(&mut self) {
        self.cluster.declare(self.earlier.take());
    }
}

/// Turns a panic into its message.
fn catch<T>(call: impl FnOnce() -> T) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(call)).map_err(|payload| {
        let formatted = payload.downcast_ref::<String>().map(String::as_str);
        formatted.or(payload.downcast_ref::<&str>().copied()).unwrap_or_default().to_owned()
    })
}

impl<Key: Clone + Ord + 'static> Worker<Key> {
    fn new(controller: Box<dyn AnyController<Key>>, mut handlers: Handlers<Key>) -> Self {
        Self {
            controller,
            declared: mem::take(&mut handlers.declared).into(),
            handlers,
            future_times: FutureTimes::default(),
            panic: None,
            queue: WorkQueue::new(),
            in_flight: HashMap::new(),
            unseen: BTreeSet::new(),
            debounced: BinaryHeap::new(),
            failing: BTreeMap::new(),
            answers: BTreeMap::new(),
            blocked: HashMap::new(),
            last_id: 0,
        }
    }

    /// Calls `handle`, and queues the keys that it asks for. A panic is logged and does not stop the worker.
    fn trigger(
        &mut self,
        inputs: Inputs,
        handle: impl FnOnce(&mut dyn AnyController<Key>, &Handlers<Key>, &mut Trigger<Key>),
    ) {
        let Inputs { cluster, now, uptime } = inputs;
        let mut trigger = Trigger { cluster, now, uptime, failing: &self.failing, keys: Vec::new() };
        if let Err(why) = catch(|| handle(&mut *self.controller, &self.handlers, &mut trigger)) {
            error!(controller = self.controller.name(), why, "a handler panicked");
            self.panic = Some(why);
        }
        for key in trigger.keys {
            self.queue.add(key, &|key| self.controller.priority(key, cluster));
        }
    }

    fn release_seen(&mut self, inputs: Inputs) {
        while let Some(&(revision, id)) = self.unseen.first()
            && revision <= inputs.cluster.revision()
        {
            self.unseen.pop_first();
            let Some(Attempt { key, again, debounced_until, .. }) = self.in_flight.remove(&id) else {
                continue;
            };
            self.trigger(inputs, |controller, _, trigger| controller.settled(&key, trigger));
            if inputs.uptime < debounced_until {
                self.debounced.push(Reverse(Debounced { until: debounced_until, key, again }));
            } else {
                self.queue.done(key, again, &|key| self.controller.priority(key, inputs.cluster));
            }
        }
        while self.debounced.peek().is_some_and(|first| first.0.until <= inputs.uptime)
            && let Some(Reverse(Debounced { key, again, .. })) = self.debounced.pop()
        {
            self.queue.done(key, again, &|key| self.controller.priority(key, inputs.cluster));
        }
    }

    fn unblock(&mut self, change: &AnyChange, cluster: &Snapshot) {
        if self.blocked.is_empty() {
            return;
        }
        let object = (change.resource.clone(), change.metadata().latest().key());
        for key in self.blocked.remove(&object).into_iter().flatten() {
            self.queue.add(key, &|key| self.controller.priority(key, cluster));
        }
    }

    fn has_room(&self) -> bool {
        self.in_flight.len() < MAX_PLANS_IN_FLIGHT
    }
}

impl<Key: Clone + Ord + Display + Send + 'static> AnyWorker for Worker<Key> {
    fn name(&self) -> &'static str {
        self.controller.name()
    }

    fn observe(&mut self, changes: &[AnyChange], inputs: Inputs) {
        let _guard = ReadGuard::new(inputs.cluster, &self.declared);
        for change in changes {
            self.trigger(inputs, |controller, handlers, trigger| handlers.call(controller, change, trigger));
            self.unblock(change, inputs.cluster);
        }
        self.release_seen(inputs);
        self.queue.fire_timers(inputs.uptime, &|key| self.controller.priority(key, inputs.cluster));
    }

    fn plan_next(&mut self, inputs: Inputs) -> Option<(PlanId, Plan)> {
        let Inputs { cluster, now, uptime } = inputs;
        let _guard = ReadGuard::new(cluster, &self.declared);
        self.trigger(inputs, |controller, _, trigger| controller.between_plans(trigger));
        let key = self.has_room().then(|| self.queue.take())??;
        let _span = info_span!("plan", controller = self.controller.name(), %key).entered();
        let refusal = self.failing.get(&key).and_then(|retry_state| retry_state.refusal.as_ref());
        let answers = self.answers.get(&key).map(Vec::as_slice).unwrap_or_default();
        let context = Context { cluster, now, uptime, refusal, answers, future_times: &self.future_times };
        let planned = catch(|| self.controller.plan(&key, &context));
        let panicked = planned.is_err();
        let plan = planned.unwrap_or_else(|why| {
            error!(controller = self.controller.name(), %key, why, "planning panicked");
            self.panic = Some(why);
            Plan::idle()
        });
        debug!(%plan);
        self.trigger(inputs, |controller, _, trigger| controller.between_plans(trigger));
        if plan.query.is_none() {
            self.answers.remove(&key);
        }
        for blocker in &plan.blockers {
            self.blocked.entry(blocker.clone()).or_default().insert(key.clone());
        }

        let sleep = |time: Timestamp| Duration::try_from(time.duration_since(now)).unwrap_or_default();
        let again = plan.wake_at.map(|time| uptime + sleep(time).min(MAX_SLEEP));
        self.last_id += 1;
        self.in_flight
            .insert(PlanId(self.last_id), Attempt { key, again, debounced_until: Duration::ZERO, panicked });
        Some((PlanId(self.last_id), plan))
    }

    fn finish(
        &mut self,
        id: PlanId,
        PlanResult { revision, failure, answer, debounced_until }: PlanResult,
        inputs: Inputs,
    ) {
        let Some(attempt) = self.in_flight.get_mut(&id) else { return };
        attempt.debounced_until = debounced_until;
        let Attempt { key, again, panicked, .. } = attempt;
        if let Some(answer) = answer {
            self.answers.entry(key.clone()).or_default().push(answer);
            *again = Some(Duration::ZERO);
        } else if failure.is_none() && !*panicked {
            self.failing.remove(key);
        } else {
            let retry_state = self.failing.entry(key.clone()).or_default();
            retry_state.failures = retry_state.failures.saturating_add(1);
            let retry = inputs.uptime + RETRY.after(retry_state.failures);
            *again = Some(again.map_or(retry, |wake_up| wake_up.min(retry)));
            match failure {
                None => {}
                Some(Refusal { error, .. }) if error.is_stale_view() => {
                    debug!(controller = self.controller.name(), %key, %error)
                }
                Some(refusal) => {
                    warn!(controller = self.controller.name(), %key, error = ?refusal.error.message, "a plan failed");
                    retry_state.refusal = Some(refusal);
                }
            }
        }
        self.unseen.insert((revision, id));
        let _guard = ReadGuard::new(inputs.cluster, &self.declared);
        self.release_seen(inputs);
    }

    fn has_panicked(&self, id: PlanId) -> bool {
        self.in_flight.get(&id).is_some_and(|attempt| attempt.panicked)
    }

    fn take_panic(&mut self) -> Option<String> {
        self.panic.take()
    }

    fn queue_depth(&self) -> usize {
        self.queue.depth()
    }

    fn next_due(&self) -> Option<Duration> {
        if self.queue.depth() > 0 && self.has_room() {
            return Some(Duration::ZERO);
        }
        let due = self.debounced.peek().map(|first| first.0.until);
        self.queue.next_timer().into_iter().chain(due).min()
    }
}
