//! Sending an answer: it is encoded on its caller's share of the CPU, and no faster than the caller reads.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use axum::body::{Body, HttpBody};
use bytes::Bytes;
use flyball_api::ApiError;
use futures::{FutureExt, Stream, StreamExt, TryStreamExt, future::BoxFuture, stream::BoxStream};
use http::HeaderMap;
use http_body_util::BodyStream;
use hyper::body::{Frame, SizeHint};

use super::{Charge, Flow};
use crate::{cpu::CpuMeter, rope::Rope};

/// The body of an answer, in the order of its fields.
#[derive(Default)]
pub struct Content {
    pub encoded: Rope,
    /// Encoded as it is polled.
    pub stream: Option<BoxStream<'static, Result<Frame<Rope>, ApiError>>>,
    pub trailers: Option<HeaderMap>,
}

impl Content {
    pub fn whole(encoded: impl Into<Rope>) -> Self {
        Self { encoded: encoded.into(), ..Self::default() }
    }

    pub fn streamed(chunks: impl Stream<Item = Result<Rope, ApiError>> + Send + 'static) -> Self {
        Self { stream: Some(chunks.map_ok(Frame::data).boxed()), ..Self::default() }
    }

    /// Keeps `held` until the stream has been sent or dropped.
    pub fn holding(self, held: impl Send + 'static) -> Self {
        let hold = move |_: &_| {
            let _held = &held;
        };
        Self { stream: self.stream.map(|frames| frames.inspect(hold).boxed()), ..self }
    }

    /// Passes on another service's body, trailers included.
    pub fn relayed(body: Body) -> Self {
        let frames = BodyStream::new(body).map_ok(|frame| frame.map_data(Rope::from));
        Self { stream: Some(frames.map_err(ApiError::internal).boxed()), ..Self::default() }
    }
}

pub struct ResponseBody {
    flow: Arc<Flow>,
    /// The request's place among the open requests or streams.
    _open: Option<Charge>,
    /// Ready to send, the last one first.
    pieces: Vec<Bytes>,
    stream: Option<BoxStream<'static, Result<Frame<Rope>, ApiError>>>,
    trailers: Option<HeaderMap>,
    meter: Option<CpuMeter>,
    waiting_for_room: Option<BoxFuture<'static, ()>>,
}

impl ResponseBody {
    pub fn new(
        Content { encoded, stream, trailers }: Content,
        flow: Arc<Flow>,
        open: Option<Charge>,
    ) -> Self {
        let meter = flow.share.cpu.clone().map(CpuMeter::new);
        let mut body =
            Self { flow, _open: open, pieces: Vec::new(), stream, trailers, meter, waiting_for_room: None };
        body.load(encoded);
        body
    }

    fn load(&mut self, rope: Rope) {
        if let Some(cpu) = &self.flow.share.cpu {
            cpu.charge_for_sending(rope.len());
        }
        self.pieces = self.flow.answers.charge(rope);
    }

    /// Encodes the next frame of the stream, once the caller has room for it and its turn on the CPU.
    fn poll_stream(&mut self, context: &mut Context) -> Poll<Option<Result<Frame<Rope>, ApiError>>> {
        let Self { flow, stream: Some(stream), meter, waiting_for_room, .. } = self else {
            return Poll::Ready(None);
        };
        let mut poll = |context: &mut Context| {
            if waiting_for_room.is_some() || flow.answers.is_full() {
                let flow = flow.clone();
                let room =
                    waiting_for_room.get_or_insert_with(|| async move { flow.answers.room().await }.boxed());
                ready!(room.poll_unpin(context));
                *waiting_for_room = None;
            }
            stream.poll_next_unpin(context)
        };
        match meter {
            Some(meter) => meter.poll(context, &mut poll),
            None => poll(context),
        }
    }
}

impl HttpBody for ResponseBody {
    type Data = Bytes;
    type Error = ApiError;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, ApiError>>> {
        let body = self.get_mut();
        loop {
            if let Some(piece) = body.pieces.pop() {
                return Poll::Ready(Some(Ok(Frame::data(piece))));
            }
            match ready!(body.poll_stream(context)?).map(Frame::into_data) {
                Some(Ok(rope)) => body.load(rope),
                Some(Err(trailers)) => return Poll::Ready(Some(Ok(trailers.map_data(|_| Bytes::new())))),
                None => {
                    body.stream = None;
                    return Poll::Ready(body.trailers.take().map(Frame::trailers).map(Ok));
                }
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        self.pieces.is_empty() && self.stream.is_none() && self.trailers.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        if self.stream.is_some() || self.trailers.is_some() {
            return SizeHint::new();
        }
        SizeHint::with_exact(self.pieces.iter().map(|piece| piece.len() as u64).sum())
    }
}
