//! What the `flyball-apiserver` program does: serve, issue credentials, or read a backup.

mod credentials;
mod restore;

use std::{
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use anyhow::Context;
use clap::builder::NonEmptyStringValueParser;
use flyball_api::Revision;
use ipnet::IpNet;
use itertools::Itertools;
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use self::credentials::https_url;
pub use self::{
    credentials::{Invite, Issue},
    restore::{Inspect, Restore},
};
use crate::{
    AuditLog, Config, EdgeConfig, HistoryLimits, Limits, Server, ServerConfig, SizeLimit,
    access::{Issuer, OidcOptions, TokenConfig},
    cluster::ClusterService,
    encryption::Encrypted,
    listener,
    own_certificates::OwnCertificates,
    pki::{ENCRYPTION_KEYS, FrontProxy, Keys, Pki, PkiOptions},
    revisions::{self, HighWaterMark},
    size_limit::{default_size_limit, max_body_bytes},
    storage::StoreOptions,
    tls::Tls,
};

/// By which pods reach the `kubernetes` Service, and programs on this machine the port.
const STANDARD_NAMES: [&str; 7] = [
    "kubernetes",
    "kubernetes.default",
    "kubernetes.default.svc",
    "kubernetes.default.svc.cluster.local",
    "localhost",
    "127.0.0.1",
    "::1",
];

#[derive(Debug, clap::Args)]
pub struct Serve {
    #[command(flatten)]
    store: StoreOptions,

    /// This server's name among those that share an etcd [default: the host's name and the address]
    #[arg(long, env = "FLYBALL_NAME", value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    name: Option<String>,

    #[command(flatten)]
    pki: PkiOptions,

    /// The address for both protocols; port 0 picks a free one
    #[arg(long, env = "FLYBALL_LISTEN", default_value = "127.0.0.1:6443", value_name = "IP:PORT")]
    listen: SocketAddr,

    /// Where to write the administrator's kubeconfig
    #[arg(long, env = "FLYBALL_KUBECONFIG_OUT", value_name = "FILE")]
    kubeconfig_out: Option<PathBuf>,

    /// How that kubeconfig reaches this server [default: as --listen]
    #[arg(long, env = "FLYBALL_URL", value_name = "URL", value_parser = https_url)]
    url: Option<String>,

    /// Another API server of the cluster, for that kubeconfig; may be repeated
    #[arg(long, env = "FLYBALL_PEER", value_delimiter = ',', value_name = "URL", value_parser = https_url)]
    peer: Vec<String>,

    /// The addresses that Services get
    #[arg(long, env = "FLYBALL_SERVICE_RANGE", default_value_t = Config::default().service_range, value_name = "CIDR")]
    service_range: IpNet,

    /// The address at which pods reach this server [default: that of --url or --listen, unless it is 0.0.0.0 or loopback]
    #[arg(long, env = "FLYBALL_ADVERTISE_ADDRESS", value_name = "IP", value_parser = crate::housekeeping::advertisable)]
    advertise_address: Option<std::net::IpAddr>,

    /// A further host name or address by which clients reach this server; may be repeated
    #[arg(long, env = "FLYBALL_TLS_NAME", value_delimiter = ',', value_name = "NAME")]
    tls_name: Vec<String>,

    /// How long an Event is kept after its last write
    #[arg(long, env = "FLYBALL_EVENT_SECONDS", default_value_t = Config::default().event_ttl.as_secs() as u32, value_name = "N")]
    event_seconds: u32,

    /// How long a change stays in the history; 0 keeps no history
    #[arg(long, env = "FLYBALL_HISTORY_HOURS", default_value_t = (HistoryLimits::default().age.as_secs() / 3600) as u32, value_name = "N")]
    history_hours: u32,

    /// The most that the history takes, in memory and in the store [default: 32, and 128 with large deletions, within an eighth of --store-mib]
    #[arg(long, env = "FLYBALL_HISTORY_MIB", value_name = "N")]
    history_mib: Option<u16>,

    /// The most memory that objects, the history and the watch cache take [default: about a quarter of the machine's or the cgroup's]
    #[arg(long, env = "FLYBALL_STORE_MIB", value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    store_mib: Option<u32>,

    /// The most requests that are served at one time, open streams and leases aside; one user gets half
    #[arg(long, env = "FLYBALL_REQUESTS_IN_FLIGHT", default_value_t = Limits::default().requests_in_flight, value_name = "N")]
    requests_in_flight: usize,

    /// The most watches and other streams that are open at one time; one user gets half
    #[arg(long, env = "FLYBALL_OPEN_STREAMS", default_value_t = Limits::default().open_streams, value_name = "N")]
    open_streams: usize,

    /// Write one audit.k8s.io/v1 Event for each request to this file
    #[arg(long, env = "FLYBALL_AUDIT_LOG", value_name = "FILE")]
    audit_log: Option<PathBuf>,

    /// The size at which the audit log is rotated; five full files are kept
    #[arg(long, env = "FLYBALL_AUDIT_LOG_MIB", default_value_t = 100, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    audit_log_mib: u32,

    #[command(flatten)]
    issuer: Issuer,

    #[command(flatten)]
    oidc: OidcOptions,
}

impl Serve {
    /// Returns once `shutdown` is cancelled and the connections have drained, or when the store fails.
    pub async fn run(self, shutdown: CancellationToken) -> anyhow::Result<()> {
        let port =
            listener::bind(self.listen).with_context(|| format!("cannot listen on {}", self.listen))?;
        let address = reachable(port.local_addr()?);

        let edge = self.edge_config()?;
        let tokens = TokenConfig::new(self.issuer.clone(), self.oidc.clone())?;
        let mark = HighWaterMark::read(&self.pki.pki_dir)?;
        // Each of the two waits for the disk on a first start, so they wait side by side.
        let store = tokio::spawn(revisions::open_store(self.store.location()?, mark.at_start));
        let pki = Arc::new(self.pki.open()?);
        let token_key = pki.token_key()?;
        let front_proxy = FrontProxy::derive(token_key.serialized_der())?;
        let certificates = Arc::new(self.certificates(pki.clone(), address));
        let tls = Tls::new(pki.root(), certificates.issue_server()?)?;
        let size_limit =
            self.store_mib.map_or_else(default_size_limit, |mib| SizeLimit((mib as usize) << 20));
        let config = ServerConfig {
            api: Config {
                server_name: self.name.clone().unwrap_or_else(|| default_name(address)),
                served_revision: Revision(mark.at_start),
                service_range: self.service_range,
                secure_port: address.port(),
                advertise_address: self.advertise_address.or_else(|| {
                    let mut own = self.host().into_iter().chain([address.ip().to_string()]);
                    own.find_map(|host| crate::housekeeping::advertisable(&host).ok())
                }),
                event_ttl: Duration::from_secs(self.event_seconds.into()),
                history: HistoryLimits {
                    age: Duration::from_secs(u64::from(self.history_hours) * 3600),
                    ..self.history_mib.map(|mib| HistoryLimits::of(usize::from(mib) << 20)).unwrap_or_else(
                        || HistoryLimits { bytes: size_limit.history_bytes(), ..HistoryLimits::default() },
                    )
                },
                digest_key: token_key.serialize_der(),
                ..Config::default()
            },
            root_pem: pki.root_pem(),
            token_key,
            tokens,
            edge: edge.clone(),
        };
        let store = store.await??;
        let is_shared = store.is_shared();
        let encrypted = Encrypted::open(store.clone(), &pki.folder().join(ENCRYPTION_KEYS)).await?;
        let server = Server::start(Arc::new(encrypted), config).await.context("cannot start the API")?;
        let (api, keys) = (server.api().clone(), Keys::read(pki.folder())?);
        pki.revocations()?
            .reinstate(api.committer())
            .await
            .context("cannot put the revocations back in the store")?;
        api.cache().set_size_limit(size_limit);
        certificates.write_files(api.cache())?;
        server.serve_api_services(front_proxy, pki.root_pem());
        server.show_service_addresses(self.service_range);
        let replication = self.store.replication();
        server.serve_cluster_calls(ClusterService {
            api,
            store,
            pki,
            certificates: certificates.clone(),
            keys,
            service_range: self.service_range,
            replication,
        });

        info!(%address, "listening");
        flyball_daemon::ready();

        let stop = async {
            shutdown.cancelled().await;
            server.shut_down();
        };
        let listen = listener::serve(port, tls.clone(), server.router(), edge.limits, shutdown.clone());
        let serve = futures::future::join(listen, stop);
        let outcome = tokio::select! {
            biased;
            _ = serve => Ok(()),
            failure = server.api().failure() => Err(failure.into()),
            never = mark.follow(server.api().cache(), is_shared) => match never {},
            never = certificates.keep_renewed(tls, server.api().cache()) => match never {},
        };
        mark.write(server.api().cache().revision().0);
        if edge.audit_log.is_some_and(|log| !log.flush()) {
            warn!("the last lines did not reach the audit log in time");
        }
        outcome
    }

    fn edge_config(&self) -> anyhow::Result<EdgeConfig> {
        let open = |path: &PathBuf| {
            AuditLog::open(path, u64::from(self.audit_log_mib) << 20)
                .with_context(|| format!("cannot open the audit log {}", path.display()))
        };
        let limits = Limits {
            requests_in_flight: self.requests_in_flight,
            open_streams: self.open_streams,
            connections: listener::max_connections(),
            large_body_bytes: max_body_bytes().min(Limits::default().large_body_bytes),
            shares_cpu: true,
            ..Limits::default()
        };
        Ok(EdgeConfig { limits, audit_log: self.audit_log.as_ref().map(open).transpose()? })
    }

    /// That of `--url`.
    fn host(&self) -> Option<String> {
        let url: http::Uri = self.url.as_ref()?.parse().ok()?;
        Some(url.host()?.trim_matches(['[', ']']).into())
    }

    fn certificates(&self, pki: Arc<Pki>, address: SocketAddr) -> OwnCertificates {
        let url = self.url.clone().unwrap_or_else(|| format!("https://{address}"));
        let addresses = self.service_range.hosts().take(2).chain([address.ip()]).map(|ip| ip.to_string());
        let names = STANDARD_NAMES.map(String::from).into_iter().chain(addresses).chain(self.host());
        OwnCertificates {
            pki,
            names: names.chain(self.tls_name.clone()).unique().collect(),
            kubeconfig: self.kubeconfig_out.clone(),
            servers: [url].into_iter().chain(self.peer.clone()).collect(),
            administrator: None.into(),
        }
    }
}

fn default_name(address: SocketAddr) -> String {
    format!("{}/{address}", rustix::system::uname().nodename().to_string_lossy())
}

/// Where a client on this machine finds a server that is bound to `address`.
fn reachable(mut address: SocketAddr) -> SocketAddr {
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() {
            Ipv4Addr::LOCALHOST.into()
        } else {
            Ipv6Addr::LOCALHOST.into()
        });
    }
    address
}
