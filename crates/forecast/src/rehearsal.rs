//! One copy of the cluster at work: its API server, controllers and scheduler, on a virtual clock.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use fastrand::Rng;
use flyball_api::{
    ApiError, ErrorReason, FieldSelector, Kind, Meta, ObjectKey, Revision, Uid,
    kinds::{DaemonSet, Lease, PodView},
    proto::{self, Candidacy},
    well_known::namespaces,
};
use flyball_apiserver::{
    Cache, Config, Detail, HistoryLimits, Object, PatchType, Selection, Target, User, WriteOptions,
};
use flyball_client::Client;
use flyball_control_loop::{Clock, Manager};
use flyball_controller_manager::{Options, add_controllers};
use flyball_scheduler::Scheduler;
use flyball_store::{MemoryStore, Store};
use futures::StreamExt;
use ipnet::{Ipv4Net, Ipv6Net};
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::{
    Action, Application, Capture, Fate, Proposal, Workload, capture,
    comparison::{self, Census, Evictions},
    coverage::{self, CONFIG_MAPS, JOBS, NAMESPACES, NODES, PODS, SECRETS, WORKLOADS},
    needs::Supplies,
    stand_ins::{Agents, Provisioners},
    standing::Standing,
    supposition,
};
use flyball_memory_cluster::{Cluster, Identity, controller_options, in_virtual_time};

const NAME: &str = "forecast";
/// Nobody competes for the Lease, and each renewal is a write.
const LEASE_SECONDS: u32 = 86_400;
/// Longer than the first few pauses after a refused write.
const QUIET: Duration = Duration::from_secs(3);
/// A run is given up after this many writes, and some more for each object that it began with.
const MOST_WRITES: usize = 50_000;
const WRITES_PER_OBJECT: usize = 10;

pub struct Rehearsal {
    cluster: Cluster,
    client: Client,
    supplies: Arc<Supplies>,
    /// The copy once it had come to rest, and when that was.
    before: Census,
    began: Instant,
    evictions: Evictions,
    /// The workloads that could not have started another pod before the proposal either.
    stranded: BTreeSet<Uid>,
}

impl Rehearsal {
    /// Starts a copy, lets it come to rest, and hands it to `play`.
    pub fn run<T>(
        capture: &Capture,
        proposal: &Proposal,
        now: Timestamp,
        play: impl AsyncFnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let most_writes = MOST_WRITES + WRITES_PER_OBJECT * capture.snapshot.entries.len();
        in_virtual_time(async {
            let store = Arc::new(MemoryStore::from(capture.snapshot.clone()));
            let mut too_many = store.subscribe().await?.1.skip(most_writes);
            let whole = async { play(&mut Self::start(store, capture, proposal, now).await?).await };
            tokio::select! {
                biased;
                _ = too_many.next() => bail!("the copy had not come to rest after {most_writes} writes, which is the limit"),
                outcome = whole => outcome,
            }
        })
    }

    async fn start(
        store: Arc<MemoryStore>,
        capture: &Capture,
        proposal: &Proposal,
        now: Timestamp,
    ) -> Result<Self> {
        let clock = Clock::starting_at(now);
        let cluster = Cluster::start(store, clock, config(capture)).await.context("cannot load the copy")?;
        let client = cluster.client(Identity::administrator(NAME));
        let written = proposal.applications.iter().filter(|it| it.resource.id.as_str() == SECRETS);
        let supplies = Arc::new(Supplies {
            cache: cluster.api().cache().clone(),
            coverage: capture.coverage.clone(),
            opened: capture.opened.iter().chain(written.map(|it| &it.key)).cloned().collect(),
        });
        let (before, evictions, stranded) = Default::default();
        let mut this = Self { cluster, client, supplies, before, began: Instant::now(), evictions, stranded };
        supposition::supply(this.cluster.api(), &capture.coverage, proposal).await?;
        tokio::spawn(this.manager(clock, Revision(capture.snapshot.revision))?.run(|| ()));
        this.settle().await;
        (this.before, this.began) = (Census::of(this.cache()), Instant::now());
        Ok(this)
    }

    /// One manager for all, so that each pod is decoded once.
    fn manager(&self, clock: Clock, captured: Revision) -> Result<Manager> {
        let coverage = &self.supplies.coverage;
        let candidacy = Candidacy {
            namespace: namespaces::SYSTEM.into(),
            lease: NAME.into(),
            identity: NAME.into(),
            duration_seconds: LEASE_SECONDS,
        };
        // No node sends heartbeats, and none may be given up for that.
        let options = Options {
            controllers: coverage.controllers(),
            node_grace_seconds: u32::MAX,
            ..controller_options()
        };
        let mut bundles = self.all(CONFIG_MAPS).into_iter().filter(|it| it.key().name == "kube-root-ca.crt");
        let bundle = bundles.next().map(|it| it.to_value(Detail::WithoutManagedFields)).unwrap_or_default();
        let mut manager = Manager::new(self.client.clone(), candidacy, clock);
        add_controllers(&mut manager, &options, bundle["data"]["ca.crt"].as_str().unwrap_or_default())?;
        manager.add(Agents::new(self.supplies.clone()));
        if coverage.can_schedule() {
            manager.add(Scheduler::default());
            manager.add(Provisioners { captured });
        }
        Ok(manager)
    }

    /// What a hook has left behind is no part of the change, so the comparison starts without it.
    pub async fn remove_old_hooks(&mut self, applications: &[Application]) -> Result<()> {
        let mut hooks =
            applications.iter().filter(|it| matches!(it.action, Action::Hook { replaces: true, .. }));
        let Some(first) = hooks.next() else { return Ok(()) };
        for hook in [first].into_iter().chain(hooks).filter(|hook| self.holds(hook)) {
            self.delete(hook).await?;
        }
        self.settle().await;
        self.before = Census::of(self.cache());
        Ok(())
    }

    pub async fn apply(&mut self, applications: &[Application]) -> Result<Vec<Fate>> {
        self.stranded = self.stranded_workloads(applications).into_keys().collect();
        let mut objections = Vec::new();
        for application in applications {
            objections.push(self.unexplained_objection(application).await?);
        }
        let mut fates = Vec::new();
        for (application, objection) in applications.iter().zip(objections) {
            let fate = match (objection, application.request()) {
                (Some(error), _) => Fate::Refused(error),
                (None, _) if !self.holds(application) => Fate::Untried,
                (None, Some(request)) => self.write(application, request).await?,
                (None, None) => self.delete(application).await.map_or_else(Fate::Refused, |()| Fate::Deleted),
            };
            let has_failed = matches!(application.action, Action::Hook { .. })
                && (matches!(fate, Fate::Refused(_)) || !self.runs_to_success(application).await);
            fates.push(fate);
            if has_failed {
                break;
            }
        }
        fates.resize_with(applications.len(), || Fate::Unreached);
        Ok(fates)
    }

    async fn runs_to_success(&self, Application { resource, key, .. }: &Application) -> bool {
        if ![JOBS, PODS].contains(&resource.id.as_str()) {
            return true;
        }
        self.settle().await;
        self.cache().get(&resource.id, key).is_none_or(|hook| Standing::of(&hook).is_whole())
    }

    /// The workloads within the applications' reach that could not start another pod, each with what it lacks.
    fn stranded_workloads(&self, applications: &[Application]) -> BTreeMap<Uid, String> {
        let namespaces: BTreeSet<_> = applications
            .iter()
            .map(|it| if it.resource.id.as_str() == NAMESPACES { &it.key.name } else { &it.key.namespace })
            .collect();
        let deletes_class =
            applications.iter().any(|it| matches!(it.action, Action::Delete) && !it.resource.is_namespaced());
        let lasting = WORKLOADS.iter().filter(|resource| **resource != JOBS).flat_map(|it| self.all(it));
        let near = lasting.filter(|workload| deletes_class || namespaces.contains(&workload.key().namespace));
        let own = near.filter(|workload| !comparison::is_part_of_deployment(workload));
        own.filter_map(|it| Some((it.uid().clone(), self.supplies.lack_of_next_pod(&it)?))).collect()
    }

    fn holds(&self, Application { resource, .. }: &Application) -> bool {
        coverage::is_copied(resource) && self.cluster.api().registry().find(&resource.id, "").is_ok()
    }

    /// The real cluster's objection, unless the untouched copy makes the same, give or take its figures.
    async fn unexplained_objection(&self, application: &Application) -> Result<Option<ApiError>> {
        let Some((objection, request)) = application.objection.as_ref().zip(application.request()) else {
            return Ok(None);
        };
        let mut request = request_for_copy(application, request)?;
        request.options.get_or_insert_default().dry_run = true;
        let is_same = |error: ApiError| match objection.cause {
            Some(cause) => error.cause == Some(cause),
            None => error.message == objection.message,
        };
        let is_shared = self.holds(application) && self.client.patch(request).await.is_err_and(is_same);
        Ok((!is_shared).then(|| objection.clone()))
    }

    async fn write(&self, application: &Application, request: &proto::PatchRequest) -> Result<Fate> {
        let request = request_for_copy(application, request)?;
        let before =
            self.client.get(proto::GetRequest { target: request.target.clone(), ..Default::default() });
        let before = before.await.map_or(Ok(Value::Null), |object| serde_json::from_str(&object.json))?;
        let after: Value = match self.client.patch(request).await {
            Ok(reply) => serde_json::from_str(&reply.object.unwrap_or_default().json)?,
            Err(error) => return Ok(Fate::Refused(error)),
        };
        Ok(Fate::Written { before, after })
    }

    async fn delete(&self, Application { resource, key, .. }: &Application) -> Result<(), ApiError> {
        let propagation = proto::deletion::Propagation::Background.into();
        let request = proto::DeleteRequest {
            target: Some(proto::Target::new(resource, key)),
            deletion: Some(proto::Deletion { propagation, ..Default::default() }),
            options: None,
        };
        match self.client.delete(request).await {
            Err(error) if error.reason != ErrorReason::NotFound => Err(error),
            _ => Ok(()),
        }
    }

    /// As `kubectl drain --ignore-daemonsets --force` does: evicts again for as long as that leads anywhere.
    pub async fn drain(&mut self, nodes: &[String]) -> Result<()> {
        for node in nodes {
            let target = Target::new(NODES, ObjectKey::cluster_wide(node));
            let cordon = json!({"spec": {"unschedulable": true}}).into();
            self.cluster.api().patch(&User::system(), target, PatchType::Merge, cordon, own()).await?;
        }
        let mut waiting: Vec<Meta> = Vec::new();
        for node in nodes.iter().collect::<BTreeSet<_>>() {
            let fields = FieldSelector::equal("spec.nodeName", node);
            for pod in self.cache().select(&Selection { fields, ..Selection::all(PODS) }) {
                let pod = PodView::decode(&pod.to_json(Detail::WithoutManagedFields))?.metadata;
                let is_daemon = pod.controller().is_some_and(|owner| owner.is_a(DaemonSet::resource()));
                waiting.extend((!is_daemon).then_some(pod));
            }
        }
        let mut left = usize::MAX;
        while !waiting.is_empty() && waiting.len() < left {
            left = waiting.len();
            for pod in std::mem::take(&mut waiting) {
                let refusal = self.evict(&pod).await.err().filter(|error| !error.is_stale_view());
                self.evictions.insert(pod.uid.clone(), refusal.clone());
                waiting.extend(refusal.map(|_| pod));
            }
            self.settle().await;
        }
        Ok(())
    }

    async fn evict(&self, pod: &Meta) -> Result<(), ApiError> {
        let eviction = json!({
            "apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name},
            "deleteOptions": {"preconditions": {"uid": pod.uid}},
        });
        let target = Target::new(PODS, pod.key()).subresource("eviction");
        self.cluster.api().create(&User::system(), target, eviction.into(), own()).await.map(drop)
    }

    /// Lets time pass until nothing has changed for a while, and no workload that has moved waits for a timer.
    pub async fn settle(&self) {
        let (mut seen, mut still, mut patience) = (self.last_change(), Duration::ZERO, QUIET);
        while still < patience {
            let step = still.max(QUIET).min(patience - still);
            sleep(step).await;
            if self.last_change() != seen {
                (seen, still, patience) = (self.last_change(), Duration::ZERO, QUIET);
                continue;
            }
            if still.is_zero() && !self.before.revision.is_zero() {
                let workloads = WORKLOADS.iter().flat_map(|resource| self.all(resource));
                let moved = workloads.filter(|workload| workload.revision() > self.before.revision);
                patience += moved.map(|workload| Standing::of(&workload).pause).max().unwrap_or_default();
            }
            still += step;
        }
    }

    /// What has become of the workloads since the copy first came to rest.
    pub fn workloads(&self, applications: &[Application]) -> Vec<Workload> {
        let named = applications.iter().filter_map(|it| self.cache().get(&it.resource.id, &it.key));
        let named: BTreeSet<Uid> = named.map(|object| object.uid().clone()).collect();
        let mut stranded = self.stranded_workloads(applications);
        stranded.retain(|uid, _| named.contains(uid) || !self.stranded.contains(uid));
        let after = Census::of(self.cache());
        comparison::compare(&self.before, &after, &named, stranded, &self.evictions, &self.supplies)
    }

    pub fn elapsed(&self) -> Duration {
        self.began.elapsed()
    }

    fn last_change(&self) -> Option<Revision> {
        let resources = self.supplies.coverage.resources.values().map(|(resource, _)| &resource.id);
        resources.filter(|id| **id != Lease::resource().id).map(|id| self.cache().last_change(id)).max()
    }

    fn cache(&self) -> &Cache {
        &self.supplies.cache
    }

    fn all(&self, resource: &str) -> Vec<Object> {
        self.cache().select(&Selection::all(resource))
    }
}

/// The real cluster has judged addresses and ports, in its own ranges, so the copy takes any of its family.
fn config(capture: &Capture) -> Config {
    Config {
        service_range: if capture.has_v6_services {
            Ipv6Net::default().into()
        } else {
            Ipv4Net::default().into()
        },
        node_ports: 1..=u16::MAX,
        history: HistoryLimits::of(0),
        random: Rng::with_seed(capture.snapshot.revision),
        ..Config::default()
    }
}

/// The copy's revisions have moved on, and the real cluster has judged the one that a manifest states.
fn request_for_copy(application: &Application, request: &proto::PatchRequest) -> Result<proto::PatchRequest> {
    let mut object: Value = serde_json::from_str(&request.json)?;
    if let Some(Value::Object(metadata)) = object.get_mut("metadata") {
        metadata.remove("resourceVersion");
    }
    capture::adapt(application.resource.id.as_str(), &mut object);
    Ok(proto::PatchRequest { json: object.to_string(), ..request.clone() })
}

pub fn own() -> WriteOptions {
    WriteOptions { field_manager: NAME.into(), ..WriteOptions::default() }
}
