//! What a deletion takes with it. The record of a namespace's or a definition's deletion counts its contents, so
//! that an undo can tell how many of their records are missing, for whatever reason.

use std::collections::BTreeMap;

use flyball_api::{ResourceId, Uid};
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use crate::json::{items, text};
use crate::registry::{DEFINITIONS, EVENTS, LEASES, NAMESPACES};
use crate::{Cache, Object, Selection, Stored, Target};

/// What marks the Endpoints that follow from a Service's selector.
const MANAGED_BY: &str = "endpoints.kubernetes.io/managed-by";
/// What the built-in controllers make from their owners' specs alone.
const REMADE: [&str; 5] =
    ["controllerrevisions.apps", "endpointslices.discovery.k8s.io", "jobs.batch", "pods", "replicasets.apps"];

/// What becomes of an object that the daemons delete.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Loss {
    /// It is made again, or is no longer needed.
    None,
    /// Its controller may make another.
    Controlled,
    /// Only its record brings it back.
    Recorded,
}

impl Loss {
    pub fn of(resource: &ResourceId, object: &Stored) -> Self {
        let is_derived = match resource.as_str() {
            "endpoints" => object.labels.get(MANAGED_BY).is_some() || object.key.name == "kubernetes",
            "volumeattachments.storage.k8s.io" => true,
            _ => *resource == EVENTS || *resource == LEASES,
        };
        if object.is_deleting || is_derived {
            return Self::None;
        }
        let owners = object.field("metadata.ownerReferences").unwrap_or_default();
        match items(&owners).iter().any(|owner| owner["controller"] == true) {
            false => Self::Recorded,
            true if REMADE.contains(&resource.as_str()) => Self::None,
            true => Self::Controlled,
        }
    }
}

/// How many objects there were, by resource.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Census {
    pub recorded: BTreeMap<SmolStr, usize>,
    pub controlled: BTreeMap<SmolStr, usize>,
}

impl Census {
    /// Nothing, unless `deleted` is a namespace or a definition. Neither takes new objects once it is marked.
    pub fn take(cache: &Cache, deleted: &Target) -> Option<Self> {
        let name = deleted.key.name.as_str();
        let contents = if deleted.resource == NAMESPACES {
            objects_in(cache, name)
        } else if deleted.resource == DEFINITIONS {
            cache.select(&Selection::all(name))
        } else {
            return None;
        };
        let mut census = Self::default();
        for object in contents {
            let resource = object.served().storage();
            let counts = match Loss::of(resource, object.stored()) {
                Loss::None => continue,
                Loss::Controlled => &mut census.controlled,
                Loss::Recorded => &mut census.recorded,
            };
            *counts.entry(resource.as_str().into()).or_default() += 1;
        }
        Some(census)
    }
}

/// The dependents of a deleted object that the garbage collector has yet to delete.
pub fn uncollected(cache: &Cache, namespace: &str, owner: &Uid) -> Vec<Object> {
    let mut objects = objects_in(cache, namespace);
    objects.retain(|object| {
        owners_of(object.stored()) == [owner.clone()]
            && Loss::of(object.served().storage(), object.stored()) == Loss::Recorded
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
    let lasting = kinds.map(|served| served.storage()).filter(|&resource| *resource != EVENTS);
    lasting.flat_map(|resource| cache.select(&selection(resource))).collect()
}
