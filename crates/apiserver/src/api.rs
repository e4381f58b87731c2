//! The API, whichever protocol carries it: one handle with one method for each verb.
//!
//! This file builds the server's parts, gives each the few that it needs, and hands each verb to one of them.
//! None of them knows [`Api`]. Every verb authorizes its caller first.

use std::sync::Arc;

use flyball_api::{ApiError, ErrorReason, Revision, proto};
use flyball_store::{Store, StoreError};
use futures::stream::BoxStream;
use jiff::Timestamp;
use serde_json::Value;
use smol_str::SmolStr;
use tokio_util::sync::CancellationToken;

use crate::action::{self, ActionHandler};
use crate::admission::{self, Quotas, Rollouts, ServiceAllocator};
use crate::cache::{Filter, WatchBatch};
use crate::clock::Clock;
use crate::commit::Committer;
use crate::dynamic_admission::DynamicAdmission;
use crate::election::{self, Leases};
use crate::history::{self, History, HistoryReader, HistoryRecorder};
use crate::policy::Policies;
use crate::random::Random;
use crate::read_barrier::ReadBarrier;
use crate::registry::LEASES;
use crate::size_limit::SizeLimited;
use crate::webhook::{AdmissionWebhooks, Converter, WebhookClient};
use crate::write::{Intent, Writer, detach};
use crate::{
    Answer, Attributes, Authorizer, Body, Cache, Candidacy, ChangeId, Config, Deletion, Detail, ListOptions,
    Object, Operation, Page, PatchType, Progress, Registry, Selection, Served, Target, Term, User, Watch,
    WatchStart, WriteOptions, Written, housekeeping, resolve, retry, revisions,
};

#[derive(Clone)]
pub struct Api(Arc<Parts>);

struct Parts {
    clock: Clock,
    authorizer: Arc<dyn Authorizer>,
    committer: Arc<Committer>,
    read_barrier: ReadBarrier,
    converter: Converter,
    dynamic_admission: Arc<DynamicAdmission>,
    writer: Arc<Writer>,
    actions: Vec<Arc<ActionHandler>>,
    history: Arc<History>,
    leases: Leases,
    shutdown: CancellationToken,
}

/// Starting and stopping.
impl Api {
    /// Returns once the store is loaded, this server's old terms are released and the system's objects exist.
    pub async fn start(store: Arc<dyn Store>, mut config: Config) -> Result<Self, ApiError> {
        config.actions.extend(action::builtin());
        let registry = Registry::builtin(config.actions.iter().map(|action| action.route()).collect())?;
        let cache = Cache::start(&store, registry, config.watch_cache).await?;
        revisions::skip_ahead(&*store, &cache, config.served_revision, (config.clock)(), &mut config.random);
        let store = SizeLimited::wrap(store, cache.clone());
        let api = Self(Arc::new(Parts::new(store, cache, &mut config)));

        api.0.leases.release_own_terms().await;
        api.spawn(housekeeping::start(api.0.writer.clone(), &config).await?);
        let history = api.0.history.clone();
        api.spawn(
            async move { retry::until_ok("trim the history", || history::keep_trimmed(&history)).await },
        );
        Ok(api)
    }

    /// Resolves when the store can no longer be followed, after which the daemon should exit.
    pub async fn failure(&self) -> StoreError {
        self.cache().failure().await
    }

    /// Ends watches, campaigns and background work. Other requests are still served.
    pub fn shut_down(&self) {
        self.0.shutdown.cancel();
        self.cache().end_watches();
    }

    /// Runs `work` until it ends or the server shuts down.
    fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.0.shutdown.clone().run_until_cancelled_owned(work));
    }
}

/// The verbs.
impl Api {
    pub async fn get(
        &self,
        user: &User,
        target: &Target,
        not_older_than: Revision,
    ) -> Result<Answer, ApiError> {
        self.authorize(user, &Attributes::of("get", target))?;
        self.cache().wait_for_requested(not_older_than).await?;
        let revision = self.cache().revision();
        let served = resolve::target(self.cache(), "get", target)?;
        let missing = || ApiError::not_found(&target.resource, &target.key.name).at(revision);
        let mut object = self.cache().get_as(&served, &target.key).ok_or_else(missing)?;
        self.show([&mut object]).await?;
        Ok(match served.projection(&target.subresource) {
            Some(projection) => Answer::Document(projection.read(&object.to_value(Detail::Full))),
            None => Answer::Object(object),
        })
    }

    pub async fn list(
        &self,
        user: &User,
        selection: &Selection,
        options: &ListOptions,
    ) -> Result<Page, ApiError> {
        let served = self.check_selection(user, "list", selection)?;
        let mut page = self.cache().list(selection, options, self.now()).await?;
        self.decide(&mut page.objects, served, selection).await?;
        if !selection.metadata_only {
            self.show(&mut page.objects).await?;
        }
        Ok(page)
    }

    /// A start that the watch cache does not reach is reported by the watch, as its first item.
    pub async fn watch(
        &self,
        user: &User,
        selections: Vec<Selection>,
        start: WatchStart,
        progress: Progress,
    ) -> Result<Watch, ApiError> {
        for selection in &selections {
            if selection.resource.as_str() == proto::EVERY_OTHER_RESOURCE {
                let shown = Selection { metadata_only: true, ..selection.clone() };
                self.authorize(user, &Attributes::selecting("watch", &shown))?;
            } else {
                self.check_selection(user, "watch", selection)?;
            }
        }
        self.cache().watch(selections, start, progress).await
    }

    pub async fn create(
        &self,
        user: &User,
        mut target: Target,
        body: Body,
        options: WriteOptions,
    ) -> Result<Written, ApiError> {
        if target.subresource.is_empty() {
            target.key.name = SmolStr::default();
        }
        let Some(action) = self.0.actions.iter().find(|action| action.serves(&target)) else {
            return self.write(user, target, Intent::Create(body), options).await;
        };
        self.authorize(user, &Attributes::of("create", &target))?;
        detach(action.clone().handle(user.clone(), target, body, options)).await
    }

    pub async fn replace(
        &self,
        user: &User,
        target: Target,
        body: Body,
        options: WriteOptions,
    ) -> Result<Written, ApiError> {
        self.write(user, target, Intent::Replace(body), options).await
    }

    pub async fn patch(
        &self,
        user: &User,
        target: Target,
        how: PatchType,
        body: Body,
        options: WriteOptions,
    ) -> Result<Written, ApiError> {
        self.write(user, target, Intent::patch(how, body), options).await
    }

    pub async fn delete(
        &self,
        user: &User,
        target: Target,
        deletion: Deletion,
        options: WriteOptions,
    ) -> Result<Written, ApiError> {
        self.write(user, target, Intent::Delete(deletion), options).await
    }

    /// Deletes each selected object by itself, and returns them. It stops at the first refusal.
    pub async fn delete_collection(
        &self,
        user: &User,
        selection: &Selection,
        deletion: Deletion,
        options: WriteOptions,
    ) -> Result<Page, ApiError> {
        let served = self.check_selection(user, "deletecollection", selection)?;
        if served.resource().is_namespaced() && selection.namespace.is_empty() {
            let message = "delete a collection in one namespace at a time";
            return Err(ApiError::new(ErrorReason::MethodNotAllowed, message));
        }
        let mut selected = self.cache().list(selection, &ListOptions::default(), self.now()).await?.objects;
        self.decide(&mut selected, served, selection).await?;
        let objects =
            detach(self.0.writer.clone().delete_each(user.clone(), selected, deletion, options)).await?;
        Ok(Page {
            revision: self.cache().revision(),
            objects,
            continue_token: String::new(),
            remaining: None,
        })
    }

    /// One page of the history, the latest change first.
    pub fn history(
        &self,
        user: &User,
        request: &proto::HistoryRequest,
    ) -> Result<proto::HistoryResponse, ApiError> {
        self.history_reader(user).page(request)
    }

    /// Reverts the change of `target` that has this `id`, or else its last. It goes on if the caller leaves.
    pub async fn undo(
        &self,
        user: &User,
        target: Target,
        id: Option<ChangeId>,
        dry_run: bool,
    ) -> Result<proto::UndoResponse, ApiError> {
        history::undo(self.history_reader(user), &self.0.writer, &self.0.converter, target, id, dry_run).await
    }

    /// Enters an election. Each of `heartbeats` shows that the candidate is alive, and renews the Lease once
    /// it leads.
    ///
    /// The result yields one term, on winning. It ends when the term does, or when the candidate has been
    /// silent for the lease's duration. Dropping it, or ending `heartbeats`, releases the term.
    pub async fn campaign(
        &self,
        user: &User,
        candidacy: Candidacy,
        heartbeats: BoxStream<'static, ()>,
    ) -> Result<BoxStream<'static, Term>, ApiError> {
        self.authorize(user, &Attributes::of("update", &Target::new(LEASES, candidacy.lease.clone())))?;
        election::campaign(self.0.leases.clone(), candidacy, heartbeats, self.0.shutdown.clone()).await
    }

    async fn write(
        &self,
        user: &User,
        target: Target,
        intent: Intent,
        options: WriteOptions,
    ) -> Result<Written, ApiError> {
        self.authorize(user, &Attributes::of(intent.verb(), &target))?;
        self.0.writer.write(user, target, intent, options).await
    }

    fn check_selection(
        &self,
        user: &User,
        verb: &str,
        selection: &Selection,
    ) -> Result<Arc<Served>, ApiError> {
        self.authorize(user, &Attributes::selecting(verb, selection))?;
        resolve::selection(self.cache(), verb, selection)
    }

    fn history_reader(&self, user: &User) -> HistoryReader {
        HistoryReader::new(self.0.history.clone(), self.0.authorizer.clone(), user.clone())
    }
}

/// What the rest of the server needs besides the verbs.
impl Api {
    /// Returns once the cache shows every write that was acknowledged before the call, by whichever server.
    /// With a store that is not shared, it always does.
    pub async fn refresh(&self) -> Result<(), ApiError> {
        self.0.read_barrier.wait(self.0.committer.store(), self.cache()).await
    }

    pub fn authorize(&self, user: &User, attributes: &Attributes) -> Result<(), ApiError> {
        self.0.authorizer.authorize(self.cache(), user, attributes)
    }

    /// For reads on the server's own behalf, which nothing authorizes.
    pub fn cache(&self) -> &Cache {
        self.0.committer.cache()
    }

    /// Another `Arc` whenever a definition changes what is served.
    pub fn registry(&self) -> Arc<Registry> {
        self.cache().registry()
    }

    pub(crate) fn clock(&self) -> &Clock {
        &self.0.clock
    }

    pub fn now(&self) -> Timestamp {
        self.0.clock.now()
    }

    /// Converts objects from the cache to the versions in which they are served, where that takes a webhook.
    async fn show<'a>(&self, objects: impl IntoIterator<Item = &'a mut Object>) -> Result<(), ApiError> {
        self.0.converter.to_served(objects).await
    }

    /// Keeps those of the listed `objects` that `selection` still selects once a webhook has converted them.
    async fn decide(
        &self,
        objects: &mut Vec<Object>,
        served: Arc<Served>,
        selection: &Selection,
    ) -> Result<(), ApiError> {
        if served.conversion_webhook().is_some() {
            let filter = Filter::new(served, selection)?;
            let undecided: Vec<_> =
                objects.iter_mut().filter(|it| filter.is_undecided(it.stored())).collect();
            self.show(undecided).await?;
            objects.retain(|object| filter.matches(object.stored()));
        }
        Ok(())
    }

    /// Makes a batch from the cache what its watcher is to see.
    pub(crate) async fn show_batch(&self, batch: &mut WatchBatch) -> Result<(), ApiError> {
        self.show(batch.undecided_objects()).await?;
        batch.decide();
        self.show(batch.whole_objects()).await
    }

    /// Has webhooks and policies judge the `options` of a stream to a pod, such as an exec.
    pub(crate) async fn admit_connect(
        &self,
        user: &User,
        target: &Target,
        options: &mut Value,
    ) -> Result<(), ApiError> {
        self.0
            .dynamic_admission
            .admit_document(user, Operation::Connect, target, options, false)
            .await
            .map(drop)
    }

    /// Whether the history has any change by this user.
    pub(crate) fn has_changes_by(&self, user: &str) -> bool {
        self.0.history.has_author(user)
    }

    /// For writes of objects on the server's own behalf.
    pub(crate) fn writer(&self) -> &Arc<Writer> {
        &self.0.writer
    }

    /// For writes of hidden keys.
    pub(crate) fn committer(&self) -> &Committer {
        &self.0.committer
    }
}

impl Parts {
    fn new(store: Arc<dyn Store>, cache: Cache, config: &mut Config) -> Self {
        let instance = format!("{:032x}", config.random.u128(..));
        let (clock, random) = (Clock::new(config.clock.clone()), Random::new(config.random.fork()));
        let authorizer: Arc<dyn Authorizer> = Arc::new(UnlessRevoked(config.authorizer.clone()));
        let committer = Arc::new(Committer::new(store, cache.clone()));
        let history = Arc::new(History::new(committer.clone(), clock.clone(), config.history));

        let client = Arc::new(WebhookClient::new(cache.clone(), random.clone()));
        let converter = Converter::new(cache.clone(), client.clone(), clock.clone());
        let webhooks = AdmissionWebhooks::new(cache.clone(), client, converter.clone(), authorizer.clone());
        let policies = Policies::new(cache.clone(), converter.clone(), authorizer.clone());
        let dynamic_admission = Arc::new(DynamicAdmission::new(cache, webhooks, policies));
        let mut admission = admission::chain(
            dynamic_admission.clone(),
            ServiceAllocator { service_range: config.service_range, node_ports: config.node_ports.clone() },
            Rollouts::new(&config.digest_key),
            Quotas::new(instance, committer.clone()),
        );
        admission.append(&mut config.admission);

        let recorder = Arc::new(HistoryRecorder { history: history.clone(), undoes: None });
        let writer = Arc::new(Writer::new(
            committer.clone(),
            authorizer.clone(),
            admission,
            converter.clone(),
            recorder,
            clock.clone(),
            random,
        ));
        let handler =
            |action| Arc::new(ActionHandler::new(action, dynamic_admission.clone(), writer.clone()));
        Self {
            actions: config.actions.drain(..).map(handler).collect(),
            leases: Leases::new(writer.clone(), committer.clone(), &config.server_name),
            read_barrier: ReadBarrier::default(),
            shutdown: CancellationToken::new(),
            clock,
            authorizer,
            committer,
            converter,
            dynamic_admission,
            writer,
            history,
        }
    }
}

/// Also checks the caller's credentials, which may have been revoked since the request began.
struct UnlessRevoked(Arc<dyn Authorizer>);

impl Authorizer for UnlessRevoked {
    fn authorize(&self, cache: &Cache, user: &User, attributes: &Attributes) -> Result<(), ApiError> {
        user.lineage.check(cache)?;
        self.0.authorize(cache, user, attributes)
    }

    fn allows_path(&self, cache: &Cache, user: &User, verb: &str, path: &str) -> bool {
        user.lineage.check(cache).is_ok() && self.0.allows_path(cache, user, verb, path)
    }
}
