//! Everything that is served, by group and version: the source of discovery and OpenAPI.

use std::{cmp::Reverse, sync::Arc};

use flyball_api::{Resource, Scope, SmolStr};
use flyball_kinds::Subresource;
use itertools::Itertools;
use parking_lot::Mutex;

use super::{
    Entry,
    extension::Described,
    openapi::{OpenApi, OpenApiV2},
};
use crate::{Registry, aggregator::Extensions, edge::routes::metrics};

const READ_WRITE: &[&str] = &["get", "patch", "update"];
/// What Kubernetes gives the versions of custom kinds.
const OWN_VERSION_PRIORITY: i64 = 100;

/// Keeps the catalog of the latest registry and extensions.
#[derive(Default)]
pub struct Catalogs(Mutex<Option<Arc<Catalog>>>);

pub struct Catalog {
    registry: Arc<Registry>,
    extensions: Arc<Extensions>,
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
    pub source: Source,
}

pub enum Source {
    Own { entries: Vec<Entry>, openapi: Arc<OpenApi> },
    Extension(Described),
}

impl Catalogs {
    pub fn of(&self, registry: Arc<Registry>, extensions: Arc<Extensions>) -> Arc<Catalog> {
        let mut latest = self.0.lock();
        match &*latest {
            Some(catalog)
                if Arc::ptr_eq(&catalog.registry, &registry)
                    && Arc::ptr_eq(&catalog.extensions, &extensions) =>
            {
                catalog.clone()
            }
            earlier => {
                let catalog = Arc::new(Catalog::new(registry, extensions, earlier.as_deref()));
                latest.insert(catalog).clone()
            }
        }
    }
}

impl Catalog {
    /// Takes over the OpenAPI documents of `earlier` that still hold.
    fn new(registry: Arc<Registry>, extensions: Arc<Extensions>, earlier: Option<&Self>) -> Self {
        let groups = grouped(entries(&registry), |entry| entry.resource.group().into());
        let groups = groups.into_iter().map(|(name, entries)| {
            let versions = grouped(entries, |entry| entry.resource.api_version.clone());
            Group {
                name,
                versions: versions.into_iter().map(|version| Version::new(version, earlier)).collect(),
            }
        });
        let mut groups: Vec<_> = groups.collect();
        add_extensions(&mut groups, &extensions);
        for group in &mut groups {
            group.versions.sort_by_key(|it| {
                (Reverse((it.stated_priority(), version_priority(&it.name))), it.name.clone())
            });
        }

        let mut fresh = OpenApiV2::default();
        for Version { api_version, source, .. } in groups.iter().flat_map(|group| &group.versions) {
            match source {
                Source::Own { openapi, .. } => fresh.versions.push(openapi.clone()),
                Source::Extension(Described { extension, .. }) => {
                    let document = extension.state.as_ref().ok().and_then(|server| server.openapi_v2.clone());
                    fresh.aggregated.extend(document.map(|document| (api_version.clone(), document)));
                }
            }
        }
        let kept = earlier.map(|catalog| &catalog.openapi_v2).filter(|kept| kept.has_versions_of(&fresh));
        Self { openapi_v2: kept.cloned().unwrap_or_else(|| fresh.into()), groups, registry, extensions }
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
        let openapi = match earlier.and_then(|catalog| catalog.version(&api_version)).map(|it| &it.source) {
            Some(Source::Own { openapi, .. }) if openapi.hash() == fresh.hash() => openapi.clone(),
            _ => fresh.into(),
        };
        Self {
            name: entries[0].resource.version().into(),
            api_version,
            source: Source::Own { entries, openapi },
        }
    }

    fn stated_priority(&self) -> i64 {
        match &self.source {
            Source::Own { .. } => OWN_VERSION_PRIORITY,
            Source::Extension(described) => described.extension.version_priority,
        }
    }
}

/// An extension replaces the custom kinds of its group and version. New groups follow the others, by priority.
fn add_extensions(groups: &mut Vec<Group>, extensions: &Extensions) {
    let serving = extensions.iter().filter(|(_, extension)| !metrics::stands_in_for(extension));
    for (api_version, extension) in serving.sorted_by_key(|(_, extension)| Reverse(extension.group_priority))
    {
        let Some((group, name)) = api_version.split_once('/') else { continue };
        let position = groups.iter().position(|known| known.name == group).unwrap_or_else(|| {
            groups.push(Group { name: group.into(), versions: Vec::new() });
            groups.len() - 1
        });
        let (versions, source) =
            (&mut groups[position].versions, Source::Extension(Described::new(extension.clone())));
        versions.retain(|version| version.name != name);
        versions.push(Version { name: name.into(), api_version: api_version.clone(), source });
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
