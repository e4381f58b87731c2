//! The settings of a node that runs real containers. They are kept in the state folder, as `cri.json`, so that
//! `stop-pods` can find the pods and the network again.

use std::{fs, io, net::IpAddr, path::Path, sync::Arc};

use anyhow::Context;
use flyball_api::SmolStr;
use flyball_files as files;
use flyball_node_network::Network;
use flyball_runtime_cri::{CriRuntime, NodeConfig};
use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

const FILE: &str = "cri.json";

#[derive(Clone, clap::Args, Serialize, Deserialize)]
#[command(next_help_heading = "With --runtime cri")]
#[group(id = "cri-node")]
pub struct Options {
    #[command(flatten)]
    #[serde(flatten)]
    runtime: flyball_runtime_cri::Options,
    #[command(flatten)]
    network: flyball_node_network::Options,
}

#[derive(Serialize, Deserialize)]
pub struct CriNode {
    pub options: Options,
    pub node: SmolStr,
    pub address: IpAddr,
    pub pod_range: Option<Ipv4Net>,
}

impl CriNode {
    /// The settings of the last agent that used the folder, if that ran real containers.
    pub fn read(state: &Path) -> anyhow::Result<Option<Self>> {
        let file = state.join(FILE);
        let read = files::ignore_error(io::ErrorKind::NotFound, files::read_json(&file));
        read.with_context(|| format!("cannot read {}", file.display()))
    }

    pub fn remove(state: &Path) -> io::Result<()> {
        fs::remove_file(state.join(FILE))
    }

    /// Locks the state folder, and records these settings in it.
    pub async fn open(&self, state: &Path) -> anyhow::Result<(CriRuntime, Arc<Network>)> {
        let node = NodeConfig { name: self.node.clone(), address: self.address, pod_range: self.pod_range };
        let runtime = CriRuntime::open(state, &self.options.runtime, node).await?;
        let state = state.canonicalize()?;
        let network = Network::new(self.options.network.clone(), self.node.clone(), self.address, &state)?;
        files::write_json(&state.join(FILE), self)?;
        Ok((runtime, network))
    }
}
