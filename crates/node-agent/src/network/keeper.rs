//! Follows Services, their slices and the nodes, and keeps this node's network in step with them.
//!
//! Changes that arrive while the rules are being written go out together in the next transaction.

use std::{
    collections::BTreeSet,
    convert::Infallible,
    net::{IpAddr, Ipv4Addr},
    time::Duration,
};

use flyball_api::{
    ObjectKey,
    kinds::{EndpointSlice, Service},
};
use flyball_client::{Backoff, Client};
use flyball_control_loop::{AnyChange, Informer, Interests, Snapshot};
use futures::FutureExt;
use ipnet::Ipv4Net;
use tokio::{
    sync::{mpsc, watch},
    time::{Instant, sleep, sleep_until},
};
use tracing::{info, warn};

use super::{
    Network, PodNetwork, Serving,
    candidacy::Candidacies,
    cni::{self, Plugin},
    conntrack,
    links::{Links, Routes, Uplink},
    nft::Nft,
    peers::{self, Peer},
    rules::{Item, Ruleset, Site},
    services::{self, Claims},
    virtual_addresses::Announcer,
};
use crate::{dns, service};

const RETRY: Backoff = Backoff { first: Duration::from_millis(50), longest: Duration::from_secs(10) };
/// Nothing tells of a lost file or sysctl, or of the routes that go down with a link.
const CHECK_PERIOD: Duration = Duration::from_secs(5);

pub struct Keeper<'a> {
    network: &'a Network,
    dns: &'a dns::Server,
    informer: Informer,
    nft: Nft,
    pods: Ipv4Net,
    ruleset: Ruleset,
    claims: Claims,
    routes: watch::Sender<Routes>,
    candidacies: watch::Sender<Candidacies>,
    /// The virtual addresses that this node holds, as last written into the rules.
    held: BTreeSet<Ipv4Addr>,
}

impl<'a> Keeper<'a> {
    pub async fn run(
        network: &'a Network,
        client: &Client,
        links: &Links,
        uplink: &Uplink,
        dns: &'a dns::Server,
    ) -> anyhow::Result<Infallible> {
        let Network { options, host, .. } = network;
        let is_builtin = options.pod_network == PodNetwork::Builtin;
        let (mut nft, filters_bridges) = (Nft::open().await?, cni::prepare_kernel()?);
        if !filters_bridges && is_builtin {
            info!("br_netfilter is not loaded, so a Service's pods see this node's pods as the node itself");
        }
        if !is_builtin {
            cni::uninstall(&options.cni_conf_dir)?;
        }
        let mut informer = Informer::new(client, interests());
        loop {
            let pods = pod_range(network, &mut informer).await;
            let plugin = is_builtin.then_some(Plugin { pods, mtu: uplink.mtu, state: &host.state });
            plugin.iter().try_for_each(|plugin| plugin.install(&options.cni_conf_dir))?;
            let mut keeper = Self {
                network,
                dns,
                informer,
                nft,
                pods,
                ruleset: Ruleset::new(Site { node: host.address, pods, is_builtin, filters_bridges }),
                claims: Claims::default(),
                routes: watch::Sender::default(),
                candidacies: watch::Sender::new(Candidacies::new(host.name.clone())),
                held: BTreeSet::new(),
            };
            keeper.start_over();
            let (announcer, held) = Announcer::new(links, uplink)?;
            let (sweeps, to_sweep) = mpsc::unbounded_channel();
            tokio::select! {
                never = keep_host(network, links, plugin, keeper.routes.subscribe()) => match never {},
                never = announcer.run(keeper.candidacies.subscribe()) => match never {},
                () = conntrack::sweep(to_sweep) => {}
                () = keeper.follow(held, &sweeps) => info!("the node has another pod range"),
            }
            (informer, nft) = (keeper.informer, keeper.nft);
        }
    }

    fn start_over(&mut self) {
        self.update_peers();
        self.dns.zone().write().clear();
        let services = self.informer.snapshot().all::<Service>().map(|service| service.metadata.key());
        services.collect::<Vec<_>>().iter().for_each(|service| self.update_service(service));
    }

    /// Returns when the node's pod range has changed, which every rule depends on.
    async fn follow(
        &mut self,
        mut held: watch::Receiver<BTreeSet<Ipv4Addr>>,
        sweeps: &mpsc::UnboundedSender<conntrack::Fronts>,
    ) {
        let (mut rewrite_at, mut failures) = (Some(Instant::now()), 0_u32);
        while own_range(self.network, self.informer.snapshot()).is_none_or(|range| range == self.pods) {
            let outcome = tokio::select! {
                () = sleep_until(rewrite_at.unwrap_or_else(Instant::now)), if rewrite_at.is_some() => {
                    self.claims.doubt_all_flows();
                    self.nft.rewrite(&mut self.ruleset).await
                }
                () = self.nft.tampering(), if rewrite_at.is_none() => {
                    Err(anyhow::anyhow!("another program has changed them"))
                }
                Ok(()) = held.changed(), if rewrite_at.is_none() => {
                    self.reserve(held.borrow_and_update().clone());
                    self.nft.update(&mut self.ruleset).await
                }
                changes = self.informer.next() => {
                    self.take_in(changes);
                    if rewrite_at.is_some() {
                        continue;
                    }
                    self.nft.update(&mut self.ruleset).await
                }
            };
            match outcome {
                Ok(()) => {
                    (rewrite_at, failures) = (None, 0);
                    // The receiver lasts as long as this loop.
                    let _ = self.claims.take_doubtful_flows().map(|fronts| sweeps.send(fronts));
                    self.publish();
                }
                Err(error) => {
                    failures = failures.saturating_add(1);
                    rewrite_at = Some(Instant::now() + RETRY.after(failures));
                    warn!("the rules will be written anew: {error:#}");
                    self.explain(format!("{error:#}"));
                }
            }
        }
    }

    fn take_in(&mut self, mut changes: Vec<AnyChange>) {
        while let Some(more) = self.informer.next().now_or_never() {
            changes.extend(more);
        }
        if changes.iter().filter_map(AnyChange::of::<Peer>).any(|change| change.affects(Peer::essence)) {
            self.update_peers();
        }
        let services: BTreeSet<_> = changes.iter().flat_map(service::concerned).collect();
        services.iter().for_each(|service| self.update_service(service));
    }

    fn update_service(&mut self, key: &ObjectKey) {
        let (snapshot, host) = (self.informer.snapshot(), &self.network.host);
        let (service, slices) = (snapshot.get::<Service>(key), service::slices(snapshot, key));
        let routes = service.map(|service| services::routes(service, &slices, &host.name, host.address));
        self.claims.set(key, routes.unwrap_or_default(), &mut self.ruleset);
        self.dns.zone().write().set(key, service, &slices);
        self.candidacies.send_modify(|candidacies| candidacies.set_service(key, service, &slices));
    }

    fn update_peers(&mut self) {
        let (snapshot, host) = (self.informer.snapshot(), &self.network.host);
        self.candidacies.send_modify(|candidacies| candidacies.set_peers(snapshot.all()));
        if self.network.options.pod_network == PodNetwork::Builtin {
            let routes = peers::routes(snapshot.all(), host.address, self.pods);
            let ranges = |routes: &Routes| routes.keys().copied().map(Item::Pods).collect::<Vec<_>>();
            self.ruleset.exchange(ranges(&self.routes.borrow()), ranges(&routes));
            self.routes.send_replace(routes);
        }
    }

    /// Keeps the node's own servers from answering on the virtual addresses.
    fn reserve(&mut self, held: BTreeSet<Ipv4Addr>) {
        let earlier = std::mem::replace(&mut self.held, held);
        self.ruleset
            .exchange(earlier.into_iter().map(Item::Reserved), self.held.iter().copied().map(Item::Reserved));
    }

    fn publish(&self) {
        let api = self.informer.snapshot().get(&service::api_server()).and_then(service::cluster_ip);
        match self.network.options.cluster_dns.map(IpAddr::from).or(api) {
            Some(IpAddr::V4(name_server)) => {
                drop(self.network.service.send_replace(Ok(Serving { pods: self.pods, name_server })));
            }
            _ => self.explain("the Service default/kubernetes has no IPv4 address".into()),
        }
    }

    /// Pods go on starting through trouble that comes later.
    fn explain(&self, trouble: String) {
        self.network.service.send_modify(|service| {
            if let Err(cause) = service {
                *cause = trouble;
            }
        });
    }
}

fn interests() -> Interests {
    let mut interests = Interests::default();
    interests.all::<Service>().all::<EndpointSlice>().select::<Peer>(|nodes| nodes.labels(Peer::real_ones()));
    interests
}

async fn pod_range(network: &Network, informer: &mut Informer) -> Ipv4Net {
    loop {
        if !informer.snapshot().revision().is_zero() {
            if let Some(range) = own_range(network, informer.snapshot()) {
                return range;
            }
            let cause = "the Node has no IPv4 spec.podCIDR, which the controller manager hands out";
            drop(network.service.send_replace(Err(cause.into())));
        }
        informer.next().await;
    }
}

fn own_range(network: &Network, snapshot: &Snapshot) -> Option<Ipv4Net> {
    let node = snapshot.get::<Peer>(&ObjectKey::cluster_wide(network.host.name.clone()));
    network.options.pod_sources.map(|range| range.trunc()).or_else(|| node?.pods())
}

/// Keeps the routes, the sysctls and the CNI configuration.
async fn keep_host(
    network: &Network,
    links: &Links,
    plugin: Option<Plugin<'_>>,
    mut routes: watch::Receiver<Routes>,
) -> Infallible {
    let mut complaint = None;
    loop {
        let wanted = routes.borrow_and_update().clone();
        let installed = plugin.iter().try_for_each(|plugin| plugin.install(&network.options.cni_conf_dir));
        let outcome = links.set_routes(&wanted).await.and(installed).and(cni::prepare_kernel());
        let trouble = outcome.err().map(|error| format!("{error:#}"));
        if let Some(trouble) = trouble.as_ref().filter(|_| trouble != complaint) {
            warn!("{trouble}");
        }
        complaint = trouble;
        tokio::select! {
            Ok(()) = routes.changed() => {}
            () = sleep(CHECK_PERIOD) => {}
        }
    }
}
