//! The daemons' environment: their processes, network, clocks and store, and the faults in each.
//!
//! Faults are drawn as writes are sent, because that is when they can do harm. Each run enables some of them,
//! at a rate of its own. Every fault ends by itself, at a time that is known when it is injected.

mod message;
mod network;
mod process;
mod server;
mod store;

use std::{
    collections::BTreeSet,
    ops::Range,
    sync::{Arc, OnceLock},
    time::Duration,
};

use fastrand::Rng;
use flyball_api::{Resource, SmolStr};
use flyball_client::Client;
use flyball_control_loop::Clock;
use flyball_runtime::SimulatedRuntime;
use flyball_store::Store;
use ipnet::Ipv4Net;
use jiff::SignedDuration;
use parking_lot::Mutex;
use tokio::time::Instant;

pub use self::{message::Safeguard, server::author_of};
use self::{process::Process, server::Replica};
use crate::{
    cluster::{Daemon, Identity, controller_options},
    faults::Fault,
    journal::Journal,
    situations::Situation,
};

const NODE_GRACE_SECONDS: u32 = 45;
const MAX_SKEW_SECONDS: i64 = 90;
/// A step by NTP, a wrong time zone, and a wrong date.
const CLOCK_JUMP_SECONDS: [i64; 3] = [120, 2 * 3600, 400 * 24 * 3600];
/// The longest that a container runs, if it is to end.
const MAX_RUN_MILLIS: u64 = 2_000;

pub struct World {
    pub journal: Journal,
    clock: Clock,
    removed: Option<Safeguard>,
    store: Mutex<Arc<dyn Store>>,
    servers: Vec<Arc<Replica>>,
    processes: OnceLock<Vec<Arc<Process>>>,
    schedule: Mutex<FaultSchedule>,
    /// The pods whose containers fail whenever they start, also once the faults are over.
    crashing_pods: Mutex<BTreeSet<SmolStr>>,
}

struct FaultSchedule {
    random: Rng,
    enabled: Vec<Fault>,
    /// The share of the writes that draw a fault.
    rate: f64,
    is_injecting: bool,
    /// When the last of the faults injected so far ends.
    faults_end_at: Instant,
    /// Events are a third of all writes and nothing acts on them, so most runs lose them all.
    keeps_events: bool,
    /// Whether writes that are made at the same moment share a call, as the real daemons' do.
    is_batching: bool,
    has_clock_jumped: bool,
}

impl World {
    /// Starts the API servers and the daemons, with no faults as yet.
    pub fn start(
        extra_daemons: &[Daemon],
        removed: Option<Safeguard>,
        store: Arc<dyn Store>,
        clock: Clock,
        mut random: Rng,
        journal: Journal,
    ) -> Arc<Self> {
        let servers = if random.u8(..5) == 0 { 2 } else { 1 };
        if servers > 1 {
            journal.count(Situation::TwoServers);
        }
        let schedule = FaultSchedule {
            // `Run` puts the store back, since the checks must go back with it.
            enabled: Fault::ALL
                .iter()
                .copied()
                .filter(|it| *it != Fault::StorePutBack && random.bool())
                .collect(),
            rate: 0.01 + random.f64() * 0.1,
            is_injecting: false,
            faults_end_at: Instant::now(),
            keeps_events: random.u8(..10) == 0,
            is_batching: random.u8(..4) != 0,
            has_clock_jumped: false,
            random,
        };
        let world = Arc::new(Self {
            journal,
            clock,
            removed,
            store: store.into(),
            servers: (0..servers).map(|number| Arc::new(Replica::new(number))).collect(),
            processes: OnceLock::new(),
            schedule: schedule.into(),
            crashing_pods: Mutex::default(),
        });
        for server in &world.servers {
            tokio::spawn(server.clone().supervise(world.clone()));
        }
        let processes = world.daemons(extra_daemons).into_iter().map(|(daemon, clock)| {
            let process =
                Arc::new(Process::new(daemon.name.clone(), daemon.identity.clone(), daemon.lease.clone()));
            tokio::spawn(process.clone().supervise(daemon, clock, world.clone(), network::connect));
            process
        });
        world.processes.get_or_init(|| processes.collect());
        world
    }

    fn daemons(self: &Arc<Self>, extra_daemons: &[Daemon]) -> Vec<(Daemon, Clock)> {
        let mut options = controller_options();
        options.node_grace_seconds = NODE_GRACE_SECONDS;
        options.load_balancer_range = Some(Ipv4Net::new_assert([192, 0, 2, 0].into(), 29));
        let builtin = [Daemon::controller_manager(options), Daemon::scheduler()];
        let mut daemons = Vec::new();
        for daemon in builtin {
            let replicas = self.draw(|random| random.usize(1..=2));
            daemons.extend((0..replicas).map(|number| daemon.replica(number)));
        }
        daemons.extend(extra_daemons.iter().flat_map(|daemon| [daemon.replica(0), daemon.replica(1)]));
        let elected = daemons.into_iter().map(|daemon| {
            let clock = self.clock_of(&daemon.name);
            (daemon, clock)
        });
        let mut daemons: Vec<_> = elected.collect();
        daemons.extend((0..self.draw(|random| random.u8(2..=3))).map(|number| self.node(number)));
        daemons
    }

    fn node(self: &Arc<Self>, number: u8) -> (Daemon, Clock) {
        let (name, range) = (format!("node-{number}"), Ipv4Net::new_assert([10, 1, number, 0].into(), 24));
        let (clock, world) = (self.clock_of(&name), self.clone());
        let runtime = SimulatedRuntime::new(range, clock).expect("a /24 has room for pods");
        let runtime = runtime.scripted(move |pod, is_server| world.ending(pod, is_server));
        (Daemon::node(&name, Arc::new(runtime)), clock)
    }

    /// A machine's clock stays wrong to the end of the run.
    fn clock_of(&self, machine: &str) -> Clock {
        let is_enabled = self.schedule.lock().enabled.contains(&Fault::ClockSkew);
        if !is_enabled || self.draw(Rng::bool) {
            return self.clock;
        }
        let skew = self.draw(|random| random.i64(-MAX_SKEW_SECONDS..=MAX_SKEW_SECONDS));
        self.journal.fault(Fault::ClockSkew, format_args!("{machine}, by {skew} s"));
        Clock::starting_at(self.clock.now() + SignedDuration::from_secs(skew))
    }

    /// When a container that starts now exits by itself, and with which code.
    fn ending(&self, pod: &str, is_server: bool) -> Option<(Duration, i32)> {
        if self.crashing_pods.lock().contains(pod) {
            return Some((self.time(0..MAX_RUN_MILLIS), 1));
        }
        let fails = {
            let FaultSchedule { random, enabled, is_injecting, .. } = &mut *self.schedule.lock();
            *is_injecting && enabled.contains(&Fault::FailingContainer) && random.u8(..5) == 0
        };
        if fails {
            let after = self.fault_duration(0..MAX_RUN_MILLIS);
            self.journal.fault(Fault::FailingContainer, format_args!("in {pod}, after {after:?}"));
            return Some((after, 1));
        }
        (!is_server).then(|| (self.time(0..MAX_RUN_MILLIS), 0))
    }

    pub fn set_crashing_pods(&self, pods: BTreeSet<SmolStr>) {
        *self.crashing_pods.lock() = pods;
    }

    pub fn begin_faults(&self) {
        self.schedule.lock().is_injecting = true;
    }

    /// Stops injecting faults, and returns when those already injected will have ended.
    pub fn end_faults(&self) -> Instant {
        let mut schedule = self.schedule.lock();
        schedule.is_injecting = false;
        schedule.faults_end_at
    }

    /// Restarts the agents whose Node was deleted, as an administrator would, so that they register again.
    pub fn restart_agents(&self, lacks_node: impl Fn(&str) -> bool) {
        let agents = self.processes.get().into_iter().flatten().filter(|process| process.lease.is_none());
        agents.filter(|agent| lacks_node(&agent.name)).for_each(|agent| agent.crash(Duration::ZERO));
    }

    pub fn keep_events(&self) {
        self.schedule.lock().keeps_events = true;
    }

    pub fn has_clock_jumped(&self) -> bool {
        self.schedule.lock().has_clock_jumped
    }

    /// The user's own requests always arrive, but they can draw faults for the daemons.
    pub fn user(self: &Arc<Self>) -> Client {
        network::connect(self, &Arc::new(Process::new("user".into(), Identity::administrator("user"), None)))
    }

    pub fn resource_of(&self, api_version: &str, kind: &str) -> Option<Resource> {
        let registry = self.servers.iter().find_map(|server| server.running())?.cluster.api().registry();
        registry.iter().map(|served| served.resource()).find(|it| it.is_named_by(api_version, kind)).cloned()
    }

    /// The fault, if any, that comes with the next write.
    fn fault(&self) -> Option<Fault> {
        let FaultSchedule { random, enabled, rate, is_injecting, .. } = &mut *self.schedule.lock();
        (*is_injecting && random.f64() < *rate).then(|| random.choice(&*enabled).copied())?
    }

    /// Injects a fault that does not affect the write that drew it.
    fn inject_elsewhere(&self, fault: Fault) {
        if fault == Fault::ClockJump {
            return self.draw(|random| random.choice(&self.servers)).into_iter().for_each(|it| self.jump(it));
        }
        let is_node = |process: &&Arc<Process>| process.lease.is_none();
        let (nodes, elected): (Vec<_>, Vec<_>) =
            self.processes.get().into_iter().flatten().partition(is_node);
        let among =
            if fault == Fault::LostNode || self.draw(|random| random.u8(..4)) == 0 { nodes } else { elected };
        let Some(victim) = self.draw(|random| random.choice(among)) else { return };
        let name = &victim.name;
        match fault {
            Fault::LaggingWatch => {
                let (lag, time) = (self.time(20..3_000), self.fault_duration(500..10_000));
                self.journal.fault(fault, format_args!("{name}, by up to {lag:?} for {time:?}"));
                victim.lag(lag, time);
            }
            Fault::BrokenWatch => {
                self.journal.fault(fault, name);
                victim.break_watches();
            }
            Fault::LostNode => {
                let time = self.fault_duration(1_000..u64::from(NODE_GRACE_SECONDS) * 1_800);
                self.journal.fault(fault, format_args!("{name}, for {time:?}"));
                victim.cut_off(time);
            }
            _ => {}
        }
    }

    /// The server's clock jumps ahead or back, and some time later to the right time again.
    fn jump(&self, server: &Replica) {
        let seconds = self.draw(|random| random.choice(CLOCK_JUMP_SECONDS)).unwrap_or_default();
        let seconds = if self.draw(Rng::bool) { seconds } else { -seconds };
        let time = self.fault_duration(10..20_000);
        self.journal.fault(Fault::ClockJump, format_args!("{}, by {seconds} s for {time:?}", server.name));
        self.schedule.lock().has_clock_jumped = true;
        server.set_clock_off(SignedDuration::from_secs(seconds), time);
    }

    fn draw<T>(&self, draw: impl FnOnce(&mut Rng) -> T) -> T {
        draw(&mut self.schedule.lock().random)
    }

    fn time(&self, millis: Range<u64>) -> Duration {
        Duration::from_millis(self.draw(|random| random.u64(millis)))
    }

    /// Draws the duration of a fault that begins now, and records when it ends.
    fn fault_duration(&self, millis: Range<u64>) -> Duration {
        let (time, mut schedule) = (self.time(millis), self.schedule.lock());
        schedule.faults_end_at = schedule.faults_end_at.max(Instant::now() + time);
        time
    }
}
