//! Where a pod may run: selectors, affinity, tolerations, spreading and gates.

use std::collections::{HashMap, HashSet};

use flyball_api::names;

use crate::Field;

pub const POD_AFFINITIES: [&str; 2] = ["affinity.podAffinity", "affinity.podAntiAffinity"];
pub const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
pub const PREFERRED: &str = "preferredDuringSchedulingIgnoredDuringExecution";

pub fn validate(spec: Field) {
    spec.get("nodeSelector").labels();
    spec.get("preemptionPolicy").one_of(&["PreemptLowerPriority", "Never"]);
    for gate in spec.get("schedulingGates").unique("name").items() {
        gate.get("name").format(names::qualified_name);
    }
    validate_node_affinity(spec.at("affinity.nodeAffinity"));
    pod_affinity_terms(spec).for_each(validate_pod_affinity_term);
    for weighted in POD_AFFINITIES.into_iter().flat_map(|path| spec.at(path).get(PREFERRED).items()) {
        weighted.get("weight").in_range(1..=100);
    }
    validate_spread(spec.get("topologySpreadConstraints"));
    validate_tolerations(spec.get("tolerations"));
}

pub fn pod_affinity_terms(spec: Field<'_>) -> impl Iterator<Item = Field<'_>> {
    POD_AFFINITIES.into_iter().map(move |path| spec.at(path)).flat_map(|affinity| {
        let preferred = affinity.get(PREFERRED).items().map(|weighted| weighted.get("podAffinityTerm"));
        affinity.get(REQUIRED).items().chain(preferred)
    })
}

pub fn validate_tolerations(tolerations: Field) {
    for toleration in tolerations.items() {
        let (operator, value, effect) =
            (toleration.get("operator"), toleration.get("value"), toleration.get("effect"));
        toleration.get("key").format(names::qualified_name);
        operator.one_of(&["Equal", "Exists"]);
        if operator.str() == "Exists" {
            value.must(false, "must be empty when `operator` is 'Exists'");
        } else if !toleration.has("key") {
            operator.invalid("must be 'Exists' when `key` is empty");
        }
        value.format(names::label_value);
        effect.one_of(&["NoSchedule", "PreferNoSchedule", "NoExecute"]);
        if toleration.has("tolerationSeconds") && effect.str() != "NoExecute" {
            effect.invalid("must be 'NoExecute' when `tolerationSeconds` is set");
        }
    }
}

fn validate_node_affinity(affinity: Field) {
    if let Some(selector) = affinity.get(REQUIRED).present() {
        selector.get("nodeSelectorTerms").required().items().for_each(validate_node_selector_term);
    }
    for weighted in affinity.get(PREFERRED).items() {
        weighted.get("weight").in_range(1..=100);
        validate_node_preference(weighted.get("preference"));
    }
}

pub fn validate_node_selector_term(term: Field) {
    validate_node_preference(term);
    for expression in term.get("matchExpressions").items() {
        expression.get("values").each_has_format(names::label_value);
    }
}

/// A term that, being only preferred, may name values that no label can have.
fn validate_node_preference(term: Field) {
    for expression in term.get("matchExpressions").items() {
        let (operator, values) = (expression.get("operator"), expression.get("values"));
        match (operator.str(), values.len()) {
            ("In" | "NotIn", 1..) | ("Exists" | "DoesNotExist", 0) | ("Gt" | "Lt", 1) => {}
            ("In" | "NotIn", _) => values.missing("`In` and `NotIn` need values"),
            ("Exists" | "DoesNotExist", _) => values.forbid("`Exists` and `DoesNotExist` take no values"),
            ("Gt" | "Lt", _) => values.missing("`Gt` and `Lt` take a single value"),
            _ => operator.invalid("not a valid selector operator"),
        }
        expression.get("key").format(names::qualified_name);
    }
    for expression in term.get("matchFields").items() {
        expression.get("key").one_of(&["metadata.name"]);
        expression.get("operator").one_of(&["In", "NotIn"]);
        if expression.get("values").each_has_format(names::dns_subdomain).len() != 1 {
            expression.get("values").missing("a node's field is compared with a single value");
        }
    }
}

fn validate_pod_affinity_term(term: Field) {
    term.get("labelSelector").label_selector();
    term.get("namespaceSelector").label_selector();
    term.get("namespaces").each_has_format(names::dns_label);
    term.get("topologyKey").required().format(names::qualified_name);
    validate_match_label_keys(term);

    let mismatched: HashSet<_> = validate_label_keys(term, "mismatchLabelKeys").strs().collect();
    for key in term.get("matchLabelKeys").items() {
        key.must(!mismatched.contains(key.str()), "exists in both matchLabelKeys and mismatchLabelKeys");
    }
}

fn validate_spread(constraints: Field) {
    constraints.unique_by(|constraint| {
        (constraint.get("topologyKey").str(), constraint.get("whenUnsatisfiable").str())
    });
    for constraint in constraints.items() {
        constraint.get("maxSkew").positive();
        constraint.get("topologyKey").required();
        let action = constraint.get("whenUnsatisfiable").one_of(&["DoNotSchedule", "ScheduleAnyway"]);
        constraint.get("minDomains").positive().must(action.str() == "DoNotSchedule", "needs DoNotSchedule");
        constraint.get("nodeAffinityPolicy").one_of(&["Honor", "Ignore"]);
        constraint.get("nodeTaintsPolicy").one_of(&["Honor", "Ignore"]);
        constraint.get("labelSelector").label_selector();
        validate_match_label_keys(constraint);
    }
}

/// A new pod's selector gains one expression for each key, so one mention is no clash.
fn validate_match_label_keys(term: Field) {
    let selector = term.get("labelSelector");
    let mut mentions = HashMap::<_, usize>::new();
    for expression in selector.get("matchExpressions").items() {
        *mentions.entry(expression.get("key").str()).or_default() += 1;
    }
    for key in validate_label_keys(term, "matchLabelKeys").items() {
        let as_label = usize::from(selector.get("matchLabels").key(key.str()).is_set());
        let clashes = mentions.get(key.str()).is_some_and(|as_expression| as_expression + as_label > 1);
        key.must(!clashes, "exists in both matchLabelKeys and labelSelector");
    }
}

fn validate_label_keys<'a>(term: Field<'a>, list: &'a str) -> Field<'a> {
    if !term.has("labelSelector") {
        return term.get(list).forbidden("must not be specified when labelSelector is not set");
    }
    term.get(list).each_has_format(names::qualified_name)
}
