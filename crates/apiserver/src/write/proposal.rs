//! The steps of an attempt that need no other object: from the request and the live object to a proposal
//! and, after admission has had its say, to a valid object.

use flyball_api::{ApiError, ErrorReason, FieldError, Problem, Revision, Uid, document};
use flyball_kinds::{Edit, Part};
use flyball_schema::{Patch, Scope, Writer};
use flyball_store::Transaction;
use serde_json::Value;

use super::input::check_identity;
use super::{Draft, Input, Intent, Write, deletion};
use crate::json::{self, text};
use crate::{Attributes, Body, Operation};

impl Write {
    pub(super) fn propose(&self, old: Option<&Value>) -> Result<Draft, ApiError> {
        let (mut warnings, mut transaction) = (Vec::new(), Transaction::new());
        let (operation, object) = match (&self.intent, old) {
            (_, None) => (Operation::Create, self.propose_new(&mut warnings)?),
            (Intent::Delete(deletion), Some(old)) => (Operation::Delete, self.mark_deleted(old, deletion)?),
            (Intent::Evict(deletion), Some(old)) => {
                (Operation::Delete, self.evict(old, deletion, &mut transaction)?)
            }
            (Intent::Bind(binding), Some(old)) => (Operation::Update, self.bind(old, binding)?),
            (_, Some(old)) => (Operation::Update, self.propose_update(old, &mut warnings)?),
        };
        Ok(Draft { operation, object, removes: false, warnings, transaction, holds: Vec::new() })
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
            self.api.authorize(&self.user, &Attributes::of("create", &self.target))?;
        }
        let mut object = self.edit(&self.input(), None, warnings)?;
        let metadata = object.ensure("metadata");
        if is_create {
            metadata.set("name", self.target.key.name.as_str());
            if self.stated_revision(metadata)?.is_some() && !self.options.dry_run {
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

    fn propose_update(&self, old: &Value, warnings: &mut Vec<String>) -> Result<Value, ApiError> {
        let scale = self.served.definition.scale.as_ref().filter(|_| self.target.subresource == "scale");
        let mut object = match scale {
            Some(paths) => self.rescale(paths, old, warnings)?,
            None => self.edit(&self.input(), Some(old), warnings)?,
        };
        check_identity(&mut object, &self.target.key)?;
        let (metadata, before) = (object.ensure("metadata"), &old["metadata"]);
        self.check_meant_for(metadata, before)?;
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
            if is_unowned && let Some((holder, field)) = pointer.rsplit_once('/') {
                object.pointer_mut(holder).and_then(|holder| holder.unset(field));
            }
        }
    }

    /// What the request makes of `old`, conformed to the schema of `input`.
    pub(super) fn edit(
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
                Ok(input.schema.apply(old, &config, &self.writer(), *force)?)
            }
            Intent::Bind(_) | Intent::Delete(_) | Intent::Evict(_) => Ok(old.cloned().unwrap_or_default()),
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
        // Ansible names the parent's kind in a patch of `scale`. Kubernetes takes any in a strategic patch.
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
    pub(super) fn configuration(
        &self,
        input: &Input,
        body: &Body,
        warnings: &mut Vec<String>,
    ) -> Result<Value, ApiError> {
        let mut config = body.value.clone();
        input.check_type(&mut config)?;
        input.complain(&body.duplicates, [], warnings)?;
        config.ensure("metadata").or_insert("name", self.target.key.name.as_str());
        check_identity(&mut config, &self.target.key)?;
        Ok(config)
    }

    fn default_and_track(&self, old: Option<&Value>, object: &mut Value) {
        self.served.definition.rules.set_defaults(object);
        // An apply has settled ownership already, and so has an undo.
        if !matches!(self.intent, Intent::Apply { .. }) && self.undoes.is_none() {
            self.served.schema.track(old, object, &self.writer());
        }
    }

    /// Sets what only the server decides, and validates the result.
    pub(super) fn complete(&self, draft: &mut Draft, old: Option<&Value>) -> Result<(), ApiError> {
        let (definition, object) = (&self.served.definition, &mut draft.object);
        let invalid = |errors| ApiError::invalid(&definition.resource, &self.target.key.name, errors);
        match (&self.intent, old) {
            (Intent::Delete(_) | Intent::Evict(_) | Intent::Bind(_), _) => {}
            (_, None) => {
                let metadata = object.ensure("metadata");
                metadata
                    .set("uid", self.api.random_uid())
                    .set("creationTimestamp", json::time(self.api.now()));
                definition.prepare_create(object);
                definition.validate_create(object).map_err(invalid)?;
                draft.warnings.extend(definition.warnings(object, None));
            }
            (_, Some(old)) => {
                definition.prepare_update(object, old, self.part());
                definition.validate_update(object, old, self.part()).map_err(invalid)?;
                if self.target.subresource.is_empty() {
                    draft.warnings.extend(definition.warnings(object, Some(old)));
                }
            }
        }
        document::check_keys(object).map_err(ApiError::bad_request)?;
        draft.removes = deletion::is_due(&self.target.resource, object);
        Ok(())
    }

    /// A uid or a resourceVersion in a request says which object it was meant for.
    pub(super) fn check_meant_for(&self, stated: &Value, live: &Value) -> Result<(), ApiError> {
        let uid = stated["uid"].as_str().filter(|uid| !uid.is_empty()).map(Uid::from);
        self.check_preconditions(uid.as_ref(), self.stated_revision(stated)?, live)
    }

    /// Even an empty uid or a revision of zero must match, so a blank in a script deletes nothing.
    pub(super) fn check_preconditions(
        &self,
        uid: Option<&Uid>,
        revision: Option<Revision>,
        live: &Value,
    ) -> Result<(), ApiError> {
        let live_uid = text(&live["uid"]);
        if let Some(uid) = uid.filter(|&uid| *uid != Uid::from(live_uid)) {
            let why = format_args!(
                "Precondition failed: UID in precondition: {uid}, UID in object meta: {live_uid}"
            );
            return Err(self.conflict(why));
        }
        if revision.is_some_and(|stated| Ok(stated) != text(&live["resourceVersion"]).parse()) {
            return Err(self.conflict(
                "the object has been modified; please apply your changes to the latest version and try again",
            ));
        }
        Ok(())
    }

    fn stated_revision(&self, metadata: &Value) -> Result<Option<Revision>, ApiError> {
        match text(&metadata["resourceVersion"]) {
            "" | "0" => Ok(None),
            stated => stated
                .parse()
                .map(Some)
                .map_err(|_| self.invalid("metadata.resourceVersion", "expected a number")),
        }
    }

    fn part(&self) -> Part<'_> {
        match self.target.subresource.as_str() {
            "" | "scale" => Part::Object,
            "status" => Part::Status,
            other => Part::Other(other),
        }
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

    pub(super) fn writer(&self) -> Writer<'_> {
        let (manager, subresource) = (self.options.field_manager.as_str(), self.target.subresource.as_str());
        Writer {
            manager: if manager.is_empty() { "unknown" } else { manager },
            api_version: &self.served.resource().api_version,
            subresource: Some(subresource).filter(|name| !name.is_empty()),
            scope: match self.part() {
                Part::Status => Scope::Status,
                _ if self.served.definition.has_status => Scope::AllButStatus,
                _ => Scope::Everything,
            },
            now: self.api.now(),
        }
    }

    fn invalid(&self, field: &str, why: &str) -> ApiError {
        let error = FieldError::new(field, Problem::Invalid, why);
        ApiError::invalid(self.served.resource(), &self.target.key.name, error)
    }
}
