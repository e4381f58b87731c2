//! Runs the simulator over many seeds.

use std::{
    num::NonZero,
    process::ExitCode,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    thread,
};

use clap::Parser;
use flyball_daemon::allocator::Allocator;
use flyball_simulation::{Failure, Report, Safeguard, Simulation, Tally};
use indicatif::{ProgressBar, ProgressStyle};
use parking_lot::Mutex;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

/// Without a terminal, progress is a line after this many seeds.
const SEEDS_PER_LINE: u64 = 500;

/// Tests Flyball's control plane under faults, in one thread on a virtual clock. A seed always gives the same run
#[derive(Parser)]
#[command(version)]
struct Flags {
    /// How many seeds to run
    #[arg(long, default_value_t = 100, value_name = "N")]
    seeds: u64,

    /// The first of them
    #[arg(long, default_value_t = 0, value_name = "SEED")]
    first: u64,

    /// Run this seed alone, and print its whole trace
    #[arg(long, conflicts_with_all = ["seeds", "first"])]
    seed: Option<u64>,

    /// How many seeds run at once [default: one for each core]
    #[arg(long, value_name = "N")]
    jobs: Option<NonZero<usize>>,

    /// Go on after a failure, and print one line for each
    #[arg(long)]
    keep_going: bool,

    /// Run only the workloads that restart and roll back by themselves
    #[arg(long)]
    rollouts: bool,

    /// Defeat a safeguard, to see the checks fail
    #[arg(long, value_name = "SAFEGUARD")]
    without: Option<Safeguard>,
}

fn main() -> ExitCode {
    let flags = Flags::parse();
    let whole = if flags.rollouts { Simulation::of_rollouts() } else { Simulation::builtin() };
    let simulation = flags.without.into_iter().fold(whole, Simulation::without);
    let summary = match flags.seed {
        Some(seed) => replay(&simulation, seed),
        None => run_many(&simulation, &flags),
    };
    println!("\n{}\ndigest {:016x}", summary.tally, summary.digest);
    println!("{} passed, {} failed", summary.passed, summary.failed);
    if summary.failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn replay(simulation: &Simulation, seed: u64) -> Summary {
    let (outcome, mut summary) = (simulation.run(seed), Summary::default());
    match &outcome {
        Ok(report) => print!("{}", report.trace),
        Err(failure) => println!("{}{failure}", failure.report.trace),
    }
    summary.add(&outcome);
    summary
}

fn run_many(simulation: &Simulation, flags: &Flags) -> Summary {
    let style = ProgressStyle::with_template("{bar:40} {pos}/{len} seeds, {eta} left");
    let progress = ProgressBar::new(flags.seeds).with_style(style.expect("the template is valid"));
    let (summary, taken, is_over) =
        (Mutex::new(Summary::default()), AtomicU64::new(0), AtomicBool::new(false));
    let next =
        || Some(taken.fetch_add(1, Relaxed)).filter(|taken| *taken < flags.seeds && !is_over.load(Relaxed));
    let mode = if flags.rollouts { " --rollouts" } else { "" };
    let work = || {
        while let Some(offset) = next() {
            let outcome = simulation.run(flags.first.wrapping_add(offset));
            let mut summary = summary.lock();
            summary.add(&outcome);
            progress.inc(1);
            match outcome {
                Err(failure) if flags.keep_going => progress.suspend(|| println!("{failure}")),
                Err(failure) => {
                    is_over.store(true, Relaxed);
                    progress
                        .suspend(|| println!("{failure:?}\nReplay it with{mode} --seed {}", failure.seed));
                }
                Ok(_) => {}
            }
            if progress.is_hidden() && progress.position().is_multiple_of(SEEDS_PER_LINE) {
                eprintln!("{}/{} seeds, {} failed", progress.position(), flags.seeds, summary.failed);
            }
        }
    };
    let jobs = flags.jobs.or_else(|| thread::available_parallelism().ok()).map_or(1, NonZero::get);
    thread::scope(|scope| (0..jobs).for_each(|_| drop(scope.spawn(work))));
    progress.finish_and_clear();
    summary.into_inner()
}

#[derive(Default)]
struct Summary {
    passed: u64,
    failed: u64,
    tally: Tally,
    /// The sum of the runs' digests, which their order does not change.
    digest: u64,
}

impl Summary {
    fn add(&mut self, outcome: &Result<Report, Box<Failure>>) {
        let (count, report) = match outcome {
            Ok(report) => (&mut self.passed, report),
            Err(failure) => (&mut self.failed, &failure.report),
        };
        *count += 1;
        self.tally += &report.tally;
        self.digest = self.digest.wrapping_add(report.digest);
    }
}
