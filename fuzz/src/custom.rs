//! Custom kinds: schemas with their formats, patterns and rules, and JSONPath columns. The input is a line
//! with one version of a definition, a line with an object of that kind, then edits to the object.

use serde_json::{Value, json};

use super::{
    edits::{Edits, first_line},
    kind::{BUILTIN, Kind},
};

pub fn check(input: &[u8]) {
    let Some((version, rest)) = first_line(input) else { return };
    let Some((object, edits)) = first_line(rest) else { return };
    let Some(source) = define(version) else { return };
    let definition = flyball_kinds::custom(&source).pop().expect("its one version is served");
    let kind = Kind::custom(definition, &source["spec"]["versions"][0]["schema"]["openAPIV3Schema"]);
    kind.exercise(&object, &mut Edits::new(edits));
}

fn define(mut version: Value) -> Option<Value> {
    version["name"] = "v1".into();
    version["served"] = true.into();
    version["storage"] = true.into();
    let kind = BUILTIN.iter().find(|kind| kind.definition.resource.kind == "CustomResourceDefinition");
    kind.expect("it is built in").create(json!({
        "metadata": {"name": "things.example.com"},
        "spec": {
            "group": "example.com",
            "scope": "Cluster",
            "names": {"plural": "things", "kind": "Thing"},
            "versions": [version],
        },
    }))
}
