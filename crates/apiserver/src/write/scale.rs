//! The `scale` subresource: a small view of an object, through which its replicas are written.

use flyball_api::{ApiError, FieldError, Problem, Resource, Scope};
use flyball_kinds::{Edit, Scale};
use flyball_schema::Schema;
use serde_json::{Value, json};

use super::input::check_identity;
use super::{Input, Intent, Write};
use crate::json::at;

const SCALE: Resource = Resource::new("autoscaling/v1", "Scale", "scales.autoscaling", Scope::Namespaced);

/// The `Scale` that shows `object`.
pub fn of(paths: &Scale, object: &Value) -> Value {
    let count = |path| at(object, path).as_i64().unwrap_or_default();
    let mut scale = json!({
        "apiVersion": SCALE.api_version, "kind": SCALE.kind,
        "spec": {}, "status": {"replicas": count(&paths.status_replicas)},
    });
    for field in ["name", "namespace", "uid", "resourceVersion", "creationTimestamp"] {
        scale.ensure("metadata").copy_from(&object["metadata"], field);
    }
    scale["spec"].set("replicas", Some(count(&paths.spec_replicas)).filter(|&replicas| replicas != 0));
    scale["status"].set("selector", Some(paths.selector_of(object)).filter(|selector| !selector.is_empty()));
    scale
}

/// Gives `object` the replicas that `scale` asks for.
pub fn set_replicas(paths: &Scale, object: &mut Value, scale: &Value) {
    let (holder, field) = replicas_path(paths);
    object.ensure(holder).set(field, scale["spec"]["replicas"].as_i64().unwrap_or_default());
}

fn replicas_path(paths: &Scale) -> (&str, &str) {
    paths.spec_replicas.rsplit_once('.').unwrap_or(("spec", "replicas"))
}

impl Write {
    /// What a write to its `Scale` makes of `old`.
    pub(super) fn rescale(
        &self,
        paths: &Scale,
        old: &Value,
        warnings: &mut Vec<String>,
    ) -> Result<Value, ApiError> {
        let kind = &SCALE;
        let schema =
            Schema::builtin(&kind.api_version, &kind.kind).ok_or_else(crate::registry::no_such_resource)?;
        let validation = self.options.field_validation;
        let input = Input { api_version: &kind.api_version, kind: &kind.kind, schema: &schema, validation };
        let mut scale = match &self.intent {
            Intent::Apply { config, .. } => self.configuration(&input, config, warnings)?,
            _ => self.edit(&input, Some(&of(paths, old)), warnings)?,
        };
        check_identity(&mut scale, &self.target.key)?;
        self.check_meant_for(&scale["metadata"], &old["metadata"])?;
        let replicas = &scale["spec"]["replicas"];
        if replicas.as_i64().is_some_and(i64::is_negative) {
            let error =
                FieldError::new("spec.replicas", Problem::Invalid, "must be greater than or equal to 0");
            return Err(ApiError::invalid(kind, &self.target.key.name, error.showing(replicas)));
        }

        if let Intent::Apply { force, .. } = self.intent {
            schema.check_configuration(&scale)?;
            let (holder, field) = replicas_path(paths);
            let mut config = json!({"apiVersion": old["apiVersion"], "kind": old["kind"]});
            config.ensure("metadata").copy_from(&old["metadata"], "name");
            config.ensure(holder).set(field, replicas.clone());
            return Ok(self.served.schema.apply(Some(old), &config, &self.writer(), force)?);
        }
        let mut object = old.clone();
        set_replicas(paths, &mut object, &scale);
        Ok(object)
    }
}
