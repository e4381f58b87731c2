//! The result of a run.

use std::{collections::BTreeMap, error::Error, fmt, ops::AddAssign};

use crate::{Trace, faults::Fault, situations::Situation};

/// How much of its trace a failure shows.
const LAST_STEPS: usize = 60;

/// What happened in a run.
pub struct Report {
    pub tally: Tally,
    /// A hash of every commit and fault, with its time. It is the same whenever a build replays the seed.
    pub digest: u64,
    pub trace: Trace,
}

/// A run in which a check failed, a goal was missed, the cluster did not fall silent, or code panicked.
pub struct Failure {
    pub seed: u64,
    /// The name of the check or the goal.
    pub broken: &'static str,
    pub why: String,
    pub report: Report,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "seed {} breaks \"{}\": {}", self.seed, self.broken, self.why)
    }
}

/// With the end of the trace, since this is what a test prints.
impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\n{}{self}", self.report.trace.last(LAST_STEPS))
    }
}

impl Error for Failure {}

impl fmt::Debug for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "run {:016x}", self.digest)
    }
}

/// How often each fault was injected, and each situation arose that gives a check something to judge.
#[derive(Clone, Debug, Default)]
pub struct Tally {
    pub(crate) faults: BTreeMap<Fault, u64>,
    pub(crate) situations: BTreeMap<Situation, u64>,
}

impl Tally {
    /// Every fault and then every situation, also those that never came.
    pub fn rows(&self) -> impl Iterator<Item = (&'static str, u64)> {
        let faults = Fault::ALL.iter().map(|fault| (fault.name(), self.faults.get(fault)));
        let situations =
            Situation::ALL.iter().map(|situation| (situation.name(), self.situations.get(situation)));
        faults.chain(situations).map(|(name, times)| (name, times.copied().unwrap_or_default()))
    }
}

impl AddAssign<&Self> for Tally {
    fn add_assign(&mut self, other: &Self) {
        other.faults.iter().for_each(|(&fault, times)| *self.faults.entry(fault).or_default() += times);
        for (&situation, times) in &other.situations {
            *self.situations.entry(situation).or_default() += times;
        }
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.rows().try_for_each(|(name, times)| writeln!(f, "{times:>10}  {name}"))
    }
}
