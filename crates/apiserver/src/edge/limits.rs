//! What one client, or all of them, may cost the server. Past a limit the answer is a quick 4xx.

use std::{sync::Arc, time::Duration};

use axum::body::Body;
use bytes::{Bytes, BytesMut};
use flyball_api::{ApiError, ErrorReason, ResourceId};
use futures::{StreamExt, TryStreamExt};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit},
    time::timeout,
};

use crate::registry::LEASES;

pub const BODY_BYTES: usize = 3 * 1024 * 1024;
const BODY_TIME: Duration = Duration::from_secs(30);
/// Bodies up to this size, which include every heartbeat, are read however busy the server is.
const SMALL_BODY_BYTES: usize = 16 * 1024;
/// For all the larger bodies that are held at one time.
const LARGE_BODIES_BYTES: usize = 128 * 1024 * 1024;
/// A client that is still sending often misses an early answer, so it gets this long to finish.
const DISCARD_TIME: Duration = Duration::from_secs(1);

pub struct Limits {
    in_flight: Semaphore,
    large_bodies: Arc<Semaphore>,
}

impl Limits {
    pub fn new(requests_in_flight: usize) -> Self {
        Self {
            in_flight: Semaphore::new(requests_in_flight.min(Semaphore::MAX_PERMITS)),
            large_bodies: Arc::new(Semaphore::new(LARGE_BODIES_BYTES)),
        }
    }

    /// A seat for one request, to be held until its answer begins. Leases need none, so that a busy
    /// server does not also lose its leaders and nodes.
    pub fn seat(&self, resource: &ResourceId) -> Result<Option<SemaphorePermit<'_>>, ApiError> {
        if *resource == LEASES {
            return Ok(None);
        }
        self.in_flight.try_acquire().map(Some).map_err(|_| busy())
    }

    /// Reads a whole body. Its memory counts against the limit for as long as the bytes live.
    pub async fn read(&self, body: Body) -> Result<Bytes, ApiError> {
        let mut chunks = body.into_data_stream();
        let mut buffer = Buffer::default();
        let fill = async {
            while let Some(chunk) = chunks.try_next().await.map_err(unreadable)? {
                buffer.push(&chunk, &self.large_bodies)?;
            }
            Ok(())
        };
        match timeout(BODY_TIME, fill).await.map_err(|_| too_slow())? {
            Ok(()) => Ok(Bytes::from_owner(buffer)),
            Err(refusal) => {
                drop(buffer);
                let discard = async { while let Some(Ok(_)) = chunks.next().await {} };
                timeout(DISCARD_TIME, discard).await.ok();
                Err(refusal)
            }
        }
    }
}

#[derive(Default)]
struct Buffer {
    bytes: BytesMut,
    charges: Option<OwnedSemaphorePermit>,
}

impl Buffer {
    fn push(&mut self, chunk: &[u8], budget: &Arc<Semaphore>) -> Result<(), ApiError> {
        let length = self.bytes.len() + chunk.len();
        if length > BODY_BYTES {
            let message = format_args!("Request entity too large: limit is {BODY_BYTES}");
            return Err(ApiError::new(ErrorReason::RequestEntityTooLarge, message));
        }
        if length > SMALL_BODY_BYTES {
            let charge = budget.clone().try_acquire_many_owned(chunk.len() as u32).map_err(|_| busy())?;
            match &mut self.charges {
                Some(charges) => charges.merge(charge),
                None => self.charges = Some(charge),
            }
        }
        self.bytes.extend_from_slice(chunk);
        Ok(())
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

fn busy() -> ApiError {
    ApiError::new(ErrorReason::TooManyRequests, "the server has too many requests in flight").retry_after(1)
}

fn too_slow() -> ApiError {
    let message = format_args!("the request's body did not arrive within {BODY_TIME:?}");
    ApiError::new(ErrorReason::RequestTimeout, message)
}

fn unreadable(error: axum::Error) -> ApiError {
    ApiError::bad_request(format_args!("cannot read the request's body: {error}"))
}
