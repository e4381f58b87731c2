//! URLs as Kubernetes reads them: absolute, or an absolute path, and split without being normalised.
//!
//! The `url` crate follows the browsers' standard instead, which repairs input, drops default ports
//! and refuses a bare path.

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Url<'a> {
    pub scheme: &'a str,
    pub user: Option<&'a str>,
    /// With the port, and with the brackets of an IPv6 address.
    pub host: &'a str,
    pub hostname: &'a str,
    pub port: &'a str,
    pub path: &'a str,
    pub query: &'a str,
    pub fragment: &'a str,
}

impl<'a> Url<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        let (rest, fragment) = text.split_once('#').unwrap_or((text, ""));
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (scheme, rest) = if rest.starts_with('/') {
            ("", rest)
        } else {
            rest.split_once(':').filter(|(scheme, _)| is_scheme(scheme))?
        };
        let (authority, path) = match rest.strip_prefix("//") {
            Some(rest) if !scheme.is_empty() => rest.split_at(rest.find('/').unwrap_or(rest.len())),
            _ => ("", if rest.starts_with('/') { rest } else { "" }),
        };
        let (user, host) =
            authority.rsplit_once('@').map_or((None, authority), |(user, host)| (Some(user), host));
        let (hostname, port) = match host.strip_prefix('[') {
            Some(rest) => rest.split_once("]:").or_else(|| rest.strip_suffix(']').zip(Some("")))?,
            None => host.rsplit_once(':').unwrap_or((host, "")),
        };
        let sound = !text.contains(|c: char| c.is_ascii_control())
            && !authority.contains([' ', '\\', '^', '`', '{', '|', '}'])
            && port.bytes().all(|byte| byte.is_ascii_digit())
            && [authority, path].into_iter().all(has_sound_escapes);
        sound.then_some(Self { scheme, user, host, hostname, port, path, query, fragment })
    }

    pub fn escaped_path(&self) -> String {
        const UNSAFE: &AsciiSet = &CONTROLS
            .add(b' ')
            .add(b'"')
            .add(b'<')
            .add(b'>')
            .add(b'\\')
            .add(b'^')
            .add(b'`')
            .add(b'{')
            .add(b'|')
            .add(b'}');
        utf8_percent_encode(self.path, UNSAFE).to_string()
    }
}

fn is_scheme(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphabetic())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "+-.".contains(c))
}

fn has_sound_escapes(text: &str) -> bool {
    let is_hex = |digits: &[u8]| digits.iter().all(u8::is_ascii_hexdigit);
    text.split('%').skip(1).all(|escape| escape.as_bytes().get(..2).is_some_and(is_hex))
}
