//! What must hold after every commit.
//!
//! Each check works from the stored JSON and the history of commits, with arithmetic of its own. It calls
//! none of the code that it judges. Daemons act on a view that may be behind, so a check allows what
//! any view that they could have had would justify, and nothing else.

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
        .check("no write from an old term", remembering(terms::Terms::check))
        .check("no node is overcommitted", limits::nodes)
        .check("no quota is exceeded", limits::quotas)
        .check("no budget is exceeded", remembering(limits::Budgets::check))
        .check("no two pods of one ordinal", remembering(pods::Ordinals::check))
        .check("no pod too many", remembering(pods::Sizes::check))
        .check("no Job pod is counted twice", remembering(pods::JobCounts::check))
        .check("no volume is given twice", uniqueness::volumes)
        .check("no address is given twice", uniqueness::addresses)
        .check("nothing is deleted that has a living owner", ownership::deletions)
        .check("nothing is made or adopted for a departed owner", ownership::acquisitions)
        .check("no restart is doubled", remembering(rollouts::Restarts::none_is_doubled))
        .check("no rollback without cause", remembering(rollouts::Rollbacks::check))
        .debt("no restart is lost", remembering(rollouts::Restarts::none_is_owed))
        .goal("no rollout is endless", rollouts::no_trial_is_open)
}

fn remembering<Memory: Clone + Default>(
    check: fn(&mut Memory, &Commit, &State) -> Verdict,
) -> impl FnMut(&Commit, &State) -> Verdict + Clone {
    let mut memory = Memory::default();
    move |commit, state| check(&mut memory, commit, state)
}
