//! ValidatingAdmissionPolicyBinding.

use flyball_api::names;
use serde_json::Value;

use super::matching;
use crate::{Column, Edit, Field, Rules};

pub struct Binding;

impl Rules for Binding {
    fn set_defaults(&self, binding: &mut Value) {
        binding.at_mut("spec.matchResources").into_iter().for_each(matching::set_defaults);
    }

    fn validate(&self, binding: Field) {
        let spec = binding.get("spec");
        spec.get("policyName").required().format(names::dns_subdomain);
        spec.get("paramRef").present().into_iter().for_each(validate_param_ref);
        matching::validate_match_resources(spec.get("matchResources"));

        let actions = spec.get("validationActions").required().unique_by(Field::str);
        actions.items().for_each(|action| _ = action.one_of(&["Audit", "Deny", "Warn"]));
        let has = |wanted| actions.strs().any(|action| action == wanted);
        actions
            .must(!(has("Deny") && has("Warn")), "may not have both Deny and Warn, which say the same twice");
    }

    fn columns(&self) -> Vec<Column> {
        vec![
            Column::text_at("PolicyName", "spec.policyName", ""),
            Column::text("ParamRef", |binding| describe(binding.at("spec.paramRef"))),
            Column::age(),
        ]
    }

    fn counts_generations(&self) -> bool {
        true
    }

    fn allows_unconditional_update(&self) -> bool {
        false
    }
}

fn validate_param_ref(reference: Field) {
    let (name, selector) = (reference.get("name").unless_zero(), reference.get("selector"));
    name.format(names::path_segment);
    selector.label_selector();
    match (name.is_set(), selector.is_set()) {
        (true, true) => {
            [name, selector].iter().for_each(|it| it.forbid("name and selector exclude each other"))
        }
        (false, false) => reference.missing("must have a name or a selector"),
        _ => {}
    }
    reference.get("parameterNotFoundAction").required().one_of(&["Allow", "Deny"]);
}

fn describe(reference: Field) -> String {
    match (
        reference.get("selector").selector(),
        reference.get("namespace").str(),
        reference.get("name").str(),
    ) {
        (Some(selector), ..) => selector.to_string(),
        (None, _, "") => "<unset>".into(),
        (None, "", name) => format!("*/{name}"),
        (None, namespace, name) => format!("{namespace}/{name}"),
    }
}
