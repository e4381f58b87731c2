//! Reverting a recorded change. The server does it, so that a Secret's old values need not travel, but with
//! ordinary writes in the caller's name: each is authorized, admitted and recorded as any other.

use std::sync::Arc;

use flyball_api::{ApiError, ErrorReason, Revision, proto};
use flyball_kinds::Edit;
use flyball_store::Transaction;
use itertools::Itertools;
use serde_json::Value;

use super::age::current_entries;
use super::record::{Action, Entry, Record};
use super::redaction::without_secrets;
use super::revert::{Reverted, is_restart, is_upkeep, revert};
use crate::json::{items, text};
use crate::write::{Intent, Write, detach, scale};
use crate::{Api, Attributes, Detail, Object, Served, Stored, Target, User, WriteOptions, Written, layout};

const FIELD_MANAGER: &str = "flyball-undo";
pub const NOT_KEPT: &str = "the object was too large for the history to keep, or the store was full";
/// How often an undo starts over because the object has changed under it, as its status may.
const ATTEMPTS: usize = 16;

impl Api {
    /// Reverts the change of `target` that has this `id`, or else its last. It goes on if the caller leaves.
    pub async fn undo(
        &self,
        user: &User,
        target: Target,
        id: Option<Revision>,
        dry_run: bool,
    ) -> Result<proto::UndoResponse, ApiError> {
        let target = Target::new(target.resource, target.key);
        self.authorize(user, &Attributes::of("get", &target))?;
        self.resolve("get", &target)?;
        if self.0.history_growth.backlog.flush(self).await {
            self.commit(Transaction::new()).await?;
        }
        let (mut entries, own) = (current_entries(self), layout::records_of(&target.resource, &target.key));
        entries.retain(|entry| entry.key.starts_with(&own));
        let is_gone = self.cache().get(&target.resource, &target.key).is_none();
        let (mut is_last, mut later_creations) = (true, Vec::new());
        for record in entries.iter().filter_map(Entry::read) {
            let is_wanted = id.map_or(!record.is_part_of_a_deletion(), |id| record.id == id);
            let is_restored = !later_creations.is_empty() && later_creations.iter().all(Option::is_some);
            if record.header.action == Action::Created {
                later_creations.push(record.header.undoes);
            }
            if !(is_wanted && self.may_see(user, &record)) {
                is_last = false;
                continue;
            }
            if id.is_none() && is_gone && !record.is_deletion() {
                let message = format_args!(
                    "{} {:?} is gone, and the history has no record of its deletion",
                    target.resource, target.key.name
                );
                return Err(ApiError::new(ErrorReason::NotFound, message));
            }
            let undo = Undo { api: self.clone(), user: user.clone(), record, is_last, is_restored, dry_run };
            if id.is_some() || !undo.is_bookkeeping().await {
                return detach(undo.run()).await;
            }
        }
        let which = id.map_or_else(|| "no change".to_owned(), |id| format!("no change {id}"));
        let message = format!("the history has {which} of {} {:?}", target.resource, target.key.name);
        Err(ApiError::new(ErrorReason::NotFound, message))
    }
}

pub struct Undo {
    pub api: Api,
    pub user: User,
    pub record: Record,
    /// No later change to the object matters.
    is_last: bool,
    /// The object has been deleted since, and brought back by an undo.
    is_restored: bool,
    pub dry_run: bool,
}

impl Undo {
    async fn run(self) -> Result<proto::UndoResponse, ApiError> {
        let outcome = match self.record.header.action {
            Action::Created => Err(self.refusal("that change created it, and undo deletes nothing")),
            Action::Updated => self.revert_update().await,
            Action::Deleted | Action::Evicted => self.revert_deletion().await,
        };
        Ok(proto::UndoResponse { undone: Some(self.api.describe(&self.user, &self.record)), ..outcome? })
    }

    /// Whether the change is one that its author would not know they had made.
    async fn is_bookkeeping(&self) -> bool {
        self.record.header.action == Action::Updated
            && self.update().await.is_ok_and(|(_, old, new)| is_upkeep(&old, &new) && !is_restart(&old, &new))
    }

    /// The states before and after.
    async fn update(&self) -> Result<(Arc<Served>, Value, Value), ApiError> {
        let served = self.api.resolve("update", &self.record.target)?;
        let before = self.past(&served, self.record.before()).await?;
        let after = self.past(&served, self.record.after()).await?;
        Ok((served, before, after))
    }

    async fn revert_update(&self) -> Result<proto::UndoResponse, ApiError> {
        let target = &self.record.target;
        // First, since even a refusal tells something of the earlier values.
        let may = |verb: &str| self.api.authorize(&self.user, &Attributes::of(verb, &self.written_target()));
        may("patch").or_else(|_| may("update"))?;
        let (served, before, after) = self.update().await?;
        if is_upkeep(&before, &after) {
            return Err(self.refusal(if is_restart(&before, &after) {
                "it followed from a change to a ConfigMap or Secret; undo that one, or name an earlier change"
            } else {
                "it changed only the annotations of kubectl and the controllers; name an earlier change"
            }));
        }
        for _ in 0..ATTEMPTS {
            let mut live = self.api.cache().get_as(&served, &target.key);
            self.api.show(&mut live).await?;
            let live = live.map(|live| live.to_value(Detail::Full));
            let live =
                live.filter(|live| self.is_restored || live["metadata"]["uid"] == before["metadata"]["uid"]);
            let live = live.ok_or_else(|| self.refusal("the object has been deleted since"))?;
            let Reverted { mut object, overtaken } = revert(&before, &after, &live);
            if object == live {
                return Err(self.refusal(match overtaken.as_slice() {
                    [] => "it is undone already".to_owned(),
                    fields => format!("all that it changed has changed again: {}", fields.join(", ")),
                }));
            }
            // So that the next apply finds its fields as it had them.
            if self.is_last {
                object.ensure("metadata").copy_from(&before["metadata"], "managedFields");
            }
            let written = match self.replace(&served, &object).await {
                Err(error) if error.reason == ErrorReason::Conflict => continue,
                outcome => outcome?,
            };
            if let crate::Answer::Object(admitted) = &written.answer {
                object = admitted.to_value(Detail::WithoutManagedFields);
            }
            let kept = overtaken.iter().map(|field| format!("{field} has changed since, and stays as it is"));
            let mut caveats: Vec<_> = kept.chain(written.warnings).collect();
            if revert(&before, &after, &object).object != object {
                caveats.push("defaults or admission have kept some of the change in place".into());
            }
            let [before, after] = without_secrets(&target.resource, [live, object]).map(|it| it.to_string());
            return Ok(proto::UndoResponse { before, after, caveats, ..Default::default() });
        }
        Err(self.refusal("the object keeps changing"))
    }

    /// An undo goes through the same subresource as the change did.
    fn written_target(&self) -> Target {
        self.record.target.clone().subresource(&self.record.header.subresource)
    }

    /// `object` names the revision that it replaces.
    async fn replace(&self, served: &Served, object: &Value) -> Result<Written, ApiError> {
        let target = self.written_target();
        let body = match &served.definition.scale {
            Some(paths) if target.subresource == "scale" => scale::of(paths, object),
            _ => object.clone(),
        };
        self.write(target, Intent::Replace(body.into()), self.record.id).await
    }

    /// Makes a write that the caller is authorized for, and that reverts the change `id`.
    pub(super) async fn write(
        &self,
        target: Target,
        intent: Intent,
        id: Revision,
    ) -> Result<Written, ApiError> {
        let options =
            WriteOptions { field_manager: FIELD_MANAGER.into(), dry_run: self.dry_run, ..Default::default() };
        Write::new(&self.api, &self.user, target, intent, options)?.undoing(id).run().await
    }

    /// A recorded state, as the resource is served now.
    pub(super) async fn past(&self, served: &Arc<Served>, state: Option<Stored>) -> Result<Value, ApiError> {
        let state = state.ok_or_else(|| self.refusal(NOT_KEPT))?;
        let mut object = Object::new(served.clone(), Arc::new(state));
        self.api.show([&mut object]).await?;
        Ok(object.to_value(Detail::Full))
    }

    /// Refuses if the deleted object's name is taken, by itself or by another.
    pub(super) fn require_gone(&self) -> Result<(), ApiError> {
        let Target { resource, key, .. } = &self.record.target;
        let Some(live) = self.api.cache().get(resource, key) else { return Ok(()) };
        if !live.is_deleting() {
            return Err(self.refusal("an object of that name has been created since it was deleted"));
        }
        let finalizers = live.stored().field("metadata.finalizers").unwrap_or_default();
        let held = match items(&finalizers) {
            [] => String::new(),
            names => format!(" (held by {})", names.iter().map(text).join(", ")),
        };
        Err(self.refusal(format_args!(
            "it is still being deleted{held}, which cannot be called off; undo brings it back once it is gone"
        )))
    }

    fn refusal(&self, why: impl std::fmt::Display) -> ApiError {
        let (id, Target { resource, key, .. }) = (self.record.id, &self.record.target);
        let message = format_args!("cannot undo change {id} of {resource} {:?}: {why}", key.name);
        ApiError::new(ErrorReason::Conflict, message)
    }
}
