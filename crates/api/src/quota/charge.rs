//! What one object counts for, under every name by which a quota can limit it.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::PodAffinityTerm;
use smol_str::format_smolstr;

use crate::{
    Kind, Labels, Quantity, ResourceId, Resources,
    kinds::{PersistentVolumeClaim, PodSpecView, PodView, Requirements, Service},
};

const ONE: Quantity = Quantity::from_units(1);
/// These may be counted by their bare name, besides `count/NAME`.
const COUNTED_BY_NAME: [&str; 6] = [
    "configmaps",
    "persistentvolumeclaims",
    "replicationcontrollers",
    "resourcequotas",
    "secrets",
    "services",
];
const COMPUTE: [&str; 3] = ["cpu", "memory", "ephemeral-storage"];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Charge {
    pub amounts: Resources,
    /// The scopes that the object is in, each with its value if it has one.
    pub scopes: Labels,
    /// From then on only the object itself is counted, so that a lost node does not hold a namespace's quota.
    pub expires_at: Option<Timestamp>,
}

impl Charge {
    pub fn of_any(resource: &ResourceId) -> Self {
        let bare = COUNTED_BY_NAME.into_iter().find(|name| *name == resource.as_str());
        let names = [format_smolstr!("count/{resource}")].into_iter().chain(bare.map(Into::into));
        Self { amounts: names.map(|name| (name, ONE)).collect(), ..Self::default() }
    }

    pub fn of_pod(pod: &PodView) -> Self {
        let mut charge = Self { scopes: pod_scopes(&pod.spec), ..Self::of_any(&PodView::resource().id) };
        if pod.is_finished() {
            return charge;
        }
        charge.expires_at = pod.metadata.deletion_timestamp;
        charge.amounts.insert("pods", ONE);
        let spec = pod.counted_spec();
        for (name, &amount) in spec.requests().iter() {
            charge.amounts.insert(format_smolstr!("requests.{name}"), amount);
            if COMPUTE.contains(&name.as_str()) || name.starts_with("hugepages-") {
                charge.amounts.insert(name.clone(), amount);
            }
        }
        for (name, &amount) in spec.limits().iter().filter(|(name, _)| COMPUTE.contains(&name.as_str())) {
            charge.amounts.insert(format_smolstr!("limits.{name}"), amount);
        }
        charge
    }

    pub fn of_service(Service { spec, .. }: &Service) -> Self {
        let is_balanced = spec.type_.as_deref() == Some("LoadBalancer");
        let allocates = spec.type_.as_deref() == Some("NodePort")
            || (is_balanced && spec.allocate_load_balancer_node_ports != Some(false));
        let node_ports =
            spec.ports.iter().flatten().filter(|port| allocates || port.node_port.is_some()).count();
        let mut charge = Self::of_any(&Service::resource().id);
        charge.amounts.insert("services.loadbalancers", Quantity::from_units(is_balanced.into()));
        charge.amounts.insert("services.nodeports", Quantity::from_units(node_ports as i64));
        charge
    }

    pub fn of_claim(claim: &PersistentVolumeClaim) -> Self {
        let mut charge = Self::of_any(&PersistentVolumeClaim::resource().id);
        for (name, amount) in [("requests.storage", claim.request()), ("persistentvolumeclaims", ONE)] {
            charge.amounts.insert(name, amount);
            charge
                .amounts
                .insert(format_smolstr!("{}.storageclass.storage.k8s.io/{name}", claim.class()), amount);
        }
        charge.scopes = claim
            .spec
            .volume_attributes_class_name
            .iter()
            .map(|class| ("VolumeAttributesClass", class))
            .collect();
        charge
    }
}

fn pod_scopes(spec: &PodSpecView) -> Labels {
    let containers =
        spec.containers.iter().chain(&spec.init_containers).map(|container| &container.resources);
    let asks = |Requirements { requests, limits }: &Requirements| {
        ["cpu", "memory"]
            .into_iter()
            .any(|name| !requests.amount(name).is_zero() || !limits.amount(name).is_zero())
    };
    let mut scopes = Labels::new();
    scopes.insert(
        if containers.chain([&spec.resources]).any(asks) { "NotBestEffort" } else { "BestEffort" },
        "",
    );
    scopes.insert(if spec.active_deadline_seconds.is_some() { "Terminating" } else { "NotTerminating" }, "");
    if !spec.priority_class_name.is_empty() {
        scopes.insert("PriorityClass", spec.priority_class_name.clone());
    }
    if affinity_terms(spec).any(|term| term.namespace_selector.is_some() || term.namespaces.is_some()) {
        scopes.insert("CrossNamespacePodAffinity", "");
    }
    scopes
}

fn affinity_terms(spec: &PodSpecView) -> impl Iterator<Item = &PodAffinityTerm> {
    let affinity = spec.affinity.as_deref();
    let attracting = affinity.and_then(|affinity| affinity.pod_affinity.as_ref()).map(|terms| {
        (
            &terms.required_during_scheduling_ignored_during_execution,
            &terms.preferred_during_scheduling_ignored_during_execution,
        )
    });
    let repelling = affinity.and_then(|affinity| affinity.pod_anti_affinity.as_ref()).map(|terms| {
        (
            &terms.required_during_scheduling_ignored_during_execution,
            &terms.preferred_during_scheduling_ignored_during_execution,
        )
    });
    attracting.into_iter().chain(repelling).flat_map(|(required, preferred)| {
        required
            .iter()
            .flatten()
            .chain(preferred.iter().flatten().map(|weighted| &weighted.pod_affinity_term))
    })
}
