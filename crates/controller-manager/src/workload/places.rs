//! Failures of pods that each have a place of their own, such as a node or an ordinal.
//!
//! A place whose pods keep failing waits longer each time, and holds up no other.

use std::collections::BTreeMap;

use flyball_api::{ObjectKey, SmolStr, kinds::PodView};
use flyball_control_loop::{Change, Trigger};
use jiff::Timestamp;

use super::{
    failures::{Failures, is_failure},
    history::Versioned,
};

#[derive(Clone, Default)]
pub struct PlaceFailures(BTreeMap<ObjectKey, Failures<SmolStr>>);

impl PlaceFailures {
    /// A place starts afresh once a pod is ready there.
    pub fn notice_pod<Owner: Versioned>(
        &mut self,
        change: &Change<PodView>,
        place: Option<&str>,
        trigger: &Trigger<ObjectKey>,
    ) {
        let pod = change.latest();
        let (Some(owner), Some(place)) = (trigger.cluster.controller_of::<Owner>(&pod.metadata), place)
        else {
            return;
        };
        if is_failure(change) {
            self.0.entry(owner.meta().key()).or_default().record(place.into(), trigger.now);
        } else if let Some(failures) = self.0.get_mut(&owner.meta().key())
            && pod.is_active()
            && pod.is_ready()
        {
            failures.forget(&place.into());
        }
    }

    /// All of an owner's places start afresh with a new template.
    pub fn notice_owner<Owner: Versioned>(&mut self, change: &Change<Owner>) {
        if change.affects(Owner::template) {
            self.0.remove(&change.latest().meta().key());
        }
    }

    pub fn paused_until(&self, owner: &ObjectKey, place: &str, now: Timestamp) -> Option<Timestamp> {
        self.0.get(owner)?.paused_until(&place.into(), now)
    }
}
