//! Churns a real cluster at a steady rate, and judges whether its memory and disk use stay flat.
//!
//! The population of objects is constant and every name is new, so whatever is kept of a deleted object
//! adds up. Two things grow by design at first: the history for watches, which reaches back two minutes, and
//! Events, whose hour is cut to two minutes here. So the first third of the run is not judged.

mod churn;
mod usage;

use std::{
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use clap::value_parser;
use xshell::{Shell, cmd};
use xtask::Programs;

use self::{churn::Churn, usage::Sample};

const EVENT_SECONDS: &str = "120";
/// Small enough to fill early, so that its growth is not taken for a leak.
const HISTORY_MIB: &str = "1";
/// A third of this covers history and Events, and the sweeps that trim them.
const MIN_MINUTES_FOR_A_VERDICT: u32 = 15;
const SAMPLE_PERIOD: Duration = Duration::from_secs(30);
/// Growth is tolerated up to the larger of these.
const TOLERATED_SHARE: f64 = 0.05;
const TOLERATED_MIB: f64 = 1.0;

#[derive(clap::Args)]
pub struct Args {
    /// How long to churn. A verdict needs 15
    #[arg(long, default_value_t = 30, value_parser = value_parser!(u32).range(1..))]
    minutes: u32,

    /// Rounds a minute. Each makes a set of workloads, rolls out an older one and deletes the oldest
    #[arg(long, default_value_t = 30, value_parser = value_parser!(u32).range(1..))]
    rate: u32,

    #[command(flatten)]
    programs: Programs,

    /// For `flyball up`, such as `--store etcd`
    #[arg(last = true)]
    flags: Vec<String>,
}

pub fn run(args: Args) -> Result<()> {
    let flyball = args.programs.or_else(xtask::build_dist_programs)?.join("flyball");
    let shell = Shell::new()?;
    let scratch = shell.create_temp_dir()?;
    let (dir, flags) = (scratch.path(), &args.flags);
    cmd!(shell, "{flyball} up --port 0 --dir {dir} {flags...}")
        .env("FLYBALL_EVENT_SECONDS", EVENT_SECONDS)
        .env("FLYBALL_HISTORY_MIB", HISTORY_MIB)
        .run()?;
    println!("If this is interrupted, `flyball down --dir {}` stops the cluster.\n", dir.display());
    let samples = soak(&args, &mut Churn::new(&shell, &flyball, dir));
    cmd!(shell, "{flyball} down --dir {dir}").quiet().ignore_stdout().run()?;
    let samples = samples?;
    if args.minutes < MIN_MINUTES_FOR_A_VERDICT {
        println!("\nNo verdict: that needs {MIN_MINUTES_FOR_A_VERDICT} minutes.");
        return Ok(());
    }
    judge(&samples)
}

fn soak(args: &Args, churn: &mut Churn) -> Result<Vec<Sample>> {
    let (began, length) = (Instant::now(), Duration::from_mins(args.minutes.into()));
    let mut samples = vec![Sample::take(churn.dir, began)?];
    println!("{}", samples[0].headings());
    while began.elapsed() < length {
        churn.round()?;
        let next_round = Duration::from_mins(churn.rounds.into()) / args.rate;
        thread::sleep(next_round.saturating_sub(began.elapsed()));
        if let Some(last) = samples.last().filter(|last| began.elapsed() >= last.at + SAMPLE_PERIOD) {
            let sample = Sample::take(churn.dir, began)?;
            println!("{}", sample.row(last, churn.rounds));
            samples.push(sample);
        }
    }
    Ok(samples)
}

fn judge(samples: &[Sample]) -> Result<()> {
    println!("\n{:<22}{:>14}{:>14}", "median MiB", "second third", "last third");
    let mut growing = Vec::new();
    for name in samples[0].mebibytes.keys() {
        let series: Vec<_> =
            samples.iter().filter_map(|sample| sample.mebibytes.get(name).copied()).collect();
        let trend = Trend::of(&series);
        let verdict = if trend.is_flat() { "flat" } else { "GROWS" };
        println!("{name:<22}{:>14.1}{:>14.1}   {verdict}", trend.earlier, trend.later);
        growing.extend((!trend.is_flat()).then_some(name.as_str()));
    }
    ensure!(growing.is_empty(), "not flat: {}", growing.join(", "));
    println!("\nMemory and disk use are flat.");
    Ok(())
}

/// Medians, since a sample may fall just before a sweep or just after.
struct Trend {
    earlier: f64,
    later: f64,
}

impl Trend {
    fn of(series: &[f64]) -> Self {
        let median = |third: usize| {
            let mut part = series[series.len() * third / 3..series.len() * (third + 1) / 3].to_vec();
            part.sort_by(f64::total_cmp);
            part.get(part.len() / 2).copied().unwrap_or(f64::NAN)
        };
        Self { earlier: median(1), later: median(2) }
    }

    fn is_flat(&self) -> bool {
        self.later - self.earlier <= TOLERATED_MIB.max(self.earlier * TOLERATED_SHARE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn warming_up_and_sweeps_are_flat_and_a_leak_is_not() {
        let is_flat =
            |at: fn(f64) -> f64| Trend::of(&(0..60).map(|n| at(n.into())).collect::<Vec<_>>()).is_flat();
        assert!(is_flat(|time| 10.0 + time.min(15.0)));
        assert!(is_flat(|time| 30.0 + time % 4.0 * 3.0));
        assert!(!is_flat(|time| 30.0 + time / 10.0));
        assert!(!Trend::of(&[1.0]).is_flat());
    }
}
