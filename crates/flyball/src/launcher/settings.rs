//! What a cluster should look like: the settings saved in its folder, overridden by the flags of `up`.

use std::fmt;

use anyhow::{Result, bail, ensure};
use clap::{ValueEnum, value_parser};
use serde::{Deserialize, Serialize};

use super::{
    daemon::{Daemon, Role},
    etcd::{self, MAX_API_SERVERS, Ports},
    network::Network,
};

/// Each takes a /24 from the lower half of the cluster's /16.
const MAX_PROCESS_NODES: u16 = 128;
const MAX_SIMULATED_NODES: u16 = 5000;
const STORE_CHANGE_HINT: &str =
    "To change the store, take a `flyball backup` and restore it into another --dir";

#[derive(Default, PartialEq, clap::Args)]
pub struct Overrides {
    /// The loopback port for HTTPS and gRPC; 0 picks a free one [default: 6443]
    #[arg(long)]
    port: Option<u16>,

    /// How many nodes [default: 2; with cri, 1]
    #[arg(long, value_name = "N")]
    pub(super) nodes: Option<u16>,

    /// How many controller managers, of which one leads [default: 2]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(..=16))]
    managers: Option<u16>,

    /// How many schedulers, of which one leads [default: 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(..=16))]
    schedulers: Option<u16>,

    /// How many API servers; more than one need --store etcd [default: 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=i64::from(MAX_API_SERVERS)))]
    apiservers: Option<u16>,

    /// What runs the pods [default: process]
    #[arg(long)]
    pub(super) runtime: Option<Runtime>,

    /// What holds the data [default: sled]
    #[arg(long)]
    store: Option<StoreKind>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Runtime {
    /// Each container's command, as a process of this machine
    Process,
    /// Real containers, on a containerd of its own. Needs root
    Cri,
    /// Nothing: one agent plays all the nodes
    Simulated,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum StoreKind {
    /// A database in the folder, under one API server
    Sled,
    /// Three members, from `etcd` on PATH
    Etcd,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Store {
    Sled,
    Etcd { ports: Ports, apiservers: u16 },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    /// With 0, the port last used if it is free, and otherwise any.
    pub port: u16,
    pub nodes: u16,
    /// How many nodes may have registered. More than `nodes` only while an `up` is unfinished.
    #[serde(rename = "most_nodes")]
    pub max_registered_nodes: u16,
    pub managers: u16,
    pub schedulers: u16,
    pub runtime: Runtime,
    pub store: Store,
    pub network: Network,
}

impl Overrides {
    pub fn resolve(&self, saved: Option<&Settings>) -> Result<Settings> {
        let base = saved.cloned().unwrap_or_else(|| Settings {
            port: 6443,
            nodes: if self.runtime == Some(Runtime::Cri) { 1 } else { 2 },
            max_registered_nodes: 0,
            managers: 2,
            schedulers: 1,
            runtime: self.runtime.unwrap_or(Runtime::Process),
            store: Store::Sled,
            network: Network::random(),
        });
        let store = self.resolve_store(saved.map(|settings| settings.store))?;
        ensure!(
            self.runtime.is_none_or(|runtime| runtime == base.runtime),
            "this cluster has the {} runtime, which cannot change; choose another --dir",
            base.runtime
        );
        let nodes = self.nodes.unwrap_or(base.nodes);
        ensure!(
            base.runtime != Runtime::Process || nodes <= MAX_PROCESS_NODES,
            "the process runtime has addresses for {MAX_PROCESS_NODES} nodes; use --runtime simulated for more"
        );
        ensure!(base.runtime != Runtime::Cri || nodes <= 1, "with the cri runtime, a machine is one node");
        ensure!(nodes <= MAX_SIMULATED_NODES, "a cluster has at most {MAX_SIMULATED_NODES} nodes");
        Ok(Settings {
            port: self.port.unwrap_or(base.port),
            nodes,
            max_registered_nodes: base.max_registered_nodes.max(nodes),
            managers: self.managers.unwrap_or(base.managers),
            schedulers: self.schedulers.unwrap_or(base.schedulers),
            store,
            ..base
        })
    }

    fn resolve_store(&self, saved: Option<Store>) -> Result<Store> {
        let store = match (saved, self.store) {
            (None, Some(StoreKind::Etcd)) => Store::Etcd { ports: Ports::free()?, apiservers: 1 },
            (Some(Store::Sled), Some(StoreKind::Etcd)) => {
                bail!("this cluster is on sled. {STORE_CHANGE_HINT}")
            }
            (Some(Store::Etcd { .. }), Some(StoreKind::Sled)) => {
                bail!("this cluster is on etcd. {STORE_CHANGE_HINT}")
            }
            _ => saved.unwrap_or(Store::Sled),
        };
        match (store, self.apiservers) {
            (Store::Sled, Some(2..)) => bail!("sled allows exactly one API server; more need --store etcd"),
            (Store::Etcd { ports, .. }, Some(apiservers)) => Ok(Store::Etcd { ports, apiservers }),
            _ => Ok(store),
        }
    }
}

impl Settings {
    /// The ports of the API servers after the first.
    pub fn other_ports(&self) -> Vec<u16> {
        match self.store {
            Store::Sled => Vec::new(),
            Store::Etcd { ports, apiservers } => {
                (1..apiservers).map(|index| ports.api_server(index)).collect()
            }
        }
    }

    pub fn daemons(&self) -> impl Iterator<Item = Daemon> + use<> {
        let agents = match self.runtime {
            Runtime::Process | Runtime::Cri => self.nodes,
            Runtime::Simulated => self.nodes.min(1),
        };
        let (members, apiservers) = match self.store {
            Store::Sled => (0, 1),
            Store::Etcd { apiservers, .. } => (etcd::MEMBERS, apiservers),
        };
        let counts = [
            (Role::Etcd, members),
            (Role::ApiServer, apiservers),
            (Role::ControllerManager, self.managers),
            (Role::Scheduler, self.schedulers),
            (Role::NodeAgent, agents),
            (Role::Containerd, (self.runtime == Runtime::Cri).into()),
        ];
        counts.into_iter().flat_map(|(role, count)| (0..count).map(move |index| Daemon { role, index }))
    }
}

impl fmt::Display for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Process => "process",
            Self::Cri => "cri",
            Self::Simulated => "simulated",
        })
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;

    #[test]
    fn flags_override_the_saved_settings() {
        let overrides =
            Overrides { nodes: Some(500), runtime: Some(Runtime::Simulated), ..Overrides::default() };
        let first = overrides.resolve(None).unwrap();
        let daemons = "apiserver-0 controller-manager-0 controller-manager-1 scheduler-0 node-agent-0";
        assert_eq!(first.daemons().join(" "), daemons);
        let second = Overrides { nodes: Some(3), ..Overrides::default() }.resolve(Some(&first)).unwrap();
        assert_eq!(second, Settings { nodes: 3, max_registered_nodes: 500, ..first });
    }

    #[test]
    fn what_cannot_work_is_refused() {
        let saved = Overrides::default().resolve(None).unwrap();
        for (overrides, cause) in [
            (Overrides { apiservers: Some(2), ..Overrides::default() }, "one API server"),
            (Overrides { store: Some(StoreKind::Etcd), ..Overrides::default() }, "is on sled"),
            (Overrides { nodes: Some(129), ..Overrides::default() }, "128 nodes"),
            (Overrides { runtime: Some(Runtime::Simulated), ..Overrides::default() }, "cannot change"),
        ] {
            assert!(overrides.resolve(Some(&saved)).unwrap_err().to_string().contains(cause));
        }
        let overrides =
            Overrides { nodes: Some(5001), runtime: Some(Runtime::Simulated), ..Overrides::default() };
        assert!(overrides.resolve(None).unwrap_err().to_string().contains("at most 5000 nodes"));
    }
}
