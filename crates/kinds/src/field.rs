//! A cursor over an object, with which validation reads like a table.
//!
//! Null counts as absent. Every step from an absent field gives an absent field, and every check but
//! `required` passes on one. A cursor is `Copy` and allocates nothing: its path is worked out only when
//! there is something to report, by finding its value's address in the document.

mod checks;
mod labels;
mod report;
#[cfg(test)]
mod tests;

use std::cell::{Cell, RefCell};

use flyball_api::{FieldErrors, Quantity, names::FormatResult};
use flyball_schema::Schema;
use jiff::Timestamp;
use serde_json::Value;

/// A check of a string, such as those of [`flyball_api::names`].
pub type Format = fn(&str) -> FormatResult;

static ABSENT: Value = Value::Null;

/// One object, with what its cursors have reported.
pub struct Document<'a> {
    root: &'a Value,
    /// Only in debug builds, where it catches a misspelt field.
    schema: Option<Schema>,
    errors: RefCell<FieldErrors>,
    /// Counts repeats too, which `errors` drops, since each costs a search for its path.
    reports: Cell<usize>,
    warnings: RefCell<Vec<String>>,
}

impl<'a> Document<'a> {
    pub fn new(root: &'a Value) -> Self {
        let schema = cfg!(debug_assertions).then(|| builtin_schema(root)).flatten();
        Self { root, schema, errors: RefCell::default(), reports: Cell::new(0), warnings: RefCell::default() }
    }

    pub fn root(&self) -> Field<'_> {
        Field {
            document: self,
            value: self.root,
            anchor: self.root,
            beyond: [""; 3],
            schema: self.schema.as_ref(),
        }
    }

    pub fn into_errors(self) -> FieldErrors {
        self.errors.into_inner()
    }

    pub fn into_warnings(self) -> Vec<String> {
        self.warnings.into_inner()
    }
}

fn builtin_schema(object: &Value) -> Option<Schema> {
    Schema::builtin(object["apiVersion"].as_str()?, object["kind"].as_str()?)
}

fn schema_under<'a>(schema: &'a Schema, key: &str) -> Option<&'a Schema> {
    schema.field(key).or(schema.values())
}

#[derive(Clone, Copy)]
pub struct Field<'a> {
    document: &'a Document<'a>,
    value: &'a Value,
    /// The last value on the way here that the document holds.
    anchor: &'a Value,
    /// The first few names on the way from `anchor` to here.
    beyond: [&'a str; 3],
    schema: Option<&'a Schema>,
}

/// Moving.
impl<'a> Field<'a> {
    /// A field of a struct.
    pub fn get(self, name: &'a str) -> Self {
        debug_assert!(
            self.schema.is_none_or(|schema| !schema.is_struct() || schema.field(name).is_some()),
            "the schema has no field {name:?} in {:?}",
            self.path(),
        );
        self.key(name)
    }

    /// Several steps at once, as in `spec.template.spec`.
    pub fn at(self, path: &'a str) -> Self {
        path.split('.').fold(self, Self::get)
    }

    /// An entry of a map.
    pub fn key(mut self, key: &'a str) -> Self {
        self.schema = self.schema.and_then(|schema| schema_under(schema, key));
        if let Some(value) = self.value.get(key) {
            return self.with_value(value);
        }
        if let Some(free) = self.beyond.iter_mut().find(|name| name.is_empty()) {
            *free = key;
        }
        self.as_absent()
    }

    pub fn items(self) -> impl DoubleEndedIterator<Item = Self> + ExactSizeIterator + Clone {
        let items = self.value.as_array().map_or(&[][..], Vec::as_slice);
        let schema = self.schema.and_then(Schema::items);
        items.iter().map(move |item| Self { schema, ..self.with_value(item) })
    }

    pub fn entries(self) -> impl Iterator<Item = (&'a str, Self)> + Clone {
        let entries = self.value.as_object().into_iter().flatten();
        entries.map(move |(key, value)| {
            let schema = self.schema.and_then(|schema| schema_under(schema, key));
            (key.as_str(), Self { schema, ..self.with_value(value) })
        })
    }

    /// The field, unless it is absent.
    pub fn present(self) -> Option<Self> {
        self.is_set().then_some(self)
    }

    /// Lets the checks that follow pass on a zero value, for a field that is written even when unset.
    pub fn unless_zero(self) -> Self {
        if self.is_zero() { self.as_absent() } else { self }
    }

    fn with_value(self, value: &'a Value) -> Self {
        Self { value, anchor: value, ..self }
    }

    /// The same place, taken as absent.
    fn as_absent(self) -> Self {
        Self { value: &ABSENT, ..self }
    }
}

/// Reading. Like Go, the short forms give the zero value for an absent field.
impl<'a> Field<'a> {
    pub fn value(self) -> &'a Value {
        self.value
    }

    pub fn is_set(self) -> bool {
        !self.value.is_null()
    }

    pub fn has(self, name: &'a str) -> bool {
        self.get(name).is_set()
    }

    /// Absent, false, 0, or an empty string, list or object.
    pub fn is_zero(self) -> bool {
        match self.value {
            Value::Bool(truth) => !truth,
            Value::Number(number) => number.as_i64() == Some(0),
            _ => self.is_empty(),
        }
    }

    pub fn str(self) -> &'a str {
        self.value.as_str().unwrap_or_default()
    }

    pub fn as_str(self) -> Option<&'a str> {
        self.value.as_str()
    }

    pub fn strs(self) -> impl Iterator<Item = &'a str> + Clone {
        self.items().map(Self::str)
    }

    pub fn int(self) -> i64 {
        self.as_int().unwrap_or_default()
    }

    pub fn as_int(self) -> Option<i64> {
        self.value.as_i64()
    }

    pub fn is_true(self) -> bool {
        self.as_bool() == Some(true)
    }

    pub fn as_bool(self) -> Option<bool> {
        self.value.as_bool()
    }

    pub fn quantity(self) -> Option<Quantity> {
        self.as_str()?.parse().ok()
    }

    pub fn time(self) -> Option<Timestamp> {
        self.as_str()?.parse().ok()
    }

    /// Items of a list, entries of a map, or bytes of a string.
    pub fn len(self) -> usize {
        match self.value {
            Value::Array(items) => items.len(),
            Value::Object(entries) => entries.len(),
            _ => self.str().len(),
        }
    }

    pub fn is_empty(self) -> bool {
        self.len() == 0
    }
}

impl PartialEq for Field<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.value == other.value
    }
}
