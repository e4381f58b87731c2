//! One ordinary user floods the API server with each kind of costly request in turn, while another's small
//! reads and writes are timed.

mod kinds;
mod probe;

use std::{
    io::{self, Write},
    path::Path,
    time::Duration,
};

use anyhow::{Result, bail, ensure};
use clap::value_parser;
use flyball_api::kinds::Deployment;
use flyball_client::Kubeconfig;
use flyball_tests::{
    Run,
    raw::{Caller, Protocol, raise_descriptor_limit, target},
};
use serde_json::json;
use tabwriter::{Alignment, TabWriter};

use self::{kinds::Tally, probe::Latencies};
use crate::{
    incidents::IncidentWatch,
    objects::{self, NAMESPACE},
    simulated::{Simulated, all, concurrently, ready_replicas},
};

const PODS_PER_NODE: u32 = 100;

#[derive(clap::Args)]
pub struct Args {
    /// The pods that the flood lists
    #[arg(long, default_value_t = 3000, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pods: u32,
    /// The connections of each flood, half for each protocol
    #[arg(long, default_value_t = 32, value_name = "N", value_parser = value_parser!(u16).range(2..))]
    connections: u16,
    /// How often the small read and the small write are timed in each flood, at 50 a second
    #[arg(long, default_value_t = 300, value_name = "N", value_parser = value_parser!(u16).range(1..))]
    calls: u16,
    /// What the p99 of each must stay under
    #[arg(long, default_value_t = 100, value_name = "MILLISECONDS")]
    max_p99: u64,
}

struct Row {
    kind: &'static str,
    tally: Tally,
    latencies: Latencies,
    resident_mib: f64,
}

pub async fn run(args: &Args, programs: &Path) -> Result<()> {
    raise_descriptor_limit()?;
    // The second controller manager would take over from a leader that cannot renew its Lease.
    let cluster = Simulated::up(programs, 2, args.pods.div_ceil(PODS_PER_NODE)).await?;
    eprintln!("Creating {} pods", args.pods);
    concurrently(objects::deployments(args.pods).map(|it| cluster.create::<Deployment>(it))).await?;
    cluster.await_total("pods Ready", all::<Deployment>(), args.pods, ready_replicas).await?;

    let watch = IncidentWatch::start(cluster.client.separate()).await?;
    let (rows, incidents) = cluster.checking_daemons(watch.during(flood_in_turn(&cluster, args))).await?;

    let max_p99 = Duration::from_millis(args.max_p99);
    let holds = |row: &Row| row.latencies.read.max(row.latencies.write) < max_p99;
    let mut table = TabWriter::new(io::stdout()).padding(3).alignment(Alignment::Right);
    writeln!(table, "\nflood\tserved\trefused\tread, p99\twrite, p99\tAPI server, MiB\t\t")?;
    for row in &rows {
        let Row {
            kind,
            tally: Tally { served, refused },
            latencies: Latencies { read, write },
            resident_mib,
        } = row;
        let (served, refused, verdict) =
            (served.get(), refused.get(), if holds(row) { "ok" } else { "FAILED" });
        writeln!(
            table,
            "{kind}\t{served}\t{refused}\t{read:.1?}\t{write:.1?}\t{resident_mib:.0}\t{verdict}\t"
        )?;
    }
    let (terms, lost) = (incidents.ended_terms, incidents.lost_nodes.len());
    writeln!(table, "\n{terms} Leases changed hands, and {lost} nodes were marked lost")?;
    table.flush()?;
    ensure!(rows.iter().all(holds), "a flood held up another user: the p99 must stay under {max_p99:?}");
    ensure!(terms == 0 && lost == 0, "a flood held up the daemons");
    Ok(())
}

async fn flood_in_turn(cluster: &Simulated, args: &Args) -> Result<Vec<Row>> {
    let (flooder, other) = (editor(cluster, "flooder").await?, editor(cluster, "other").await?);
    kinds::prepare(&flooder).await?;
    probe::prepare(&other).await?;
    let mut rows = Vec::new();
    for (kind, flood) in kinds::all() {
        eprintln!("Flooding: {kind}");
        let tally = Tally::default();
        let measure = async {
            let latencies = probe::time(other.clone(), args.calls).await?;
            let usage = cluster.usage()?;
            anyhow::Ok((latencies, usage.daemons["apiserver-0"].resident_mib))
        };
        let (latencies, resident_mib) = tokio::select! {
            outcome = flood.run(&flooder, args.connections.into(), &tally) => {
                outcome?;
                bail!("the flood of {kind} has ended early");
            }
            measured = measure => measured?,
        };
        rows.push(Row { kind, tally, latencies, resident_mib });
    }
    Ok(rows)
}

/// A new user, who may edit the namespace of the pods.
async fn editor(cluster: &Simulated, name: &str) -> Result<Caller> {
    let binding = json!({
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "edit"},
        "subjects": [{"kind": "User", "name": name}],
    });
    let bind =
        Protocol::Grpc.create(target("rolebindings.rbac.authorization.k8s.io", NAMESPACE, name), binding);
    Caller::new(&cluster.cluster.kubeconfig())?.connect().await?.succeed(&bind).await?;
    cluster.cluster.flyball(&format!("kubeconfig {name} --out {name}")).succeeds();
    Caller::new(&Kubeconfig::load(&cluster.cluster.scratch().join(name))?)
}
