//! Nodes, on their own and as the reason that a pod's status is out of date.

use flyball_api::{
    Condition, ConditionStatus, Kind, ObjectKey,
    kinds::{Lease, Node},
    well_known::namespaces,
};

use crate::{Evidence, Finding, ReadError, daemons, wording};

pub fn diagnose(evidence: &Evidence, node: &Node) -> Finding {
    let conditions = node.status.conditions.0.iter();
    let faults: Vec<Finding> =
        conditions.filter(|it| it.type_ != "Ready" && it.is_true()).map(condition_fault).collect();
    let cordon = node
        .spec
        .unschedulable
        .then(|| Finding::note("Cordoned", "it is cordoned, so it gets no new pods").fix(uncordon(node)));
    let summary = if faults.is_empty() { "it is ready" } else { "it is ready, but reports trouble" };
    unready(evidence, node).unwrap_or_else(|| Finding::state(true, summary)).because(faults).because(cordon)
}

/// The fault of a pod's node, if it is gone or not ready.
pub fn lost(evidence: &Evidence, name: &str) -> Result<Option<Finding>, ReadError> {
    let finding = match evidence.get::<Node>(&ObjectKey::cluster_wide(name))? {
        Some(node) => unready(evidence, node),
        None => Some(
            Finding::fault("NodeNotFound", "it does not exist")
                .fix("join a node of that name, or leave nodeName to the scheduler"),
        ),
    };
    Ok(finding.map(|finding| finding.about(Node::resource().kubectl_name(name))))
}

pub fn uncordon(node: &Node) -> String {
    wording::kubectl("uncordon", Node::resource(), &node.metadata, &[])
}

pub fn unready(evidence: &Evidence, node: &Node) -> Option<Finding> {
    const START_AGENT: &str =
        "check that the machine is up, and that its node agent runs and reaches the API server";
    let Some(ready) = node.status.conditions.get("Ready") else {
        return Some(Finding::fault("NodeNotReady", "its agent has never reported").fix(START_AGENT));
    };
    let since = ready.last_transition_time.unwrap_or(node.metadata.creation_timestamp);
    let elapsed = wording::elapsed(since, evidence.now);
    let (summary, fix) = match ready.status {
        ConditionStatus::True => {
            let lease =
                evidence.get::<Lease>(&ObjectKey::new(namespaces::NODE_LEASE, node.metadata.name.clone()));
            let silence = daemons::expired_for(evidence, lease.ok()??)?;
            let finding = Finding::fault("NodeNotReady", format!("its agent has been silent for {silence}"));
            return Some(finding.fix(START_AGENT).because(daemons::no_controller_manager(evidence)));
        }
        ConditionStatus::Unknown => {
            (format!("its agent is silent, and it was given up as lost {elapsed} ago"), START_AGENT)
        }
        ConditionStatus::False => (
            format!("it has not been ready for {elapsed}"),
            "mend that on the machine; the agent's log says more",
        ),
    };
    Some(Finding::fault("NodeNotReady", summary).quoting(&ready.message).fix(fix))
}

/// Apart from `Ready`, a node's conditions name what is wrong with it.
fn condition_fault(condition: &Condition) -> Finding {
    let finding = Finding::fault("NodeCondition", wording::condition(condition)).quoting(&condition.message);
    match condition.type_.as_str() {
        "MemoryPressure" => finding.fix("move pods elsewhere, or give them memory limits"),
        "DiskPressure" => finding.fix("free some of the machine's disk"),
        "PIDPressure" => finding.fix("end the processes that are piling up on the machine"),
        _ => finding,
    }
}
