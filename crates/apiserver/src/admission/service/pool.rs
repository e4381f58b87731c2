//! The ranges from which Services get their addresses and node ports.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::{Range, RangeInclusive};

use flyball_store::Key;
use ipnet::IpNet;

use crate::admission::{Review, claims};
use crate::layout;

/// A vast range, such as an IPv6 one, is searched no further than this.
const MAX_ADDRESSES: u32 = 1 << 20;

pub fn address_claim(address: IpAddr) -> Key {
    layout::claim("address", address)
}

pub fn port_claim(port: i64) -> Key {
    layout::claim("port", port)
}

pub fn is_host_of(range: IpNet, address: IpAddr) -> bool {
    range.contains(&address)
        && address != range.network()
        && (address.is_ipv6() || address != range.broadcast())
}

/// The address `offset` after the start of the range.
pub fn host(range: IpNet, offset: u32) -> IpAddr {
    match range.network() {
        IpAddr::V4(start) => Ipv4Addr::from(start.to_bits().saturating_add(offset)).into(),
        IpAddr::V6(start) => Ipv6Addr::from(start.to_bits().saturating_add(offset.into())).into(),
    }
}

/// Never the first host, which is the `kubernetes` Service's.
pub fn take_address(review: &mut Review, range: IpNet) -> Option<IpAddr> {
    let host_bits = u32::from(range.max_prefix_len() - range.prefix_len());
    let size = 1_u32.checked_shl(host_bits).map_or(MAX_ADDRESSES, |size| size.min(MAX_ADDRESSES));
    let offset = take(review, 2..size - 1, 16, |offset| Some(address_claim(host(range, offset))))?;
    Some(host(range, offset))
}

pub fn take_port(
    review: &mut Review,
    range: &RangeInclusive<u16>,
    is_spoken_for: impl Fn(i64) -> bool,
) -> Option<i64> {
    let ports = u32::from(*range.start())..u32::from(*range.end()) + 1;
    let claim = |port: u32| (!is_spoken_for(port.into())).then(|| port_claim(port.into()));
    take(review, ports, 32, claim).map(i64::from)
}

/// Searches from a random point, so that concurrent writes rarely collide. The lowest part of the range,
/// one in `reserve`, is where people pick by hand, and is used last.
fn take(
    review: &mut Review,
    range: Range<u32>,
    reserve: u32,
    claim: impl Fn(u32) -> Option<Key>,
) -> Option<u32> {
    let size = range.end.checked_sub(range.start).filter(|&size| size > 0)?;
    let upper = range.start + (size / reserve).min(256);
    let start = review.api.0.random.lock().u32(upper..range.end);
    let candidates = (start..range.end).chain(upper..start).chain(range.start..upper);
    let mut claimable = candidates.filter_map(|item| Some((item, claim(item)?)));
    let (item, claim) = claimable.find(|(_, claim)| claims::is_free(review, claim))?;
    claims::take(review, claim);
    Some(item)
}
