//! What the kinds that make pods from a template have in common.

use flyball_api::{Problem, Selector, names};
use itertools::Itertools;
use serde_json::Value;

use crate::{Column, Edit, Field, pod_spec};

pub fn set_template_defaults(workload: &mut Value) {
    pod_spec::set_defaults(workload.ensure("spec.template.spec"));
}

/// See [`Rules::stale_defaults`](crate::Rules::stale_defaults).
pub fn stale_defaults(new: &Value, old: &Value) -> Vec<String> {
    let mut stale = pod_spec::stale_defaults(new, old, "/spec/template/spec");
    for strategy in ["strategy", "updateStrategy"] {
        let (chosen, previous) = (&new["spec"][strategy]["type"], &old["spec"][strategy]["type"]);
        if previous == "RollingUpdate" && chosen.is_string() && chosen != previous {
            stale.push(format!("/spec/{strategy}/rollingUpdate"));
        }
    }
    stale
}

pub fn drop_disabled_fields(workload: &mut Value) {
    pod_spec::drop_disabled_fields(workload.ensure("spec.template.spec"));
    workload.unset("status.terminatingReplicas");
}

/// The spec of a kind that keeps the pods of a label selector running.
pub fn validate_spec(spec: Field, claims: &[&str]) {
    let selector = spec.get("selector").required().label_selector();
    selector.must(!selector.is_empty(), "empty selector is invalid");
    validate_long_running_pods(spec, selector.selector(), claims);
}

pub fn validate_long_running_pods(spec: Field, selector: Option<Selector>, claims: &[&str]) {
    spec.get("minReadySeconds").non_negative();
    let Some(template) = spec.get("template").required().present() else { return };
    validate_selects(selector, template);
    pod_spec::validate_template_with_claims(template, claims);
    template.at("spec.restartPolicy").one_of(&["Always"]);
    template.at("spec.activeDeadlineSeconds").forbidden("not supported for pods that are kept running");
}

pub fn validate_selects(selector: Option<Selector>, template: Field) {
    let labels = template.at("metadata.labels");
    if selector.is_some_and(|selector| !selector.matches(&labels.to_labels())) {
        labels.report_showing(
            Problem::Invalid,
            labels.value(),
            "`selector` does not match template `labels`",
        );
    }
}

/// Every number of a status is a count.
pub fn validate_counts(status: Field) {
    for (_, count) in status.entries().filter(|(_, field)| field.as_int().is_some()) {
        count.non_negative();
    }
}

/// `subsets` count some of the `replicas`, as the ready and the available ones do.
pub fn validate_replica_counts(status: Field, subsets: &[&str]) {
    validate_counts(status);
    let at_most = |name: &str, whole: &str| {
        let count = status.get(name);
        count.must(
            count.int() <= status.get(whole).int(),
            format_args!("cannot be greater than status.{whole}"),
        );
    };
    subsets.iter().chain(&["readyReplicas", "availableReplicas"]).for_each(|name| at_most(name, "replicas"));
    at_most("availableReplicas", "readyReplicas");
}

pub fn validate_collision_count(new: Field, old: Field) {
    let count = new.at("status.collisionCount");
    if count.as_int() < old.at("status.collisionCount").as_int() {
        count.invalid("cannot be decremented");
    }
}

/// Whether a number or a percentage of pods is zero.
pub fn is_none(amount: Field) -> bool {
    amount.percent().unwrap_or(amount.int()) == 0
}

pub fn warn(workload: Field) {
    warn_of_name(workload);
    pod_spec::warn(workload.at("spec.template"));
}

pub fn warn_of_name(object: Field) {
    let name = object.at("metadata.name");
    if let Err(expected) = names::dns_label(name.str()) {
        name.warn(format_args!(
            "this ends up in the hostnames of pods, so a DNS label is recommended: {expected}"
        ));
    }
}

pub fn condition<'a>(object: Field<'a>, kind: &str) -> Option<Field<'a>> {
    object.at("status.conditions").items().find(|condition| condition.get("type").str() == kind)
}

pub fn holds(object: Field, kind: &str) -> bool {
    condition(object, kind).is_some_and(|condition| condition.get("status").str() == "True")
}

/// Lists one field of each container of the template at `path`.
pub fn containers_column(name: &str, path: &'static str, field: &'static str) -> Column {
    Column::text(name, move |object| {
        object.at(path).at("spec.containers").items().map(|it| it.get(field).str()).join(",")
    })
}

/// `Age`, and the wide columns for the template at `path`.
pub fn template_columns(path: &'static str) -> Vec<Column> {
    let wide = |name, field| containers_column(name, path, field).wide();
    vec![Column::age(), wide("Containers", "name"), wide("Images", "image")]
}

/// A kind's own columns, and then those that most workloads end with.
pub fn columns(own: impl IntoIterator<Item = Column>) -> Vec<Column> {
    own.into_iter()
        .chain(template_columns("spec.template"))
        .chain([selector_column("spec.selector")])
        .collect()
}

pub fn selector_column(path: &'static str) -> Column {
    Column::text("Selector", move |object| describe(object.at(path).selector().unwrap_or_default())).wide()
}

pub fn labels_column(name: &str, path: &'static str) -> Column {
    Column::text(name, move |object| describe(object.at(path).map_selector()))
}

pub fn ready_column() -> Column {
    Column::text("Ready", |it| {
        format!("{}/{}", it.at("status.readyReplicas").int(), it.at("spec.replicas").int())
    })
}

pub fn replica_columns() -> Vec<Column> {
    vec![
        Column::integer_at("Desired", "spec.replicas"),
        Column::integer_at("Current", "status.replicas"),
        Column::integer_at("Ready", "status.readyReplicas"),
    ]
}

fn describe(selector: Selector) -> String {
    if selector.is_empty() { "<none>".into() } else { selector.to_string() }
}
