//! The one TLS port. It accepts connections, learns whose certificate each shows, and drops the
//! peers that stall.

#[cfg(test)]
mod tests;

use std::{io, net::SocketAddr, pin::pin, sync::Arc, time::Duration};

use axum::{
    Router,
    body::{Body, HttpBody},
};
use futures::FutureExt;
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto,
};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{
    net::{TcpListener, TcpSocket, TcpStream},
    task::consume_budget,
    time::{sleep, timeout},
};
use tokio_util::{io::InspectReader, sync::CancellationToken, task::TaskTracker};
use tower::ServiceExt;
use tracing::{debug, warn};

use crate::{
    ClientCertificate, Limits,
    cpu::CpuPool,
    edge::{Connections, DiscardOnDrop, Peer},
    task::{RequestContext, Share},
    tls::Tls,
};

/// For the TLS handshake, and again for the first request of a client without a certificate.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// For the head of each HTTP/1.1 request, idle time before it included.
const REQUEST_HEAD_TIMEOUT: Duration = Duration::from_secs(90);
/// How long a peer may leave a ping unanswered, or sent bytes unread.
const PEER_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_HEAD_BYTES: u32 = 128 * 1024;
const MAX_STREAMS_PER_CONNECTION: u32 = 2000;
/// How long requests that are under way may take once the server is stopping.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

/// The kernel lowers it to `net.core.somaxconn`, which is 4,096 by default.
const BACKLOG: u32 = 65_535;
/// What one HTTP/2 stream may have encoded and not sent. A larger buffer only holds more for a stalled client.
const SEND_BUFFER_BYTES: usize = 128 * 1024;
/// The fewest descriptors that are kept from clients: for the store, the logs and connections to webhooks.
const MIN_RESERVED_DESCRIPTORS: u64 = 64;

pub fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

/// Raises the process's limit on descriptors as far as it may, and returns how many connections that allows.
pub fn max_connections() -> usize {
    let maximum = getrlimit(Resource::Nofile).maximum;
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        debug!(%error, "cannot raise the limit on open files");
    }
    let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let unreserved = descriptors.saturating_sub(MIN_RESERVED_DESCRIPTORS.max(descriptors / 4));
    unreserved.clamp(1, Limits::default().connections as u64) as usize
}

/// Serves `router` until `stopping` is cancelled, then drains.
pub async fn serve(
    listener: TcpListener,
    tls: Tls,
    router: Router,
    limits: Limits,
    stopping: CancellationToken,
) {
    let (connections, mut open) = (TaskTracker::new(), Connections::new(limits.connections));
    // Nobody is known before a handshake, so together they get the share of one caller.
    let handshakes = Share::new(limits.shares_cpu.then(|| CpuPool::new().share()));
    while let Some(accepted) = stopping.run_until_cancelled(accept(&listener, &mut open)).await {
        match accepted {
            Ok((socket, peer)) => {
                let (tls, router, handshakes) = (tls.clone(), router.clone(), handshakes.clone());
                connections.spawn(Connection { tls, router, handshakes, peer }.run(socket, stopping.clone()));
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
    if timeout(DRAIN_TIMEOUT, connections.wait()).await.is_err() {
        debug!(connections = connections.len(), "cutting the connections that are still open");
    }
}

async fn accept(listener: &TcpListener, open: &mut Connections) -> io::Result<(TcpStream, Arc<Peer>)> {
    let (socket, address) = listener.accept().await?;
    Ok((socket, open.admit(address).await))
}

struct Connection {
    tls: Tls,
    router: Router,
    handshakes: Share,
    peer: Arc<Peer>,
}

impl Connection {
    async fn run(self, socket: TcpStream, stopping: CancellationToken) {
        let outcome = self.peer.evicted.run_until_cancelled(self.serve(socket, &stopping)).await;
        if let Err(error) = outcome.unwrap_or_else(|| Err("it was closed to make room".into())) {
            debug!(peer = %self.peer.address, error, "connection ended");
        }
    }

    async fn serve(&self, socket: TcpStream, stopping: &CancellationToken) -> Result<(), tower::BoxError> {
        socket.set_nodelay(true)?;
        #[cfg(target_os = "linux")]
        rustix::net::sockopt::set_tcp_user_timeout(&socket, PEER_TIMEOUT.as_millis() as u32)?;
        let handshake = RequestContext::new(&self.handshakes, None).run(self.tls.accept(socket).boxed());
        let (stream, holder) = timeout(HANDSHAKE_TIMEOUT, handshake).await??;
        let certificate = holder.map(|holder| (ClientCertificate::of(&holder), Arc::new(holder)));
        let protocol = protocol(stream.get_ref().1.alpn_protocol() == Some(b"h2"));

        let is_active = CancellationToken::new();
        if certificate.is_some() {
            is_active.cancel();
        }
        let service = service_fn(|mut request: http::Request<_>| {
            is_active.cancel();
            request.extensions_mut().insert(self.peer.clone());
            if let Some((certificate, holder)) = &certificate {
                request.extensions_mut().insert(certificate.clone());
                request.extensions_mut().insert(holder.clone());
            }
            self.router.clone().oneshot(guard_body(request))
        });
        let stream = InspectReader::new(stream, spend_task_budget);
        let mut connection = pin!(protocol.serve_connection_with_upgrades(TokioIo::new(stream), service));
        tokio::select! {
            outcome = connection.as_mut() => outcome,
            Err(_) = timeout(HANDSHAKE_TIMEOUT, is_active.cancelled()) => Err("no request came".into()),
            () = stopping.cancelled() => {
                connection.as_mut().graceful_shutdown();
                connection.await
            }
        }
    }
}

/// HTTP/2 can reset one stream and keep the connection, so it needs no [`DiscardOnDrop`].
fn guard_body(request: http::Request<Incoming>) -> http::Request<Body> {
    let is_needed = request.version() < http::Version::HTTP_2 && !request.body().is_end_stream();
    request.map(Body::new).map(|body| if is_needed { Body::new(DiscardOnDrop(body)) } else { body })
}

/// Decrypting and decoding what a peer sends is on no caller's share of the CPU. So it uses up tokio's budget of
/// 128 operations, and a connection's task yields after about 32 KiB.
fn spend_task_budget(received: &[u8]) {
    for _ in 0..received.len() / 256 {
        consume_budget().now_or_never();
    }
}

fn protocol(is_http2: bool) -> auto::Builder<TokioExecutor> {
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder
        .http1()
        .timer(TokioTimer::new())
        .header_read_timeout(REQUEST_HEAD_TIMEOUT)
        .max_buf_size(MAX_HEAD_BYTES as usize);
    builder
        .http2()
        .timer(TokioTimer::new())
        .keep_alive_interval(PEER_TIMEOUT)
        .keep_alive_timeout(PEER_TIMEOUT)
        .max_send_buf_size(SEND_BUFFER_BYTES)
        .max_header_list_size(MAX_HEAD_BYTES)
        .max_concurrent_streams(MAX_STREAMS_PER_CONNECTION)
        // A leader that stops cancels all its calls at once, which is no attack.
        .max_pending_accept_reset_streams(MAX_STREAMS_PER_CONNECTION as usize)
        // Room for many stalled log streams, so that they cannot starve a node's other calls.
        .initial_stream_window_size(256 * 1024)
        .initial_connection_window_size(16 * 1024 * 1024);
    if is_http2 { builder.http2_only() } else { builder.http1_only() }
}
