//! Protobuf's wire format, and the few messages that have no row in the table.

use std::iter;

use prost::Message;
use prost::encoding::{WireType, decode_key, decode_varint};

use super::{Result, malformed};

#[derive(Message)]
pub struct Envelope {
    #[prost(message, tag = "1")]
    pub type_meta: Option<TypeMeta>,
    #[prost(bytes, tag = "2")]
    pub raw: Vec<u8>,
}

#[derive(Message)]
pub struct TypeMeta {
    #[prost(string, tag = "1")]
    pub api_version: String,
    #[prost(string, tag = "2")]
    pub kind: String,
}

/// Holds a quantity's text, or raw JSON.
#[derive(Message)]
pub struct Wrapper {
    #[prost(bytes, tag = "1")]
    pub content: Vec<u8>,
}

#[derive(Message)]
pub struct IntOrString {
    #[prost(bool, tag = "1")]
    pub is_string: bool,
    #[prost(int32, tag = "2")]
    pub number: i32,
    #[prost(string, tag = "3")]
    pub text: String,
}

#[derive(Message)]
pub struct Time {
    #[prost(int64, tag = "1")]
    pub seconds: i64,
    #[prost(int32, tag = "2")]
    pub nanos: i32,
}

#[derive(Clone, Copy)]
pub enum Payload<'a> {
    Varint(u64),
    Fixed32,
    Fixed64(u64),
    Bytes(&'a [u8]),
}

impl<'a> Payload<'a> {
    pub fn bytes(self) -> Result<&'a [u8]> {
        match self {
            Self::Bytes(bytes) => Ok(bytes),
            _ => Err(malformed("a field has the wrong wire type")),
        }
    }
}

/// The numbered fields of a message.
pub fn fields(mut bytes: &[u8]) -> impl Iterator<Item = Result<(u32, Payload<'_>)>> {
    iter::from_fn(move || (!bytes.is_empty()).then(|| next_field(&mut bytes)))
}

/// The items of a packed list.
pub fn varints(mut bytes: &[u8]) -> impl Iterator<Item = Result<u64>> {
    iter::from_fn(move || (!bytes.is_empty()).then(|| decode_varint(&mut bytes).map_err(malformed)))
}

fn next_field<'a>(bytes: &mut &'a [u8]) -> Result<(u32, Payload<'a>)> {
    let (number, wire_type) = decode_key(bytes).map_err(malformed)?;
    let payload = match wire_type {
        WireType::Varint => Some(Payload::Varint(decode_varint(bytes).map_err(malformed)?)),
        WireType::ThirtyTwoBit => bytes.split_off(..4).map(|_| Payload::Fixed32),
        WireType::SixtyFourBit => bytes
            .split_off(..8)
            .and_then(|bits| bits.try_into().ok())
            .map(u64::from_le_bytes)
            .map(Payload::Fixed64),
        WireType::LengthDelimited => {
            let length = prost::decode_length_delimiter(&mut *bytes).map_err(malformed)?;
            bytes.split_off(..length).map(Payload::Bytes)
        }
        WireType::StartGroup | WireType::EndGroup => return Err(malformed("groups are not supported")),
    };
    Ok((number, payload.ok_or_else(|| malformed("a field is cut short"))?))
}
