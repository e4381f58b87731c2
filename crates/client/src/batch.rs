//! Sends the writes that are made at the same moment in one call, which costs both ends far less than a
//! call for each.
//!
//! No write waits for company, nor for the outcome of another. Each succeeds or fails by itself.
//! A call that all its writers have stopped waiting for is dropped, so it is not made once a server is back.

use std::{iter, mem, sync::Arc};

use flyball_api::{
    ApiError, ErrorReason,
    proto::{self, batched_write::Verb, objects_client::ObjectsClient, write_outcome},
};
use parking_lot::Mutex;
use prost::Message;
use tokio::{sync::oneshot, task::yield_now, time::timeout};

use crate::{Transport, transport::CALL_TIMEOUT};

const MOST_WRITES: usize = 128;
/// A larger write goes alone, so that a full batch stays within the server's limit on a request.
const MOST_BYTES_PER_WRITE: usize = 16 * 1024;

type Outcome = Result<proto::WriteResponse, ApiError>;
type Objects = ObjectsClient<Transport>;

/// The writes that are about to be sent.
#[derive(Clone, Default)]
pub struct Outbox(Arc<Mutex<Vec<Letter>>>);

type Letter = (proto::BatchedWrite, oneshot::Sender<Outcome>);

impl Outbox {
    pub async fn send(self, objects: Objects, write: proto::BatchedWrite) -> Outcome {
        if write.encoded_len() > MOST_BYTES_PER_WRITE {
            return Box::pin(send_alone(objects, write)).await;
        }
        let (reply, outcome) = oneshot::channel();
        let is_first = {
            let mut waiting = self.0.lock();
            waiting.push((write, reply));
            waiting.len() == 1
        };
        if is_first {
            tokio::spawn(self.empty(objects));
        }
        outcome.await.unwrap_or_else(|_| Err(unanswered()))
    }

    async fn empty(self, objects: Objects) {
        // The tasks that are ready to run add their writes first.
        yield_now().await;
        let waiting = mem::take(&mut *self.0.lock());
        let mut wanted = waiting.into_iter().filter(|(_, reply)| !reply.is_closed());
        let batches = iter::repeat_with(|| Vec::from_iter(wanted.by_ref().take(MOST_WRITES)));
        for batch in batches.take_while(|batch| !batch.is_empty()) {
            match <[_; 1]>::try_from(batch) {
                Ok([(write, mut reply)]) => {
                    let sent = send_alone(objects.clone(), write);
                    tokio::spawn(async move {
                        if let Some(outcome) = while_wanted(vec![&mut reply], sent).await {
                            drop(reply.send(outcome));
                        }
                    });
                }
                Err(batch) => {
                    drop(tokio::spawn(timeout(CALL_TIMEOUT, send_together(objects.clone(), batch))))
                }
            }
        }
    }
}

pub async fn send_alone(mut objects: Objects, write: proto::BatchedWrite) -> Outcome {
    let response = match write.verb.ok_or_else(|| ApiError::bad_request("a write has no verb"))? {
        Verb::Create(request) => objects.create(request).await,
        Verb::Patch(request) => objects.patch(request).await,
        Verb::Delete(request) => objects.delete(request).await,
    };
    Ok(response?.into_inner())
}

/// However the stream ends, the writes that it has not answered may have committed.
async fn send_together(mut objects: Objects, batch: Vec<Letter>) {
    let (writes, mut replies): (Vec<_>, Vec<_>) =
        batch.into_iter().map(|(write, reply)| (write, Some(reply))).unzip();
    let call = objects.batch(proto::BatchRequest { writes });
    let Some(response) = while_wanted(replies.iter_mut().flatten().collect(), call).await else { return };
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
                None => Err(unanswered()),
            };
            if let Some(reply) = replies.get_mut(position as usize).and_then(Option::take) {
                drop(reply.send(outcome));
            }
        }
    }
}

async fn while_wanted<F: Future>(replies: Vec<&mut oneshot::Sender<Outcome>>, call: F) -> Option<F::Output> {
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

fn unanswered() -> ApiError {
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
                let (under_way, ended) = oneshot::channel::<()>();
                report.send((request.uri().path().to_owned(), ended)).unwrap();
                async move {
                    let _under_way = under_way;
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
