//! The quick set of seeds, their replay, and the proof that a run can fail.

#![allow(clippy::unwrap_used)]

use std::process::Command;

use flyball_api::{ObjectKey, kinds::Service};
use flyball_control_loop::{Context, Controller, Plan, Reason, Watches, Write, after_seconds};
use flyball_simulation::{Safeguard, Simulation, Tally};

/// Any change to the daemons changes what a seed does, so a test that needs something rare looks this far.
const MAX_SEEDS: u64 = 500;
const QUICK_SEEDS: u64 = 40;

#[test]
fn the_quick_seeds_pass_and_meet_every_fault_and_situation() {
    let (simulation, mut tally) = (Simulation::builtin(), Tally::default());
    for seed in 0..MAX_SEEDS {
        if seed >= QUICK_SEEDS && tally.rows().all(|(_, times)| times > 0) {
            return;
        }
        tally += &simulation.run(seed).unwrap().tally;
    }
    panic!("some never came:\n{tally}");
}

#[test]
fn seeds_replay_exactly_in_another_process() {
    let simulation = Simulation::builtin();
    let digests = (100..110).rev().map(|seed| simulation.run(seed).unwrap().digest);
    let digest = format!("digest {:016x}", digests.fold(0, u64::wrapping_add));

    let mut program = Command::new(env!("CARGO_BIN_EXE_flyball-simulation"));
    let output = program.args(["--first", "100", "--seeds", "10", "--jobs", "2"]).output().unwrap();
    let printed = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success() && printed.contains(&digest), "expected {digest} in:\n{printed}");
}

#[test]
fn the_quick_seeds_of_rollouts_pass() {
    let simulation = Simulation::of_rollouts();
    for seed in 0..QUICK_SEEDS / 4 {
        simulation.run(seed).unwrap();
    }
}

fn is_caught(simulation: fn() -> Simulation, safeguard: Safeguard, check: &str) {
    let sabotaged = simulation().without(safeguard);
    let mut failures = (0..MAX_SEEDS).filter_map(|seed| sabotaged.run(seed).err());
    let failure = failures.find(|failure| failure.broken == check).expect("no seed breaks that check");
    println!("{failure}");
    assert_eq!(format!("{:?}", sabotaged.run(failure.seed).unwrap_err()), format!("{failure:?}"));
    simulation().run(failure.seed).unwrap();
}

#[test]
fn a_lack_of_fencing_is_caught() {
    is_caught(Simulation::builtin, Safeguard::Fencing, "no write from an old term");
}

#[test]
fn a_lack_of_read_your_writes_is_caught() {
    is_caught(Simulation::builtin, Safeguard::ReadYourWrites, "no pod too many");
}

#[test]
fn a_lack_of_the_owner_precondition_is_caught() {
    is_caught(
        Simulation::builtin,
        Safeguard::OwnerPrecondition,
        "nothing is made or adopted for a departed owner",
    );
}

#[test]
fn a_lost_restart_is_caught() {
    is_caught(Simulation::of_rollouts, Safeguard::ConfigCheck, "no restart is lost");
}

#[test]
fn a_rollout_that_is_never_taken_back_is_caught() {
    is_caught(Simulation::of_rollouts, Safeguard::Rollback, "no rollout is endless");
}

/// Stamps the time on each Service this often, and panics if that is never.
#[derive(Clone)]
struct Periodic(Option<i64>);

#[derive(Debug)]
struct Tick;

impl Reason for Tick {}

impl Controller for Periodic {
    const NAME: &'static str = "restless";
    type Key = ObjectKey;

    fn watches(watches: &mut Watches<Self>) {
        watches.plans::<Service>();
    }

    fn plan(&mut self, key: &ObjectKey, cx: &Context) -> Plan {
        let (period, service) = (self.0.unwrap(), cx.cluster.get::<Service>(key).unwrap());
        let stamp = (cx.now.as_second() / period).to_string();
        let mut plan = Plan::idle();
        plan.write(Write::update(service, |it| it.metadata.labels.insert("stamp", stamp)), Tick);
        plan.wake_at(after_seconds(cx.now, period), Tick);
        plan
    }
}

#[test]
fn a_controller_that_never_stops_writing_or_that_panics_is_caught() {
    for (period, broken) in [(Some(30), "a settled cluster is silent"), (None, "nothing panics")] {
        let simulation =
            Simulation::new().controller("restless", move |manager| manager.add(Periodic(period)));
        assert_eq!(simulation.run(1).unwrap_err().broken, broken);
    }
}

#[test]
fn a_missed_goal_is_caught() {
    let failure = Simulation::new().goal("world peace", |_| Err("not yet".into())).run(7).unwrap_err();
    assert_eq!(failure.to_string(), r#"seed 7 breaks "world peace": not yet"#);
}
