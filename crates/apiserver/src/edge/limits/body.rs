//! Reading a request's body within the limits on its size, its time and its caller's memory.

use std::{
    mem,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use axum::body::{Body, BodyDataStream, HttpBody};
use bytes::{Bytes, BytesMut};
use flyball_api::{ApiError, ErrorReason};
use futures::{StreamExt, TryStreamExt};
use hyper::body::Frame;
use tokio::time::timeout;

use super::{Charge, Flow, Quota};

pub const MAX_BODY_BYTES: usize = 3 << 20;
/// Bodies up to this size, which include every heartbeat, are read however much their caller holds.
pub const SMALL_BODY_BYTES: usize = 16 << 10;
const BODY_TIMEOUT: Duration = Duration::from_secs(30);
/// A client that is still sending often misses an early answer, so it gets this long to finish.
const DISCARD_TIMEOUT: Duration = Duration::from_secs(1);

/// The default is an empty body.
#[derive(Default)]
pub struct BodyReader {
    /// Absent once the body has ended.
    unread: Option<BodyDataStream>,
    buffer: BytesMut,
    charge: Option<Charge>,
}

impl BodyReader {
    pub fn new(body: Body) -> Self {
        Self { unread: Some(body.into_data_stream()), ..Self::default() }
    }

    /// What has been read, and not taken.
    pub fn bytes(&self) -> &[u8] {
        &self.buffer
    }

    pub async fn read_to_end(&mut self, flow: &Arc<Flow>, max_bytes: usize) -> Result<(), ApiError> {
        let outcome = match Self::in_time(self.read_at_least(flow, max_bytes + 1)).await? {
            Ok(()) if self.buffer.len() > max_bytes => Err(Self::too_large(max_bytes)),
            outcome => outcome,
        };
        if outcome.is_err()
            && let Some(unread) = mem::take(self).unread
        {
            discard(unread).await;
        }
        outcome
    }

    /// Reads less only if the body ends first. It has no time limit of its own.
    pub async fn read_at_least(&mut self, flow: &Arc<Flow>, length: usize) -> Result<(), ApiError> {
        while self.buffer.len() < length
            && let Some(unread) = &mut self.unread
        {
            let Some(chunk) = unread.try_next().await.map_err(unreadable)? else {
                self.unread = None;
                break;
            };
            self.buffer.extend_from_slice(&chunk);
            if self.buffer.len() > SMALL_BODY_BYTES {
                self.charge(flow, chunk.len())?;
            }
        }
        Ok(())
    }

    /// Counts more `bytes` against the caller, for as long as the body does.
    pub fn charge(&mut self, flow: &Arc<Flow>, bytes: usize) -> Result<(), ApiError> {
        match &mut self.charge {
            Some(charge) => charge.grow(bytes)?,
            None => self.charge = Some(flow.take(Quota::BodyBytes, bytes)?),
        }
        Ok(())
    }

    /// Takes the first bytes of a stream, which no longer count against the caller.
    pub fn take(&mut self, length: usize) -> Bytes {
        self.charge = None;
        self.buffer.split_to(length).freeze()
    }

    /// Frees the bytes, and returns their charge, which stands for what was decoded from them.
    pub fn into_charge(self) -> Option<Charge> {
        self.charge
    }

    /// The rest of the body.
    pub fn into_unread(self) -> Body {
        self.unread.map(Body::new).unwrap_or_default()
    }

    /// Holds `reading` to the time limit for a body.
    pub async fn in_time<T>(reading: impl Future<Output = T>) -> Result<T, ApiError> {
        timeout(BODY_TIMEOUT, reading).await.map_err(|_| {
            let message = format_args!("the request's body did not arrive within {BODY_TIMEOUT:?}");
            ApiError::new(ErrorReason::RequestTimeout, message)
        })
    }

    pub fn too_large(max_bytes: usize) -> ApiError {
        let message = format_args!("Request entity too large: limit is {max_bytes}");
        ApiError::new(ErrorReason::RequestEntityTooLarge, message)
    }
}

/// An HTTP/1.1 request's body. If it is dropped unread, as when the request is refused, the rest is discarded in the
/// background. hyper would close the connection, and the client would lose this answer or its next request.
pub struct DiscardOnDrop(pub Body);

impl HttpBody for DiscardOnDrop {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        Pin::new(&mut self.0).poll_frame(context)
    }
}

impl Drop for DiscardOnDrop {
    fn drop(&mut self) {
        if !self.0.is_end_stream() {
            tokio::spawn(discard(mem::take(&mut self.0).into_data_stream()));
        }
    }
}

async fn discard(mut unread: BodyDataStream) {
    timeout(DISCARD_TIMEOUT, async { while let Some(Ok(_)) = unread.next().await {} }).await.ok();
}

fn unreadable(error: axum::Error) -> ApiError {
    ApiError::bad_request(format_args!("cannot read the request's body: {error}"))
}
