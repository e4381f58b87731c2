//! Benchmarks, one module each: `cargo xtask bench --help`.

mod compare;
mod failover;
mod flood;
mod incidents;
mod node;
mod objects;
mod plan;
mod report;
mod scale;
mod shapes;
mod simulated;
mod usage;

use anyhow::{Result, bail};
use clap::{Parser, Subcommand};
use tokio::signal::unix::{SignalKind, signal};
use xtask::{
    Programs,
    tools::{self, KUBERNETES},
};

/// Measures Flyball. With no command, compares its control plane with that of Kubernetes 1.34.
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench")]
struct Cli {
    #[command(flatten)]
    programs: Programs,
    #[command(flatten)]
    comparison: compare::Args,
    #[command(subcommand)]
    benchmark: Option<Benchmark>,
}

#[derive(Subcommand)]
enum Benchmark {
    /// Redraw the chart and the table of docs/performance.md from bench/figures.json
    Chart(compare::ChartArgs),
    /// How soon a standby acts after its leader is killed or frozen, on sled and on etcd
    Failover(failover::Args),
    /// Flood the API server as one user, and fail unless another's small calls stay quick
    Flood(flood::Args),
    /// The node agent beside the kubelet and kube-proxy, on one containerd
    ///
    /// Needs root and the packages in .ci/install.
    Node(node::Args),
    /// How long `flyball plan` takes on a simulated cluster
    Plan(plan::Args),
    /// Hold 5,000 simulated nodes and 150,000 pods, and fail unless the cluster stays healthy
    Scale(scale::Args),
    /// Lopsided clusters at two sizes, to show costs that grow faster than the work
    Shapes(shapes::Args),
}

fn main() -> Result<()> {
    let Cli { programs, comparison, benchmark } = Cli::parse();
    let programs = || programs.or_else(xtask::build_dist_programs);
    let outside_programs = match &benchmark {
        None if !comparison.alone => KUBERNETES.to_vec(),
        Some(Benchmark::Failover(_)) => vec!["etcd"],
        Some(Benchmark::Node(_)) => [KUBERNETES, &["kubelet", "kube-proxy", "kubectl"]].concat(),
        _ => Vec::new(),
    };
    let search_path = tools::search_path(&[tools::install(&outside_programs)?])?;
    #[allow(unsafe_code)]
    // SAFETY: this is still the only thread.
    unsafe {
        std::env::set_var("PATH", search_path)
    };
    match benchmark {
        None => compare::run(&comparison, &programs()?),
        Some(_) if comparison != compare::Args::default() => {
            bail!(
                "--alone, --pods, --percent and --json belong to the comparison; a command's flags follow its name"
            )
        }
        Some(Benchmark::Chart(args)) => compare::chart(&args),
        Some(Benchmark::Failover(args)) => until_stopped(failover::run(&args, &programs()?)),
        Some(Benchmark::Flood(args)) => until_stopped(flood::run(&args, &programs()?)),
        Some(Benchmark::Node(args)) => node::run(&args, &programs()?),
        Some(Benchmark::Plan(args)) => until_stopped(plan::run(&args, &programs()?)),
        Some(Benchmark::Scale(args)) => until_stopped(scale::run(&args, &programs()?)),
        Some(Benchmark::Shapes(args)) => until_stopped(shapes::run(&args, &programs()?)),
    }
}

/// A signal drops the benchmark, which takes its cluster down.
#[tokio::main(flavor = "current_thread")]
async fn until_stopped(benchmark: impl Future<Output = Result<()>>) -> Result<()> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    tokio::select! {
        outcome = benchmark => outcome,
        _ = interrupt.recv() => bail!("interrupted"),
        _ = terminate.recv() => bail!("terminated"),
    }
}
