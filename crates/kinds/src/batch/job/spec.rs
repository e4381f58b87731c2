//! The spec of a Job, which a CronJob also holds as a template.

use std::collections::HashSet;

use flyball_api::{indexes::Indexes, names};

use crate::{Field, formats, pod_spec};

const COUNTS: [&str; 7] = [
    "parallelism",
    "completions",
    "activeDeadlineSeconds",
    "backoffLimit",
    "ttlSecondsAfterFinished",
    "backoffLimitPerIndex",
    "maxFailedIndexes",
];
const MAX_RULES: usize = 20;
const MAX_EXIT_CODES: usize = 255;
const MAX_INDEX_LIST_BYTES: usize = 64 * 1024;
/// These two limits keep the lists of indexes in a status small.
const MANY_INDEXES: i64 = 100_000;
const MAX_WITH_MANY_INDEXES: i64 = 10_000;

pub fn is_indexed(spec: Field) -> bool {
    spec.get("completionMode").str() == "Indexed"
}

pub fn validate(spec: Field) {
    for name in COUNTS {
        spec.get(name).non_negative();
    }
    spec.get("managedBy").max_bytes(names::LABEL_MAX).format(formats::domain_prefixed_path);
    spec.get("completionMode").one_of(&["NonIndexed", "Indexed"]);
    if is_indexed(spec) {
        validate_indexed(spec);
    } else {
        for name in ["backoffLimitPerIndex", "maxFailedIndexes", "successPolicy"] {
            spec.get(name).must(false, "requires indexed completion mode");
        }
    }

    pod_spec::validate_template(spec.get("template"));
    let (restart, replacement) = (spec.at("template.spec.restartPolicy"), spec.get("podReplacementPolicy"));
    if restart.str() == "Always" {
        restart.missing(r#"valid values: "OnFailure", "Never""#);
    }
    replacement.one_of(&["Failed", "TerminatingOrFailed"]);
    if spec.has("podFailurePolicy") {
        restart.must(
            restart.str() == "Never",
            r#"only "Never" is supported when podFailurePolicy is specified"#,
        );
        replacement.one_of(&["Failed"]);
        validate_failure_rules(spec);
    }
}

fn validate_indexed(spec: Field) {
    let completions = spec.get("completions").required().int();
    let is_per_index = spec.has("backoffLimitPerIndex");
    let is_many = is_per_index && completions > MANY_INDEXES;
    let max = if is_many { MAX_WITH_MANY_INDEXES } else { MANY_INDEXES };
    spec.get("parallelism").in_range(0..=max);

    let max_failed = spec.get("maxFailedIndexes");
    max_failed.in_range(0..=max.min(completions));
    if is_many {
        max_failed.required();
    }
    if max_failed.is_set() {
        spec.get("backoffLimitPerIndex").required();
    }
    if let Some(policy) = spec.get("successPolicy").present() {
        policy
            .get("rules")
            .required()
            .max_items(MAX_RULES)
            .items()
            .for_each(|rule| validate_success_rule(rule, completions));
    }
}

fn validate_success_rule(rule: Field, completions: i64) {
    if rule.is_empty() {
        rule.missing("at least one of succeededCount or succeededIndexes must be specified");
    }
    let listed = read_indexes(rule.get("succeededIndexes").max_bytes(MAX_INDEX_LIST_BYTES), completions);
    rule.get("succeededCount").in_range(0..=listed.map_or(completions, |indexes| indexes.count().into()));
}

/// Reads a list such as `1,3-5`, unless it is absent or has been reported as wrong.
pub fn read_indexes(field: Field, completions: i64) -> Option<Indexes> {
    let indexes = field.as_str()?.parse::<Indexes>().inspect_err(|error| field.invalid(error)).ok()?;
    let fits = indexes.last().is_none_or(|last| i64::from(last) < completions);
    field.must(fits, "each index must be less than completions").present().and(Some(indexes))
}

fn validate_failure_rules(spec: Field) {
    let containers = pod_spec::all_containers(spec.at("template.spec"));
    let containers: HashSet<_> = containers.map(|container| container.get("name").str()).collect();
    for rule in spec.at("podFailurePolicy.rules").max_items(MAX_RULES).items() {
        let action = rule.get("action").required().one_of(&["Count", "FailIndex", "FailJob", "Ignore"]);
        action.must(
            action.str() != "FailIndex" || spec.has("backoffLimitPerIndex"),
            "requires the backoffLimitPerIndex to be set",
        );
        match rule.exactly_one_of(&["onExitCodes", "onPodConditions"], "requirement") {
            Some(("onExitCodes", requirement)) => validate_exit_codes(requirement, &containers),
            Some((_, patterns)) => {
                for pattern in patterns.max_items(MAX_RULES).items() {
                    pattern.get("type").format(names::qualified_name);
                    pattern.get("status").one_of(&["False", "True", "Unknown"]);
                }
            }
            None => {}
        }
    }
}

fn validate_exit_codes(requirement: Field, containers: &HashSet<&str>) {
    let container = requirement.get("containerName");
    container.must(containers.contains(container.str()), "must be one of the containers of the pod template");
    let operator = requirement.get("operator").required().one_of(&["In", "NotIn"]);
    let codes = requirement.get("values").required().max_items(MAX_EXIT_CODES).unique_by(Field::int);
    codes.must(codes.items().map(Field::int).is_sorted(), "must be ordered");
    for code in codes.items().filter(|_| operator.str() == "In") {
        code.must(code.int() != 0, "must not be 0 for the In operator");
    }
}
