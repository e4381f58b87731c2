//! The one TLS port. It accepts connections, learns whose certificate each bears, and drops the
//! peers that stall.

#[cfg(test)]
mod tests;
mod tls;

use std::{net::SocketAddr, pin::pin, sync::Arc, time::Duration};

use axum::Router;
use hyper::service::service_fn;
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto,
};
use tokio::{
    net::{TcpListener, TcpStream},
    time::{sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tower::ServiceExt;
use tracing::{debug, warn};

pub use self::tls::{Tls, provider};
use crate::ClientCertificate;

/// For the TLS handshake, and again for a stranger's first request.
const GREETING: Duration = Duration::from_secs(10);
/// For the head of each HTTP/1.1 request, idle time before it included.
const REQUEST_HEAD: Duration = Duration::from_secs(90);
/// How long a peer may leave a ping unanswered, or sent bytes unread.
const SILENCE: Duration = Duration::from_secs(30);
const HEAD_BYTES: u32 = 128 * 1024;
const STREAMS_PER_CONNECTION: u32 = 2000;
/// How long requests that are under way may take once the server is stopping.
const DRAIN: Duration = Duration::from_secs(2);

/// Serves `router` until `stopping` is cancelled, then drains.
pub async fn serve(listener: TcpListener, tls: Tls, router: Router, stopping: CancellationToken) {
    let connections = TaskTracker::new();
    while let Some(accepted) = stopping.run_until_cancelled(listener.accept()).await {
        match accepted {
            Ok((socket, peer)) => {
                let connection = Connection { tls: tls.clone(), router: router.clone(), peer };
                connections.spawn(connection.run(socket, stopping.clone()));
            }
            // Most likely there are no file descriptors left, which only time can cure.
            Err(error) => {
                warn!(%error, "cannot accept a connection");
                sleep(Duration::from_millis(100)).await;
            }
        }
    }
    drop(listener);
    connections.close();
    if timeout(DRAIN, connections.wait()).await.is_err() {
        debug!(connections = connections.len(), "cutting the connections that are still open");
    }
}

struct Connection {
    tls: Tls,
    router: Router,
    peer: SocketAddr,
}

impl Connection {
    async fn run(self, socket: TcpStream, stopping: CancellationToken) {
        if let Err(error) = self.converse(socket, &stopping).await {
            debug!(peer = %self.peer, error, "connection ended");
        }
    }

    async fn converse(&self, socket: TcpStream, stopping: &CancellationToken) -> Result<(), tower::BoxError> {
        socket.set_nodelay(true)?;
        #[cfg(target_os = "linux")]
        rustix::net::sockopt::set_tcp_user_timeout(&socket, SILENCE.as_millis() as u32)?;
        let (stream, holder) = timeout(GREETING, self.tls.accept(socket)).await??;
        let certified = holder.map(|holder| (ClientCertificate::of(&holder), Arc::new(holder)));
        let protocol = protocol(stream.get_ref().1.alpn_protocol() == Some(b"h2"));

        let introduced = CancellationToken::new();
        if certified.is_some() {
            introduced.cancel();
        }
        let service = service_fn(|mut request: http::Request<_>| {
            introduced.cancel();
            if let Some((certified, holder)) = &certified {
                request.extensions_mut().insert(certified.clone());
                request.extensions_mut().insert(holder.clone());
            }
            self.router.clone().oneshot(request)
        });
        let mut connection = pin!(protocol.serve_connection_with_upgrades(TokioIo::new(stream), service));
        tokio::select! {
            outcome = connection.as_mut() => outcome,
            Err(_) = timeout(GREETING, introduced.cancelled()) => Err("no request came".into()),
            () = stopping.cancelled() => {
                connection.as_mut().graceful_shutdown();
                connection.await
            }
        }
    }
}

fn protocol(is_http2: bool) -> auto::Builder<TokioExecutor> {
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder
        .http1()
        .timer(TokioTimer::new())
        .header_read_timeout(REQUEST_HEAD)
        .max_buf_size(HEAD_BYTES as usize);
    builder
        .http2()
        .timer(TokioTimer::new())
        .keep_alive_interval(SILENCE)
        .keep_alive_timeout(SILENCE)
        .max_header_list_size(HEAD_BYTES)
        .max_concurrent_streams(STREAMS_PER_CONNECTION)
        // A leader that stops cancels all its calls at once, which is no attack.
        .max_pending_accept_reset_streams(STREAMS_PER_CONNECTION as usize)
        // Room for many stalled log streams, so that they cannot starve a node's other calls.
        .initial_stream_window_size(256 * 1024)
        .initial_connection_window_size(16 * 1024 * 1024);
    if is_http2 { builder.http2_only() } else { builder.http1_only() }
}
