//! The node agents of the copy. They start and stop pods at once, and write no more status than controllers read.
//!
//! The real agent on its simulated runtime would run a worker and several writes for each of the cluster's pods. These
//! agents only look at the pods that are pending or being deleted.

use std::{collections::BTreeSet, sync::Arc};

use flyball_api::{
    Condition, ObjectKey, Resources, Uid,
    kinds::{Node, Phase, PodView, RestartPolicy},
};
use flyball_control_loop::{Context, Controller, Plan, Watches, Write};
use flyball_node::admission::Allocations;
use flyball_scheduler::DEFAULT_NAME;

use crate::{
    coverage::{CLAIMS, CONFIG_MAPS, CopyScope, NODES, SECRETS},
    prerequisites::Prerequisites,
};

/// The condition by which a pod in the copy says that its node refuses it.
pub const ADMITTED: &str = "Admitted";

/// One controller for all nodes.
#[derive(Clone)]
pub struct Agents {
    prerequisites: Arc<Prerequisites>,
    /// The pods that lack a ConfigMap, a Secret or a claim, and start when it is created.
    lacking: BTreeSet<ObjectKey>,
    /// Of the pods that named their node themselves, those that found room there.
    admitted: BTreeSet<Uid>,
    /// Those that did not. A real agent would fail them and their controllers would create more, so here they wait.
    refused: BTreeSet<ObjectKey>,
}

impl Controller for Agents {
    const NAME: &'static str = "agents";
    type Key = ObjectKey;

    fn watches(watches: &mut Watches<Self>) {
        watches.reads::<Node>();
        watches.on::<PodView>(|this, change, trigger| {
            if change.new.is_none_or(PodView::is_finished) {
                trigger.queue_all(this.refused.iter().cloned());
            }
            let pod =
                change.new.filter(|pod| pod.status.phase == Phase::Pending || pod.metadata.is_deleting());
            trigger.queue_all(pod.map(|pod| pod.metadata.key()));
        });
        watches.on_any(|this, change, trigger| {
            if [CONFIG_MAPS, SECRETS, CLAIMS].contains(&change.resource.as_str()) {
                let first = ObjectKey::new(change.metadata().latest().namespace.clone(), "");
                let beside = this.lacking.range(&first..).take_while(|pod| pod.namespace == first.namespace);
                trigger.queue_all(beside.cloned());
            }
        });
    }

    fn plan(&mut self, key: &ObjectKey, cx: &Context) -> Plan {
        let was_lacking = self.lacking.remove(key);
        self.refused.remove(key);
        let Some(pod) = cx.cluster.get::<PodView>(key).filter(|pod| self.has_agent(pod, cx)) else {
            return Plan::idle();
        };
        if pod.metadata.is_deleting() {
            return stop(pod);
        }
        if let Some(objection) = self.admit(pod, cx) {
            self.refused.insert(key.clone());
            let report = Write::update_status(pod, |pod| pod.status.conditions.set(objection, cx.now));
            return Plan::idle().with(report, "refused");
        }
        if self.prerequisites.missing_for_pod(pod).is_some() {
            self.lacking.insert(key.clone());
            return Plan::idle();
        }
        // A pod that the real agent has accepted and not started has a problem that the copy cannot see.
        let is_new = pod.status.start_time.is_none() || was_lacking;
        if is_new && pod.status.phase == Phase::Pending { start(pod, cx) } else { Plan::idle() }
    }
}

impl Agents {
    pub fn new(prerequisites: Arc<Prerequisites>) -> Self {
        Self { prerequisites, lacking: BTreeSet::new(), admitted: BTreeSet::new(), refused: BTreeSet::new() }
    }

    /// Returns the `Admitted` condition if the node rejects the pod.
    fn admit(&mut self, pod: &PodView, cx: &Context) -> Option<Condition> {
        let has_room = |pod: &PodView| {
            let is_scheduled = pod.status.conditions.is_true("PodScheduled");
            is_scheduled || pod.status.start_time.is_some() || self.admitted.contains(&pod.metadata.uid)
        };
        let node = pod.node().and_then(|name| cx.cluster.get::<Node>(&ObjectKey::cluster_wide(name.clone())));
        let node = node.filter(|_| !has_room(pod))?;
        let name = &node.metadata.name;
        let allocations: Allocations =
            cx.cluster.pods_on(name).into_iter().filter(|pod| has_room(pod)).collect();
        if let Err(objection) = allocations.check_fit(&pod.spec, Some(node), &Resources::default()) {
            let message = format!("node {name} refuses it: {}", objection.message);
            return Some(Condition::new(ADMITTED, false).because(&objection.reason, message));
        }
        self.admitted.insert(pod.metadata.uid.clone());
        None
    }

    /// Whether an agent acts on the pod. One whose scheduler does not run in the copy is started without a node.
    fn has_agent(&self, pod: &PodView, cx: &Context) -> bool {
        let coverage = &self.prerequisites.coverage;
        match pod.node() {
            Some(_) if coverage.reach(NODES) == CopyScope::Nowhere => true,
            Some(name) => cx.cluster.get(&ObjectKey::cluster_wide(name.clone())).is_some_and(Node::is_ready),
            None if pod.status.conditions.get("PodScheduled").is_some() => false,
            None => !coverage.can_schedule() || pod.spec.scheduler_name != DEFAULT_NAME,
        }
    }
}

fn start(pod: &PodView, cx: &Context) -> Plan {
    let lasts = pod.spec.restart_policy == RestartPolicy::Always;
    let report = Write::update_status(pod, |pod| {
        pod.status.start_time = Some(cx.now);
        pod.status.phase = if lasts { Phase::Running } else { Phase::Succeeded };
        pod.status.conditions.set(Condition::new("Ready", lasts), cx.now);
    });
    Plan::idle().with(report, "started")
}

/// Only a pod with a finalizer, such as a Job's, stays long enough for anybody to read how it ended.
fn stop(pod: &PodView) -> Plan {
    let write = if !pod.metadata.finalizers.is_empty() && !pod.is_finished() {
        Write::update_status(pod, |pod| {
            pod.status.phase = Phase::Failed;
            pod.status.conditions.remove("Ready");
        })
    } else {
        (pod.metadata.deletion_grace_period_seconds != Some(0)).then(|| Write::delete(pod).at_once())
    };
    Plan::idle().with(write, "stopped")
}
