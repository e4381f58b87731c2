//! Formats of strings that only validation needs. Those of names are in [`flyball_api::names`].

use std::net::{IpAddr, Ipv4Addr};

use flyball_api::document;
pub use flyball_api::names::require;
use flyball_api::names::{self, FormatResult};
use serde_json::Value;

/// An IANA service name.
pub fn port_name(name: &str) -> FormatResult {
    require(name.len() <= 15, "must be no more than 15 characters")?;
    require(name.contains(|c: char| c.is_ascii_lowercase()), "must contain at least one letter (a-z)")?;
    require(
        names::dns_label(name).is_ok() && !name.contains("--"),
        "expected a-z and 0-9, with single hyphens between them",
    )
}

/// A key of a ConfigMap or a Secret, which may become a file's name.
pub fn config_key(key: &str) -> FormatResult {
    require(key.len() <= names::SUBDOMAIN_MAX, "must be no more than 253 characters")?;
    require(is_made_of(key, "-_."), "a valid config key must consist of letters, digits, '-', '_' or '.'")?;
    require(key != "." && !key.starts_with(".."), "must not be '.' or start with '..'")
}

pub fn env_name(name: &str) -> FormatResult {
    require(
        name.bytes().all(|byte| matches!(byte, b' '..=b'~') && byte != b'='),
        "expected printable ASCII without '='",
    )
}

pub fn header_name(name: &str) -> FormatResult {
    require(is_made_of(name, "-"), "an HTTP header's name consists of letters, digits and '-'")
}

pub fn ip(text: &str) -> FormatResult {
    require(parse_ip(text).is_some(), "must be a valid IP address, such as 10.9.8.7 or 2001:db8::ffff")
}

/// Like Kubernetes' older fields, takes leading zeros in IPv4 and reads them as decimal.
pub fn parse_ip(text: &str) -> Option<IpAddr> {
    let padded = || {
        let octet = |digits: &str| digits.parse::<u8>().ok().filter(|_| !digits.starts_with('+'));
        let octets: Vec<_> = text.splitn(5, '.').map(octet).collect::<Option<_>>()?;
        Some(Ipv4Addr::from(<[u8; 4]>::try_from(octets).ok()?).into())
    };
    text.parse().ok().or_else(padded)
}

/// Such as `example.com/some/controller`.
pub fn domain_prefixed_path(text: &str) -> FormatResult {
    let (host, path) = text.split_once('/').unwrap_or_default();
    require(
        names::dns_subdomain(host).is_ok() && is_made_of(path, "/-._~%!$&'()*+,;=:"),
        "must be a domain-prefixed path, such as example.com/name",
    )
}

pub fn csi_driver_name(name: &str) -> FormatResult {
    require(name.len() <= names::LABEL_MAX, "must be no more than 63 characters")?;
    names::dns_subdomain(&name.to_lowercase())
}

pub fn path_without_backsteps(path: &str) -> FormatResult {
    require(path.split('/').all(|step| step != ".."), "must not contain '..'")
}

/// A path that stays below the folder where it starts.
pub fn descending_path(path: &str) -> FormatResult {
    require(!path.starts_with('/'), "must be a relative path")?;
    path_without_backsteps(path)
}

/// Not blank, and with line breaks only at its ends.
pub fn is_one_line(text: &str) -> bool {
    !text.trim().is_empty() && !text.trim().contains(['\n', '\r'])
}

/// Whether the result of a `messageExpression` is fit to be shown.
pub fn is_computed_message(text: &str) -> bool {
    const MAX_BYTES: usize = 5 << 10;
    is_one_line(text) && text.len() <= MAX_BYTES
}

/// Not empty, and only ASCII letters, digits and `punctuation`.
fn is_made_of(text: &str, punctuation: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
}

/// The value of a field that holds JSON as text.
pub fn json(text: impl AsRef<[u8]>) -> Option<Value> {
    document::read_json(text.as_ref()).ok().map(|document| document.value)
}
