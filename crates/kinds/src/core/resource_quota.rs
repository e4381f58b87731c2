//! ResourceQuotas.

use itertools::Itertools;
use serde_json::Value;

use super::resource_list;
use crate::pod_spec::resources::round_to_millis;
use crate::{Column, Field, Part, Rules};

const SCOPES: &[&str] = &[
    "BestEffort",
    "CrossNamespacePodAffinity",
    "NotBestEffort",
    "NotTerminating",
    "PriorityClass",
    "Terminating",
    "VolumeAttributesClass",
];
const COMPUTE: &[&str] = &["cpu", "memory", "limits.cpu", "limits.memory", "requests.cpu", "requests.memory"];

pub struct ResourceQuota;

impl Rules for ResourceQuota {
    fn set_defaults(&self, quota: &mut Value) {
        ["spec.hard", "status.hard", "status.used"].into_iter().for_each(|list| round_to_millis(quota, list));
    }

    fn validate(&self, quota: Field) {
        let spec = quota.get("spec");
        resource_list::validate_amounts(spec.get("hard").keys(resource_list::quota_name));
        validate_scopes(spec, spec.get("scopes").items());
        let expressions = spec.at("scopeSelector.matchExpressions").items();
        validate_scopes(spec, expressions.clone().map(|expression| expression.get("scopeName")));
        for expression in expressions {
            let (operator, values) = (expression.get("operator"), expression.get("values"));
            let has_values =
                matches!(expression.get("scopeName").str(), "PriorityClass" | "VolumeAttributesClass");
            operator.must(has_values || operator.str() == "Exists", "must be 'Exists' for this scope");
            match operator.one_of(&["DoesNotExist", "Exists", "In", "NotIn"]).str() {
                "In" | "NotIn" => values.required(),
                _ => values
                    .must(values.is_empty(), "must be empty when `operator` is 'Exists' or 'DoesNotExist'"),
            };
        }
    }

    fn validate_update(&self, new: Field, old: Field, _part: Part) {
        let scopes =
            |quota: Field| quota.at("spec.scopes").strs().map(str::to_owned).sorted().dedup().collect_vec();
        if scopes(new) != scopes(old) {
            new.at("spec.scopes").invalid("field is immutable");
        }
    }

    fn validate_status(&self, new: Field, _old: Field) {
        for list in ["status.hard", "status.used"] {
            resource_list::validate_amounts(new.at(list).keys(resource_list::quota_name));
        }
    }

    fn warn(&self, quota: Field) {
        let hard = quota.at("spec.hard");
        for (requested, limited) in [
            ("requests.cpu", "limits.cpu"),
            ("requests.memory", "limits.memory"),
            ("requests.ephemeral-storage", "limits.ephemeral-storage"),
        ] {
            let (request, limit) = (hard.key(requested), hard.key(limited));
            if limit.is_set() && request.quantity() > limit.quantity() {
                request.warn(format_args!(
                    "{} should be less than {limited} ({})",
                    request.str(),
                    limit.str()
                ));
            }
        }
    }

    fn columns(&self) -> Vec<Column> {
        let usage = |name, of_limits: bool| {
            Column::text(name, move |quota| {
                let used = |name| quota.at("status.used").key(name).as_str().unwrap_or("0");
                let hard = quota
                    .at("status.hard")
                    .entries()
                    .filter(|(name, _)| name.starts_with("limits.") == of_limits);
                hard.map(|(name, hard)| format!("{name}: {}/{}", used(name), hard.str())).join(", ")
            })
        };
        vec![usage("Request", false), usage("Limit", true), Column::age()]
    }

    fn returns_deleted_object(&self) -> bool {
        true
    }
}

fn validate_scopes<'a>(spec: Field, scopes: impl Iterator<Item = Field<'a>> + Clone) {
    let plain: Vec<_> =
        spec.get("hard").entries().map(|(name, _)| name).filter(|name| !name.contains('/')).collect();
    let distinct: Vec<_> = scopes
        .map(|scope| scope.one_of(SCOPES))
        .filter(|scope| scope.is_set())
        .unique_by(|scope| scope.str())
        .collect();
    for scope in &distinct {
        let can_track = |name: &&str| match scope.str() {
            "BestEffort" => *name == "pods",
            "VolumeAttributesClass" => matches!(*name, "persistentvolumeclaims" | "requests.storage"),
            _ => *name == "pods" || COMPUTE.contains(name),
        };
        let has_opposite = distinct.iter().any(|other| scope.str().strip_prefix("Not") == Some(other.str()));
        scope
            .must(plain.iter().all(can_track), "unsupported scope applied to resource")
            .must(!has_opposite, "conflicting scopes");
    }
}
