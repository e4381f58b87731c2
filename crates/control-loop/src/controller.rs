//! What a controller is, and what it is given to decide with.

mod stored_times;
mod watches;

use std::{fmt::Display, sync::Arc, time::Duration};

use flyball_api::ApiError;
use jiff::Timestamp;

pub use self::watches::{Trigger, Watches};
pub(crate) use self::{stored_times::FutureTimes, watches::Handlers};
use crate::{Answer, Plan, Query, Reason, Snapshot};

/// Decides what to do about one key at a time, and does nothing itself.
///
/// A key is planned when a handler has queued it, when the wake-up of its last plan is due, or after a backoff
/// when that plan failed. It is never planned while its last plan is being performed, nor before the snapshot
/// shows what that plan wrote. After a plan that listed many objects, the key is debounced for 50 µs for each
/// and at most 2 s, so that one pass over them answers many changes.
///
/// Each term of leadership starts with a fresh clone, which is told of every object as an addition.
/// What a controller remembers therefore never outlives the term in which it learned it. A jump of the
/// clock ends the term.
pub trait Controller: Clone + Send + 'static {
    /// In logs, and as the source of events.
    const NAME: &'static str;

    /// What one plan is about. It is usually an [`ObjectKey`](crate::ObjectKey).
    type Key: Clone + Ord + Display + Send + 'static;

    /// Declares the kinds that `plan` reads, and which keys a change to them concerns. To read any other is a panic.
    fn watches(watches: &mut Watches<Self>);

    /// Compares what is wanted with what there is, and says what to do about it.
    ///
    /// It must not block, read a clock or do I/O: see [`Plan::effect`]. The key's object may be gone.
    /// A panic is logged, and the key is retried.
    fn plan(&mut self, key: &Self::Key, cx: &Context) -> Plan;

    /// Of the keys that are due, those with the highest priority are planned first.
    fn priority(&self, _key: &Self::Key, _cluster: &Snapshot) -> i32 {
        0
    }

    /// Called when the key's last plan is over and the snapshot shows its writes. A controller that assumed the
    /// plan's success, such as by reserving something for it, drops that assumption here.
    fn settled(&mut self, _key: &Self::Key, _trigger: &mut Trigger<Self::Key>) {}

    /// Runs before and after each plan, when the handlers have seen all that the snapshot holds.
    /// It may queue keys in answer to many changes at once, or to what a plan has decided.
    fn between_plans(&mut self, _trigger: &mut Trigger<Self::Key>) {}
}

/// Everything that a plan may depend on.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    /// Every kind that the controller watches, at one revision.
    pub cluster: &'a Snapshot,
    /// The time of day.
    pub now: Timestamp,
    /// How long this term has lasted, on a clock that never jumps.
    pub uptime: Duration,
    /// Set from the moment the API server refuses one of this key's writes, or an effect fails, until a
    /// plan succeeds. A conflict is no refusal.
    pub refusal: Option<&'a Refusal>,
    pub(crate) answers: &'a [(Query, Answer)],
    pub(crate) future_times: &'a FutureTimes,
}

impl<'a> Context<'a> {
    /// The answer to `query`, or else the plan that asks for it, after which the key is planned again.
    /// Answers are kept until a plan asks nothing.
    pub fn ask(&self, query: Query) -> Result<&'a Answer, Box<Plan>> {
        let answer = self.answers.iter().find(|(asked, _)| *asked == query).map(|(_, answer)| answer);
        answer.ok_or_else(|| Plan { query: Some(query), ..Plan::idle() }.into())
    }
}

/// A write that the API server refused, or an effect that failed.
#[derive(Clone, Debug)]
pub struct Refusal {
    /// What went wrong.
    pub error: ApiError,
    pub(crate) reason: Arc<dyn Reason>,
}

impl Refusal {
    /// Why the write was planned, if that reason is an `R`.
    pub fn reason<R: Reason>(&self) -> Option<&R> {
        (self.reason.as_ref() as &dyn std::any::Any).downcast_ref()
    }
}

/// What is remembered of a key from a failed plan until one succeeds.
#[derive(Default)]
pub(crate) struct RetryState {
    pub failures: u32,
    pub refusal: Option<Refusal>,
}
