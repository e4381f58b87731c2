//! Marks a silent node's conditions as unknown, and keeps each node's taints in step with its conditions.

use std::{collections::BTreeMap, time::Duration};

use flyball_api::{
    Condition, ConditionStatus, ObjectKey,
    kinds::{Lease, Node, PodView, Taint, TaintEffect},
    well_known::namespaces,
};
use flyball_control_loop::{Context, Controller, Note, Outcome, Plan, Reason, Watches, Write};
use jiff::Timestamp;

use super::{
    readiness,
    zones::{EvictionPermit, Zones},
};

/// A condition in this state keeps new pods off the node, by this taint.
const CONDITION_TAINTS: [(&str, ConditionStatus, &str); 6] = [
    ("Ready", ConditionStatus::False, Taint::NOT_READY),
    ("Ready", ConditionStatus::Unknown, Taint::UNREACHABLE),
    ("MemoryPressure", ConditionStatus::True, Taint::MEMORY_PRESSURE),
    ("DiskPressure", ConditionStatus::True, Taint::DISK_PRESSURE),
    ("PIDPressure", ConditionStatus::True, Taint::PID_PRESSURE),
    ("NetworkUnavailable", ConditionStatus::True, Taint::NETWORK_UNAVAILABLE),
];

#[derive(Clone)]
pub struct Monitor {
    grace: Duration,
    /// The uptime at which each node last renewed its Lease or updated its status.
    last_heartbeat: BTreeMap<ObjectKey, Duration>,
    zones: Zones,
}

#[derive(Debug)]
enum Why {
    FellSilent,
    Taints,
    HeartbeatDue,
    EvictionsPaced,
    EvictionsHalted,
    MayBeStarting,
}

impl Reason for Why {
    fn note(&self, outcome: Outcome) -> Option<Note> {
        match (self, outcome) {
            (Self::FellSilent, Outcome::Done(node)) => {
                Some(Note::normal("NodeNotReady", format_args!("Node {node} has fallen silent")))
            }
            (Self::EvictionsHalted, _) => Some(Note::warning(
                "EvictionsHalted",
                "Too many nodes are down for the fault to be theirs, so their pods stay",
            )),
            _ => None,
        }
    }
}

impl Controller for Monitor {
    const NAME: &'static str = "node-controller";
    type Key = ObjectKey;

    fn watches(watches: &mut Watches<Self>) {
        watches.reads::<PodView>();
        // A heartbeat queues nothing. It is read when the node's timer fires.
        watches.on_metadata::<Lease>(|this, change, trigger| {
            let lease = change.new.filter(|lease| lease.namespace == namespaces::NODE_LEASE);
            if let Some(last_heartbeat) = lease
                .and_then(|lease| this.last_heartbeat.get_mut(&ObjectKey::cluster_wide(lease.name.clone())))
            {
                *last_heartbeat = trigger.uptime;
            }
        });
        watches.on::<Node>(|this, change, trigger| {
            let key = change.latest().metadata.key();
            let report = |node: &Node| {
                node.status.conditions.get("Ready").map(|ready| (ready.last_heartbeat_time, ready.status))
            };
            if change.new.is_none() {
                this.last_heartbeat.remove(&key);
            } else if change.affects(report) {
                this.last_heartbeat.insert(key.clone(), trigger.uptime);
            }
            trigger.queue_all(this.zones.follow(&change));
            trigger.queue(key);
        });
    }

    fn plan(&mut self, key: &ObjectKey, cx: &Context) -> Plan {
        let Some(node) = cx.cluster.get::<Node>(key) else { return Plan::idle() };
        let mut plan = Plan::about(node);
        if readiness(node) != Some(ConditionStatus::Unknown) {
            let silent_for = self
                .last_heartbeat
                .get(key)
                .map_or(Duration::ZERO, |last_heartbeat| cx.uptime - *last_heartbeat);
            if silent_for >= self.grace {
                return plan
                    .with(Write::update_status(node, |node| mark_unknown(node, cx.now)), Why::FellSilent);
            }
            plan.wake_at(cx.now + (self.grace - silent_for), Why::HeartbeatDue);
        }
        let mut wanted = no_schedule_taints(node);
        wanted.extend(self.evicting_taint(node, cx, &mut plan));
        plan.with(Write::update(node, |node| set_taints(node, wanted)), Why::Taints)
    }
}

impl Monitor {
    pub fn new(grace: Duration) -> Self {
        Self { grace, last_heartbeat: BTreeMap::new(), zones: Zones::default() }
    }

    fn evicting_taint(&mut self, node: &Node, cx: &Context, plan: &mut Plan) -> Option<Taint> {
        let key = match readiness(node)? {
            ConditionStatus::True => return None,
            ConditionStatus::False => Taint::NOT_READY,
            ConditionStatus::Unknown => Taint::UNREACHABLE,
        };
        let is_evicting =
            node.spec.taints.iter().any(|taint| is_ours(taint) && taint.effect == TaintEffect::NoExecute);
        match self.zones.permit(node, is_evicting, cx.uptime) {
            EvictionPermit::Now => {
                return Some(Taint { time_added: Some(cx.now), ..Taint::new(key, TaintEffect::NoExecute) });
            }
            EvictionPermit::After(pause) => plan.wake_at(cx.now + pause, Why::EvictionsPaced),
            EvictionPermit::Halted => self.report_halt(node, cx, plan),
        }
        None
    }

    /// There is no warning for a node that has only just become unready, as each does when it starts, nor for
    /// one without pods.
    fn report_halt(&self, node: &Node, cx: &Context, plan: &mut Plan) {
        let unready =
            node.status.conditions.get("Ready").filter(|ready| ready.status == ConditionStatus::False);
        let due =
            unready.and_then(|it| it.last_transition_time).map(|since| cx.happened_at(since) + self.grace);
        match due.filter(|due| cx.now < *due) {
            Some(due) => plan.wake_at(due, Why::MayBeStarting),
            None if cx.cluster.pods_on(&node.metadata.name).into_iter().any(PodView::is_active) => {
                plan.wait(Why::EvictionsHalted)
            }
            None => {}
        }
    }
}

fn mark_unknown(node: &mut Node, now: Timestamp) {
    for type_ in ["Ready", "MemoryPressure", "DiskPressure", "PIDPressure"] {
        let last = node.status.conditions.get(type_);
        let (reason, message) = match last {
            Some(_) => ("NodeStatusUnknown", "The node's agent has stopped reporting."),
            None => ("NodeStatusNeverUpdated", "The node's agent has never reported this."),
        };
        let last_heartbeat_time = last.and_then(|last| last.last_heartbeat_time);
        node.status.conditions.set(
            Condition {
                last_heartbeat_time,
                ..Condition::new(type_, ConditionStatus::Unknown).because(reason, message)
            },
            now,
        );
    }
}

fn no_schedule_taints(node: &Node) -> Vec<Taint> {
    let is_in =
        |type_, state| node.status.conditions.get(type_).is_some_and(|condition| condition.status == state);
    let keys =
        CONDITION_TAINTS.into_iter().filter(|&(type_, state, _)| is_in(type_, state)).map(|(.., key)| key);
    let keys = keys.chain(node.spec.unschedulable.then_some(Taint::UNSCHEDULABLE));
    keys.map(|key| Taint::new(key, TaintEffect::NoSchedule)).collect()
}

/// Leaves alone the taints that are there already, and those of other people.
fn set_taints(node: &mut Node, mut wanted: Vec<Taint>) {
    node.spec.taints.retain(|taint| {
        let is_wanted = wanted
            .extract_if(.., |wanted| (&wanted.key, wanted.effect) == (&taint.key, taint.effect))
            .count()
            > 0;
        is_wanted || !is_ours(taint)
    });
    node.spec.taints.extend(wanted);
}

fn is_ours(taint: &Taint) -> bool {
    match taint.effect {
        TaintEffect::NoSchedule => {
            taint.key == Taint::UNSCHEDULABLE || CONDITION_TAINTS.iter().any(|(.., key)| taint.key == *key)
        }
        TaintEffect::NoExecute => taint.key == Taint::NOT_READY || taint.key == Taint::UNREACHABLE,
        TaintEffect::PreferNoSchedule => false,
    }
}
