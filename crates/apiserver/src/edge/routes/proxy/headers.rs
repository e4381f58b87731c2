//! Which headers cross the proxy.

use std::sync::Arc;

use http::{
    HeaderMap, HeaderName, HeaderValue,
    header::{
        ACCEPT_ENCODING, AUTHORIZATION, CONNECTION, CONTENT_LENGTH, COOKIE, EXPECT, HOST,
        SEC_WEBSOCKET_PROTOCOL, TRANSFER_ENCODING, UPGRADE,
    },
};

use crate::edge::{
    head::{Head, list},
    limits::Peer,
};

const HOP_BY_HOP: [&str; 9] = [
    "connection",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];
/// How a browser, which cannot set a WebSocket's headers, sends a bearer token.
const TOKEN_AS_PROTOCOL: &str = "base64url.bearer.authorization.k8s.io.";
const FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
const FORWARDED_URI: HeaderName = HeaderName::from_static("x-forwarded-uri");

/// The caller's credentials stay behind. So does `Accept-Encoding`, since a compressed page's links cannot be read.
pub fn of_request(head: &Head, is_upgrade: bool) -> HeaderMap {
    let mut headers = HeaderMap::new();
    for (name, value) in &head.parts.headers {
        let is_for_us = [AUTHORIZATION, ACCEPT_ENCODING, EXPECT].contains(name);
        if !is_for_us && !name.as_str().starts_with("impersonate-") {
            headers.append(name, value.clone());
        }
    }
    remove_hop_by_hop(&mut headers, is_upgrade);

    // HTTP/2 may send each cookie by itself, and HTTP/1.1 takes only one line.
    let cookies: Vec<_> = head.parts.headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
    let protocols = list(&head.parts.headers, SEC_WEBSOCKET_PROTOCOL);
    let protocols: Vec<_> = protocols.filter(|protocol| !protocol.starts_with(TOKEN_AS_PROTOCOL)).collect();
    headers.remove(SEC_WEBSOCKET_PROTOCOL);
    let peer = head.parts.extensions.get::<Arc<Peer>>().map(|peer| peer.address.ip().to_string());
    let senders: Vec<_> = list(&head.parts.headers, FORWARDED_FOR).chain(peer.as_deref()).collect();
    for (name, value) in [
        (COOKIE, &*cookies.join(&b"; "[..])),
        (SEC_WEBSOCKET_PROTOCOL, protocols.join(", ").as_bytes()),
        (HOST, head.host().as_bytes()),
        (FORWARDED_FOR, senders.join(", ").as_bytes()),
        (FORWARDED_URI, head.parts.uri.path().as_bytes()),
    ] {
        if let Some(value) = HeaderValue::from_bytes(value).ok().filter(|value| !value.is_empty()) {
            headers.insert(name, value);
        }
    }
    headers
}

/// Removes the headers that describe one connection, apart from those of an upgrade that is passed on.
pub fn remove_hop_by_hop(headers: &mut HeaderMap, is_upgrade: bool) {
    // A length beside a transfer encoding does not hold.
    if headers.contains_key(TRANSFER_ENCODING) {
        headers.remove(CONTENT_LENGTH);
    }
    let upgrade = headers.get(UPGRADE).cloned().filter(|_| is_upgrade);
    let listed: Vec<_> = list(headers, CONNECTION).map(String::from).collect();
    for name in listed.iter().map(String::as_str).chain(HOP_BY_HOP) {
        headers.remove(name);
    }
    if let Some(protocol) = upgrade {
        headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
        headers.insert(UPGRADE, protocol);
    }
}
