//! Forgets the UDP flows that lead to a backend which has left. The kernel would keep such a flow for
//! as long as its client sends, since nothing closes it.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    net::SocketAddrV4,
};

use flyball_files::blocking;
use rtnetlink::packet_core::{NLM_F_DUMP, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR};
use rustix::net::{self, RecvFlags, SendFlags, SocketFlags};
use tokio::sync::mpsc;
use tracing::warn;

use crate::netfilter::{self, DATAGRAM_BYTES, attribute};

// From the kernel's nfnetlink_conntrack.h.
const GET: u16 = 0x101;
const DELETE: u16 = 0x102;
const ORIGINAL: u16 = 1;
const REPLY: u16 = 2;
const SOURCE: [[u16; 2]; 2] = [[1, 1], [2, 2]];
const DESTINATION: [[u16; 2]; 2] = [[1, 2], [2, 3]];
const PROTOCOL: [u16; 2] = [2, 1];

/// UDP frontends, each with the backends that its flows may lead to.
pub type UdpFrontends = BTreeMap<SocketAddrV4, BTreeSet<SocketAddrV4>>;

/// One pass over the kernel's table serves all the requests that have gathered.
pub async fn delete_stale_flows(mut requests: mpsc::UnboundedReceiver<UdpFrontends>) {
    while let Some(mut frontends) = requests.recv().await {
        while let Ok(later) = requests.try_recv() {
            frontends.extend(later);
        }
        if let Err(error) = blocking(move || delete_stale(&frontends)).await {
            warn!(%error, "cannot remove the UDP flows of backends that have left");
        }
    }
}

fn delete_stale(frontends: &UdpFrontends) -> io::Result<()> {
    let open = || netfilter::socket(0, SocketFlags::empty());
    // A flow may have ended meanwhile, so nobody reads the errors that come to `deleter`.
    let (lister, deleter, mut datagram) = (open()?, open()?, vec![0; DATAGRAM_BYTES]);
    net::send(&lister, &netfilter::request(GET, NLM_F_REQUEST | NLM_F_DUMP, &[]), SendFlags::empty())?;
    loop {
        let (length, _) =
            rustix::io::retry_on_intr(|| net::recv(&lister, &mut datagram[..], RecvFlags::empty()))?;
        for message in netfilter::messages(&datagram[..length]) {
            match (message.kind, message.attributes()) {
                (NLMSG_DONE, _) => return Ok(()),
                (NLMSG_ERROR, _) => {
                    let code = message.payload.first_chunk().map_or(0, |code| i32::from_ne_bytes(*code));
                    return Err(io::Error::from_raw_os_error(code.saturating_neg()));
                }
                (_, Some(flow)) if is_stale(flow, frontends) == Some(true) => {
                    net::send(
                        &deleter,
                        &netfilter::request(DELETE, NLM_F_REQUEST, flow),
                        SendFlags::empty(),
                    )?;
                }
                _ => {}
            }
        }
    }
}

fn is_stale(flow: &[u8], frontends: &UdpFrontends) -> Option<bool> {
    let (original, reply) = (attribute(flow, &[ORIGINAL])?, attribute(flow, &[REPLY])?);
    let is_udp = attribute(original, &PROTOCOL)? == [libc::IPPROTO_UDP as u8];
    Some(is_udp && !frontends.get(&end(original, DESTINATION)?)?.contains(&end(reply, SOURCE)?))
}

fn end(tuple: &[u8], [address, port]: [[u16; 2]; 2]) -> Option<SocketAddrV4> {
    let address: [u8; 4] = attribute(tuple, &address)?.try_into().ok()?;
    Some(SocketAddrV4::new(address.into(), u16::from_be_bytes(attribute(tuple, &port)?.try_into().ok()?)))
}
