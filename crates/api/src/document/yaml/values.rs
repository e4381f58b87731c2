//! From nodes to values: anchors and aliases, keys, and the merge key `<<`.

use std::collections::{HashMap, HashSet};

use serde_json::{Map, Value};

use crate::document::{ErrorKind, Path, RepeatedKey};

/// Anchors, aliases and merges may copy this many bytes, and `COPIES_PER_BYTE` more for each byte of text.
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

    pub fn define(&mut self, name: &'text str, value: &Value) -> Result<(), ErrorKind> {
        charge(value, &mut self.allowance)?;
        self.values.insert(name, value.clone());
        Ok(())
    }

    /// The value of an alias that stands at `path`.
    pub fn copy(&mut self, name: &str, path: Path) -> Result<Value, ErrorKind> {
        let unknown = "an alias needs an anchor that ends before it; quote the * if it is text";
        let value = self.values.get(name).ok_or_else(|| ErrorKind::malformed(unknown))?;
        path.check_depth(charge(value, &mut self.allowance)?)?;
        Ok(value.clone())
    }

    /// Counts the keys of a merged map as copies. Nested merges move each key again at every level.
    fn charge_merge(&mut self, map: &Map<String, Value>) -> Result<(), ErrorKind> {
        self.allowance = self.allowance.checked_sub(key_bytes(map)).ok_or(ErrorKind::TooManyAliases)?;
        Ok(())
    }
}

/// Takes the size of a copy of `value` from the allowance, and returns how many levels it has.
fn charge(value: &Value, allowance: &mut usize) -> Result<usize, ErrorKind> {
    let text_bytes = match value {
        Value::String(text) => text.len(),
        Value::Object(map) => key_bytes(map),
        _ => 0,
    };
    *allowance = allowance.checked_sub(size_of::<Value>() + text_bytes).ok_or(ErrorKind::TooManyAliases)?;
    let taller = |height: usize, child| Ok(height.max(1 + charge(child, allowance)?));
    match value {
        Value::Array(items) => items.iter().try_fold(1, taller),
        Value::Object(map) => map.values().try_fold(1, taller),
        _ => Ok(0),
    }
}

fn key_bytes(map: &Map<String, Value>) -> usize {
    map.keys().map(|key| size_of::<String>() + key.len()).sum()
}

pub struct Key {
    pub text: String,
    merges: bool,
}

impl Key {
    pub fn new(value: Value, is_plain: bool) -> Result<Self, ErrorKind> {
        let text = match value {
            Value::String(text) => text,
            Value::Bool(_) | Value::Number(_) => value.to_string(),
            Value::Null => return Err(ErrorKind::malformed("a key cannot be null; quote it if it is text")),
            _ => {
                let why = "a key cannot be a list or a map; is this a template that was not filled in?";
                return Err(ErrorKind::malformed(why));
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
        line: usize,
        path: Path,
        repeated: &mut Vec<RepeatedKey>,
        anchors: &mut Anchors,
    ) -> Result<(), ErrorKind> {
        if key.merges {
            return self.merge(value, anchors);
        }
        if self.merged.remove(&key.text) {
            self.map.remove(&key.text);
        }
        path.insert(&mut self.map, (key.text, value), Some(line), repeated)
    }

    /// Where two maps have the same key, the earlier wins.
    fn merge(&mut self, value: Value, anchors: &mut Anchors) -> Result<(), ErrorKind> {
        let sources = if let Value::Array(sources) = value { sources } else { vec![value] };
        for source in sources.into_iter().rev() {
            let Value::Object(map) = source else {
                return Err(ErrorKind::malformed("the merge key << takes a map or a list of maps"));
            };
            anchors.charge_merge(&map)?;
            self.merged.extend(map.keys().cloned());
            self.map.extend(map);
        }
        Ok(())
    }
}
