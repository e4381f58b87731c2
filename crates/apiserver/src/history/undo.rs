//! Reverting a recorded change. The server does it, so that a Secret's old values need not travel, but with
//! ordinary writes in the caller's name: each is authorized, admitted and recorded as any other.

mod restore;
mod update;

use std::sync::Arc;

use flyball_api::{ApiError, ErrorReason, proto};
use serde_json::Value;

use self::update::Update;
use super::reader::HistoryReader;
use super::record::{ChangeType, Entry, Record};
use super::recorder::HistoryRecorder;
use crate::webhook::Converter;
use crate::write::{Intent, Write, Writer, detach};
use crate::{
    Cache, ChangeId, Detail, Object, Served, Stored, Target, WriteOptions, Written, layout, resolve,
};

const FIELD_MANAGER: &str = "flyball-undo";
const NOT_KEPT: &str = "the object was too large for the history to keep, or the store was full";

/// Reverts the change of `target` that has this `id`, or else its last. It goes on if the caller leaves.
pub async fn undo(
    reader: HistoryReader,
    writer: &Arc<Writer>,
    converter: &Converter,
    target: Target,
    id: Option<ChangeId>,
    dry_run: bool,
) -> Result<proto::UndoResponse, ApiError> {
    let (target, history) = (Target::new(target.resource, target.key), &reader.history);
    reader.authorize("get", &target)?;
    resolve::target(history.cache(), "get", &target)?;
    history.backlog.flush(&history.committer).await;
    let (mut entries, prefix) = (history.entries(), layout::records_of(&target.resource, &target.key));
    entries.retain(|entry| entry.key.starts_with(&prefix));
    let not_found = |message| Err(ApiError::new(ErrorReason::NotFound, message));
    let (Target { resource, key, .. }, mut later) = (&target, LaterChanges::default());
    for record in entries.iter().filter_map(Entry::read) {
        let is_wanted = id.map_or(!record.is_part_of_a_deletion(), |id| record.id == id);
        if !(is_wanted && reader.may_see(&record)) {
            later.add(&record);
            continue;
        }
        if id.is_none() && !record.is_deletion() && history.cache().get(resource, key).is_none() {
            return not_found(format!(
                "{resource} {:?} is gone, and the history has no record of its deletion",
                key.name
            ));
        }
        let (reader, writer, converter) = (reader.clone(), writer.clone(), converter.clone());
        let undo = Undo { reader, writer, converter, record, dry_run };
        return match undo.record.header.action {
            ChangeType::Created => Err(undo.refusal("that change created it, and undo deletes nothing")),
            ChangeType::Updated => {
                let update = Update::read(&undo).await;
                // Its author would not know that they had made it, so it is not what they mean by the last change.
                if id.is_none() && update.as_ref().is_ok_and(Update::is_bookkeeping) {
                    continue;
                }
                detach(async move { undo.respond(update::revert(&undo, update, later).await) }).await
            }
            ChangeType::Deleted | ChangeType::Evicted => {
                detach(async move { undo.respond(restore::restore(&undo).await) }).await
            }
        };
    }
    let which = id.map_or_else(|| "no change".to_owned(), |id| format!("no change {id}"));
    not_found(format!("the history has {which} of {resource} {:?}", key.name))
}

/// What has happened to an object after the change that is being undone.
#[derive(Clone, Copy, Default)]
struct LaterChanges {
    any: bool,
    /// If the object has been created again: whether an undo did that each time.
    is_restored: Option<bool>,
}

impl LaterChanges {
    fn add(&mut self, record: &Record) {
        self.any = true;
        if record.header.action == ChangeType::Created {
            self.is_restored = Some(self.is_restored != Some(false) && record.header.undoes.is_some());
        }
    }
}

/// One user's undo of one change.
struct Undo {
    reader: HistoryReader,
    writer: Arc<Writer>,
    converter: Converter,
    record: Record,
    dry_run: bool,
}

impl Undo {
    fn cache(&self) -> &Cache {
        self.writer.cache()
    }

    /// Makes a write that the caller is authorized for, and that reverts the change `id`. Its body says who owns
    /// which field.
    async fn write(&self, target: Target, intent: Intent, id: ChangeId) -> Result<Written, ApiError> {
        let options =
            WriteOptions { field_manager: FIELD_MANAGER.into(), dry_run: self.dry_run, ..Default::default() };
        let recorder = HistoryRecorder { history: self.reader.history.clone(), undoes: Some(id) };
        let write = Write::new(&self.writer, &self.reader.user, target, intent, options)?;
        write.with_recorder(Arc::new(recorder)).without_field_tracking().run().await
    }

    /// A recorded state, as the resource is served now.
    async fn decode(&self, served: &Arc<Served>, state: Option<Stored>) -> Result<Value, ApiError> {
        let state = state.ok_or_else(|| self.refusal(NOT_KEPT))?;
        let mut object = Object::new(served.clone(), Arc::new(state));
        self.converter.to_served([&mut object]).await?;
        Ok(object.to_value(Detail::Full))
    }

    fn respond(
        &self,
        outcome: Result<proto::UndoResponse, ApiError>,
    ) -> Result<proto::UndoResponse, ApiError> {
        Ok(proto::UndoResponse { undone: Some(self.reader.describe(&self.record)), ..outcome? })
    }

    fn refusal(&self, why: impl std::fmt::Display) -> ApiError {
        let (id, Target { resource, key, .. }) = (self.record.id, &self.record.target);
        let message = format_args!("cannot undo change {id} of {resource} {:?}: {why}", key.name);
        ApiError::new(ErrorReason::Conflict, message)
    }
}
