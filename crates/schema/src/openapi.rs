//! OpenAPI documents: in v3, one for each group and version; in v2, one for everything.
//!
//! kubectl reads them to learn that the server validates fields, to compute patches and for `explain`. A
//! document is built anew on each call, from nothing that stays in memory; the caller may cache it.

mod components;
mod descriptions;
#[cfg(test)]
mod tests;
pub mod v2;

use serde_json::{Map, Value, json};

use self::components::Components;
use crate::schema::Schema;
use crate::table;

const KINDS: &str = "x-kubernetes-group-version-kind";

/// A resource, as discovery lists it.
#[derive(Clone, Debug)]
pub struct Served<'a> {
    pub kind: &'a str,
    pub plural: &'a str,
    pub namespaced: bool,
    pub verbs: &'a [&'a str],
    pub subresources: Vec<&'a str>,
    /// The `openAPIV3Schema` of a custom kind.
    pub custom_schema: Option<&'a Value>,
}

/// The document for `api_version`. A kind that is neither built in nor custom is left out.
pub fn document(api_version: &str, resources: &[Served]) -> Value {
    let (paths, schemas) = describe(&[(api_version, resources)]);
    let mut document = json!({ "openapi": "3.0.0", "info": info() });
    document["paths"] = paths.into();
    document["components"]["schemas"] = schemas.into();
    document
}

/// The paths and the schemas of the resources of each group and version, in the form of v3.
fn describe(versions: &[(&str, &[Served])]) -> (Map<String, Value>, Map<String, Value>) {
    let mut document = Document::default();
    for is_custom in [false, true] {
        for &(api_version, resources) in versions {
            document.api_version = api_version;
            for resource in resources.iter().filter(|resource| resource.custom_schema.is_some() == is_custom)
            {
                document.add_resource(resource);
            }
        }
    }
    (document.paths, document.components.finish())
}

fn info() -> Value {
    json!({ "title": "Flyball", "version": "1.34" })
}

#[derive(Default)]
struct Document<'a> {
    /// Of the resources that are being added.
    api_version: &'a str,
    paths: Map<String, Value>,
    components: Components,
}

/// What a path reads and writes.
#[derive(Clone)]
struct Subject {
    /// Its group, version and kind.
    kind: Value,
    /// A reference to its schema.
    schema: Value,
    custom: bool,
}

impl Document<'_> {
    fn add_resource(&mut self, resource: &Served) -> Option<()> {
        let Served { kind, plural, namespaced, verbs, ref subresources, custom_schema } = *resource;
        let subject = match custom_schema {
            Some(schema) => Subject {
                kind: group_version_kind(self.api_version, kind),
                schema: self.components.custom(self.api_version, kind, schema),
                custom: true,
            },
            None => self.builtin(self.api_version, kind)?,
        };
        let root =
            format!("/{}/{}", if self.api_version.contains('/') { "apis" } else { "api" }, self.api_version);
        let collection =
            format!("{root}/{}{plural}", if namespaced { "namespaces/{namespace}/" } else { "" });
        let object = format!("{collection}/{{name}}");
        for verb in verbs {
            let on_collection = matches!(*verb, "list" | "create" | "deletecollection");
            self.add_operation(if on_collection { &collection } else { &object }, verb, &subject);
        }
        if namespaced && verbs.contains(&"list") {
            self.add_operation(&format!("{root}/{plural}"), "list", &subject);
        }
        for name in subresources {
            self.add_subresource(&format!("{object}/{name}"), name, &subject);
        }
        Some(())
    }

    fn add_subresource(&mut self, path: &str, name: &str, parent: &Subject) -> Option<()> {
        const EDIT: &[&str] = &["get", "update", "patch"];
        let (subject, verbs): (Subject, &[&str]) = match name {
            "status" | "ephemeralcontainers" | "resize" => (parent.clone(), EDIT),
            "finalize" => (parent.clone(), &["update"]),
            "scale" => (Subject { custom: parent.custom, ..self.builtin("autoscaling/v1", "Scale")? }, EDIT),
            "binding" => (self.builtin("v1", "Binding")?, &["create"]),
            "eviction" => (self.builtin("policy/v1", "Eviction")?, &["create"]),
            "token" => (self.builtin("authentication.k8s.io/v1", "TokenRequest")?, &["create"]),
            // A log, a stream or a proxy.
            _ => (Subject { schema: json!({ "type": "string" }), ..parent.clone() }, &["get"]),
        };
        for verb in verbs {
            self.add_operation(path, verb, &subject);
        }
        Some(())
    }

    fn builtin(&mut self, api_version: &str, kind: &str) -> Option<Subject> {
        let schema = self.components.kind(&Schema::builtin(api_version, kind)?, api_version, kind);
        Some(Subject { kind: group_version_kind(api_version, kind), schema, custom: false })
    }

    /// Does nothing for `watch`, which is a parameter of `list`.
    fn add_operation(&mut self, path: &str, verb: &str, subject: &Subject) {
        let object = || content(&["application/json", "application/yaml"], &subject.schema);
        let (method, action, query, body) = match verb {
            "get" => ("get", verb, &[][..], None),
            "list" => ("get", verb, LIST_QUERY, None),
            "create" => ("post", "post", WRITE_QUERY, Some(object())),
            "update" => ("put", "put", WRITE_QUERY, Some(object())),
            "patch" => ("patch", verb, PATCH_QUERY, Some(patch_content(subject))),
            "delete" | "deletecollection" => {
                let options = self.components.builtin(&table::meta("DeleteOptions"));
                ("delete", verb, DELETE_QUERY, Some(content(&["application/json"], &options)))
            }
            _ => return,
        };
        let response = match verb {
            "list" => self.components.list(subject),
            "delete" | "deletecollection" => self.components.builtin(&table::meta("Status")),
            _ => subject.schema.clone(),
        };
        let status = if verb == "create" { "201" } else { "200" };
        let mut operation = json!({
            "parameters": query.iter().map(|(name, form)| parameter(name, "query", form)).collect::<Value>(),
            "responses": { status: { "description": "Success", "content": content(&["application/json"], &response) } },
            "x-kubernetes-action": action,
            "x-kubernetes-group-version-kind": subject.kind,
        });
        if let Some(content) = body {
            operation["requestBody"] = json!({ "content": content, "required": method != "delete" });
        }
        self.paths.entry(path).or_insert_with(|| path_item(path))[method] = operation;
    }
}

/// Names and types of query parameters.
type Query = &'static [(&'static str, &'static str)];

const LIST_QUERY: Query = &[
    ("allowWatchBookmarks", "boolean"),
    ("continue", "string"),
    ("fieldSelector", "string"),
    ("labelSelector", "string"),
    ("limit", "integer"),
    ("resourceVersion", "string"),
    ("resourceVersionMatch", "string"),
    ("sendInitialEvents", "boolean"),
    ("timeoutSeconds", "integer"),
    ("watch", "boolean"),
];
const PATCH_QUERY: Query =
    &[("force", "boolean"), ("dryRun", "string"), ("fieldManager", "string"), ("fieldValidation", "string")];
const WRITE_QUERY: Query = PATCH_QUERY.split_at(1).1;
const DELETE_QUERY: Query =
    &[("dryRun", "string"), ("gracePeriodSeconds", "integer"), ("propagationPolicy", "string")];

fn path_item(path: &str) -> Value {
    let variables = path.split('/').filter_map(|segment| segment.strip_prefix('{')?.strip_suffix('}'));
    json!({ "parameters": variables.map(|name| parameter(name, "path", "string")).collect::<Value>() })
}

fn parameter(name: &str, place: &str, form: &str) -> Value {
    json!({ "name": name, "in": place, "required": place == "path", "schema": { "type": form } })
}

/// kubectl sends a strategic merge patch only if it is listed here.
fn patch_content(subject: &Subject) -> Value {
    let mut types =
        vec!["application/apply-patch+yaml", "application/json-patch+json", "application/merge-patch+json"];
    if !subject.custom {
        types.push("application/strategic-merge-patch+json");
    }
    content(&types, &json!({}))
}

fn content(media_types: &[&str], schema: &Value) -> Value {
    media_types.iter().map(|media_type| (*media_type, json!({ "schema": schema }))).collect()
}

fn group_version_kind(api_version: &str, kind: &str) -> Value {
    let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
    json!({ "group": group, "version": version, "kind": kind })
}
