//! The `scale` subresource: an object's replicas, as a `Scale`.

use flyball_api::{FieldError, Problem, Resource, Scope};
use flyball_kinds::{Edit, Scale};
use serde_json::{Value, json};

use super::Projection;
use crate::json::at;

static SCALE: Resource = Resource::new("autoscaling/v1", "Scale", "scales.autoscaling", Scope::Namespaced);

impl Projection for Scale {
    fn resource(&self) -> &Resource {
        &SCALE
    }

    fn read(&self, object: &Value) -> Value {
        let count = |path| at(object, path).as_i64().unwrap_or_default();
        let mut scale = json!({
            "apiVersion": SCALE.api_version, "kind": SCALE.kind,
            "spec": {}, "status": {"replicas": count(&self.status_replicas)},
        });
        for field in ["name", "namespace", "uid", "resourceVersion", "creationTimestamp"] {
            scale.ensure("metadata").copy_from(&object["metadata"], field);
        }
        scale["spec"].set("replicas", Some(count(&self.spec_replicas)).filter(|&replicas| replicas != 0));
        scale["status"]
            .set("selector", Some(self.selector_of(object)).filter(|selector| !selector.is_empty()));
        scale
    }

    fn validate(&self, scale: &Value) -> Result<(), FieldError> {
        let replicas = &scale["spec"]["replicas"];
        if replicas.as_i64().is_some_and(i64::is_negative) {
            let error =
                FieldError::new("spec.replicas", Problem::Invalid, "must be greater than or equal to 0");
            return Err(error.showing(replicas));
        }
        Ok(())
    }

    fn write(&self, scale: &Value, object: &mut Value) {
        set_replicas(self, object, scale["spec"]["replicas"].as_i64().unwrap_or_default().into());
    }

    fn configure(&self, scale: &Value, configuration: &mut Value) {
        set_replicas(self, configuration, scale["spec"]["replicas"].clone());
    }
}

fn set_replicas(paths: &Scale, object: &mut Value, replicas: Value) {
    let (parent, field) = paths.spec_replicas.rsplit_once('.').unwrap_or(("spec", "replicas"));
    object.ensure(parent).set(field, replicas);
}
