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
    plan::{Action, Operation},
    worker::PlanResult,
};

/// For all plans together. It is high because concurrent writes share one flush of the server's disk.
const MAX_IN_FLIGHT: usize = 128;
const MAX_IN_FLIGHT_PER_PLAN: usize = 96;
/// How long a [deferrable](Write::deferrable) write waits if its plan also creates objects. Other controllers
/// act on the new objects at once, and would otherwise queue behind the status and all the work that it causes.
const DEFERRAL: Duration = Duration::from_millis(20);

#[derive(Clone)]
pub(crate) struct Executor {
    client: Client,
    options: proto::WriteOptions,
    pub recorder: Recorder,
    permits: Arc<Semaphore>,
}

/// A write that was made.
pub(crate) struct Written {
    pub revision: Revision,
    pub name: String,
}

impl Executor {
    pub fn new(client: Client, options: proto::WriteOptions, recorder: Recorder) -> Self {
        Self { client, options, recorder, permits: Arc::new(Semaphore::new(MAX_IN_FLIGHT)) }
    }

    pub async fn perform(&self, plan: Plan, source: &'static str) -> PlanResult {
        if let Some(query) = plan.query {
            return PlanResult::answered(query.clone().send(&self.client).await, query);
        }
        let creates = matches!(&plan.stages[..], [only] if only.iter().any(Action::creates_object));
        let send = |write: Write| async move {
            if creates && write.is_deferrable {
                sleep(DEFERRAL).await;
            }
            self.send(write).await
        };
        perform(plan, send, Effect::run, |subject, note| self.recorder.record(source, subject, note)).await
    }

    async fn send(&self, write: Write) -> Result<Written, ApiError> {
        let _permit = self.permits.acquire().await;
        // The server returns the object only if it generates the name, which the event needs.
        let quiet = !(write.key.name.is_empty() && matches!(write.verb, Verb::Create(_)));
        let name = write.key.name.clone();
        let options = proto::WriteOptions { quiet, ..self.options.clone() };
        // Boxed here because thousands of writes may wait for a permit, and only those that have one need the
        // memory of a call.
        let response = Box::pin(write.send(&self.client, options)).await?;
        let name = response.object.map_or_else(|| name.into(), |object| object.name);
        Ok(Written { revision: Revision(response.revision), name })
    }
}

/// Sends the plan's writes and makes its calls, stage by stage, and reports the events that its reasons give.
///
/// Creates use slow start, one at first and one more for each success, because whatever refuses one (a quota,
/// say) is likely to refuse them all. After a failure nothing more is sent, but the writes in flight are
/// awaited, so that the result accounts for each of them.
pub(crate) async fn perform<Sent, Called>(
    plan: Plan,
    send: impl Fn(Write) -> Sent,
    call: impl Fn(Effect) -> Called,
    record: impl Fn(&Subject, Note),
) -> PlanResult
where
    Sent: Future<Output = Result<Written, ApiError>>,
    Called: Future<Output = Result<Option<Write>, ApiError>>,
{
    let Plan { subject, stages, waits, .. } = plan;
    let record_note = |note: Option<Note>| {
        if let Some(mut note) = note
            && let Some(subject) = note.subject.take().as_ref().or(subject.as_ref())
        {
            record(subject, note);
        }
    };
    waits.iter().for_each(|reason| record_note(reason.note(Outcome::Waiting)));

    let mut result = PlanResult::default();
    for mut stage in stages {
        stage.sort_by_key(Action::creates_object);
        let creates = stage.iter().filter(|action| action.creates_object()).count();
        let mut window = stage.len() - creates + 1;
        let (mut unsent, mut in_flight) = (stage.into_iter(), FuturesUnordered::new());
        loop {
            while result.failure.is_none()
                && in_flight.len() < window.min(MAX_IN_FLIGHT_PER_PLAN)
                && let Some(action) = unsent.next()
            {
                let (is_create, Action { operation, reason }) = (action.creates_object(), action);
                let sent = match operation {
                    Operation::Write(write) => send(write).left_future(),
                    Operation::Effect(effect) => {
                        finish_effect(effect.name.clone(), call(effect), &send).right_future()
                    }
                };
                in_flight.push(async move { (sent.await, reason, is_create) });
            }
            let Some((sent, reason, is_create)) = in_flight.next().await else { break };
            match sent {
                Ok(Written { revision, name }) => {
                    window = if is_create { window + 1 } else { window - 1 };
                    result.revision = result.revision.max(revision);
                    record_note(reason.note(Outcome::Done(&name)));
                }
                Err(error) => {
                    if !error.is_stale_view() && !ends_term(&error) {
                        let note = reason.note(Outcome::Refused(&error));
                        record_note(note.map(|note| Note { cause: error.cause, ..note }));
                    }
                    result.note_failure(Refusal { error, reason });
                }
            }
        }
    }
    result
}

/// Waits for an effect, and sends the write that it ends with.
async fn finish_effect<Sent: Future<Output = Result<Written, ApiError>>>(
    name: String,
    call: impl Future<Output = Result<Option<Write>, ApiError>>,
    send: &impl Fn(Write) -> Sent,
) -> Result<Written, ApiError> {
    let revision = match call.await? {
        Some(write) => send(write).await?.revision,
        None => Revision::ZERO,
    };
    Ok(Written { revision, name })
}

/// A write whose outcome is unknown could still commit at any moment. Giving up the term fences it.
pub(crate) fn ends_term(error: &ApiError) -> bool {
    error.reason == ErrorReason::Deposed || error.is_outcome_unknown()
}

impl PlanResult {
    pub fn answered(answer: Answer, query: Query) -> Self {
        Self { answer: Some((query, answer)), ..Self::default() }
    }

    /// Keeps the most severe failure.
    fn note_failure(&mut self, failure: Refusal) {
        let severity = |failure: &Refusal| (ends_term(&failure.error), !failure.error.is_stale_view());
        self.revision = self.revision.max(failure.error.revision);
        if self.failure.as_ref().is_none_or(|earlier| severity(&failure) > severity(earlier)) {
            self.failure = Some(failure);
        }
    }
}
