//! Adding an aggregated server's document to ours.
//!
//! Go's clients refuse a whole document for one bad part, so a part that they might refuse is left out altogether.

use serde_json::{Map, Value};

use super::{KINDS, convert_schema};

const TYPES: [&str; 6] = ["array", "boolean", "integer", "number", "object", "string"];
/// Each reference to a shared parameter becomes a copy of it.
const MAX_COPIED_BYTES: usize = 16 << 20;

/// Takes the paths of one group and version from `part`, with the types that they use. A type that `whole` has stays.
pub fn merge(whole: &mut Value, api_version: &str, part: &Value) {
    let group = api_version.split('/').next().unwrap_or_default();
    let mut import =
        Import { whole, part, group, definitions: Map::new(), needed: Vec::new(), copied_bytes: 0 };
    let Some(paths) = import.paths_below(&format!("/apis/{api_version}/")) else { return };
    for (section, entries) in [("definitions", import.definitions), ("paths", paths)] {
        entries.into_iter().for_each(|(name, entry)| whole[section][name] = entry);
    }
}

/// Its methods return nothing once they find a fault.
struct Import<'a> {
    whole: &'a Value,
    part: &'a Value,
    group: &'a str,
    definitions: Map<String, Value>,
    /// The names of types that something has referred to.
    needed: Vec<String>,
    copied_bytes: usize,
}

impl Import<'_> {
    fn paths_below(&mut self, prefix: &str) -> Option<Map<String, Value>> {
        let paths = self.part["paths"].as_object()?.iter().filter(|(name, _)| name.starts_with(prefix));
        let mut paths: Map<_, _> = paths.map(|(name, path)| (name.clone(), path.clone())).collect();
        paths.values_mut().try_for_each(|path| self.follow_references(path))?;
        while let Some(name) = self.needed.pop() {
            if self.whole["definitions"][&name].is_null() && !self.definitions.contains_key(&name) {
                let definition = self.definition(&name)?;
                self.definitions.insert(name, definition);
            }
        }
        Some(paths)
    }

    fn definition(&mut self, name: &str) -> Option<Value> {
        let mut definition = self.part["definitions"][name].clone();
        convert_schema(&mut definition);
        self.check_schema(&definition)?;
        // It must not pass for one of another group's kinds.
        if let Some(Value::Array(kinds)) = definition.get_mut(KINDS) {
            kinds.retain(|kind| kind["group"] == self.group);
        }
        Some(definition)
    }

    fn check_schema(&mut self, schema: &Value) -> Option<()> {
        let schema = schema.as_object()?;
        schema.get("$ref").into_iter().try_for_each(|reference| self.need(reference))?;
        schema.get("type").is_none_or(|type_| TYPES.iter().any(|known| type_ == known)).then_some(())?;
        let properties =
            schema.get("properties").and_then(Value::as_object).into_iter().flat_map(Map::values);
        let entries = schema.get("additionalProperties").filter(|entry| !entry.is_boolean());
        properties.chain(schema.get("items")).chain(entries).try_for_each(|part| self.check_schema(part))
    }

    fn follow_references(&mut self, value: &mut Value) -> Option<()> {
        if let Some(name) =
            value["$ref"].as_str().and_then(|reference| reference.strip_prefix("#/parameters/"))
        {
            *value = self.part["parameters"].get(name).filter(|it| it["$ref"].is_null())?.clone();
            self.copied_bytes += value.to_string().len();
            (self.copied_bytes <= MAX_COPIED_BYTES).then_some(())?;
        }
        match value {
            Value::Object(fields) => fields.iter_mut().try_for_each(|(name, field)| match name.as_str() {
                "$ref" => self.need(field),
                _ => self.follow_references(field),
            }),
            Value::Array(items) => items.iter_mut().try_for_each(|item| self.follow_references(item)),
            _ => Some(()),
        }
    }

    fn need(&mut self, reference: &Value) -> Option<()> {
        self.needed.push(reference.as_str()?.strip_prefix("#/definitions/")?.into());
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_sound_part_is_taken_and_only_what_its_own_paths_use() {
        let ours = json!({"paths": {}, "definitions": {"Meta": {"type": "object"}}});
        let merged = |field: Value, uses: usize| {
            let kinds = json!([{"group": "a.io", "kind": "Thing"}, {"group": "", "kind": "Pod"}]);
            let path = json!({"parameters": vec![json!({"$ref": "#/parameters/body"}); uses]});
            let part = json!({
                "paths": {"/apis/a.io/v1/things": path, "/api/v1/pods": {}},
                "parameters": {"body": {"description": "x".repeat(1 << 20), "schema": {"$ref": "#/definitions/Thing"}}},
                "definitions": {"Thing": {"properties": {"field": field}, KINDS: kinds}, "Meta": {}, "Unused": 7},
            });
            let mut whole = ours.clone();
            merge(&mut whole, "a.io/v1", &part);
            whole
        };
        let meta = json!({"$ref": "#/definitions/Meta"});
        let sound = merged(meta.clone(), 1);
        let thing = json!({"properties": {"field": meta}, KINDS: [{"group": "a.io", "kind": "Thing"}]});
        assert_eq!(sound["definitions"], json!({"Meta": {"type": "object"}, "Thing": thing}));
        assert_eq!(sound["paths"].as_object().unwrap().len(), 1);
        for (field, uses) in
            [(json!({"$ref": "#/definitions/Absent"}), 1), (json!({"type": "odd"}), 1), (meta, 20)]
        {
            assert!(merged(field, uses) == ours);
        }
    }
}
