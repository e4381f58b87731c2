//! Undoing an update: a replace that sets the fields which it changed back.

mod merge;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use flyball_api::{ApiError, ErrorReason, proto};
use flyball_kinds::Edit;
use serde_json::Value;

use self::merge::{Reverted, is_bookkeeping, is_restart, without_change};
use super::{LaterChanges, Undo};
use crate::history::redaction::without_secrets;
use crate::write::Intent;
use crate::{Answer, Detail, Served, resolve};

/// How often an undo starts over because the object has changed under it, as its status may.
const MAX_ATTEMPTS: usize = 16;

/// The two states of a recorded update.
pub struct Update {
    served: Arc<Served>,
    before: Value,
    after: Value,
}

impl Update {
    pub(super) async fn read(undo: &Undo) -> Result<Self, ApiError> {
        let served = resolve::target(undo.cache(), "update", &undo.record.target)?;
        let before = undo.decode(&served, undo.record.before()).await?;
        let after = undo.decode(&served, undo.record.after()).await?;
        Ok(Self { served, before, after })
    }

    /// Whether it changed only annotations that kubectl and the controllers keep, and started no rollout.
    pub fn is_bookkeeping(&self) -> bool {
        is_bookkeeping(&self.before, &self.after) && !is_restart(&self.before, &self.after)
    }
}

pub(super) async fn revert(
    undo: &Undo,
    update: Result<Update, ApiError>,
    later: LaterChanges,
) -> Result<proto::UndoResponse, ApiError> {
    // An undo goes through the same subresource as the change did.
    let target = undo.record.target.clone().subresource(&undo.record.header.subresource);
    // This comes first, since even a refusal tells something of the earlier values.
    undo.reader.authorize("patch", &target).or_else(|_| undo.reader.authorize("update", &target))?;
    let Update { served, before, after } = update?;
    if is_bookkeeping(&before, &after) {
        return Err(undo.refusal(if is_restart(&before, &after) {
            "it followed from a change to a ConfigMap or Secret; undo that one, or name an earlier change"
        } else {
            "it changed only the annotations of kubectl and the controllers; name an earlier change"
        }));
    }
    for _ in 0..MAX_ATTEMPTS {
        let mut live = undo.cache().get_as(&served, &target.key);
        undo.converter.to_served(&mut live).await?;
        let is_same = |live: &Value| {
            later.is_restored == Some(true) || live["metadata"]["uid"] == before["metadata"]["uid"]
        };
        let live = live.map(|live| live.to_value(Detail::Full)).filter(is_same);
        let live = live.ok_or_else(|| undo.refusal("the object has been deleted since"))?;
        let Reverted { mut object, changed_again } = without_change(&before, &after, &live);
        if object == live {
            return Err(undo.refusal(match changed_again.as_slice() {
                [] => "it is undone already".to_owned(),
                fields => format!("all that it changed has changed again: {}", fields.join(", ")),
            }));
        }
        // So that the next apply finds its fields as it had them.
        if !later.any {
            object.ensure("metadata").copy_from(&before["metadata"], "managedFields");
        }
        // The body names the revision that it replaces.
        let body =
            served.projection(&target.subresource).map_or_else(|| object.clone(), |it| it.read(&object));
        let written = match undo.write(target.clone(), Intent::Replace(body.into()), undo.record.id).await {
            Err(error) if error.reason == ErrorReason::Conflict => continue,
            outcome => outcome?,
        };
        if let Answer::Object(admitted) = &written.answer {
            object = admitted.to_value(Detail::WithoutManagedFields);
        }
        let kept = changed_again.iter().map(|field| format!("{field} has changed since, and stays as it is"));
        let mut caveats: Vec<_> = kept.chain(written.warnings).collect();
        if without_change(&before, &after, &object).object != object {
            caveats.push("defaults or admission have kept some of the change in place".into());
        }
        let [before, after] = without_secrets(&target.resource, [live, object]).map(|it| it.to_string());
        return Ok(proto::UndoResponse { before, after, caveats, ..Default::default() });
    }
    Err(undo.refusal("the object keeps changing"))
}
