//! A pod is available once it has been ready for its owner's `minReadySeconds`.

use flyball_api::kinds::PodView;
use flyball_control_loop::{Plan, Reason, after_seconds};
use jiff::Timestamp;

#[derive(Clone, Copy)]
pub struct Availability {
    min_ready_seconds: i32,
    now: Timestamp,
}

#[derive(Debug)]
struct MinReadySeconds;

impl Reason for MinReadySeconds {}

impl Availability {
    pub fn new(min_ready_seconds: Option<i32>, now: Timestamp) -> Self {
        Self { min_ready_seconds: min_ready_seconds.unwrap_or_default(), now }
    }

    pub fn holds_for(self, pod: &PodView) -> bool {
        pod.is_ready() && self.still_due(pod).is_none()
    }

    /// Wakes the plan when the next of these pods becomes available, which no change will announce.
    pub fn wake_for<'a>(self, pods: impl IntoIterator<Item = &'a PodView>, plan: &mut Plan) {
        if let Some(next) = pods.into_iter().filter_map(|pod| self.still_due(pod)).min() {
            plan.wake_at(next, MinReadySeconds);
        }
    }

    /// With no minimum, the time is not looked at: the node's clock may be ahead of ours.
    fn still_due(self, pod: &PodView) -> Option<Timestamp> {
        let due = after_seconds(pod.ready_since()?, self.min_ready_seconds);
        (self.min_ready_seconds > 0 && due > self.now).then_some(due)
    }
}
