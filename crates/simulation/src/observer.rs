//! Follows the store, and runs the checks on every commit before virtual time moves on.

use std::{
    cell::Cell,
    panic,
    pin::pin,
    sync::{Arc, Once},
    time::Duration,
};

use flyball_api::Revision;
use flyball_control_loop::Clock;
use flyball_store::{Feed, Snapshot};
use futures::StreamExt;
use tokio::time::{Instant, sleep};

use crate::{
    Commit, Object, Simulation, State,
    simulation::Check,
    situations::Situation,
    state::PODS,
    world::{World, author_of},
};

/// A few hundred are usual.
const MAX_COMMITS: u32 = 20_000;

/// The name of what was broken, and how.
pub type Violation = (&'static str, String);

pub struct Observer {
    pub state: State,
    /// When the last commit was made that was no heartbeat.
    pub last_write: Instant,
    pub forbids_writes: bool,
    /// The first debt that the last commit left open.
    pub owed: Result<(), Violation>,
    debts: Vec<(&'static str, Check)>,
    always_crashes: fn(&Object, &State) -> bool,
    world: Arc<World>,
    feed: Feed,
    checks: Vec<(&'static str, Check)>,
    commits: u32,
    clock: Clock,
}

/// A copy of the store, and all that the observer knew when it was made.
pub struct Checkpoint {
    store: Snapshot,
    state: State,
    owed: Result<(), Violation>,
    debts: Vec<(&'static str, Check)>,
    checks: Vec<(&'static str, Check)>,
}

impl Observer {
    /// `feed` has the commits that follow `state`.
    pub fn new(simulation: &Simulation, state: State, feed: Feed, clock: Clock, world: Arc<World>) -> Self {
        listen_for_panics();
        Self {
            state,
            last_write: Instant::now(),
            forbids_writes: false,
            owed: Ok(()),
            debts: simulation.debts.clone(),
            always_crashes: simulation.always_crashes,
            world,
            feed,
            checks: simulation.checks.clone(),
            commits: 0,
            clock,
        }
    }

    pub async fn pass(&mut self, time: Duration) -> Result<(), Violation> {
        self.during(sleep(time)).await
    }

    pub async fn during<T>(&mut self, work: impl Future<Output = T>) -> Result<T, Violation> {
        let mut work = pin!(work);
        loop {
            if let Some(panic) = PANIC.take() {
                return Err(("nothing panics", panic));
            }
            tokio::select! {
                biased;
                Some(Ok(commit)) = self.feed.next() => self.check_commit(&commit)?,
                outcome = &mut work => return Ok(outcome),
            }
        }
    }

    pub async fn copy_store(&mut self) -> Result<Checkpoint, Violation> {
        self.during(self.world.clone().server_up()).await?;
        Ok(Checkpoint {
            store: self.world.copy_store(),
            state: self.state.clone(),
            owed: self.owed.clone(),
            debts: self.debts.clone(),
            checks: self.checks.clone(),
        })
    }

    /// The checks go on as if nothing had been committed since the copy.
    pub async fn put_back(&mut self, checkpoint: Checkpoint) -> Result<(), Violation> {
        self.during(self.world.clone().server_up()).await?;
        let Checkpoint { store, state, owed, debts, checks } = checkpoint;
        (self.state, self.owed, self.debts, self.checks) = (state, owed, debts, checks);
        self.state.put_back_to = Revision(store.revision);
        self.feed = self.world.put_back(store);
        Ok(())
    }

    fn check_commit(&mut self, stored: &flyball_store::Commit) -> Result<(), Violation> {
        self.state.has_clock_jumped = self.world.has_clock_jumped();
        let (revision, writes) = (stored.revision, stored.writes.iter());
        let changes =
            writes.filter_map(|write| self.state.store(write.key(), write.value(), revision)).collect();
        let commit = Commit { revision, time: self.clock.now(), author: author_of(stored), changes };
        Situation::of_commit(&commit, &self.state).into_iter().for_each(|it| self.world.journal.count(it));
        let verdict = self.verdict(&commit);
        self.world.journal.commit(stored, commit);
        verdict
    }

    fn verdict(&mut self, commit: &Commit) -> Result<(), Violation> {
        for (name, check) in &mut self.checks {
            check(commit, &self.state).map_err(|why| (*name, why))?;
        }
        if commit.is_heartbeat() {
            return Ok(());
        }
        self.owed = Ok(());
        for (name, debt) in &mut self.debts {
            let verdict = debt(commit, &self.state).map_err(|why| (*name, why));
            self.owed = self.owed.clone().and(verdict);
        }
        let crashing_pods = self.state.all(PODS).filter(|pod| (self.always_crashes)(pod, &self.state));
        self.world.set_crashing_pods(crashing_pods.map(|pod| pod.meta.name.clone()).collect());
        (self.last_write, self.commits) = (Instant::now(), self.commits + 1);
        if self.forbids_writes {
            return Err(("a settled cluster is silent", format!("#{} is no heartbeat", commit.revision)));
        }
        if self.commits > MAX_COMMITS {
            return Err(("the cluster settles", format!("it has made {MAX_COMMITS} commits")));
        }
        Ok(())
    }
}

thread_local! {
    static PANIC: Cell<Option<String>> = const { Cell::new(None) };
}

/// The daemons catch panics in tasks and plans, so only a panic hook sees them all.
fn listen_for_panics() {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        let usual = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            // A thread that is ending has no run.
            let _ = PANIC.try_with(|first| first.set(first.take().or_else(|| Some(panic.to_string()))));
            usual(panic);
        }));
    });
    PANIC.take();
}
