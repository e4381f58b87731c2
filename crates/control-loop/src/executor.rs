//! Performs plans, for every controller. Each write carries the leader's term.

#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

use flyball_api::{ApiError, ErrorReason, Revision, proto};
use flyball_client::Client;
use futures::{FutureExt, StreamExt, stream::FuturesUnordered};
use tokio::{sync::Semaphore, time::sleep};

use crate::{
    Answer, Note, Outcome, Plan, Query, Recorder, Refusal, Subject, Verb, Write,
    effect::Effect,
    plan::{Action, Deed},
    worker::Performance,
};

/// For all plans together. Writes that are in flight at once share a flush of the disk.
const MOST_IN_FLIGHT: usize = 128;
const MOST_IN_FLIGHT_PER_PLAN: usize = 96;
/// How long a status waits if its plan also creates objects. Other controllers act on those at once, and
/// would otherwise queue behind a report and all that it sets off.
const HEAD_START: Duration = Duration::from_millis(20);

#[derive(Clone)]
pub(crate) struct Executor {
    client: Client,
    options: proto::WriteOptions,
    pub recorder: Recorder,
    slots: Arc<Semaphore>,
}

/// A write that was made.
pub(crate) struct Receipt {
    pub revision: Revision,
    pub name: String,
}

impl Executor {
    pub fn new(client: Client, options: proto::WriteOptions, recorder: Recorder) -> Self {
        Self { client, options, recorder, slots: Arc::new(Semaphore::new(MOST_IN_FLIGHT)) }
    }

    pub async fn perform(&self, plan: Plan, source: &'static str) -> Performance {
        if let Some(query) = plan.query {
            return Performance::answered(query.clone().send(&self.client).await, query);
        }
        let creates = matches!(&plan.stages[..], [only] if only.iter().any(Action::creates_object));
        let send = |write: Write| async move {
            if creates && write.subresource == "status" {
                sleep(HEAD_START).await;
            }
            self.send(write).await
        };
        perform(plan, send, Effect::run, |subject, note| self.recorder.record(source, subject, note)).await
    }

    async fn send(&self, write: Write) -> Result<Receipt, ApiError> {
        let _slot = self.slots.acquire().await;
        // The object is asked for only to learn a generated name.
        let quiet = !(write.key.name.is_empty() && matches!(write.verb, Verb::Create(_)));
        let name = write.key.name.clone();
        let options = proto::WriteOptions { quiet, ..self.options.clone() };
        // Thousands may wait for a slot, so only those that have one get the room that a call takes.
        let response = Box::pin(write.send(&self.client, options)).await?;
        let name = response.object.map_or_else(|| name.into(), |object| object.name);
        Ok(Receipt { revision: Revision(response.revision), name })
    }
}

/// Sends the plan's writes and makes its calls, stage by stage, and reports the events that its reasons give.
///
/// Creates start slowly, one and then one more for each success, because whatever refuses one (a
/// quota, say) is likely to refuse them all. After a failure nothing more is sent, but the writes
/// in flight are awaited, so that the performance accounts for each of them.
pub(crate) async fn perform<Sent, Called>(
    plan: Plan,
    send: impl Fn(Write) -> Sent,
    call: impl Fn(Effect) -> Called,
    record: impl Fn(&Subject, Note),
) -> Performance
where
    Sent: Future<Output = Result<Receipt, ApiError>>,
    Called: Future<Output = Result<Option<Write>, ApiError>>,
{
    let Plan { subject, stages, waits, .. } = plan;
    let announce = |note: Option<Note>| {
        if let Some(mut note) = note
            && let Some(subject) = note.subject.take().as_ref().or(subject.as_ref())
        {
            record(subject, note);
        }
    };
    waits.iter().for_each(|reason| announce(reason.note(Outcome::Waiting)));

    let mut performance = Performance::default();
    for mut stage in stages {
        stage.sort_by_key(Action::creates_object);
        let creates = stage.iter().filter(|action| action.creates_object()).count();
        let mut window = stage.len() - creates + 1;
        let (mut unsent, mut in_flight) = (stage.into_iter(), FuturesUnordered::new());
        loop {
            while performance.failure.is_none()
                && in_flight.len() < window.min(MOST_IN_FLIGHT_PER_PLAN)
                && let Some(action) = unsent.next()
            {
                let (is_create, Action { deed, reason }) = (action.creates_object(), action);
                let sent = match deed {
                    Deed::Write(write) => send(write).left_future(),
                    Deed::Effect(effect) => conclude(effect.name.clone(), call(effect), &send).right_future(),
                };
                in_flight.push(async move { (sent.await, reason, is_create) });
            }
            let Some((result, reason, is_create)) = in_flight.next().await else { break };
            match result {
                Ok(Receipt { revision, name }) => {
                    window = if is_create { window + 1 } else { window - 1 };
                    performance.revision = performance.revision.max(revision);
                    announce(reason.note(Outcome::Done(&name)));
                }
                Err(error) => {
                    if !error.is_stale_view() && !ends_term(&error) {
                        announce(reason.note(Outcome::Refused(&error)));
                    }
                    performance.note_failure(Refusal { error, reason });
                }
            }
        }
    }
    performance
}

/// Waits for an effect, and sends the write that it ends with.
async fn conclude<Sent: Future<Output = Result<Receipt, ApiError>>>(
    name: String,
    call: impl Future<Output = Result<Option<Write>, ApiError>>,
    send: &impl Fn(Write) -> Sent,
) -> Result<Receipt, ApiError> {
    let revision = match call.await? {
        Some(write) => send(write).await?.revision,
        None => Revision::ZERO,
    };
    Ok(Receipt { revision, name })
}

/// A write of unknown outcome could still commit at any moment, unless its term is over.
pub(crate) fn ends_term(error: &ApiError) -> bool {
    error.reason == ErrorReason::Deposed || error.is_outcome_unknown()
}

impl Performance {
    pub fn answered(answer: Answer, query: Query) -> Self {
        Self { answer: Some((query, answer)), ..Self::default() }
    }

    /// Keeps the gravest failure.
    fn note_failure(&mut self, failure: Refusal) {
        let gravity = |failure: &Refusal| (ends_term(&failure.error), !failure.error.is_stale_view());
        self.revision = self.revision.max(failure.error.revision);
        if self.failure.as_ref().is_none_or(|earlier| gravity(&failure) > gravity(earlier)) {
            self.failure = Some(failure);
        }
    }
}
