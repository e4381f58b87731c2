//! Passes queries on to the node's own name servers, the one that answered last first. Nothing is cached.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use bytes::Bytes;
use futures::{SinkExt, StreamExt};
use hickory_proto::{
    op::{Header, ResponseCode},
    serialize::binary::BinDecodable,
};
use tokio::{
    net::{TcpStream, UdpSocket},
    sync::{Mutex, Semaphore},
    time::{Instant, timeout},
};
use tracing::warn;

use super::{ResolvConf, Transport, framed};

/// Each query takes a socket. The limit also ends a loop through a server that forwards back.
pub const MAX_QUERIES: usize = 512;
const TIMEOUT: Duration = Duration::from_secs(2);
const RELOAD_PERIOD: Duration = Duration::from_secs(5);

pub struct Upstream {
    resolv_conf: PathBuf,
    pub(super) port: u16,
    servers: Mutex<Servers>,
    permits: Semaphore,
}

#[derive(Default)]
struct Servers {
    addresses: Vec<IpAddr>,
    read_at: Option<Instant>,
}

impl Upstream {
    pub fn new(resolv_conf: PathBuf) -> Self {
        Self { resolv_conf, port: 53, servers: Mutex::default(), permits: Semaphore::new(MAX_QUERIES) }
    }

    /// `max_bytes` is the longest datagram that the client takes.
    pub async fn forward(&self, query: &[u8], max_bytes: u16, transport: Transport) -> Option<Vec<u8>> {
        let _permit = self.permits.try_acquire().ok()?;
        let mut fallback = None;
        for address in self.addresses().await {
            let server = SocketAddr::new(address, self.port);
            let reply = match transport {
                Transport::Udp => timeout(TIMEOUT, over_udp(server, query, max_bytes)).await,
                Transport::Tcp => timeout(TIMEOUT, over_tcp(server, query)).await,
            };
            let Ok(Ok(reply)) = reply else { continue };
            match Header::from_bytes(&reply).map(|header| header.metadata.response_code) {
                Ok(ResponseCode::ServFail | ResponseCode::Refused) => fallback = Some(reply),
                Ok(_) => {
                    self.servers.lock().await.addresses.sort_by_key(|other| *other != address);
                    return Some(reply);
                }
                Err(_) => {}
            }
        }
        fallback
    }

    async fn addresses(&self) -> Vec<IpAddr> {
        let mut servers = self.servers.lock().await;
        if servers.read_at.is_none_or(|moment| moment.elapsed() > RELOAD_PERIOD) {
            servers.read_at = Some(Instant::now());
            match ResolvConf::read(&self.resolv_conf).await {
                Ok(ResolvConf { servers: mut listed, .. }) => {
                    listed.sort_by_key(|address| servers.addresses.first() != Some(address));
                    servers.addresses = listed;
                }
                Err(error) => warn!("{error:#}"),
            }
        }
        servers.addresses.clone()
    }
}

/// A socket of its own gives each query a random port.
async fn over_udp(server: SocketAddr, query: &[u8], max_bytes: u16) -> io::Result<Vec<u8>> {
    let any: IpAddr =
        if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect(server).await?;
    socket.send(query).await?;
    let mut reply = Vec::with_capacity(max_bytes.into());
    // The first two bytes are the query's id.
    while reply.get(..2) != query.get(..2) {
        reply.clear();
        socket.recv_buf(&mut reply).await?;
    }
    Ok(reply)
}

async fn over_tcp(server: SocketAddr, query: &[u8]) -> io::Result<Vec<u8>> {
    let mut server = framed(TcpStream::connect(server).await?);
    server.send(Bytes::copy_from_slice(query)).await?;
    Ok(server.next().await.ok_or(io::ErrorKind::UnexpectedEof)??.into())
}
