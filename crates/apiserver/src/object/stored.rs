//! An object as the store holds it: four lines of text, which are part of the data folder's format.
//!
//! ```text
//! 1 1798200000 apps/v1        the format, the time of the write in Unix seconds, the stored version
//! {"name":"web",...}          metadata, less managedFields and resourceVersion
//! [{"manager":"helm",...}]    managedFields, or nothing
//! {"spec":...,"status":...}   all the rest, less apiVersion and kind
//! ```
//!
//! Compact JSON has no line breaks, so the lines are found without parsing, and an answer is made by
//! copying them.

use std::{io::Write, ptr};

use bytes::Bytes;
use flyball_api::{Labels, ObjectKey, ResourceId, Revision, SmallMap, Uid};
use flyball_kinds::Edit;
use jiff::Timestamp;
use serde::{Deserialize, Serializer, de::IgnoredAny};
use serde_json::{Value, value::RawValue};
use smol_str::SmolStr;

use super::IN_MEMORY;
use crate::registry::PODS;

pub(super) const FORMAT: &str = "1";
/// Enough for a running pod.
const TYPICAL_BYTES: usize = 8 << 10;

/// The store's bytes, shared with it, beside the few fields that selections and guards read.
#[derive(Debug)]
pub struct Stored {
    pub key: ObjectKey,
    pub revision: Revision,
    pub uid: Uid,
    pub labels: Labels,
    pub is_deleting: bool,
    /// For a pod, `spec.nodeName`.
    pub node: Option<SmolStr>,
    pub api_version: SmolStr,
    pub written_second: i64,
    bytes: Bytes,
    /// Where the second, third and fourth lines start.
    starts: [usize; 3],
}

#[derive(Debug, thiserror::Error)]
pub enum DecodeError {
    #[error("it is in format {0:?}, which only a newer Flyball can read")]
    UnknownFormat(String),
    #[error("it is damaged")]
    Malformed,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Header {
    uid: Uid,
    labels: Option<Labels>,
    deletion_timestamp: Option<IgnoredAny>,
}

impl Stored {
    pub fn encode(object: &Value, api_version: &str, now: Timestamp) -> Bytes {
        let managed = object["metadata"]["managedFields"].as_array().filter(|entries| !entries.is_empty());
        Self::encode_around(object, api_version, now, |text| {
            managed.iter().for_each(|entries| serde_json::to_writer(&mut *text, entries).expect(IN_MEMORY));
        })
    }

    /// Encodes the next state of this object with the `managedFields` that it has now.
    pub fn encode_successor(&self, object: &Value, api_version: &str, now: Timestamp) -> Bytes {
        Self::encode_around(object, api_version, now, |text| text.extend_from_slice(self.managed_fields()))
    }

    /// The object in the version in which it was stored, less its kind, revision and `managedFields`.
    pub(crate) fn to_value(&self) -> Value {
        let parse = |json: &[u8]| serde_json::from_slice::<Value>(json).unwrap_or_default();
        let mut object = parse(self.body());
        object.set("apiVersion", self.api_version.as_str()).set("metadata", parse(self.metadata()));
        object
    }

    fn encode_around(
        object: &Value,
        api_version: &str,
        now: Timestamp,
        write_managed_fields: impl FnOnce(&mut Vec<u8>),
    ) -> Bytes {
        let mut text = Vec::with_capacity(TYPICAL_BYTES);
        writeln!(text, "{FORMAT} {} {api_version}", now.as_second()).expect(IN_MEMORY);
        write_fields(&object["metadata"], &["managedFields", "resourceVersion"], &mut text);
        text.push(b'\n');
        write_managed_fields(&mut text);
        text.push(b'\n');
        write_fields(object, &["apiVersion", "kind", "metadata"], &mut text);
        Bytes::copy_from_slice(&text)
    }

    pub fn decode(
        resource: &ResourceId,
        key: ObjectKey,
        bytes: Bytes,
        revision: Revision,
    ) -> Result<Self, DecodeError> {
        let text = str::from_utf8(&bytes).map_err(|_| DecodeError::Malformed)?;
        let [format, rest] = split(text, ' ')?;
        if format != FORMAT {
            return Err(DecodeError::UnknownFormat(format.chars().take(16).collect()));
        }
        let [opening, metadata, managed, body] = split(rest, '\n')?;
        let [written, api_version] = split(opening, ' ')?;
        let header: Header = serde_json::from_str(metadata).map_err(|_| DecodeError::Malformed)?;
        if !(body.starts_with('{') && body.ends_with('}')) {
            return Err(DecodeError::Malformed);
        }
        let body_start = text.len() - body.len();
        let managed_start = body_start - 1 - managed.len();
        Ok(Self {
            key,
            revision,
            uid: header.uid,
            labels: header.labels.unwrap_or_default(),
            is_deleting: header.deletion_timestamp.is_some(),
            node: (*resource == PODS).then(|| node_name(body)),
            api_version: api_version.into(),
            written_second: written.parse().map_err(|_| DecodeError::Malformed)?,
            starts: [managed_start - 1 - metadata.len(), managed_start, body_start],
            bytes,
        })
    }

    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    /// What the parsed labels take beside the stored bytes. For short labels that is several times their text.
    pub fn label_bytes(&self) -> usize {
        self.labels.len() * size_of::<(SmolStr, SmolStr)>()
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Whether another object's stored bytes have the same second line.
    pub fn has_metadata_of(&self, other: &[u8]) -> bool {
        other.split(|&byte| byte == b'\n').nth(1) == Some(self.metadata())
    }

    /// Whether another object's stored bytes have the same last line.
    pub fn has_body_of(&self, other: &[u8]) -> bool {
        other.strip_suffix(self.body()).is_some_and(|rest| rest.ends_with(b"\n"))
    }

    pub fn metadata(&self) -> &[u8] {
        &self.bytes[self.starts[0]..self.starts[1] - 1]
    }

    /// Shares `piece`, which must be part of the stored text.
    pub(crate) fn share(&self, piece: &[u8]) -> Bytes {
        self.bytes.slice_ref(piece)
    }

    pub fn managed_fields(&self) -> &[u8] {
        &self.bytes[self.starts[1]..self.starts[2] - 1]
    }

    pub fn body(&self) -> &[u8] {
        &self.bytes[self.starts[2]..]
    }

    /// The value at a dotted path, found without building the rest of the object.
    pub fn field(&self, path: &str) -> Option<Value> {
        self.field_reader().get(path)
    }

    pub fn field_reader(&self) -> FieldReader<'_> {
        FieldReader { stored: self, scanned: Vec::new() }
    }
}

/// Finds several fields of one object, and scans each JSON object on their paths only once.
pub struct FieldReader<'a> {
    stored: &'a Stored,
    scanned: Vec<(&'a [u8], SmallMap<&'a RawValue>)>,
}

impl FieldReader<'_> {
    /// The value at a dotted path.
    pub fn get(&mut self, path: &str) -> Option<Value> {
        let (mut json, path) = match path.strip_prefix("metadata.") {
            Some(path) => (self.stored.metadata(), path),
            None => (self.stored.body(), path),
        };
        for step in path.split('.') {
            let known = self.scanned.iter().position(|(text, _)| ptr::eq(*text, json));
            let position = known.unwrap_or(self.scanned.len());
            if known.is_none() {
                self.scanned.push((json, serde_json::from_slice(json).unwrap_or_default()));
            }
            json = self.scanned[position].1.get(step).copied()?.get().as_bytes();
        }
        serde_json::from_slice(json).ok()
    }
}

fn write_fields(object: &Value, except: &[&str], text: &mut Vec<u8>) {
    let fields = object.as_object().into_iter().flatten();
    let kept = fields.filter(|(name, _)| !except.contains(&name.as_str()));
    serde_json::Serializer::new(text).collect_map(kept).expect(IN_MEMORY);
}

fn split<const N: usize>(text: &str, separator: char) -> Result<[&str; N], DecodeError> {
    text.splitn(N, separator).collect::<Vec<_>>().try_into().map_err(|_| DecodeError::Malformed)
}

fn node_name(pod: &str) -> SmolStr {
    #[derive(Deserialize)]
    struct Pod {
        spec: Spec,
    }
    #[derive(Deserialize)]
    struct Spec {
        #[serde(default, rename = "nodeName")]
        node_name: SmolStr,
    }
    serde_json::from_str::<Pod>(pod).map(|pod| pod.spec.node_name).unwrap_or_default()
}
