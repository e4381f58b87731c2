//! What holds for the metadata of every object.

use std::collections::HashSet;

use flyball_api::{Resource, Scope, names, well_known::finalizers};
use flyball_schema::Schema;
use serde_json::Value;

use crate::{Edit, Field, Format};

const STANDARD_FINALIZERS: [&str; 3] = [finalizers::KUBERNETES, finalizers::ORPHAN, finalizers::FOREGROUND];
/// The built-in kinds that, like custom ones, take finalizers without a domain.
const KINDS_WITH_UNQUALIFIED_FINALIZERS: [&str; 5] =
    ["CustomResourceDefinition", "Event", "Lease", "PodDisruptionBudget", "RuntimeClass"];

/// An owner that is listed twice in the same words is listed once.
pub fn drop_repeated_owners(object: &mut Value) {
    if let Some(Value::Array(owners)) = object.at_mut("metadata.ownerReferences")
        && owners.len() > 1
    {
        let mut seen = HashSet::new();
        owners.retain(|owner| seen.insert(owner.clone()));
    }
}

pub fn validate(meta: Field, resource: &Resource, name_format: Format) {
    let prefix = meta.get("generateName");
    if let Some(Err(expected)) = prefix.as_str().map(|text| names::prefix_of(name_format, text)) {
        prefix.invalid(expected);
    }
    match meta.get("name") {
        name if name.is_empty() => name.missing("name or generateName is required"),
        name => _ = name.format(name_format).format(names::path_segment),
    }
    match resource.scope {
        Scope::Namespaced => meta.get("namespace").required().format(names::dns_label),
        Scope::Cluster => meta.get("namespace").forbidden("not allowed on this type"),
    };
    meta.get("generation").non_negative();
    validate_changeable(meta, resource);
}

pub fn validate_update(new: Field, old: Field, resource: &Resource) {
    let fixed =
        ["name", "namespace", "uid", "creationTimestamp", "deletionTimestamp", "deletionGracePeriodSeconds"];
    new.immutable_fields(old, &fixed);
    if old.has("deletionTimestamp") {
        let known: HashSet<_> = old.get("finalizers").strs().collect();
        if let Some(added) = new.get("finalizers").strs().find(|finalizer| !known.contains(finalizer)) {
            let why = "no new finalizers can be added if the object is being deleted";
            new.get("finalizers").forbid(format_args!("{why}, found {added:?}"));
        }
    }
    validate_changeable(new, resource);
}

fn validate_changeable(meta: Field, resource: &Resource) {
    meta.get("labels").labels();
    meta.get("annotations").annotations();
    validate_owners(meta.get("ownerReferences"));
    validate_finalizers(meta.get("finalizers"), resource);
}

fn validate_finalizers(finalizers: Field, Resource { api_version, kind, .. }: &Resource) {
    let is_lax = || {
        KINDS_WITH_UNQUALIFIED_FINALIZERS.contains(&kind.as_str())
            || Schema::builtin(api_version, kind).is_none()
    };
    for finalizer in finalizers.items() {
        let is_known = finalizer.str().contains('/') || STANDARD_FINALIZERS.contains(&finalizer.str());
        finalizer.must(
            is_known || is_lax(),
            "name is neither a standard finalizer name nor is it fully qualified",
        );
    }
    finalizers.strs().for_each(|finalizer| finalizers.part_has_format(finalizer, names::qualified_name));
    let has = |name| finalizers.strs().any(|finalizer| finalizer == name);
    finalizers.must(
        !(has(finalizers::ORPHAN) && has(finalizers::FOREGROUND)),
        "orphan and foregroundDeletion exclude each other",
    );
}

fn validate_owners(owners: Field) {
    for owner in owners.items() {
        let api_version = owner.get("apiVersion");
        let version = api_version.str().split_once('/').map_or(api_version.str(), |(_, version)| version);
        api_version.must(!version.is_empty() && !version.contains('/'), "version must not be empty");
        for name in ["kind", "name", "uid"] {
            owner.get(name).must(!owner.get(name).is_empty(), "must not be empty");
        }
        let is_event = api_version.str() == "v1" && owner.get("kind").str() == "Event";
        owner.must(!is_event, "an Event cannot be an owner");
    }
    let controllers = owners.items().filter(|owner| owner.get("controller").is_true()).count();
    owners.must(controllers <= 1, "only one reference can have controller set to true");
}
