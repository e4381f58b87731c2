//! Cluster DNS: answers for the cluster's own names from memory, and forwards the others as they are.
//!
//! The cluster's names are answered whatever the state of the upstream servers or of the API server.

mod resolver;
#[cfg(test)]
mod tests;
mod upstream;
mod zone;

use std::{io, net::IpAddr, path::PathBuf, sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{SinkExt, StreamExt};
use hickory_proto::{
    op::{Edns, Header, Message, MessageType, Metadata, OpCode, Query, ResponseCode},
    rr::{DNSClass, Name, RecordType},
    serialize::binary::{BinDecodable, BinEncodable, BinEncoder},
};
use parking_lot::RwLock;
use tokio::{
    net::{TcpListener, TcpStream, UdpSocket},
    task::JoinSet,
    time::timeout,
};
use tokio_util::codec::{Framed, LengthDelimitedCodec};

pub use self::resolver::ResolvConf;
use self::{
    upstream::Upstream,
    zone::{Lookup, Zone},
};
use crate::connections;

/// The largest UDP payload that crosses any network without being fragmented.
const DATAGRAM_BYTES: u16 = 1232;
/// More than can wait for the upstream servers, so that those never crowd out the cluster's names.
const MAX_QUERIES: usize = 2 * upstream::MAX_QUERIES;
const MAX_CONNECTIONS: usize = 256;
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
/// Also ends a loop of ExternalName Services.
const MAX_ALIASES: usize = 8;

#[derive(Clone, Copy, PartialEq)]
enum Transport {
    Udp,
    Tcp,
}

pub struct Server {
    zone: RwLock<Zone>,
    upstream: Upstream,
}

impl Server {
    pub fn new(domain: &str, resolv_conf: PathBuf) -> anyhow::Result<Arc<Self>> {
        Ok(Arc::new(Self { zone: RwLock::new(Zone::new(domain)?), upstream: Upstream::new(resolv_conf) }))
    }

    pub fn zone(&self) -> &RwLock<Zone> {
        &self.zone
    }

    /// Only the node and its pods get an answer, so the server cannot be used to reflect traffic at a forged
    /// source.
    pub async fn serve_datagrams(self: Arc<Self>, socket: UdpSocket, is_client: impl Fn(IpAddr) -> bool) {
        let (socket, mut queries) = (Arc::new(socket), JoinSet::new());
        let mut datagram = vec![0; DATAGRAM_BYTES.into()];
        loop {
            let Ok((length, client)) = socket.recv_from(&mut datagram).await else { continue };
            while queries.try_join_next().is_some() {}
            if queries.len() < MAX_QUERIES && is_client(client.ip()) {
                let (server, socket, query) = (self.clone(), socket.clone(), datagram[..length].to_vec());
                queries.spawn(async move {
                    socket.send_to(&server.reply(&query, Transport::Udp).await?, client).await.ok()
                });
            }
        }
    }

    pub async fn serve_streams(self: Arc<Self>, listener: TcpListener, is_client: impl Fn(IpAddr) -> bool) {
        connections::serve(listener, MAX_CONNECTIONS, is_client, |stream| {
            self.clone().serve_connection(stream)
        })
        .await;
    }

    async fn serve_connection(self: Arc<Self>, stream: TcpStream) -> io::Result<()> {
        stream.set_nodelay(true)?;
        let mut client = framed(stream);
        while let Some(query) = timeout(IDLE_TIMEOUT, client.next()).await?.transpose()? {
            let Some(reply) = self.reply(&query, Transport::Tcp).await else { break };
            timeout(IDLE_TIMEOUT, client.send(Bytes::from(reply))).await??;
        }
        Ok(())
    }

    /// `None` if the message is not a query.
    async fn reply(&self, bytes: &[u8], transport: Transport) -> Option<Vec<u8>> {
        let asked = Header::from_bytes(bytes).ok()?.metadata;
        if asked.message_type != MessageType::Query {
            return None;
        }
        let mut reply = Message::response(asked.id, asked.op_code);
        reply.metadata = Metadata::response_from_request(&asked);
        reply.metadata.recursion_available = true;
        let Ok(request) = Message::from_vec(bytes) else {
            reply.metadata.response_code = ResponseCode::FormErr;
            return reply.to_vec().ok();
        };
        reply.edns = request.edns.as_ref().map(|_| own_edns());
        reply.queries.extend(request.queries.first().cloned());
        reply.metadata.response_code = match question(&request) {
            Err(refusal) => refusal,
            Ok(query) if self.zone.read().covers(&query.name) => {
                self.answer(query, transport, &mut reply).await
            }
            Ok(_) => match self.upstream.forward(bytes, request.max_payload(), transport).await {
                Some(forwarded) => return Some(forwarded),
                None => ResponseCode::ServFail,
            },
        };
        let max_bytes =
            if transport == Transport::Udp { request.max_payload().min(DATAGRAM_BYTES) } else { u16::MAX };
        encode(reply, max_bytes)
    }

    async fn answer(&self, query: &Query, transport: Transport, reply: &mut Message) -> ResponseCode {
        reply.metadata.authoritative = true;
        let mut name = query.name.clone();
        for _ in 0..MAX_ALIASES {
            let found = self.zone.read().find(&name, query.query_type);
            match found {
                Lookup::Alias(record, target) => {
                    reply.answers.push(*record);
                    name = target;
                }
                Lookup::Records { mut answers, addresses } if !answers.is_empty() => {
                    // Most clients use the first, and their ids are random.
                    let first = usize::from(reply.metadata.id) % answers.len();
                    answers.rotate_left(first);
                    reply.answers.extend(answers);
                    reply.additionals = addresses;
                    return ResponseCode::NoError;
                }
                Lookup::Records { .. } | Lookup::NoSuchName => {
                    reply.authorities.push(self.zone.read().authority());
                    let exists = matches!(found, Lookup::Records { .. });
                    return if exists { ResponseCode::NoError } else { ResponseCode::NXDomain };
                }
                Lookup::OutsideZone => return self.follow(name, query.query_type, transport, reply).await,
            }
        }
        ResponseCode::ServFail
    }

    /// Completes a reply whose alias leads out of the cluster. Stub resolvers do not ask again themselves.
    async fn follow(
        &self,
        name: Name,
        kind: RecordType,
        transport: Transport,
        reply: &mut Message,
    ) -> ResponseCode {
        let mut request = Message::query();
        request.metadata.recursion_desired = true;
        request.add_query(Query::query(name, kind)).set_edns(own_edns());
        let forward = async {
            Message::from_vec(
                &self.upstream.forward(&request.to_vec().ok()?, DATAGRAM_BYTES, transport).await?,
            )
            .ok()
        };
        let Some(rest) = forward.await else { return ResponseCode::ServFail };
        reply.metadata.truncation = rest.metadata.truncation;
        reply.answers.extend(rest.answers);
        reply.authorities = rest.authorities;
        rest.metadata.response_code
    }
}

fn question(request: &Message) -> Result<&Query, ResponseCode> {
    match &request.queries[..] {
        _ if request.metadata.op_code != OpCode::Query => Err(ResponseCode::NotImp),
        _ if request.version() != 0 => Err(ResponseCode::BADVERS),
        [query] if query.query_class != DNSClass::IN => Err(ResponseCode::Refused),
        [query] if matches!(query.query_type, RecordType::AXFR | RecordType::IXFR) => {
            Err(ResponseCode::Refused)
        }
        [query] => Ok(query),
        _ => Err(ResponseCode::FormErr),
    }
}

fn own_edns() -> Edns {
    let mut edns = Edns::new();
    edns.set_max_payload(DATAGRAM_BYTES);
    edns
}

/// What does not fit is cut off, and the reply says so. A client can do without the additional records.
fn encode(mut reply: Message, max_bytes: u16) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut encoder = BinEncoder::new(&mut bytes);
    encoder.set_max_size(max_bytes);
    reply.emit(&mut encoder).ok()?;
    if Header::from_bytes(&bytes).ok()?.metadata.truncation && !reply.additionals.is_empty() {
        reply.additionals.clear();
        return encode(reply, max_bytes);
    }
    Some(bytes)
}

/// Over TCP, each message comes after its length.
fn framed(stream: TcpStream) -> Framed<TcpStream, LengthDelimitedCodec> {
    LengthDelimitedCodec::builder().length_field_type::<u16>().new_framed(stream)
}
