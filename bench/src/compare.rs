//! Starts the comparison of control planes, and draws its chart. Both are in `bench/python`, since the
//! comparison's client must have nothing in common with either side.

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::value_parser;
use xtask::tools::python_script;

const DEFAULT_PODS: u32 = 5000;

#[derive(clap::Args, Default, PartialEq)]
#[command(next_help_heading = "The comparison")]
pub struct Args {
    /// Skip Kubernetes, for profiling
    #[arg(long)]
    pub alone: bool,
    /// The size of the burst, in whole hundreds, with a node for every 50 [default: 5000]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(100..))]
    pods: Option<u32>,
    /// Cut the pauses and the other steps to this share, for a run whose figures mean little [default: 100]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=100))]
    percent: Option<u32>,
    /// Also write the figures here
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct ChartArgs {
    /// Change nothing, and fail unless both are up to date
    #[arg(long)]
    check: bool,
}

pub fn run(args: &Args, programs: &Path) -> Result<()> {
    let mut compare = python_script("bench/python/compare.py", &[programs.into()])?;
    compare.arg(format!("--pods={}", args.pods.unwrap_or(DEFAULT_PODS)));
    compare.arg(format!("--percent={}", args.percent.unwrap_or(100)));
    compare.args(args.alone.then_some("--alone"));
    if let Some(file) = &args.json {
        compare.arg("--json").arg(file);
    }
    xtask::exec(&mut compare)
}

pub fn chart(args: &ChartArgs) -> Result<()> {
    xtask::run(python_script("bench/python/chart.py", &[])?.args(args.check.then_some("--check")))
}
