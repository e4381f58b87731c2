//! FlowSchema and PriorityLevelConfiguration: which requests share which part of the API server.

use flyball_api::{Resource, Scope::Cluster, names};
use serde_json::Value;

use crate::{Column, Definition, Edit, Field, Rules, cells};

const API_VERSION: &str = "flowcontrol.apiserver.k8s.io/v1";
/// The name of the one level that has no limit, and of the one schema that may come before all others.
const EXEMPT: &str = "exempt";
const VERBS: [&str; 10] =
    ["*", "create", "delete", "deletecollection", "get", "list", "patch", "proxy", "update", "watch"];

pub fn definitions() -> Vec<Definition> {
    let schemas =
        Resource::new(API_VERSION, "FlowSchema", "flowschemas.flowcontrol.apiserver.k8s.io", Cluster);
    let levels = "prioritylevelconfigurations.flowcontrol.apiserver.k8s.io";
    let levels = Resource::new(API_VERSION, "PriorityLevelConfiguration", levels, Cluster);
    vec![
        Definition::new(schemas, FlowSchema).with_status(),
        Definition::new(levels, PriorityLevel).with_status(),
    ]
}

struct FlowSchema;

impl Rules for FlowSchema {
    fn set_defaults(&self, schema: &mut Value) {
        schema.ensure("spec").or_replace_zero("matchingPrecedence", 1000);
    }

    fn validate(&self, schema: Field) {
        let (spec, is_exempt) = (schema.get("spec"), schema.at("metadata.name").str() == EXEMPT);
        spec.get("matchingPrecedence").in_range(if is_exempt { 1 } else { 2 }..=10_000);
        spec.at("priorityLevelConfiguration.name").required().format(names::dns_subdomain);
        if let Some(method) = spec.get("distinguisherMethod").present() {
            method.get("type").one_of(&["ByNamespace", "ByUser"]);
        }
        for rule in spec.get("rules").items() {
            rule.get("subjects").required().items().for_each(validate_subject);
            if rule.get("resourceRules").is_empty() && rule.get("nonResourceRules").is_empty() {
                rule.missing("at least one of resourceRules and nonResourceRules has to be non-empty");
            }
            rule.get("resourceRules").items().for_each(validate_resource_rule);
            for rule in rule.get("nonResourceRules").items() {
                validate_verbs(rule.get("verbs"));
                let paths = or_any(rule.get("nonResourceURLs").required());
                paths.must(paths.strs().all(is_path_pattern), "expected *, or paths that may end in /*");
            }
        }
    }

    fn validate_status(&self, new: Field, _old: Field) {
        validate_conditions(new);
    }

    fn columns(&self) -> Vec<Column> {
        let dangling = |schema: Field| {
            let condition =
                schema.at("status.conditions").items().find(|it| it.get("type").str() == "Dangling");
            condition.map_or("?", |it| it.get("status").str()).into()
        };
        vec![
            Column::text_at("PriorityLevel", "spec.priorityLevelConfiguration.name", ""),
            Column::integer_at("MatchingPrecedence", "spec.matchingPrecedence").declared_as_text(),
            Column::text_at("DistinguisherMethod", "spec.distinguisherMethod.type", "<none>"),
            Column::age(),
            Column::text("MissingPL", dangling),
        ]
    }

    fn counts_generations(&self) -> bool {
        true
    }
}

fn validate_subject(subject: Field) {
    const KINDS: [(&str, &str); 3] =
        [("Group", "group"), ("ServiceAccount", "serviceAccount"), ("User", "user")];
    let kind = subject.get("kind").one_of(&KINDS.map(|(kind, _)| kind)).str();
    for (own_kind, field) in KINDS.map(|(kind, field)| (kind, subject.get(field))) {
        if own_kind != kind {
            field.forbidden(format_args!("it is only for the kind {own_kind}"));
        } else if let Some(details) = field.required().present() {
            details.get("name").required();
            if kind == "ServiceAccount" {
                details.get("namespace").required().format(names::dns_label);
            }
        }
    }
}

fn validate_resource_rule(rule: Field) {
    validate_verbs(rule.get("verbs"));
    or_any(rule.get("apiGroups").required());
    or_any(rule.get("resources").required());
    let namespaces = or_any(rule.get("namespaces"));
    if namespaces.is_empty() && !rule.get("clusterScope").is_true() {
        namespaces.missing("a rule that is not cluster scoped needs at least one namespace");
    }
    namespaces.items().filter(|it| it.str() != "*").for_each(|it| _ = it.format(names::dns_label));
}

fn validate_verbs(verbs: Field) {
    if !or_any(verbs.required()).strs().all(|verb| VERBS.contains(&verb)) {
        verbs.unsupported(&VERBS);
    }
}

fn or_any(list: Field) -> Field {
    list.must(list.len() == 1 || list.strs().all(|item| item != "*"), "* must be the only entry")
}

fn is_path_pattern(pattern: &str) -> bool {
    let path =
        pattern.strip_suffix("/*").map_or(pattern, |parent| if parent.is_empty() { "/" } else { parent });
    pattern == "*" || path.starts_with('/') && !path.contains([' ', '*']) && !path.contains("//")
}

fn validate_conditions(object: Field) {
    object
        .at("status.conditions")
        .unique("type")
        .items()
        .for_each(|condition| _ = condition.get("type").required());
}

struct PriorityLevel;

impl Rules for PriorityLevel {
    fn set_defaults(&self, level: &mut Value) {
        for (variant, shares) in [("spec.exempt", 0), ("spec.limited", 30)] {
            if let Some(settings) = level.at_mut(variant) {
                settings.or_insert("nominalConcurrencyShares", shares).or_insert("lendablePercent", 0);
            }
        }
        if let Some(queuing) = level.at_mut("spec.limited.limitResponse.queuing") {
            queuing
                .or_replace_zero("handSize", 8)
                .or_replace_zero("queues", 64)
                .or_replace_zero("queueLengthLimit", 50);
        }
    }

    fn validate(&self, level: Field) {
        let (spec, is_exempt) = (level.get("spec"), level.at("metadata.name").str() == EXEMPT);
        let type_ = spec.get("type").one_of(&["Exempt", "Limited"]);
        type_
            .must((type_.str() == "Exempt") == is_exempt, "must be Exempt if and only if the name is exempt");
        let (own, other) =
            if type_.str() == "Exempt" { ("exempt", "limited") } else { ("limited", "exempt") };
        spec.get(other).forbidden("it is not for this type");
        spec.get(own).get("nominalConcurrencyShares").non_negative();
        spec.get(own).get("lendablePercent").in_range(0..=100);
        if type_.str() == "Limited"
            && let Some(limited) = spec.get("limited").required().present()
        {
            limited.get("borrowingLimitPercent").non_negative();
            validate_limit_response(limited.get("limitResponse"));
        }
    }

    fn validate_status(&self, new: Field, _old: Field) {
        validate_conditions(new);
    }

    fn columns(&self) -> Vec<Column> {
        let number = |name, path| Column::text(name, move |level| cells::scalar(level.at(path), "<none>"));
        vec![
            Column::text_at("Type", "spec.type", ""),
            number("NominalConcurrencyShares", "spec.limited.nominalConcurrencyShares"),
            number("Queues", "spec.limited.limitResponse.queuing.queues"),
            number("HandSize", "spec.limited.limitResponse.queuing.handSize"),
            number("QueueLengthLimit", "spec.limited.limitResponse.queuing.queueLengthLimit"),
            Column::age(),
        ]
    }

    fn counts_generations(&self) -> bool {
        true
    }
}

fn validate_limit_response(response: Field) {
    let queuing = response.get("queuing");
    if response.get("type").one_of(&["Queue", "Reject"]).str() != "Queue" {
        queuing.forbidden("it is only for the type Queue");
    } else if queuing.required().is_set() {
        queuing.get("queueLengthLimit").positive();
        let queues = queuing.get("queues").in_range(1..=10_000_000);
        queuing.get("handSize").in_range(1..=queues.int().max(1));
    }
}

#[cfg(test)]
mod tests {
    use crate::testing::assert_invalid_fields;

    #[test]
    fn each_invalid_field_of_a_flow_schema_is_reported() {
        let rule =
            |subject: &str, rest: &str| format!("spec: {{rules: [{{subjects: [{subject}], {rest}}}]}}");
        let paths = |paths: &str| format!("nonResourceRules: [{{verbs: [get], nonResourceURLs: {paths}}}]");
        let (ada, health) = ("{kind: User, user: {name: ada}}", paths("[/healthz, /livez/*]"));
        assert_invalid_fields(
            "{apiVersion: flowcontrol.apiserver.k8s.io/v1, kind: FlowSchema, spec: {priorityLevelConfiguration: {name: a}}}",
            &[
                ("spec: {matchingPrecedence: 1}", "spec.matchingPrecedence"),
                ("spec: {distinguisherMethod: {type: ByLuck}}", "spec.distinguisherMethod.type"),
                (&rule(ada, &health), ""),
                (&rule(ada, ""), "spec.rules[0]"),
                (
                    &rule("{kind: Group, user: {name: ada}}", &health),
                    "spec.rules[0].subjects[0].group spec.rules[0].subjects[0].user",
                ),
                (&rule(ada, &paths("['/a*']")), "spec.rules[0].nonResourceRules[0].nonResourceURLs"),
                (
                    &rule(ada, "resourceRules: [{verbs: [eat], apiGroups: ['*', a], resources: [pods]}]"),
                    "spec.rules[0].resourceRules[0].verbs spec.rules[0].resourceRules[0].apiGroups spec.rules[0].resourceRules[0].namespaces",
                ),
            ],
            &[],
        );
    }

    #[test]
    fn each_invalid_field_of_a_priority_level_is_reported() {
        assert_invalid_fields(
            "{apiVersion: flowcontrol.apiserver.k8s.io/v1, kind: PriorityLevelConfiguration,
              spec: {type: Limited, limited: {limitResponse: {type: Queue, queuing: {}}}}}",
            &[
                ("spec: {type: Exempt}", "spec.type spec.limited"),
                ("spec: {limited: null}", "spec.limited"),
                ("spec: {limited: {nominalConcurrencyShares: 0}}", ""),
                ("spec: {limited: {limitResponse: {type: Reject}}}", "spec.limited.limitResponse.queuing"),
                (
                    "spec: {limited: {limitResponse: {queuing: {queues: 4}}}}",
                    "spec.limited.limitResponse.queuing.handSize",
                ),
            ],
            &[],
        );
    }
}
