//! From nodes to values: anchors and aliases, keys, and the merge key `<<`.

use std::collections::{HashMap, HashSet};

use serde_json::{Map, Value};

use crate::document::{Fault, Place, RepeatedKey};

/// Anchors and aliases may copy this many bytes, and `COPIES_PER_BYTE` more for each byte of text.
const COPY_ALLOWANCE: usize = 8 << 20;
const COPIES_PER_BYTE: usize = 4;

pub struct Anchors<'text> {
    values: HashMap<&'text str, Value>,
    /// How many more bytes may be copied.
    allowance: usize,
}

impl<'text> Anchors<'text> {
    pub fn new(text: &str) -> Self {
        let allowance = text.len().saturating_mul(COPIES_PER_BYTE).saturating_add(COPY_ALLOWANCE);
        Self { values: HashMap::new(), allowance }
    }

    pub fn clear(&mut self) {
        self.values = HashMap::new();
    }

    pub fn define(&mut self, name: &'text str, value: &Value) -> Result<(), Fault> {
        charge(value, &mut self.allowance)?;
        self.values.insert(name, value.clone());
        Ok(())
    }

    /// The value of an alias that stands at `place`.
    pub fn copy(&mut self, name: &str, place: Place) -> Result<Value, Fault> {
        let unknown = "an alias needs an anchor that ends before it; quote the * if it is text";
        let value = self.values.get(name).ok_or_else(|| Fault::malformed(unknown))?;
        place.admit(charge(value, &mut self.allowance)?)?;
        Ok(value.clone())
    }
}

/// Takes the size of a copy of `value` from the allowance, and returns how many levels it has.
fn charge(value: &Value, allowance: &mut usize) -> Result<usize, Fault> {
    let text_bytes = match value {
        Value::String(text) => text.len(),
        Value::Object(map) => map.keys().map(|key| size_of::<String>() + key.len()).sum(),
        _ => 0,
    };
    *allowance = allowance.checked_sub(size_of::<Value>() + text_bytes).ok_or(Fault::TooManyAliases)?;
    let taller = |height: usize, child| Ok(height.max(1 + charge(child, allowance)?));
    match value {
        Value::Array(items) => items.iter().try_fold(1, taller),
        Value::Object(map) => map.values().try_fold(1, taller),
        _ => Ok(0),
    }
}

pub struct Key {
    pub text: String,
    merges: bool,
}

impl Key {
    pub fn new(value: Value, is_plain: bool) -> Result<Self, Fault> {
        let text = match value {
            Value::String(text) => text,
            Value::Bool(_) | Value::Number(_) => value.to_string(),
            Value::Null => return Err(Fault::malformed("a key cannot be null; quote it if it is text")),
            _ => {
                let why = "a key cannot be a list or a map; is this a template that was not filled in?";
                return Err(Fault::malformed(why));
            }
        };
        Ok(Self { merges: is_plain && text == "<<", text })
    }
}

/// A map under construction.
#[derive(Default)]
pub struct Entries {
    pub map: Map<String, Value>,
    /// The keys that `<<` brought in, which may be given again.
    merged: HashSet<String>,
}

impl Entries {
    pub fn insert(
        &mut self,
        (key, value): (Key, Value),
        place: Place,
        repeated: &mut Vec<RepeatedKey>,
    ) -> Result<(), Fault> {
        if key.merges {
            return self.merge(value);
        }
        if self.merged.remove(&key.text) {
            self.map.remove(&key.text);
        }
        place.insert(&mut self.map, (key.text, value), repeated)
    }

    /// The earlier of two maps has the last word.
    fn merge(&mut self, value: Value) -> Result<(), Fault> {
        let sources = if let Value::Array(sources) = value { sources } else { vec![value] };
        for source in sources.into_iter().rev() {
            let Value::Object(map) = source else {
                return Err(Fault::malformed("the merge key << takes a map or a list of maps"));
            };
            self.merged.extend(map.keys().cloned());
            self.map.extend(map);
        }
        Ok(())
    }
}
