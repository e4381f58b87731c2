//! Reports the outcomes of a batch's calls, each as soon as it is known.

use std::iter;

use flyball_api::{
    ApiError, ErrorReason,
    proto::{self, write_outcome},
};
use futures::{Stream, stream};
use tokio::task::{JoinSet, yield_now};

use super::{
    framing,
    writer::{self, FieldTag},
};
use crate::{
    edge::{
        limits::Charge,
        reply::{Outcome, Reply},
        request::no_such_method,
    },
    rope::Rope,
};

/// With the largest object on top, a message is still within the 4 MiB that gRPC's clients take by default.
const FULL_MESSAGE_BYTES: usize = 512 << 10;

struct Reporter {
    calls: JoinSet<(u32, Outcome)>,
    _open: Charge,
    /// A refusal that is this server's fault. It also ends the stream, which turns a client to another server.
    failure: Option<ApiError>,
}

pub fn report(calls: JoinSet<(u32, Outcome)>, open: Charge) -> impl Stream<Item = Result<Rope, ApiError>> {
    stream::try_unfold(Reporter { calls, _open: open, failure: None }, Reporter::next_message)
}

impl Reporter {
    /// Waits for one more call to end, and reports as many of those that have as fill a message.
    async fn next_message(mut self) -> Result<Option<(Rope, Self)>, ApiError> {
        let Some(first) = self.calls.join_next().await else { return self.failure.map_or(Ok(None), Err) };
        // Those that shared its flush are about to end too.
        yield_now().await;
        let message = framing::frame(|out| {
            for ended in iter::once(first).chain(iter::from_fn(|| self.calls.try_join_next())) {
                match ended {
                    Ok((position, outcome)) => write_outcome(position, outcome, &mut self.failure, out),
                    Err(panic) => self.failure = Some(ApiError::internal(panic)),
                }
                if out.len() >= FULL_MESSAGE_BYTES {
                    break;
                }
            }
        });
        Ok(Some((message, self)))
    }
}

fn write_outcome(position: u32, outcome: Outcome, failure: &mut Option<ApiError>, out: &mut Rope) {
    FieldTag::BATCH_OUTCOMES.append(out, |out| {
        let error = match outcome {
            Ok((Reply::Written(resource, written), style)) => {
                writer::fields(&proto::WriteOutcome { position, result: None }, out);
                return FieldTag::OUTCOME_DONE
                    .append(out, |out| writer::written(&resource, written, style, out));
            }
            other => other.err().unwrap_or_else(no_such_method),
        };
        if matches!(error.reason, ErrorReason::ServiceUnavailable | ErrorReason::Timeout) {
            *failure = Some(error.clone());
        }
        let result = Some(write_outcome::Result::Refused(error.into()));
        writer::fields(&proto::WriteOutcome { position, result }, out);
    });
}
