//! What a deletion takes with it. The record of a namespace's or a definition's deletion counts its contents, so
//! that an undo can tell how many of their records are missing, for whatever reason.

use std::collections::BTreeMap;

use flyball_api::{ResourceId, Uid, well_known::labels::ENDPOINTS_MANAGED_BY};
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use crate::json::{items, text};
use crate::registry::{DEFINITIONS, EVENTS, LEASES, NAMESPACES};
use crate::{Cache, Object, Selection, Stored, Target};

/// What the built-in controllers make from their owners' specs alone.
const DERIVED: [&str; 5] =
    ["controllerrevisions.apps", "endpointslices.discovery.k8s.io", "jobs.batch", "pods", "replicasets.apps"];

/// How an object comes back after the daemons have deleted it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Recovery {
    /// It is created again, or is not needed.
    Automatic,
    /// Its controller may make another.
    ByController,
    /// Only its record brings it back.
    FromRecord,
}

impl Recovery {
    pub fn of(resource: &ResourceId, object: &Stored) -> Self {
        let is_derived = match resource.as_str() {
            "endpoints" => {
                object.labels.get(ENDPOINTS_MANAGED_BY).is_some() || object.key.name == "kubernetes"
            }
            "volumeattachments.storage.k8s.io" => true,
            _ => *resource == EVENTS || *resource == LEASES,
        };
        if object.is_deleting || is_derived {
            return Self::Automatic;
        }
        let owners = object.field("metadata.ownerReferences").unwrap_or_default();
        match items(&owners).iter().any(|owner| owner["controller"] == true) {
            false => Self::FromRecord,
            true if DERIVED.contains(&resource.as_str()) => Self::Automatic,
            true => Self::ByController,
        }
    }
}

/// How many objects there were, by resource.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ContentCounts {
    pub recorded: BTreeMap<SmolStr, usize>,
    pub controlled: BTreeMap<SmolStr, usize>,
}

impl ContentCounts {
    /// Nothing, unless `deleted` is a namespace or a definition. Neither takes new objects once it is marked.
    pub fn of(cache: &Cache, deleted: &Target) -> Option<Self> {
        let name = deleted.key.name.as_str();
        let contents = if deleted.resource == NAMESPACES {
            objects_in(cache, name)
        } else if deleted.resource == DEFINITIONS {
            cache.select(&Selection::all(name))
        } else {
            return None;
        };
        let mut counts = Self::default();
        for object in contents {
            let resource = object.served().storage();
            let by_resource = match Recovery::of(resource, object.stored()) {
                Recovery::Automatic => continue,
                Recovery::ByController => &mut counts.controlled,
                Recovery::FromRecord => &mut counts.recorded,
            };
            *by_resource.entry(resource.as_str().into()).or_default() += 1;
        }
        Some(counts)
    }
}

/// The dependents of a deleted object that the garbage collector has yet to delete.
pub fn uncollected(cache: &Cache, namespace: &str, owner: &Uid) -> Vec<Object> {
    let mut objects = objects_in(cache, namespace);
    objects.retain(|object| {
        owners_of(object.stored()) == [owner.clone()]
            && Recovery::of(object.served().storage(), object.stored()) == Recovery::FromRecord
    });
    objects
}

pub fn owners_of(object: &Stored) -> Vec<Uid> {
    let owners = object.field("metadata.ownerReferences").unwrap_or_default();
    items(&owners).iter().map(|owner| Uid::from(text(&owner["uid"]))).collect()
}

/// Every object, if `namespace` is empty.
fn objects_in(cache: &Cache, namespace: &str) -> Vec<Object> {
    let registry = cache.registry();
    let kinds = registry.stored().filter(|served| namespace.is_empty() || served.resource().is_namespaced());
    let selection =
        |resource: &ResourceId| Selection { namespace: namespace.into(), ..Selection::all(resource.clone()) };
    let resources = kinds.map(|served| served.storage()).filter(|&resource| *resource != EVENTS);
    resources.flat_map(|resource| cache.select(&selection(resource))).collect()
}
