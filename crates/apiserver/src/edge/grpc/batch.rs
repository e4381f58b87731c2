//! Many writes in one call. Each takes the path, the seat and the task that it would take alone.

use std::{iter, sync::Arc};

use flyball_api::{
    ApiError, ErrorReason,
    proto::{self, batched_write::Verb, objects_server::Objects, write_outcome},
};
use futures::{StreamExt, stream};
use prost::Message;
use tokio::task::{JoinSet, yield_now};
use tonic::{Request, Status};

use super::{Replies, Service};
use crate::{User, telemetry};

const MOST_WRITES: usize = 256;
/// With the largest object on top, a message is still within the 4 MiB that gRPC's clients take by default.
const FULL_MESSAGE_BYTES: usize = 512 << 10;

struct Progress {
    writes: JoinSet<(u32, Result<proto::WriteResponse, ApiError>)>,
    /// A refusal that is this server's fault. It also ends the stream, which turns a client to another server.
    failure: Option<ApiError>,
}

pub fn perform(
    service: &Service,
    user: &Arc<User>,
    proto::BatchRequest { writes }: proto::BatchRequest,
) -> Result<Replies<proto::BatchResponse>, ApiError> {
    if writes.len() > MOST_WRITES {
        return Err(ApiError::bad_request(format_args!("a batch holds at most {MOST_WRITES} writes")));
    }
    let begin = |(position, write): (u32, proto::BatchedWrite)| {
        let (service, user) = (service.clone(), user.clone());
        async move { (position, perform_one(&service, user, write).await) }
    };
    let progress = Progress { writes: (0..).zip(writes).map(begin).collect(), failure: None };
    Ok(stream::try_unfold(progress, Progress::report).boxed())
}

async fn perform_one(
    service: &Service,
    user: Arc<User>,
    write: proto::BatchedWrite,
) -> Result<proto::WriteResponse, ApiError> {
    fn sent_by<T>(user: Arc<User>, message: T) -> Request<T> {
        let mut request = Request::new(message);
        request.extensions_mut().insert(user);
        request
    }
    let (method, call) = match write.verb.ok_or_else(|| ApiError::bad_request("a write has no verb"))? {
        Verb::Create(request) => ("Create", service.create(sent_by(user, request))),
        Verb::Patch(request) => ("Patch", service.patch(sent_by(user, request))),
        Verb::Delete(request) => ("Delete", service.delete(sent_by(user, request))),
    };
    Ok(telemetry::time_batched(method, call).await?.into_inner())
}

impl Progress {
    /// Waits for one more write to end, and reports as many of those that have as fill a message.
    async fn report(mut self) -> Result<Option<(proto::BatchResponse, Self)>, Status> {
        let Some(first) = self.writes.join_next().await else {
            return self.failure.map_or(Ok(None), |failure| Err(failure.into()));
        };
        // Those that shared its flush are about to end too.
        yield_now().await;
        let (mut outcomes, mut bytes) = (Vec::new(), 0);
        for ended in iter::once(first).chain(iter::from_fn(|| self.writes.try_join_next())) {
            let (position, written) = ended.map_err(ApiError::internal)?;
            let result = match written {
                Ok(response) => write_outcome::Result::Done(response),
                Err(error) => {
                    if matches!(error.reason, ErrorReason::ServiceUnavailable | ErrorReason::Timeout) {
                        self.failure = Some(error.clone());
                    }
                    write_outcome::Result::Refused(error.into())
                }
            };
            let outcome = proto::WriteOutcome { position, result: Some(result) };
            bytes += outcome.encoded_len();
            outcomes.push(outcome);
            if bytes >= FULL_MESSAGE_BYTES {
                break;
            }
        }
        Ok(Some((proto::BatchResponse { outcomes }, self)))
    }
}
