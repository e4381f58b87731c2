//! The invariants, which must hold after every commit.
//!
//! Each check works from the stored JSON and the history of commits, with arithmetic of its own, and calls none
//! of the code under test. Daemons act on a cache that may be stale, so a check allows whatever a cache that
//! they could have had would justify, and nothing else.

mod limits;
mod ownership;
mod pods;
mod rollouts;
mod terms;
#[cfg(test)]
mod tests;
mod uniqueness;

use crate::{Commit, Simulation, State, Verdict};

pub fn add(simulation: Simulation) -> Simulation {
    simulation
        .check("no write from an old term", with_state(terms::Terms::check))
        .check("no node is overcommitted", limits::nodes)
        .check("no quota is exceeded", limits::quotas)
        .check("no budget is exceeded", with_state(limits::Budgets::check))
        .check("no two pods of one ordinal", with_state(pods::Ordinals::check))
        .check("no pod too many", with_state(pods::Sizes::check))
        .check("no Job pod is counted twice", with_state(pods::JobCounts::check))
        .check("no volume is given twice", uniqueness::volumes)
        .check("no address is given twice", uniqueness::addresses)
        .check("nothing is deleted that has a living owner", ownership::deletions)
        .check("nothing is made or adopted for a departed owner", ownership::acquisitions)
        .check("no restart is doubled", with_state(rollouts::Restarts::none_is_doubled))
        .check("no rollback without cause", with_state(rollouts::Rollbacks::check))
        .debt("no restart is lost", with_state(rollouts::Restarts::none_is_owed))
        .goal("no rollout is endless", rollouts::no_trial_is_open)
}

fn with_state<CheckState: Clone + Default>(
    check: fn(&mut CheckState, &Commit, &State) -> Verdict,
) -> impl FnMut(&Commit, &State) -> Verdict + Clone {
    let mut check_state = CheckState::default();
    move |commit, state| check(&mut check_state, commit, state)
}
