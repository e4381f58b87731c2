//! The resources that are served: the built-in ones, and those of the established
//! CustomResourceDefinitions. A registry never changes; the cache makes the next one in the commit that
//! stores a definition.

mod served;
mod subresource;

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use flyball_api::{ApiError, ErrorCause, ErrorReason, Resource, ResourceId, Revision};
use imbl::OrdMap;
use serde_json::Value;

pub use self::served::Served;
pub use self::subresource::Projection;

pub const ADMISSION_POLICIES: ResourceId =
    ResourceId::from_static("validatingadmissionpolicies.admissionregistration.k8s.io");
pub const ADMISSION_POLICY_BINDINGS: ResourceId =
    ResourceId::from_static("validatingadmissionpolicybindings.admissionregistration.k8s.io");
pub const API_SERVICES: ResourceId = ResourceId::from_static("apiservices.apiregistration.k8s.io");
pub const DEFINITIONS: ResourceId = ResourceId::from_static("customresourcedefinitions.apiextensions.k8s.io");
pub const ENDPOINT_SLICES: ResourceId = ResourceId::from_static("endpointslices.discovery.k8s.io");
pub const EVENTS: ResourceId = ResourceId::from_static("events");
pub const FLOW_SCHEMAS: ResourceId = ResourceId::from_static("flowschemas.flowcontrol.apiserver.k8s.io");
pub const IP_ADDRESSES: ResourceId = ResourceId::from_static("ipaddresses.networking.k8s.io");
pub const LEASES: ResourceId = ResourceId::from_static("leases.coordination.k8s.io");
pub const NAMESPACES: ResourceId = ResourceId::from_static("namespaces");
pub const NODES: ResourceId = ResourceId::from_static("nodes");
pub const PODS: ResourceId = ResourceId::from_static("pods");
pub const PRIORITY_CLASSES: ResourceId = ResourceId::from_static("priorityclasses.scheduling.k8s.io");
pub const PRIORITY_LEVELS: ResourceId =
    ResourceId::from_static("prioritylevelconfigurations.flowcontrol.apiserver.k8s.io");
pub const SECRETS: ResourceId = ResourceId::from_static("secrets");
pub const SERVICE_ACCOUNTS: ResourceId = ResourceId::from_static("serviceaccounts");
pub const SERVICE_CIDRS: ResourceId = ResourceId::from_static("servicecidrs.networking.k8s.io");
pub const SERVICES: ResourceId = ResourceId::from_static("services");
pub const SIGNING_REQUESTS: ResourceId =
    ResourceId::from_static("certificatesigningrequests.certificates.k8s.io");
pub const VOLUMES: ResourceId = ResourceId::from_static("persistentvolumes");
pub const VOLUME_CLAIMS: ResourceId = ResourceId::from_static("persistentvolumeclaims");

#[derive(Clone)]
pub struct Registry {
    families: OrdMap<ResourceId, Arc<Family>>,
    /// In the order of discovery.
    builtin: Arc<[ResourceId]>,
    actions: Arc<[ActionRoute]>,
}

/// Where an [action](crate::Action) is served.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ActionRoute {
    pub resource: Resource,
    /// Empty for the resource itself.
    pub subresource: &'static str,
    /// Of the document that it takes.
    pub api_version: &'static str,
    pub kind: &'static str,
}

/// The versions of one resource.
#[derive(Default)]
struct Family {
    /// The preferred one first.
    versions: Vec<Arc<Served>>,
    custom: Option<Custom>,
}

struct Custom {
    /// While this stays the same, the versions are not compiled again, and their watches go on.
    spec_hash: u64,
    /// Reaches the objects even if no version is served.
    stored_version: Arc<Served>,
}

impl Registry {
    pub(crate) fn builtin(actions: Vec<ActionRoute>) -> Result<Self, ApiError> {
        let mut families: Vec<(ResourceId, Family)> = Vec::new();
        for definition in flyball_kinds::builtin() {
            let id = definition.resource.id.clone();
            let served = Arc::new(Served::builtin(definition)?);
            match families.iter_mut().find(|(known, _)| *known == id) {
                Some((_, family)) => family.versions.push(served),
                None => families.push((id, Family { versions: vec![served], custom: None })),
            }
        }
        for (_, family) in &mut families {
            family.versions.sort_by_key(|served| served.definition.conversion.is_some());
        }
        Ok(Self {
            builtin: families.iter().map(|(id, _)| id.clone()).collect(),
            families: families.into_iter().map(|(id, family)| (id, Arc::new(family))).collect(),
            actions: actions.into(),
        })
    }

    /// An empty `version` means the preferred one.
    pub fn find(&self, resource: &ResourceId, version: &str) -> Result<&Arc<Served>, ApiError> {
        let mut versions = self.families.get(resource).into_iter().flat_map(|family| &family.versions);
        versions
            .find(|served| version.is_empty() || served.resource().version() == version)
            .ok_or_else(no_such_resource)
    }

    /// The version of a resource whose objects have this `apiVersion` and `kind`.
    pub(crate) fn find_kind(&self, api_version: &str, kind: &str) -> Option<&Arc<Served>> {
        self.iter()
            .find(|served| served.resource().kind == kind && served.resource().api_version == api_version)
    }

    /// Every version of every resource: the built-in ones first, and each one's preferred version first.
    pub fn iter(&self) -> impl Iterator<Item = &Arc<Served>> {
        self.in_order().flat_map(|family| &family.versions)
    }

    /// The preferred version of each resource that keeps objects of its own.
    pub fn stored(&self) -> impl Iterator<Item = &Arc<Served>> {
        let preferred = self.in_order().filter_map(|family| family.versions.first());
        preferred.filter(|served| served.allows("watch") && *served.storage() == served.resource().id)
    }

    pub fn actions(&self) -> impl Iterator<Item = &ActionRoute> {
        self.actions.iter()
    }

    /// Whether Flyball itself has kinds in this group and version.
    pub(crate) fn is_builtin(&self, api_version: &str) -> bool {
        let stored = self.iter().filter(|served| !served.is_custom()).map(|served| served.resource());
        stored.chain(self.actions().map(|action| &action.resource)).any(|it| it.api_version == api_version)
    }

    pub(crate) fn serves(&self, served: &Arc<Served>) -> bool {
        let current = self.find(&served.resource().id, served.resource().version());
        current.is_ok_and(|current| Arc::ptr_eq(current, served))
    }

    /// The version in which a custom resource is stored, served or not.
    pub(crate) fn custom(&self, resource: &ResourceId) -> Option<&Arc<Served>> {
        Some(&self.families.get(resource)?.custom.as_ref()?.stored_version)
    }

    /// Takes in the new state and revision of the definition called `name`. Returns whether that changed what is served.
    pub(crate) fn redefine(&mut self, name: &str, definition: Option<(Value, Revision)>) -> bool {
        let id = ResourceId::from(name);
        if self.builtin.contains(&id) {
            return false;
        }
        let established = definition.filter(|(definition, _)| is_established(definition));
        let Some((mut definition, revision)) = established else {
            return self.families.remove(&id).is_some();
        };

        definition["spec"]["names"] = definition["status"]["acceptedNames"].clone();
        let spec_hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(&definition["spec"]);
        let known = self.families.get(&id).and_then(|family| family.custom.as_ref());
        if known.is_some_and(|known| known.spec_hash == spec_hash) {
            return false;
        }
        let Some((versions, stored_version)) = Served::custom(definition, revision) else {
            return self.families.remove(&id).is_some();
        };
        self.families
            .insert(id, Arc::new(Family { versions, custom: Some(Custom { spec_hash, stored_version }) }));
        true
    }

    fn in_order(&self) -> impl Iterator<Item = &Arc<Family>> {
        let builtin = self.builtin.iter().filter_map(|id| self.families.get(id));
        builtin.chain(self.families.values().filter(|family| family.custom.is_some()))
    }
}

impl std::fmt::Debug for Registry {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list().entries(self.families.keys()).finish()
    }
}

pub fn no_such_resource() -> ApiError {
    ApiError::new(ErrorReason::NotFound, "the server could not find the requested resource")
        .with_cause(ErrorCause::ResourceNotServed)
}

pub fn is_established(definition: &Value) -> bool {
    crate::json::has_condition(definition, "Established")
}
