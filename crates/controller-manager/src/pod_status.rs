//! What the control plane writes into the status of a pod whose node cannot or will not.

use flyball_api::{Condition, kinds::PodView};
use jiff::Timestamp;

/// Says that the pod is about to end through no fault of its own, which a Job's failure policy may excuse.
pub fn mark_disrupted(pod: &mut PodView, reason: &str, message: &str, now: Timestamp) {
    pod.status.conditions.set(Condition::new("DisruptionTarget", true).because(reason, message), now);
}
