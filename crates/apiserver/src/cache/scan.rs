//! A scan that pauses after each slice of work, so that its task can yield to other requests.

use std::ops::ControlFlow;
use std::sync::Arc;

use flyball_api::ObjectKey;

use super::contents::Contents;
use super::filter::Filter;
use crate::Object;

/// In the units of [`Filter::cost`]. It takes about 0.2 ms.
pub const SLICE_COST: usize = 128 << 10;

pub struct Scan {
    pub filter: Arc<Filter>,
    pub contents: Contents,
    /// The last key that was looked at. The default key precedes them all.
    pub after: ObjectKey,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Step {
    /// No object is left.
    Finished,
    /// The caller wanted no more.
    Stopped,
    /// The slice is used up.
    Paused,
}

impl Scan {
    /// Hands the next matching objects to `take`, in the order of their keys.
    pub fn advance(&mut self, take: &mut dyn FnMut(Object) -> ControlFlow<()>) -> Step {
        let mut cost = 0;
        for stored in self.contents.scan(&self.filter.topic, &self.after) {
            cost += self.filter.cost(stored);
            let is_stopped = self.filter.matches(stored) && take(self.filter.object(stored)).is_break();
            if is_stopped || cost >= SLICE_COST {
                self.after = stored.key.clone();
                return if is_stopped { Step::Stopped } else { Step::Paused };
            }
        }
        Step::Finished
    }
}
