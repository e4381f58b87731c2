//! Carries connections and datagrams from one address to a route's backends.

use std::{
    collections::HashMap,
    convert::Infallible,
    io,
    net::{Ipv4Addr, SocketAddr},
    os::fd::OwnedFd,
    sync::Arc,
    time::Duration,
};

use flyball_api::kinds::Protocol;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream, UdpSocket},
    sync::{Semaphore, watch},
    task::{AbortHandle, JoinSet},
    time::{sleep, timeout},
};

use super::routes::{Binding, Frontend, Route};
use crate::connections::ACCEPT_RETRY_DELAY;

const BACKLOG: i32 = 1024;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a UDP client keeps its backend without a reply.
const FLOW_IDLE_TIMEOUT: Duration = Duration::from_secs(60);
const DATAGRAM_BYTES: usize = 1 << 16;

type Routes = watch::Receiver<Arc<Route>>;

/// `connections` bounds TCP connections and UDP flows alike.
pub async fn serve(
    frontend: Frontend,
    routes: Routes,
    connections: &Arc<Semaphore>,
) -> io::Result<Infallible> {
    let socket = bind(frontend)?;
    if frontend.protocol == Protocol::Udp {
        return serve_udp(frontend, UdpSocket::from_std(socket.into())?, routes, connections).await;
    }
    net::listen(&socket, BACKLOG)?;
    let (listener, mut turn) = (TcpListener::from_std(socket.into())?, 0_usize);
    loop {
        let Ok((client, peer)) = listener.accept().await else {
            sleep(ACCEPT_RETRY_DELAY).await;
            continue;
        };
        if !routes.borrow().admits(peer.ip()) {
            continue;
        }
        let Ok(permit) = connections.clone().try_acquire_owned() else { continue };
        let route = routes.borrow().clone();
        tokio::spawn(async move {
            let candidates = route.candidates(route.backends_for(frontend, peer).await, peer.ip(), turn);
            (relay_connection(client, candidates).await, permit)
        });
        turn = turn.wrapping_add(1);
    }
}

fn bind(frontend: Frontend) -> io::Result<OwnedFd> {
    let kind = if frontend.protocol == Protocol::Udp { SocketType::DGRAM } else { SocketType::STREAM };
    let socket =
        net::socket_with(AddressFamily::INET, kind, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?;
    // On UDP this would let two sockets have the address.
    sockopt::set_socket_reuseaddr(&socket, kind == SocketType::STREAM)?;
    sockopt::set_socket_reuseport(&socket, frontend.binding == Binding::Shared)?;
    net::bind(&socket, &frontend.address)?;
    Ok(socket)
}

/// Joins the client to the first backend that takes the connection.
async fn relay_connection(mut client: TcpStream, backends: Vec<SocketAddr>) -> io::Result<()> {
    for backend in backends {
        if let Ok(Ok(mut server)) = timeout(CONNECT_TIMEOUT, TcpStream::connect(backend)).await {
            client.set_nodelay(true).and(server.set_nodelay(true))?;
            return copy_bidirectional(&mut client, &mut server).await.map(drop);
        }
    }
    Ok(())
}

/// One client's datagrams, and the socket on which its replies come back.
struct Flow {
    backend: SocketAddr,
    socket: Arc<UdpSocket>,
    replies: AbortHandle,
}

async fn serve_udp(
    frontend: Frontend,
    socket: UdpSocket,
    routes: Routes,
    connections: &Arc<Semaphore>,
) -> io::Result<Infallible> {
    let (listener, mut datagram) = (Arc::new(socket), vec![0; DATAGRAM_BYTES]);
    let (mut flows, mut replies, mut turn) = (HashMap::<SocketAddr, Flow>::new(), JoinSet::new(), 0_usize);
    loop {
        let (length, client) = tokio::select! {
            received = listener.recv_from(&mut datagram) => received?,
            Some(ended) = replies.join_next() => {
                if let Ok(client) = ended && flows.get(&client).is_some_and(|flow| flow.replies.is_finished()) {
                    flows.remove(&client);
                }
                continue;
            }
        };
        let route = routes.borrow().clone();
        if !route.admits(client.ip()) {
            continue;
        }
        let is_valid = |flow: &Flow| !flow.replies.is_finished() && route.has_backend(flow.backend);
        if !flows.get(&client).is_some_and(is_valid) {
            flows.remove(&client).inspect(|flow| flow.replies.abort());
            let Ok(permit) = connections.clone().try_acquire_owned() else { continue };
            let candidates = route.candidates(route.backends_for(frontend, client).await, client.ip(), turn);
            let Some(&backend) = candidates.first() else { continue };
            let Ok(socket) = connect_udp(backend).await else { continue };
            turn = turn.wrapping_add(1);
            let relay = relay_replies(socket.clone(), listener.clone(), client);
            let replies = replies.spawn(async move { (relay.await, permit).0 });
            flows.insert(client, Flow { backend, socket, replies });
        }
        if let Some(flow) = flows.get(&client) {
            // A datagram may be lost.
            let _ = flow.socket.send(&datagram[..length]).await;
        }
    }
}

async fn connect_udp(backend: SocketAddr) -> io::Result<Arc<UdpSocket>> {
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).await?;
    socket.connect(backend).await.map(|()| socket.into())
}

/// Returns the client once its flow is idle or broken.
async fn relay_replies(backend: Arc<UdpSocket>, listener: Arc<UdpSocket>, client: SocketAddr) -> SocketAddr {
    let mut reply = Vec::with_capacity(DATAGRAM_BYTES);
    while let Ok(Ok(_)) = timeout(FLOW_IDLE_TIMEOUT, backend.recv_buf(&mut reply)).await {
        let _ = listener.send_to(&reply, client).await;
        reply.clear();
    }
    client
}
