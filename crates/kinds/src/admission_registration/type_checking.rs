//! Checks a policy's validations against the schemas of the kinds that it matches.
//!
//! The findings are only warnings. A policy is enforced on untyped objects, since it may match any kind.

use flyball_api::Resource;
use flyball_cel::Type;
use flyball_schema::Schema;
use itertools::Itertools;
use serde_json::{Value, json};

use super::{expressions::Compilation, program::Body};
use crate::{Field, cel_type};

pub struct CheckedKind<'a> {
    pub resource: &'a Resource,
    pub schema: &'a Schema,
    /// For a custom kind, its `openAPIV3Schema`.
    pub custom_schema: Option<&'a Value>,
}

impl CheckedKind<'_> {
    fn cel_type(&self) -> Type {
        match self.custom_schema {
            Some(open_api) => cel_type::of_custom(self.schema, open_api),
            None => cel_type::of_builtin(self.schema),
        }
    }
}

/// The `expressionWarnings` for a policy's `spec`. `params` is its `paramKind`, if that is served.
pub fn type_warnings(spec: Field, kinds: &[CheckedKind], params: Option<CheckedKind>) -> Vec<Value> {
    let params = params.map_or(Type::Dyn, |kind| kind.cel_type());
    let mut findings = Vec::new();
    for kind in kinds {
        let mut compilation = Compilation::new(kind.cel_type(), Some(params.clone()));
        Body::compile(spec, &mut compilation);
        let resource = kind.resource;
        let name = format!("{}/{}, Kind={}", resource.group(), resource.version(), resource.kind);
        findings
            .extend(compilation.failures.into_iter().map(|(it, why)| (it.path(), format!("{name}: {why}"))));
    }
    let findings = findings.into_iter().into_group_map();
    let sources =
        spec.get("validations").items().flat_map(|it| [it.get("expression"), it.get("messageExpression")]);
    let warnings = sources.map(Field::path).filter_map(|path| {
        let warning = findings.get(&path)?.join("\n");
        Some(json!({"fieldRef": path, "warning": warning}))
    });
    warnings.collect()
}
