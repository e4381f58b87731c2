//! Backoff for pods that each fill one slot: a node for a DaemonSet, or an ordinal for a StatefulSet.
//!
//! A slot whose pods keep failing waits longer each time, and delays no other.

use std::collections::BTreeMap;

use flyball_api::{ObjectKey, SmolStr, kinds::PodView};
use flyball_control_loop::{Change, Trigger};
use jiff::Timestamp;

use super::{
    backoff::{PodBackoff, is_failure},
    history::HistoryOwner,
};

#[derive(Clone, Default)]
pub struct SlotBackoff(BTreeMap<ObjectKey, PodBackoff<SmolStr>>);

impl SlotBackoff {
    /// A slot's backoff is reset once a pod is ready in it.
    pub fn on_pod<Owner: HistoryOwner>(
        &mut self,
        change: &Change<PodView>,
        slot: Option<&str>,
        trigger: &Trigger<ObjectKey>,
    ) {
        let pod = change.latest();
        let (Some(owner), Some(slot)) = (trigger.cluster.controller_of::<Owner>(&pod.metadata), slot) else {
            return;
        };
        if is_failure(change) {
            self.0.entry(owner.meta().key()).or_default().record(slot.into(), trigger.now);
        } else if let Some(failures) = self.0.get_mut(&owner.meta().key())
            && pod.is_active()
            && pod.is_ready()
        {
            failures.forget(&slot.into());
        }
    }

    /// A new template resets the backoff of all of an owner's slots.
    pub fn on_owner<Owner: HistoryOwner>(&mut self, change: &Change<Owner>) {
        if change.affects(Owner::pod_template) {
            self.0.remove(&change.latest().meta().key());
        }
    }

    pub fn paused_until(&self, owner: &ObjectKey, slot: &str, now: Timestamp) -> Option<Timestamp> {
        self.0.get(owner)?.paused_until(&slot.into(), now)
    }
}
