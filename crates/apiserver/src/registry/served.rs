//! One served version of a resource, and how it differs from the stored form.

use std::sync::Arc;

use flyball_api::{ApiError, ErrorReason, Resource, ResourceId, Revision};
use flyball_kinds::{Definition, Edit};
use flyball_schema::Schema;
use serde_json::{Value, json};
use smol_str::{SmolStr, format_smolstr};

use super::subresource::{Projection, Subresource};
use crate::json::{items, text};

pub struct Served {
    pub definition: Definition,
    pub schema: Schema,
    list_kind: SmolStr,
    custom_schema: Option<Value>,
    subresources: Vec<Subresource>,
    conversion_webhook: Option<Value>,
    storage: ResourceId,
    storage_version: SmolStr,
    /// Objects written before this revision may lack defaults that the schema has now.
    defined_at: Revision,
    /// `"apiVersion":"v1","kind":"Pod"`
    type_fields: String,
}

impl Served {
    pub(super) fn builtin(definition: Definition) -> Result<Self, ApiError> {
        let Resource { api_version, kind, .. } = &definition.resource;
        let schema = Schema::builtin(api_version, kind)
            .ok_or_else(|| ApiError::internal(format_args!("the schema table lacks {api_version} {kind}")))?;
        Ok(Self::new(definition, schema))
    }

    /// The served versions of a definition, the preferred one first, and the stored one.
    pub(super) fn custom(mut source: Value, defined_at: Revision) -> Option<(Vec<Arc<Self>>, Arc<Self>)> {
        let declared = items(&source["spec"]["versions"]).to_vec();
        let stored = declared.iter().find(|version| version["storage"] == true)?;
        let storage_version = format_smolstr!("{}/{}", text(&source["spec"]["group"]), text(&stored["name"]));
        source.each_mut("spec.versions").filter(|version| version["storage"] == true).for_each(|version| {
            version.set("served", true);
        });
        let conversion = &source["spec"]["conversion"];
        let (mut served, mut stored) = (Vec::new(), None);
        for definition in flyball_kinds::custom(&source) {
            let version = declared.iter().find(|version| version["name"] == definition.resource.version())?;
            let open_api = &version["schema"]["openAPIV3Schema"];
            let compiled = Arc::new(Self {
                custom_schema: Some(open_api.clone()),
                conversion_webhook: (conversion["strategy"] == "Webhook")
                    .then(|| conversion["webhook"].clone()),
                storage_version: storage_version.clone(),
                list_kind: text(&source["spec"]["names"]["listKind"]).into(),
                defined_at,
                ..Self::new(definition, Schema::custom(open_api))
            });
            if version["storage"] == true {
                stored = Some(compiled.clone());
            }
            if version["served"] == true {
                served.push(compiled);
            }
        }
        Some((served, stored?))
    }

    fn new(definition: Definition, schema: Schema) -> Self {
        let Resource { api_version, kind, .. } = &definition.resource;
        let stored = definition.conversion.as_ref().map_or(&definition.resource, |view| view.stored_as());
        Self {
            type_fields: format!(r#""apiVersion":{},"kind":{}"#, json!(api_version), json!(kind)),
            list_kind: format_smolstr!("{kind}List"),
            storage: stored.id.clone(),
            storage_version: stored.api_version.clone(),
            defined_at: Revision::ZERO,
            custom_schema: None,
            subresources: Subresource::all_of(&definition),
            conversion_webhook: None,
            definition,
            schema,
        }
    }

    pub fn resource(&self) -> &Resource {
        &self.definition.resource
    }

    /// For a custom resource, this version's `openAPIV3Schema`.
    pub fn custom_schema(&self) -> Option<&Value> {
        self.custom_schema.as_ref()
    }

    pub fn list_kind(&self) -> &str {
        &self.list_kind
    }

    pub fn is_custom(&self) -> bool {
        self.custom_schema.is_some()
    }

    pub(crate) fn subresource(&self, name: &str) -> Option<&Subresource> {
        self.subresources.iter().find(|subresource| subresource.name == name)
    }

    /// Present if this subresource is read and written as a document of another kind.
    pub(crate) fn projection(&self, subresource: &str) -> Option<&dyn Projection> {
        self.subresource(subresource)?.projection.as_deref()
    }

    /// The `spec.conversion.webhook` of a custom resource's definition.
    pub(crate) fn conversion_webhook(&self) -> Option<&Value> {
        self.conversion_webhook.as_ref()
    }

    /// The resource under which objects are kept. Events of both groups share one.
    pub(crate) fn storage(&self) -> &ResourceId {
        &self.storage
    }

    /// The `apiVersion` in which objects are written.
    pub(crate) fn storage_version(&self) -> &str {
        &self.storage_version
    }

    pub(crate) fn type_fields(&self) -> &str {
        &self.type_fields
    }

    pub(crate) fn allows(&self, verb: &str) -> bool {
        self.definition.verbs.contains(&verb)
    }

    pub(crate) fn check_verb(&self, verb: &str, subresource: &str) -> Result<(), ApiError> {
        let verbs = match subresource {
            "" => self.definition.verbs,
            name => self.subresource(name).ok_or_else(super::no_such_resource)?.verbs,
        };
        if verbs.contains(&verb) { Ok(()) } else { Err(self.method_not_allowed(verb, subresource)) }
    }

    pub(crate) fn method_not_allowed(&self, verb: &str, subresource: &str) -> ApiError {
        let slash = if subresource.is_empty() { "" } else { "/" };
        let message = format_args!("{verb} is not supported on {}{slash}{subresource}", self.resource().id);
        ApiError::new(ErrorReason::MethodNotAllowed, message)
    }

    pub(crate) fn check_namespace(&self, namespace: &str) -> Result<(), ApiError> {
        if namespace.is_empty() || self.resource().is_namespaced() {
            return Ok(());
        }
        Err(ApiError::new(ErrorReason::NotFound, format_args!("{} are in no namespace", self.resource().id)))
    }

    /// Whether an object that was stored in `api_version` at `revision` is what this version shows, but for
    /// its `apiVersion`.
    pub(crate) fn shows_verbatim(&self, api_version: &str, revision: Revision) -> bool {
        self.definition.conversion.is_none() && !self.may_differ_from_schema(api_version, revision)
    }

    fn may_differ_from_schema(&self, api_version: &str, revision: Revision) -> bool {
        self.is_custom() && (revision < self.defined_at || api_version != self.resource().api_version)
    }

    /// For an object that was stored in `api_version` at `revision`.
    pub(crate) fn convert_from_storage(&self, object: &mut Value, api_version: &str, revision: Revision) {
        if let Some(conversion) = &self.definition.conversion {
            object.set("apiVersion", api_version);
            conversion.read(object);
        }
        if self.may_differ_from_schema(api_version, revision) {
            // An object that a changed schema no longer fits must stay readable, so that it can be corrected.
            let mut conformed = object.clone();
            if self.schema.conform(&mut conformed).is_ok() {
                *object = conformed;
            }
        }
    }

    /// Whether it takes a webhook to show an object that was stored in `api_version`.
    pub(crate) fn needs_webhook(&self, api_version: &str) -> bool {
        self.conversion_webhook.is_some() && api_version != self.resource().api_version
    }
}
