//! A client's request to switch its connection to a WebSocket or to SPDY.

use axum::{
    extract::{FromRequestParts, WebSocketUpgrade},
    response::{IntoResponse, Response},
};
use flyball_spdy as spdy;
use futures::{FutureExt, future::BoxFuture};
use http::{
    HeaderValue, StatusCode,
    header::{CONNECTION, UPGRADE},
};
use hyper::upgrade::OnUpgrade;
use tokio::sync::oneshot;

use super::ClientStream;
use crate::edge::head::{Head, list};

const MAX_MESSAGE_BYTES: usize = 8 << 20;

pub enum Upgrade {
    WebSocket(Box<WebSocketUpgrade>),
    /// With the protocol of its streams.
    Spdy(OnUpgrade, &'static str),
}

impl Upgrade {
    /// Chooses the first of `protocols` that the client offers, if there is one.
    pub async fn to_websocket(head: &mut Head, protocols: &[&'static str]) -> Option<Self> {
        let socket = WebSocketUpgrade::from_request_parts(&mut head.parts, &()).await.ok()?;
        Some(Self::WebSocket(socket.protocols(protocols.iter().copied()).into()))
    }

    pub fn to_spdy(head: &mut Head, protocol: &'static str) -> Option<Self> {
        let is_offered = head.header(UPGRADE).eq_ignore_ascii_case(spdy::UPGRADE)
            && list(&head.parts.headers, spdy::PROTOCOL_HEADER).any(|offer| offer == protocol);
        is_offered.then(|| Some(Self::Spdy(head.parts.extensions.remove()?, protocol)))?
    }

    pub fn protocol(&self) -> Option<&str> {
        match self {
            Self::WebSocket(socket) => socket.selected_protocol()?.to_str().ok(),
            Self::Spdy(_, protocol) => Some(protocol),
        }
    }

    /// Returns the response, and the connection once the client has switched protocols.
    pub fn accept(self) -> (Response, BoxFuture<'static, Option<ClientStream>>) {
        match self {
            Self::WebSocket(socket) => {
                let (sender, upgraded) = oneshot::channel();
                let socket = socket.max_message_size(MAX_MESSAGE_BYTES).max_frame_size(MAX_MESSAGE_BYTES);
                let response =
                    socket.on_upgrade(async |socket| drop(sender.send(ClientStream::websocket(socket))));
                (response, upgraded.map(Result::ok).boxed())
            }
            Self::Spdy(upgrade, protocol) => {
                let headers = [(CONNECTION, "Upgrade"), (UPGRADE, spdy::UPGRADE)];
                let protocol = [(spdy::PROTOCOL_HEADER, HeaderValue::from_static(protocol))];
                let response = (StatusCode::SWITCHING_PROTOCOLS, headers, protocol).into_response();
                (response, upgrade.map(|upgraded| upgraded.ok().map(ClientStream::bare_spdy)).boxed())
            }
        }
    }
}
