//! Sending an answer, no faster than its caller reads. What is encoded and not yet sent counts against the
//! caller, and bytes that several of its answers share count once.

use std::{
    collections::HashMap,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    task::{Context, Poll, ready},
};

use axum::body::{Body, HttpBody};
use bytes::Bytes;
use flyball_api::ApiError;
use futures::{FutureExt, Stream, StreamExt, TryStreamExt, future::BoxFuture, stream::BoxStream};
use http::HeaderMap;
use http_body_util::BodyStream;
use hyper::body::{Frame, SizeHint};
use parking_lot::Mutex;
use tokio::{sync::Notify, time::timeout};

use super::{Charge, Flow, QUEUE_TIMEOUT, too_many};
use crate::{cpu::Meter, rope::Rope};

/// For one flow. It is some hundreds of streams with full send buffers, or 32 full pages over gRPC.
const MAX_UNREAD_BYTES: usize = 64 << 20;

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

    /// Passes on another service's body, trailers included.
    pub fn relayed(body: Body) -> Self {
        let frames = BodyStream::new(body).map_ok(|frame| frame.map_data(Rope::from));
        Self { stream: Some(frames.map_err(ApiError::internal).boxed()), ..Self::default() }
    }
}

#[derive(Default)]
pub struct UnreadAnswers {
    bytes: AtomicUsize,
    /// How often each shared piece is held.
    shared: Mutex<HashMap<Piece, usize>>,
    has_room: Notify,
}

/// An address and a length.
type Piece = (usize, usize);

impl UnreadAnswers {
    /// Holds up a new request while its caller has too much to read.
    pub async fn admit(&self) -> Result<(), ApiError> {
        timeout(QUEUE_TIMEOUT, self.room()).await.map_err(|_| too_many("unread answers"))
    }

    fn is_full(&self) -> bool {
        self.bytes.load(SeqCst) >= MAX_UNREAD_BYTES
    }

    async fn room(&self) {
        while self.is_full() {
            let has_room = self.has_room.notified();
            if self.is_full() {
                has_room.await;
            }
        }
    }
}

/// The last piece of a rope. The connection drops pieces in order, so this one holds the charge for them all.
struct LastPiece {
    bytes: Bytes,
    flow: Arc<Flow>,
    copied: usize,
    shared: Vec<Piece>,
}

impl LastPiece {
    /// Returns the pieces of `rope`, the last one first.
    fn charge(flow: &Arc<Flow>, rope: Rope) -> Vec<Bytes> {
        let copied = rope.copied.capacity();
        let shared: Vec<Piece> = rope.shared().map(|bytes| (bytes.as_ptr().addr(), bytes.len())).collect();
        let mut pieces = rope.into_reversed_pieces();
        let Some(last) = pieces.first_mut() else { return pieces };
        let mut added = copied;
        for &piece in &shared {
            let holders =
                *flow.answers.shared.lock().entry(piece).and_modify(|count| *count += 1).or_insert(1);
            added += if holders == 1 { piece.1 } else { 0 };
        }
        flow.answers.bytes.fetch_add(added, SeqCst);
        *last = Bytes::from_owner(Self { bytes: std::mem::take(last), flow: flow.clone(), copied, shared });
        pieces
    }
}

impl AsRef<[u8]> for LastPiece {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for LastPiece {
    fn drop(&mut self) {
        let (answers, mut freed) = (&self.flow.answers, self.copied);
        for piece in &self.shared {
            let mut shared = answers.shared.lock();
            match shared.get_mut(piece) {
                Some(holders @ 2..) => *holders -= 1,
                _ => freed += shared.remove(piece).map_or(0, |_| piece.1),
            }
        }
        let before = answers.bytes.fetch_sub(freed, SeqCst);
        if before >= MAX_UNREAD_BYTES && before - freed < MAX_UNREAD_BYTES {
            answers.has_room.notify_waiters();
        }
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
    meter: Option<Meter>,
    waiting_for_room: Option<BoxFuture<'static, ()>>,
}

impl ResponseBody {
    pub fn new(
        Content { encoded, stream, trailers }: Content,
        flow: Arc<Flow>,
        open: Option<Charge>,
    ) -> Self {
        let meter = flow.cpu.clone().map(Meter::new);
        let mut body =
            Self { flow, _open: open, pieces: Vec::new(), stream, trailers, meter, waiting_for_room: None };
        body.load(encoded);
        body
    }

    fn load(&mut self, rope: Rope) {
        if let Some(cpu) = &self.flow.cpu {
            cpu.charge_for_sending(rope.len());
        }
        self.pieces = LastPiece::charge(&self.flow, rope);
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
