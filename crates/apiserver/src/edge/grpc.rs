//! gRPC, as a protocol: from the calls of `proto/` to requests, and from replies to bytes.

mod batch;
mod calls;
mod framing;
mod messages;
mod writer;

use flyball_api::{ApiError, proto};
use futures::{Stream, StreamExt, TryStreamExt, stream};
use http::{HeaderMap, HeaderValue, header::CONTENT_TYPE};
use hyper::body::Frame;
use prost::Message;
use tonic::Status;

use super::{
    limits::Content,
    reply::{Reply, Style, stream_ended},
    request::no_such_method,
};
use crate::{clock::Clock, rope::Rope};

pub use self::calls::Method;

const MEDIA_TYPE: &str = "application/grpc";

type Response = http::Response<Content>;

pub fn is_call(headers: &HeaderMap) -> bool {
    headers.get(CONTENT_TYPE).is_some_and(|media| media.as_bytes().starts_with(MEDIA_TYPE.as_bytes()))
}

pub fn refusal(error: ApiError) -> Response {
    Status::from(error).into_http()
}

/// `clock` is for the ages in a table.
pub fn encode(reply: Reply, style: Style, clock: &Clock) -> Result<Response, ApiError> {
    let encoded = |message: Vec<u8>| framing::frame(|out| out.push(&message));
    let content = match reply {
        Reply::Object(resource, answer) => {
            unary(framing::frame(|out| writer::answer(&resource, &answer, style, clock.now(), out)))
        }
        Reply::Page(served, page) => {
            unary(framing::frame(|out| writer::page(served, page, style, clock.now(), out)))
        }
        Reply::Documents(resource, items) => {
            let objects = items.iter().map(|item| messages::document(&resource.id, item)).collect();
            unary(encoded(proto::ListResponse { objects, ..Default::default() }.encode_to_vec()))
        }
        Reply::Watch(_, batches) => {
            let messages =
                batches.map_ok(move |batch| framing::frame(|out| writer::changes(&batch, style, out)));
            streaming(messages.chain(stream::iter([Err(stream_ended())])))
        }
        Reply::Written(resource, written) => {
            unary(framing::frame(|out| writer::written(&resource, written, style, out)))
        }
        Reply::DeletedCollection(_, page) => unary(encoded(
            proto::WriteResponse { revision: page.revision.0, ..Default::default() }.encode_to_vec(),
        )),
        Reply::Batch(outcomes, open) => streaming(batch::report(outcomes, open)),
        Reply::Resources(registry) => {
            unary(encoded(proto::DiscoverResponse { resources: messages::served(&registry) }.encode_to_vec()))
        }
        Reply::Terms(terms) => {
            streaming(terms.map(move |term| Ok(encoded(proto::Term::from(term).encode_to_vec()))))
        }
        Reply::Message(message) => unary(encoded(message)),
        Reply::Messages(messages) => streaming(messages.map_ok(encoded)),
        Reply::Http(_) | Reply::Upgrade(..) => return Err(no_such_method()),
    };
    let mut response = Response::new(content);
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(MEDIA_TYPE));
    Ok(response)
}

fn unary(message: Rope) -> Content {
    Content { trailers: Some(trailers(None)), ..Content::whole(message) }
}

/// The first error ends the stream, as its status.
fn streaming(messages: impl Stream<Item = Result<Rope, ApiError>> + Send + 'static) -> Content {
    let frames = stream::unfold(Some(messages.boxed()), async |messages| {
        let mut messages = messages?;
        Some(match messages.try_next().await {
            Ok(Some(message)) => (Ok(Frame::data(message)), Some(messages)),
            end => (Ok(Frame::trailers(trailers(end.err()))), None),
        })
    });
    Content { stream: Some(frames.boxed()), ..Content::default() }
}

fn trailers(error: Option<ApiError>) -> HeaderMap {
    let mut trailers = HeaderMap::new();
    let status = error.map_or_else(|| Status::ok(""), Status::from);
    status.add_header(&mut trailers).expect("a percent-encoded message is a valid header");
    trailers
}
