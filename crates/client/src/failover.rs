//! One transport over several API servers.
//!
//! Every call goes to the current server. The next one becomes current when a call gets no answer, when a
//! stream breaks, and when the server answers Unavailable or DeadlineExceeded, as it does when it lags or
//! cannot reach its store. No call is repeated here: `retry` decides that.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use http::{HeaderMap, Request, Response};
use http_body_util::BodyExt;
use tokio::{sync::Notify, time::sleep};
use tonic::{Code, Status, body::Body};
use tower::{ServiceExt, service_fn};

use crate::{Dial, Transport};

/// After one call to a server gets no answer, the other calls to it fail within this time. Otherwise each call
/// that is queued for the connection would wait for its own handshake timeout in turn.
const UNRESPONSIVE_GRACE: Duration = Duration::from_secs(2);

pub fn among(dials: &[Dial]) -> Transport {
    if let [only] = dials {
        return only();
    }
    let servers = dials.iter().map(|dial| Server { transport: dial(), unresponsive: Notify::new() });
    let failover = Arc::new(Failover { servers: servers.collect(), current: AtomicUsize::new(0) });
    Transport::new(service_fn(move |request| failover.clone().call(request)))
}

struct Failover {
    servers: Vec<Server>,
    current: AtomicUsize,
}

struct Server {
    transport: Transport,
    unresponsive: Notify,
}

impl Failover {
    async fn call(self: Arc<Self>, request: Request<Body>) -> Result<Response<Body>, Status> {
        let position = self.current.load(Relaxed);
        let server = self.servers.get(position).ok_or_else(|| Status::unavailable("none is configured"))?;
        let grace_over = async {
            server.unresponsive.notified().await;
            sleep(UNRESPONSIVE_GRACE).await;
        };
        let outcome = tokio::select! {
            biased;
            outcome = server.transport.clone().oneshot(request) => outcome,
            () = grace_over => return Err(Status::unavailable("it has stopped answering")),
        };
        let response = outcome.inspect_err(|_| {
            self.fail_over(position);
            server.unresponsive.notify_waiters();
        })?;
        self.check_status(position, response.headers());
        let failover = self.clone();
        Ok(response.map(|body| {
            let body = body.map_frame(move |frame| {
                frame
                    .trailers_ref()
                    .into_iter()
                    .for_each(|trailers| failover.check_status(position, trailers));
                frame
            });
            Body::new(body.map_err(move |error| {
                self.fail_over(position);
                error
            }))
        }))
    }

    fn check_status(&self, position: usize, headers: &HeaderMap) {
        let code = Status::from_header_map(headers).map(|status| status.code());
        if matches!(code, Some(Code::Unavailable | Code::DeadlineExceeded)) {
            self.fail_over(position);
        }
    }

    /// Moves to the next server. Calls that fail together move by only one, since all but the first find
    /// `current` changed.
    fn fail_over(&self, position: usize) {
        let next = (position + 1) % self.servers.len();
        let _ = self.current.compare_exchange(position, next, Relaxed, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use flyball_api::{ApiError, ErrorReason};
    use parking_lot::Mutex;

    use super::*;
    use crate::Client;
    use ErrorReason::{NotFound, ServiceUnavailable, Timeout, Unreachable};

    /// Servers that each fail in one way, and the order in which they were called.
    fn servers(reasons: &[ErrorReason]) -> (Client, Arc<Mutex<Vec<usize>>>) {
        let calls = Arc::new(Mutex::new(Vec::new()));
        let dial = |(position, &reason): (usize, &ErrorReason)| -> Dial {
            let calls = calls.clone();
            let server = service_fn(move |_| {
                calls.lock().push(position);
                std::future::ready(match reason {
                    Unreachable => Err(Status::cancelled("reset")),
                    _ => Ok(Status::from(ApiError::new(reason, "no")).into_http()),
                })
            });
            Arc::new(move || Transport::new(server.clone()))
        };
        (Client::among(reasons.iter().enumerate().map(dial).collect()), calls)
    }

    #[tokio::test(start_paused = true)]
    async fn a_read_moves_on_until_a_server_answers_and_the_client_stays_there() {
        let (client, calls) = servers(&[Unreachable, ServiceUnavailable, NotFound]);
        assert_eq!(client.watch(Default::default()).await.unwrap_err().reason, NotFound);
        assert_eq!(client.get(Default::default()).await.unwrap_err().reason, NotFound);
        assert_eq!(*calls.lock(), [0, 1, 2, 2]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_write_that_may_have_committed_is_not_sent_to_another_server() {
        let (client, calls) = servers(&[ServiceUnavailable, Unreachable, Timeout, NotFound]);
        for expected in [Unreachable, Timeout, NotFound] {
            assert_eq!(client.create(Default::default()).await.unwrap_err().reason, expected);
        }
        assert_eq!(*calls.lock(), [0, 1, 2, 3]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_client_for_one_server_never_leaves_it() {
        let (client, calls) = servers(&[NotFound, Unreachable]);
        assert_eq!(client.each_server()[1].get(Default::default()).await.unwrap_err().reason, Unreachable);
        assert!(calls.lock().iter().all(|&position| position == 1));
    }
}
