//! Makes the links of a redirect or a page that start at the server's root lead through the proxy.

use std::{iter, ops::Range, sync::Arc};

use axum::body::Body;
use flyball_api::{ApiError, ErrorReason};
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use html5gum::{
    Span, Tokenizer,
    emitters::callback::{CallbackEmitter, CallbackEvent},
};
use http::{
    HeaderValue, Response,
    header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_RANGE, CONTENT_TYPE, LOCATION},
};

use super::unavailable;
use crate::{
    Target,
    edge::{
        head::media::essence,
        limits::{BodyReader, Content, Flow, MAX_BODY_BYTES},
    },
    rope::Rope,
};

const LINK_ATTRIBUTES: [&[u8]; 8] =
    [b"action", b"background", b"cite", b"formaction", b"href", b"manifest", b"poster", b"src"];
/// A page is sent in pieces of about this size, so that one of nothing but links does not grow in memory.
const PIECE_BYTES: usize = 32 << 10;

pub struct Links {
    /// The proxy's path. It is put in pages as it is: the names in it have matched objects and their ports.
    prefix: String,
    /// How a server that goes by the `Host` header spells its own root.
    origins: [String; 2],
}

impl Links {
    pub fn new(Target { resource, key, .. }: &Target, host: &str) -> Self {
        let scope =
            if key.namespace.is_empty() { String::new() } else { format!("namespaces/{}/", key.namespace) };
        Self {
            prefix: format!("/api/v1/{scope}{resource}/{}/proxy", key.name),
            origins: ["http", "https"].map(|scheme| format!("{scheme}://{host}")),
        }
    }

    /// A page is held to the limits on a request's body. Past them it is passed on as it is, since the server has acted.
    pub async fn rewrite(
        self,
        response: Response<Body>,
        flow: &Arc<Flow>,
    ) -> Result<Response<Content>, ApiError> {
        let (mut head, body) = response.into_parts();
        if let Some(location) = head.headers.get_mut(LOCATION)
            && let Some(root) = self.root_of(location.as_bytes())
        {
            let moved = [self.prefix.as_bytes(), &location.as_bytes()[root..]].concat();
            *location = HeaderValue::from_bytes(&moved).map_err(ApiError::internal)?;
        }
        let media_type = head.headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok()).map(essence);
        let is_whole_text =
            ![CONTENT_ENCODING, CONTENT_RANGE].iter().any(|name| head.headers.contains_key(name));
        if media_type.as_deref() != Some("text/html") || !is_whole_text {
            return Ok(Response::from_parts(head, Content::relayed(body)));
        }

        let mut page = BodyReader::new(body);
        let roots = match BodyReader::in_time(page.read_at_least(flow, MAX_BODY_BYTES + 1)).await {
            Ok(Ok(())) if page.bytes().len() <= MAX_BODY_BYTES => Some(self.roots_in(page.bytes())),
            Ok(Err(error)) if error.reason == ErrorReason::BadRequest => {
                return Err(unavailable("its answer broke off"));
            }
            _ => None,
        };
        let content = match roots.filter(|roots| page.charge(flow, size_of_val(&roots[..])).is_ok()) {
            Some(roots) => {
                head.headers.remove(CONTENT_LENGTH);
                Content::streamed(stream::iter(self.rewritten(page, roots).map(Ok)))
            }
            None => unchanged(page),
        };
        Ok(Response::from_parts(head, content))
    }

    /// The page in pieces. It counts against its caller until the last one is sent.
    fn rewritten(self, page: BodyReader, roots: Vec<Range<usize>>) -> impl Iterator<Item = Rope> {
        let (mut roots, mut position) = (roots.into_iter(), 0);
        iter::from_fn(move || {
            let (text, mut piece) = (page.bytes(), Rope::default());
            while piece.len() < PIECE_BYTES && position < text.len() {
                let root = roots.next();
                piece.push(&text[position..root.as_ref().map_or(text.len(), |root| root.start)]);
                piece.push(root.as_ref().map_or(&[], |_| self.prefix.as_bytes()));
                position = root.map_or(text.len(), |root| root.end);
            }
            (!piece.is_empty()).then_some(piece)
        })
    }

    /// The parts of a page that the prefix replaces, in their order.
    fn roots_in(&self, page: &[u8]) -> Vec<Range<usize>> {
        let mut is_link = false;
        let mut emitter = CallbackEmitter::new(|event: CallbackEvent<'_>, span: Span<usize>| match event {
            CallbackEvent::AttributeName { name } => {
                is_link = LINK_ATTRIBUTES.contains(&name);
                None
            }
            CallbackEvent::AttributeValue { .. } if is_link => {
                self.root_of(page.get(span.start..span.end)?).map(|length| span.start..span.start + length)
            }
            _ => None,
        });
        emitter.naively_switch_states(true);
        Tokenizer::new_with_emitter(page, emitter).flatten().collect()
    }

    /// Where the path begins, in a link that starts at the server's root and does not yet lead through the proxy.
    fn root_of(&self, link: &[u8]) -> Option<usize> {
        let origin =
            self.origins.iter().find(|origin| link.starts_with(origin.as_bytes())).map_or(0, String::len);
        match &link[origin..] {
            [b'/', b'/', ..] if origin == 0 => None,
            path @ [b'/', ..] if !path.starts_with(self.prefix.as_bytes()) => Some(origin),
            _ => None,
        }
    }
}

/// What has been read counts against the caller until there is room to send it.
fn unchanged(mut page: BodyReader) -> Content {
    let chunks = async move {
        let start = page.take(page.bytes().len());
        stream::iter([Ok(start)]).chain(page.into_unread().into_data_stream())
    };
    Content::streamed(chunks.flatten_stream().map_ok(Rope::from).map_err(ApiError::internal))
}
