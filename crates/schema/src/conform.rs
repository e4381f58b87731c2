//! Brings a value into the form in which Kubernetes would store and return it, in one pass.
//!
//! A built-in type ends up as if Go had decoded and encoded it: types are checked, scalars are canonical, empty
//! optional fields are gone, and the fields that Go always writes are there, as `null` if they are empty lists,
//! maps or times. A custom resource is pruned and defaulted. Conforming twice changes nothing.

pub(crate) mod scalar;
#[cfg(test)]
mod tests;

use std::fmt;

use flyball_api::ApiError;
use serde_json::{Map, Value};

use crate::schema::{Field, Form, Node, Schema};

/// Further unknown fields are pruned without a report.
const MAX_REPORTED: usize = 100;
/// How much a custom schema's defaults may add to one object.
const MAX_DEFAULT_BYTES: usize = 3 << 20;

/// A field that the schema does not declare, by its path.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UnknownField(pub String);

impl fmt::Display for UnknownField {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "unknown field {:?}", self.0)
    }
}

/// A value that cannot be decoded.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}: {problem}", if path.is_empty() { "the object" } else { path })]
pub struct ConformError {
    pub path: String,
    pub problem: String,
}

impl From<ConformError> for ApiError {
    fn from(error: ConformError) -> Self {
        Self::bad_request(error)
    }
}

impl Schema {
    /// Conforms `object`, and returns the unknown fields that were pruned from it.
    pub fn conform(&self, object: &mut Value) -> Result<Vec<UnknownField>, ConformError> {
        if !object.is_object() {
            return Err(Path::Root.error(scalar::mismatch("an object", object)));
        }
        let mut conformer = Conformer::default();
        conformer.value(self.node(), object, &Path::Root)?;
        Ok(conformer.unknown)
    }
}

impl Node {
    /// What conforming makes of `value`, or as much of that as can be done.
    pub(crate) fn conformed(&self, value: &Value) -> Value {
        let mut value = value.clone();
        Conformer::default().value(self, &mut value, &Path::Root).ok();
        value
    }
}

impl Field {
    /// What conforming leaves in this field if it is given `value`.
    pub(crate) fn conformed(&self, value: &Value) -> Option<Value> {
        let mut value = value.clone();
        let is_kept = Conformer::default().field(self, &mut value, &Path::Root).unwrap_or(true);
        // A custom resource keeps its empty values.
        ((is_kept || self.schema.node().form == Form::Custom) && !value.is_null()).then_some(value)
    }
}

#[derive(Default)]
struct Conformer {
    unknown: Vec<UnknownField>,
    default_bytes: usize,
}

type Outcome = Result<(), ConformError>;

impl Conformer {
    fn value(&mut self, node: &Node, value: &mut Value, path: &Path) -> Outcome {
        if value.is_null() {
            *value = zero(node.form);
        }
        match (node.form, value) {
            (Form::Custom, value) => self.custom(node, value, node.preserves_unknown, path),
            (Form::Raw, _) | (_, Value::Null) => Ok(()),
            (Form::Union, value) => {
                self.value(node.child(if value.is_object() { "schema" } else { "other" }), value, path)
            }
            (Form::Struct, Value::Object(fields)) => self.fields(node, fields, path),
            (Form::Map, Value::Object(entries)) => entries
                .iter_mut()
                .try_for_each(|(key, entry)| self.value(node.child(key), entry, &Path::Field(path, key))),
            (Form::List, Value::Array(items)) => items
                .iter_mut()
                .enumerate()
                .try_for_each(|(index, item)| self.value(node.item(), item, &Path::Index(path, index))),
            (form, value) => scalar::conform(form, value).map_err(|problem| path.error(problem)),
        }
    }

    fn fields(&mut self, node: &Node, fields: &mut Map<String, Value>, path: &Path) -> Outcome {
        for field in node.fields.iter().filter(|field| field.tags.always) {
            if !fields.contains_key(field.name.as_str()) {
                fields.insert(field.name.to_string(), Value::Null);
            }
        }
        try_retain(fields, |name, value| {
            let path = Path::Field(path, name);
            match node.field(name) {
                Some(field) => self.field(field, value, &path),
                None => Ok(self.prune(&path)),
            }
        })
    }

    /// Returns whether Go would write the field.
    fn field(&mut self, field: &Field, value: &mut Value, path: &Path) -> Result<bool, ConformError> {
        let Field { schema, tags, .. } = field;
        if !(tags.pointer && value.is_null()) {
            self.value(schema.node(), value, path)?;
        }
        if !tags.pointer && is_empty(schema.node().form, value) {
            if matches!(schema.node().form, Form::List | Form::Map) {
                *value = Value::Null;
            }
            return Ok(tags.always);
        }
        Ok(tags.always || !value.is_null())
    }

    /// `preserves_unknown` passes from a list to its items.
    fn custom(&mut self, node: &Node, value: &mut Value, preserves_unknown: bool, path: &Path) -> Outcome {
        match value {
            Value::Object(fields) => self.custom_fields(node, fields, preserves_unknown, path),
            Value::Array(items) => items.iter_mut().enumerate().try_for_each(|(index, item)| {
                let (node, path) = (node.item(), Path::Index(path, index));
                self.replace_null(node, item, &path)?;
                self.custom(node, item, preserves_unknown || node.preserves_unknown, &path)
            }),
            scalar => {
                scalar::drop_zero_fraction(scalar);
                Ok(())
            }
        }
    }

    fn custom_fields(
        &mut self,
        node: &Node,
        fields: &mut Map<String, Value>,
        preserves_unknown: bool,
        path: &Path,
    ) -> Outcome {
        for (name, schema) in &node.defaulted {
            if !fields.contains_key(name.as_str()) {
                fields.insert(name.to_string(), self.default_of(schema.node(), path)?);
            }
        }
        try_retain(fields, |name, value| {
            let path = Path::Field(path, name);
            if !preserves_unknown && node.values.is_none() && node.field(name).is_none() {
                return Ok(self.prune(&path));
            }
            let child = node.child(name);
            self.replace_null(child, value, &path)?;
            if value.is_null() {
                return Ok(child.nullable);
            }
            self.value(child, value, &path).map(|()| true)
        })
    }

    fn replace_null(&mut self, node: &Node, value: &mut Value, path: &Path) -> Outcome {
        if value.is_null() && !node.nullable {
            *value = self.default_of(node, path)?;
        }
        Ok(())
    }

    fn default_of(&mut self, node: &Node, path: &Path) -> Result<Value, ConformError> {
        let Some(default) = &node.default else { return Ok(Value::Null) };
        self.default_bytes += default.bytes;
        if self.default_bytes > MAX_DEFAULT_BYTES {
            return Err(path.error(format!("the schema's defaults add more than {MAX_DEFAULT_BYTES} bytes")));
        }
        Ok(default.value.clone())
    }

    /// Notes an unknown field, and returns that it is not to be kept.
    fn prune(&mut self, path: &Path) -> bool {
        if self.unknown.len() < MAX_REPORTED {
            self.unknown.push(UnknownField(path.to_string()));
        }
        false
    }
}

/// What Go makes of `null`.
fn zero(form: Form) -> Value {
    match form {
        Form::Bool => false.into(),
        Form::Bytes | Form::String => "".into(),
        Form::Double | Form::Int32 | Form::Int64 | Form::IntOrString => 0.into(),
        Form::Quantity => "0".into(),
        Form::Struct => Map::new().into(),
        Form::Time | Form::MicroTime | Form::Raw | Form::List | Form::Map | Form::Union | Form::Custom => {
            Value::Null
        }
    }
}

/// Whether `omitempty` applies.
fn is_empty(form: Form, value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Bool(flag) => !flag,
        Value::Number(number) => number.as_i64() == Some(0),
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(entries) => form == Form::Map && entries.is_empty(),
    }
}

/// [`Map::retain`] that stops deciding at the first error.
fn try_retain(
    fields: &mut Map<String, Value>,
    mut keep: impl FnMut(&str, &mut Value) -> Result<bool, ConformError>,
) -> Outcome {
    let mut failure = None;
    fields.retain(|name, value| {
        failure.is_some()
            || keep(name, value).unwrap_or_else(|error| {
                failure = Some(error);
                true
            })
    });
    failure.map_or(Ok(()), Err)
}

/// The path of the current value. It lives on the stack, and becomes text only for a report.
enum Path<'a> {
    Root,
    Field(&'a Path<'a>, &'a str),
    Index(&'a Path<'a>, usize),
}

impl Path<'_> {
    fn error(&self, problem: String) -> ConformError {
        ConformError { path: self.to_string(), problem }
    }
}

impl fmt::Display for Path<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Root => Ok(()),
            Self::Field(Self::Root, name) => f.write_str(name),
            Self::Field(parent, name) => write!(f, "{parent}.{name}"),
            Self::Index(parent, index) => write!(f, "{parent}[{index}]"),
        }
    }
}
