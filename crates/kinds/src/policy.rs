//! PodDisruptionBudgets.

use flyball_api::{Resource, Scope::Namespaced, names};
use serde_json::{Value, json};

use crate::{Column, Definition, Field, Format, Rules, cells};

const COUNTS: [&str; 4] = ["disruptionsAllowed", "currentHealthy", "desiredHealthy", "expectedPods"];

pub fn definitions() -> Vec<Definition> {
    let resource =
        Resource::new("policy/v1", "PodDisruptionBudget", "poddisruptionbudgets.policy", Namespaced);
    vec![Definition::new(resource, Budget).short_name("pdb").with_status()]
}

struct Budget;

impl Rules for Budget {
    fn initial_status(&self, _budget: Field) -> Value {
        COUNTS.into_iter().map(|count| (count, json!(0))).collect()
    }

    fn name_format(&self) -> Format {
        names::path_segment
    }

    fn validate(&self, budget: Field) {
        let spec = budget.get("spec");
        spec.must(
            !(spec.has("minAvailable") && spec.has("maxUnavailable")),
            "minAvailable and maxUnavailable cannot be both set",
        );
        spec.get("minAvailable").int_or_percent().at_most_100_percent();
        spec.get("maxUnavailable").int_or_percent().at_most_100_percent();
        spec.get("selector").label_selector();
        spec.get("unhealthyPodEvictionPolicy").one_of(&["AlwaysAllow", "IfHealthyBudget"]);
    }

    fn validate_status(&self, new: Field, _old: Field) {
        COUNTS.into_iter().for_each(|count| _ = new.get("status").get(count).non_negative());
        new.at("status.disruptedPods").entries().for_each(|(_, time)| _ = time.required());
        for condition in new.at("status.conditions").unique("type").items() {
            condition.get("type").format(names::qualified_name);
            condition.get("status").one_of(&["False", "True", "Unknown"]);
            condition.get("observedGeneration").non_negative();
            condition.get("lastTransitionTime").required();
            condition.get("reason").required().max_bytes(1024);
            condition.get("message").max_bytes(32 << 10);
        }
    }

    fn columns(&self) -> Vec<Column> {
        let bound = |name, path: &'static str| {
            Column::text(name, move |budget| cells::scalar(budget.at(path), "N/A"))
        };
        vec![
            bound("Min Available", "spec.minAvailable"),
            bound("Max Unavailable", "spec.maxUnavailable"),
            Column::integer_at("Allowed Disruptions", "status.disruptionsAllowed"),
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

#[cfg(test)]
mod tests {
    use crate::testing::{assert_invalid_fields, row, stored};

    #[test]
    fn a_budget_has_one_bound() {
        let budget = "{apiVersion: policy/v1, kind: PodDisruptionBudget, spec: {minAvailable: 50%}}";
        assert_eq!(row(&stored(budget)), "one | 50% | N/A | 0 | 60m");
        assert_invalid_fields(
            budget,
            &[("spec: {maxUnavailable: 1}", "spec"), ("spec: {minAvailable: '1'}", "spec.minAvailable")],
            &[("status: {disruptionsAllowed: -1}", "status.disruptionsAllowed")],
        );
    }
}
