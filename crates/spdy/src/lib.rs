//! The frames of SPDY/3.1, as far as Kubernetes' clients and container runtimes use them.
//!
//! Those peers ignore the protocol's flow control, so the only back-pressure is the connection's. A
//! [`Decoder`] holds a bounded amount whatever it is sent: it hands on a long data frame in pieces.

mod dictionary;
mod headers;
#[cfg(test)]
mod tests;

use std::io;

use bytes::{Buf, BufMut, Bytes, BytesMut};

pub use self::headers::Headers;
use self::headers::{HeaderCompressor, HeaderDecompressor};

/// The value of the `Upgrade` header.
pub const UPGRADE: &str = "SPDY/3.1";
/// Names the protocol that the streams speak, in the request and in the response.
pub const PROTOCOL_HEADER: &str = "x-stream-protocol-version";

const HEAD_BYTES: usize = 8;
/// The limit for a control frame, and again for its headers once they are unpacked.
const MAX_CONTROL_BYTES: usize = 16 << 10;
const MAX_FRAME_BYTES: usize = (1 << 24) - 1;
const CONTROL: u32 = 1 << 31;
const VERSION: u32 = 3 << 16;
const FIN: u8 = 1;
const REFUSED_STREAM: u32 = 3;

const SYN_STREAM: u16 = 1;
const SYN_REPLY: u16 = 2;
const RST_STREAM: u16 = 3;
const PING: u16 = 6;
const HEADERS: u16 = 8;

/// Odd, since only clients open streams.
pub type StreamId = u32;

#[derive(Debug, PartialEq, Eq)]
pub enum Frame {
    Open {
        stream: StreamId,
        headers: Headers,
    },
    Data {
        stream: StreamId,
        data: Bytes,
    },
    /// The peer sends no more on the stream.
    End {
        stream: StreamId,
    },
    /// The peer neither sends nor wants any more.
    Reset {
        stream: StreamId,
    },
    /// To be sent back, unless it is the echo of one's own. A client's are odd.
    Ping {
        id: u32,
    },
}

#[derive(Default)]
pub struct Decoder {
    decompressor: HeaderDecompressor,
    /// The frame whose head has been read.
    rest: Option<PartialFrame>,
}

struct PartialFrame {
    stream: StreamId,
    bytes: usize,
    ends: bool,
}

impl tokio_util::codec::Decoder for Decoder {
    type Item = Frame;
    type Error = io::Error;

    fn decode(&mut self, input: &mut BytesMut) -> io::Result<Option<Frame>> {
        loop {
            if let Some(PartialFrame { stream, bytes: bytes @ 1.., .. }) = &mut self.rest {
                let data = input.split_to(input.len().min(*bytes)).freeze();
                *bytes -= data.len();
                return Ok((!data.is_empty()).then_some(Frame::Data { stream: *stream, data }));
            }
            if let Some(PartialFrame { stream, ends: true, .. }) = self.rest.take() {
                return Ok(Some(Frame::End { stream }));
            }
            let Some(mut head) = input.get(..HEAD_BYTES) else { return Ok(None) };
            let (word, ends, bytes) = (head.get_u32(), head.get_u8() & FIN != 0, head.get_uint(3) as usize);
            if word & CONTROL == 0 {
                input.advance(HEAD_BYTES);
                self.rest = Some(PartialFrame { stream: word, bytes, ends });
            } else if word >> 16 != (CONTROL | VERSION) >> 16 {
                return Err(invalid("its version is not 3"));
            } else if bytes > MAX_CONTROL_BYTES {
                return Err(invalid("it is too long"));
            } else if input.len() < HEAD_BYTES + bytes {
                return Ok(None);
            } else if let Some(frame) =
                self.control(word as u16, ends, &input.split_to(HEAD_BYTES + bytes)[HEAD_BYTES..])?
            {
                return Ok(Some(frame));
            }
        }
    }
}

impl Decoder {
    fn control(&mut self, kind: u16, ends: bool, mut body: &[u8]) -> io::Result<Option<Frame>> {
        let number = body.try_get_u32().map_err(|_| invalid("it is too short"))?;
        let stream = number & !CONTROL;
        if matches!(kind, SYN_STREAM | SYN_REPLY | HEADERS) {
            self.rest = Some(PartialFrame { stream, bytes: 0, ends });
        }
        Ok(match kind {
            SYN_STREAM => {
                // The associated stream and the priority come first.
                let block = body.get(6..).ok_or_else(|| invalid("it is too short"))?;
                Some(Frame::Open { stream, headers: self.decompressor.unpack(block)? })
            }
            // Later headers may refer to these.
            SYN_REPLY | HEADERS => self.decompressor.unpack(body).map(|_| None)?,
            RST_STREAM => Some(Frame::Reset { stream }),
            PING => Some(Frame::Ping { id: number }),
            _ => None,
        })
    }
}

/// Makes the frames that carry headers. They must be sent in the order in which they were made.
#[derive(Default)]
pub struct Encoder(HeaderCompressor);

impl Encoder {
    pub fn open(&mut self, stream: StreamId, headers: &[(&str, &str)]) -> Bytes {
        control(SYN_STREAM, stream, &[&[0; 6], &*self.0.pack(headers)].concat())
    }

    pub fn accept(&mut self, stream: StreamId) -> Bytes {
        control(SYN_REPLY, stream, &self.0.pack(&[]))
    }
}

/// Encodes `data`, in as many frames as it takes.
pub fn data(stream: StreamId, data: &[u8]) -> Bytes {
    let mut frames = BytesMut::with_capacity(HEAD_BYTES + data.len());
    for piece in data.chunks(MAX_FRAME_BYTES) {
        put_head(&mut frames, stream, 0, piece.len());
        frames.put(piece);
    }
    frames.freeze()
}

pub fn end(stream: StreamId) -> Bytes {
    let mut frame = BytesMut::new();
    put_head(&mut frame, stream, FIN, 0);
    frame.freeze()
}

pub fn refuse(stream: StreamId) -> Bytes {
    control(RST_STREAM, stream, &REFUSED_STREAM.to_be_bytes())
}

pub fn ping(id: u32) -> Bytes {
    control(PING, id, &[])
}

fn control(kind: u16, number: u32, rest: &[u8]) -> Bytes {
    let mut frame = BytesMut::new();
    put_head(&mut frame, CONTROL | VERSION | u32::from(kind), 0, size_of_val(&number) + rest.len());
    frame.put_u32(number);
    frame.put(rest);
    frame.freeze()
}

fn put_head(frame: &mut BytesMut, word: u32, flags: u8, length: usize) {
    frame.put_u32(word);
    frame.put_u8(flags);
    frame.put_uint(length as u64, 3);
}

fn invalid(why: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("cannot read a SPDY frame: {why}"))
}
