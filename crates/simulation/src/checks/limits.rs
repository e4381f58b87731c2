//! Nodes, quotas and disruption budgets. Each is checked in the commits that use more of it.

use std::collections::BTreeMap;

use flyball_api::Uid;
use itertools::Itertools;

use crate::{
    Change, Commit, Object, State, Verdict,
    state::{BUDGETS, NODES, PODS, QUOTAS, count, millis},
};

pub fn nodes(commit: &Commit, state: &State) -> Verdict {
    let placed = commit.changes_to(PODS).filter(|change| change.new.is_some() && change.alters(Object::node));
    for node in placed.filter_map(|change| state.get(NODES, "", change.latest().node()?)) {
        for resource in ["cpu", "memory", "pods"] {
            let asked: i64 = state.pods_on(node).map(|pod| pod.request(resource)).sum();
            let room = millis(&node["status"]["allocatable"][resource]);
            require!(asked <= room, "{node} has {room}m of {resource}, and its pods ask for {asked}m");
        }
        if let Some((port, _)) = state.pods_on(node).flat_map(Object::host_ports).duplicates().next() {
            return Err(format!("two pods on {node} have host port {port}"));
        }
    }
    Ok(())
}

/// A quota that is lowered takes nothing away, so only a new object can exceed one.
pub fn quotas(commit: &Commit, state: &State) -> Verdict {
    // A pod stops counting once it has outstayed its grace period, by the server's clock.
    let is_in_grace = |due| commit.time < due && !state.has_clock_jumped;
    let is_charged = |it: &&Object| match it.resource.as_str() {
        PODS => !it.has_ended() && it.meta.deletion_timestamp.is_none_or(is_in_grace),
        _ => true,
    };
    for new in commit.changes.iter().filter_map(Change::created) {
        for quota in state.beside(QUOTAS, new) {
            for (limited, hard) in quota["spec"]["hard"].as_object().into_iter().flatten() {
                let used: i64 =
                    state.beside(&new.resource, new).filter(is_charged).map(|it| charge(it, limited)).sum();
                let is_within = charge(new, limited) == 0 || used <= millis(hard);
                require!(is_within, "{new} takes {limited} to {used}m, and {quota} allows {hard}");
            }
        }
    }
    Ok(())
}

fn charge(object: &Object, limited: &str) -> i64 {
    match limited.strip_prefix("requests.") {
        Some(resource) if object.resource == PODS => object.request(resource),
        _ if object.resource == limited.trim_start_matches("count/") => 1000,
        _ => 0,
    }
}

/// Pods also fail by themselves, and the controller learns of that late. So the invariant is that evictions
/// never exceed what a budget with a fixed minimum allowed when its status was last written.
#[derive(Clone, Default)]
pub struct Budgets(BTreeMap<Uid, Allowance>);

#[derive(Clone, Default)]
struct Allowance {
    /// Unset until the first count.
    evictions_left: Option<i64>,
    /// Since the budget was last written, which is as far back as the next count can look.
    max_healthy: i64,
}

impl Budgets {
    pub fn check(&mut self, commit: &Commit, state: &State) -> Verdict {
        for budget in state.all(BUDGETS) {
            let Some(minimum) = budget["spec"]["minAvailable"].as_i64() else { continue };
            let is_healthy = |pod: &&Object| {
                pod.is_serving()
                    && pod.meta.namespace == budget.meta.namespace
                    && pod.matches(&budget["spec"]["selector"]["matchLabels"])
            };
            let (allowance, healthy) = (
                self.0.entry(budget.meta.uid.clone()).or_default(),
                count(state.all(PODS).filter(is_healthy)),
            );
            let evicted = commit.changes_to(PODS).filter_map(Change::evicted).find(is_healthy);
            if let (Some(pod), Some(left)) = (evicted, &mut allowance.evictions_left) {
                require!(*left > 0, "{pod} was evicted, and {budget} needs {minimum} pods and has {healthy}");
                *left -= 1;
            }
            let is_written = budget.meta.revision.0 == commit.revision;
            if is_written && commit.lease().is_some() {
                allowance.evictions_left = Some(allowance.max_healthy - minimum);
            }
            allowance.max_healthy = if is_written { healthy } else { allowance.max_healthy.max(healthy) };
        }
        Ok(())
    }
}
