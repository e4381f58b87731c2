//! A running copy of the cluster: its API server, controllers and scheduler, on a virtual clock.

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
    Action, Capture, Operation, OperationResult, Proposal, Workload, capture,
    comparison::{self, Evictions, State},
    coverage::{self, CONFIG_MAPS, JOBS, NAMESPACES, NODES, PODS, SECRETS, WORKLOADS},
    placeholders,
    prerequisites::Prerequisites,
    progress::Progress,
    simulated::{Agents, Provisioners},
};
use flyball_memory_cluster::{Cluster, Identity, controller_options, in_virtual_time};

const NAME: &str = "forecast";
/// Long, since nobody competes for the Lease and each renewal would be a write.
const LEASE_SECONDS: u32 = 86_400;
/// The copy has settled after this long without a write. It is longer than the first backoffs after a refused write.
const SETTLE_TIME: Duration = Duration::from_secs(3);
/// A run is given up after this many writes, and some more for each object that it began with.
const MAX_WRITES: usize = 50_000;
const WRITES_PER_OBJECT: usize = 10;

pub struct ClusterCopy {
    cluster: Cluster,
    client: Client,
    prerequisites: Arc<Prerequisites>,
    /// The state when the copy first settled, and when that was.
    before: State,
    began: Instant,
    evictions: Evictions,
    /// The workloads that could not have started another pod before the proposal either.
    unstartable: BTreeSet<Uid>,
}

impl ClusterCopy {
    /// Starts a copy, lets it settle, and hands it to `scenario`.
    pub fn run<T>(
        capture: &Capture,
        proposal: &Proposal,
        now: Timestamp,
        scenario: impl AsyncFnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let max_writes = MAX_WRITES + WRITES_PER_OBJECT * capture.snapshot.entries.len();
        in_virtual_time(async {
            let store = Arc::new(MemoryStore::from(capture.snapshot.clone()));
            let mut too_many = store.subscribe().await?.1.skip(max_writes);
            let whole = async { scenario(&mut Self::start(store, capture, proposal, now).await?).await };
            tokio::select! {
                biased;
                _ = too_many.next() => bail!("the copy had not come to rest after {max_writes} writes, which is the limit"),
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
        let written = proposal.operations.iter().filter(|it| it.resource.id.as_str() == SECRETS);
        let secrets_with_keys = capture.secrets_with_keys.iter().chain(written.map(|it| &it.key));
        let prerequisites = Arc::new(Prerequisites {
            cache: cluster.api().cache().clone(),
            coverage: capture.coverage.clone(),
            secrets_with_keys: secrets_with_keys.cloned().collect(),
        });
        let (before, evictions, unstartable) = Default::default();
        let mut this =
            Self { cluster, client, prerequisites, before, began: Instant::now(), evictions, unstartable };
        placeholders::create(this.cluster.api(), &capture.coverage, proposal).await?;
        tokio::spawn(this.manager(clock, Revision(capture.snapshot.revision))?.run(|| ()));
        this.settle().await;
        (this.before, this.began) = (State::of(this.cache()), Instant::now());
        Ok(this)
    }

    /// One manager for all, so that each pod is decoded once.
    fn manager(&self, clock: Clock, captured: Revision) -> Result<Manager> {
        let coverage = &self.prerequisites.coverage;
        let candidacy = Candidacy {
            namespace: namespaces::SYSTEM.into(),
            lease: NAME.into(),
            identity: NAME.into(),
            duration_seconds: LEASE_SECONDS,
        };
        // No node sends heartbeats, so none may be marked as lost for missing them.
        let options = Options {
            controllers: coverage.controllers(),
            node_grace_seconds: u32::MAX,
            ..controller_options()
        };
        let mut bundles = self.all(CONFIG_MAPS).into_iter().filter(|it| it.key().name == "kube-root-ca.crt");
        let bundle = bundles.next().map(|it| it.to_value(Detail::WithoutManagedFields)).unwrap_or_default();
        let mut manager = Manager::new(self.client.clone(), candidacy, clock);
        add_controllers(&mut manager, &options, bundle["data"]["ca.crt"].as_str().unwrap_or_default())?;
        manager.add(Agents::new(self.prerequisites.clone()));
        if coverage.can_schedule() {
            manager.add(Scheduler::default());
            manager.add(Provisioners { captured });
        }
        Ok(manager)
    }

    /// What a hook has left behind is no part of the change, so the comparison starts without it.
    pub async fn remove_old_hooks(&mut self, operations: &[Operation]) -> Result<()> {
        let mut hooks =
            operations.iter().filter(|it| matches!(it.action, Action::Hook { replaces: true, .. }));
        let Some(first) = hooks.next() else { return Ok(()) };
        for hook in [first].into_iter().chain(hooks).filter(|hook| self.is_copied(hook)) {
            self.delete(hook).await?;
        }
        self.settle().await;
        self.before = State::of(self.cache());
        Ok(())
    }

    pub async fn apply(&mut self, operations: &[Operation]) -> Result<Vec<OperationResult>> {
        self.unstartable = self.unstartable_workloads(operations).into_keys().collect();
        let mut refusals = Vec::new();
        for operation in operations {
            refusals.push(self.final_refusal(operation).await?);
        }
        let mut results = Vec::new();
        for (operation, refusal) in operations.iter().zip(refusals) {
            let result = match (refusal, operation.request()) {
                (Some(error), _) => OperationResult::Refused(error),
                (None, _) if !self.is_copied(operation) => OperationResult::NotCopied,
                (None, Some(request)) => self.write(operation, request).await?,
                (None, None) => self
                    .delete(operation)
                    .await
                    .map_or_else(OperationResult::Refused, |()| OperationResult::Deleted),
            };
            let has_failed = matches!(operation.action, Action::Hook { .. })
                && (matches!(result, OperationResult::Refused(_)) || !self.runs_to_success(operation).await);
            results.push(result);
            if has_failed {
                break;
            }
        }
        results.resize_with(operations.len(), || OperationResult::Skipped);
        Ok(results)
    }

    async fn runs_to_success(&self, Operation { resource, key, .. }: &Operation) -> bool {
        if ![JOBS, PODS].contains(&resource.id.as_str()) {
            return true;
        }
        self.settle().await;
        self.cache().get(&resource.id, key).is_none_or(|hook| Progress::of(&hook).is_complete())
    }

    /// The workloads that could not start another pod, each with what it lacks. Only those that the operations can
    /// affect are checked.
    fn unstartable_workloads(&self, operations: &[Operation]) -> BTreeMap<Uid, String> {
        let namespaces: BTreeSet<_> = operations
            .iter()
            .map(|it| if it.resource.id.as_str() == NAMESPACES { &it.key.name } else { &it.key.namespace })
            .collect();
        let deletes_class =
            operations.iter().any(|it| matches!(it.action, Action::Delete) && !it.resource.is_namespaced());
        let long_running = WORKLOADS.iter().filter(|resource| **resource != JOBS).flat_map(|it| self.all(it));
        let near =
            long_running.filter(|workload| deletes_class || namespaces.contains(&workload.key().namespace));
        let top_level = near.filter(|workload| !comparison::is_part_of_deployment(workload));
        top_level
            .filter_map(|it| Some((it.uid().clone(), self.prerequisites.missing_for_next_pod(&it)?)))
            .collect()
    }

    fn is_copied(&self, Operation { resource, .. }: &Operation) -> bool {
        coverage::is_copied(resource) && self.cluster.api().registry().find(&resource.id, "").is_ok()
    }

    /// The real cluster's refusal of the dry run, unless the unchanged copy refuses it for the same cause.
    async fn final_refusal(&self, operation: &Operation) -> Result<Option<ApiError>> {
        let Some((refusal, request)) = operation.refusal.as_ref().zip(operation.request()) else {
            return Ok(None);
        };
        let mut request = request_for_copy(operation, request)?;
        request.options.get_or_insert_default().dry_run = true;
        let is_same = |error: ApiError| match refusal.cause {
            Some(cause) => error.cause == Some(cause),
            None => error.message == refusal.message,
        };
        let is_shared = self.is_copied(operation) && self.client.patch(request).await.is_err_and(is_same);
        Ok((!is_shared).then(|| refusal.clone()))
    }

    async fn write(&self, operation: &Operation, request: &proto::PatchRequest) -> Result<OperationResult> {
        let request = request_for_copy(operation, request)?;
        let before =
            self.client.get(proto::GetRequest { target: request.target.clone(), ..Default::default() });
        let before = before.await.map_or(Ok(Value::Null), |object| serde_json::from_str(&object.json))?;
        let after: Value = match self.client.patch(request).await {
            Ok(reply) => serde_json::from_str(&reply.object.unwrap_or_default().json)?,
            Err(error) => return Ok(OperationResult::Refused(error)),
        };
        Ok(OperationResult::Written { before, after })
    }

    async fn delete(&self, Operation { resource, key, .. }: &Operation) -> Result<(), ApiError> {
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

    /// As `kubectl drain --ignore-daemonsets --force` does: retries the evictions for as long as some succeed.
    pub async fn drain(&mut self, nodes: &[String]) -> Result<()> {
        for node in nodes {
            let target = Target::new(NODES, ObjectKey::cluster_wide(node));
            let cordon = json!({"spec": {"unschedulable": true}}).into();
            self.cluster
                .api()
                .patch(&User::system(), target, PatchType::Merge, cordon, write_options())
                .await?;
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
        self.cluster.api().create(&User::system(), target, eviction.into(), write_options()).await.map(drop)
    }

    /// Lets time pass until nothing has changed for a while, and no workload that has changed waits for a timer.
    pub async fn settle(&self) {
        let (mut seen, mut idle, mut timeout) = (self.last_change(), Duration::ZERO, SETTLE_TIME);
        while idle < timeout {
            let step = idle.max(SETTLE_TIME).min(timeout - idle);
            sleep(step).await;
            if self.last_change() != seen {
                (seen, idle, timeout) = (self.last_change(), Duration::ZERO, SETTLE_TIME);
                continue;
            }
            if idle.is_zero() && !self.before.revision.is_zero() {
                let workloads = WORKLOADS.iter().flat_map(|resource| self.all(resource));
                let moved = workloads.filter(|workload| workload.revision() > self.before.revision);
                timeout += moved.map(|workload| Progress::of(&workload).next_timer).max().unwrap_or_default();
            }
            idle += step;
        }
    }

    /// What has become of the workloads since the copy first settled.
    pub fn workloads(&self, operations: &[Operation]) -> Vec<Workload> {
        let named = operations.iter().filter_map(|it| self.cache().get(&it.resource.id, &it.key));
        let named: BTreeSet<Uid> = named.map(|object| object.uid().clone()).collect();
        let mut unstartable = self.unstartable_workloads(operations);
        unstartable.retain(|uid, _| named.contains(uid) || !self.unstartable.contains(uid));
        let after = State::of(self.cache());
        comparison::compare(&self.before, &after, &named, unstartable, &self.evictions, &self.prerequisites)
    }

    pub fn elapsed(&self) -> Duration {
        self.began.elapsed()
    }

    fn last_change(&self) -> Option<Revision> {
        let resources = self.prerequisites.coverage.resources.values().map(|(resource, _)| &resource.id);
        resources.filter(|id| **id != Lease::resource().id).map(|id| self.cache().last_change(id)).max()
    }

    fn cache(&self) -> &Cache {
        &self.prerequisites.cache
    }

    fn all(&self, resource: &str) -> Vec<Object> {
        self.cache().select(&Selection::all(resource))
    }
}

/// The real cluster has validated addresses and ports against its own ranges, so the copy accepts any of the family.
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

/// Drops the manifest's `resourceVersion`, which the real cluster has checked and the copy may be past.
fn request_for_copy(operation: &Operation, request: &proto::PatchRequest) -> Result<proto::PatchRequest> {
    let mut object: Value = serde_json::from_str(&request.json)?;
    if let Some(Value::Object(metadata)) = object.get_mut("metadata") {
        metadata.remove("resourceVersion");
    }
    capture::adapt(operation.resource.id.as_str(), &mut object);
    Ok(proto::PatchRequest { json: object.to_string(), ..request.clone() })
}

pub fn write_options() -> WriteOptions {
    WriteOptions { field_manager: NAME.into(), ..WriteOptions::default() }
}
