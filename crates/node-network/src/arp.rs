//! Asks the node's subnet who has an address, and tells it that this node has, as RFC 5227 describes.

use std::{
    io,
    net::Ipv4Addr,
    num::NonZeroU32,
    os::fd::{AsRawFd, OwnedFd},
};

use rustix::net::{self, AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType};
use tokio::io::{Interest, unix::AsyncFd};

pub type Mac = [u8; 6];

const BROADCAST: Mac = [0xff; 6];
const ETHER_TYPE: u16 = libc::ETH_P_ARP as u16;
/// Ethernet and IPv4, with the lengths of their addresses.
const FORMAT: [u8; 6] = [0, 1, 8, 0, 6, 4];
const REQUEST: [u8; 2] = [0, 1];
const FRAME_BYTES: usize = 42;

pub struct Arp {
    socket: AsyncFd<OwnedFd>,
    mac: Mac,
}

impl Arp {
    pub fn open(interface: u32, mac: Mac) -> io::Result<Self> {
        let protocol = NonZeroU32::new(ETHER_TYPE.to_be().into()).map(Protocol::from_raw);
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = net::socket_with(AddressFamily::PACKET, SocketType::RAW, flags, protocol)?;
        bind(&socket, interface)?;
        Ok(Self { socket: super::async_fd(socket)?, mac })
    }

    /// Whoever has the address answers, and nobody's cache changes.
    pub fn probe(&self, address: Ipv4Addr) {
        self.ask(Ipv4Addr::UNSPECIFIED, address);
    }

    /// Points the neighbours' ARP caches at this node.
    pub fn announce(&self, address: Ipv4Addr) {
        self.ask(address, address);
    }

    /// The next address that another machine uses as its own.
    pub async fn next_foreign_address(&self) -> Ipv4Addr {
        let mut frame = [0; FRAME_BYTES];
        loop {
            let receive = |socket: &OwnedFd| Ok(net::recv(socket, &mut frame[..], RecvFlags::empty())?.0);
            // The one error is that the link went down, and it is reported once.
            if let Ok(FRAME_BYTES) = self.socket.async_io(Interest::READABLE, receive).await
                && let Some((mac, address)) = sender(&frame)
                && mac != self.mac
            {
                return address;
            }
        }
    }

    fn ask(&self, from: Ipv4Addr, about: Ipv4Addr) {
        // A frame may be lost anyway, so each is repeated.
        let _ = net::send(&self.socket, &request(self.mac, from, about), SendFlags::empty());
    }
}

fn request(mac: Mac, from: Ipv4Addr, about: Ipv4Addr) -> Vec<u8> {
    let ethernet = [&BROADCAST[..], &mac, &ETHER_TYPE.to_be_bytes()].concat();
    [&ethernet[..], &FORMAT, &REQUEST, &mac, &from.octets(), &[0; 6], &about.octets()].concat()
}

fn sender(frame: &[u8; FRAME_BYTES]) -> Option<(Mac, Ipv4Addr)> {
    let (mac, rest) = frame[14..].strip_prefix(&FORMAT)?[REQUEST.len()..].split_first_chunk()?;
    Some((*mac, Ipv4Addr::from(*rest.first_chunk::<4>()?)))
}

#[expect(unsafe_code, reason = "rustix has no type for the address of a packet socket")]
fn bind(socket: &OwnedFd, interface: u32) -> io::Result<()> {
    let address = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: ETHER_TYPE.to_be(),
        sll_ifindex: interface.cast_signed(),
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    };
    let length = size_of_val(&address) as libc::socklen_t;
    // SAFETY: the pointer and the length describe `address`, which the call only reads.
    match unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), length) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
