//! URLs, IP addresses and CIDR ranges.

use std::net::IpAddr;

use ipnet::IpNet;
use itertools::Itertools;

use super::{Budget, EvalError, EvalResult, Signatures, Type, Val, or_fail};
use crate::formats::Url;
use crate::formats::ip::{is_link_local_multicast, is_link_local_unicast};
use crate::value::MapBuilder;

pub fn declare(all: &mut Signatures) {
    use Type::*;
    all.global(&["isURL", "isIP", "isCIDR", "ip.isCanonical"], &[String], Bool);
    all.global(&["url"], &[String], Url);
    all.method(&["getScheme", "getHost", "getHostname", "getPort", "getEscapedPath"], &[Url], String);
    all.method(&["getQuery"], &[Url], Type::map(String, Type::list(String)));
    all.global(&["ip"], &[String], Ip);
    all.method(&["family"], &[Ip], Int);
    all.method(&["isUnspecified", "isLoopback", "isGlobalUnicast"], &[Ip], Bool);
    all.method(&["isLinkLocalMulticast", "isLinkLocalUnicast"], &[Ip], Bool);
    all.global(&["cidr"], &[String], Cidr);
    all.method(&["containsIP"], &[Cidr, Ip], Bool);
    all.method(&["containsCIDR"], &[Cidr, Cidr], Bool);
    all.method(&["containsIP", "containsCIDR"], &[Cidr, String], Bool);
    all.method(&["ip"], &[Cidr], Ip);
    all.method(&["masked"], &[Cidr], Cidr);
    all.method(&["prefixLength"], &[Cidr], Int);
}

pub fn call<'a>(name: &str, arguments: &[Val<'a>], budget: &Budget) -> EvalResult<'a> {
    use Val::*;
    Ok(match (name, arguments) {
        ("isURL", [String(text)]) => Bool(is_url(text)),
        ("url", [String(text)]) => url(text).map(|_| Val::Url(text.clone()))?,
        (_, [Val::Url(text)]) => url_part(name, &url(text)?, budget)?,
        ("isIP", [String(text)]) => Bool(ip(text).is_ok()),
        ("ip", [String(text)]) => Ip(ip(text)?),
        ("ip.isCanonical", [String(text)]) => Bool(ip(text)?.to_string() == **text),
        ("family", [Ip(address)]) => Int(if address.is_ipv4() { 4 } else { 6 }),
        ("isUnspecified", [Ip(address)]) => Bool(address.is_unspecified()),
        ("isLoopback", [Ip(address)]) => Bool(address.is_loopback()),
        ("isLinkLocalUnicast", [Ip(address)]) => Bool(is_link_local_unicast(*address)),
        ("isLinkLocalMulticast", [Ip(address)]) => Bool(is_link_local_multicast(*address)),
        ("isGlobalUnicast", [Ip(address)]) => Bool(is_global_unicast(*address)),
        ("isCIDR", [String(text)]) => Bool(cidr(text).is_ok()),
        ("cidr", [String(text)]) => Cidr(cidr(text)?),
        ("containsIP", [Cidr(range), Ip(address)]) => Bool(range.contains(address)),
        ("containsIP", [Cidr(range), String(text)]) => Bool(range.contains(&ip(text)?)),
        ("containsCIDR", [Cidr(range), Cidr(other)]) => Bool(range.contains(other)),
        ("containsCIDR", [Cidr(range), String(text)]) => Bool(range.contains(&cidr(text)?)),
        ("ip", [Cidr(range)]) => Ip(range.addr()),
        ("masked", [Cidr(range)]) => Cidr(range.trunc()),
        ("prefixLength", [Cidr(range)]) => Int(range.prefix_len().into()),
        _ => return Err(EvalError::NoOverload),
    })
}

fn is_url(text: &str) -> bool {
    Url::parse_request(text).is_some()
}

fn url(text: &str) -> Result<Url<'_>, EvalError> {
    or_fail(Url::parse(text).filter(|_| is_url(text)), "expected an absolute URL or an absolute path")
}

fn url_part<'a>(name: &str, url: &Url, budget: &Budget) -> EvalResult<'a> {
    Ok(match name {
        "getScheme" => Val::text(&*url.scheme),
        "getHost" => Val::text(&*url.host),
        "getHostname" => Val::text(url.hostname_and_port().0),
        "getPort" => Val::text(url.hostname_and_port().1),
        "getEscapedPath" => Val::text(&*url.escaped_path),
        _ => {
            budget.charge(url.query.len())?;
            let mut query = MapBuilder::default();
            for (key, values) in url.parameters().into_iter().into_group_map() {
                query.insert(
                    Val::text(key),
                    Val::list(values.into_iter().map(Val::text).collect()),
                    budget,
                )?;
            }
            query.finish()
        }
    })
}

/// IPv4 addresses in IPv6 form are refused, because programs disagree on their family.
fn ip(text: &str) -> Result<IpAddr, EvalError> {
    let address = text.parse().ok().filter(|address: &IpAddr| address.to_canonical() == *address);
    or_fail(address, "expected an IP address")
}

fn cidr(text: &str) -> Result<IpNet, EvalError> {
    let range = text.split_once('/').and_then(|(address, digits)| {
        let length = digits.parse().ok().filter(|length: &u8| length.to_string() == digits)?;
        IpNet::new(ip(address).ok()?, length).ok()
    });
    or_fail(range, "expected a CIDR range")
}

fn is_global_unicast(address: IpAddr) -> bool {
    !(address.is_unspecified()
        || address.is_loopback()
        || address.is_multicast()
        || is_link_local_unicast(address)
        || matches!(address, IpAddr::V4(address) if address.is_broadcast()))
}
