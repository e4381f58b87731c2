//! Drives a kind as the API server does, for table tests.

use serde_json::Value;

use crate::{Definition, builtin};

pub fn definition_of(object: &Value) -> Definition {
    let serves = |definition: &Definition| {
        object["apiVersion"] == *definition.resource.api_version
            && object["kind"] == *definition.resource.kind
    };
    builtin().into_iter().find(serves).expect("the kind is built in")
}

#[test]
fn every_definition_is_found_by_its_kind() {
    for Definition { resource, .. } in builtin() {
        let object = serde_json::json!({"apiVersion": resource.api_version, "kind": resource.kind});
        assert_eq!(definition_of(&object).resource, resource);
    }
}
