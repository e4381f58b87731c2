//! One served version of a resource, built-in or custom, and the steps of a write that depend on it.
//!
//! A write goes: conform to the schema, [`Rules::set_defaults`], mutating admission, `prepare_*`,
//! `validate_*`, [`Definition::warnings`].

use std::sync::Arc;

use flyball_api::{FieldErrors, Resource, SmolStr};
use jiff::Timestamp;
use serde_json::Value;

use crate::{Column, Document, Edit, Part, Rules, Selectable, metadata};

const ALL_VERBS: &[&str] =
    &["create", "delete", "deletecollection", "get", "list", "patch", "update", "watch"];

#[derive(Clone)]
pub struct Definition {
    pub resource: Resource,
    pub singular: SmolStr,
    pub short_names: Vec<SmolStr>,
    pub categories: Vec<SmolStr>,
    pub verbs: &'static [&'static str],
    pub has_status: bool,
    pub scale: Option<Scale>,
    /// Those besides `status` and `scale`.
    pub subresources: Vec<Subresource>,
    /// Starts with `Name`.
    pub columns: Vec<Column>,
    pub selectable_fields: Vec<Selectable>,
    pub rules: Arc<dyn Rules>,
    /// Present if objects are stored in another form than this one.
    pub conversion: Option<Arc<dyn Conversion>>,
}

/// Where the `scale` subresource finds its fields, as paths such as `spec.replicas`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Scale {
    pub spec_replicas: SmolStr,
    pub status_replicas: SmolStr,
    pub selector: Option<SmolStr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Subresource {
    pub name: &'static str,
    pub verbs: &'static [&'static str],
    /// The `apiVersion` and `kind` that it takes, unless they are its parent's.
    pub body: Option<(&'static str, &'static str)>,
}

/// Makes a definition a view of a stored resource. Its rules see objects in the view's form.
pub trait Conversion: Send + Sync {
    fn stored_as(&self) -> &Resource;

    /// From the stored form to the view's, `apiVersion` included.
    fn read(&self, object: &mut Value);

    /// From the view's form to the stored one, `apiVersion` included.
    fn write(&self, object: &mut Value);
}

/// Building.
impl Definition {
    pub fn new(resource: Resource, rules: impl Rules + 'static) -> Self {
        Self {
            singular: resource.kind.to_lowercase().into(),
            resource,
            short_names: Vec::new(),
            categories: Vec::new(),
            verbs: ALL_VERBS,
            has_status: false,
            scale: None,
            subresources: Vec::new(),
            columns: [Column::name()].into_iter().chain(rules.columns()).collect(),
            selectable_fields: rules.selectable_fields(),
            rules: Arc::new(rules),
            conversion: None,
        }
    }

    pub fn short_name(mut self, name: &str) -> Self {
        self.short_names.push(name.into());
        self
    }

    pub fn category(mut self, name: &str) -> Self {
        self.categories.push(name.into());
        self
    }

    pub fn verbs(self, verbs: &'static [&'static str]) -> Self {
        Self { verbs, ..self }
    }

    pub fn with_status(self) -> Self {
        Self { has_status: true, ..self }
    }

    /// With the paths that every built-in kind uses.
    pub fn with_scale(self) -> Self {
        let scale = Scale {
            spec_replicas: "spec.replicas".into(),
            status_replicas: "status.replicas".into(),
            selector: Some("spec.selector".into()),
        };
        Self { scale: Some(scale), ..self }
    }

    /// One that takes objects of this kind.
    pub fn subresource(mut self, name: &'static str, verbs: &'static [&'static str]) -> Self {
        self.subresources.push(Subresource { name, verbs, body: None });
        self
    }

    /// One that takes another `apiVersion` and `kind`.
    pub fn action(
        mut self,
        name: &'static str,
        verbs: &'static [&'static str],
        body: (&'static str, &'static str),
    ) -> Self {
        self.subresources.push(Subresource { name, verbs, body: Some(body) });
        self
    }

    pub fn view(self, conversion: impl Conversion + 'static) -> Self {
        Self { conversion: Some(Arc::new(conversion)), ..self }
    }
}

/// Writing.
impl Definition {
    /// Resets the status and sets the generation. The object has its name and uid already.
    pub fn prepare_create(&self, object: &mut Value) {
        if self.has_status {
            let status = self.rules.initial_status(Document::new(object).root());
            object.set("status", status);
        }
        if self.rules.counts_generations() {
            object.ensure("metadata").set("generation", 1);
        }
        metadata::drop_repeated_owners(object);
        self.rules.drop_disabled_fields(object);
        self.rules.prepare_create(object);
    }

    /// Undoes changes outside `part` and sets the generation. The uid, the creation and deletion times
    /// and the like are the caller's to carry over.
    pub fn prepare_update(&self, new: &mut Value, old: &Value, part: Part) {
        match part {
            Part::Object if self.has_status => new.copy_from(old, "status"),
            Part::Status => new.copy_from(old, "spec"),
            _ => new,
        };
        metadata::drop_repeated_owners(new);
        self.rules.drop_disabled_fields(new);
        self.rules.prepare_update(new, old, part);
        if part != Part::Status && self.rules.counts_generations() && self.rules.is_new_generation(new, old) {
            let generation = old["metadata"]["generation"].as_i64().unwrap_or_default();
            new.ensure("metadata").set("generation", generation.saturating_add(1));
        } else {
            new.ensure("metadata").copy_from(&old["metadata"], "generation");
        }
    }

    pub fn validate_create(&self, object: &Value) -> Result<(), FieldErrors> {
        let document = Document::new(object);
        let object = document.root();
        metadata::validate(object.get("metadata"), &self.resource, self.rules.name_format());
        self.rules.validate(object);
        self.rules.validate_create(object);
        document.into_errors().into_result()
    }

    pub fn validate_update(&self, new: &Value, old: &Value, part: Part) -> Result<(), FieldErrors> {
        let (document, before) = (Document::new(new), Document::new(old));
        let (new, old) = (document.root(), before.root());
        metadata::validate_update(new.get("metadata"), old.get("metadata"), &self.resource);
        if part == Part::Object {
            self.rules.validate(new);
        }
        match part {
            Part::Status => self.rules.validate_status(new, old),
            _ => self.rules.validate_update(new, old, part),
        }
        document.into_errors().into_result()
    }

    /// For a create, or an update of [`Part::Object`]. One that keeps the generation has none.
    pub fn warnings(&self, new: &Value, old: Option<&Value>) -> Vec<String> {
        let document = Document::new(new);
        if old.is_none_or(|old| !self.rules.counts_generations() || self.rules.is_new_generation(new, old)) {
            self.rules.warn(document.root());
        }
        document.into_warnings()
    }
}

/// Reading.
impl Definition {
    /// One for each of `columns`.
    pub fn cells(&self, object: &Value, now: Timestamp) -> Vec<Value> {
        let document = Document::new(object);
        self.columns.iter().map(|column| column.cell(document.root(), now)).collect()
    }

    /// One for each of `selectable_fields`.
    pub fn selectable_values(&self, object: &Value) -> Vec<SmolStr> {
        let document = Document::new(object);
        self.selectable_fields.iter().map(|field| field.value(document.root())).collect()
    }

    /// See [`Rules::grace_period`].
    pub fn grace_period(&self, object: &Value, requested: Option<i64>) -> Option<i64> {
        self.rules.grace_period(Document::new(object).root(), requested)
    }
}

impl Scale {
    /// The text of a `Scale`'s `status.selector`.
    pub fn selector_of(&self, object: &Value) -> String {
        let Some(path) = &self.selector else { return String::new() };
        let document = Document::new(object);
        let selector = path.split('.').fold(document.root(), |field, name| field.key(name));
        match selector.as_str() {
            Some(text) => text.into(),
            None if selector.entries().all(|(_, value)| value.as_str().is_some()) => {
                selector.map_selector().to_string()
            }
            None => selector.selector().unwrap_or_default().to_string(),
        }
    }
}
