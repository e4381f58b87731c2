//! How long a key rests after a plan, so that one pass over many objects answers many changes.
//!
//! Without it, a ReplicaSet or Service of n pods would take n passes over them as they become ready one
//! by one. The rest grows with the pass, so such a key takes a bounded share of the time, whatever its size.
//! A change that follows a quiet spell is answered at once.

use std::time::Duration;

use crate::{Plan, Verb};

/// Some tens of times what it takes to look at one object.
const PER_OBJECT: Duration = Duration::from_micros(50);
/// A shorter rest is not worth a timer.
const SHORTEST: Duration = Duration::from_millis(1);
const LONGEST: Duration = Duration::from_secs(2);
/// A plan that creates or deletes is getting on with its work, and each such write pays for this much looking.
const OBJECTS_PER_WRITE: usize = 100;

/// `listed` is the number of objects that the planner has looked at.
pub fn after(plan: &Plan, listed: usize) -> Duration {
    let writes = plan.writes().filter(|write| !matches!(write.verb, Verb::Patch(_))).count();
    let unpaid = listed.saturating_sub(writes * OBJECTS_PER_WRITE);
    let rest = PER_OBJECT.saturating_mul(unpaid.try_into().unwrap_or(u32::MAX));
    if rest < SHORTEST { Duration::ZERO } else { rest.min(LONGEST) }
}

#[cfg(test)]
mod tests {
    use flyball_api::kinds::PodView;

    use super::*;
    use crate::Write;

    #[test]
    fn the_rest_grows_with_what_was_looked_at_and_not_acted_on() {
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
