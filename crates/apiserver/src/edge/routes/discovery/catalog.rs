//! Everything that is served, by group and version: the source of discovery and OpenAPI.

use std::{cmp::Reverse, sync::Arc};

use flyball_api::{Resource, Scope, SmolStr};
use flyball_kinds::Subresource;
use parking_lot::Mutex;

use super::{
    Entry,
    openapi::{OpenApi, OpenApiV2},
};
use crate::{Registry, edge::routes::metrics};

const READ_WRITE: &[&str] = &["get", "patch", "update"];

/// Keeps the catalog of the latest registry.
#[derive(Default)]
pub struct Catalogs(Mutex<Option<Arc<Catalog>>>);

pub struct Catalog {
    registry: Arc<Registry>,
    /// The core group, whose name is empty, comes first.
    pub groups: Vec<Group>,
    pub openapi_v2: Arc<OpenApiV2>,
}

pub struct Group {
    pub name: SmolStr,
    /// The preferred one comes first.
    pub versions: Vec<Version>,
}

pub struct Version {
    pub name: SmolStr,
    pub api_version: SmolStr,
    pub entries: Vec<Entry>,
    pub openapi: Arc<OpenApi>,
}

impl Catalogs {
    pub fn of(&self, registry: Arc<Registry>) -> Arc<Catalog> {
        let mut latest = self.0.lock();
        match &*latest {
            Some(catalog) if Arc::ptr_eq(&catalog.registry, &registry) => catalog.clone(),
            earlier => {
                let catalog = Arc::new(Catalog::new(registry, earlier.as_deref()));
                latest.insert(catalog).clone()
            }
        }
    }
}

impl Catalog {
    /// Takes over the OpenAPI documents of `earlier` that still hold.
    fn new(registry: Arc<Registry>, earlier: Option<&Self>) -> Self {
        let groups = grouped(entries(&registry), |entry| entry.resource.group().into());
        let groups = groups.into_iter().map(|(name, entries)| {
            let versions = grouped(entries, |entry| entry.resource.api_version.clone());
            let mut versions: Vec<_> =
                versions.into_iter().map(|version| Version::new(version, earlier)).collect();
            versions.sort_by_key(|version| (Reverse(version_priority(&version.name)), version.name.clone()));
            Group { name, versions }
        });
        let groups: Vec<_> = groups.collect();
        let versions = groups.iter().flat_map(|group| &group.versions);
        let fresh = OpenApiV2::new(versions.map(|version| version.openapi.clone()).collect());
        let kept = earlier.map(|catalog| &catalog.openapi_v2).filter(|kept| kept.has_versions_of(&fresh));
        Self { openapi_v2: kept.cloned().unwrap_or_else(|| fresh.into()), groups, registry }
    }

    pub fn versions(&self) -> impl Iterator<Item = &Version> {
        self.groups.iter().flat_map(|group| &group.versions)
    }

    pub fn version(&self, api_version: &str) -> Option<&Version> {
        self.versions().find(|version| version.api_version == api_version)
    }
}

impl Version {
    fn new((api_version, entries): (SmolStr, Vec<Entry>), earlier: Option<&Catalog>) -> Self {
        let fresh = OpenApi::new(api_version.clone(), entries.clone());
        let kept = earlier.and_then(|catalog| catalog.version(&api_version)).map(|version| &version.openapi);
        let openapi =
            kept.filter(|kept| kept.hash() == fresh.hash()).cloned().unwrap_or_else(|| fresh.into());
        Self { name: entries[0].resource.version().into(), api_version, entries, openapi }
    }
}

fn entries(registry: &Registry) -> Vec<Entry> {
    let unstored = |resource, verbs| Entry { resource, verbs, subresources: Vec::new(), served: None };
    let (whole, parts): (Vec<_>, Vec<_>) =
        registry.actions().partition(|action| action.subresource.is_empty());
    let stored = registry.iter().map(|served| {
        let definition = &served.definition;
        let part = |name, verbs, body| Subresource { name, verbs, body };
        let mut subresources = definition.subresources.clone();
        subresources.extend(definition.has_status.then(|| part("status", READ_WRITE, None)));
        subresources.extend(
            definition.scale.iter().map(|_| part("scale", READ_WRITE, Some(("autoscaling/v1", "Scale")))),
        );

        let actions = parts.iter().filter(|action| action.resource == definition.resource);
        subresources
            .extend(actions.map(|action| {
                part(action.subresource, &["create"], Some((action.api_version, action.kind)))
            }));
        subresources.sort_by_key(|subresource| subresource.name);
        subresources.dedup_by_key(|subresource| subresource.name);
        Entry {
            resource: definition.resource.clone(),
            verbs: definition.verbs,
            subresources,
            served: Some(served.clone()),
        }
    });
    stored
        .chain(whole.into_iter().map(|action| unstored(action.resource.clone(), &["create"])))
        .chain([unstored(Resource::new("v1", "Binding", "bindings", Scope::Namespaced), &["create"])])
        .chain(metrics::RESOURCES.iter().map(|resource| unstored(resource.clone(), &["get", "list"])))
        .collect()
}

/// In the order in which each key first appears.
fn grouped(entries: Vec<Entry>, key: fn(&Entry) -> SmolStr) -> Vec<(SmolStr, Vec<Entry>)> {
    let mut groups: Vec<(SmolStr, Vec<Entry>)> = Vec::new();
    for entry in entries {
        let key = key(&entry);
        match groups.iter_mut().rfind(|(name, _)| *name == key) {
            Some((_, members)) => members.push(entry),
            None => groups.push((key, vec![entry])),
        }
    }
    groups
}

/// Orders `v2` above `v1`, that above `v3beta1`, that above `v4alpha1`, and all above any other name.
fn version_priority(version: &str) -> Option<(u8, u64, u64)> {
    let numbers = version.strip_prefix('v')?;
    let (stage, (major, minor)) = match (numbers.split_once("alpha"), numbers.split_once("beta")) {
        (Some(parts), _) => (0, parts),
        (_, Some(parts)) => (1, parts),
        _ => (2, (numbers, "0")),
    };
    Some((stage, major.parse().ok()?, minor.parse().ok()?))
}
