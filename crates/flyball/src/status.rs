//! `flyball status`: the daemons of a local cluster, the leaders and the nodes. It fails if a daemon
//! is stopped or the API server does not answer.

use std::{iter, time::Duration};

use anyhow::{Context, Result, ensure};
use flyball_api::{
    Kind, ObjectKey,
    kinds::{Lease, Node},
    proto::Selection,
    well_known::{leases, namespaces},
};
use flyball_client::Client;

use crate::{
    connection::{ClusterArgs, connection_error},
    launcher::{Folder, Process},
    terminal,
};

const LEASES: [&str; 2] = [leases::CONTROLLER_MANAGER, leases::SCHEDULER];
const TIMEOUT: Duration = Duration::from_secs(20);

#[derive(clap::Args)]
pub struct Status {
    #[command(flatten)]
    cluster: ClusterArgs,
}

impl Status {
    pub async fn run(self) -> Result<()> {
        let path = self.cluster.kubeconfig()?;
        let config = self.cluster.load(&path)?;
        let stopped = show_daemons(&Folder::at(&path.with_file_name("."))?).await?;
        let client = Client::new(&config)?;
        let answer = tokio::time::timeout(TIMEOUT, describe_cluster(&client)).await;
        terminal::print(&answer.context("no answer").flatten().with_context(|| connection_error(&config))?)?;
        ensure!(
            stopped.is_empty(),
            "not running: {}; `flyball up` starts what is missing",
            stopped.join(", ")
        );
        Ok(())
    }
}

/// Returns the names of those that are stopped.
async fn show_daemons(folder: &Folder) -> Result<Vec<String>> {
    let Some(settings) = folder.settings()? else { return Ok(Vec::new()) };
    let (mut rows, mut stopped) = (vec![row(["DAEMON", "STATE", "PID"])], Vec::new());
    for daemon in settings.daemons() {
        let name = daemon.to_string();
        match Process::find(folder, daemon).await? {
            Some(process) => rows.push(row([&name, "running", &process.to_string()])),
            None => {
                rows.push(row([&name, "stopped"]));
                stopped.push(name);
            }
        }
    }
    terminal::print(&(terminal::table(rows)? + "\n"))?;
    Ok(stopped)
}

async fn describe_cluster(client: &Client) -> Result<String> {
    let mut leaders = vec![row(["LEASE", "LEADER"])];
    for name in LEASES {
        let lease = client.find::<Lease>(&ObjectKey::new(namespaces::SYSTEM, name)).await?;
        let holder = lease.and_then(|lease| lease.spec.holder_identity).filter(|holder| !holder.is_empty());
        leaders.push(row([name, holder.as_deref().unwrap_or("<none>")]));
    }
    let nodes = client.list_all(Selection::all(Node::resource())).await?;
    let nodes = nodes.iter().map(flyball_client::decode).collect::<Result<Vec<Node>, _>>()?;
    let nodes = nodes
        .iter()
        .map(|node| row([&node.metadata.name, if node.is_ready() { "Ready" } else { "NotReady" }]));
    let nodes = iter::once(row(["NODE", "STATE"])).chain(nodes);
    Ok(terminal::table(leaders)? + "\n" + &terminal::table(nodes)?)
}

fn row<const N: usize>(cells: [&str; N]) -> Vec<String> {
    cells.map(String::from).into()
}
