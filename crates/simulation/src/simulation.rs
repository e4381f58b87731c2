//! What to simulate: the controllers, what the user does, and what must hold.

use std::{sync::Arc, time::Duration};

use fastrand::Rng;
use flyball_control_loop::Manager;
use serde_json::Value;

use crate::{Commit, Edit, Object, Safeguard, State, cluster::Daemon};

/// Nothing, or what is wrong.
pub type Verdict = Result<(), String>;

pub(crate) type Check = Box<dyn CloneableCheck>;
pub(crate) type Goal = Box<dyn Fn(&State) -> Verdict + Send + Sync>;

/// A check with its state. Each run has its own clone, and so does each copy of the store.
pub(crate) trait CloneableCheck: FnMut(&Commit, &State) -> Verdict + Send + Sync {
    fn fork(&self) -> Check;
}

impl<F: FnMut(&Commit, &State) -> Verdict + Clone + Send + Sync + 'static> CloneableCheck for F {
    fn fork(&self) -> Check {
        Box::new(self.clone())
    }
}

impl Clone for Check {
    fn clone(&self) -> Self {
        (**self).fork()
    }
}

/// What a user does to some objects. Draw every choice from the given [`Rng`], or no run will replay.
pub trait Workload: Send + Sync + 'static {
    /// The first edits, which are made in order, as the faults begin.
    fn begin(&self, random: &mut Rng) -> Vec<Edit>;

    /// The next edits, which are sent all at once. The API server may refuse any of them.
    fn edit(&self, random: &mut Rng, state: &State) -> Vec<Edit>;

    /// How much longer than usual the user waits after each of these edits.
    fn extra_pause(&self, _random: &mut Rng) -> Duration {
        Duration::ZERO
    }

    /// Once the faults are over: undoes what would keep the cluster from its goals, such as a suspension.
    fn finish(&self, _state: &State) -> Vec<Edit> {
        Vec::new()
    }
}

/// A fault test, to be run with any number of seeds. See the [crate's example](crate).
pub struct Simulation {
    pub(crate) daemons: Vec<Daemon>,
    pub(crate) objects: Vec<Value>,
    /// Each with the share of the runs in which it takes part.
    pub(crate) workloads: Vec<(f64, Arc<dyn Workload>)>,
    pub(crate) checks: Vec<(&'static str, Check)>,
    pub(crate) goals: Vec<(&'static str, Goal)>,
    pub(crate) debts: Vec<(&'static str, Check)>,
    /// Whether a pod's containers fail whenever they start.
    pub(crate) always_crashes: fn(&Object, &State) -> bool,
    pub(crate) removed: Option<Safeguard>,
}

impl Simulation {
    /// Runs two replicas of a daemon that competes for `lease`, with the controllers that `add` gives it.
    #[must_use]
    pub fn controller(mut self, lease: &str, add: impl Fn(&mut Manager) + Send + Sync + 'static) -> Self {
        self.daemons.push(Daemon::elected(lease, add));
        self
    }

    /// Creates an object before the faults begin, such as a CustomResourceDefinition.
    #[must_use]
    pub fn object(mut self, object: Value) -> Self {
        self.objects.push(object);
        self
    }

    #[must_use]
    pub fn workload(self, workload: impl Workload) -> Self {
        self.sometimes(1.0, workload)
    }

    /// Adds a workload to this share of the runs. Few at a time reach deeper than all at once.
    #[must_use]
    pub fn sometimes(mut self, share: f64, workload: impl Workload) -> Self {
        self.workloads.push((share, Arc::new(workload)));
        self
    }

    /// Adds what must hold after every commit. Each run has a fresh clone of `check`, which may remember.
    #[must_use]
    pub fn check(
        mut self,
        name: &'static str,
        check: impl FnMut(&Commit, &State) -> Verdict + Clone + Send + Sync + 'static,
    ) -> Self {
        self.checks.push((name, Box::new(check)));
        self
    }

    /// Adds what must come to hold once the faults and the edits are over.
    #[must_use]
    pub fn goal(
        mut self,
        name: &'static str,
        goal: impl Fn(&State) -> Verdict + Send + Sync + 'static,
    ) -> Self {
        self.goals.push((name, Box::new(goal)));
        self
    }

    /// Adds a goal that depends on history. It sees every commit, as a check does, but only its last verdict counts.
    #[must_use]
    pub fn debt(
        mut self,
        name: &'static str,
        debt: impl FnMut(&Commit, &State) -> Verdict + Clone + Send + Sync + 'static,
    ) -> Self {
        self.debts.push((name, Box::new(debt)));
        self
    }

    /// Has the network defeat a safeguard, to show that the checks notice.
    #[must_use]
    pub fn without(self, safeguard: Safeguard) -> Self {
        Self { removed: Some(safeguard), ..self }
    }
}
