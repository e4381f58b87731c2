//! A pod is available once it has been ready for its owner's `minReadySeconds`.

use flyball_api::kinds::PodView;
use flyball_control_loop::{Context, Plan, Reason, after_seconds};
use jiff::Timestamp;

#[derive(Clone, Copy)]
pub struct Availability<'a> {
    min_ready_seconds: i32,
    cx: &'a Context<'a>,
}

#[derive(Debug)]
struct MinReadySeconds;

impl Reason for MinReadySeconds {}

impl<'a> Availability<'a> {
    pub fn new(min_ready_seconds: Option<i32>, cx: &'a Context) -> Self {
        Self { min_ready_seconds: min_ready_seconds.unwrap_or_default(), cx }
    }

    pub fn holds_for(self, pod: &PodView) -> bool {
        pod.is_ready() && self.still_due(pod).is_none()
    }

    /// Wakes the plan when the next of these pods becomes available, which no change will announce.
    pub fn wake_for<'p>(self, pods: impl IntoIterator<Item = &'p PodView>, plan: &mut Plan) {
        if let Some(next) = pods.into_iter().filter_map(|pod| self.still_due(pod)).min() {
            plan.wake_at(next, MinReadySeconds);
        }
    }

    fn still_due(self, pod: &PodView) -> Option<Timestamp> {
        let ready_since = pod.ready_since().filter(|_| self.min_ready_seconds > 0)?;
        let due = after_seconds(self.cx.happened_at(ready_since), self.min_ready_seconds);
        (due > self.cx.now).then_some(due)
    }
}
