//! A node's network. [`Network`] serves real containers: it connects the pods, routes Services in nftables and
//! answers cluster DNS. [`proxy`] serves Services in user space, for pods that are processes of the host.
//!
//! ```text
//! watch ─ NetworkSync ─┬─ service routes ─ rules ─ nft, then conntrack
//!                      ├─ the DNS zone
//!                      ├─ peers ─ routes to their pods, beside the CNI configuration
//!                      └─ ranking ─ virtual addresses, by ARP
//! ```
//!
//! The kernel carries the traffic, and everything is left in place when the agent stops. Only DNS and
//! the relay to the API server need a running agent. No runtime calls this crate: the agent asks it for a pod's
//! DNS settings, which also waits until the network can take the pod.

mod api_relay;
mod arp;
mod cni;
mod connections;
mod conntrack;
mod dns;
mod links;
mod netfilter;
mod nft;
mod peers;
pub mod proxy;
mod ranking;
mod rules;
mod service;
mod service_routes;
mod sync;
mod virtual_addresses;

use std::{
    convert::Infallible,
    io,
    net::{IpAddr, Ipv4Addr},
    os::fd::OwnedFd,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, anyhow, bail, ensure};
use flyball_api::{
    SmolStr, names,
    services::{DNS_PORT, RELAY_PORT},
};
use flyball_client::Client;
use flyball_node::pod::Pod;
use flyball_runtime::DnsConfig;
use http::uri::Authority;
use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};
use tokio::{
    io::unix::AsyncFd,
    net::{TcpListener, UdpSocket},
    sync::watch,
    task::JoinSet,
    time::timeout,
};

use self::{dns::ResolvConf, links::Links, sync::NetworkSync};

/// How long a pod waits for the network before it is told what is missing.
const READY_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, clap::Args, Serialize, Deserialize)]
#[group(id = "network")]
pub struct Options {
    /// What connects the pods
    #[arg(long, env = "FLYBALL_POD_NETWORK", default_value = "builtin", value_name = "WHICH")]
    pod_network: PodNetwork,

    /// The folder in which the container runtime looks for its CNI configuration
    #[arg(long, env = "FLYBALL_CNI_CONF_DIR", default_value = "/etc/cni/net.d", value_name = "DIR")]
    cni_conf_dir: PathBuf,

    /// With an external pod network: the range that holds this node's pods [default: its spec.podCIDR]
    #[arg(long, env = "FLYBALL_POD_SOURCES", value_name = "CIDR")]
    pod_sources: Option<Ipv4Net>,

    /// The domain of the cluster's own names
    #[arg(long, env = "FLYBALL_CLUSTER_DOMAIN", default_value = "cluster.local", value_name = "DOMAIN")]
    #[arg(value_parser = |domain: &str| names::dns_subdomain(domain).map(|()| domain.to_owned()))]
    cluster_domain: String,

    /// A DNS server for pods to use in place of the agent's
    #[arg(long, env = "FLYBALL_CLUSTER_DNS", value_name = "IP")]
    cluster_dns: Option<Ipv4Addr>,

    /// The servers that other names are forwarded to, and the settings of `dnsPolicy: Default`
    #[arg(long, env = "FLYBALL_RESOLV_CONF", default_value = "/etc/resolv.conf", value_name = "FILE")]
    resolv_conf: PathBuf,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum, Serialize, Deserialize)]
enum PodNetwork {
    /// A bridge on each node, and routes between the nodes
    Builtin,
    /// A CNI plugin that you install
    External,
}

/// The node whose network this is.
struct Host {
    name: SmolStr,
    address: Ipv4Addr,
    /// Holds the record of which pod has which address.
    state: PathBuf,
}

pub struct Network {
    options: Options,
    host: Host,
    /// What pods need to start, or why none can yet.
    readiness: watch::Sender<Result<Readiness, String>>,
}

#[derive(Clone, Copy, PartialEq)]
struct Readiness {
    pods: Ipv4Net,
    name_server: Ipv4Addr,
}

impl Network {
    pub fn new(options: Options, node: SmolStr, address: IpAddr, state: &Path) -> anyhow::Result<Arc<Self>> {
        let IpAddr::V4(address) = address else { bail!("the node's address {address} is not IPv4") };
        ensure!(
            !address.is_loopback(),
            "pods cannot reach the node's address {address}, which is on loopback"
        );
        let host = Host { name: node, address, state: state.into() };
        ensure!(
            options.pod_sources.is_none() || options.pod_network == PodNetwork::External,
            "--pod-sources needs --pod-network external"
        );
        let readiness = watch::Sender::new(Err("the API server has not answered".into()));
        Ok(Arc::new(Self { options, host, readiness }))
    }

    /// Fails if this machine lacks what it takes. Later trouble is logged, and tried again.
    pub async fn run(self: Arc<Self>, client: Client, api_server: Authority) -> anyhow::Result<Infallible> {
        let address = self.host.address;
        let links = Links::open()?;
        let uplink = links.uplink_with(address).await?;
        let may_use = |network: Arc<Self>| move |client| network.is_client(client);
        let dns = dns::Server::new(&self.options.cluster_domain, self.options.resolv_conf.clone())?;
        let cannot_listen = |port| move || format!("cannot listen on {address}:{port}");
        let datagrams = UdpSocket::bind((address, DNS_PORT)).await.with_context(cannot_listen(DNS_PORT))?;
        let streams = TcpListener::bind((address, DNS_PORT)).await.with_context(cannot_listen(DNS_PORT))?;
        let api = TcpListener::bind((address, RELAY_PORT)).await.with_context(cannot_listen(RELAY_PORT))?;
        // As tasks of their own, these answer also while the sync works through a large change.
        let mut servers = JoinSet::new();
        servers.spawn(dns.clone().serve_datagrams(datagrams, may_use(self.clone())));
        servers.spawn(dns.clone().serve_streams(streams, may_use(self.clone())));
        servers.spawn(api_relay::serve(api, api_server, may_use(self.clone())));
        NetworkSync::run(&self, &client, &links, &uplink, &dns).await
    }

    pub fn domain(&self) -> &str {
        &self.options.cluster_domain
    }

    /// A pod's resolver settings. Waits for a while if the network is not ready to take the pod.
    pub async fn dns_config(&self, pod: &Pod) -> anyhow::Result<DnsConfig> {
        // The outcome is read below, where a failure comes with its cause.
        let _ = timeout(READY_TIMEOUT, self.readiness.subscribe().wait_for(Result::is_ok)).await;
        let serving =
            self.readiness.borrow().clone().map_err(|why| anyhow!("the network is not ready: {why}"))?;
        let host = ResolvConf::read(&self.options.resolv_conf).await?;
        host.for_pod(pod, serving.name_server.into(), self.domain())
    }

    /// Removes the rules, routes, addresses, bridge and CNI configuration that a stopped agent left behind.
    pub async fn tear_down(&self) -> anyhow::Result<()> {
        let port = UdpSocket::bind((self.host.address, DNS_PORT)).await;
        if port.is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse) {
            // The network is that of another agent, whose port kept this one from starting.
            return Ok(());
        }
        nft::remove_table().await?;
        let links = Links::open()?;
        links.set_routes(&Default::default()).await?;
        links.release_all_but(|_| false).await?;
        links.remove(cni::BRIDGE).await?;
        cni::uninstall(&self.options.cni_conf_dir)
    }

    /// The agent's servers are for this node and its pods alone.
    fn is_client(&self, address: IpAddr) -> bool {
        let IpAddr::V4(address) = address else { return false };
        self.readiness
            .borrow()
            .as_ref()
            .is_ok_and(|it| address == self.host.address || it.pods.contains(&address))
    }
}

/// Lets a task wait on a kind of socket that tokio has no type for.
#[expect(unsafe_code, reason = "tokio cannot tell that the descriptor is owned")]
fn async_fd(socket: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` stays open, and the same, until it is dropped with the `AsyncFd`.
    Ok(unsafe { AsyncFd::register(socket) }?)
}
