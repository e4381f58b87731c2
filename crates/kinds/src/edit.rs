//! Changing an object in place, as defaults do.
//!
//! Nothing here panics or creates a parent by accident: an edit of something that is not an object
//! does nothing.

use serde_json::{Map, Value};

pub trait Edit {
    /// Sets a field that is absent. For what Go holds by pointer, where zero is a choice.
    fn or_insert(&mut self, name: &str, default: impl Into<Value>) -> &mut Self;

    /// Sets a field that is absent, 0 or an empty string.
    fn or_replace_zero(&mut self, name: &str, default: impl Into<Value>) -> &mut Self;

    /// Sets a field; null removes it.
    fn set(&mut self, name: &str, value: impl Into<Value>) -> &mut Self;

    /// Removes the field at a path such as `spec.paused`.
    fn unset(&mut self, path: &str) -> Option<Value>;

    /// Makes a field what it is in `other`, even if that is absent.
    fn copy_from(&mut self, other: &Value, name: &str) -> &mut Self;

    /// The value at a path such as `spec.template`, unless it is absent.
    fn at_mut(&mut self, path: &str) -> Option<&mut Value>;

    /// The object at a path, which is made if it is absent.
    fn ensure(&mut self, path: &str) -> &mut Value;

    /// The items of the list, or the values of the map, at a path.
    fn each_mut(&mut self, path: &str) -> impl Iterator<Item = &mut Value>;
}

impl Edit for Value {
    fn or_insert(&mut self, name: &str, default: impl Into<Value>) -> &mut Self {
        if self[name].is_null() { self.set(name, default) } else { self }
    }

    fn or_replace_zero(&mut self, name: &str, default: impl Into<Value>) -> &mut Self {
        let value = &self[name];
        if value.is_null() || value == "" || value == 0 { self.set(name, default) } else { self }
    }

    fn set(&mut self, name: &str, value: impl Into<Value>) -> &mut Self {
        match (self.as_object_mut(), value.into()) {
            (Some(fields), Value::Null) => fields.remove(name),
            (Some(fields), value) => fields.insert(name.into(), value),
            (None, _) => None,
        };
        self
    }

    fn unset(&mut self, path: &str) -> Option<Value> {
        match path.split_once('.') {
            Some((name, rest)) => self.get_mut(name)?.unset(rest),
            None => self.as_object_mut()?.remove(path),
        }
    }

    fn copy_from(&mut self, other: &Value, name: &str) -> &mut Self {
        if self[name] == other[name] { self } else { self.set(name, other[name].clone()) }
    }

    fn at_mut(&mut self, path: &str) -> Option<&mut Value> {
        path.split('.').try_fold(self, |value, name| value.get_mut(name)).filter(|value| !value.is_null())
    }

    fn ensure(&mut self, path: &str) -> &mut Value {
        fn as_object(value: &mut Value) -> &mut Value {
            if !value.is_object() {
                *value = Map::new().into();
            }
            value
        }
        path.split('.').fold(as_object(self), |value, name| as_object(&mut value[name]))
    }

    fn each_mut(&mut self, path: &str) -> impl Iterator<Item = &mut Value> {
        let (items, entries) = match self.at_mut(path) {
            Some(Value::Array(items)) => (Some(items), None),
            Some(Value::Object(entries)) => (None, Some(entries)),
            _ => (None, None),
        };
        items.into_iter().flatten().chain(entries.into_iter().flat_map(Map::values_mut))
    }
}
