//! Keeps a Node registered and up to date, and renews its Lease.
//!
//! The Node is written only when it differs from what the agent knows, as after the control plane has marked it as
//! lost. At rest, a node costs one small write per heartbeat.

mod deletion;

use std::{env::consts, sync::Arc, time::Duration};

use flyball_api::{
    ApiError, Condition, ErrorReason, Kind, Meta, ObjectKey, OwnerReference, Revision, SmolStr,
    kinds::{Lease, Node, NodeStatus},
    placement::{ARCH_LABEL, HOSTNAME_LABEL, OS_LABEL},
    proto::{CreateRequest, PatchRequest, Target, WriteOptions},
    volumes::{LOCAL_ROOT, SIMULATED_ROOT},
    well_known::namespaces,
};
use flyball_client::Client;
use flyball_node::client::{WRITE_RETRY, write_options};
use flyball_runtime::{Machine, host};
use jiff::Timestamp;
use k8s_openapi::{api::core::v1::NodeAddress, apimachinery::pkg::apis::meta::v1::MicroTime};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{
    sync::{mpsc, watch},
    time::{Instant, MissedTickBehavior, interval_at, sleep, timeout},
};
use tracing::{debug, warn};

use crate::{context::Context, plan::whole_second};

pub const RUNTIME_LABEL: &str = Node::RUNTIME_LABEL;
const HEARTBEATS_PER_LEASE: u64 = 4;
const HEALTHY_CHECK_PERIOD: Duration = Duration::from_secs(5);
const UNHEALTHY_CHECK_PERIOD: Duration = Duration::from_millis(200);
const RUNTIME_GRACE_PERIOD: Duration = Duration::from_secs(30);
/// Tools read the level of the API from a node's version.
const KUBELET_VERSION: &str = "v1.34.0+flyball";

/// What the watch has shown of one Node.
pub struct NodeWatch {
    pub node: watch::Sender<Option<Arc<Node>>>,
    /// The last revision at which the Node existed, if it has ever vanished.
    vanished_after: Arc<Mutex<Option<Revision>>>,
}

impl NodeWatch {
    pub fn new(existing: Option<&Node>) -> Self {
        Self { node: watch::Sender::new(existing.cloned().map(Arc::new)), vanished_after: Arc::default() }
    }

    pub fn reporter(&self, context: Arc<Context>, name: SmolStr) -> NodeReporter {
        let (updates, vanished_after) = (self.node.subscribe(), self.vanished_after.clone());
        NodeReporter { context, name, updates, vanished_after, deleted_after: None }
    }

    /// `before` is the revision that the watch had reached before this change.
    pub fn update(&self, node: Option<Arc<Node>>, before: Revision) {
        if node.is_none() {
            *self.vanished_after.lock() = Some(before);
        }
        self.node.send_replace(node);
    }
}

#[derive(Clone)]
pub struct NodeReporter {
    context: Arc<Context>,
    name: SmolStr,
    updates: watch::Receiver<Option<Arc<Node>>>,
    vanished_after: Arc<Mutex<Option<Revision>>>,
    /// Equals `vanished_after` once that is known to have been a deletion.
    deleted_after: Option<Revision>,
}

impl NodeReporter {
    /// Drops `pending` once the node is registered.
    pub async fn maintain(mut self, pending: mpsc::Sender<()>) {
        let (mut pending, mut failures) = (Some(pending), 0_u32);
        let mut conditions = self.context.conditions.subscribe();
        loop {
            let seen = self.updates.borrow_and_update().clone();
            match Box::pin(self.register(seen.as_deref(), pending.is_some())).await {
                Ok(()) => (pending, failures) = (None, 0),
                Err(error) => {
                    failures = failures.saturating_add(1);
                    if !error.is_stale_view() && flyball_client::is_worth_warning(&error, failures) {
                        warn!(node = %self.name, %error, "cannot register");
                    }
                }
            }
            tokio::select! {
                biased;
                changed = self.updates.changed() => if changed.is_err() { return },
                _ = conditions.changed() => {}
                () = sleep(WRITE_RETRY.after(failures)), if failures > 0 => {}
            }
        }
    }

    /// Whether the missing Node was deleted, and not lost by the store.
    async fn was_deleted(&mut self) -> Result<bool, ApiError> {
        let Some(last_seen) = *self.vanished_after.lock() else { return Ok(false) };
        if self.deleted_after != Some(last_seen)
            && deletion::was_deleted(&self.context.client.api, &self.name, last_seen).await?
        {
            warn!(node = %self.name, "the Node was deleted; start this agent again to register it");
            self.deleted_after = Some(last_seen);
        }
        Ok(self.deleted_after == Some(last_seen))
    }

    async fn register(&mut self, seen: Option<&Node>, is_first_time: bool) -> Result<(), ApiError> {
        if seen.is_none() && self.was_deleted().await? {
            return Ok(());
        }
        let (context, key) = (&self.context, ObjectKey::cluster_wide(self.name.clone()));
        let (machine, now) = (context.runtime.machine(), context.clock.now());
        let with_own_fields = |node| with_own_fields(node, machine, &context.conditions.borrow(), now);
        let Some(seen) = seen else {
            let mut node = with_own_fields(Node { metadata: Meta::named(&key), ..Node::default() }).encode();
            node["status"]["nodeInfo"] = node_info(machine);
            if let Some(range) = machine.pod_range {
                node["spec"] = json!({"podCIDR": range, "podCIDRs": [range]});
            }
            return context.client.create(Target::new(Node::resource(), &key), &node).await.map(drop);
        };
        let mut desired = with_own_fields(seen.clone());
        if desired.metadata != seen.metadata {
            let Meta { labels, annotations, .. } = &desired.metadata;
            let patch = json!({"metadata": {"labels": labels, "annotations": annotations}});
            desired.metadata = context.client.patch(seen, "", patch).await?.metadata;
        }
        if is_first_time || desired.status != seen.status {
            let mut patch = json!({"status": desired.status});
            patch["status"]["nodeInfo"] = node_info(machine);
            context.client.patch(&desired, "status", patch).await?;
        }
        Ok(())
    }

    /// Renews the Lease at once, and then in each period from `first_beat` on.
    pub async fn heartbeat(mut self, client: Client, period: Duration, first_beat: Instant) {
        let (mut beats, mut failures) = (interval_at(first_beat, period), 0_u32);
        beats.set_missed_tick_behavior(MissedTickBehavior::Skip);
        loop {
            let Ok(Some(node)) = self.updates.wait_for(Option::is_some).await.map(|node| node.clone()) else {
                return;
            };
            let renewed = timeout(period, Box::pin(self.renew(&client, &node, period))).await;
            if let Ok(Ok(())) = renewed {
                failures = 0;
                beats.tick().await;
            } else {
                failures = failures.saturating_add(1);
                debug!(node = %self.name, ?renewed, "cannot renew the lease");
                sleep(WRITE_RETRY.after(failures).min(period)).await;
            }
        }
    }

    async fn renew(&self, client: &Client, node: &Node, period: Duration) -> Result<(), ApiError> {
        let key = ObjectKey::new(namespaces::NODE_LEASE, self.name.clone());
        let owner = OwnerReference {
            controller: false,
            block_owner_deletion: false,
            ..OwnerReference::controller(node)
        };
        let mut lease = Lease {
            metadata: Meta { owner_references: vec![owner], ..Meta::named(&key) },
            ..Lease::default()
        };
        lease.spec.holder_identity = Some(self.name.to_string());
        lease.spec.lease_duration_seconds = (period.as_secs() * HEARTBEATS_PER_LEASE).max(1).try_into().ok();
        lease.spec.renew_time = Some(MicroTime(self.context.clock.now()));
        let (target, json) = (Some(Target::new(Lease::resource(), &key)), lease.encode().to_string());
        let options = Some(WriteOptions { quiet: true, ..write_options() });
        let create = CreateRequest { target: target.clone(), json: json.clone(), options: options.clone() };
        match client.patch(PatchRequest { target, json, options, ..PatchRequest::default() }).await {
            Err(error) if error.reason == ErrorReason::NotFound => client.create(create).await,
            patched => patched,
        }
        .map(drop)
    }
}

/// Drops `_pending` once the node is removed.
pub async fn remove(context: Arc<Context>, node: Meta, _pending: mpsc::Sender<()>) {
    while let Err(error) = context.client.delete::<Node>(&node).await {
        warn!(node = %node.name, %error, "cannot remove a surplus node");
        sleep(WRITE_RETRY.longest).await;
    }
}

/// Keeps the Ready condition in line with the runtime's health, with a grace period for a restart of the runtime.
pub async fn watch_runtime(context: Arc<Context>) {
    let mut last_healthy = None;
    loop {
        let health = context.runtime.health().await;
        let pause = if health.is_ok() { HEALTHY_CHECK_PERIOD } else { UNHEALTHY_CHECK_PERIOD };
        last_healthy = health.is_ok().then(Instant::now).or(last_healthy);
        if health.is_ok() || last_healthy.is_none_or(|last| last.elapsed() > RUNTIME_GRACE_PERIOD) {
            context.set_condition(readiness(health));
        }
        sleep(pause).await;
    }
}

pub fn readiness(health: Result<(), String>) -> Condition {
    match health {
        Ok(()) => Condition::new("Ready", true).because("KubeletReady", "The node agent is running"),
        Err(why) => Condition::new("Ready", false).because("KubeletNotReady", why),
    }
}

pub fn healthy_conditions() -> Vec<Condition> {
    vec![
        Condition::new("MemoryPressure", false).because("KubeletHasSufficientMemory", ""),
        Condition::new("DiskPressure", false).because("KubeletHasNoDiskPressure", ""),
        Condition::new("PIDPressure", false).because("KubeletHasSufficientPID", ""),
        readiness(Ok(())),
    ]
}

/// `node` with the fields that the agent owns set, and all others kept.
fn with_own_fields(mut node: Node, machine: &Machine, reported: &[Condition], now: Timestamp) -> Node {
    let meta = &mut node.metadata;
    for (key, value) in [
        (HOSTNAME_LABEL, meta.name.as_str()),
        (OS_LABEL, consts::OS),
        (ARCH_LABEL, architecture()),
        (RUNTIME_LABEL, machine.runtime),
    ] {
        meta.labels.insert(key, value);
    }
    let volume_root =
        machine.volume_root.as_ref().map_or(SIMULATED_ROOT.into(), |root| root.to_string_lossy());
    meta.annotations.insert(LOCAL_ROOT.into(), volume_root.into());

    let NodeStatus { capacity, allocatable, conditions, addresses, .. } = &mut node.status;
    machine.capacity.iter().for_each(|(name, &amount)| capacity.insert(name.clone(), amount));
    // Extended resources that someone has advertised become allocatable.
    capacity.iter().for_each(|(name, &amount)| allocatable.insert(name.clone(), amount));
    *addresses = [("InternalIP", machine.address.to_string()), ("Hostname", meta.name.to_string())]
        .map(|(type_, address)| NodeAddress { type_: type_.into(), address })
        .into();
    for found in reported {
        if conditions
            .get(&found.type_)
            .is_none_or(|seen| (seen.status, &seen.message) != (found.status, &found.message))
        {
            let now = whole_second(now);
            conditions.set(Condition { last_heartbeat_time: Some(now), ..found.clone() }, now);
        }
    }
    node
}

fn node_info(machine: &Machine) -> Value {
    let mut info = json!({
        "architecture": architecture(),
        "operatingSystem": consts::OS,
        "osImage": "Linux",
        "kernelVersion": machine.kernel,
        "kubeletVersion": KUBELET_VERSION,
        "containerRuntimeVersion": machine.version,
    });
    if machine.runs_programs() {
        host::identity().for_each(|(field, value)| info[field] = value.into());
    }
    info
}

/// The CPU's architecture, by Go's name for it, which Kubernetes uses.
fn architecture() -> &'static str {
    match consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use flyball_api::{ConditionStatus, Quantity};
    use flyball_control_loop::Clock;
    use flyball_runtime::{Runtime, SimulatedRuntime};

    use super::*;

    #[test]
    fn only_the_fields_that_the_agent_owns_are_set() {
        let runtime = SimulatedRuntime::new("10.0.0.0/24".parse().unwrap(), Clock::System).unwrap();
        let at = |second| Timestamp::from_second(second).unwrap();
        let mut node = with_own_fields(Node::default(), runtime.machine(), &healthy_conditions(), at(1));
        assert!(node.is_ready());
        assert_eq!(with_own_fields(node.clone(), runtime.machine(), &healthy_conditions(), at(2)), node);

        node.status.conditions.set(Condition::new("Ready", ConditionStatus::Unknown), at(3));
        node.status.conditions.set(Condition::new("KernelDeadlock", true), at(3));
        node.status.capacity.insert("example.com/gpu", Quantity::from_units(2));
        let status = with_own_fields(node, runtime.machine(), &healthy_conditions(), at(4)).status;
        let ready = status.conditions.get("Ready").unwrap();
        assert_eq!((ready.status, ready.last_transition_time), (ConditionStatus::True, Some(at(4))));
        assert!(status.conditions.is_true("KernelDeadlock"));
        assert_eq!(status.allocatable.amount("example.com/gpu").units(), 2);
    }
}
