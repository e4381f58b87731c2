//! gRPC's framing. A message follows a prefix: one byte that says whether it is compressed, and four for its length.

use std::sync::Arc;

use bytes::Bytes;
use flyball_api::{ApiError, proto};
use prost::Message;

use crate::{
    edge::limits::{BodyReader, Flow, SMALL_BODY_BYTES},
    rope::Rope,
};

const PREFIX_BYTES: usize = 5;
/// The key of a message's field 1, if that is a message too.
const FIRST_FIELD: u8 = 0x0a;
/// More than the names in a target can take.
const MAX_TARGET_BYTES: usize = 2048;

pub fn frame(write_message: impl FnOnce(&mut Rope)) -> Rope {
    let mut out = Rope::from(Vec::with_capacity(256));
    out.push(&[0; PREFIX_BYTES]);
    write_message(&mut out);
    let length = (out.len() - PREFIX_BYTES) as u32;
    out.copied[1..PREFIX_BYTES].copy_from_slice(&length.to_be_bytes());
    out
}

/// The message of a call that takes one.
pub fn only_message(body: &[u8]) -> Result<&[u8], ApiError> {
    let length = declared_length(body)?;
    body[PREFIX_BYTES..].get(..length).ok_or_else(incomplete)
}

/// The next message of a stream, or nothing at its end.
pub async fn next_message(
    body: &mut BodyReader,
    flow: &Arc<Flow>,
    max_bytes: usize,
) -> Result<Option<Bytes>, ApiError> {
    body.read_at_least(flow, PREFIX_BYTES).await?;
    if body.bytes().is_empty() {
        return Ok(None);
    }
    let length = declared_length(body.bytes())?;
    if length > max_bytes {
        return Err(BodyReader::too_large(max_bytes));
    }
    body.read_at_least(flow, PREFIX_BYTES + length).await?;
    only_message(body.bytes())?;
    Ok(Some(body.take(PREFIX_BYTES + length).slice(PREFIX_BYTES..)))
}

/// The target of a large write, if it comes first in the message, where every encoder puts it. Reads no further.
pub async fn leading_target(
    body: &mut BodyReader,
    flow: &Arc<Flow>,
) -> Result<Option<proto::Target>, ApiError> {
    // The field's key, and its length, which takes at most two bytes.
    const HEAD_BYTES: usize = PREFIX_BYTES + 3;
    body.read_at_least(flow, HEAD_BYTES).await?;
    let is_large = declared_length(body.bytes())? > SMALL_BODY_BYTES;
    let (true, Some([FIRST_FIELD, length @ ..])) = (is_large, body.bytes().get(PREFIX_BYTES..HEAD_BYTES))
    else {
        return Ok(None);
    };
    let Ok(length @ ..=MAX_TARGET_BYTES) = prost::decode_length_delimiter(length) else { return Ok(None) };
    body.read_at_least(flow, PREFIX_BYTES + 1 + prost::length_delimiter_len(length) + length).await?;
    Ok(proto::Target::decode_length_delimited(&body.bytes()[PREFIX_BYTES + 1..]).ok())
}

fn declared_length(body: &[u8]) -> Result<usize, ApiError> {
    match *body.first_chunk::<PREFIX_BYTES>().ok_or_else(incomplete)? {
        [0, length @ ..] => Ok(u32::from_be_bytes(length) as usize),
        _ => Err(ApiError::bad_request("the server takes no compressed messages")),
    }
}

fn incomplete() -> ApiError {
    ApiError::bad_request("the request ends before its message does")
}
