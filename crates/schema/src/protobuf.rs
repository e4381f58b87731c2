//! Decodes request bodies of type `application/vnd.kubernetes.protobuf`, by the numbers in the table.
//!
//! Go writes zero values too, so the result needs conforming. Fields of later versions are skipped.

#[cfg(test)]
mod tests;
mod wire;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use flyball_api::{ApiError, document};
use jiff::Timestamp;
use prost::Message;
use serde_json::{Map, Value};

use self::wire::{Envelope, IntOrString, Payload, Time, Wrapper};
use crate::conform::scalar::write_time;
use crate::nesting::{MAX_DEPTH, depth};
use crate::schema::{Form, Node, Schema};

const MAGIC: &[u8] = b"k8s\0";

#[derive(Debug, thiserror::Error)]
pub enum ProtobufError {
    #[error("the kind {kind:?} of {api_version:?} has no protobuf form")]
    UnknownKind { api_version: String, kind: String },
    #[error("the protobuf body is nested more than {MAX_DEPTH} levels deep")]
    TooDeep,
    #[error("malformed protobuf body: {0}")]
    Malformed(String),
}

impl From<ProtobufError> for ApiError {
    fn from(error: ProtobufError) -> Self {
        Self::bad_request(error)
    }
}

fn malformed(cause: impl ToString) -> ProtobufError {
    ProtobufError::Malformed(cause.to_string())
}

type Result<T> = std::result::Result<T, ProtobufError>;

/// The object in `body`, with the `apiVersion` and `kind` of its envelope.
pub fn decode(body: &[u8]) -> Result<Value> {
    let body = body.strip_prefix(MAGIC).ok_or_else(|| malformed("it does not start with \"k8s\\0\""))?;
    let Envelope { type_meta, raw } = Envelope::decode(body).map_err(malformed)?;
    let wire::TypeMeta { api_version, kind } = type_meta.unwrap_or_default();
    let Some(schema) = Schema::builtin(&api_version, &kind) else {
        return Err(ProtobufError::UnknownKind { api_version, kind });
    };
    let mut object = value(schema.node(), Payload::Bytes(&raw), 0)?;
    object["apiVersion"] = api_version.into();
    object["kind"] = kind.into();
    if depth(&object) > MAX_DEPTH { Err(ProtobufError::TooDeep) } else { Ok(object) }
}

/// One occurrence of a value. `level` counts the objects around it.
fn value(node: &Node, payload: Payload, level: usize) -> Result<Value> {
    Ok(match (node.form, payload) {
        (Form::Bool, Payload::Varint(number)) => (number != 0).into(),
        (Form::Int32, Payload::Varint(number)) => (number as i32).into(),
        (Form::Int64, Payload::Varint(number)) => (number as i64).into(),
        (Form::Double, Payload::Fixed64(bits)) => f64::from_bits(bits).into(),
        (Form::String, Payload::Bytes(bytes)) => text(bytes)?.into(),
        (Form::Bytes, Payload::Bytes(bytes)) => STANDARD.encode(bytes).into(),
        (Form::Quantity, Payload::Bytes(bytes)) => text(&unwrap(bytes)?)?.into(),
        (Form::Raw, Payload::Bytes(bytes)) => match unwrap(bytes)?.as_slice() {
            [] => Value::Null,
            json => document::read_json(json).map_err(malformed)?.value,
        },
        (Form::IntOrString, Payload::Bytes(bytes)) => match IntOrString::decode(bytes).map_err(malformed)? {
            IntOrString { is_string: true, text, .. } => text.into(),
            IntOrString { number, .. } => number.into(),
        },
        (Form::Time | Form::MicroTime, Payload::Bytes(bytes)) => time(node.form, bytes)?,
        (Form::Struct, Payload::Bytes(bytes)) => structure(node, bytes, level)?.into(),
        (Form::Union, Payload::Bytes(bytes)) => {
            let mut choices = structure(node, bytes, level)?;
            choices.remove("schema").or(choices.remove("other")).unwrap_or_default()
        }
        // A list that is a map's value comes wrapped in a message.
        (Form::List, Payload::Bytes(bytes)) => {
            wire::fields(bytes).map(|field| value(node.item(), field?.1, level)).collect::<Result<_>>()?
        }
        _ => return Err(malformed("a field has the wrong wire type")),
    })
}

fn structure(node: &Node, bytes: &[u8], level: usize) -> Result<Map<String, Value>> {
    if level >= MAX_DEPTH {
        return Err(ProtobufError::TooDeep);
    }
    let mut object = Map::new();
    read_fields(node, &[], bytes, &mut object, level + 1)?;
    Ok(object)
}

/// Reads the message of `node`, or that of the struct which the numbers `inlined` lead to within it.
fn read_fields(
    node: &Node,
    inlined: &[u32],
    bytes: &[u8],
    object: &mut Map<String, Value>,
    level: usize,
) -> Result<()> {
    for next in wire::fields(bytes) {
        let (number, payload) = next?;
        let found = node.fields.iter().find(|field| {
            field.tags.numbers.strip_prefix(inlined).is_some_and(|rest| rest.first() == Some(&number))
        });
        let Some(field) = found else { continue };
        let numbers = &field.tags.numbers[..=inlined.len()];
        if numbers.len() < field.tags.numbers.len() {
            read_fields(node, numbers, payload.bytes()?, object, level)?;
        } else {
            let slot = object.entry(field.name.as_str()).or_insert(Value::Null);
            accumulate(field.schema.node(), payload, slot, level)?;
        }
    }
    Ok(())
}

/// Adds one occurrence of a field to what `slot` has gathered of it.
fn accumulate(node: &Node, payload: Payload, slot: &mut Value, level: usize) -> Result<()> {
    match node.form {
        Form::List => {
            let mut items = if let Value::Array(items) = slot.take() { items } else { Vec::new() };
            match (node.item().form, payload) {
                (Form::Int32 | Form::Int64, Payload::Bytes(packed)) => {
                    for number in wire::varints(packed) {
                        items.push(value(node.item(), Payload::Varint(number?), level)?);
                    }
                }
                _ => items.push(value(node.item(), payload, level)?),
            }
            *slot = items.into();
        }
        Form::Map => {
            let (mut key, mut entry) = ("", Value::Null);
            for field in wire::fields(payload.bytes()?) {
                match field? {
                    (1, payload) => key = text(payload.bytes()?)?,
                    (2, payload) => entry = value(node.child(key), payload, level)?,
                    _ => {}
                }
            }
            slot[key] = entry;
        }
        _ => *slot = value(node, payload, level)?,
    }
    Ok(())
}

fn text(bytes: &[u8]) -> Result<&str> {
    str::from_utf8(bytes).map_err(malformed)
}

fn unwrap(bytes: &[u8]) -> Result<Vec<u8>> {
    Ok(Wrapper::decode(bytes).map_err(malformed)?.content)
}

fn time(form: Form, bytes: &[u8]) -> Result<Value> {
    if bytes.is_empty() {
        return Ok(Value::Null);
    }
    let Time { seconds, nanos } = Time::decode(bytes).map_err(malformed)?;
    let time = Timestamp::new(seconds, nanos).map_err(malformed)?;
    write_time(form, time).ok_or_else(|| malformed("a time is before the year 0"))
}
