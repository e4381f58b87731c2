//! One controller for one term: its handlers, its queue and the plans that are under way.
//!
//! A worker does no I/O and reads no clock, so the manager and the sandbox drive the same code.

#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    time::Duration,
};

use flyball_api::{ObjectKey, ResourceId, Revision};
use flyball_client::Backoff;
use jiff::Timestamp;
use tracing::{debug, error, info_span, warn};

use crate::{
    Answer, AnyChange, Context, Controller, Interests, Plan, Query, Refusal, Snapshot, Trigger,
    queue::WorkQueue, snapshot::Declared, stored_times::FutureTimes, watches::Handlers,
};

const RETRY: Backoff = Backoff { first: Duration::from_millis(10), longest: Duration::from_secs(120) };
/// Keys beyond this wait their turn, so that they are planned on a fresher snapshot.
const MOST_PLANS_UNDER_WAY: usize = 256;
/// Wake-ups are times of day and timers are not, so a distant one is checked against the clock again.
const LONGEST_SLEEP: Duration = Duration::from_secs(3600);

/// The state of the world, as the driver of a worker knows it.
#[derive(Clone, Copy)]
pub(crate) struct Moment<'a> {
    pub cluster: &'a Snapshot,
    pub now: Timestamp,
    pub uptime: Duration,
}

/// Names a plan from when it is handed out until it is over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ticket(u64);

/// How a plan went.
#[derive(Default)]
pub(crate) struct Performance {
    /// A snapshot at this revision shows every write that was made, and the cause of any conflict.
    pub revision: Revision,
    pub failure: Option<Refusal>,
    pub answer: Option<(Query, Answer)>,
    /// The uptime before which the key is not planned again.
    pub rests_until: Duration,
}

/// A worker with its controller's type erased.
pub(crate) trait Work: Send {
    fn name(&self) -> &'static str;
    /// Runs the handlers, and frees the keys whose writes the snapshot now shows or whose time has come.
    fn observe(&mut self, changes: &[AnyChange], moment: Moment);
    /// Plans the next key that is due. Every plan must come back through [`finish`](Self::finish).
    fn plan_next(&mut self, moment: Moment) -> Option<(Ticket, Plan)>;
    fn finish(&mut self, ticket: Ticket, performance: Performance, moment: Moment);
    fn has_panicked(&self, ticket: Ticket) -> bool;
    /// The message of the latest panic, in a handler or a plan.
    fn take_panic(&mut self) -> Option<String>;
    /// How many keys are due.
    fn queue_depth(&self) -> usize;
    /// The uptime at which there is next something to plan.
    fn next_due(&self) -> Option<Duration>;
}

pub(crate) struct Worker<C: Controller> {
    controller: C,
    handlers: Handlers<C>,
    declared: Arc<Declared>,
    future_times: FutureTimes,
    panic: Option<String>,
    queue: WorkQueue<C::Key>,
    under_way: BTreeMap<Ticket, Attempt<C::Key>>,
    /// Plans that are over, until the snapshot reaches their revision.
    unseen: BTreeSet<(Revision, Ticket)>,
    /// Keys that are not planned again before an uptime, each with its own wake-up.
    resting: BTreeMap<(Duration, C::Key), Option<Duration>>,
    failing: BTreeMap<C::Key, Streak>,
    answers: BTreeMap<C::Key, Vec<(Query, Answer)>>,
    /// Objects, each with the keys that wait for its next change.
    blocked: BTreeMap<(ResourceId, ObjectKey), BTreeSet<C::Key>>,
    tickets: u64,
}

struct Attempt<Key> {
    key: Key,
    again: Option<Duration>,
    rests_until: Duration,
    panicked: bool,
}

#[derive(Default)]
pub(crate) struct Streak {
    failures: u32,
    refusal: Option<Refusal>,
}

/// While it lasts, the snapshot allows only the reads that one controller has declared.
struct Reading<'a> {
    cluster: &'a Snapshot,
    earlier: Option<Arc<Declared>>,
}

impl<'a> Reading<'a> {
    fn begin(cluster: &'a Snapshot, declared: &Arc<Declared>) -> Self {
        Self { cluster, earlier: cluster.declare(Some(declared.clone())) }
    }
}

impl Drop for Reading<'_> {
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

impl<C: Controller> Worker<C> {
    pub fn new(controller: C, interests: &mut Interests) -> Self {
        let (handlers, declared) = Handlers::declared(interests);
        Self {
            controller,
            handlers,
            declared: declared.into(),
            future_times: FutureTimes::default(),
            panic: None,
            queue: WorkQueue::new(),
            under_way: BTreeMap::new(),
            unseen: BTreeSet::new(),
            resting: BTreeMap::new(),
            failing: BTreeMap::new(),
            answers: BTreeMap::new(),
            blocked: BTreeMap::new(),
            tickets: 0,
        }
    }

    /// Lets `handle` name keys, and queues them.
    fn trigger(&mut self, moment: Moment, handle: impl FnOnce(&mut C, &Handlers<C>, &mut Trigger<C::Key>)) {
        let Moment { cluster, now, uptime } = moment;
        let mut trigger = Trigger { cluster, now, uptime, failing: &self.failing, keys: Vec::new() };
        if let Err(why) = catch(|| handle(&mut self.controller, &self.handlers, &mut trigger)) {
            error!(controller = C::NAME, why, "a handler panicked");
            self.panic = Some(why);
        }
        for key in trigger.keys {
            self.queue.add(key, |key| self.controller.priority(key, cluster));
        }
    }

    fn release_seen(&mut self, moment: Moment) {
        while let Some(&(revision, ticket)) = self.unseen.first()
            && revision <= moment.cluster.revision()
        {
            self.unseen.pop_first();
            let Some(Attempt { key, again, rests_until, .. }) = self.under_way.remove(&ticket) else {
                continue;
            };
            self.trigger(moment, |controller, _, trigger| controller.settled(&key, trigger));
            if moment.uptime < rests_until {
                self.resting.insert((rests_until, key), again);
            } else {
                self.queue.done(key, again, |key| self.controller.priority(key, moment.cluster));
            }
        }
        while let Some(rested) = self.resting.first_entry().filter(|rest| rest.key().0 <= moment.uptime) {
            let ((_, key), again) = rested.remove_entry();
            self.queue.done(key, again, |key| self.controller.priority(key, moment.cluster));
        }
    }

    fn unblock(&mut self, change: &AnyChange, cluster: &Snapshot) {
        if self.blocked.is_empty() {
            return;
        }
        let object = (change.resource.clone(), change.metadata().latest().key());
        for key in self.blocked.remove(&object).into_iter().flatten() {
            self.queue.add(key, |key| self.controller.priority(key, cluster));
        }
    }

    fn has_room(&self) -> bool {
        self.under_way.len() < MOST_PLANS_UNDER_WAY
    }
}

impl<C: Controller> Work for Worker<C> {
    fn name(&self) -> &'static str {
        C::NAME
    }

    fn observe(&mut self, changes: &[AnyChange], moment: Moment) {
        let _reading = Reading::begin(moment.cluster, &self.declared);
        for change in changes {
            self.trigger(moment, |controller, handlers, trigger| handlers.call(controller, change, trigger));
            self.unblock(change, moment.cluster);
        }
        self.release_seen(moment);
        self.queue.ring(moment.uptime, |key| self.controller.priority(key, moment.cluster));
    }

    fn plan_next(&mut self, moment: Moment) -> Option<(Ticket, Plan)> {
        let Moment { cluster, now, uptime } = moment;
        let _reading = Reading::begin(cluster, &self.declared);
        self.trigger(moment, |controller, _, trigger| controller.between_plans(trigger));
        let key = self.has_room().then(|| self.queue.take())??;
        let _span = info_span!("plan", controller = C::NAME, %key).entered();
        let refusal = self.failing.get(&key).and_then(|streak| streak.refusal.as_ref());
        let answers = self.answers.get(&key).map(Vec::as_slice).unwrap_or_default();
        let context = Context { cluster, now, uptime, refusal, answers, future_times: &self.future_times };
        let planned = catch(|| self.controller.plan(&key, &context));
        let panicked = planned.is_err();
        let plan = planned.unwrap_or_else(|why| {
            error!(controller = C::NAME, %key, why, "planning panicked");
            self.panic = Some(why);
            Plan::idle()
        });
        debug!(%plan);
        self.trigger(moment, |controller, _, trigger| controller.between_plans(trigger));
        if plan.query.is_none() {
            self.answers.remove(&key);
        }
        for blocker in &plan.blockers {
            self.blocked.entry(blocker.clone()).or_default().insert(key.clone());
        }

        let sleep = |time: Timestamp| Duration::try_from(time.duration_since(now)).unwrap_or_default();
        let again = plan.wake_at.map(|time| uptime + sleep(time).min(LONGEST_SLEEP));
        self.tickets += 1;
        self.under_way
            .insert(Ticket(self.tickets), Attempt { key, again, rests_until: Duration::ZERO, panicked });
        Some((Ticket(self.tickets), plan))
    }

    fn finish(
        &mut self,
        ticket: Ticket,
        Performance { revision, failure, answer, rests_until }: Performance,
        moment: Moment,
    ) {
        let Some(attempt) = self.under_way.get_mut(&ticket) else { return };
        attempt.rests_until = rests_until;
        let Attempt { key, again, panicked, .. } = attempt;
        if let Some(answer) = answer {
            self.answers.entry(key.clone()).or_default().push(answer);
            *again = Some(Duration::ZERO);
        } else if failure.is_none() && !*panicked {
            self.failing.remove(key);
        } else {
            let streak = self.failing.entry(key.clone()).or_default();
            streak.failures = streak.failures.saturating_add(1);
            let retry = moment.uptime + RETRY.after(streak.failures);
            *again = Some(again.map_or(retry, |wake_up| wake_up.min(retry)));
            match failure {
                None => {}
                Some(Refusal { error, .. }) if error.is_stale_view() => {
                    debug!(controller = C::NAME, %key, %error)
                }
                Some(refusal) => {
                    warn!(controller = C::NAME, %key, error = ?refusal.error.message, "a plan failed");
                    streak.refusal = Some(refusal);
                }
            }
        }
        self.unseen.insert((revision, ticket));
        let _reading = Reading::begin(moment.cluster, &self.declared);
        self.release_seen(moment);
    }

    fn has_panicked(&self, ticket: Ticket) -> bool {
        self.under_way.get(&ticket).is_some_and(|attempt| attempt.panicked)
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
        let rested = self.resting.first_key_value().map(|((until, _), _)| *until);
        self.queue.next_timer().into_iter().chain(rested).min()
    }
}
