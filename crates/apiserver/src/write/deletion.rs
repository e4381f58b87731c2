//! Deleting: a delete only marks the object. Whichever write then finds the grace period at zero and no
//! finalizer left removes it, and most often that is the delete itself.

use flyball_api::{ApiError, ResourceId, time::after_seconds};
use flyball_kinds::Edit;
use jiff::Timestamp;
use serde_json::Value;

use super::Write;
use crate::json::{self, add_finalizer, items, remove_finalizer, text};
use crate::registry::{EVENTS, NAMESPACES};
use crate::{Deletion, Propagation};

const ORPHAN: &str = "orphan";
const FOREGROUND: &str = "foregroundDeletion";
const GRACE: &str = "deletionGracePeriodSeconds";
const DEADLINE: &str = "deletionTimestamp";

/// Whether nothing holds a deleted object back any longer.
pub fn is_due(resource: &ResourceId, object: &Value) -> bool {
    let metadata = &object["metadata"];
    !metadata[DEADLINE].is_null()
        && metadata[GRACE].as_i64().unwrap_or_default() == 0
        && items(&metadata["finalizers"]).is_empty()
        && (*resource != NAMESPACES || items(&object["spec"]["finalizers"]).is_empty())
}

impl Write {
    pub(super) fn mark_deleted(&self, old: &Value, deletion: &Deletion) -> Result<Value, ApiError> {
        self.check_preconditions(deletion.if_uid.as_ref(), deletion.if_revision, &old["metadata"])?;
        let requested = deletion.grace_period_seconds.map(|seconds| if seconds < 0 { 1 } else { seconds });
        let mut object = old.clone();
        let (metadata, now) = (object.ensure("metadata"), self.api.now());
        match text(&metadata[DEADLINE]).parse() {
            Ok(deadline) => shorten_grace(metadata, deadline, requested, now),
            Err(_) => {
                let grace = self.served.definition.grace_period(old, requested).unwrap_or_default().max(0);
                metadata.set(DEADLINE, json::time(after_seconds(now, grace))).set(GRACE, grace);
                let generation =
                    metadata["generation"].as_i64().map(|generation| generation.saturating_add(1));
                metadata.set("generation", generation);
            }
        }
        // The garbage collector does not watch Events, so it would never lift a finalizer from one.
        if *self.served.storage() != EVENTS {
            self.set_propagation(&mut object, deletion.propagation);
        }
        Ok(object)
    }

    /// Leaves the garbage collector its instruction, as a finalizer.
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
