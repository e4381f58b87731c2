//! Describes what is served: as OpenAPI, and in the two forms of Kubernetes' discovery, which are a document for
//! each group and version, and all in one.

mod catalog;
mod extension;
mod openapi;

use std::sync::Arc;

use flyball_api::{ApiError, SmolStr};
use flyball_kinds::Subresource;
use http::{
    HeaderValue, StatusCode,
    header::{ACCEPT, CONTENT_TYPE, ETAG, IF_NONE_MATCH, VARY},
};
use serde_json::{Map, Value, json};

use self::catalog::{Catalog, Catalogs, Group, Source, Version};
use self::openapi::Document;
use super::Handle;
use crate::{
    Cache, Served, User,
    aggregator::Aggregator,
    edge::{
        head::{Head, media::JSON},
        limits::Content,
        reply::{Format, Reply},
        request::{Operation, no_such_method},
        rest::{respond, respond_with_value},
    },
    registry::no_such_resource,
};

const AGGREGATED: &str = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList";
const OPENAPI_V2_PROTOBUF: &str = "application/com.github.proto-openapi.spec.v2.v1.0+protobuf";

type Response = http::Response<Content>;

pub struct Discovery {
    cache: Cache,
    aggregator: Arc<Aggregator>,
    catalogs: Catalogs,
}

/// One resource, in one version.
#[derive(Clone)]
struct Entry {
    resource: flyball_api::Resource,
    verbs: &'static [&'static str],
    subresources: Vec<Subresource>,
    /// Absent if nothing is stored.
    served: Option<Arc<Served>>,
}

impl Discovery {
    pub fn new(cache: &Cache, aggregator: &Arc<Aggregator>) -> Self {
        Self { cache: cache.clone(), aggregator: aggregator.clone(), catalogs: Catalogs::default() }
    }
}

#[tonic::async_trait]
impl Handle for Discovery {
    async fn handle(&self, _: Arc<User>, operation: Operation) -> Result<Reply, ApiError> {
        let head = match operation {
            Operation::Http { head, .. } if head.is_read() => head,
            _ => return Err(no_such_method()),
        };
        let catalog = self.catalogs.of(self.cache.registry(), self.aggregator.extensions());
        let path = head.parts.uri.path().trim_matches('/');
        Ok(Reply::Http(vary_by_accept(match path.strip_prefix("openapi/") {
            Some(path) => serve_openapi(&head, &catalog, path).await?,
            None => serve_discovery(&head, &catalog, path)?,
        })))
    }
}

fn serve_discovery(head: &Head, catalog: &Catalog, path: &str) -> Result<Response, ApiError> {
    let (core, named): (Vec<&Group>, Vec<&Group>) =
        catalog.groups.iter().partition(|group| group.name.is_empty());
    let document = match path.split('/').collect::<Vec<_>>()[..] {
        ["api"] if wants_aggregated(head) => return aggregated(&core),
        ["apis"] if wants_aggregated(head) => return aggregated(&named),
        [""] => Some(root(catalog)),
        ["api"] => {
            let addresses = json!([{"clientCIDR": "0.0.0.0/0", "serverAddress": head.host()}]);
            Some(json!({"kind": "APIVersions", "versions": ["v1"], "serverAddressByClientCIDRs": addresses}))
        }
        ["apis"] => {
            let groups: Value = named.into_iter().map(group).collect();
            Some(json!({"apiVersion": "v1", "kind": "APIGroupList", "groups": groups}))
        }
        ["apis", name] => named.into_iter().find(|group| group.name == name).map(group),
        ["api", version] => catalog.version(version).and_then(resource_list),
        ["apis", name, version] => catalog.version(&format!("{name}/{version}")).and_then(resource_list),
        _ => None,
    };
    let document = document.ok_or_else(no_such_resource)?;
    respond_with_value(head.negotiate()?.format, &document)
}

async fn serve_openapi(head: &Head, catalog: &Catalog, path: &str) -> Result<Response, ApiError> {
    let (media_type, document) = match path {
        "v2" if head.header(ACCEPT).contains("protobuf") => {
            (OPENAPI_V2_PROTOBUF, catalog.openapi_v2.protobuf().await?)
        }
        "v2" => (JSON, catalog.openapi_v2.json().await?),
        "v3" => {
            let paths = catalog.versions().filter_map(|version| {
                let url = format!("/openapi/v3/{}?hash={}", version.path(), version.openapi_hash()?);
                Some((version.path(), json!({"serverRelativeURL": url})))
            });
            return respond_with_value(Format::Json, &json!({"paths": paths.collect::<Map<_, _>>()}));
        }
        _ => {
            let version =
                catalog.versions().find(|version| path.strip_prefix("v3/") == Some(&version.path()));
            (JSON, version.ok_or_else(no_such_resource)?.openapi().await?)
        }
    };
    let mut response = Response::default();
    if head.header(IF_NONE_MATCH) == document.entity_tag {
        *response.status_mut() = StatusCode::NOT_MODIFIED;
    } else {
        response = respond(media_type, Content::whole(document.bytes));
    }
    response.headers_mut().insert(ETAG, document.entity_tag.parse().map_err(ApiError::internal)?);
    Ok(response)
}

fn wants_aggregated(head: &Head) -> bool {
    let accepted = head.accepted();
    let mut known = accepted.iter().filter(|range| range.format(false) == Some(Format::Json));
    let choice = known.find_map(|range| match range.conversion() {
        ("APIGroupDiscoveryList", "apidiscovery.k8s.io", "v2") => Some(true),
        ("", _, _) => Some(false),
        _ => None,
    });
    choice == Some(true)
}

impl Version {
    /// Such as `api/v1` or `apis/apps/v1`.
    fn path(&self) -> String {
        format!("{}/{}", if self.api_version.contains('/') { "apis" } else { "api" }, self.api_version)
    }

    /// Absent if there is no document.
    fn openapi_hash(&self) -> Option<String> {
        match &self.source {
            Source::Own { openapi, .. } => Some(openapi.hash().into()),
            Source::Extension(described) => described.openapi_hash(),
        }
    }

    async fn openapi(&self) -> Result<Document, ApiError> {
        match &self.source {
            Source::Own { openapi, .. } => openapi.json().await,
            Source::Extension(described) => described.openapi(&self.api_version).await,
        }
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

/// An aggregated server gives its own.
fn resource_list(version: &Version) -> Option<Value> {
    let Source::Own { entries, .. } = &version.source else { return None };
    let mut resources = Vec::new();
    for entry in entries {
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
    Some(
        json!({"apiVersion": "v1", "kind": "APIResourceList", "groupVersion": version.api_version, "resources": resources}),
    )
}

fn aggregated(groups: &[&Group]) -> Result<Response, ApiError> {
    let version = |version: &Version| {
        let resources = match &version.source {
            Source::Own { entries, .. } => Some(entries.iter().map(aggregated_resource).collect()),
            Source::Extension(described) => described.resources(&version.api_version),
        };
        let freshness = if resources.is_some() { "Current" } else { "Stale" };
        json!({"version": version.name, "freshness": freshness, "resources": resources.unwrap_or_default()})
    };
    let items = groups.iter().map(|group| {
        json!({"metadata": {"name": group.name}, "versions": group.versions.iter().map(version).collect::<Value>()})
    });
    let mut response = respond_with_value(
        Format::Json,
        &json!({
            "apiVersion": "apidiscovery.k8s.io/v2",
            "kind": "APIGroupDiscoveryList",
            "metadata": {},
            "items": items.collect::<Value>(),
        }),
    )?;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(AGGREGATED));
    Ok(response)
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
fn vary_by_accept(mut response: Response) -> Response {
    response.headers_mut().insert(VARY, HeaderValue::from_static("Accept"));
    response
}
