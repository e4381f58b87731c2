//! The roles and bindings that every cluster has.
//!
//! At each start a missing one is created, and one that lacks a rule or a subject gets it back, unless
//! its `autoupdate` annotation is `false`. What an administrator added stays.

use std::sync::Arc;

use flyball_api::{ApiError, ObjectKey, ResourceId, document};
use flyball_kinds::Edit;
use futures::future::try_join_all;
use serde_json::{Value, json};

use crate::{
    Detail, Target,
    json::{items, list_mut, text},
    retry,
    write::{Intent, Writer},
};

const GROUP: &str = "rbac.authorization.k8s.io";
const AUTOUPDATE: &str = "rbac.authorization.kubernetes.io/autoupdate";
const SOURCES: [&str; 2] = [include_str!("builtin/people.yaml"), include_str!("builtin/daemons.yaml")];

pub async fn ensure_all(writer: &Arc<Writer>) -> Result<(), ApiError> {
    let documents =
        SOURCES.iter().flat_map(|source| document::read_all(source.as_bytes()).expect("it is valid YAML"));
    try_join_all(documents.map(|document| ensure(writer, complete(document.value)))).await.map(drop)
}

/// Adds what the files leave out because it is the same everywhere.
fn complete(mut object: Value) -> Value {
    object["apiVersion"] = format!("{GROUP}/v1").into();
    object.ensure("metadata.labels").set("kubernetes.io/bootstrapping", "rbac-defaults");
    object["metadata"]["annotations"] = json!({AUTOUPDATE: "true"});
    for subject in object.each_mut("subjects") {
        subject.set("apiGroup", GROUP);
    }
    if let Some(reference) = object.at_mut("roleRef") {
        reference.set("apiGroup", GROUP);
    }
    object
}

async fn ensure(writer: &Arc<Writer>, wanted: Value) -> Result<(), ApiError> {
    let resource = ResourceId::new(GROUP, &format!("{}s", text(&wanted["kind"]).to_lowercase()));
    let key = ObjectKey::new(text(&wanted["metadata"]["namespace"]), text(&wanted["metadata"]["name"]));
    let intent = match writer.cache().get(&resource, &key) {
        None => Intent::Create(wanted.into()),
        Some(stored) => match reconciled(stored.to_value(Detail::Full), &wanted) {
            Some(reconciled) => Intent::Replace(reconciled.into()),
            None => return Ok(()),
        },
    };
    retry::ignore_stale(writer.write_as_server(Target::new(resource, key), intent).await)
}

/// `stored` with what it lacks of `wanted`, if it lacks anything.
fn reconciled(mut stored: Value, wanted: &Value) -> Option<Value> {
    if stored["metadata"]["annotations"][AUTOUPDATE] == "false" {
        return None;
    }
    let list = if wanted["roleRef"].is_null() { "rules" } else { "subjects" };
    let lacking = items(&wanted[list]).iter().filter(|item| !items(&stored[list]).contains(item));
    let lacking = Some(lacking.cloned().collect::<Vec<_>>()).filter(|lacking| !lacking.is_empty())?;
    list_mut(&mut stored, list).extend(lacking);
    Some(stored)
}
