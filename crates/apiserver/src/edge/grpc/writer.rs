//! Writes the messages that carry objects, so that each object's stored bytes are copied once or shared.
//!
//! Protobuf takes a message's fields in any order. So prost encodes all but the objects, which are appended.

use std::sync::Arc;

use flyball_api::{ResourceId, proto};
use jiff::Timestamp;
use prost::Message;

use super::messages;
use crate::{
    Answer, ChangeKind, Detail, Object, Page, Part, Served, WatchBatch, Written,
    access::secret_metadata,
    edge::{
        reply::{Style, View},
        table::Table,
    },
    rope::Rope,
};

/// The numbers of the fields that are appended, as in `objects.proto`.
#[derive(Clone, Copy)]
pub struct FieldTag(u8);

impl FieldTag {
    const OBJECT_JSON: Self = Self(5);
    const LIST_OBJECTS: Self = Self(2);
    const WATCH_CHANGES: Self = Self(3);
    const CHANGE_OBJECT: Self = Self(2);
    const WRITE_OBJECT: Self = Self(2);
    pub const BATCH_OUTCOMES: Self = Self(1);
    pub const OUTCOME_DONE: Self = Self(2);

    /// Appends a string or a message. Its length is filled in afterwards, as a varint that is padded to four bytes.
    pub fn append(self, out: &mut Rope, write_value: impl FnOnce(&mut Rope)) {
        const LENGTH_DELIMITED: u8 = 2;
        out.push(&[self.0 << 3 | LENGTH_DELIMITED, 0, 0, 0, 0]);
        let (offset, start) = (out.copied.len(), out.len());
        write_value(out);
        let length = out.len() - start;
        let digit = |index: usize| (length >> (7 * index)) as u8 & 0x7f | if index < 3 { 0x80 } else { 0 };
        out.copied[offset - 4..offset].copy_from_slice(&[0, 1, 2, 3].map(digit));
    }
}

pub fn fields(message: &impl Message, out: &mut Rope) {
    message.encode(&mut out.copied).expect("a Vec has room for any message");
}

/// An `Object`.
pub fn answer(resource: &ResourceId, answer: &Answer, style: Style, now: Timestamp, out: &mut Rope) {
    match (answer, style.view) {
        (Answer::Object(stored), View::Table(include)) => {
            let json = Table::new(stored.served().clone(), include, now).of_one(stored).to_string();
            fields(&proto::Object { json, ..header(stored) }, out);
        }
        _ => plain_answer(resource, answer, style, out),
    }
}

/// A `ListResponse`.
pub fn page(served: Arc<Served>, page: Page, style: Style, now: Timestamp, out: &mut Rope) {
    let Page { revision, objects, continue_token, .. } = page;
    let list = proto::ListResponse { revision: revision.0, continue_token, ..Default::default() };
    if let View::Table(include) = style.view {
        let table = Table::new(served, include, now).of(revision, &objects).to_string();
        return fields(&proto::ListResponse { table, ..list }, out);
    }
    fields(&list, out);
    let detail = detail(style.view == View::Metadata, style);
    for stored in &objects {
        FieldTag::LIST_OBJECTS.append(out, |out| object(stored, detail, out));
    }
}

/// A `WatchResponse`.
pub fn changes(batch: &WatchBatch, style: Style, out: &mut Rope) {
    use proto::{change::Type, watch_response::Part as Sent};
    let part = match batch.part {
        Part::Snapshot => Sent::Snapshot,
        Part::SnapshotEnd => Sent::SnapshotEnd,
        Part::Changes => Sent::Changes,
    };
    let served = batch.served.as_deref().map(messages::served).unwrap_or_default();
    fields(
        &proto::WatchResponse { part: part as i32, revision: batch.revision.0, changes: Vec::new(), served },
        out,
    );
    for change in &batch.changes {
        let kind = match change.kind {
            ChangeKind::Added => Type::Added,
            ChangeKind::Modified => Type::Modified,
            ChangeKind::Deleted => Type::Deleted,
        };
        FieldTag::WATCH_CHANGES.append(out, |out| {
            fields(&proto::Change { r#type: kind as i32, object: None }, out);
            FieldTag::CHANGE_OBJECT
                .append(out, |out| object(&change.object, detail(change.metadata_only, style), out));
        });
    }
}

/// A `WriteResponse`.
pub fn written(resource: &ResourceId, written: Written, style: Style, out: &mut Rope) {
    fields(
        &proto::WriteResponse { revision: written.revision.0, object: None, warnings: written.warnings },
        out,
    );
    if !style.is_quiet {
        FieldTag::WRITE_OBJECT.append(out, |out| plain_answer(resource, &written.answer, style, out));
    }
}

fn plain_answer(resource: &ResourceId, answer: &Answer, style: Style, out: &mut Rope) {
    match answer {
        Answer::Object(stored) => object(stored, detail(false, style), out),
        Answer::Document(document) => fields(&messages::document(resource, document), out),
    }
}

fn object(object: &Object, detail: Detail, out: &mut Rope) {
    fields(&header(object), out);
    FieldTag::OBJECT_JSON.append(out, |out| match detail {
        Detail::Full | Detail::WithoutManagedFields => object.share_json(detail, out),
        // The right to a Secret's metadata is no right to a copy of its data there.
        Detail::Metadata | Detail::MetadataWithoutManagedFields => {
            out.push(secret_metadata::to_json(object, detail).as_bytes())
        }
    });
}

fn header(object: &Object) -> proto::Object {
    proto::Object {
        resource: object.served().resource().id.to_string(),
        namespace: object.key().namespace.to_string(),
        name: object.key().name.to_string(),
        revision: object.revision().0,
        json: String::new(),
    }
}

fn detail(metadata_only: bool, style: Style) -> Detail {
    match (metadata_only, style.with_managed_fields) {
        (false, true) => Detail::Full,
        (false, false) => Detail::WithoutManagedFields,
        (true, true) => Detail::Metadata,
        (true, false) => Detail::MetadataWithoutManagedFields,
    }
}
