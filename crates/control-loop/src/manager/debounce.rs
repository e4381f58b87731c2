//! How long a key is debounced after a plan, so that one pass over many objects answers many changes.
//!
//! Without it, a ReplicaSet or Service of n pods would take n passes over them as they become ready one by one.
//! The delay grows with the pass, so such a key takes a bounded share of the CPU, whatever its size. The first
//! change after a quiet period is answered at once.

use std::time::Duration;

use crate::{Plan, Verb};

/// Some tens of times as long as a planner spends on one object.
const PER_OBJECT: Duration = Duration::from_micros(50);
/// A shorter delay is not worth a timer.
const MIN: Duration = Duration::from_millis(1);
const MAX: Duration = Duration::from_secs(2);
/// A plan that creates or deletes objects is making progress, so each such write offsets this many listed
/// objects.
const OBJECTS_PER_WRITE: usize = 100;

/// `listed` is the number of objects that the planner has listed.
pub fn after(plan: &Plan, listed: usize) -> Duration {
    let writes = plan.writes().filter(|write| !matches!(write.verb, Verb::Patch(_))).count();
    let excess = listed.saturating_sub(writes * OBJECTS_PER_WRITE);
    let delay = PER_OBJECT.saturating_mul(excess.try_into().unwrap_or(u32::MAX));
    if delay < MIN { Duration::ZERO } else { delay.min(MAX) }
}

#[cfg(test)]
mod tests {
    use flyball_api::kinds::PodView;

    use super::*;
    use crate::Write;

    #[test]
    fn the_delay_grows_with_the_objects_listed_and_shrinks_with_writes() {
        let millis = |(listed, deletes): (usize, usize)| {
            let delete = |plan: Plan, _| plan.with(Write::delete(&PodView::default()), "surplus");
            after(&(0..deletes).fold(Plan::idle(), delete), listed).as_millis()
        };
        assert_eq!(
            [(10, 0), (100, 0), (10_000, 0), (10_000, 100), (usize::MAX, 0)].map(millis),
            [0, 5, 500, 0, 2000]
        );
    }
}
