//! The situations that exercise the checks. They are counted, because a check that is never exercised proves
//! nothing.

use flyball_api::{
    ApiError, ErrorCause, ErrorReason,
    rollouts::{LAST_AVAILABLE, RESTARTED},
};

use crate::{
    Change, Commit, State,
    state::{
        CLAIMS, JOBS, LEASES, NAMESPACES, NODES, PODS, REPLICA_SETS, ROLLING, SERVICES, STATEFUL_SETS, items,
        text,
    },
};

tallied! {
    Situation {
        Commit: "commits",
        Heartbeat: "heartbeats among them",
        Edit: "edits by the user",
        TwoServers: "runs with two API servers",
        Batch: "calls with several writes",
        Election: "terms begun",
        Fenced: "writes refused for an old term",
        OwnerGone: "writes refused for a departed owner",
        QuotaSpent: "writes refused by a quota",
        BudgetSpent: "evictions refused by a budget",
        Eviction: "evictions made",
        Placement: "pods placed",
        NoRoom: "pods that found no room",
        Preemption: "pods preempted",
        ReplicaMade: "pods made for a ReplicaSet",
        OrdinalFreed: "ordinals freed",
        JobPodCounted: "counts of Job pods",
        JobFinished: "Jobs finished",
        VolumeBound: "volumes bound",
        AddressGiven: "addresses given to Services",
        Adoption: "objects adopted",
        Collection: "objects collected",
        Restart: "restarts for a change of configuration",
        TemplateRecorded: "templates recorded as available",
        Rollback: "rollbacks to another image",
        NodeGivenUp: "nodes given up",
        NamespaceRemoved: "namespaces removed",
    }
}

impl Situation {
    pub fn of_refusal(error: &ApiError) -> Option<Self> {
        match (error.reason, error.cause) {
            (ErrorReason::Deposed, _) => Some(Self::Fenced),
            (_, Some(ErrorCause::OwnerGone)) => Some(Self::OwnerGone),
            (_, Some(ErrorCause::QuotaExceeded)) => Some(Self::QuotaSpent),
            (_, Some(ErrorCause::DisruptionBudget)) => Some(Self::BudgetSpent),
            _ => None,
        }
    }

    pub fn of_commit(commit: &Commit, state: &State) -> Vec<Self> {
        let mut found = vec![Self::Commit];
        if commit.is_heartbeat() {
            found.push(Self::Heartbeat);
            return found;
        }
        for change in &commit.changes {
            found.extend(Self::ALL.iter().filter(|situation| situation.is_shown_by(change, commit, state)));
        }
        found
    }

    fn is_shown_by(self, change: &Change, commit: &Commit, state: &State) -> bool {
        let (object, is_update) = (change.latest(), change.old.is_some() && change.new.is_some());
        let is_of = |resource| state.controller_of(object).is_some_and(|owner| owner.resource == resource);
        let gains =
            |part: fn(&crate::Object) -> bool| part(object) && !change.old.as_deref().is_some_and(part);
        match (self, object.resource.as_str()) {
            (Self::Election, LEASES) => {
                change.alters(|lease| lease["spec"]["acquireTime"].as_str())
                    && object.meta.namespace == "kube-system"
            }
            (Self::Eviction, PODS) => change.evicted().is_some(),
            (Self::Placement, PODS) => gains(|pod| pod.node().is_some()),
            (Self::NoRoom, PODS) => {
                gains(|pod| pod.condition("PodScheduled").is_some() && !pod.is("PodScheduled"))
            }
            (Self::Preemption, PODS) => {
                change.deleted().is_some() && commit.lease() == Some("kube-scheduler")
            }
            (Self::ReplicaMade, PODS) => change.created().is_some() && is_of(REPLICA_SETS),
            (Self::OrdinalFreed, PODS) => change.new.is_none() && is_of(STATEFUL_SETS),
            (Self::JobPodCounted, JOBS) => {
                is_update && change.alters(|job| (&job["status"]["succeeded"], &job["status"]["failed"]))
            }
            (Self::JobFinished, JOBS) => gains(|job| job.is("Complete") || job.is("Failed")),
            (Self::VolumeBound, CLAIMS) => gains(|claim| claim["status"]["phase"] == "Bound"),
            (Self::AddressGiven, SERVICES) => change.created().is_some(),
            (Self::Adoption, _) => is_update && gains(|object| object.meta.controller().is_some()),
            (Self::Collection, _) => {
                let owners = &object.meta.owner_references;
                change.deleted().is_some() && owners.iter().any(|owner| state.by_uid(&owner.uid).is_none())
            }
            (Self::Restart, resource) if ROLLING.contains(&resource) => {
                let restart = text(&object["spec"]["template"]["metadata"]["annotations"][RESTARTED]);
                let is_fresh = restart.starts_with(&format!("generation {}:", object.meta.generation));
                is_update && is_fresh && change.alters(|it| it.meta.generation)
            }
            (Self::TemplateRecorded, _) => {
                is_update && change.alters(|it| it.meta.annotation(LAST_AVAILABLE))
            }
            (Self::Rollback, _) => {
                is_update && commit.lease().is_some() && change.alters(|it| &it["spec"]["template"]["spec"])
            }
            (Self::NodeGivenUp, NODES) => gains(|node| {
                let is_final = |taint: &serde_json::Value| {
                    taint["key"] == "node.kubernetes.io/unreachable" && taint["effect"] == "NoExecute"
                };
                items(&node["spec"]["taints"]).iter().any(is_final)
            }),
            (Self::NamespaceRemoved, NAMESPACES) => change.new.is_none(),
            _ => false,
        }
    }
}
