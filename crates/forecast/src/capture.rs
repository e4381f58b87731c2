//! Reads a real cluster, as one user sees it at one revision, into the contents of a store.
//!
//! Secrets come as metadata alone. Those that the proposal's pods name also have their keys, and only those
//! that it writes have their values. Only the objects that it writes have their `managedFields`.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail};
use flyball_api::{
    ApiError, ErrorReason, Kind, ObjectKey, OwnerReference, Resource, Revision,
    kinds::{Secret, Service},
    proto::{self, Selection, WatchRequest, change, watch_response::Part},
    references::{self, SourceKind},
    rollouts::CONFIG_DIGESTS,
};
use flyball_apiserver::Import;
use flyball_client::Client;
use flyball_store::{Entry, Snapshot};
use futures::{StreamExt, TryStreamExt, future::try_join_all, stream};
use itertools::Itertools;
use serde_json::{
    Value,
    value::{RawValue, to_raw_value},
};

use crate::{
    Operation, Proposal,
    coverage::{CopyScope, Coverage, DEFINITIONS, NAMESPACES, SECRETS, WORKLOADS},
    prerequisites,
};

/// Secrets are read apart from the snapshot, so both are read again if one of them changes in between.
const MAX_ATTEMPTS: usize = 5;
const MAX_CONCURRENT_READS: usize = 16;
const MANAGED_FIELDS: &str = "managedFields";
/// Put before the group of an owner that is not copied. The garbage collector leaves owners of unknown kinds alone.
pub const UNCOPIED_GROUP_PREFIX: &str = "unseen.";

/// A cluster at one revision.
pub struct Capture {
    pub(super) snapshot: Snapshot,
    pub(super) coverage: Coverage,
    /// The Secrets whose keys are known.
    pub(super) secrets_with_keys: BTreeSet<ObjectKey>,
    pub(super) has_v6_services: bool,
}

impl Capture {
    /// Reads what a forecast of `proposal` needs, and leaves out what the client's user may not watch.
    pub async fn read(client: &Client, proposal: &Proposal) -> Result<Self> {
        let served = client.discover(Default::default()).await?.resources;
        let mut coverage = Coverage::wanted(served.iter().map(Resource::from), proposal);
        if !may_watch(client, selections(&coverage, CopyScope::Everywhere, "")).await? {
            let resources = coverage.resources.values();
            let reaches = try_join_all(resources.map(|(it, _)| reach(client, it, &coverage))).await?;
            coverage.narrow(reaches);
        }
        coverage.check(proposal)?;
        let own_service =
            client.find::<Service>(&ObjectKey::new("default", "kubernetes")).await.ok().flatten();
        let has_v6_services =
            own_service.and_then(|it| it.spec.cluster_ip).is_some_and(|it| it.contains(':'));
        let applied = read_managers(client, proposal).await?;
        let namespaces = unwatched_namespaces(client, &coverage).await?;
        for _ in 0..MAX_ATTEMPTS {
            let secrets = read_secrets(client, proposal).await?;
            let mut loader = Loader { coverage: &coverage, applied: &applied, entries: BTreeMap::new() };
            let revision = loader.read(client).await?;
            if secrets.iter().all(|secret| loader.agrees_with(secret)) {
                secrets.iter().chain(&namespaces).try_for_each(|object| loader.put(object))?;
                let entries = loader.entries.into_values().sorted_by(|a, b| a.key.cmp(&b.key)).collect();
                let secrets_with_keys = secrets.iter().map(proto::Object::key).collect();
                return Ok(Self {
                    snapshot: Snapshot { revision, entries },
                    coverage,
                    secrets_with_keys,
                    has_v6_services,
                });
            }
        }
        bail!("a Secret that the manifests use has changed during each of {MAX_ATTEMPTS} readings")
    }
}

fn selection(resource: &Resource, namespace: &str) -> Selection {
    Selection {
        metadata_only: resource.id.as_str() == SECRETS,
        ..Selection::all(resource).namespace(namespace)
    }
}

fn selections(coverage: &Coverage, wanted: CopyScope, namespace: &str) -> Vec<Selection> {
    let resources = coverage.resources.values().filter(|(_, reach)| *reach == wanted);
    resources.map(|(resource, _)| selection(resource, namespace)).collect()
}

async fn reach(client: &Client, resource: &Resource, coverage: &Coverage) -> Result<CopyScope> {
    if may_watch(client, vec![selection(resource, "")]).await? {
        return Ok(CopyScope::Everywhere);
    }
    for namespace in &coverage.namespaces {
        if !resource.is_namespaced() || !may_watch(client, vec![selection(resource, namespace)]).await? {
            return Ok(CopyScope::Nowhere);
        }
    }
    Ok(CopyScope::Namespaces)
}

/// A watch that resumes has no snapshot to send, and is authorized as any other.
async fn may_watch(client: &Client, selections: Vec<Selection>) -> Result<bool> {
    match client.watch(WatchRequest { selections, resume_after: 1, ..Default::default() }).await {
        Err(error) if error.reason == ErrorReason::Forbidden => Ok(false),
        Err(error) if error.reason != ErrorReason::Expired => Err(error.into()),
        _ => Ok(true),
    }
}

/// The objects that a proposal writes, by resource and key, each with its `managedFields` if it exists.
type Applied<'a> = BTreeMap<(&'a str, ObjectKey), Option<Box<RawValue>>>;

/// Reads `managedFields` one object at a time, since a watch that included them would be twice as large.
async fn read_managers<'a>(client: &Client, proposal: &'a Proposal) -> Result<Applied<'a>> {
    let reads = proposal.operations.iter().map(|Operation { resource, key, .. }| async move {
        let object = read_whole(client, resource, key).await?;
        let import = object.as_ref().map(|object| Import::parse(&object.json)).transpose()?;
        let managers = import.and_then(|mut import| import.metadata.remove(MANAGED_FIELDS));
        anyhow::Ok(((resource.id.as_str(), key.clone()), managers.map(RawValue::to_owned)))
    });
    stream::iter(reads).buffered(MAX_CONCURRENT_READS).try_collect().await
}

/// An editor may get their own namespace, whose labels decide which pods it admits, but not watch it.
async fn unwatched_namespaces(client: &Client, coverage: &Coverage) -> Result<Vec<proto::Object>> {
    let Some((resource, CopyScope::Nowhere)) = coverage.resources.get(NAMESPACES) else {
        return Ok(Vec::new());
    };
    let keys = coverage.namespaces.iter().cloned().map(ObjectKey::cluster_wide).collect_vec();
    let found = try_join_all(keys.iter().map(|key| read_whole(client, resource, key))).await?;
    Ok(found.into_iter().flatten().collect())
}

/// `None` if it does not exist or the user may not read it.
async fn read_whole(client: &Client, resource: &Resource, key: &ObjectKey) -> Result<Option<proto::Object>> {
    let target = Some(proto::Target::new(resource, key));
    match client.get(proto::GetRequest { target, with_managed_fields: true, as_table: false }).await {
        Err(error) if error.is_outcome_unknown() => Err(error.into()),
        found => Ok(found.ok()),
    }
}

async fn read_secrets(client: &Client, proposal: &Proposal) -> Result<Vec<proto::Object>> {
    let (mut written, mut named) = (BTreeSet::new(), BTreeSet::new());
    for operation in &proposal.operations {
        if operation.resource.id.as_str() == SECRETS {
            written.insert(operation.key.clone());
        } else if let Some(spec) = prerequisites::pod_spec(&operation.manifest) {
            let sources = references::read_by_containers(&spec)
                .into_iter()
                .chain(references::required(&spec))
                .map(|it| it.source);
            let secrets = sources.filter(|source| source.kind == SourceKind::Secret);
            named.extend(secrets.map(|secret| operation.key.sibling(secret.name)));
        }
    }
    let reads = written.union(&named).map(|key| read_secret(client, key, written.contains(key)));
    let secrets: Vec<_> = stream::iter(reads).buffered(MAX_CONCURRENT_READS).try_collect().await?;
    Ok(secrets.into_iter().flatten().collect())
}

async fn read_secret(client: &Client, key: &ObjectKey, with_values: bool) -> Result<Option<proto::Object>> {
    match read_whole(client, Secret::resource(), key).await? {
        Some(object) if !with_values => {
            let mut secret = Secret::decode(&object.json).ok().context("a Secret cannot be read")?;
            secret.metadata.annotations.clear();
            secret.data.values_mut().for_each(|value| value.0.clear());
            Ok(Some(proto::Object { json: secret.encode().to_string(), ..object }))
        }
        found => Ok(found),
    }
}

struct Loader<'a> {
    coverage: &'a Coverage,
    applied: &'a Applied<'a>,
    entries: BTreeMap<(String, ObjectKey), Entry>,
}

impl Loader<'_> {
    /// Each namespace needs its own watch. To get one revision, all are followed up to that of the latest snapshot.
    async fn read(&mut self, client: &Client) -> Result<u64> {
        let coverage = self.coverage;
        let local = coverage.namespaces.iter().map(|name| selections(coverage, CopyScope::Namespaces, name));
        let mut streams = Vec::new();
        for selections in
            local.chain([selections(coverage, CopyScope::Everywhere, "")]).filter(|it| !it.is_empty())
        {
            let request = WatchRequest { selections, report_progress: true, ..Default::default() };
            let (index, watch) = (streams.len(), client.separate().watch(request).await?);
            let ending = stream::iter([Err(ApiError::internal("the API server ended the watch"))]);
            streams.push(watch.map_err(ApiError::from).chain(ending).map_ok(move |message| (index, message)));
        }
        let (mut reached, mut goal, mut later) = (vec![None; streams.len()], 0, Vec::new());
        let mut messages = stream::select_all(streams);
        while reached.iter().any(|revision| *revision < Some(goal))
            && let Some((index, message)) = messages.try_next().await?
        {
            if message.part() != Part::Snapshot {
                reached[index] = Some(message.revision);
            }
            if message.part() == Part::Changes {
                later.extend(message.changes);
            } else {
                goal = goal.max(message.revision);
                message.changes.iter().try_for_each(|change| self.take(change, u64::MAX))?;
            }
        }
        later.iter().try_for_each(|change| self.take(change, goal))?;
        Ok(goal)
    }

    fn take(&mut self, change: &proto::Change, until: u64) -> Result<()> {
        match change.object.as_ref().filter(|object| object.revision <= until) {
            Some(gone) if change.r#type() == change::Type::Deleted => {
                self.entries.remove(&(gone.resource.clone(), gone.key()));
                Ok(())
            }
            Some(object) => self.put(object),
            None => Ok(()),
        }
    }

    fn put(&mut self, object: &proto::Object) -> Result<()> {
        let (id, key) = (object.resource.as_str(), object.key());
        let applied = self.applied.get(&(id, key.clone()));
        let is_wanted = applied.is_some() || id != DEFINITIONS;
        let Some((resource, _)) = self.coverage.resources.get(id).filter(|_| is_wanted) else {
            return Ok(());
        };
        let edited = edited(object)?;
        let owners;
        let mut import = Import::parse(edited.as_ref().unwrap_or(&object.json))?;
        import.metadata.remove(MANAGED_FIELDS);
        if let Some(Some(managers)) = applied {
            import.metadata.insert(MANAGED_FIELDS.into(), managers);
        }
        if let Some(references) = import.metadata.get("ownerReferences") {
            let mut references: Vec<OwnerReference> = serde_json::from_str(references.get())?;
            for owner in references.iter_mut().filter(|it| !self.coverage.covers_owner(it, &key.namespace)) {
                let group = if owner.api_version.contains('/') { "" } else { "/" };
                owner.api_version = format!("{UNCOPIED_GROUP_PREFIX}{group}{}", owner.api_version).into();
            }
            owners = to_raw_value(&references)?;
            import.metadata.insert("ownerReferences".into(), &owners);
        }
        let entry = import.into_entry(resource, &key, Revision(object.revision));
        self.entries.insert((id.into(), key), entry);
        Ok(())
    }

    fn agrees_with(&self, secret: &proto::Object) -> bool {
        let listed = self.entries.get(&(SECRETS.to_owned(), secret.key()));
        !self.coverage.covers(SECRETS, &secret.namespace)
            || listed.is_some_and(|listed| listed.revision == secret.revision)
    }
}

/// The JSON of the few objects that cannot go into the copy as they are.
fn edited(object: &proto::Object) -> Result<Option<String>> {
    let has_digests = WORKLOADS.contains(&object.resource.as_str()) && object.json.contains(CONFIG_DIGESTS);
    if !has_digests && object.resource != DEFINITIONS {
        return Ok(None);
    }
    let mut value: Value = serde_json::from_str(&object.json)?;
    adapt(&object.resource, &mut value);
    Ok(Some(value.to_string()))
}

/// Removes what works only in the real cluster: digests that are made with its key, and conversion webhooks.
pub fn adapt(resource: &str, object: &mut Value) {
    if let Some(Value::Object(annotations)) = object.pointer_mut("/metadata/annotations") {
        annotations.remove(CONFIG_DIGESTS);
    }
    if let Some(conversion) = object.pointer_mut("/spec/conversion").filter(|_| resource == DEFINITIONS) {
        *conversion = serde_json::json!({"strategy": "None"});
    }
}
