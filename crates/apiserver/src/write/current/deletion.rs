//! Deleting: a delete only marks the object. Whichever write then finds the grace period at zero and no
//! finalizer left removes it, and most often that is the delete itself.

use flyball_api::well_known::finalizers::{FOREGROUND, ORPHAN};
use flyball_api::{ApiError, time::after_seconds};
use flyball_kinds::{Edit, Rules};
use jiff::Timestamp;
use serde_json::Value;

use super::Current;
use crate::json::{self, add_finalizer, items, remove_finalizer, text};
use crate::{Deletion, Propagation};

const GRACE: &str = "deletionGracePeriodSeconds";
const DEADLINE: &str = "deletionTimestamp";

/// Whether the object is marked for deletion, and nothing holds it back.
pub fn is_removable(rules: &dyn Rules, object: &Value) -> bool {
    let metadata = &object["metadata"];
    !metadata[DEADLINE].is_null()
        && metadata[GRACE].as_i64().unwrap_or_default() == 0
        && items(&metadata["finalizers"]).is_empty()
        && !rules.holds_back_removal(object)
}

impl Current<'_> {
    /// The object, marked for deletion.
    pub fn mark_deleted(&self, deletion: &Deletion) -> Result<Value, ApiError> {
        self.check_preconditions(deletion.if_uid.as_ref(), deletion.if_revision)?;
        let requested = deletion.grace_period_seconds.map(|seconds| if seconds < 0 { 1 } else { seconds });
        let mut object = self.object.clone();
        let (metadata, now) = (object.ensure("metadata"), self.now);
        match text(&metadata[DEADLINE]).parse() {
            Ok(deadline) => shorten_grace(metadata, deadline, requested, now),
            Err(_) => {
                let grace =
                    self.served.definition.grace_period(self.object, requested).unwrap_or_default().max(0);
                metadata.set(DEADLINE, json::time(after_seconds(now, grace))).set(GRACE, grace);
                let generation =
                    metadata["generation"].as_i64().map(|generation| generation.saturating_add(1));
                metadata.set("generation", generation);
            }
        }
        if self.served.definition.rules.is_garbage_collected() {
            self.set_propagation(&mut object, deletion.propagation);
        }
        Ok(object)
    }

    /// A finalizer tells the garbage collector what to do with the dependents.
    fn set_propagation(&self, object: &mut Value, requested: Option<Propagation>) {
        let has = |finalizer| items(&object["metadata"]["finalizers"]).iter().any(|held| held == finalizer);
        let orphans = has(ORPHAN) || self.served.definition.rules.orphans_by_default();
        let propagation = match requested {
            Some(requested) => requested,
            None if has(FOREGROUND) => Propagation::Foreground,
            None if orphans => Propagation::Orphan,
            None => Propagation::Background,
        };
        for (finalizer, policy) in [(ORPHAN, Propagation::Orphan), (FOREGROUND, Propagation::Foreground)] {
            if propagation == policy {
                add_finalizer(object, finalizer)
            } else {
                remove_finalizer(object, finalizer)
            }
        }
    }
}

/// A second delete can bring the deadline forward, though not into the past, and never put it off.
fn shorten_grace(metadata: &mut Value, deadline: Timestamp, requested: Option<i64>, now: Timestamp) {
    let granted = metadata[GRACE].as_i64().unwrap_or_default();
    let Some(grace) = requested.filter(|&requested| requested < granted) else { return };
    // A deadline that was cut off at the end of time no longer tells when the grace period began.
    let was_cut_off = deadline.as_second() == Timestamp::MAX.as_second();
    let deadline = if was_cut_off {
        after_seconds(now, grace)
    } else {
        after_seconds(deadline, grace - granted).max(now)
    };
    metadata.set(DEADLINE, json::time(deadline)).set(GRACE, grace);
}
