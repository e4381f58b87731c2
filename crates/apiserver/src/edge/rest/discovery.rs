//! What is served, in Kubernetes' two forms: a document for each group and version, or all in one.

use axum::response::Response;
use flyball_api::{ApiError, SmolStr};
use flyball_kinds::Subresource;
use http::{
    HeaderValue,
    header::{CONTENT_TYPE, HOST, VARY},
};
use serde_json::{Value, json};

use super::{Call, media::Format, no_such_resource};
use crate::edge::catalog::{Catalog, Entry, Group, Version};

const AGGREGATED: &str = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList";

impl Call {
    pub(super) fn discovery(&self, catalog: &Catalog, path: &str) -> Result<Response, ApiError> {
        let (core, named): (Vec<&Group>, Vec<&Group>) =
            catalog.groups.iter().partition(|group| group.name.is_empty());
        let document = match path.split('/').collect::<Vec<_>>()[..] {
            ["api"] if self.wants_aggregated() => return Ok(aggregated(&core)),
            ["apis"] if self.wants_aggregated() => return Ok(aggregated(&named)),
            [""] => Some(root(catalog)),
            ["api"] => Some(json!({
                "kind": "APIVersions",
                "versions": ["v1"],
                "serverAddressByClientCIDRs": [{"clientCIDR": "0.0.0.0/0", "serverAddress": self.header(HOST)}],
            })),
            ["apis"] => {
                let groups: Value = named.into_iter().map(group).collect();
                Some(json!({"apiVersion": "v1", "kind": "APIGroupList", "groups": groups}))
            }
            ["apis", name] => named.into_iter().find(|group| group.name == name).map(group),
            ["api", version] => catalog.version(version).map(resource_list),
            ["apis", name, version] => catalog.version(&format!("{name}/{version}")).map(resource_list),
            _ => None,
        };
        let document = document.ok_or_else(no_such_resource)?;
        Ok(varying(self.negotiate()?.0.respond(&document)))
    }

    fn wants_aggregated(&self) -> bool {
        let accepted = self.accepted();
        let mut known = accepted.iter().filter(|range| range.format(false) == Some(Format::Json));
        let choice = known.find_map(|range| match range.conversion() {
            ("APIGroupDiscoveryList", "apidiscovery.k8s.io", "v2") => Some(true),
            ("", _, _) => Some(false),
            _ => None,
        });
        choice == Some(true)
    }
}

impl Version {
    /// Such as `api/v1` or `apis/apps/v1`.
    pub(super) fn path(&self) -> String {
        format!("{}/{}", if self.api_version.contains('/') { "apis" } else { "api" }, self.api_version)
    }
}

fn root(catalog: &Catalog) -> Value {
    let fixed = ["/api", "/apis", "/healthz", "/livez", "/openapi/v2", "/openapi/v3", "/readyz", "/version"];
    let mut paths: Vec<_> = catalog.versions().map(|version| format!("/{}", version.path())).collect();
    paths.extend(fixed.map(String::from));
    paths.sort();
    json!({"paths": paths})
}

fn group(group: &Group) -> Value {
    let version = |version: &Version| json!({"groupVersion": version.api_version, "version": version.name});
    let versions: Value = group.versions.iter().map(version).collect();
    json!({"apiVersion": "v1", "kind": "APIGroup", "name": group.name, "preferredVersion": versions[0], "versions": versions})
}

fn resource_list(version: &Version) -> Value {
    let mut resources = Vec::new();
    for entry in &version.entries {
        let (plural, namespaced) = (entry.resource.id.plural(), entry.resource.is_namespaced());
        let whole = json!({"name": plural, "namespaced": namespaced, "kind": entry.resource.kind, "verbs": entry.verbs});
        resources.push(with_names(whole, "singularName", entry));
        resources.extend(entry.subresources.iter().map(|part| {
            let mut listed = response_kind(entry, Some(part));
            if let (None, Some(fields)) =
                (part.body.filter(|body| body.0 != version.api_version), listed.as_object_mut())
            {
                fields.retain(|field, _| field == "kind");
            }
            listed["name"] = format!("{plural}/{}", part.name).into();
            listed["singularName"] = "".into();
            listed["namespaced"] = namespaced.into();
            listed["verbs"] = part.verbs.into();
            listed
        }));
    }
    json!({"apiVersion": "v1", "kind": "APIResourceList", "groupVersion": version.api_version, "resources": resources})
}

fn aggregated(groups: &[&Group]) -> Response {
    let version = |version: &Version| {
        let resources: Value = version.entries.iter().map(aggregated_resource).collect();
        json!({"version": version.name, "freshness": "Current", "resources": resources})
    };
    let items = groups.iter().map(|group| {
        json!({"metadata": {"name": group.name}, "versions": group.versions.iter().map(version).collect::<Value>()})
    });
    let mut response = Format::Json.respond(&json!({
        "apiVersion": "apidiscovery.k8s.io/v2",
        "kind": "APIGroupDiscoveryList",
        "metadata": {},
        "items": items.collect::<Value>(),
    }));
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(AGGREGATED));
    varying(response)
}

fn aggregated_resource(entry: &Entry) -> Value {
    let subresources = entry.subresources.iter().map(|part| {
        json!({"subresource": part.name, "responseKind": response_kind(entry, Some(part)), "verbs": part.verbs})
    });
    let resource = json!({
        "resource": entry.resource.id.plural(),
        "responseKind": response_kind(entry, None),
        "scope": if entry.resource.is_namespaced() { "Namespaced" } else { "Cluster" },
        "verbs": entry.verbs,
        "subresources": subresources.collect::<Value>(),
    });
    with_names(resource, "singularResource", entry)
}

fn response_kind(entry: &Entry, part: Option<&Subresource>) -> Value {
    let (api_version, kind) =
        part.and_then(|part| part.body).unwrap_or((&entry.resource.api_version, &entry.resource.kind));
    let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
    json!({"group": group, "version": version, "kind": kind})
}

fn with_names(mut resource: Value, singular_field: &str, entry: &Entry) -> Value {
    let definition = entry.served.as_ref().map(|served| &served.definition);
    let singular =
        definition.map_or_else(|| entry.resource.kind.to_lowercase().into(), |it| it.singular.clone());
    resource[singular_field] = SmolStr::as_str(&singular).into();
    let lists = definition
        .into_iter()
        .flat_map(|it| [("shortNames", &it.short_names), ("categories", &it.categories)]);
    for (field, names) in lists.filter(|(_, names)| !names.is_empty()) {
        resource[field] = json!(names);
    }
    resource
}

/// Tells caches that one path has several forms.
fn varying(mut response: Response) -> Response {
    response.headers_mut().insert(VARY, HeaderValue::from_static("Accept"));
    response
}
