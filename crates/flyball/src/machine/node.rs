//! The node's part of `init` and `join`.

use std::net::SocketAddr;

use anyhow::{Result, anyhow, ensure};
use flyball_api::names;
use ipnet::Ipv4Net;
use tokio::net::lookup_host;

use super::{Environment, Machine};
use crate::launcher::Role;

pub const NAME: &str = "FLYBALL_NODE_NAME";
pub const STATE_DIR: &str = "FLYBALL_STATE_DIR";
const ADDRESS: &str = "FLYBALL_NODE_ADDRESS";

#[derive(clap::Args)]
#[command(next_help_heading = "Node")]
pub struct NodeArgs {
    /// Run no pods on this control plane
    #[arg(long, conflicts_with_all = ["runtime", "pod_range"])]
    pub no_node: bool,

    /// The machine's name in the cluster [default: its host name]
    #[arg(long, value_name = "NAME")]
    node_name: Option<String>,

    /// What runs the pods
    #[arg(long, default_value = "cri", value_parser = ["cri", "process", "simulated"])]
    runtime: String,

    /// The addresses of this node's pods [default: the cluster or the runtime chooses]
    #[arg(long, value_name = "CIDR")]
    pub pod_range: Option<Ipv4Net>,
}

impl NodeArgs {
    pub fn name(&self) -> Result<String> {
        let name = self.node_name.clone().unwrap_or_else(super::host_name);
        match names::dns_subdomain(&name).and(names::label_value(&name)) {
            Ok(()) => Ok(name),
            Err(why) => Err(anyhow!("{name:?} cannot be a node's name: {why}; choose one with --node-name")),
        }
    }

    /// A node with containers takes its address from the route to the API server at `url`. Debian puts a
    /// machine's own name on loopback, which gives it none.
    pub async fn check_route(&self, machine: &Machine, url: &str) -> Result<()> {
        let has_address = machine.environment(Role::NodeAgent)?.get(ADDRESS).is_some();
        if self.no_node || self.runtime != "cri" || has_address {
            return Ok(());
        }
        let addresses = lookup_host(url.trim_start_matches("https://")).await;
        let first = addresses.into_iter().flatten().find(SocketAddr::is_ipv4);
        ensure!(
            first.is_none_or(|address| !address.ip().is_loopback()),
            "{url} is on loopback here, which pods cannot reach; give this machine's address with --advertise"
        );
        Ok(())
    }

    pub fn settings(&self, machine: &Machine) -> Result<Option<(Role, Environment)>> {
        if self.no_node {
            return Ok(None);
        }
        let mut settings = machine.client_settings(Role::NodeAgent);
        settings.set(NAME, self.name()?);
        settings.set("FLYBALL_RUNTIME", &self.runtime);
        settings.set(STATE_DIR, machine.data_in_use(Role::NodeAgent, STATE_DIR)?);
        settings.set_or_clear("FLYBALL_POD_RANGE", self.pod_range.map(|range| range.to_string()));
        Ok(Some((Role::NodeAgent, settings)))
    }
}
