//! Times `flyball plan` from its start to its exit, which includes copying the cluster.

use std::{path::Path, time::Instant};

use anyhow::Result;
use clap::value_parser;
use flyball_api::kinds::Deployment;
use flyball_tests::Run;

use crate::{
    objects,
    report::Figure,
    simulated::{Simulated, all, concurrently, ready_replicas},
};

#[derive(clap::Args)]
pub struct Args {
    /// Simulated nodes, which hold 250 pods each
    #[arg(long, default_value_t = 100, value_name = "N", value_parser = value_parser!(u32).range(2..=5000))]
    nodes: u32,
    /// Pods, in Deployments of 100
    #[arg(long, default_value_t = 5000, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pods: u32,
    /// How often each plan is made
    #[arg(long, default_value_t = 5, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    samples: u32,
}

pub async fn run(args: &Args, programs: &Path) -> Result<()> {
    let cluster = Simulated::up(programs, 1, args.nodes).await?;
    cluster.checking_daemons(measure(&cluster, args)).await?;
    println!("\nTimes are medians, with the least and the most.");
    Ok(())
}

async fn measure(simulated: &Simulated, args: &Args) -> Result<()> {
    let cluster = &simulated.cluster;
    let mut deployments = objects::deployments(args.pods);
    let mut subject = deployments.next().expect("there is at least one pod");
    // Applied, so that the change meets no other manager of its fields.
    cluster.apply(&subject.to_string());
    concurrently(deployments.map(|it| simulated.create::<Deployment>(it))).await?;
    simulated.await_total("pods Ready", all::<Deployment>(), args.pods, ready_replicas).await?;

    objects::template(&mut subject)["containers"][0]["image"] = "registry.example/shop/web:1.5.0".into();
    cluster.write("new-image.json", &subject.to_string());
    for command in ["plan -f new-image.json", "plan --drain node-0"] {
        let time = |_| {
            let began = Instant::now();
            cluster.flyball(command).succeeds();
            began.elapsed()
        };
        println!("flyball {command:<26}{}", Figure::Times((0..args.samples).map(time).collect()));
    }
    Ok(())
}
