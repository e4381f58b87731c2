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

use crate::{
    Network, PodNetwork, Readiness,
    cni::{self, Plugin},
    conntrack, dns,
    links::{Links, PodRoutes, Uplink},
    nft::Nft,
    peers::{self, Peer},
    ranking::Ranking,
    rules::{Item, NodeSettings, Ruleset},
    service,
    service_routes::{self, FrontendOwners},
    virtual_addresses::Announcer,
};

const RETRY: Backoff = Backoff { first: Duration::from_millis(50), longest: Duration::from_secs(10) };
/// Nothing reports a lost file or sysctl, or the routes that go down with a link, so they are checked on a timer.
const CHECK_PERIOD: Duration = Duration::from_secs(5);

pub struct NetworkSync<'a> {
    network: &'a Network,
    dns: &'a dns::Server,
    informer: Informer,
    nft: Nft,
    pods: Ipv4Net,
    ruleset: Ruleset,
    owners: FrontendOwners,
    routes: watch::Sender<PodRoutes>,
    ranking: watch::Sender<Ranking>,
    /// The virtual addresses that this node holds, as last written into the rules.
    held: BTreeSet<Ipv4Addr>,
}

impl<'a> NetworkSync<'a> {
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
            let mut sync = Self {
                network,
                dns,
                informer,
                nft,
                pods,
                ruleset: Ruleset::new(NodeSettings { node: host.address, pods, is_builtin, filters_bridges }),
                owners: FrontendOwners::default(),
                routes: watch::Sender::default(),
                ranking: watch::Sender::new(Ranking::new(host.name.clone())),
                held: BTreeSet::new(),
            };
            sync.rebuild();
            let (announcer, held) = Announcer::new(links, uplink)?;
            let (flow_checks, requested_checks) = mpsc::unbounded_channel();
            tokio::select! {
                never = sync_host(network, links, plugin, sync.routes.subscribe()) => match never {},
                never = announcer.run(sync.ranking.subscribe()) => match never {},
                () = conntrack::delete_stale_flows(requested_checks) => {}
                () = sync.follow(held, &flow_checks) => info!("the node has another pod range"),
            }
            (informer, nft) = (sync.informer, sync.nft);
        }
    }

    fn rebuild(&mut self) {
        self.update_peers();
        self.dns.zone().write().clear();
        let services = self.informer.snapshot().all::<Service>().map(|service| service.metadata.key());
        services.collect::<Vec<_>>().iter().for_each(|service| self.update_service(service));
    }

    /// Returns when the node's pod range has changed, which every rule depends on.
    async fn follow(
        &mut self,
        mut held: watch::Receiver<BTreeSet<Ipv4Addr>>,
        flow_checks: &mpsc::UnboundedSender<conntrack::UdpFrontends>,
    ) {
        let (mut rewrite_at, mut failures) = (Some(Instant::now()), 0_u32);
        while own_range(self.network, self.informer.snapshot()).is_none_or(|range| range == self.pods) {
            let outcome = tokio::select! {
                () = sleep_until(rewrite_at.unwrap_or_else(Instant::now)), if rewrite_at.is_some() => {
                    self.owners.check_all_flows();
                    self.nft.rewrite(&mut self.ruleset).await
                }
                () = self.nft.wait_for_foreign_change(), if rewrite_at.is_none() => {
                    Err(anyhow::anyhow!("another program has changed them"))
                }
                Ok(()) = held.changed(), if rewrite_at.is_none() => {
                    self.reserve(held.borrow_and_update().clone());
                    self.nft.update(&mut self.ruleset).await
                }
                changes = self.informer.next() => {
                    self.apply_changes(changes);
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
                    let _ = self.owners.take_flows_to_check().map(|frontends| flow_checks.send(frontends));
                    self.publish();
                }
                Err(error) => {
                    failures = failures.saturating_add(1);
                    rewrite_at = Some(Instant::now() + RETRY.after(failures));
                    warn!("the rules will be written anew: {error:#}");
                    self.set_not_ready_cause(format!("{error:#}"));
                }
            }
        }
    }

    fn apply_changes(&mut self, mut changes: Vec<AnyChange>) {
        while let Some(more) = self.informer.next().now_or_never() {
            changes.extend(more);
        }
        if changes
            .iter()
            .filter_map(AnyChange::of::<Peer>)
            .any(|change| change.affects(Peer::relevant_fields))
        {
            self.update_peers();
        }
        let services: BTreeSet<_> = changes.iter().flat_map(service::affected_services).collect();
        services.iter().for_each(|service| self.update_service(service));
    }

    fn update_service(&mut self, key: &ObjectKey) {
        let (snapshot, host) = (self.informer.snapshot(), &self.network.host);
        let (service, slices) = (snapshot.get::<Service>(key), service::slices(snapshot, key));
        let routes =
            service.map(|service| service_routes::routes(service, &slices, &host.name, host.address));
        self.owners.set(key, routes.unwrap_or_default(), &mut self.ruleset);
        self.dns.zone().write().set(key, service, &slices);
        self.ranking.send_modify(|ranking| ranking.set_service(key, service, &slices));
    }

    fn update_peers(&mut self) {
        let (snapshot, host) = (self.informer.snapshot(), &self.network.host);
        self.ranking.send_modify(|ranking| ranking.set_peers(snapshot.all()));
        if self.network.options.pod_network == PodNetwork::Builtin {
            let routes = peers::routes(snapshot.all(), host.address, self.pods);
            let ranges = |routes: &PodRoutes| routes.keys().copied().map(Item::Pods).collect::<Vec<_>>();
            self.ruleset.replace_items(ranges(&self.routes.borrow()), ranges(&routes));
            self.routes.send_replace(routes);
        }
    }

    /// Keeps the node's own servers from answering on the virtual addresses.
    fn reserve(&mut self, held: BTreeSet<Ipv4Addr>) {
        let earlier = std::mem::replace(&mut self.held, held);
        self.ruleset.replace_items(
            earlier.into_iter().map(Item::Reserved),
            self.held.iter().copied().map(Item::Reserved),
        );
    }

    fn publish(&self) {
        let api = self.informer.snapshot().get(&service::api_server()).and_then(service::cluster_ip);
        match self.network.options.cluster_dns.map(IpAddr::from).or(api) {
            Some(IpAddr::V4(name_server)) => {
                drop(self.network.readiness.send_replace(Ok(Readiness { pods: self.pods, name_server })));
            }
            _ => self.set_not_ready_cause("the Service default/kubernetes has no IPv4 address".into()),
        }
    }

    /// Has no effect once the network has been ready, so that a later problem does not keep pods from starting.
    fn set_not_ready_cause(&self, problem: String) {
        self.network.readiness.send_modify(|service| {
            if let Err(cause) = service {
                *cause = problem;
            }
        });
    }
}

fn interests() -> Interests {
    let mut interests = Interests::default();
    interests.all::<Service>().all::<EndpointSlice>().select::<Peer>(|nodes| nodes.labels(Peer::selector()));
    interests
}

async fn pod_range(network: &Network, informer: &mut Informer) -> Ipv4Net {
    loop {
        if !informer.snapshot().revision().is_zero() {
            if let Some(range) = own_range(network, informer.snapshot()) {
                return range;
            }
            let cause = "the Node has no IPv4 spec.podCIDR, which the controller manager hands out";
            drop(network.readiness.send_replace(Err(cause.into())));
        }
        informer.next().await;
    }
}

fn own_range(network: &Network, snapshot: &Snapshot) -> Option<Ipv4Net> {
    let node = snapshot.get::<Peer>(&ObjectKey::cluster_wide(network.host.name.clone()));
    network.options.pod_sources.map(|range| range.trunc()).or_else(|| node?.pods())
}

/// Keeps the routes, the sysctls and the CNI configuration as they should be.
async fn sync_host(
    network: &Network,
    links: &Links,
    plugin: Option<Plugin<'_>>,
    mut routes: watch::Receiver<PodRoutes>,
) -> Infallible {
    let mut last_problem = None;
    loop {
        let wanted = routes.borrow_and_update().clone();
        let installed = plugin.iter().try_for_each(|plugin| plugin.install(&network.options.cni_conf_dir));
        let outcome = links.set_routes(&wanted).await.and(installed).and(cni::prepare_kernel());
        let problem = outcome.err().map(|error| format!("{error:#}"));
        if let Some(problem) = problem.as_ref().filter(|_| problem != last_problem) {
            warn!("{problem}");
        }
        last_problem = problem;
        tokio::select! {
            Ok(()) = routes.changed() => {}
            () = sleep(CHECK_PERIOD) => {}
        }
    }
}
