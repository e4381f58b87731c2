//! Kubernetes' published limit on one machine: a cluster grows to it, idles, and is then checked.

mod calls;

use std::{
    io::{self, Write},
    path::Path,
    time::Duration,
};

use anyhow::{Result, ensure};
use clap::value_parser;
use flyball_api::kinds::Deployment;
use tabwriter::{Alignment, TabWriter};

use self::calls::Latency;
use crate::{
    incidents::{IncidentWatch, Incidents},
    objects,
    simulated::{Simulated, all, concurrently, ready_replicas},
    usage::{Cost, Process, Usage},
};

const MAX_MIB: f64 = 3.0 * 1024.0;

#[derive(clap::Args)]
pub struct Args {
    /// Simulated nodes, which hold 250 pods each
    #[arg(long, default_value_t = 5000, value_name = "N", value_parser = value_parser!(u32).range(1..=5000))]
    nodes: u32,
    /// Pods, in Deployments of 100 that are all posted at once
    #[arg(long, default_value_t = 150_000, value_name = "N")]
    pods: u32,
    /// Replicas of the controller manager, whose memory all counts
    #[arg(long, default_value_t = 2, value_name = "N", value_parser = value_parser!(u16).range(1..))]
    managers: u16,
    /// The pause before calls are timed. A silent node is marked lost after 50
    #[arg(long, default_value_t = 60, value_name = "SECONDS")]
    settle: u16,
    /// How often each of the four calls is timed, at 50 a second
    #[arg(long, default_value_t = 1000, value_name = "N", value_parser = value_parser!(u16).range(1..))]
    calls: u16,
    /// What each call's p99 must stay under
    #[arg(long, default_value_t = 100, value_name = "MILLISECONDS")]
    max_p99: u64,
}

struct Findings {
    phases: Vec<(&'static str, Cost)>,
    latencies: Vec<Latency>,
    ready_pods: u64,
    settled: Usage,
}

pub async fn run(args: &Args, programs: &Path) -> Result<()> {
    let cluster = Simulated::up(programs, args.managers, 0).await?;
    let watch = IncidentWatch::start(cluster.client.separate()).await?;
    let (findings, incidents) = cluster.checking_daemons(watch.during(exercise(&cluster, args))).await?;
    print_costs(&findings)?;
    let verdicts = judge(args, &findings, &incidents);
    for (holds, finding) in &verdicts {
        println!("{}  {finding}", if *holds { "ok    " } else { "FAILED" });
    }
    ensure!(verdicts.iter().all(|(holds, _)| *holds), "the cluster does not hold at this scale");
    Ok(())
}

async fn exercise(cluster: &Simulated, args: &Args) -> Result<Findings> {
    let (mut phases, mut last) = (Vec::new(), cluster.usage()?);
    let mut finish = |phase| -> Result<()> {
        let now = cluster.usage()?;
        phases.push((phase, now.since(&last)));
        last = now;
        Ok(())
    };

    eprintln!("Registering {} nodes", args.nodes);
    cluster.grow_to(args.nodes).await?;
    finish("nodes")?;

    eprintln!("Creating {} pods", args.pods);
    concurrently(objects::deployments(args.pods).map(|it| cluster.create::<Deployment>(it))).await?;
    cluster.await_total("pods Ready", all::<Deployment>(), args.pods, ready_replicas).await?;
    finish("pods")?;

    eprintln!("Idling for {} s", args.settle);
    tokio::time::sleep(Duration::from_secs(args.settle.into())).await;
    finish("idle")?;

    eprintln!("Timing calls");
    let latencies = calls::time(cluster, args.calls).await?;
    finish("calls")?;

    let ready_pods = cluster.total(all::<Deployment>(), ready_replicas).await?;
    Ok(Findings { phases, latencies, ready_pods, settled: last })
}

fn print_costs(Findings { phases, settled, .. }: &Findings) -> io::Result<()> {
    let mut table = TabWriter::new(io::stdout()).padding(3).alignment(Alignment::Right);
    let row = |cell: &dyn Fn(&Cost) -> Option<Duration>| -> String {
        phases
            .iter()
            .map(|(_, cost)| format!("{:.1}\t", cell(cost).unwrap_or_default().as_secs_f64()))
            .collect()
    };
    let headings: String = phases.iter().map(|(phase, _)| format!("{phase}, s\t")).collect();
    writeln!(table, "\n\t{headings}peak, MiB\tsettled, MiB\t")?;
    writeln!(table, "time\t{}\t\t", row(&|cost| Some(cost.time)))?;
    for (name, Process { peak_mib, resident_mib, .. }) in &settled.daemons {
        let cpu = row(&|cost| cost.cpu.get(name).copied());
        writeln!(table, "CPU of {name}\t{cpu}{peak_mib:.0}\t{resident_mib:.0}\t")?;
    }
    writeln!(table, "CPU of this driver\t{}\t\t\n", row(&|cost| Some(cost.driver)))?;
    table.flush()
}

/// Each finding, and whether it is as it should be.
fn judge(args: &Args, findings: &Findings, incidents: &Incidents) -> Vec<(bool, String)> {
    let (ready, nodes) = (findings.ready_pods, incidents.ready_nodes.len());
    let (lost, terms) = (incidents.lost_nodes.len(), incidents.ended_terms);
    let mut verdicts = vec![
        (ready == u64::from(args.pods), format!("{ready} of {} pods are Ready", args.pods)),
        (nodes == args.nodes as usize, format!("{nodes} of {} nodes are Ready", args.nodes)),
        (lost == 0, format!("{lost} nodes were ever marked lost")),
        (terms == 0, format!("{terms} leaders' terms ended")),
    ];
    let max_p99 = Duration::from_millis(args.max_p99);
    verdicts.extend(
        findings.latencies.iter().map(|it| (it.p99 < max_p99, format!("{it} (p99 under {max_p99:?})"))),
    );

    let control_plane =
        || findings.settled.daemons.iter().filter(|(name, _)| !name.starts_with("node-agent"));
    let peak: f64 = control_plane().map(|(_, daemon)| daemon.peak_mib).sum();
    let settled: f64 = control_plane().map(|(_, daemon)| daemon.resident_mib).sum();
    let memory = format!("the control plane took {peak:.0} MiB at its peaks and {settled:.0} MiB settled");
    verdicts.push((peak < MAX_MIB, format!("{memory} (under {MAX_MIB} MiB)")));
    verdicts
}
