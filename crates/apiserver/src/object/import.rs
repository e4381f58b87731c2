//! Turns what a client has read from one cluster back into entries of a store, for a copy of that cluster.

use std::collections::BTreeMap;

use flyball_api::{ObjectKey, Resource, Revision};
use flyball_store::Entry;
use serde_json::value::RawValue;

use super::{IN_MEMORY, stored::FORMAT};
use crate::layout;

/// An object's compact JSON, cut at its fields. Their values are never parsed, and nothing judges them.
pub struct Import<'a> {
    pub metadata: BTreeMap<String, &'a RawValue>,
    rest: BTreeMap<String, &'a RawValue>,
}

impl<'a> Import<'a> {
    pub fn parse(json: &'a str) -> serde_json::Result<Self> {
        let mut rest: BTreeMap<String, &RawValue> = serde_json::from_str(json)?;
        let metadata = serde_json::from_str(rest.remove("metadata").unwrap_or(RawValue::NULL).get())?;
        rest.retain(|field, _| field != "apiVersion" && field != "kind");
        Ok(Self { metadata, rest })
    }

    /// `resource` is the version in which the object was read.
    pub fn into_entry(mut self, resource: &Resource, key: &ObjectKey, revision: Revision) -> Entry {
        self.metadata.remove("resourceVersion");
        let managed = self.metadata.remove("managedFields").map_or("", RawValue::get);
        let [metadata, rest] =
            [&self.metadata, &self.rest].map(|fields| serde_json::to_string(fields).expect(IN_MEMORY));
        let value = format!("{FORMAT} 0 {}\n{metadata}\n{managed}\n{rest}", resource.api_version);
        Entry { key: layout::object(&resource.id, key), value: value.into(), revision: revision.0 }
    }
}

#[cfg(test)]
mod tests {
    use flyball_api::{Kind, kinds::ConfigMap};
    use jiff::Timestamp;
    use serde_json::json;

    use super::*;
    use crate::Stored;

    #[test]
    fn an_import_is_stored_as_a_write_would_be() {
        let metadata = json!({"name": "a", "resourceVersion": "7", "managedFields": [{"manager": "m"}]});
        let object =
            json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"k": "\n"}});
        let (json, key) = (object.to_string(), ObjectKey::new("shop", "a"));
        let entry = Import::parse(&json).unwrap().into_entry(ConfigMap::resource(), &key, Revision(7));
        assert_eq!(entry.value, Stored::encode(&object, "v1", Timestamp::UNIX_EPOCH));
    }
}
