//! What a real cluster has around its control plane: node agents, and other people's schedulers and
//! provisioners. Here they do what they are asked at once, and leave alone what they have dealt with before.

use std::{collections::BTreeSet, sync::Arc};

use flyball_api::{
    Condition, Meta, ObjectKey, Resources, Revision, Uid,
    kinds::{Node, PersistentVolume, PersistentVolumeClaim, Phase, PodView, RestartPolicy},
    volumes::{self, LOCAL_PROVISIONER, STORAGE_PROVISIONER},
};
use flyball_control_loop::{Context, Controller, Plan, Watches, Write};
use flyball_node::admission::Allocations;
use flyball_scheduler::DEFAULT_NAME;
use k8s_openapi::api::core::v1::{CSIPersistentVolumeSource, PersistentVolumeSpec};

use crate::{
    coverage::{CLAIMS, CONFIG_MAPS, NODES, Reach, SECRETS},
    needs::Supplies,
};

/// The condition by which a pod in the copy says that its node refuses it.
pub const ADMITTED: &str = "Admitted";

/// The agents of all nodes. It does nothing for a running pod until that is deleted.
#[derive(Clone)]
pub struct Agents {
    supplies: Arc<Supplies>,
    /// The pods that were seen to lack something, and start when it comes.
    lacking: BTreeSet<ObjectKey>,
    /// Of the pods that named their node themselves, those that found room there.
    admitted: BTreeSet<Uid>,
    /// And those that did not. A real agent fails them and their controllers try again, so here they wait.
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
        let Some(pod) = cx.cluster.get::<PodView>(key).filter(|pod| self.is_attended(pod, cx)) else {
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
        if self.supplies.lack(pod).is_some() {
            self.lacking.insert(key.clone());
            return Plan::idle();
        }
        // One that its agent has taken up and not started has some trouble that cannot be seen from here.
        let is_new = pod.status.start_time.is_none() || was_lacking;
        if is_new && pod.status.phase == Phase::Pending { start(pod, cx) } else { Plan::idle() }
    }
}

impl Agents {
    pub fn new(supplies: Arc<Supplies>) -> Self {
        Self { supplies, lacking: BTreeSet::new(), admitted: BTreeSet::new(), refused: BTreeSet::new() }
    }

    /// Returns the node's objection, if it has one.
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

    /// A pod whose scheduler does not run in the copy starts on no node at all.
    fn is_attended(&self, pod: &PodView, cx: &Context) -> bool {
        let coverage = &self.supplies.coverage;
        match pod.node() {
            Some(_) if coverage.reach(NODES) == Reach::Nowhere => true,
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

/// Every provisioner but the built-in one.
#[derive(Clone)]
pub struct Provisioners {
    /// An order that was open at this revision is one that they have failed to fill.
    pub captured: Revision,
}

impl Controller for Provisioners {
    const NAME: &'static str = "provisioners";
    type Key = ObjectKey;

    fn watches(watches: &mut Watches<Self>) {
        watches.plans::<PersistentVolumeClaim>();
        watches.reads::<PersistentVolume>();
    }

    fn plan(&mut self, key: &ObjectKey, cx: &Context) -> Plan {
        let is_open = |claim: &&PersistentVolumeClaim| {
            claim.volume().is_none() && claim.metadata.revision > self.captured
        };
        let volume = cx.cluster.get(key).filter(is_open).and_then(ordered_by);
        let volume = volume.filter(|it| cx.cluster.get::<PersistentVolume>(&it.metadata.key()).is_none());
        Plan::idle().with(volume.as_ref().map(Write::create), "ordered")
    }
}

fn ordered_by(claim: &PersistentVolumeClaim) -> Option<PersistentVolume> {
    claim.metadata.annotation(STORAGE_PROVISIONER).filter(|provisioner| *provisioner != LOCAL_PROVISIONER)?;
    let name = format!("pvc-{}", claim.metadata.uid);
    let source = CSIPersistentVolumeSource {
        driver: "stand-in".into(),
        volume_handle: name.clone(),
        ..Default::default()
    };
    let spec = PersistentVolumeSpec {
        storage_class_name: Some(claim.class().into()),
        access_modes: claim.spec.access_modes.clone(),
        volume_mode: claim.spec.volume_mode.clone(),
        volume_attributes_class_name: claim.spec.volume_attributes_class_name.clone(),
        capacity: claim.spec.resources.as_ref()?.requests.clone(),
        csi: Some(source),
        ..PersistentVolumeSpec::default()
    };
    let metadata = Meta::named(&ObjectKey::cluster_wide(name));
    let mut volume = PersistentVolume { metadata, spec, ..PersistentVolume::default() };
    volumes::reserve(&mut volume, claim);
    Some(volume)
}
