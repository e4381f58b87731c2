//! The writes that `helm upgrade` would make, given the output of `helm template`.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail};
use flyball_api::{
    ErrorReason, FieldSelector, ObjectKey, Resource, ResourceId,
    proto::{GetRequest, Selection, Target, patch_request},
};
use flyball_manifests::{
    Manifest, Session,
    apply::{self, Batch},
};
use flyball_schema::Schema;
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use serde::Serialize;
use serde_json::{Map, Value};

use super::{
    MAX_CONCURRENT_READS, Method, Step,
    helm::{self, Release, ReleaseRevision},
};

const HOOK: &str = "helm.sh/hook";
const HOOK_WEIGHT: &str = "helm.sh/hook-weight";
const HOOK_DELETE_POLICY: &str = "helm.sh/hook-delete-policy";
const RESOURCE_POLICY: &str = "helm.sh/resource-policy";
/// How many of the manifests are looked for in the cluster, to learn their release.
const MAX_SAMPLES: usize = 32;

pub struct Upgrade {
    pub release: ObjectKey,
    /// These two are unset if Helm's record cannot be read.
    pub revision: Option<u64>,
    is_server_side: Option<bool>,
    /// The release's manifests as they were last applied.
    previous: Vec<Manifest>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Hook {
    PreUpgrade,
    PostUpgrade,
}

impl Upgrade {
    /// If the manifests are a new rendering of an installed release, changes them, the session and the options
    /// to what Helm would use.
    pub async fn recognize(
        session: &mut Session,
        manifests: &mut Vec<Manifest>,
        options: &mut apply::Options,
    ) -> Result<Option<Self>> {
        let Some((release, last)) = find_release(session, manifests).await? else {
            return Ok(None);
        };
        options.field_manager = helm::FIELD_MANAGER.into();
        // A chart may put objects in other namespaces than its release's.
        session.is_namespace_explicit = false;
        session.namespace = release.namespace.to_string();
        manifests.retain(|it| !is_only_installed(it));
        manifests.iter_mut().filter(|it| !is_hook(it)).for_each(|it| helm::mark(&mut it.object, &release));
        let (revision, is_server_side) = last.as_ref().map(|it| (it.number, it.is_server_side)).unzip();
        let previous = last.into_iter().flat_map(|last| last.manifests);
        let previous = previous.map(|object| Manifest::new("Helm's record".into(), object));
        Ok(Some(Self { release, revision, is_server_side, previous: previous.collect() }))
    }

    /// In Helm's order: hooks, the manifests, the deletion of what the chart has dropped, and hooks again.
    pub async fn steps<'a>(&'a self, batch: &'a Batch) -> Result<Vec<Step<'a>>> {
        let previous: BTreeMap<_, _> =
            self.previous.iter().filter_map(|it| Some((id(batch, it)?, it))).collect();
        let current = || batch.manifests.iter().filter(|manifest| !is_hook(manifest));
        let kept: BTreeSet<_> = current().filter_map(|manifest| id(batch, manifest)).collect();
        let hooks = |hook: Hook| {
            let all =
                batch.manifests.iter().filter(move |it| words(it, HOOK).any(|word| word == hook.name()));
            let weight = |it: &Manifest| words(it, HOOK_WEIGHT).find_map(|word| word.parse::<i64>().ok());
            all.sorted_by_key(|it| (weight(it).unwrap_or(0), it.name())).map(move |it| (it, Role::Hook(hook)))
        };
        let last_state = |manifest| id(batch, manifest).and_then(|id| previous.get(&id).copied());
        let dropped = previous.iter().filter(|(id, _)| !kept.contains(id));
        let all = hooks(Hook::PreUpgrade)
            .chain(current().map(|manifest| (manifest, Role::Current(last_state(manifest)))))
            .chain(dropped.map(|(_, manifest)| (*manifest, Role::Dropped)))
            .chain(hooks(Hook::PostUpgrade));
        let steps = all.map(|(manifest, role)| async move {
            let live = live(batch, manifest).await.with_context(|| manifest.to_string())?;
            anyhow::Ok(self.step(manifest, role, live.as_ref()))
        });
        let steps: Vec<_> = stream::iter(steps).buffered(MAX_CONCURRENT_READS).try_collect().await?;
        Ok(steps.into_iter().flatten().collect())
    }

    fn step<'a>(&self, manifest: &'a Manifest, role: Role, live: Option<&Value>) -> Option<Step<'a>> {
        let is_replaced = || {
            let mut policies = words(manifest, HOOK_DELETE_POLICY).peekable();
            policies.peek().is_none() || policies.any(|policy| policy == "before-hook-creation")
        };
        let method = match (role, live) {
            (Role::Dropped, None) => return None,
            (Role::Dropped, Some(live)) if live["metadata"]["annotations"][RESOURCE_POLICY] == "keep" => {
                return None;
            }
            (Role::Dropped, Some(_)) => Method::Delete,
            (_, None) => Method::Apply,
            (Role::Hook(_), Some(_)) if is_replaced() => Method::Recreate,
            (Role::Current(None), Some(live)) if helm::release_of(live).as_ref() != Some(&self.release) => {
                Method::Refuse(format!("it exists, and is no part of the release {}", self.release.name))
            }
            (_, Some(live)) if self.is_server_side.unwrap_or_else(|| helm::was_applied_server_side(live)) => {
                Method::Apply
            }
            (Role::Hook(_), Some(_)) => {
                Method::Refuse(format!("it exists, and its {HOOK_DELETE_POLICY} lacks before-hook-creation"))
            }
            (Role::Current(old), Some(live)) => {
                client_side(old.map(|old| &old.object), &manifest.object, live)
            }
        };
        let hook = if let Role::Hook(hook) = role { Some(hook) } else { None };
        Some(Step { manifest, method, hook })
    }
}

#[derive(Clone, Copy)]
enum Role<'a> {
    Hook(Hook),
    /// With its manifest of the last revision.
    Current(Option<&'a Manifest>),
    Dropped,
}

impl Hook {
    pub fn name(self) -> &'static str {
        match self {
            Self::PreUpgrade => "pre-upgrade",
            Self::PostUpgrade => "post-upgrade",
        }
    }
}

/// Whether the manifests are to be taken as the output of `helm template`.
pub fn is_chart(manifests: &[Manifest], options: &apply::Options) -> bool {
    match options.field_manager.as_str() {
        helm::FIELD_MANAGER => true,
        apply::DEFAULT_FIELD_MANAGER => manifests.iter().all(|manifest| manifest.template.is_some()),
        _ => false,
    }
}

/// `helm template` also prints a chart's tests, and its hooks for upgrades, rollbacks and deletions.
pub fn is_part_of_install(manifest: &Manifest) -> bool {
    !is_hook(manifest) || words(manifest, HOOK).any(|hook| matches!(hook, "pre-install" | "post-install"))
}

/// `helm template` does not print the name of the release, and often not its namespace. The objects that exist do.
async fn find_release(
    session: &Session,
    manifests: &[Manifest],
) -> Result<Option<(ObjectKey, Option<ReleaseRevision>)>> {
    let resource_of = |manifest: &Manifest| {
        let [api_version, kind] = ["apiVersion", "kind"].map(|field| manifest.object[field].as_str());
        session.catalog.by_kind(api_version?, kind?).ok()
    };
    let mut samples: Vec<_> =
        manifests.iter().filter(|it| !is_hook(it)).filter_map(|it| Some((resource_of(it)?, it))).collect();
    // Two releases of one chart may claim the same cluster-wide object.
    if samples.iter().any(|(resource, _)| resource.is_namespaced()) {
        samples.retain(|(resource, _)| resource.is_namespaced());
    }
    let is_placed = samples.iter().any(|(_, manifest)| stated_namespace(manifest).is_some());
    samples.truncate(MAX_SAMPLES);

    let mut found = owners(session, &samples, &session.namespace).await?;
    if found.is_empty() && !session.is_namespace_explicit && !is_placed {
        found = owners(session, &samples, "").await?;
        let namespaces = found.iter().map(|release| &release.namespace).unique().sorted().collect_vec();
        if namespaces.len() > 1 {
            bail!(
                "Helm has installed these objects in {}: choose with --namespace",
                namespaces.iter().join(" and ")
            );
        }
    }
    // An upgrade may rename every object. Most charts also put the name of the release in a label.
    let labelled = samples.iter().find_map(|(_, manifest)| {
        let name = manifest.object["metadata"]["labels"]["app.kubernetes.io/instance"].as_str()?;
        Some(ObjectKey::new(stated_namespace(manifest).unwrap_or(&session.namespace), name))
    });
    let Some(key) = found.first().cloned().or(labelled) else { return Ok(None) };
    let failure = || format!("cannot plan an upgrade of the Helm release {} in {}", key.name, key.namespace);
    Ok(match Release::read(&session.client, &key).await.with_context(failure)? {
        Release::Installed(revision) => Some((key, Some(revision))),
        Release::Unrecorded if !found.is_empty() => Some((key, None)),
        Release::Unrecorded | Release::Uninstalled => None,
    })
}

/// The releases that own objects of these names, the one that owns the most first. An empty namespace stands for all.
async fn owners(
    session: &Session,
    samples: &[(Resource, &Manifest)],
    namespace: &str,
) -> Result<Vec<ObjectKey>> {
    let lists = samples.iter().map(|(resource, manifest)| async move {
        let namespace =
            if resource.is_namespaced() { stated_namespace(manifest).unwrap_or(namespace) } else { "" };
        let named = FieldSelector::equal("metadata.name", manifest.name());
        let selection = Selection::all(resource).namespace(namespace).fields(named);
        match session.client.list_all(Selection { metadata_only: true, ..selection }).await {
            Err(error) if matches!(error.reason, ErrorReason::Forbidden | ErrorReason::NotFound) => {
                Ok(Vec::new())
            }
            found => found,
        }
    });
    let objects: Vec<_> = stream::iter(lists).buffered(MAX_CONCURRENT_READS).try_concat().await?;
    let owners =
        objects.iter().filter_map(|object| helm::release_of(&serde_json::from_str(&object.json).ok()?));
    let by_count = owners.counts().into_iter().sorted_by(|a, b| b.1.cmp(&a.1).then(a.0.cmp(&b.0)));
    Ok(by_count.map(|(release, _)| release).collect())
}

/// Helm compares a built-in object with both manifests, and of a custom one only the manifests with each other.
fn client_side(old: Option<&Value>, new: &Value, live: &Value) -> Method {
    let [api_version, kind] = ["apiVersion", "kind"].map(|field| new[field].as_str().unwrap_or_default());
    let old = old.unwrap_or(new);
    match Schema::builtin(api_version, kind).filter(|_| kind != "CustomResourceDefinition") {
        Some(schema) => Method::Patch(patch_request::Type::Strategic, schema.three_way_patch(old, new, live)),
        None => Method::Patch(patch_request::Type::Merge, merge_patch(old, new)),
    }
}

/// The JSON merge patch that turns `old` into `new`.
fn merge_patch(old: &Value, new: &Value) -> Value {
    let (Value::Object(old), Value::Object(new)) = (old, new) else { return new.clone() };
    let dropped = old.keys().filter(|name| !new.contains_key(*name)).map(|name| (name.clone(), Value::Null));
    let changed = new.iter().filter(|(name, value)| old.get(*name) != Some(value));
    let changed = changed
        .map(|(name, value)| (name.clone(), merge_patch(old.get(name).unwrap_or(&Value::Null), value)));
    dropped.chain(changed).collect::<Map<_, _>>().into()
}

/// `None` if its kind is not served.
fn id(batch: &Batch, manifest: &Manifest) -> Option<(ResourceId, ObjectKey)> {
    batch.locate(manifest).ok().map(|(resource, key)| (resource.id, key))
}

async fn live(batch: &Batch, manifest: &Manifest) -> Result<Option<Value>> {
    // The dry run reports a kind that is not served.
    let Ok((resource, key)) = batch.locate(manifest) else { return Ok(None) };
    let target = Some(Target::new(&resource, &key));
    match batch.session.client.get(GetRequest { target, with_managed_fields: true, as_table: false }).await {
        Err(error) if error.reason == ErrorReason::NotFound => Ok(None),
        found => Ok(Some(serde_json::from_str(&found?.json)?)),
    }
}

fn stated_namespace(manifest: &Manifest) -> Option<&str> {
    manifest.object["metadata"]["namespace"].as_str().filter(|name| !name.is_empty())
}

/// Tests are hooks too.
fn is_hook(manifest: &Manifest) -> bool {
    words(manifest, HOOK).next().is_some()
}

/// Whether it is in a chart's `crds` folder, which no upgrade touches.
fn is_only_installed(manifest: &Manifest) -> bool {
    let mut folders = manifest.template.iter().flat_map(|path| path.split('/'));
    folders.clone().any(|folder| folder == "crds") && folders.all(|folder| folder != "templates")
}

fn words<'a>(manifest: &'a Manifest, annotation: &str) -> impl Iterator<Item = &'a str> + use<'a> {
    let list = manifest.object["metadata"]["annotations"][annotation].as_str().unwrap_or_default();
    list.split(',').map(str::trim).filter(|word| !word.is_empty())
}
