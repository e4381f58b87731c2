//! Which kinds a copy needs, how much of each the user may read, and what follows from the rest.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail, ensure};
use flyball_api::{OwnerReference, Resource, SmolStr};
use itertools::Itertools;
use serde::Serialize;

use crate::Proposal;

pub const BUDGETS: &str = "poddisruptionbudgets.policy";
pub const CLAIMS: &str = "persistentvolumeclaims";
pub const CONFIG_MAPS: &str = "configmaps";
pub const DAEMON_SETS: &str = "daemonsets.apps";
pub const DEFINITIONS: &str = "customresourcedefinitions.apiextensions.k8s.io";
pub const DEPLOYMENTS: &str = "deployments.apps";
pub const JOBS: &str = "jobs.batch";
pub const NAMESPACES: &str = "namespaces";
pub const NODES: &str = "nodes";
pub const PODS: &str = "pods";
pub const PRIORITY_CLASSES: &str = "priorityclasses.scheduling.k8s.io";
pub const REPLICA_SETS: &str = "replicasets.apps";
pub const REPLICATION_CONTROLLERS: &str = "replicationcontrollers";
pub const RUNTIME_CLASSES: &str = "runtimeclasses.node.k8s.io";
pub const SECRETS: &str = "secrets";
pub const SERVICE_ACCOUNTS: &str = "serviceaccounts";
pub const STATEFUL_SETS: &str = "statefulsets.apps";
const REVISIONS: &str = "controllerrevisions.apps";

pub const WORKLOADS: [&str; 6] =
    [DEPLOYMENTS, REPLICA_SETS, REPLICATION_CONTROLLERS, STATEFUL_SETS, DAEMON_SETS, JOBS];
const PLACEMENT: &[&str] = &[NODES, CLAIMS, "persistentvolumes", "storageclasses.storage.k8s.io"];

/// The kinds that are always copied, by what follows when they cannot be.
const NEEDED: [(&[&str], &str); 6] = [
    (&[PODS], "the room that they take is counted as free"),
    (PLACEMENT, "every pod is taken to find a node"),
    (
        &[DEPLOYMENTS, REPLICA_SETS, REPLICATION_CONTROLLERS, STATEFUL_SETS, DAEMON_SETS, JOBS, REVISIONS],
        "those workloads stand still",
    ),
    (
        &[NAMESPACES, CONFIG_MAPS, SECRETS, SERVICE_ACCOUNTS, PRIORITY_CLASSES, RUNTIME_CLASSES],
        "those that pods name are taken to exist",
    ),
    (&["resourcequotas", "limitranges", BUDGETS], "they are taken to limit nothing"),
    (&["csinodes.storage.k8s.io"], "a node is taken to hold any number of volumes"),
];

/// A copy that held these would call webhooks, apply policies without their parameters and the cluster's roles, or
/// mistake old events for its own.
const NEVER_COPIED: [&str; 6] = [
    "validatingadmissionpolicies.admissionregistration.k8s.io",
    "validatingadmissionpolicybindings.admissionregistration.k8s.io",
    "mutatingwebhookconfigurations.admissionregistration.k8s.io",
    "validatingwebhookconfigurations.admissionregistration.k8s.io",
    "events",
    "events.events.k8s.io",
];

/// These act on timers or on what lies outside the cluster, or make nothing on which a pod depends.
const DISABLED_CONTROLLERS: [&str; 6] =
    ["cronjob", "horizontalpodautoscaler", "ttl-after-finished", "endpoints", "service", "namespace"];

/// Controllers that would make wrong changes without certain kinds, each with those kinds. For a workload's
/// controller, the workload's own kind comes first.
const CONTROLLER_INPUTS: [(&str, &[&str]); 8] = [
    ("deployment", &[DEPLOYMENTS, REPLICA_SETS]),
    ("replicaset", &[REPLICA_SETS]),
    ("replicationcontroller", &[REPLICATION_CONTROLLERS]),
    ("statefulset", &[STATEFUL_SETS, REVISIONS, CLAIMS]),
    ("daemonset", &[DAEMON_SETS, REVISIONS, NODES]),
    ("job", &[JOBS]),
    ("garbage-collector", &[NODES]),
    ("volume", PLACEMENT),
];

/// How much of a resource is copied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CopyScope {
    Everywhere,
    /// In the namespaces that the proposal is about.
    Namespaces,
    Nowhere,
}

#[derive(Clone)]
pub struct Coverage {
    pub resources: BTreeMap<SmolStr, (Resource, CopyScope)>,
    pub namespaces: BTreeSet<SmolStr>,
}

/// What the user may not read, and what that means for the forecast.
#[derive(Debug, Serialize)]
pub struct CoverageGap {
    pub unread: Vec<String>,
    pub consequence: &'static str,
}

pub fn is_copied(resource: &Resource) -> bool {
    !NEVER_COPIED.contains(&resource.id.as_str())
}

impl Coverage {
    /// All that a forecast of `proposal` would like to have, of the `served` resources.
    pub fn wanted(served: impl Iterator<Item = Resource>, proposal: &Proposal) -> Self {
        let applied = proposal.operations.iter().filter(|it| is_copied(&it.resource));
        let needed = NEEDED.iter().flat_map(|(resources, _)| resources.iter().copied());
        let wanted: BTreeSet<_> = applied.map(|it| it.resource.id.as_str()).chain(needed).collect();
        let resources = served.filter(|resource| wanted.contains(resource.id.as_str()));
        let namespaces = proposal.operations.iter().map(|it| it.key.namespace.clone());
        let mut namespaces: BTreeSet<_> = namespaces.filter(|name| !name.is_empty()).collect();
        if namespaces.is_empty() {
            namespaces.insert(proposal.namespace.clone());
        }
        let everywhere =
            |resource: Resource| (resource.id.as_str().into(), (resource, CopyScope::Everywhere));
        Self { resources: resources.map(everywhere).collect(), namespaces }
    }

    /// Sets each resource's reach, in order. No controller is copied without its pods.
    pub fn narrow(&mut self, reaches: impl IntoIterator<Item = CopyScope>) {
        self.resources.values_mut().zip(reaches).for_each(|((_, reach), found)| *reach = found);
        if self.reach(PODS) == CopyScope::Namespaces {
            let namespaced = self.resources.values_mut().filter(|(resource, _)| resource.is_namespaced());
            for (_, reach) in namespaced.filter(|(_, reach)| *reach == CopyScope::Everywhere) {
                *reach = CopyScope::Namespaces;
            }
        }
    }

    /// Fails if the user may read too little for the forecast to mean anything.
    pub fn check(&self, proposal: &Proposal) -> Result<()> {
        let for_drain = [PODS, BUDGETS, REVISIONS].iter().chain(PLACEMENT).chain(&WORKLOADS);
        let lacking = for_drain.filter(|need| self.reach(need) != CopyScope::Everywhere).join(", ");
        ensure!(
            proposal.drained.is_empty() || lacking.is_empty(),
            "a forecast of a drain needs the right to watch {lacking} in the whole cluster"
        );
        let namespaces = self.namespaces.iter().join(", ");
        ensure!(
            self.reach(PODS) != CopyScope::Nowhere,
            "a forecast needs the right to watch pods in {namespaces}"
        );
        let applied: BTreeSet<_> = proposal.operations.iter().map(|it| it.resource.id.as_str()).collect();
        for (_, needs) in CONTROLLER_INPUTS {
            if WORKLOADS.contains(&needs[0]) && applied.contains(needs[0]) && !self.has_all(needs) {
                let lacking = needs.iter().filter(|need| self.reach(need) == CopyScope::Nowhere);
                bail!("a forecast for {} needs the right to watch {}", needs[0], lacking.format(", "));
            }
        }
        Ok(())
    }

    pub fn reach(&self, resource: &str) -> CopyScope {
        self.resources.get(resource).map_or(CopyScope::Nowhere, |(_, reach)| *reach)
    }

    /// Whether an object of this namespace that the copy lacks does not exist.
    pub fn covers(&self, resource: &str, namespace: &str) -> bool {
        match self.reach(resource) {
            CopyScope::Everywhere => true,
            CopyScope::Namespaces => self.namespaces.contains(namespace),
            CopyScope::Nowhere => false,
        }
    }

    /// Whether the owner would be in the copy if it existed. Only the CustomResourceDefinitions that the proposal
    /// changes are copied.
    pub fn covers_owner(&self, owner: &OwnerReference, namespace: &str) -> bool {
        let known = self.resources.iter().find(|(_, (resource, _))| owner.is_a(resource));
        known.is_some_and(|(id, _)| id != DEFINITIONS && self.covers(id, namespace))
    }

    pub fn can_schedule(&self) -> bool {
        self.has_all(PLACEMENT)
    }

    /// As the controller manager's `--controllers`.
    pub fn controllers(&self) -> Vec<String> {
        let without_inputs =
            CONTROLLER_INPUTS.iter().filter(|(_, needs)| !self.has_all(needs)).map(|(name, _)| name);
        DISABLED_CONTROLLERS
            .iter()
            .chain(without_inputs)
            .map(|name| format!("-{name}"))
            .chain(["*".into()])
            .collect()
    }

    pub fn gaps(&self) -> Vec<CoverageGap> {
        let unread = |resource: &&str| match self.reach(resource) {
            CopyScope::Nowhere => Some(resource.to_string()),
            CopyScope::Namespaces if *resource == PODS || self.reach(PODS) == CopyScope::Everywhere => {
                Some(format!("{resource} of other namespaces"))
            }
            _ => None,
        };
        let gaps = NEEDED.iter().map(|&(resources, consequence)| CoverageGap {
            unread: resources.iter().filter_map(unread).collect(),
            consequence,
        });
        gaps.filter(|gap| !gap.unread.is_empty()).collect()
    }

    fn has_all(&self, resources: &[&str]) -> bool {
        resources.iter().all(|resource| self.reach(resource) != CopyScope::Nowhere)
    }
}
