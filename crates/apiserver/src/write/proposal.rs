//! The steps of an attempt that need no other object: from the request and the live object to a proposal
//! and, after admission has had its say, to a valid object.

use flyball_api::{ApiError, ErrorReason, FieldError, Problem, document};
use flyball_kinds::{Edit, Part};
use flyball_schema::{Patch, Schema, Scope};
use flyball_store::Transaction;
use serde_json::{Value, json};

use super::current::{Current, is_removable, stated_revision};
use super::input::{Input, check_identity};
use super::intent::Intent;
use super::{Draft, Write};
use crate::json::{self, text};
use crate::registry::{Projection, no_such_resource};
use crate::{Attributes, Body, Operation};

impl Write {
    pub(super) fn propose(&self, old: Option<&Value>) -> Result<Draft, ApiError> {
        let (mut warnings, mut transaction) = (Vec::new(), Transaction::new());
        let (served, key, cache, now) =
            (&*self.served, &self.target.key, self.cache(), self.writer.clock.now());
        let current = old.map(|object| Current { object, served, key, cache, now });
        let (operation, object) = match (&self.intent, &current) {
            (_, None) => (Operation::Create, self.propose_new(&mut warnings)?),
            (Intent::Delete(deletion), Some(current)) => (Operation::Delete, current.mark_deleted(deletion)?),
            (Intent::Action(action), Some(current)) => {
                (action.operation(), action.propose(current, &mut transaction)?)
            }
            (_, Some(current)) => (Operation::Update, self.propose_update(current, &mut warnings)?),
        };
        Ok(Draft { operation, object, removes: false, warnings, transaction, reservations: Vec::new() })
    }

    fn propose_new(&self, warnings: &mut Vec<String>) -> Result<Value, ApiError> {
        let is_create = matches!(self.intent, Intent::Create(_));
        let may_create = match self.intent {
            Intent::Replace(_) => self.served.definition.rules.allows_create_on_update(),
            Intent::Create(_) | Intent::Apply { .. } => true,
            _ => false,
        };
        if !may_create || !self.target.subresource.is_empty() {
            return Err(ApiError::not_found(&self.target.resource, &self.target.key.name));
        }
        if !is_create {
            self.writer.authorizer.authorize(
                self.cache(),
                &self.user,
                &Attributes::of("create", &self.target),
            )?;
        }
        let mut object = self.edit(&self.input(), None, warnings)?;
        let metadata = object.ensure("metadata");
        if is_create {
            metadata.set("name", self.target.key.name.as_str());
            let revision = stated_revision(self.served.resource(), &self.target.key, metadata)?;
            if revision.is_some() && !self.options.dry_run {
                return Err(ApiError::bad_request(
                    "resourceVersion should not be set on objects to be created",
                ));
            }
        } else if !text(&metadata["uid"]).is_empty() {
            return Err(self.conflict("it names a uid, but no such object exists"));
        }
        for field in ["uid", "resourceVersion", "selfLink", "deletionTimestamp", "deletionGracePeriodSeconds"]
        {
            metadata.unset(field);
        }
        check_identity(&mut object, &self.target.key)?;
        self.default_and_track(None, &mut object);
        Ok(object)
    }

    fn propose_update(&self, current: &Current, warnings: &mut Vec<String>) -> Result<Value, ApiError> {
        let old = current.object;
        let mut object = match self.served.projection(&self.target.subresource) {
            Some(projection) => self.edit_projection(projection, current, warnings)?,
            None => self.edit(&self.input(), Some(old), warnings)?,
        };
        check_identity(&mut object, &self.target.key)?;
        let (metadata, before) = (object.ensure("metadata"), &old["metadata"]);
        current.check_meant_for(metadata)?;
        if text(&metadata["resourceVersion"]).is_empty()
            && !self.served.definition.rules.allows_unconditional_update()
        {
            return Err(self.invalid("metadata.resourceVersion", "must be specified for an update"));
        }
        for field in ["uid", "resourceVersion", "creationTimestamp", "generation", "selfLink"] {
            metadata.copy_from(before, field);
        }
        if !before["deletionTimestamp"].is_null() {
            metadata.copy_from(before, "deletionTimestamp");
        }
        metadata.or_insert("deletionGracePeriodSeconds", before["deletionGracePeriodSeconds"].clone());
        self.drop_stale_defaults(old, &mut object);
        self.default_and_track(Some(old), &mut object);
        Ok(object)
    }

    /// What the request, whose body is a document of `projection`, makes of the object.
    fn edit_projection(
        &self,
        projection: &dyn Projection,
        current: &Current,
        warnings: &mut Vec<String>,
    ) -> Result<Value, ApiError> {
        let (old, resource) = (current.object, projection.resource());
        let (api_version, kind) = (resource.api_version.as_str(), resource.kind.as_str());
        let schema = Schema::builtin(api_version, kind).ok_or_else(no_such_resource)?;
        let input = Input { api_version, kind, schema: &schema, validation: self.options.field_validation };
        let mut document = match &self.intent {
            Intent::Apply { config, .. } => self.configuration(&input, config, warnings)?,
            _ => self.edit(&input, Some(&projection.read(old)), warnings)?,
        };
        check_identity(&mut document, &self.target.key)?;
        current.check_meant_for(&document["metadata"])?;
        projection
            .validate(&document)
            .map_err(|error| ApiError::invalid(resource, &self.target.key.name, error))?;

        if let Intent::Apply { force, .. } = self.intent {
            schema.check_configuration(&document)?;
            let mut config = json!({"apiVersion": old["apiVersion"], "kind": old["kind"]});
            config.ensure("metadata").copy_from(&old["metadata"], "name");
            projection.configure(&document, &mut config);
            return Ok(self.served.schema.apply(Some(old), &config, &self.field_manager(), force)?);
        }
        let mut object = old.clone();
        projection.write(&document, &mut object);
        Ok(object)
    }

    /// Defaults that nobody owns give way when the variant changes, as `rollingUpdate` does to `type: Recreate`.
    fn drop_stale_defaults(&self, old: &Value, object: &mut Value) {
        let schema = &self.served.schema;
        for pointer in self.served.definition.rules.stale_defaults(object, old) {
            let is_unowned = match self.intent {
                Intent::Apply { .. } => schema.is_unowned(object, &pointer),
                // It states the whole object, so a value that equals the old default is still the client's choice.
                Intent::Replace(_) => false,
                // Any other write is about to own what it has changed.
                _ => object.pointer(&pointer) == old.pointer(&pointer) && schema.is_unowned(old, &pointer),
            };
            if is_unowned && let Some((parent, field)) = pointer.rsplit_once('/') {
                object.pointer_mut(parent).and_then(|parent| parent.unset(field));
            }
        }
    }

    /// What the request makes of `old`, conformed to the schema of `input`.
    fn edit(
        &self,
        input: &Input,
        old: Option<&Value>,
        warnings: &mut Vec<String>,
    ) -> Result<Value, ApiError> {
        match &self.intent {
            Intent::Create(body) | Intent::Replace(body) => input.read(body.clone(), warnings),
            Intent::Patch { patch, duplicates } => self.patched(input, old, patch, duplicates, warnings),
            Intent::Apply { config, force } => {
                let config = self.configuration(input, config, warnings)?;
                Ok(input.schema.apply(old, &config, &self.field_manager(), *force)?)
            }
            Intent::Delete(_) | Intent::Action(_) => Ok(old.cloned().unwrap_or_default()),
        }
    }

    fn patched(
        &self,
        input: &Input,
        old: Option<&Value>,
        patch: &Patch,
        duplicates: &[String],
        warnings: &mut Vec<String>,
    ) -> Result<Value, ApiError> {
        let mut value = old.cloned().unwrap_or_default();
        match patch {
            Patch::Merge(patch) if !self.options.seen_json.is_empty() => {
                let seen = serde_json::from_str(&self.options.seen_json)
                    .map_err(|error| ApiError::bad_request(format_args!("seen_json is not JSON: {error}")))?;
                let mut patch = patch.clone();
                flyball_api::views::keep_unseen(&mut patch, &seen, &value);
                Patch::Merge(patch).apply(input.schema, &mut value)?;
            }
            _ => patch.apply(input.schema, &mut value)?,
        }
        // Ansible names the parent's kind in a patch of a subresource. Kubernetes takes any in a strategic patch.
        if matches!(patch, Patch::Strategic(_)) || !self.target.subresource.is_empty() {
            value.set("apiVersion", input.api_version).set("kind", input.kind);
        }
        input.check_type(&mut value)?;
        let patched = Body { value, duplicates: duplicates.to_vec() };
        input.read(patched, warnings).map_err(|error| match error.reason {
            ErrorReason::BadRequest => self.invalid("patch", &error.message),
            _ => error,
        })
    }

    /// The body of an apply, checked but not conformed: the fields that it leaves out matter.
    fn configuration(
        &self,
        input: &Input,
        body: &Body,
        warnings: &mut Vec<String>,
    ) -> Result<Value, ApiError> {
        let mut config = body.value.clone();
        input.check_type(&mut config)?;
        input.report_fields(&body.duplicates, [], warnings)?;
        config.ensure("metadata").or_insert("name", self.target.key.name.as_str());
        check_identity(&mut config, &self.target.key)?;
        Ok(config)
    }

    fn default_and_track(&self, old: Option<&Value>, object: &mut Value) {
        self.served.definition.rules.set_defaults(object);
        // An apply has settled ownership already.
        if self.tracks_fields && !matches!(self.intent, Intent::Apply { .. }) {
            self.served.schema.track(old, object, &self.field_manager());
        }
    }

    /// Sets what only the server decides, and validates the result.
    pub(super) fn complete(&self, draft: &mut Draft, old: Option<&Value>) -> Result<(), ApiError> {
        let (definition, object) = (&self.served.definition, &mut draft.object);
        let invalid = |errors| ApiError::invalid(&definition.resource, &self.target.key.name, errors);
        match old {
            _ if !self.intent.is_edit() => {}
            None => {
                let metadata = object.ensure("metadata");
                metadata
                    .set("uid", self.writer.random.uid())
                    .set("creationTimestamp", json::time(self.writer.clock.now()));
                definition.prepare_create(object);
                definition.validate_create(object).map_err(invalid)?;
                draft.warnings.extend(definition.warnings(object, None));
            }
            Some(old) => {
                definition.prepare_update(object, old, self.part());
                definition.validate_update(object, old, self.part()).map_err(invalid)?;
                if self.target.subresource.is_empty() {
                    draft.warnings.extend(definition.warnings(object, Some(old)));
                }
            }
        }
        document::check_keys(object).map_err(ApiError::bad_request)?;
        draft.removes = is_removable(&*definition.rules, object);
        Ok(())
    }

    fn part(&self) -> Part<'static> {
        self.served.subresource(&self.target.subresource).map_or(Part::Object, |subresource| subresource.part)
    }

    fn input(&self) -> Input<'_> {
        let resource = self.served.resource();
        Input {
            api_version: &resource.api_version,
            kind: &resource.kind,
            schema: &self.served.schema,
            validation: self.options.field_validation,
        }
    }

    pub(super) fn field_manager(&self) -> flyball_schema::Writer<'_> {
        let (manager, subresource) = (self.options.field_manager.as_str(), self.target.subresource.as_str());
        flyball_schema::Writer {
            manager: if manager.is_empty() { "unknown" } else { manager },
            api_version: &self.served.resource().api_version,
            subresource: Some(subresource).filter(|name| !name.is_empty()),
            scope: match self.part() {
                part if self.served.definition.rules.writes_status(part) => Scope::Status,
                _ if self.served.definition.has_status => Scope::AllButStatus,
                _ => Scope::Everything,
            },
            now: self.writer.clock.now(),
        }
    }

    fn invalid(&self, field: &str, why: &str) -> ApiError {
        let error = FieldError::new(field, Problem::Invalid, why);
        ApiError::invalid(self.served.resource(), &self.target.key.name, error)
    }
}
