//! Stored objects as clients see them. An object is encoded once, when it is written; lists and watches
//! copy those bytes, and splice in the version asked for and the revision.

mod import;
mod stored;

use std::{fmt, sync::Arc};

use flyball_api::{Labels, ObjectKey, Revision, Uid};
use serde_json::{Value, json};

pub use self::import::Import;
pub use self::stored::{DecodeError, Stored};
use crate::{Served, rope::Rope};

const IN_MEMORY: &str = "JSON values can always be written to memory";

/// How much of an object to show.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Detail {
    Full,
    WithoutManagedFields,
    /// As a `PartialObjectMetadata`.
    Metadata,
    MetadataWithoutManagedFields,
}

impl Detail {
    fn has_body(self) -> bool {
        matches!(self, Self::Full | Self::WithoutManagedFields)
    }

    fn has_managed_fields(self) -> bool {
        matches!(self, Self::Full | Self::Metadata)
    }

    fn reduce(self, mut object: Value) -> Value {
        if !self.has_managed_fields()
            && let Some(Value::Object(metadata)) = object.get_mut("metadata")
        {
            metadata.remove("managedFields");
        }
        if self.has_body() {
            return object;
        }
        json!({"apiVersion": "meta.k8s.io/v1", "kind": "PartialObjectMetadata", "metadata": object["metadata"]})
    }
}

/// A stored object, as one version of its resource shows it. Cloning copies no text.
#[derive(Clone)]
pub struct Object {
    served: Arc<Served>,
    stored: Arc<Stored>,
    revision: Revision,
}

impl Object {
    pub(crate) fn new(served: Arc<Served>, stored: Arc<Stored>) -> Self {
        Self { served, revision: stored.revision, stored }
    }

    /// The same state under the revision of the commit that ended it.
    pub(crate) fn at(self, revision: Revision) -> Self {
        Self { revision, ..self }
    }

    pub(crate) fn stored(&self) -> &Arc<Stored> {
        &self.stored
    }

    pub fn served(&self) -> &Arc<Served> {
        &self.served
    }

    pub fn key(&self) -> &ObjectKey {
        &self.stored.key
    }

    pub fn uid(&self) -> &Uid {
        &self.stored.uid
    }

    /// Zero for the result of creating it in a dry run.
    pub fn revision(&self) -> Revision {
        self.revision
    }

    pub fn labels(&self) -> &Labels {
        &self.stored.labels
    }

    pub fn is_deleting(&self) -> bool {
        self.stored.is_deleting
    }

    /// About the length of its JSON.
    pub fn size(&self) -> usize {
        self.stored.size()
    }

    pub fn write_json(&self, detail: Detail, out: &mut Vec<u8>) {
        if self.is_verbatim() {
            self.splice(detail, out);
        } else {
            serde_json::to_writer(out, &self.to_value(detail)).expect(IN_MEMORY);
        }
    }

    /// As `write_json`, but large pieces of the stored text are shared, not copied.
    pub(crate) fn share_json(&self, detail: Detail, out: &mut Rope) {
        if self.size() < Rope::MIN_SHARED_BYTES || !self.is_verbatim() {
            return self.write_json(detail, &mut out.copied);
        }
        for piece in self.pieces(detail, &mut itoa::Buffer::new()) {
            // Only the stored pieces can be this large.
            if piece.len() >= Rope::MIN_SHARED_BYTES {
                out.push_shared(self.stored.share(piece));
            } else {
                out.push(piece);
            }
        }
    }

    /// How much `write_json` writes, if that is known without converting the object.
    pub fn json_length(&self, detail: Detail) -> Option<usize> {
        let sum = || self.pieces(detail, &mut itoa::Buffer::new()).iter().map(|piece| piece.len()).sum();
        self.is_verbatim().then(sum)
    }

    pub fn to_json(&self, detail: Detail) -> String {
        let mut json = Vec::new();
        self.write_json(detail, &mut json);
        String::from_utf8(json).expect("stored text is checked to be UTF-8, and is cut only at ASCII")
    }

    /// Null, if the store has returned damaged text.
    pub fn to_value(&self, detail: Detail) -> Value {
        if self.is_verbatim() {
            return self.parse(detail);
        }
        let mut object = self.parse(Detail::Full);
        self.served.convert_from_storage(&mut object, &self.stored.api_version, self.stored.revision);
        detail.reduce(object)
    }

    /// A custom object in the version in which it was written, whichever it is served in.
    pub(crate) fn as_stored(&self) -> Value {
        let mut object = self.parse(Detail::Full);
        object["apiVersion"] = self.stored.api_version.as_str().into();
        object
    }

    fn is_verbatim(&self) -> bool {
        self.served.shows_verbatim(&self.stored.api_version, self.stored.revision)
    }

    fn parse(&self, detail: Detail) -> Value {
        let mut json = Vec::new();
        self.splice(detail, &mut json);
        serde_json::from_slice(&json).unwrap_or_default()
    }

    fn splice(&self, detail: Detail, out: &mut Vec<u8>) {
        let mut digits = itoa::Buffer::new();
        let pieces = self.pieces(detail, &mut digits);
        out.reserve(pieces.iter().map(|piece| piece.len()).sum());
        pieces.iter().for_each(|piece| out.extend_from_slice(piece));
    }

    /// The JSON of an object that is shown as it is stored.
    fn pieces<'a>(&'a self, detail: Detail, digits: &'a mut itoa::Buffer) -> [&'a [u8]; 11] {
        let (metadata, managed) = (self.stored.metadata(), self.stored.managed_fields());
        let (type_fields, body) = if detail.has_body() {
            (self.served.type_fields(), self.stored.body())
        } else {
            (r#""apiVersion":"meta.k8s.io/v1","kind":"PartialObjectMetadata""#, &b"{}"[..])
        };
        let when = |is_shown: bool, piece: &'a [u8]| if is_shown { piece } else { b"" };
        let has_revision = !self.revision.is_zero();
        let has_managed = detail.has_managed_fields() && !managed.is_empty();
        [
            b"{",
            type_fields.as_bytes(),
            br#","metadata":"#,
            // Stored metadata has at least a name, so a comma may follow it.
            &metadata[..metadata.len() - 1],
            when(has_revision, br#","resourceVersion":""#),
            when(has_revision, digits.format(self.revision.0).as_bytes()),
            when(has_revision, b"\""),
            when(has_managed, br#","managedFields":"#),
            when(has_managed, managed),
            if body == b"{}" { b"}" } else { b"}," },
            &body[1..],
        ]
    }
}

/// Names the object and no more, since it may be a Secret.
impl fmt::Debug for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} at {}", self.served.resource().id, self.key(), self.revision)
    }
}

/// What a request about one object returns.
#[derive(Clone, Debug)]
pub enum Answer {
    Object(Object),
    /// Something that is not stored, such as a `Scale`, a `Status` or a review.
    Document(Value),
}

impl Answer {
    pub fn write_json(&self, detail: Detail, out: &mut Vec<u8>) {
        match self {
            Self::Object(object) => object.write_json(detail, out),
            Self::Document(_) => serde_json::to_writer(out, &self.to_value(detail)).expect(IN_MEMORY),
        }
    }

    pub fn to_json(&self, detail: Detail) -> String {
        match self {
            Self::Object(object) => object.to_json(detail),
            Self::Document(_) => self.to_value(detail).to_string(),
        }
    }

    pub fn to_value(&self, detail: Detail) -> Value {
        match self {
            Self::Object(object) => object.to_value(detail),
            Self::Document(document) => detail.reduce(document.clone()),
        }
    }
}
