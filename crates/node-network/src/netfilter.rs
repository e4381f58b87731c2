//! The framing of the kernel's netfilter messages, for the little that the `nft` program cannot do.

use std::{io, iter, os::fd::OwnedFd};

use rtnetlink::packet_core::{NetlinkBuffer, NlasIterator};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, netlink};

/// The kernel sends no longer datagram.
pub const DATAGRAM_BYTES: usize = 32 << 10;
const NETLINK_HEADER_BYTES: usize = 16;
/// The address family, a version and a resource number.
const FAMILY_HEADER: [u8; 4] = [libc::AF_INET as u8, 0, 0, 0];

pub struct Message<'a> {
    pub kind: u16,
    /// The socket whose request caused it, which is by default the id of that socket's process.
    pub origin: u32,
    pub payload: &'a [u8],
}

/// `groups` has a bit for each kind of notification to receive.
pub fn socket(groups: u32, flags: SocketFlags) -> io::Result<OwnedFd> {
    let flags = flags | SocketFlags::CLOEXEC;
    let socket = net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, Some(netlink::NETFILTER))?;
    net::bind(&socket, &netlink::SocketAddrNetlink::new(0, groups))?;
    Ok(socket)
}

/// A request about IPv4.
pub fn request(kind: u16, flags: u16, attributes: &[u8]) -> Vec<u8> {
    let mut bytes = [&[0; NETLINK_HEADER_BYTES], FAMILY_HEADER.as_slice(), attributes].concat();
    let length = bytes.len().try_into().expect("a request is part of a datagram");
    let mut header = NetlinkBuffer::new(&mut bytes);
    header.set_length(length);
    header.set_message_type(kind);
    header.set_flags(flags);
    bytes
}

pub fn messages(mut datagram: &[u8]) -> impl Iterator<Item = Message<'_>> {
    iter::from_fn(move || {
        let message = NetlinkBuffer::new_checked(datagram).ok()?;
        datagram = datagram.get((message.length() as usize).next_multiple_of(4)..).unwrap_or_default();
        Some(Message {
            kind: message.message_type(),
            origin: message.port_number(),
            payload: message.payload(),
        })
    })
}

impl<'a> Message<'a> {
    /// None unless it is about IPv4.
    pub fn attributes(&self) -> Option<&'a [u8]> {
        self.payload.get(FAMILY_HEADER.len()..).filter(|_| self.payload.first() == FAMILY_HEADER.first())
    }
}

/// The value at the end of a path through nested attributes.
pub fn attribute<'a>(attributes: &'a [u8], path: &[u16]) -> Option<&'a [u8]> {
    path.iter().try_fold(attributes, |attributes, &kind| {
        let found = NlasIterator::new(attributes).map_while(Result::ok).find(|it| it.kind() == kind)?;
        let length = found.length().into();
        found.into_inner().get(4..length)
    })
}
