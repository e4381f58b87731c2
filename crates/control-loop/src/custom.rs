//! Kinds that a user defines, and the CustomResourceDefinitions that tell the API server of them.

mod schema;

use flyball_api::{Kind, Resource};
use serde_json::{Value, json};

pub use self::schema::structural;

/// A kind that is served once its [`definition`](Self::definition) has been applied.
/// [The derive](macro@crate::CustomKind) implements it.
pub trait CustomKind: Kind {
    /// The CustomResourceDefinition, as JSON.
    fn definition() -> Value;
}

/// What the derive has gathered about a kind.
#[doc(hidden)]
pub struct Definition {
    pub resource: &'static Resource,
    pub spec: Value,
    pub status: Option<Value>,
    pub short_names: &'static [&'static str],
    pub categories: &'static [&'static str],
    pub scale: Option<Scale>,
    pub columns: &'static [Column],
}

#[doc(hidden)]
pub struct Scale {
    pub spec: &'static str,
    pub status: &'static str,
    pub selector: Option<&'static str>,
}

#[doc(hidden)]
pub struct Column {
    pub name: &'static str,
    pub path: &'static str,
    pub is_wide: bool,
}

impl Definition {
    pub fn into_json(self) -> Value {
        let resource = self.resource;
        let mut names = json!({
            "kind": resource.kind, "singular": resource.kind.to_lowercase(), "plural": resource.id.plural(),
        });
        for (field, list) in [("shortNames", self.short_names), ("categories", self.categories)] {
            if !list.is_empty() {
                names[field] = json!(list);
            }
        }
        json!({
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": resource.id.as_str()},
            "spec": {
                "group": resource.group(),
                "names": names,
                "scope": if resource.is_namespaced() { "Namespaced" } else { "Cluster" },
                "versions": [self.version()],
            },
        })
    }

    fn version(self) -> Value {
        let mut version = json!({"name": self.resource.version(), "served": true, "storage": true});
        let mut root = json!({"type": "object", "properties": {"spec": self.spec}});
        let spec = &mut root["properties"]["spec"];
        if spec.get("required").is_some() {
            root["required"] = json!(["spec"]);
        } else {
            // So that the defaults of its fields apply to an object without one.
            spec["default"] = json!({});
        }
        if let Some(status) = self.status {
            root["properties"]["status"] = status;
            version["subresources"]["status"] = json!({});
        }
        if let Some(Scale { spec, status, selector }) = self.scale {
            version["subresources"]["scale"] =
                json!({"specReplicasPath": spec, "statusReplicasPath": status});
            if let Some(selector) = selector {
                version["subresources"]["scale"]["labelSelectorPath"] = selector.into();
            }
        }
        if !self.columns.is_empty() {
            // The server adds an age only to a kind that has no column of its own.
            let age = (!self.columns.iter().any(|column| column.name == AGE.name)).then_some(&AGE);
            version["additionalPrinterColumns"] =
                self.columns.iter().chain(age).map(|column| column.to_json(&root)).collect();
        }
        version["schema"]["openAPIV3Schema"] = root;
        version
    }
}

const AGE: Column = Column { name: "Age", path: ".metadata.creationTimestamp", is_wide: false };

impl Column {
    fn to_json(&self, root: &Value) -> Value {
        let mut column = json!({"name": self.name, "jsonPath": self.path, "type": self.type_in(root)});
        if self.is_wide {
            column["priority"] = 1.into();
        }
        column
    }

    fn type_in<'a>(&self, root: &'a Value) -> &'a str {
        // Past an index or a filter, such as `[?(@.type=="Ready")]`, the path goes on in the list's items.
        let mut field = root;
        for (position, segment) in self.path.split(']').enumerate() {
            let start = if position == 0 { field } else { &field["items"] };
            let names = segment.split('[').take(1).flat_map(|names| names.split('.').skip(1));
            field = names.fold(start, |object, name| &object["properties"][name]);
        }
        match field["type"].as_str() {
            Some(plain @ ("integer" | "number" | "boolean")) => plain,
            _ if field["format"] == "date-time" || self.path == AGE.path => "date",
            _ => "string",
        }
    }
}

#[cfg(test)]
mod tests {
    use flyball_api::{Conditions, Object};
    use schemars::JsonSchema;
    use serde::{Deserialize, Serialize};

    use super::*;
    use crate::{CustomKind, Verb, Write};

    #[derive(CustomKind, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
    #[kind(group = "example.com", version = "v2", cluster_wide, status = QuarryStatus, category = "all")]
    #[kind(column(name = "Depth", path = ".spec.depth", wide))]
    #[kind(column(name = "Since", path = r#".status.conditions[?(@.type=="Open")].lastTransitionTime"#))]
    struct QuarrySpec {
        depth: Option<i32>,
    }

    #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
    struct QuarryStatus {
        depth: i32,
        conditions: Conditions,
    }

    #[test]
    fn a_definition_has_names_and_typed_columns() {
        let spec = &Quarry::definition()["spec"];
        let names =
            json!({"kind": "Quarry", "singular": "quarry", "plural": "quarries", "categories": ["all"]});
        assert_eq!((&spec["names"], &spec["scope"]), (&names, &json!("Cluster")));
        let columns = spec["versions"][0]["additionalPrinterColumns"].as_array().unwrap();
        let types: Vec<_> = columns.iter().map(|column| &column["type"]).collect();
        assert_eq!((json!(types), &columns[0]["priority"]), (json!(["integer", "date", "date"]), &json!(1)));
    }

    #[test]
    fn the_first_status_is_written_whole() {
        let quarry = Quarry::new("pit", QuarrySpec::default());
        assert_eq!(
            (quarry.meta().name.as_str(), &quarry.encode()["apiVersion"]),
            ("pit", &json!("example.com/v2"))
        );
        let write = Write::update_status(&quarry, |quarry| quarry.status.depth = 3).unwrap();
        let Verb::Patch(patch) = write.verb else { panic!("expected a patch") };
        assert_eq!(patch["status"], json!({"depth": 3, "conditions": []}));
    }
}
