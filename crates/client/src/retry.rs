//! Which failed calls are safe to repeat, as a policy for tower's retry layer.

use std::time::Duration;

use flyball_api::{ApiError, ErrorReason};
use tokio::time::{Sleep, sleep};

use crate::Backoff;

const ATTEMPTS: usize = 5;
const BACKOFF: Backoff = Backoff { first: Duration::from_millis(50), longest: Duration::from_secs(1) };

#[derive(Clone)]
pub struct Retry {
    is_read: bool,
    attempts: usize,
    failures: u32,
}

impl Retry {
    pub fn read(servers: usize) -> Self {
        Self { is_read: true, attempts: ATTEMPTS.max(servers), failures: 0 }
    }

    pub fn write(servers: usize) -> Self {
        Self { is_read: false, ..Self::read(servers) }
    }

    /// One attempt on each server. The caller of a stream does its own reconnecting.
    pub fn stream(servers: usize) -> Self {
        Self { attempts: servers, ..Self::read(servers) }
    }
}

impl<Request: Clone, Reply> tower::retry::Policy<Request, Reply, ApiError> for Retry {
    type Future = Sleep;

    fn retry(&mut self, _: &mut Request, outcome: &mut Result<Reply, ApiError>) -> Option<Sleep> {
        let error = outcome.as_ref().err()?;
        let was_rejected =
            matches!(error.reason, ErrorReason::TooManyRequests | ErrorReason::ServiceUnavailable);
        let is_safe = was_rejected || (self.is_read && error.reason == ErrorReason::Unreachable);
        self.failures += 1;
        (is_safe && (self.failures as usize) < self.attempts).then(|| sleep(BACKOFF.after(self.failures)))
    }

    fn clone_request(&mut self, request: &Request) -> Option<Request> {
        Some(request.clone())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    };

    use super::*;
    use crate::{Client, Transport};

    async fn attempts(reason: ErrorReason, call: impl AsyncFn(Client) -> Option<ApiError>) -> usize {
        let count = Arc::new(AtomicUsize::new(0));
        let counted = count.clone();
        let server = tower::service_fn(move |_| {
            counted.fetch_add(1, Ordering::Relaxed);
            async move { Err(ApiError::new(reason, "no").into()) }
        });
        let error = call(Client::over(move || Transport::new(server.clone()))).await;
        assert_eq!(error.map(|error| error.reason), Some(reason));
        count.load(Ordering::Relaxed)
    }

    #[tokio::test(start_paused = true)]
    async fn only_calls_that_cannot_have_committed_are_repeated() {
        let read = async |client: Client| client.get(Default::default()).await.err();
        let write = async |client: Client| client.create(Default::default()).await.err();
        assert_eq!(attempts(ErrorReason::Unreachable, read).await, ATTEMPTS);
        assert_eq!(attempts(ErrorReason::Unreachable, write).await, 1);
        assert_eq!(attempts(ErrorReason::TooManyRequests, write).await, ATTEMPTS);
        assert_eq!(attempts(ErrorReason::NotFound, read).await, 1);
    }
}
