//! Why a pod has no node. The scheduler's own filters check every node, and nodes with the same
//! obstacles make one finding.

use std::{cmp::Reverse, collections::BTreeMap};

use flyball_api::{
    Kind, Meta, ObjectKey, Quantity, Selector, SmolStr,
    kinds::{Node, PersistentVolumeClaim, PodView, Taint},
    placement::NodeRule,
};
use flyball_control_loop::Snapshot;
use flyball_scheduler::{ClaimProblem, DEFAULT_NAME, FilterFailure, UnschedulableReason};
use itertools::Itertools;

use crate::{Evidence, Finding, daemons, evidence::SnapshotScope, node, wording};

const UNSCHEDULED: &str = "it has no node yet";

pub fn diagnose(evidence: &Evidence, pod: &Meta) -> Finding {
    let unscheduled = Finding::state(false, UNSCHEDULED);
    let pod = match evidence.get::<PodView>(&pod.key()) {
        Ok(Some(pod)) => pod,
        Ok(None) => return unscheduled,
        Err(error) => return unscheduled.because([Finding::from(error)]),
    };
    let gates = pod.spec.scheduling_gates.iter().map(|gate| {
        Finding::fault("SchedulingGate", format!("the scheduling gate {} holds it back", gate.name))
            .fix("remove the gate from spec.schedulingGates")
    });
    let finding = match evidence.snapshot(snapshot_scope(pod)) {
        Ok(Some(cluster)) => among_nodes(evidence, pod, cluster),
        Ok(None) => unscheduled,
        Err(error) => unscheduled.because(scheduler_message(pod).into_iter().chain([Finding::from(error)])),
    };
    finding.because(gates)
}

/// For a pod that is tied to one node, as a DaemonSet's is, other nodes are read only if its own rules need them.
fn snapshot_scope(pod: &PodView) -> SnapshotScope {
    let with_storage = pod.claims().next().is_some();
    let affinity = pod.spec.affinity.as_deref();
    let needs_other_nodes = with_storage
        || !pod.spec.topology_spread_constraints.is_empty()
        || affinity.is_some_and(|it| it.pod_affinity.is_some() || it.pod_anti_affinity.is_some());
    let rule = NodeRule::of(&pod.spec);
    let only_node =
        rule.names().and_then(|names| names.first().filter(|_| names.len() == 1).map(|&name| name.clone()));
    SnapshotScope { only_node: only_node.filter(|_| !needs_other_nodes), with_storage }
}

/// Quotes the pod's `PodScheduled` condition.
fn scheduler_message(pod: &PodView) -> Option<Finding> {
    let scheduled = pod.status.conditions.get("PodScheduled").filter(|it| it.reason == "Unschedulable")?;
    let finding = Finding::fault("Unschedulable", "the scheduler found no node for it");
    Some(finding.quoting(&scheduled.message).fix("ask less of a node, or add one that suits the pod"))
}

fn among_nodes(evidence: &Evidence, pod: &PodView, cluster: &Snapshot) -> Finding {
    let mut nodes = flyball_scheduler::explain(cluster, pod);
    if let Some(named) = NodeRule::of(&pod.spec).names() {
        nodes.retain(|name, _| named.contains(name));
    }
    if nodes.is_empty() {
        return Finding::fault("NoNodes", "there is no node that it could go to").fix("add a node");
    }
    let fitting = nodes.values().filter(|failures| failures.is_empty()).count();
    if fitting > 0 {
        let summary =
            format!("{UNSCHEDULED}, although it fits {fitting} of {}", wording::count(nodes.len(), "node"));
        return Finding::state(false, summary).because(missing_scheduler(evidence, pod));
    }
    let claims: Vec<_> = nodes.values().take(1).flatten().filter_map(claim_fault).collect();
    let nomination = pod.status.nominated_node_name.as_ref().map(|node| {
        Finding::note("Preempting", format!("pods of a lower priority are making way for it on {node}"))
    });
    Finding::state(false, format!("it fits 0 of {}", wording::count(nodes.len(), "node")))
        .because(nomination.into_iter().chain(claims).chain(unfit(evidence, pod, cluster, &nodes)))
}

fn missing_scheduler(evidence: &Evidence, pod: &PodView) -> Option<Finding> {
    match pod.spec.scheduler_name.as_str() {
        _ if !pod.spec.scheduling_gates.is_empty() => None,
        "" | DEFAULT_NAME => daemons::no_scheduler(evidence).or_else(|| scheduler_message(pod)),
        other => Some(
            Finding::fault("OtherScheduler", format!("it waits for the scheduler {other}"))
                .fix("run that scheduler, or remove spec.schedulerName"),
        ),
    }
}

/// The faults of a claim that depend on this pod. The claim's own diagnosis finds the others.
fn claim_fault(failure: &FilterFailure) -> Option<Finding> {
    let UnschedulableReason::Claim { claim, problem } = &failure.obstacle else { return None };
    let (summary, fix) = match problem {
        ClaimProblem::InUse => ("it is ReadWriteOncePod, and another pod uses it", "delete that pod"),
        ClaimProblem::NotOwned => {
            ("it was not made for this pod's ephemeral volume", "delete it, or rename the volume")
        }
        _ => return None,
    };
    Some(
        Finding::fault("ClaimTaken", summary)
            .fix(fix)
            .about(PersistentVolumeClaim::resource().kubectl_name(claim)),
    )
}

/// The nodes that are the nearest to fitting come first.
fn unfit(
    evidence: &Evidence,
    pod: &PodView,
    cluster: &Snapshot,
    nodes: &BTreeMap<SmolStr, Vec<FilterFailure>>,
) -> Vec<Finding> {
    let mut groups: BTreeMap<Vec<&UnschedulableReason>, Vec<(&SmolStr, Vec<&FilterFailure>)>> =
        BTreeMap::new();
    for (name, failures) in nodes {
        let own: Vec<&FilterFailure> =
            failures.iter().filter(|it| !matches!(it.obstacle, UnschedulableReason::Claim { .. })).collect();
        if !own.is_empty() {
            groups
                .entry(own.iter().map(|&failure| &failure.obstacle).collect())
                .or_default()
                .push((name, own));
        }
    }
    let mut findings = Vec::new();
    for (obstacles, alike) in
        groups.iter().sorted_by_key(|(obstacles, alike)| (obstacles.len(), Reverse(alike.len())))
    {
        let nearest = |index: usize| {
            let (name, failures) = alike.iter().min_by_key(|(_, failures)| failures[index].shortfall)?;
            let node = cluster.get::<Node>(&ObjectKey::cluster_wide(name.as_str()))?;
            Some(describe(evidence, pod, node, failures[index], alike.len() > 1))
        };
        let mut reasons: Vec<Finding> = (0..obstacles.len()).filter_map(nearest).collect();
        let finding = match reasons.pop_if(|_| obstacles.len() == 1) {
            Some(only) => only,
            None => Finding::state(false, wording::count(reasons.len(), "reason")).because(reasons),
        };
        let mut names = alike.iter().map(|(name, _)| name.as_str());
        let first = Node::resource().kubectl_name(names.next().unwrap_or_default());
        findings.push(finding.about(first).and_alike(names));
    }
    findings
}

/// `node` is the one with the least shortfall, if there are several.
fn describe(
    evidence: &Evidence,
    pod: &PodView,
    node: &Node,
    failure: &FilterFailure,
    is_of_several: bool,
) -> Finding {
    let fault = |reason, summary: String, fix: &str| Finding::fault(reason, summary).fix(fix);
    match &failure.obstacle {
        UnschedulableReason::Insufficient { resource, requested } => {
            let free = (*requested - failure.shortfall).max(Quantity::ZERO);
            shortage(resource, *requested, free, node.status.allocatable.amount(resource), is_of_several)
        }
        UnschedulableReason::PortTaken(port) => fault(
            "PortTaken",
            format!("host port {port} is taken"),
            "use another hostPort, or a Service in its place",
        ),
        UnschedulableReason::NotSelected => fault(
            "NotSelected",
            format!("not matched by the pod's {}", selection(pod)),
            "label a node to match, or change what the pod selects",
        ),
        UnschedulableReason::Cordoned => fault("Cordoned", "cordoned".into(), &node::uncordon(node)),
        UnschedulableReason::NotReady => {
            node::unready(evidence, node).filter(|_| !is_of_several).unwrap_or_else(|| {
                let fix = format!("see `flyball why {}`", Node::resource().kubectl_name(&node.metadata.name));
                fault("NodeNotReady", "not ready".into(), &fix)
            })
        }
        UnschedulableReason::Taint { key, value, effect } => {
            let taint = Taint { value: value.clone(), ..Taint::new(key, *effect) };
            fault(
                "Taint",
                format!("the taint {taint} is not tolerated"),
                "add a toleration, or remove the taint",
            )
        }
        UnschedulableReason::PodAffinity(term) => fault(
            "PodAffinity",
            format!("the pod's affinity finds no pod here with {term}"),
            "start such a pod, or make the affinity a preference",
        ),
        UnschedulableReason::PodAntiAffinity(term) => fault(
            "PodAntiAffinity",
            format!("the pod's anti-affinity finds a pod here with {term}"),
            "add nodes, or make the anti-affinity a preference",
        ),
        UnschedulableReason::ExistingAntiAffinity(term) => fault(
            "PodAntiAffinity",
            format!("the anti-affinity of a pod here excludes {term}"),
            "add nodes, or make that pod's anti-affinity a preference",
        ),
        UnschedulableReason::MissingTopology(label) => fault(
            "TopologySpread",
            format!("no label {label}, by which the pod is spread"),
            "label the nodes, or correct topologyKey",
        ),
        UnschedulableReason::Skew { term, max_skew } => fault(
            "TopologySpread",
            format!(
                "the skew of {term} would be {}, and maxSkew is {max_skew}",
                max_skew + failure.shortfall.units()
            ),
            "make room in the emptier domains, or raise maxSkew",
        ),
        UnschedulableReason::VolumeOutOfReach { claim } => fault(
            "VolumeOutOfReach",
            format!("the volume of claim {claim} is out of reach"),
            "make room on a node that reaches the volume",
        ),
        UnschedulableReason::NoVolume { claim, size } => fault(
            "NoVolume",
            format!("no volume of {size} can be had for claim {claim}"),
            "create a PersistentVolume that fits, or use a class that provisions",
        ),
        UnschedulableReason::TooManyVolumes { driver } => {
            fault("TooManyVolumes", format!("no more volumes of {driver} can be attached"), "add a node")
        }
        UnschedulableReason::Claim { .. } => Finding::fault("Claim", failure.to_string()),
    }
}

fn shortage(
    resource: &str,
    requested: Quantity,
    free: Quantity,
    total: Quantity,
    is_of_several: bool,
) -> Finding {
    if resource == "pods" {
        return Finding::fault("TooManyPods", format!("full, at {total} pods"))
            .fix("add a node, or remove pods");
    }
    let [free, total] =
        [free, total].map(|it| if resource == "memory" { in_whole_mebibytes(it) } else { it });
    let at_most = if is_of_several { "at most " } else { "" };
    let summary = format!("the pod asks {requested} {resource}, and {at_most}{free} of {total} is free");
    let lower =
        if free.is_zero() { String::new() } else { format!("lower the {resource} request to {free}, or ") };
    Finding::fault("Insufficient", summary).fix(format!("{lower}add a node with {requested} {resource} free"))
}

/// Rounds down, so that a request for what is said to be free does fit.
fn in_whole_mebibytes(bytes: Quantity) -> Quantity {
    Quantity::from_bytes(bytes.units() >> 20 << 20)
}

fn selection(pod: &PodView) -> String {
    let labels =
        Selector::exactly(pod.spec.node_selector.iter().map(|(key, value)| (key.clone(), value.clone())));
    let affinity = pod.spec.affinity.as_ref().and_then(|affinity| affinity.node_affinity.as_ref());
    let required = affinity.and_then(|it| it.required_during_scheduling_ignored_during_execution.as_ref());
    let affinity = required.map(|required| {
        let mut alternatives = required.node_selector_terms.iter().map(|term| {
            let tests = term.match_expressions.iter().chain(&term.match_fields).flatten();
            let tests = tests
                .map(|it| format!("{} {} {}", it.key, it.operator, it.values.iter().flatten().join(",")));
            tests.map(|test| test.trim_end().to_owned()).join(" and ")
        });
        format!("node affinity ({})", alternatives.join(", or "))
    });
    (!labels.is_empty()).then(|| format!("nodeSelector {labels}")).into_iter().chain(affinity).join(" with ")
}
