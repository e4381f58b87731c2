//! The fields that a field selector may name.

use flyball_api::SmolStr;
use serde_json::Value;

use crate::Field;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Selectable {
    /// As a selector spells it.
    pub name: SmolStr,
    /// The first of these that holds a value counts.
    pub paths: Vec<SmolStr>,
    pub when_absent: &'static str,
}

impl Selectable {
    /// A field that is named after its path, such as `spec.nodeName`.
    pub fn at(path: &str) -> Self {
        Self { name: path.into(), paths: vec![path.into()], when_absent: "" }
    }

    pub fn named(self, name: &str) -> Self {
        Self { name: name.into(), ..self }
    }

    pub fn or_at(mut self, path: &str) -> Self {
        self.paths.push(path.into());
        self
    }

    pub fn or(self, when_absent: &'static str) -> Self {
        Self { when_absent, ..self }
    }

    pub(crate) fn value(&self, object: Field) -> SmolStr {
        // Some paths are those of the stored form, which the schema of a view does not have.
        let mut values =
            self.paths.iter().map(|path| path.split('.').fold(object.value(), |it, name| &it[name]));
        match values.find(|value| !value.is_null()) {
            Some(Value::String(text)) => text.into(),
            Some(other) => other.to_string().into(),
            None => self.when_absent.into(),
        }
    }
}
