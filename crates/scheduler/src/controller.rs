//! The scheduler as a controller. It maintains the cache, makes a decision for each pending pod, and assumes
//! that decision until the snapshot shows its result.

#[cfg(test)]
mod random_tests;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use flyball_api::{
    ObjectKey, SmolStr,
    kinds::{
        CsiNode, Namespace, Node, PersistentVolume, PersistentVolumeClaim, PodDisruptionBudget, PodView,
        StorageClass,
    },
    volumes,
    well_known::leases,
};
use flyball_control_loop::{
    Change, Context, Controller, Index, Plan, Snapshot, Trigger, Watches, after_seconds,
};
use jiff::Timestamp;
use smol_str::format_smolstr;

use crate::{
    cache::{self, CacheEvent, NodeCache, Placement, Until},
    decision::{self, Decision},
    diagnosis::Diagnosis,
    plans::{self, Why},
    pod_info::PodInfo,
    preemption::{Budgets, PendingDisruptions},
    requirements::{Nomination, PodRequirements},
    state::{AssumedClaim, AssumedClaims, State},
    storage::ClaimBinding,
    unschedulable::{Report, UnschedulablePods},
};

/// The `schedulerName` of a pod that gives none.
pub const DEFAULT_NAME: &str = "default-scheduler";
/// A pod's condition is rewritten at most this often if only the numbers in its message have changed.
const SECONDS_BETWEEN_REPORTS: i64 = 30;

static PENDING_BY_CLAIM: Index<PodView> = Index(|pod| {
    pod.claims().filter(|_| cache::is_pending(pod)).map(|claim| format_smolstr!("{claim}")).collect()
});

#[derive(Clone)]
pub struct Scheduler {
    name: SmolStr,
    cache: NodeCache,
    assumed_claims: AssumedClaims,
    pending_disruptions: PendingDisruptions,
    unschedulable: UnschedulablePods,
}

impl Default for Scheduler {
    fn default() -> Self {
        Self::named(DEFAULT_NAME)
    }
}

impl Controller for Scheduler {
    const NAME: &'static str = DEFAULT_NAME;

    type Key = ObjectKey;

    fn watches(watches: &mut Watches<Self>) {
        watches.on(Self::on_pod);
        watches.on(Self::on_volume);
        watches.on::<Node>(|this, change, _| this.cache.track_node(&change));
        watches.on_metadata::<Namespace>(|this, change, _| {
            this.cache.track_namespace(&change.latest().name, change.new.map(|meta| &meta.labels));
        });
        watches.on::<PersistentVolumeClaim>(|_, change, trigger| {
            trigger.queue_all(users(&change.latest().metadata.key(), trigger.cluster));
        });
        watches.on::<StorageClass>(|this, _, _| {
            this.unschedulable.retry_where(|needs| !needs.claims.is_empty())
        });
        watches.on::<CsiNode>(|this, _, _| this.unschedulable.retry_where(|needs| !needs.claims.is_empty()));
        watches.on::<PodDisruptionBudget>(|this, change, _| {
            this.pending_disruptions.remove(&change.latest().metadata.key());
        });
    }

    fn plan(&mut self, key: &ObjectKey, cx: &Context) -> Plan {
        let kept = self.cache.release(key, Until::PlannedAgain);
        let mut plan = Plan::idle();
        match cx.cluster.get(key).filter(|pod| self.is_responsible_for(pod)) {
            Some(pod) if pod.spec.scheduling_gates.is_empty() => {
                plan = self.schedule(pod, kept.as_deref(), cx.cluster, cx.now)
            }
            Some(_) => plan.wait(Why::Gated),
            None => {}
        }
        plan
    }

    fn priority(&self, key: &ObjectKey, cluster: &Snapshot) -> i32 {
        cluster.get::<PodView>(key).map_or(0, |pod| pod.spec.priority)
    }

    fn settled(&mut self, key: &ObjectKey, trigger: &mut Trigger<ObjectKey>) {
        self.cache.release(key, Until::Settled);
        if let Some(pod) = trigger.cluster.get(key).filter(|pod| cache::is_pending(pod)) {
            if self.cache.nominated_node(key) != pod.status.nominated_node_name.as_ref() {
                // The nomination was not written. Forget the pod, so that the room this frees does not retry it
                // before its backoff ends.
                self.unschedulable.leave(key);
            }
            self.cache.confirm_nomination(pod);
        }
        for (claim, assumed_claim) in
            self.assumed_claims.extract_if(.., |_, assumed_claim| assumed_claim.pod == *key)
        {
            trigger.queue_all(users(&claim, trigger.cluster).filter(|user| user != key));
            if let Some(volume) = assumed_claim.volume.and_then(|volume| trigger.cluster.get(&volume)) {
                retry_for_volume(volume, &mut self.unschedulable, trigger.cluster);
            }
        }
    }

    fn between_plans(&mut self, trigger: &mut Trigger<ObjectKey>) {
        for event in self.cache.take_events() {
            self.unschedulable.on_event(&event, &self.cache);
            self.queue_affected(&event, trigger);
        }
        let state =
            State { cluster: trigger.cluster, cache: &self.cache, assumed_claims: &self.assumed_claims };
        trigger.queue_all(self.unschedulable.due(state));
    }
}

impl Scheduler {
    /// Places the pods that have this `schedulerName`.
    pub fn named(name: &str) -> Self {
        let (cache, assumed_claims, pending_disruptions, unschedulable) = Default::default();
        Self { name: name.into(), cache, assumed_claims, pending_disruptions, unschedulable }
    }

    /// The Lease in `kube-system` for which the replicas of this scheduler compete.
    pub fn lease(&self) -> &str {
        if self.name == DEFAULT_NAME { leases::SCHEDULER } else { &self.name }
    }

    fn is_responsible_for(&self, pod: &PodView) -> bool {
        cache::is_pending(pod) && pod.spec.scheduler_name == self.name
    }

    fn schedule(&mut self, pod: &PodView, kept: Option<&str>, cluster: &Snapshot, now: Timestamp) -> Plan {
        let pod_info = Arc::new(PodInfo::of(pod));
        let needs = PodRequirements::of(pod, &pod_info, &self.cache);
        if let Some(diagnosis) = self.unschedulable.cached_diagnosis(&needs, self.cache.generation()) {
            return self.mark_unschedulable(pod, &pod_info, needs, diagnosis, None, now);
        }
        let state = State { cluster, cache: &self.cache, assumed_claims: &self.assumed_claims };
        let budgets = Budgets { cluster, pending_disruptions: &self.pending_disruptions };
        match decision::decide(pod, &pod_info, &needs, kept, state, budgets) {
            Decision::Bind(info) => {
                let plan = plans::bind(pod, info.name());
                self.assume(Placement { node: info.name().clone(), pod: pod_info }, Until::Settled);
                plan
            }
            Decision::AwaitVolumes(info, bindings) => {
                let node = info.name().clone();
                let plan = plans::await_volumes(pod, &node, &bindings, now);
                let assumed_claim = |ClaimBinding { claim, volume }: ClaimBinding| {
                    let volume = volume.map(|volume| volume.metadata.key());
                    (
                        claim.metadata.key(),
                        AssumedClaim { pod: pod_info.key.clone(), node: node.clone(), volume },
                    )
                };
                let assumed_claims: Vec<_> = bindings.into_iter().map(assumed_claim).collect();
                self.assumed_claims.extend(assumed_claims);
                self.assume(Placement { node, pod: pod_info }, Until::PlannedAgain);
                plan
            }
            Decision::Preempt(candidate, diagnosis) => {
                let disruptions = candidate.victims.iter().flat_map(|victim| {
                    budgets
                        .covering(victim)
                        .into_iter()
                        .map(|budget| (budget.metadata.key(), victim.uid.clone()))
                });
                let victims: Vec<_> =
                    candidate.victims.iter().filter_map(|it| cluster.get(&it.key)).collect();
                let node = candidate.info.name().clone();
                for (budget, victim) in disruptions.collect::<Vec<_>>() {
                    self.pending_disruptions.entry(budget).or_default().insert(victim);
                }
                let mut plan =
                    self.mark_unschedulable(pod, &pod_info, needs, diagnosis.into(), Some(&node), now);
                plans::evict(&mut plan, pod, &node, &victims, now);
                plan
            }
            Decision::Unschedulable(diagnosis) => {
                self.mark_unschedulable(pod, &pod_info, needs, diagnosis.into(), None, now)
            }
        }
    }

    fn assume(&mut self, placement: Placement, until: Until) {
        self.unschedulable.leave(&placement.pod.key);
        self.cache.assume(placement, until);
    }

    /// Records the pod as unschedulable, and writes the reasons to its condition unless they are already there.
    fn mark_unschedulable(
        &mut self,
        pod: &PodView,
        pod_info: &Arc<PodInfo>,
        mut needs: PodRequirements,
        diagnosis: Arc<Diagnosis>,
        nominated: Option<&SmolStr>,
        now: Timestamp,
    ) -> Plan {
        let expiry = |report: &Report| after_seconds(report.time, SECONDS_BETWEEN_REPORTS);
        let current = self.unschedulable.report(&pod_info.key).filter(|report| {
            now < expiry(report)
                && report.diagnosis.has_obstacles_of(&diagnosis)
                && plans::reported(pod) == Some(&report.diagnosis.to_string())
        });
        let report = current.cloned().unwrap_or_else(|| Report { diagnosis: diagnosis.clone(), time: now });
        let mut plan = plans::report(pod, &report.diagnosis, nominated, now);
        if report.diagnosis != diagnosis {
            plan.wake_at(expiry(&report), Why::RecentlyReported);
        }
        needs.nomination = nominated.map(|node| Nomination { node: node.clone(), pod: pod_info.uid.clone() });
        self.cache.nominate(
            &pod_info.key,
            nominated.map(|node| Placement { node: node.clone(), pod: pod_info.clone() }),
        );
        self.unschedulable.enter(pod_info, needs, diagnosis, report, self.cache.generation());
        plan
    }

    fn on_pod(&mut self, change: Change<PodView>, trigger: &mut Trigger<ObjectKey>) {
        self.cache.track_pod(&change);
        let key = change.latest().metadata.key();
        if !change.new.is_some_and(|pod| self.is_responsible_for(pod)) {
            self.unschedulable.leave(&key);
        } else if change.affects(|pod| (&pod.spec, &pod.metadata.labels)) {
            trigger.queue(key);
        }
    }

    fn on_volume(&mut self, change: Change<PersistentVolume>, trigger: &mut Trigger<ObjectKey>) {
        for claim in change.states().filter_map(PersistentVolume::claim) {
            trigger.queue_all(users(&claim, trigger.cluster));
        }
        if let Some(volume) = change.new {
            retry_for_volume(volume, &mut self.unschedulable, trigger.cluster);
        }
    }

    /// Queues the pods that are nominated for a node, assumed on it or waiting for a claim, when that node or
    /// claim changes.
    fn queue_affected(&self, event: &CacheEvent, trigger: &mut Trigger<ObjectKey>) {
        let (node, cause) = match event {
            CacheEvent::PodAdded(placement)
            | CacheEvent::PodRemoved(placement)
            | CacheEvent::Nominated(placement)
            | CacheEvent::NominationEnded(placement) => (&placement.node, Some(&placement.pod.key)),
            CacheEvent::NodeChanged(node) => (node, None),
            CacheEvent::NodeAdded(_) | CacheEvent::NamespaceChanged => return,
        };
        let mut affected: Vec<_> = self.cache.nominated_pods(node).map(|pod| pod.key.clone()).collect();
        match event {
            CacheEvent::NodeChanged(_) => affected.extend(self.cache.awaiting_volumes(node).cloned()),
            CacheEvent::PodRemoved(Placement { pod, .. }) => {
                let is_freed = |claim: &&ObjectKey| {
                    self.cache.users_of(claim) == 0
                        && trigger.cluster.get(claim).is_some_and(PersistentVolumeClaim::is_for_one_pod)
                };
                affected.extend(
                    pod.claims.iter().filter(is_freed).flat_map(|claim| users(claim, trigger.cluster)),
                );
            }
            _ => {}
        }
        trigger.queue_all(affected.into_iter().filter(|pod| Some(pod) != cause));
    }
}

/// The pending pods that use a claim.
fn users<'a>(claim: &ObjectKey, cluster: &'a Snapshot) -> impl Iterator<Item = ObjectKey> + use<'a> {
    cluster.indexed(&PENDING_BY_CLAIM, &claim.to_string()).into_iter().map(|pod| pod.metadata.key())
}

/// Retries the pods with a claim that could bind to this volume.
fn retry_for_volume(volume: &PersistentVolume, unschedulable: &mut UnschedulablePods, cluster: &Snapshot) {
    let could_take =
        |claim: &PersistentVolumeClaim| claim.volume().is_none() && volumes::is_candidate(volume, claim);
    if volumes::is_free(volume) {
        unschedulable.retry_where(|needs| {
            needs.claims.iter().any(|it| cluster.get(&it.claim).is_some_and(could_take))
        });
    }
}
