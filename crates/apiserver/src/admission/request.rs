//! A request as webhooks and policies see it.

use std::borrow::Cow;
use std::sync::{Arc, OnceLock};

use flyball_api::{ApiError, Labels, ObjectKey};
use flyball_kinds::Edit;
use flyball_schema::Schema;
use serde_json::{Value, json};

use crate::json::text;
use crate::registry::{ADMISSION_POLICIES, ADMISSION_POLICY_BINDINGS, NAMESPACES, no_such_resource};
use crate::{Cache, Deletion, Operation, Review, Served, User};

const REVIEW_GROUPS: [&str; 2] = ["authentication.k8s.io", "authorization.k8s.io"];

/// The metadata that is the server's to set, whatever a webhook's patch says.
const PROTECTED_METADATA: [&str; 7] = [
    "uid",
    "resourceVersion",
    "generation",
    "creationTimestamp",
    "deletionTimestamp",
    "deletionGracePeriodSeconds",
    "managedFields",
];

/// All of a request but its object, which webhooks may change.
pub struct AdmissionRequest<'a> {
    pub cache: &'a Cache,
    pub user: &'a User,
    pub operation: Operation,
    pub served: &'a Arc<Served>,
    pub key: &'a ObjectKey,
    pub subresource: &'a str,
    pub dry_run: bool,
    pub field_manager: &'a str,
    pub deletion: Option<&'a Deletion>,
    pub old: Option<&'a Value>,
    pub other_versions: OnceLock<Vec<Arc<Served>>>,
}

impl AdmissionRequest<'_> {
    pub fn old(&self) -> &Value {
        self.old.unwrap_or(&Value::Null)
    }

    pub fn operation_name(&self) -> &'static str {
        match self.operation {
            Operation::Create => "CREATE",
            Operation::Update => "UPDATE",
            Operation::Delete => "DELETE",
            Operation::Connect => "CONNECT",
        }
    }

    /// The other versions and groups that serve the same objects.
    pub fn other_versions(&self) -> &[Arc<Served>] {
        self.other_versions.get_or_init(|| {
            let is_other = |it: &&Arc<Served>| {
                it.storage() == self.served.storage() && it.resource() != self.served.resource()
            };
            self.cache.registry().iter().filter(is_other).cloned().collect()
        })
    }

    /// Nothing outside namespaces. A Namespace that is being written is judged by its new labels.
    pub fn namespace_labels(&self, object: &Value) -> Option<Labels> {
        if self.served.resource().id == NAMESPACES {
            return labels_of(object).or_else(|| labels_of(self.old()));
        }
        let key = self
            .served
            .resource()
            .is_namespaced()
            .then(|| ObjectKey::cluster_wide(self.key.namespace.clone()))?;
        Some(self.cache.get(&NAMESPACES, &key).map(|it| it.labels().clone()).unwrap_or_default())
    }

    /// The namespace of the request, if it has one. A Namespace counts as being inside itself.
    pub fn namespace(&self) -> &str {
        if self.served.resource().id == NAMESPACES { &self.key.name } else { &self.key.namespace }
    }

    /// Whether `document` is an object of the resource, and not a `Scale`, an `Eviction` or the like.
    pub fn is_own(&self, document: &Value) -> bool {
        let resource = self.served.resource();
        document["kind"] == resource.kind.as_str() && document["apiVersion"] == resource.api_version.as_str()
    }

    /// The `request` of an AdmissionReview, less its uid and its objects, for a webhook or policy that takes `version`.
    pub fn to_json(&self, version: &Served, object: &Value) -> Value {
        let kind = |served: &Served| {
            let (api_version, kind) =
                if object.is_null() || object["kind"] == version.resource().kind.as_str() {
                    (served.resource().api_version.as_str(), served.resource().kind.as_str())
                } else {
                    (text(&object["apiVersion"]), text(&object["kind"]))
                };
            let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
            json!({"group": group, "version": version, "kind": kind})
        };
        let resource = |served: &Served| {
            let resource = served.resource();
            json!({"group": resource.group(), "version": resource.version(), "resource": resource.id.plural()})
        };
        let User { name, uid, groups, extra, .. } = self.user;
        let mut request = json!({
            "kind": kind(version), "resource": resource(version),
            "requestKind": kind(self.served), "requestResource": resource(self.served),
            "name": self.key.name, "operation": self.operation_name(), "dryRun": self.dry_run,
            "userInfo": {"username": name, "groups": groups}, "options": self.options(),
        });
        let given = |text: &str| Some(text.to_owned()).filter(|text| !text.is_empty());
        request
            .set("namespace", given(self.namespace()))
            .set("subResource", given(self.subresource))
            .set("requestSubResource", given(self.subresource));
        request["userInfo"].set("uid", given(uid)).set("extra", (!extra.is_empty()).then(|| json!(extra)));
        request
    }

    fn options(&self) -> Option<Value> {
        let kind = match self.operation {
            Operation::Create => "CreateOptions",
            Operation::Update => "UpdateOptions",
            Operation::Delete => "DeleteOptions",
            Operation::Connect => return None,
        };
        let mut options = json!({"apiVersion": "meta.k8s.io/v1", "kind": kind});
        options.set("dryRun", self.dry_run.then(|| json!(["All"])));
        let Some(Deletion { grace_period_seconds, propagation, if_uid, if_revision }) = self.deletion else {
            options.set("fieldManager", Some(self.field_manager).filter(|name| !name.is_empty()));
            return Some(options);
        };
        options
            .set("gracePeriodSeconds", *grace_period_seconds)
            .set("propagationPolicy", propagation.map(|policy| format!("{policy:?}")));
        if if_uid.is_some() || if_revision.is_some() {
            options
                .ensure("preconditions")
                .set("uid", if_uid.as_ref().map(ToString::to_string))
                .set("resourceVersion", if_revision.as_ref().map(ToString::to_string));
        }
        Some(options)
    }

    fn schema_of(&self, document: &Value) -> Result<Schema, ApiError> {
        if self.is_own(document) {
            return Ok(self.served.schema.clone());
        }
        Schema::builtin(text(&document["apiVersion"]), text(&document["kind"])).ok_or_else(no_such_resource)
    }

    /// Checks and defaults what a webhook's patch has made of `before`, as if a client had sent it.
    pub fn conform_patched(&self, before: &Value, after: &mut Value) -> Result<(), String> {
        for path in ["/apiVersion", "/kind", "/metadata/name", "/metadata/namespace"] {
            if after.pointer(path) != before.pointer(path) {
                return Err(format!("it may not change {path}"));
            }
        }
        let schema = self.schema_of(before).map_err(|error| error.message)?;
        schema.conform(after).map_err(|error| error.to_string())?;
        for field in PROTECTED_METADATA {
            after.ensure("metadata").copy_from(&before["metadata"], field);
        }
        if self.is_own(after) {
            self.served.definition.rules.set_defaults(after);
        }
        Ok(())
    }
}

/// Nothing for what cannot have labels: no object, or the options of a connection.
pub fn labels_of(object: &Value) -> Option<Labels> {
    let labels = object.get("metadata")?["labels"].as_object().into_iter().flatten();
    Some(labels.filter_map(|(key, value)| Some((key.as_str(), value.as_str()?))).collect())
}

/// Whether neither webhooks nor policies see such a request: the server's own writes, the reviews by which callers
/// learn their rights, and the policies and their bindings, which must stay removable.
pub fn is_exempt(user: &User, served: &Served) -> bool {
    let resource = served.resource();
    [ADMISSION_POLICIES, ADMISSION_POLICY_BINDINGS].contains(&resource.id)
        || REVIEW_GROUPS.contains(&resource.group())
        || *user == User::system()
}

/// `old` is the review's, as [`projected`].
pub fn request_of<'a, 'r: 'a>(review: &Review<'r>, old: Option<&'a Value>) -> AdmissionRequest<'a> {
    let &Review {
        cache, user, operation, served, key, subresource, dry_run, field_manager, deletion, ..
    } = review;
    let other_versions = OnceLock::new();
    AdmissionRequest {
        cache,
        user,
        operation,
        served,
        key,
        subresource,
        dry_run,
        field_manager,
        deletion,
        old,
        other_versions,
    }
}

/// A deletion proposes no object.
pub fn proposed<'a>(review: &'a Review) -> Cow<'a, Value> {
    match review.operation {
        Operation::Delete => Cow::Owned(Value::Null),
        _ => projected(review, review.object),
    }
}

/// The object as the request's subresource shows it.
pub fn projected<'a>(review: &Review, object: &'a Value) -> Cow<'a, Value> {
    let projection = review.served.projection(review.subresource);
    projection.map_or(Cow::Borrowed(object), |projection| Cow::Owned(projection.read(object)))
}
