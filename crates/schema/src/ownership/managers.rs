//! The entries of `managedFields`.

use std::collections::HashMap;
use std::fmt;

use serde_json::{Map, Value, json};

use super::diff::Changes;
use super::field_set::FieldSet;
use super::{MANAGED_FIELDS, Writer};

/// Beyond this many managers that write without apply, the oldest are merged into one.
const MAX_UPDATERS: usize = 10;
const MERGED_UPDATERS: &str = "ancient-changes";

#[derive(Default)]
pub struct Managers(pub Vec<Entry>);

pub struct Entry {
    operation: Operation,
    pub manager: String,
    pub api_version: String,
    subresource: String,
    /// In RFC 3339 and UTC, so that it sorts as text.
    time: String,
    pub fields: FieldSet,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Operation {
    Apply,
    Update,
}

impl Managers {
    /// Reads what a client sent, unless that is absent or malformed.
    pub fn parse(entries: Value) -> Option<Self> {
        let Value::Array(entries) = entries else { return None };
        match entries.as_slice() {
            [Value::Object(only)] if only.is_empty() => Some(Self::default()),
            _ => entries.into_iter().map(Entry::parse).collect::<Option<_>>().map(Self),
        }
    }

    pub fn stored(entries: &Value) -> Self {
        Self::parse(entries.clone()).unwrap_or_default()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn record_update(&mut self, Changes { written, removed }: Changes, writer: &Writer) {
        self.disown(&removed);
        if !written.is_empty() {
            let mut own = self.take(Operation::Update, writer);
            self.disown(&written);
            own.fields.add(written);
            own.touch(writer);
            self.0.push(own);
        }
    }

    /// Takes out the writer's entry, or starts one.
    pub fn take(&mut self, operation: Operation, writer: &Writer) -> Entry {
        let subresource = writer.subresource.unwrap_or_default();
        let is_own = |entry: &Entry| {
            (entry.operation, &*entry.manager, &*entry.subresource)
                == (operation, writer.manager, subresource)
                && (operation == Operation::Apply || entry.api_version == writer.api_version)
        };
        match self.0.iter().position(is_own) {
            Some(position) => self.0.remove(position),
            None => Entry {
                operation,
                manager: writer.manager.to_owned(),
                api_version: writer.api_version.to_owned(),
                subresource: subresource.to_owned(),
                time: String::new(),
                fields: FieldSet::default(),
            },
        }
    }

    pub fn disown(&mut self, fields: &FieldSet) {
        self.0.iter_mut().for_each(|entry| entry.fields.subtract(fields));
    }

    pub fn store_in(mut self, object: &mut Value) {
        self.0.retain(|entry| !entry.fields.is_empty());
        self.merge_oldest_updaters();
        self.0.sort_by(|a, b| a.sort_key().cmp(&b.sort_key()));
        if !self.is_empty()
            && let Some(object) = object.as_object_mut()
            && let Value::Object(metadata) = object.entry("metadata").or_insert(json!({}))
        {
            metadata.insert(MANAGED_FIELDS.to_owned(), self.0.into_iter().map(Entry::into_json).collect());
        }
    }

    /// Entries of different versions are never merged.
    fn merge_oldest_updaters(&mut self) {
        let is_updater = |entry: &Entry| entry.operation == Operation::Update;
        let mut excess = self.0.iter().filter(|entry| is_updater(entry)).count().saturating_sub(MAX_UPDATERS);
        if excess == 0 {
            return;
        }
        let mut updaters: Vec<Entry> = self.0.extract_if(.., |entry| is_updater(entry)).collect();
        updaters.sort_by_cached_key(|entry| (entry.manager != MERGED_UPDATERS, entry.time.clone()));
        let mut oldest_of_version = HashMap::new();
        for entry in updaters {
            let position = *oldest_of_version.entry(entry.api_version.clone()).or_insert(self.0.len());
            match self.0.get_mut(position).filter(|_| excess > 0) {
                Some(oldest) => {
                    oldest.fields.add(entry.fields);
                    oldest.manager = MERGED_UPDATERS.to_owned();
                    oldest.subresource.clear();
                    oldest.time = entry.time;
                    excess -= 1;
                }
                None => self.0.push(entry),
            }
        }
    }
}

impl Entry {
    /// Notes that the writer has just changed something.
    pub fn touch(&mut self, writer: &Writer) {
        self.time = format!("{:.0}", writer.now);
        writer.api_version.clone_into(&mut self.api_version);
    }

    fn parse(entry: Value) -> Option<Self> {
        let Value::Object(mut entry) = entry else { return None };
        let fields = FieldSet::parse(entry.remove("fieldsV1").unwrap_or_default())?;
        let mut text = |name| match entry.remove(name) {
            Some(Value::String(text)) => text,
            _ => String::new(),
        };
        let operation = match text("operation").as_str() {
            "Apply" => Operation::Apply,
            "Update" => Operation::Update,
            _ => return None,
        };
        let api_version = text("apiVersion");
        (text("fieldsType") == "FieldsV1" && !api_version.is_empty()).then(|| Self {
            operation,
            manager: text("manager"),
            api_version,
            subresource: text("subresource"),
            time: text("time"),
            fields,
        })
    }

    fn into_json(self) -> Value {
        let operation = if self.operation == Operation::Apply { "Apply" } else { "Update" };
        let texts = [
            ("apiVersion", self.api_version),
            ("fieldsType", "FieldsV1".to_owned()),
            ("manager", self.manager),
            ("operation", operation.to_owned()),
            ("subresource", self.subresource),
            ("time", self.time),
        ];
        let mut entry = Map::new();
        entry.insert("fieldsV1".to_owned(), self.fields.into());
        entry.extend(
            texts
                .into_iter()
                .filter(|(_, text)| !text.is_empty())
                .map(|(name, text)| (name.into(), text.into())),
        );
        entry.into()
    }

    fn sort_key(&self) -> (Operation, [&str; 4]) {
        (self.operation, [&self.time, &self.manager, &self.api_version, &self.subresource])
    }
}

/// The manager as a conflict names it.
impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.manager)?;
        if !self.subresource.is_empty() {
            write!(f, " with subresource {:?}", self.subresource)?;
        }
        if self.operation == Operation::Update {
            write!(f, " using {}", self.api_version)?;
        }
        Ok(())
    }
}

/// Compares two lists of entries, whose order follows their times and so does not count either.
pub fn equal_but_for_times(a: &Value, b: &Value) -> bool {
    fn timeless(entries: &Value) -> Vec<([Option<&str>; 4], &Value)> {
        let identity = ["manager", "operation", "apiVersion", "subresource"];
        let entries = entries.as_array().into_iter().flatten();
        let mut entries: Vec<_> =
            entries.map(|entry| (identity.map(|name| entry[name].as_str()), &entry["fieldsV1"])).collect();
        entries.sort_by_key(|(identity, _)| *identity);
        entries
    }
    timeless(a) == timeless(b)
}
