//! Clusters that are large in one direction. Each is built at a quarter of its size and in full, so a cost
//! for each item that stays the same is linear, and one that grows fourfold is quadratic.

mod phases;

use std::{
    io::{self, Write},
    path::Path,
};

use anyhow::Result;
use clap::{ValueEnum, value_parser};
use tabwriter::{Alignment, TabWriter};

use self::phases::{Phase, ShapeRun};
use crate::simulated::Simulated;

const GROWTH: u32 = 4;
/// How many single changes are made to a shape once it is built.
const STEPS: u32 = 200;

#[derive(clap::Args)]
pub struct Args {
    /// If none is named, all of them
    shape: Option<Shape>,
    /// Build the shapes at this share of their size
    #[arg(long, default_value_t = 100, value_name = "N", value_parser = value_parser!(u32).range(1..=100))]
    percent: u32,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Shape {
    /// One ReplicaSet of 10,000 pods
    ReplicaSet,
    /// 5,000 Deployments in one namespace
    Deployments,
    /// A Service with 5,000 endpoints
    Service,
    /// Pods that refuse to share a node, on 1,000 nodes
    AntiAffinity,
    /// 5,000 pods that fit nowhere, while others come and go, until nodes arrive
    Unschedulable,
}

pub async fn run(args: &Args, programs: &Path) -> Result<()> {
    let shapes = args.shape.as_ref().map_or(Shape::value_variants(), std::slice::from_ref);
    for &shape in shapes {
        let (full, steps) = (shape.size() * args.percent / 100, STEPS * args.percent / 100);
        let mut runs = [(full / GROWTH, Vec::new()), (full, Vec::new())];
        for (size, measured) in &mut runs {
            eprintln!("{shape:?} at {size}");
            let cluster = Simulated::up(programs, 1, shape.nodes(*size, full)).await?;
            let mut run = ShapeRun { cluster: &cluster, size: *size, steps, phases: measured };
            cluster.checking_daemons(shape.build(&mut run)).await?;
        }
        print(shape, &runs)?;
    }
    println!(
        "A daemon's figure is µs of CPU for each item. A growth of 1 is linear, and {GROWTH} is quadratic."
    );
    Ok(())
}

impl Shape {
    fn size(self) -> u32 {
        match self {
            Self::ReplicaSet => 10_000,
            Self::Deployments | Self::Service | Self::Unschedulable => 5000,
            Self::AntiAffinity => 1000,
        }
    }

    /// Where nodes are not the subject, both sizes get as many.
    fn nodes(self, size: u32, full: u32) -> u32 {
        match self {
            Self::ReplicaSet | Self::Deployments | Self::Service => full.div_ceil(50),
            Self::AntiAffinity => size,
            Self::Unschedulable => phases::FULL_NODES,
        }
    }

    async fn build(self, run: &mut ShapeRun<'_>) -> Result<()> {
        match self {
            Self::ReplicaSet => run.replica_set().await,
            Self::Deployments => run.deployments().await,
            Self::Service => run.service().await,
            Self::AntiAffinity => run.anti_affinity().await,
            Self::Unschedulable => run.unschedulable().await,
        }
    }
}

fn print(shape: Shape, [(small, before), (large, after)]: &[(u32, Vec<Phase>); 2]) -> io::Result<()> {
    let mut table = TabWriter::new(io::stdout()).padding(3).alignment(Alignment::Right);
    let daemons = after.first().into_iter().flat_map(|phase| phase.cost.cpu.keys());
    let daemons: String = daemons.map(|daemon| format!("{daemon}\t")).collect();
    writeln!(table, "{shape:?}\tsize\titems\tseconds\t{daemons}")?;
    for (before, after) in before.iter().zip(after) {
        for (title, size, phase) in [(before.name, small, before), ("", large, after)] {
            let cells: String = phase.micros_per_item().map(|micros| format!("{micros:.0}\t")).collect();
            writeln!(
                table,
                "{title}\t{size}\t{}\t{:.2}\t{cells}",
                phase.items,
                phase.cost.time.as_secs_f64()
            )?;
        }
        let pairs = before.micros_per_item().zip(after.micros_per_item());
        let cells: String = pairs.map(|(before, after)| format!("{:.1}×\t", after / before)).collect();
        writeln!(table, "\tgrowth\t\t\t{cells}")?;
    }
    writeln!(table)?;
    table.flush()
}
