//! From an aggregated server's APIResourceList to the form in which discovery lists everything at once.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::json::{items, list_mut, text};

/// A field of the wrong type is left out, since clients would fail on it and so lose every other group too.
pub fn resources(api_version: &str, listed: &[Value]) -> Vec<Value> {
    let (group, version) = api_version.split_once('/').unwrap_or_default();
    let mut resources = BTreeMap::<&str, Value>::new();
    for entry in listed {
        let or =
            |field: &str, default| Some(text(&entry[field])).filter(|it| !it.is_empty()).unwrap_or(default);
        let texts =
            |field: &str| items(&entry[field]).iter().filter(|it| it.is_string()).cloned().collect::<Value>();
        let kind =
            json!({"group": or("group", group), "version": or("version", version), "kind": or("kind", "")});
        let name = text(&entry["name"]);
        let (plural, subresource) = name.split_once('/').unwrap_or((name, ""));
        // A subresource may be listed without its resource, as each custom metric is.
        let resource = resources.entry(plural).or_insert_with(|| {
            let scope = if entry["namespaced"] == true { "Namespaced" } else { "Cluster" };
            let no_kind = json!({"group": "", "version": "", "kind": ""});
            json!({"resource": plural, "scope": scope, "singularResource": "", "responseKind": no_kind, "verbs": []})
        });
        if subresource.is_empty() {
            (resource["singularResource"], resource["responseKind"]) = (or("singularName", "").into(), kind);
            ["verbs", "shortNames", "categories"]
                .into_iter()
                .for_each(|field| resource[field] = texts(field));
        } else {
            let part = json!({"subresource": subresource, "responseKind": kind, "verbs": texts("verbs")});
            list_mut(resource, "subresources").push(part);
        }
    }
    resources.into_values().collect()
}
