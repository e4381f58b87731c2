//! The subresources through which an object is read and updated, such as `status` and `scale`.
//!
//! A kind declares them in its [`Definition`]. Those that can only be created, such as `eviction`, are
//! [actions](crate::Action).

mod scale;

use flyball_api::{FieldError, Resource};
use flyball_kinds::{Definition, Part};
use serde_json::Value;

const READ_AND_UPDATE: &[&str] = &["get", "patch", "update"];

pub struct Subresource {
    pub name: &'static str,
    pub verbs: &'static [&'static str],
    /// What an update through it may change.
    pub part: Part<'static>,
    /// Present if it is read and written as a document of another kind than the object's.
    pub projection: Option<Box<dyn Projection>>,
}

/// Shows some fields of an object as a document of another kind, and writes them back.
pub trait Projection: Send + Sync {
    /// The kind of the document.
    fn resource(&self) -> &Resource;

    fn read(&self, object: &Value) -> Value;

    fn validate(&self, document: &Value) -> Result<(), FieldError>;

    /// Gives `object` the values of a whole document.
    fn write(&self, document: &Value, object: &mut Value);

    /// For an apply: copies the fields that `document` states, and no others, to the object's `configuration`.
    fn configure(&self, document: &Value, configuration: &mut Value);
}

impl Subresource {
    /// It leaves out those that do not show the object, such as `log`: the right to one must not reveal it.
    pub fn all_of(definition: &Definition) -> Vec<Self> {
        let status = Self { name: "status", verbs: READ_AND_UPDATE, part: Part::Status, projection: None };
        let scale = definition.scale.clone().map(|paths| Self {
            name: "scale",
            verbs: READ_AND_UPDATE,
            part: Part::Object,
            projection: Some(Box::new(paths)),
        });
        let others =
            definition.subresources.iter().filter(|it| it.body.is_none() && it.verbs.contains(&"update"));
        let others = others.map(|it| Self {
            name: it.name,
            verbs: it.verbs,
            part: Part::Other(it.name),
            projection: None,
        });
        definition.has_status.then_some(status).into_iter().chain(scale).chain(others).collect()
    }
}
