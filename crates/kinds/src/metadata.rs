//! What holds for the metadata of every object.

use std::collections::HashSet;

use flyball_api::{Scope, names};

use crate::{Field, Format, formats};

pub fn validate(meta: Field, scope: Scope, name_format: Format) {
    let prefix = meta.get("generateName");
    if let Some(Err(expected)) = prefix.as_str().map(|text| formats::prefix_of(name_format, text)) {
        prefix.invalid(expected);
    }
    match meta.get("name") {
        name if name.is_empty() => name.missing("name or generateName is required"),
        name => _ = name.format(name_format).format(names::path_segment),
    }
    match scope {
        Scope::Namespaced => meta.get("namespace").required().format(names::dns_label),
        Scope::Cluster => meta.get("namespace").forbidden("not allowed on this type"),
    };
    meta.get("generation").non_negative();
    validate_changeable(meta);
}

pub fn validate_update(new: Field, old: Field) {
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
    validate_changeable(new);
}

fn validate_changeable(meta: Field) {
    meta.get("labels").labels();
    meta.get("annotations").annotations();
    validate_owners(meta.get("ownerReferences"));

    let finalizers = meta.get("finalizers");
    finalizers.strs().for_each(|finalizer| finalizers.part_has_format(finalizer, names::qualified_name));
    let has = |name| finalizers.strs().any(|finalizer| finalizer == name);
    finalizers.must(
        !(has("orphan") && has("foregroundDeletion")),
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
