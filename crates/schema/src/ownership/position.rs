//! How a value divides into parts that can be owned, and what those parts are called.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use crate::schema::{Form, Node, Parts, Schema};

/// Anything deeper is owned as a whole, so that `managedFields` stays within the limit on nesting.
const MAX_LEVELS: u8 = 64;

/// The step to an item of a keyed list that has none of its keys.
pub const KEYLESS: &str = "k:{}";

/// A position in a schema.
#[derive(Clone, Copy)]
pub struct Position<'a> {
    node: &'a Node,
    levels_left: u8,
}

impl<'a> Position<'a> {
    pub fn root(schema: &'a Schema) -> Self {
        Self { node: schema.node(), levels_left: MAX_LEVELS }
    }

    pub fn field(self, name: &str) -> Self {
        Self { node: self.node.child(name), levels_left: self.levels_left.saturating_sub(1) }
    }

    pub fn item(self) -> Self {
        let levels_left =
            if matches!(self.node.parts, Parts::Set) { 0 } else { self.levels_left.saturating_sub(1) };
        Self { node: self.node.item(), levels_left }
    }

    pub fn declares(self, name: &str) -> bool {
        self.node.field(name).is_some()
    }

    pub fn is_builtin(self) -> bool {
        self.node.form != Form::Custom
    }

    /// Whether the schema names the fields here, unlike those of a map.
    pub fn is_struct(self) -> bool {
        !self.node.fields.is_empty()
    }

    /// The fields of `value`, if they are owned one by one.
    pub fn fields(self, value: &Value) -> Option<&Map<String, Value>> {
        value.as_object().filter(|_| self.levels_left > 0 && matches!(self.node.parts, Parts::Fields))
    }

    /// The items of `value`, if they are owned one by one.
    pub fn items(self, value: &Value) -> Option<&Vec<Value>> {
        value
            .as_array()
            .filter(|_| self.levels_left > 0 && matches!(self.node.parts, Parts::Set | Parts::Keyed(_)))
    }

    pub fn divides(self, value: &Value) -> bool {
        self.fields(value).is_some() || self.items(value).is_some()
    }

    /// The step from this list to one of its items. It is the same before and after the item is conformed,
    /// or else each apply would add the item anew. A missing key counts as its default.
    pub fn item_step(self, item: &Value) -> String {
        let node = self.node.item();
        let Parts::Keyed(keys) = &self.node.parts else { return format!("v:{}", node.conformed(item)) };
        let value = |key: &str| {
            let given = &item[key];
            let Some(field) = node.field(key) else { return Some(given.clone()).filter(|it| !it.is_null()) };
            if given.is_null() && field.tags.always && keys.len() == 1 {
                return None;
            }
            let custom_default = field.schema.node().default.as_ref().map(|default| &default.value);
            field.conformed(given).or_else(|| field.tags.default.as_ref().or(custom_default).cloned())
        };
        let keys: BTreeMap<&str, Value> =
            keys.iter().filter_map(|key| Some((key.as_str(), value(key)?))).collect();
        format!("k:{}", serde_json::to_string(&keys).expect("JSON values serialise"))
    }
}

pub fn field_step(name: &str) -> String {
    ["f:", name].concat()
}
