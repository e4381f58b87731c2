//! What a controller has decided: writes in stages, what it is waiting for, and when to look again.

mod finalizer;
mod owned;

use std::{any::Any, fmt, sync::Arc};

use flyball_api::{ApiError, Kind, ObjectKey, ResourceId};
use jiff::Timestamp;

pub use self::owned::NameTaken;
use crate::{EffectResult, Note, Query, Subject, Write, effect::Effect};

/// Why a controller writes or waits. It shows in a plan's text, and may give an event.
///
/// A string will do where no event is wanted. Most controllers have an enum:
///
/// ```
/// # use flyball_control_loop::*;
/// #[derive(Debug)]
/// enum Why {
///     Expired,
///     StatusChanged,
/// }
///
/// impl Reason for Why {
///     fn note(&self, outcome: Outcome) -> Option<Note> {
///         match (self, outcome) {
///             (Self::Expired, Outcome::Done(name)) => Some(Note::normal("Expired", format!("Deleted {name}"))),
///             (_, Outcome::Refused(error)) => Some(Note::warning("Failed", error)),
///             _ => None,
///         }
///     }
/// }
/// ```
pub trait Reason: Any + fmt::Debug + Send + Sync {
    /// The event, if any, that tells users how it went.
    fn note(&self, _outcome: Outcome) -> Option<Note> {
        None
    }
}

impl Reason for &'static str {}

/// What came of a write, an effect or a wait.
#[derive(Clone, Copy, Debug)]
pub enum Outcome<'a> {
    /// The write was made to the object of this name, which the server may have generated.
    /// For an effect, the name is its own.
    Done(&'a str),
    /// The write was refused, or the effect failed. A conflict is not reported.
    Refused(&'a ApiError),
    /// The reason is that of a wait.
    Waiting,
}

/// What a controller has decided: writes and effects in stages, what it waits for, and when to look again.
///
/// All of a stage goes out together, and the next stage follows once all of it has succeeded. A failure
/// ends the plan. The key is then planned again after 10 ms, and twice as long each time up to 2 minutes.
///
/// ```
/// # use flyball_control_loop::{kinds::ConfigMap, *};
/// let named = |name| ConfigMap { metadata: Meta::named(&ObjectKey::new("shop", name)), ..Default::default() };
/// let mut plan = Plan::idle();
/// plan.write(Write::create(&named("new")), "moved");
/// plan.then();
/// plan.write(Write::delete(&named("old")), "moved");
/// assert_eq!(plan.to_string(), "create ConfigMap new: \"moved\"\nthen delete ConfigMap old: \"moved\"");
/// ```
#[derive(Debug, Default)]
#[must_use]
pub struct Plan {
    pub(crate) subject: Option<Subject>,
    /// Only the last may be empty.
    pub(crate) stages: Vec<Vec<Action>>,
    pub(crate) waits: Vec<Box<dyn Reason>>,
    pub(crate) wake_at: Option<Timestamp>,
    pub(crate) query: Option<Query>,
    /// The next change to any of these objects queues the plan's key.
    pub(crate) blockers: Vec<(ResourceId, ObjectKey)>,
}

#[derive(Debug)]
pub(crate) struct Action {
    pub operation: Operation,
    pub reason: Arc<dyn Reason>,
}

#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "nearly all are writes")]
pub(crate) enum Operation {
    Write(Write),
    Effect(Effect),
}

impl Action {
    pub fn write(&self) -> Option<&Write> {
        match &self.operation {
            Operation::Write(write) => Some(write),
            Operation::Effect(_) => None,
        }
    }

    pub fn creates_object(&self) -> bool {
        self.write().is_some_and(Write::creates_object)
    }
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.operation {
            Operation::Write(write) => write!(f, "{write}: {:?}", self.reason),
            Operation::Effect(effect) => write!(f, "{}: {:?}", effect.name, self.reason),
        }
    }
}

impl Plan {
    /// A plan to do nothing, which more can be added to.
    pub fn idle() -> Self {
        Self::default()
    }

    /// An empty plan, whose events will be about `object`.
    pub fn about<K: Kind>(object: &K) -> Self {
        Self { subject: Some(Subject::of(object)), ..Self::default() }
    }

    /// Adds a write to the current stage. `None`, which stands for "nothing to change", adds nothing.
    pub fn write(&mut self, write: impl Into<Option<Write>>, reason: impl Reason) {
        if let Some(write) = write.into() {
            self.push(Action { operation: Operation::Write(write), reason: Arc::new(reason) });
        }
    }

    /// Adds a call to a system outside the cluster to the current stage. `name` says what it does, as in
    /// "cannot *create the bucket*".
    ///
    /// `call` is first polled when its stage is performed. It may end with a write that records what it
    /// learned, which is sent at once. An error, a panic or five minutes without an answer fail the plan.
    ///
    /// **A call must be safe to repeat and to cancel.** Fencing covers only the cluster: a call may be cut
    /// short by a crash or a lost election, and a leader that was frozen may finish one after its successor
    /// has begun. Every plan that holds it makes it again, so plan it only while the status says that it is due.
    ///
    /// ```
    /// # use flyball_control_loop::{kinds::ConfigMap, *};
    /// # async fn upload(_: &ConfigMap) -> std::io::Result<String> { Ok(String::new()) }
    /// # let (mut plan, map) = (Plan::idle(), &ConfigMap::default());
    /// if map.metadata.annotation("example.com/copy").is_none() {
    ///     let map = map.clone();
    ///     let call = async move {
    ///         let url = upload(&map).await?;
    ///         Ok(Write::update(&map, |map| drop(map.metadata.annotations.insert("example.com/copy".into(), url))))
    ///     };
    ///     plan.effect("upload a copy", call, "no copy yet");
    /// }
    /// assert_eq!(plan.to_string(), r#"upload a copy: "no copy yet""#);
    /// ```
    pub fn effect(
        &mut self,
        name: impl Into<String>,
        call: impl Future<Output = EffectResult> + Send + 'static,
        reason: impl Reason,
    ) {
        let effect = Effect { name: name.into(), call: Box::pin(call) };
        self.push(Action { operation: Operation::Effect(effect), reason: Arc::new(reason) });
    }

    /// Like [`write`](Self::write), for a plan that is one expression.
    pub fn with(mut self, write: impl Into<Option<Write>>, reason: impl Reason) -> Self {
        self.write(write, reason);
        self
    }

    /// Holds the writes and effects that follow until the earlier ones have succeeded.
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

    /// The writes of all stages, in order.
    pub fn writes(&self) -> impl Iterator<Item = &Write> {
        self.stages.iter().flatten().filter_map(Action::write)
    }

    /// Whether any stage has a write.
    pub fn has_writes(&self) -> bool {
        self.writes().next().is_some()
    }

    /// Whether the executor has nothing to do.
    pub(crate) fn is_noop(&self) -> bool {
        self.stages.is_empty()
            && self.query.is_none()
            && self.waits.iter().all(|wait| wait.note(Outcome::Waiting).is_none())
    }

    fn push(&mut self, action: Action) {
        match self.stages.last_mut() {
            Some(stage) => stage.push(action),
            None => self.stages.push(vec![action]),
        }
    }
}

/// One line for each write, effect and wait, made for snapshot tests. Identical lines are counted.
impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lines = Vec::from_iter(self.query.as_ref().map(Query::to_string));
        for (index, stage) in self.stages.iter().enumerate() {
            let described: Vec<_> = stage.iter().map(Action::to_string).collect();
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
