mod cri_node;

use std::{
    io,
    net::{IpAddr, Ipv4Addr, UdpSocket},
    path::{Path, PathBuf},
    process::ExitCode,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, ensure};
use clap::{Args, Parser, Subcommand, ValueEnum, value_parser};
use flyball_api::{Uid, names};
use flyball_client::{Client, Kubeconfig, renewal};
use flyball_control_loop::Clock;
use flyball_daemon::{CancellationToken, TelemetryOptions};
use flyball_node_agent::{Agent, Nodes, eviction};
use flyball_node_network::Network;
use flyball_node_volumes::csi::{Csi, LeftMounted};
use flyball_runtime::{Runtime, SimulatedRuntime};
use flyball_runtime_cri::detached;
use flyball_runtime_process::{ProcessRuntime, StateFolder, shim};
use futures::future::OptionFuture;
use http::uri::Authority;
use ipnet::Ipv4Net;
use rustix::process::{Resource, Rlimit, geteuid, getrlimit, setrlimit};

use self::cri_node::CriNode;

const MAX_SIMULATED_NODES: i64 = 5000;

/// Registers a node, and runs the pods that are bound to it. They keep running when the agent stops.
#[derive(Parser)]
#[command(version, args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    telemetry: TelemetryOptions,
}

#[derive(Subcommand)]
enum Command {
    /// End the pods that a stopped agent left running
    StopPods {
        /// That agent's state folder
        #[arg(long, env = "FLYBALL_STATE_DIR", value_name = "DIR")]
        state_dir: PathBuf,
    },
    #[command(name = shim::COMMAND, hide = true)]
    Shim { folder: PathBuf },
    #[command(name = detached::COMMAND, hide = true)]
    CriCall(detached::Call),
}

#[derive(Args)]
struct Options {
    /// How to reach the API server
    #[arg(long, env = "FLYBALL_KUBECONFIG", value_name = "FILE", required = true)]
    kubeconfig: Option<PathBuf>,

    /// What runs the containers
    #[arg(long, env = "FLYBALL_RUNTIME", default_value = "process")]
    runtime: RuntimeName,

    /// The node's name
    #[arg(long, env = "FLYBALL_NODE_NAME", value_name = "NAME", value_parser = node_name, required = true)]
    node_name: Option<String>,

    /// With the simulated runtime: play this many nodes, named NAME-0 and up, and remove those beyond
    #[arg(long, env = "FLYBALL_NODE_COUNT", value_name = "N")]
    #[arg(value_parser = value_parser!(u32).range(..=MAX_SIMULATED_NODES))]
    node_count: Option<u32>,

    /// Where to keep pods' working folders, logs and volumes
    #[arg(long, env = "FLYBALL_STATE_DIR", value_name = "DIR")]
    state_dir: Option<PathBuf>,

    /// The addresses of the node's pods [default: 127.1.0.0/24; simulated: 10.128.0.0/9; cri: as the control plane assigns]
    #[arg(long, env = "FLYBALL_POD_RANGE", value_name = "CIDR")]
    pod_range: Option<Ipv4Net>,

    /// How often the node's Lease is renewed
    #[arg(long, env = "FLYBALL_HEARTBEAT_SECONDS", value_name = "SECONDS", default_value_t = 10)]
    #[arg(value_parser = value_parser!(u16).range(1..))]
    heartbeat_seconds: u16,

    /// With the cri runtime: where other nodes reach this one [default: its address towards the API server]
    #[arg(long, env = "FLYBALL_NODE_ADDRESS", value_name = "IP")]
    node_address: Option<Ipv4Addr>,

    #[command(flatten)]
    cri: cri_node::Options,

    /// Where CSI drivers register and mount [default: /var/lib/kubelet with cri, otherwise no drivers]
    #[arg(long, env = "FLYBALL_KUBELET_DIR", value_name = "DIR")]
    kubelet_dir: Option<PathBuf>,

    #[command(flatten)]
    eviction: eviction::Options,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum RuntimeName {
    /// Each container's command runs as a process of the host
    Process,
    /// Real containers, on containerd
    Cri,
    /// Nothing runs
    Simulated,
}

fn main() -> ExitCode {
    let Cli { command, options, telemetry } = flyball_daemon::manual::parse();
    match command {
        Some(Command::Shim { folder }) => shim::run(folder).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS),
        Some(Command::CriCall(call)) => call.run().map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS),
        Some(Command::StopPods { state_dir }) => flyball_daemon::run(&telemetry, |_| stop_pods(&state_dir)),
        None => flyball_daemon::run(&telemetry, |shutdown| serve(options, shutdown)),
    }
}

async fn serve(options: Options, shutdown: CancellationToken) -> anyhow::Result<()> {
    let required = options.kubeconfig.as_ref().zip(options.node_name.as_ref());
    let (kubeconfig, name) = required.expect("only a subcommand lifts the need for these flags");
    let (file, kubeconfig) = (kubeconfig.clone(), Kubeconfig::load(kubeconfig)?);
    tokio::spawn(renewal::keep_renewed(file));
    let server = kubeconfig.server.parse::<http::Uri>()?.into_parts().authority;
    let Some((runtime, network)) =
        shutdown.run_until_cancelled(options.runtime(name, server.as_ref())).await.transpose()?
    else {
        return Ok(());
    };
    let agent = Agent {
        client: Client::new(&kubeconfig)?,
        csi: Csi::open(name.into(), options.kubelet_dir.as_deref(), runtime.machine())?.map(Arc::new),
        eviction: options.eviction.clone(),
        clock: Clock::System,
        nodes: Nodes { name: name.into(), count: options.node_count },
        heartbeat: Duration::from_secs(options.heartbeat_seconds.into()),
        api_server: server.clone().filter(|_| !runtime.machine().isolates),
        runtime,
        network: network.clone(),
    };
    let network = network.zip(server).map(|(it, server)| it.run(agent.client.clone(), server));
    tokio::select! {
        Some(Err(error)) = OptionFuture::from(network) => Err(error),
        outcome = agent.run(flyball_daemon::ready) => outcome,
        () = shutdown.cancelled() => Ok(()),
    }
}

async fn stop_pods(state: &Path) -> anyhow::Result<()> {
    if let Some(node) = CriNode::read(state)? {
        let (runtime, network) = node.open(state).await?;
        stop_in_order(state, async |is_selected| runtime.stop_pods(is_selected).await).await?;
        runtime.tear_down()?;
        network.tear_down().await?;
        CriNode::remove(state)?;
    } else if state.exists() {
        let folder = StateFolder::lock(state)?;
        stop_in_order(state, async |is_selected| folder.stop_pods(is_selected).await).await?;
    }
    Ok(())
}

/// CSI drivers run in pods too. So the pods that have CSI volumes stop first, and the rest after the unmounting.
async fn stop_in_order(
    state: &Path,
    stop: impl AsyncFn(&dyn Fn(&Uid) -> bool) -> io::Result<()>,
) -> anyhow::Result<()> {
    if let Some(volumes) = LeftMounted::find(&state.canonicalize()?)? {
        stop(&|pod| volumes.is_used_by(pod)).await?;
        volumes.unmount().await?;
    }
    Ok(stop(&|_| true).await?)
}

/// A runtime, and the network of its pods if they have one of their own.
type RuntimeAndNetwork = (Arc<dyn Runtime>, Option<Arc<Network>>);

impl Options {
    async fn runtime(&self, node: &str, server: Option<&Authority>) -> anyhow::Result<RuntimeAndNetwork> {
        let pod_range = |default: &str| self.pod_range.map_or_else(|| default.parse(), Ok);
        if self.runtime == RuntimeName::Simulated {
            return Ok((Arc::new(SimulatedRuntime::new(pod_range("10.128.0.0/9")?, Clock::System)?), None));
        }
        ensure!(self.node_count.is_none(), "--node-count needs --runtime simulated");
        let state = self.state_dir.as_ref().context("this runtime needs --state-dir")?;
        // Each proxied connection takes two descriptors.
        let limit = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })?;
        if self.runtime == RuntimeName::Cri {
            ensure!(geteuid().is_root(), "--runtime cri needs root");
            let address = self.node_address.or_else(|| address_towards(server?));
            let address = address.context("cannot tell the node's address: give --node-address")?.into();
            let node =
                CriNode { options: self.cri.clone(), node: node.into(), address, pod_range: self.pod_range };
            let (runtime, network) = node.open(state).await?;
            return Ok((Arc::new(runtime), Some(network)));
        }
        // This path still leads to the running binary after an upgrade has replaced its file.
        Ok((
            Arc::new(ProcessRuntime::open(state, pod_range("127.1.0.0/24")?, "/proc/self/exe".into())?),
            None,
        ))
    }
}

/// Connecting a UDP socket chooses a route and sends nothing.
fn address_towards(server: &Authority) -> Option<Ipv4Addr> {
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).ok()?;
    socket.connect((server.host(), server.port_u16().unwrap_or(443))).ok()?;
    match socket.local_addr().ok()?.ip() {
        IpAddr::V4(address) if !address.is_loopback() => Some(address),
        _ => None,
    }
}

/// The name is also the value of the label `kubernetes.io/hostname`.
fn node_name(name: &str) -> Result<String, &'static str> {
    names::dns_subdomain(name).and(names::label_value(name)).map(|()| name.into())
}
