//! URLs as Kubernetes reads them, which is as Go does: split without being normalised.
//!
//! The `url` crate follows the browsers' standard instead, which repairs input, drops default ports
//! and refuses a bare path.

use std::borrow::Cow;
use std::net::Ipv6Addr;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, percent_encode};

/// What may stand for itself in any part, beside letters and digits.
const PUNCTUATION: &str = "-._~!$&'()*+,;=:";

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Url<'a> {
    /// In lower case.
    pub scheme: String,
    /// What follows the scheme if that is no path, as in `mailto:`.
    opaque: &'a str,
    pub user: Option<&'a str>,
    /// With the port, and with the brackets of an IPv6 address.
    pub host: Cow<'a, str>,
    pub escaped_path: Cow<'a, str>,
    pub query: &'a str,
    pub fragment: &'a str,
}

impl<'a> Url<'a> {
    /// Reads an absolute URL or an absolute path, with its fragment.
    pub fn parse(text: &'a str) -> Option<Self> {
        let (rest, fragment) = text.split_once('#').unwrap_or((text, ""));
        let has_bare_host = rest.starts_with("//") && !rest.starts_with("///");
        escapes(fragment)?;
        Some(Self { fragment, ..Self::split(rest, has_bare_host)? })
    }

    /// Reads the target of an HTTP request, as the format `uri` and `isURL` do. That has no fragment, so a `#` counts
    /// as part of the host, the path or the query.
    pub fn parse_request(text: &'a str) -> Option<Self> {
        Self::split(text, false)
    }

    fn split(text: &'a str, has_bare_host: bool) -> Option<Self> {
        if text.contains(|c: char| c.is_ascii_control()) {
            return None;
        }
        let (rest, query) = text.split_once('?').unwrap_or((text, ""));
        let (scheme, rest) = if rest.starts_with('/') || text == "*" {
            ("", rest)
        } else {
            rest.split_once(':').filter(|(scheme, _)| is_scheme(scheme))?
        };
        let url = Self { scheme: scheme.to_ascii_lowercase(), query, ..Self::default() };
        let (authority, path) = match rest.strip_prefix("//") {
            Some(rest) if has_bare_host || !scheme.is_empty() => {
                rest.split_at(rest.find('/').unwrap_or(rest.len()))
            }
            _ if rest.starts_with('/') || scheme.is_empty() => ("", rest),
            _ => return Some(Self { opaque: rest, ..url }),
        };
        let (user, host) =
            authority.rsplit_once('@').map_or((None, authority), |(user, host)| (Some(user), host));
        escapes(user.unwrap_or_default()).filter(|_| user.is_none_or(|user| is_made_of(user, "%@")))?;
        Some(Self { user, host: decode_host(host)?, escaped_path: escape_path(path)?, ..url })
    }

    pub fn hostname_and_port(&self) -> (&str, &str) {
        let (name, port) =
            self.host.rsplit_once(':').filter(|(_, port)| is_port(port)).unwrap_or((&self.host, ""));
        (name.strip_prefix('[').and_then(|name| name.strip_suffix(']')).unwrap_or(name), port)
    }

    /// A parameter with a semicolon or a broken escape is ignored.
    pub fn parameters(&self) -> Vec<(String, String)> {
        let valid = self.query.split('&').filter(|pair| !pair.contains(';') && escapes(pair).is_some());
        valid.flat_map(|pair| serde_urlencoded::from_str::<Vec<_>>(pair).unwrap_or_default()).collect()
    }
}

fn is_scheme(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphabetic())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "+-.".contains(c))
}

fn is_port(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_digit())
}

fn is_made_of(text: &str, more: &str) -> bool {
    text.chars().all(|c| is_allowed(c, more))
}

fn is_allowed(c: char, more: &str) -> bool {
    c.is_ascii_alphanumeric() || PUNCTUATION.contains(c) || more.contains(c)
}

/// The bytes that are written as `%XX`, unless an escape is broken.
fn escapes(text: &str) -> Option<Vec<u8>> {
    let byte =
        |rest: &str| u8::from_str_radix(rest.get(..2).filter(|digits| !digits.starts_with('+'))?, 16).ok();
    text.split('%').skip(1).map(byte).collect()
}

fn decode_host(host: &str) -> Option<Cow<'_, str>> {
    const IN_HOST: &str = "[]<>\"%";
    let is_valid = match host.rfind('[') {
        Some(opening) => {
            let (address, port) = host[opening + 1..].rsplit_once(']')?;
            let (address, zone) = address.split_once("%25").unwrap_or((address, "none"));
            (port.is_empty() || port.strip_prefix(':').is_some_and(is_port))
                && address.parse::<Ipv6Addr>().is_ok()
                && !zone.is_empty()
                && zone.chars().all(|c| !c.is_ascii() || is_allowed(c, IN_HOST))
                && escapes(zone)?.into_iter().all(|byte| byte == b' ' || is_allowed(byte.into(), IN_HOST))
        }
        None => {
            host.rsplit_once(':').is_none_or(|(_, port)| is_port(port))
                && host.chars().all(|c| !c.is_ascii() || is_allowed(c, IN_HOST))
                && escapes(host)?.into_iter().all(|byte| byte == b'%' || !byte.is_ascii())
        }
    };
    let host = &host[host.rfind('[').unwrap_or(0)..];
    is_valid.then(|| percent_decode_str(host).decode_utf8().unwrap_or(host.into()))
}

/// A path is kept as it is written unless something in it needs escaping. Then all of it is spelt afresh.
fn escape_path(path: &str) -> Option<Cow<'_, str>> {
    const ESCAPED: &AsciiSet = &{
        let (mut set, mut kept) = (NON_ALPHANUMERIC.remove(b'/'), b"-._~$&+,:;=@".as_slice());
        while let [first, rest @ ..] = kept {
            (set, kept) = (set.remove(*first), rest);
        }
        set
    };
    escapes(path)?;
    if is_made_of(path, "/%@[]") {
        return Some(path.into());
    }
    Some(percent_encode(&percent_decode_str(path).collect::<Vec<_>>(), ESCAPED).to_string().into())
}
