//! Writes that start in the same tick share one `Batch` call, which costs client and server far less than a
//! call for each.
//!
//! No write is delayed to fill a batch, and each succeeds or fails by itself. A call is cancelled once all its
//! callers have stopped waiting, so it is not sent later when a server comes back.

use std::{iter, mem, sync::Arc};

use flyball_api::{
    ApiError, ErrorReason,
    proto::{self, batched_write::Verb, objects_client::ObjectsClient, write_outcome},
};
use parking_lot::Mutex;
use prost::Message;
use tokio::{sync::oneshot, task::yield_now, time::timeout};

use crate::{Transport, transport::CALL_TIMEOUT};

const MAX_WRITES: usize = 128;
/// A larger write gets a call of its own, so that a full batch stays within the server's request size limit.
const MAX_BYTES_PER_WRITE: usize = 16 * 1024;

type Outcome = Result<proto::WriteResponse, ApiError>;
type Objects = ObjectsClient<Transport>;

/// The writes that are about to be sent.
#[derive(Clone, Default)]
pub struct Batcher(Arc<Mutex<Vec<PendingWrite>>>);

type PendingWrite = (proto::BatchedWrite, oneshot::Sender<Outcome>);

impl Batcher {
    pub async fn send(self, objects: Objects, write: proto::BatchedWrite) -> Outcome {
        if write.encoded_len() > MAX_BYTES_PER_WRITE {
            return Box::pin(send_single(objects, write)).await;
        }
        let (reply, outcome) = oneshot::channel();
        let is_first = {
            let mut waiting = self.0.lock();
            waiting.push((write, reply));
            waiting.len() == 1
        };
        if is_first {
            tokio::spawn(self.flush(objects));
        }
        outcome.await.unwrap_or_else(|_| Err(no_answer()))
    }

    async fn flush(self, objects: Objects) {
        // Let the other tasks that are ready add their writes first.
        yield_now().await;
        let waiting = mem::take(&mut *self.0.lock());
        let mut wanted = waiting.into_iter().filter(|(_, reply)| !reply.is_closed());
        let batches = iter::repeat_with(|| Vec::from_iter(wanted.by_ref().take(MAX_WRITES)));
        for batch in batches.take_while(|batch| !batch.is_empty()) {
            match <[_; 1]>::try_from(batch) {
                Ok([(write, mut reply)]) => {
                    let sent = send_single(objects.clone(), write);
                    tokio::spawn(async move {
                        if let Some(outcome) = unless_abandoned(vec![&mut reply], sent).await {
                            drop(reply.send(outcome));
                        }
                    });
                }
                Err(batch) => drop(tokio::spawn(timeout(CALL_TIMEOUT, send_batch(objects.clone(), batch)))),
            }
        }
    }
}

pub async fn send_single(mut objects: Objects, write: proto::BatchedWrite) -> Outcome {
    let response = match write.verb.ok_or_else(|| ApiError::bad_request("a write has no verb"))? {
        Verb::Create(request) => objects.create(request).await,
        Verb::Patch(request) => objects.patch(request).await,
        Verb::Delete(request) => objects.delete(request).await,
    };
    Ok(response?.into_inner())
}

/// A write that is still unanswered when the stream ends may have committed. Its caller gets [`no_answer`].
async fn send_batch(mut objects: Objects, batch: Vec<PendingWrite>) {
    let (writes, mut replies): (Vec<_>, Vec<_>) =
        batch.into_iter().map(|(write, reply)| (write, Some(reply))).unzip();
    let call = objects.batch(proto::BatchRequest { writes });
    let Some(response) = unless_abandoned(replies.iter_mut().flatten().collect(), call).await else { return };
    let mut stream = match response {
        Ok(response) => response.into_inner(),
        Err(status) => {
            let error = ApiError::from(status);
            return replies.into_iter().flatten().for_each(|reply| drop(reply.send(Err(error.clone()))));
        }
    };
    while let Ok(Some(proto::BatchResponse { outcomes })) = stream.message().await {
        for proto::WriteOutcome { position, result } in outcomes {
            let outcome = match result {
                Some(write_outcome::Result::Done(response)) => Ok(response),
                Some(write_outcome::Result::Refused(refusal)) => Err(refusal.into()),
                None => Err(no_answer()),
            };
            if let Some(reply) = replies.get_mut(position as usize).and_then(Option::take) {
                drop(reply.send(outcome));
            }
        }
    }
}

async fn unless_abandoned<F: Future>(
    replies: Vec<&mut oneshot::Sender<Outcome>>,
    call: F,
) -> Option<F::Output> {
    let abandoned = async {
        for reply in replies {
            reply.closed().await;
        }
    };
    tokio::select! {
        biased;
        () = abandoned => None,
        outcome = call => Some(outcome),
    }
}

fn no_answer() -> ApiError {
    ApiError::new(ErrorReason::Unreachable, "no answer from the API server")
}

#[cfg(test)]
mod tests {
    use std::{future::pending, time::Duration};

    use tokio::{sync::mpsc, task::JoinSet};

    use super::*;
    use crate::Client;

    #[tokio::test(start_paused = true)]
    async fn writes_made_together_share_a_call_which_ends_when_nobody_waits_for_it() {
        for (writes, method) in [(1, "Create"), (3, "Batch")] {
            let (report, mut calls) = mpsc::unbounded_channel();
            let silent = tower::service_fn(move |request: http::Request<_>| {
                let (in_flight, ended) = oneshot::channel::<()>();
                report.send((request.uri().path().to_owned(), ended)).unwrap();
                async move {
                    let _in_flight = in_flight;
                    pending().await
                }
            });
            let client = Client::over(move || Transport::new(silent.clone())).batching();
            let create = |client: Client| async move { client.create(Default::default()).await };
            let writers = JoinSet::from_iter(iter::repeat_n(client, writes).map(create));
            let (path, ended) = calls.recv().await.unwrap();
            assert!(path.ends_with(method), "{path}");
            drop(writers);
            assert!(timeout(Duration::from_secs(1), ended).await.is_ok());
            assert!(calls.try_recv().is_err());
        }
    }
}
