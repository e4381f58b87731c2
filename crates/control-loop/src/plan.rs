//! What a controller has decided: writes in stages, what it is waiting for, and when to look again.

use std::{any::Any, fmt, sync::Arc};

use flyball_api::{ApiError, Kind};
use jiff::Timestamp;

use crate::{Note, Query, Subject, Write};

/// Why a controller writes or waits. Each controller has an enum of these.
pub trait Reason: Any + fmt::Debug + Send + Sync {
    /// The event, if any, that tells users how it went.
    fn note(&self, _outcome: Outcome) -> Option<Note> {
        None
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Outcome<'a> {
    /// The write was made to the object of this name, which the server may have generated.
    Done(&'a str),
    Refused(&'a ApiError),
    /// The reason is that of a wait.
    Waiting,
}

/// The writes of a stage go out together, and the next stage follows once all have succeeded.
/// A failure ends the plan.
#[derive(Debug, Default)]
#[must_use]
pub struct Plan {
    pub(crate) subject: Option<Subject>,
    /// Only the last may be empty.
    pub(crate) stages: Vec<Vec<Action>>,
    pub(crate) waits: Vec<Box<dyn Reason>>,
    pub(crate) wake_at: Option<Timestamp>,
    pub(crate) query: Option<Query>,
}

#[derive(Debug)]
pub(crate) struct Action {
    pub write: Write,
    pub reason: Arc<dyn Reason>,
}

impl Plan {
    pub fn idle() -> Self {
        Self::default()
    }

    /// An empty plan, whose events will be about `object`.
    pub fn about<K: Kind>(object: &K) -> Self {
        Self { subject: Some(Subject::of(object)), ..Self::default() }
    }

    /// Adds a write to the current stage. `None`, which stands for "nothing to change", adds nothing.
    pub fn write(&mut self, write: impl Into<Option<Write>>, reason: impl Reason) {
        let Some(write) = write.into() else { return };
        let action = Action { write, reason: Arc::new(reason) };
        match self.stages.last_mut() {
            Some(stage) => stage.push(action),
            None => self.stages.push(vec![action]),
        }
    }

    /// Like [`write`](Self::write), for a plan that is one expression.
    pub fn with(mut self, write: impl Into<Option<Write>>, reason: impl Reason) -> Self {
        self.write(write, reason);
        self
    }

    /// Holds the writes that follow until the earlier ones have succeeded.
    pub fn then(&mut self) {
        if self.stages.last().is_some_and(|stage| !stage.is_empty()) {
            self.stages.push(Vec::new());
        }
    }

    /// Says what holds the controller up, until something that it watches changes.
    pub fn wait(&mut self, reason: impl Reason) {
        self.waits.push(Box::new(reason));
    }

    /// Asks to be planned again at `time`, or at an earlier wake-up.
    pub fn wake_at(&mut self, time: Timestamp, reason: impl Reason) {
        self.wake_at = Some(self.wake_at.map_or(time, |other| other.min(time)));
        self.wait(reason);
    }

    pub fn writes(&self) -> impl Iterator<Item = &Write> {
        self.stages.iter().flatten().map(|action| &action.write)
    }

    pub fn has_writes(&self) -> bool {
        self.writes().next().is_some()
    }

    /// Whether the executor has nothing to do.
    pub(crate) fn is_inert(&self) -> bool {
        !self.has_writes()
            && self.query.is_none()
            && self.waits.iter().all(|wait| wait.note(Outcome::Waiting).is_none())
    }
}

/// One line for each write and wait, made for snapshot tests. Identical lines are counted.
impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lines = Vec::from_iter(self.query.as_ref().map(Query::to_string));
        for (index, stage) in self.stages.iter().enumerate() {
            let described: Vec<_> =
                stage.iter().map(|action| format!("{}: {:?}", action.write, action.reason)).collect();
            let then = if index > 0 { "then " } else { "" };
            lines.extend(described.chunk_by(PartialEq::eq).map(|same| match same.len() {
                1 => format!("{then}{}", same[0]),
                count => format!("{then}{} x{count}", same[0]),
            }));
        }
        lines.extend(self.waits.iter().map(|reason| format!("wait: {reason:?}")));
        lines.extend(self.wake_at.map(|time| format!("wake at {}s", time.as_duration().as_secs_f64())));
        f.write_str(&if lines.is_empty() { "idle".into() } else { lines.join("\n") })
    }
}
