//! IP addresses and ranges in objects.

use std::net::IpAddr;

use flyball_api::names::FormatResult;
use flyball_cel::formats::ip::{is_link_local_multicast, is_link_local_unicast};
use ipnet::IpNet;

use crate::formats;

/// An IPv4 address in IPv6 form counts as IPv4.
pub fn parse_ip(text: &str) -> Option<IpAddr> {
    formats::parse_ip(text).map(|address| address.to_canonical())
}

pub fn parse_cidr(text: &str) -> Option<IpNet> {
    let (address, length) = text.split_once('/').filter(|(_, length)| !length.starts_with('+'))?;
    IpNet::new(parse_ip(address)?, length.parse().ok()?).ok()
}

pub fn cidr(text: &str) -> FormatResult {
    parse_cidr(text).map(drop).ok_or("must be a valid CIDR value, such as 10.9.8.0/24 or 2001:db8::/64")
}

/// An address to which a Service may send traffic.
///
/// Pods of the `process` runtime have loopback addresses, so of that range only 127.0.0.0/16, where
/// a host's own services listen, is refused.
pub fn endpoint_ip(text: &str) -> FormatResult {
    match parse_ip(text) {
        None => formats::ip(text),
        Some(address) if address.is_unspecified() => Err("may not be unspecified"),
        Some(IpAddr::V4(address)) if matches!(address.octets(), [127, 0, ..]) => Err(LOOPBACK),
        Some(IpAddr::V6(address)) if address.is_loopback() => Err(LOOPBACK),
        Some(address) if is_link_local_unicast(address) => Err("may not be in the link-local range"),
        Some(address) if is_link_local_multicast(address) => {
            Err("may not be in the link-local multicast range")
        }
        Some(_) => Ok(()),
    }
}

const LOOPBACK: &str = "may not be in the loopback range (127.0.0.0/16, ::1/128)";

/// Warns about an address or a range that other programs may read differently.
pub fn warn_if_ambiguous(field: crate::Field) {
    let text = field.str().trim();
    let standard =
        parse_ip(text).map(|ip| ip.to_string()).or_else(|| Some(parse_cidr(text)?.trunc().to_string()));
    if let Some(standard) = standard.filter(|standard| standard != text) {
        field.warn(format_args!("{text:?} is not in standard form: use {standard:?}"));
    }
}
