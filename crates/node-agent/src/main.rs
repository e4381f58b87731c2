use std::{path::PathBuf, process::ExitCode, sync::Arc, time::Duration};

use anyhow::{Context, ensure};
use clap::{Args, Parser, Subcommand, ValueEnum, value_parser};
use flyball_api::names;
use flyball_client::{Client, Kubeconfig};
use flyball_control_loop::Clock;
use flyball_daemon::{CancellationToken, LogOptions};
use flyball_node_agent::{
    Agent, Nodes,
    runtime::{
        ProcessRuntime, Runtime, SimulatedRuntime,
        process::{self, shim},
    },
};
use ipnet::Ipv4Net;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

const MOST_SIMULATED_NODES: i64 = 5000;

/// Registers a node, and runs the pods that are bound to it. They keep running when the agent stops.
#[derive(Parser)]
#[command(version, args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    log: LogOptions,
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
    #[arg(value_parser = value_parser!(u32).range(..=MOST_SIMULATED_NODES))]
    node_count: Option<u32>,

    /// Where the process runtime keeps pods' working folders, logs and volumes
    #[arg(long, env = "FLYBALL_STATE_DIR", value_name = "DIR")]
    state_dir: Option<PathBuf>,

    /// The node's address, then its pods' [default: 127.1.0.0/24; simulated: 10.128.0.0/9]
    #[arg(long, env = "FLYBALL_POD_RANGE", value_name = "CIDR")]
    pod_range: Option<Ipv4Net>,

    /// How often the node's Lease is renewed
    #[arg(long, env = "FLYBALL_HEARTBEAT_SECONDS", value_name = "SECONDS", default_value_t = 10)]
    #[arg(value_parser = value_parser!(u16).range(1..))]
    heartbeat_seconds: u16,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum RuntimeName {
    /// Each container's command runs as a process of the host
    Process,
    /// Nothing runs
    Simulated,
}

fn main() -> ExitCode {
    let Cli { command, options, log } = Cli::parse();
    match command {
        Some(Command::Shim { folder }) => shim::run(folder).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS),
        Some(Command::StopPods { state_dir }) => {
            flyball_daemon::run(&log, |_| process::stop_pods(&state_dir))
        }
        None => flyball_daemon::run(&log, |shutdown| serve(options, shutdown)),
    }
}

async fn serve(options: Options, shutdown: CancellationToken) -> anyhow::Result<()> {
    let required = options.kubeconfig.as_ref().zip(options.node_name.as_ref());
    let (kubeconfig, name) = required.expect("only a subcommand lifts the need for these flags");
    let kubeconfig = Kubeconfig::load(kubeconfig)?;
    let agent = Agent {
        client: Client::new(&kubeconfig)?,
        runtime: options.runtime()?,
        clock: Clock::System,
        nodes: Nodes { name: name.into(), count: options.node_count },
        heartbeat: Duration::from_secs(options.heartbeat_seconds.into()),
        api_server: kubeconfig.server.parse::<http::Uri>()?.into_parts().authority,
    };
    shutdown.run_until_cancelled(agent.run(flyball_daemon::ready)).await.unwrap_or(Ok(()))
}

impl Options {
    fn runtime(&self) -> anyhow::Result<Arc<dyn Runtime>> {
        let pod_range = |default: &str| self.pod_range.map_or_else(|| default.parse(), Ok);
        if self.runtime == RuntimeName::Simulated {
            return Ok(Arc::new(SimulatedRuntime::new(pod_range("10.128.0.0/9")?, Clock::System)?));
        }
        ensure!(self.node_count.is_none(), "--node-count needs --runtime simulated");
        let state = self.state_dir.as_ref().context("--runtime process needs --state-dir")?;
        // Each proxied connection takes two descriptors.
        let limit = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })?;
        // This path still leads to the running binary after an upgrade has replaced its file.
        Ok(Arc::new(ProcessRuntime::open(state, pod_range("127.1.0.0/24")?, "/proc/self/exe".into())?))
    }
}

/// The name is also the value of the label `kubernetes.io/hostname`.
fn node_name(name: &str) -> Result<String, &'static str> {
    names::dns_subdomain(name).and(names::label_value(name)).map(|()| name.into())
}
