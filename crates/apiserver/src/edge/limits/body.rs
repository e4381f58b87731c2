//! Reading a request's body within the limits on its size, its time and its caller's memory.

use std::{sync::Arc, time::Duration};

use axum::body::{Body, BodyDataStream};
use bytes::{Bytes, BytesMut};
use flyball_api::{ApiError, ErrorReason};
use futures::{StreamExt, TryStreamExt};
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
            && let Some(mut unread) = std::mem::take(self).unread
        {
            let discard = async { while let Some(Ok(_)) = unread.next().await {} };
            timeout(DISCARD_TIMEOUT, discard).await.ok();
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
            match &mut self.charge {
                _ if self.buffer.len() + chunk.len() <= SMALL_BODY_BYTES => {}
                Some(charge) => charge.grow(chunk.len())?,
                None => self.charge = Some(flow.take(Quota::BodyBytes, chunk.len())?),
            }
            self.buffer.extend_from_slice(&chunk);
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

    /// For a body of which nothing has been read.
    pub fn into_unread(self) -> Body {
        self.unread.map(Body::from_stream).unwrap_or_default()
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

fn unreadable(error: axum::Error) -> ApiError {
    ApiError::bad_request(format_args!("cannot read the request's body: {error}"))
}
