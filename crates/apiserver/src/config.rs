//! What an [`Api`](crate::Api) is started with.
//!
//! The time of day and all randomness come from here, and timers from tokio. So on a paused, single-threaded
//! runtime, a seed replays exactly.

use std::{ops::RangeInclusive, sync::Arc, time::Duration};

use flyball_api::Revision;
use ipnet::{IpNet, Ipv4Net};
use jiff::Timestamp;

use crate::{Action, Admission, AllowAll, Authorizer, HistoryLimits, Retention};

pub struct Config {
    /// Unique among the servers of a store. The terms granted under it are released at start-up.
    pub server_name: String,
    /// The highest revision that is known, from outside the store, to have been served.
    pub served_revision: Revision,
    /// Its first host is the `kubernetes` Service.
    pub service_range: IpNet,
    pub node_ports: RangeInclusive<u16>,
    /// The port to which the `kubernetes` Service leads.
    pub secure_port: u16,
    /// Where pods reach this server. With none, it is not among the `kubernetes` Service's endpoints.
    pub advertise_address: Option<std::net::IpAddr>,
    /// How long an Event is kept after its last write.
    pub event_ttl: Duration,
    /// How much is kept of recent changes, for watches and pages.
    pub watch_cache: Retention,
    /// How much is kept of the record of who changed what.
    pub history: HistoryLimits,
    /// Keys the digests of Secrets that workloads carry. The servers of a store share it. It may be empty
    /// only for a cluster that nobody else can read.
    pub digest_key: Vec<u8>,
    pub clock: Arc<dyn Fn() -> Timestamp + Send + Sync>,
    pub random: fastrand::Rng,
    pub authorizer: Arc<dyn Authorizer>,
    /// Steps that run after the built-in ones.
    pub admission: Vec<Arc<dyn Admission>>,
    pub actions: Vec<Arc<dyn Action>>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            server_name: "apiserver".into(),
            served_revision: Revision::ZERO,
            service_range: Ipv4Net::new_assert([10, 96, 0, 0].into(), 16).into(),
            node_ports: 30000..=32767,
            secure_port: 6443,
            advertise_address: None,
            event_ttl: Duration::from_secs(3600),
            watch_cache: Retention::default(),
            history: HistoryLimits::default(),
            digest_key: Vec::new(),
            clock: Arc::new(Timestamp::now),
            // Seeded by the operating system, since uids must differ between runs.
            random: fastrand::Rng::with_seed(uuid::Uuid::new_v4().as_u64_pair().1),
            authorizer: Arc::new(AllowAll),
            admission: Vec::new(),
            actions: Vec::new(),
        }
    }
}
