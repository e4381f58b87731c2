//! The API, whichever protocol carries it: one handle with one method for each verb.
//!
//! Every verb authorizes its caller first. The reads are here; the writes are in `write`, and campaigns in
//! `election`. The wall clock and all randomness come from the [`Config`] and timers from tokio, so on a
//! paused single-threaded runtime a seed replays exactly.

use std::sync::atomic::AtomicU64;
use std::{ops::RangeInclusive, sync::Arc, time::Duration};

use flyball_api::{ApiError, ResourceId, Revision, proto::EVERY_OTHER_RESOURCE};
use flyball_store::{Store, StoreError};
use ipnet::{IpNet, Ipv4Net};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::cache::Retention;
use crate::history::{Growth, HistoryLimits};
use crate::read_barrier::ReadBarrier;
use crate::size_limit::SizeLimited;
use crate::webhook::Webhooks;
use crate::write::{Eviction, KeyQueues, scale};
use crate::{
    Action, Admission, AllowAll, Answer, Attributes, Authorizer, Cache, Detail, ListOptions, Page, Progress,
    Registry, Selection, Served, Target, User, Watch, WatchStart, admission, election, housekeeping,
    revisions,
};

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
    pub record: HistoryLimits,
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
            record: HistoryLimits::default(),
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

#[derive(Clone)]
pub struct Api(pub(crate) Arc<Parts>);

pub(crate) struct Parts {
    pub config: Config,
    pub store: Arc<dyn Store>,
    pub admission: Vec<Arc<dyn Admission>>,
    pub webhooks: Webhooks,
    pub queues: KeyQueues,
    pub random: Mutex<fastrand::Rng>,
    pub closing: CancellationToken,
    pub read_barrier: ReadBarrier,
    /// How many of this server's commits have ended with their outcome unknown.
    pub doubtful_commits: AtomicU64,
    pub history_growth: Growth,
    cache: Cache,
}

impl Api {
    /// Returns once the store is loaded, this server's old terms are released and the system's objects exist.
    pub async fn start(store: Arc<dyn Store>, mut config: Config) -> Result<Self, ApiError> {
        config.actions.push(Arc::new(Eviction));
        let registry = Registry::builtin(config.actions.iter().map(|action| action.route()).collect())?;
        let cache = Cache::start(&store, registry, config.watch_cache).await?;
        revisions::skip_ahead(&*store, &cache, config.served_revision, (config.clock)(), &mut config.random);
        let store = SizeLimited::wrap(store, cache.clone());
        let api = Self(Arc::new(Parts {
            admission: admission::builtin(&mut config.random)
                .into_iter()
                .chain(config.admission.iter().cloned())
                .collect(),
            random: Mutex::new(config.random.fork()),
            webhooks: Webhooks::default(),
            queues: KeyQueues::default(),
            closing: CancellationToken::new(),
            read_barrier: ReadBarrier::default(),
            doubtful_commits: AtomicU64::new(0),
            history_growth: Growth::default(),
            config,
            store,
            cache,
        }));
        election::release_own_terms(&api).await;
        housekeeping::start(&api).await?;
        Ok(api)
    }

    /// Resolves when the store can no longer be followed, after which the daemon should exit.
    pub async fn failure(&self) -> StoreError {
        self.0.cache.failure().await
    }

    /// Returns once the cache shows every write that was acknowledged before the call, by whichever server.
    pub async fn refresh(&self) -> Result<(), ApiError> {
        self.0.read_barrier.wait(&*self.0.store, self.cache()).await
    }

    /// Ends watches, campaigns and background work. Other requests are still served.
    pub fn shut_down(&self) {
        self.0.closing.cancel();
        self.0.cache.end_watches();
    }

    /// Another `Arc` whenever a definition changes what is served.
    pub fn registry(&self) -> Arc<Registry> {
        self.0.cache.registry()
    }

    /// For reads on the server's own behalf, which nothing authorizes.
    pub fn cache(&self) -> &Cache {
        &self.0.cache
    }

    pub fn now(&self) -> Timestamp {
        (self.0.config.clock)()
    }

    /// Credentials may have been revoked since the request began, so they are checked too.
    pub fn authorize(&self, user: &User, attributes: &Attributes) -> Result<(), ApiError> {
        user.lineage.check(self.cache())?;
        self.0.config.authorizer.authorize(self.cache(), user, attributes)
    }

    pub async fn get(
        &self,
        user: &User,
        target: &Target,
        not_older_than: Revision,
    ) -> Result<Answer, ApiError> {
        self.authorize(user, &Attributes::of("get", target))?;
        self.cache().wait_for_requested(not_older_than).await?;
        let revision = self.cache().revision();
        let served = self.resolve("get", target)?;
        let missing = || ApiError::not_found(&target.resource, &target.key.name).at(revision);
        let mut object = self.cache().get_as(&served, &target.key).ok_or_else(missing)?;
        self.show([&mut object]).await?;
        Ok(match (&served.definition.scale, target.subresource.as_str()) {
            (Some(paths), "scale") => Answer::Document(scale::of(paths, &object.to_value(Detail::Full))),
            _ => Answer::Object(object),
        })
    }

    pub async fn list(
        &self,
        user: &User,
        selection: &Selection,
        options: &ListOptions,
    ) -> Result<Page, ApiError> {
        self.check_selection(user, "list", selection)?;
        let mut page = self.cache().list(selection, options).await?;
        if !selection.metadata_only {
            self.show(&mut page.objects).await?;
        }
        Ok(page)
    }

    /// A start that history no longer reaches is reported by the watch, as its first item.
    pub async fn watch(
        &self,
        user: &User,
        selections: Vec<Selection>,
        start: WatchStart,
        progress: Progress,
    ) -> Result<Watch, ApiError> {
        for selection in &selections {
            if selection.resource.as_str() == EVERY_OTHER_RESOURCE {
                let shown = Selection { metadata_only: true, ..selection.clone() };
                self.authorize(user, &Attributes::selecting("watch", &shown))?;
            } else {
                self.check_selection(user, "watch", selection)?;
            }
        }
        self.cache().watch(selections, start, progress).await
    }

    pub(crate) fn check_selection(
        &self,
        user: &User,
        verb: &str,
        selection: &Selection,
    ) -> Result<Arc<Served>, ApiError> {
        self.authorize(user, &Attributes::selecting(verb, selection))?;
        let served = self.served(&selection.resource, &selection.version)?;
        served.check_verb(verb, "")?;
        Ok(served)
    }

    /// Finds what serves `target`, and checks that it takes `verb`.
    pub(crate) fn resolve(&self, verb: &str, target: &Target) -> Result<Arc<Served>, ApiError> {
        let served = self.served(&target.resource, &target.version)?;
        served.check_verb(verb, &target.subresource)?;
        served.check_namespace(&target.key.namespace)?;
        if served.resource().is_namespaced() && target.key.namespace.is_empty() {
            return Err(ApiError::bad_request(format_args!(
                "a namespace is required for {}",
                target.resource
            )));
        }
        Ok(served)
    }

    fn served(&self, resource: &ResourceId, version: &str) -> Result<Arc<Served>, ApiError> {
        let found = self.registry().find(resource, version).cloned();
        found.map_err(|error| error.at(self.cache().revision()))
    }

    /// Runs `work` until it ends or the server shuts down.
    pub(crate) fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.0.closing.clone().run_until_cancelled_owned(work));
    }
}
