//! The ranges from which Services get their addresses and node ports.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::{Range, RangeInclusive};

use flyball_store::Key;
use ipnet::IpNet;

use crate::admission::{Review, allocations};
use crate::layout;

/// A vast range, such as an IPv6 one, is searched no further than this.
const MAX_ADDRESSES: u32 = 1 << 20;

pub fn address_key(address: IpAddr) -> Key {
    layout::allocation("address", address)
}

pub fn port_key(port: i64) -> Key {
    layout::allocation("port", port)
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
    let offset = take(review, 2..size - 1, 16, |offset| Some(address_key(host(range, offset))))?;
    Some(host(range, offset))
}

pub fn take_port(
    review: &mut Review,
    range: &RangeInclusive<u16>,
    is_used: impl Fn(i64) -> bool,
) -> Option<i64> {
    let ports = u32::from(*range.start())..u32::from(*range.end()) + 1;
    let key_of = |port: u32| (!is_used(port.into())).then(|| port_key(port.into()));
    take(review, ports, 32, key_of).map(i64::from)
}

/// Searches from a random point, so that concurrent writes rarely collide. The lowest part of the range,
/// one in `static_divisor` and at most 256, is where people pick by hand, and is used last.
fn take(
    review: &mut Review,
    range: Range<u32>,
    static_divisor: u32,
    key_of: impl Fn(u32) -> Option<Key>,
) -> Option<u32> {
    let size = range.end.checked_sub(range.start).filter(|&size| size > 0)?;
    let upper = range.start + (size / static_divisor).min(256);
    let start = review.random.number(upper..range.end);
    let candidates = (start..range.end).chain(upper..start).chain(range.start..upper);
    let mut candidates = candidates.filter_map(|item| Some((item, key_of(item)?)));
    let (item, key) = candidates.find(|(_, key)| allocations::is_free(review, key))?;
    allocations::take(review, key);
    Some(item)
}
