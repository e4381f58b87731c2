//! The simulations to start from.

use crate::{Simulation, checks, goals, workloads};

impl Simulation {
    /// The built-in daemons with their checks and goals, and no workload.
    pub fn new() -> Self {
        let (daemons, objects, workloads, checks, goals, debts) = Default::default();
        let empty = Self {
            daemons,
            objects,
            workloads,
            checks,
            goals,
            debts,
            always_crashes: |_, _| false,
            removed: None,
        };
        goals::add(checks::add(empty))
    }

    /// The test of Flyball itself: each seed picks a few workloads of the built-in kinds.
    pub fn builtin() -> Self {
        workloads::add(Self::new())
    }

    /// Like [`builtin`](Self::builtin), with only the workloads that restart and roll back by themselves.
    pub fn of_rollouts() -> Self {
        workloads::add_rollouts(Self::new())
    }
}

impl Default for Simulation {
    fn default() -> Self {
        Self::new()
    }
}
