//! One run: start a cluster, edit it under faults, let it settle, and check that it then writes nothing.

use std::{
    sync::{Arc, LazyLock},
    thread,
    time::Duration,
};

use fastrand::Rng;
use flyball_apiserver::Config;
use flyball_control_loop::Clock;
use flyball_store::{MemoryStore, Snapshot, Store};
use futures::future::join_all;
use jiff::Timestamp;
use tokio::time::{Instant, sleep, sleep_until};

use crate::{
    Edit, Failure, Report, Simulation, State, Workload,
    cluster::{Cluster, Daemon, controller_options, in_virtual_time},
    journal::Journal,
    observer::{Observer, Violation},
    situations::Situation,
    state::{NODES, PODS},
    user::User,
    world::World,
};

const START: Timestamp = Timestamp::constant(1_800_000_000, 0);
/// A cluster has settled when its goals hold and it has written nothing for this long.
const QUIET: Duration = Duration::from_secs(5);
/// The scheduler takes up to 30 s to correct the numbers in its reason for leaving a pod unplaced.
const QUIET_WHILE_PODS_WAIT: Duration = Duration::from_secs(31);
const TIME_TO_SETTLE: Duration = Duration::from_secs(900);
/// Longer than a Lease, a node's grace and the autoscaler's period.
const SILENCE: Duration = Duration::from_secs(55);
/// Longer than any backoff, but too slow for every run.
const LONG_SILENCE: Duration = Duration::from_secs(400);

/// What a new cluster holds once its controllers have run. Every run starts from a copy.
static INITIAL_STATE: LazyLock<(Snapshot, State)> = LazyLock::new(|| {
    const IN_MEMORY: &str = "nothing can fail in memory";
    let found = async {
        let (store, clock) = (Arc::new(MemoryStore::new()), Clock::starting_at(START));
        let config = Config { random: Rng::with_seed(0), ..Config::default() };
        let cluster = Cluster::start(store.clone(), clock, config).await.expect(IN_MEMORY);
        let manager = cluster.spawn(&Daemon::controller_manager(controller_options()));
        sleep(QUIET).await;
        manager.abort();
        sleep(QUIET).await;
        store.subscribe().await.expect(IN_MEMORY).0
    };
    // On a thread of its own, so that it cannot change the thread-local state of whichever run comes first.
    let snapshot = thread::spawn(|| in_virtual_time(found)).join().expect(IN_MEMORY);
    let mut state = State::default();
    for entry in &snapshot.entries {
        state.store(&entry.key, Some(&entry.value), entry.revision);
    }
    (snapshot, state)
});

impl Simulation {
    /// Blocks this thread for the length of the run, so call it outside any async runtime.
    pub fn run(&self, seed: u64) -> Result<Report, Box<Failure>> {
        run(self, seed)
    }
}

fn run(simulation: &Simulation, seed: u64) -> Result<Report, Box<Failure>> {
    let (snapshot, state) = INITIAL_STATE.clone();
    in_virtual_time(async {
        let (store, mut random) = (Arc::new(MemoryStore::from(snapshot)), Rng::with_seed(seed));
        let (clock, journal) = (Clock::starting_at(START), Journal::new());
        let (_, feed) = store.subscribe().await.expect("a store in memory stays open");
        let world = World::start(
            &simulation.daemons,
            simulation.removed,
            store,
            clock,
            random.fork(),
            journal.clone(),
        );
        let observer = Observer::new(simulation, state, feed, clock, world.clone());
        let user = User::new(world.clone());
        let outcome = Run { simulation, world, user, observer, random }.play().await;
        let report = journal.close();
        match outcome {
            Ok(()) => Ok(report),
            Err((broken, why)) => Err(Box::new(Failure { seed, broken, why, report })),
        }
    })
}

struct Run<'a> {
    simulation: &'a Simulation,
    world: Arc<World>,
    user: User,
    observer: Observer,
    random: Rng,
}

impl Run<'_> {
    async fn play(mut self) -> Result<(), Violation> {
        let workloads = self.choose_workloads();
        self.make_required_edits(self.simulation.objects.iter().cloned().map(Edit::create).collect()).await?;
        self.observer.pass(Duration::from_millis(self.random.u64(..100))).await?;

        self.world.begin_faults();
        for workload in &workloads {
            let edits = workload.begin(&mut self.random);
            self.make_required_edits(edits).await?;
        }
        let steps = self.random.usize(6..=16);
        let (copy_at, put_back_at) = self.choose_put_back(steps).unzip();
        let mut checkpoint = None;
        for step in 0..steps {
            let pause = self.pause();
            self.observer.pass(pause).await?;
            if Some(step) == copy_at {
                checkpoint = Some(self.observer.copy_store().await?);
            } else if let Some(checkpoint) = checkpoint.take_if(|_| Some(step) == put_back_at) {
                self.observer.put_back(checkpoint).await?;
            }
            let Some(workload) = self.random.choice(&workloads) else { break };
            let edits = workload.edit(&mut self.random, &self.observer.state);
            edits.iter().for_each(|_| self.world.journal.count(Situation::Edit));
            self.observer.during(join_all(edits.iter().map(|edit| self.user.make(edit)))).await?;
            let extra_pause = workload.extra_pause(&mut self.random);
            self.observer.pass(extra_pause).await?;
        }
        self.observer.pass(Duration::from_millis(100)).await?;
        self.observer.during(sleep_until(self.world.end_faults())).await?;
        self.world.journal.note("the faults are over");
        self.world.restart_agents(|node| self.observer.state.get(NODES, "", node).is_none());

        for workload in &workloads {
            self.make_required_edits(workload.finish(&self.observer.state)).await?;
        }
        self.settle().await?;
        self.world.keep_events();
        self.observer.forbids_writes = true;
        self.observer.pass(if self.random.u8(..32) == 0 { LONG_SILENCE } else { SILENCE }).await
    }

    /// At least one, if there is any that can be drawn.
    fn choose_workloads(&mut self) -> Vec<Arc<dyn Workload>> {
        let all = &self.simulation.workloads;
        loop {
            let drawn = all.iter().filter(|(share, _)| self.random.f64() < *share);
            let drawn: Vec<_> = drawn.map(|(_, workload)| workload.clone()).collect();
            if !drawn.is_empty() || !all.iter().any(|(share, _)| *share > 0.0) {
                return drawn;
            }
        }
    }

    /// In some runs: the step before which the store is copied, and that before which the copy is put back.
    fn choose_put_back(&mut self, steps: usize) -> Option<(usize, usize)> {
        let copy_at = self.random.usize(..steps - 1);
        let put_back_at = self.random.usize(copy_at + 1..steps);
        (self.world.has_private_store() && self.random.u8(..4) == 0).then_some((copy_at, put_back_at))
    }

    /// Most edits come while the cluster reacts to the last one, and some during the timeouts that a fault
    /// starts.
    fn pause(&mut self) -> Duration {
        let longest = self.random.choice([10, 10, 10, 40, 40, 200, 200, 2_000, 5_000, 30_000]);
        Duration::from_millis(self.random.u64(..=longest.unwrap_or_default()))
    }

    /// Makes edits on which the rest of the run depends.
    async fn make_required_edits(&mut self, edits: Vec<Edit>) -> Result<(), Violation> {
        for edit in edits {
            if let Err(error) = self.observer.during(self.user.make(&edit)).await?
                && edit.is_at_fault(&error)
            {
                return Err(("the workload's objects are accepted", error.message));
            }
        }
        Ok(())
    }

    async fn settle(&mut self) -> Result<(), Violation> {
        let deadline = Instant::now() + TIME_TO_SETTLE;
        loop {
            self.observer.pass(QUIET).await?;
            let state = &self.observer.state;
            let quiet =
                if state.all(PODS).all(|pod| pod.node().is_some()) { QUIET } else { QUIET_WHILE_PODS_WAIT };
            let is_quiet = self.observer.last_write.elapsed() >= quiet;
            let mut goals = self.simulation.goals.iter();
            let reached = goals.try_for_each(|(name, goal)| goal(state).map_err(|why| (*name, why)));
            match self.observer.owed.clone().and(reached) {
                Ok(()) if is_quiet => {
                    self.world.journal.note("the cluster has settled");
                    return Ok(());
                }
                _ if Instant::now() < deadline => {}
                Ok(()) => return Err(("the cluster settles", "it keeps writing".into())),
                missed => return missed,
            }
        }
    }
}
