//! Performs plans, for every controller. Each write carries the leader's term.

#[cfg(test)]
mod tests;

use std::sync::Arc;

use flyball_api::{ApiError, ErrorReason, Revision, proto};
use flyball_client::Client;
use futures::{StreamExt, stream::FuturesUnordered};
use tokio::sync::Semaphore;

use crate::{
    Answer, Note, Outcome, Plan, Query, Recorder, Refusal, Subject, Verb, Write, plan::Action,
    worker::Performance,
};

/// For all plans together. Writes that are in flight at once share a flush of the disk.
const MOST_IN_FLIGHT: usize = 192;
const MOST_IN_FLIGHT_PER_PLAN: usize = 96;

#[derive(Clone)]
pub(crate) struct Executor {
    client: Client,
    options: proto::WriteOptions,
    recorder: Recorder,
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
        perform(plan, |write| self.send(write), |subject, note| self.recorder.record(source, subject, note))
            .await
    }

    async fn send(&self, write: Write) -> Result<Receipt, ApiError> {
        let _slot = self.slots.acquire().await;
        let Write { resource, key, subresource, verb, live_owner } = write;
        let target = Some(proto::Target::new(&resource, &key).subresource(subresource));
        // The object is asked for only to learn a generated name.
        let quiet = !(key.name.is_empty() && matches!(verb, Verb::Create(_)));
        let options = Some(proto::WriteOptions { live_owner, quiet, ..self.options.clone() });
        let response = match verb {
            Verb::Create(body) => {
                self.client.create(proto::CreateRequest { target, json: body.to_string(), options }).await
            }
            Verb::Patch(patch) => {
                self.client
                    .patch(proto::PatchRequest {
                        target,
                        json: patch.to_string(),
                        options,
                        ..Default::default()
                    })
                    .await
            }
            Verb::Delete(deletion) => {
                self.client.delete(proto::DeleteRequest { target, deletion: Some(deletion), options }).await
            }
            Verb::DeleteCollection(deletion) => {
                let selection = Some(proto::Selection::all(&resource).namespace(&key.namespace));
                self.client
                    .delete_collection(proto::DeleteCollectionRequest {
                        selection,
                        deletion: Some(deletion),
                        options,
                    })
                    .await
            }
        }?;
        let name = response.object.map_or_else(|| key.name.into(), |object| object.name);
        Ok(Receipt { revision: Revision(response.revision), name })
    }
}

/// Sends the plan's writes, stage by stage, and reports the events that its reasons give.
///
/// Creates start slowly, one and then one more for each success, because whatever refuses one (a
/// quota, say) is likely to refuse them all. After a failure nothing more is sent, but the writes
/// in flight are awaited, so that the performance accounts for each of them.
pub(crate) async fn perform<F: Future<Output = Result<Receipt, ApiError>>>(
    plan: Plan,
    send: impl Fn(Write) -> F,
    record: impl Fn(&Subject, Note),
) -> Performance {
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
        stage.sort_by_key(|action| action.write.creates_object());
        let creates = stage.iter().filter(|action| action.write.creates_object()).count();
        let mut window = stage.len() - creates + 1;
        let (mut unsent, mut in_flight) = (stage.into_iter(), FuturesUnordered::new());
        loop {
            while performance.failure.is_none()
                && in_flight.len() < window.min(MOST_IN_FLIGHT_PER_PLAN)
                && let Some(Action { write, reason }) = unsent.next()
            {
                let (is_create, sent) = (write.creates_object(), send(write));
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
