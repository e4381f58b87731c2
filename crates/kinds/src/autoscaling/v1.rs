//! The `autoscaling/v1` view. What it has no field for travels in Kubernetes' annotations, so that
//! reading an autoscaler here and writing it back loses nothing.

use flyball_api::Resource;
use serde_json::{Value, json};

use super::{SOURCES, cpu_target};
use crate::{Column, Conversion, Document, Edit, Field, Part, Rules, formats};

const METRICS: &str = "autoscaling.alpha.kubernetes.io/metrics";
const BEHAVIOR: &str = "autoscaling.alpha.kubernetes.io/behavior";
const CURRENT_METRICS: &str = "autoscaling.alpha.kubernetes.io/current-metrics";
const CONDITIONS: &str = "autoscaling.alpha.kubernetes.io/conditions";
const TARGET_CPU: &str = "targetCPUUtilizationPercentage";
const CURRENT_CPU: &str = "currentCPUUtilizationPercentage";

pub struct Autoscaler;

impl Rules for Autoscaler {
    fn set_defaults(&self, autoscaler: &mut Value) {
        autoscaler.ensure("spec").or_insert("minReplicas", 1);
    }

    fn initial_status(&self, _autoscaler: Field) -> Value {
        json!({"currentReplicas": 0, "desiredReplicas": 0})
    }

    fn prepare_create(&self, autoscaler: &mut Value) {
        self.prepare_update(autoscaler, &Value::Null, Part::Object);
    }

    fn prepare_update(&self, new: &mut Value, old: &Value, part: Part) {
        for name in if part == Part::Status { [METRICS, BEHAVIOR] } else { [CURRENT_METRICS, CONDITIONS] } {
            set_annotation(new, name, old["metadata"]["annotations"][name].clone());
        }
    }

    /// Like Kubernetes, names the fields of `autoscaling/v2` in its errors.
    fn validate(&self, autoscaler: Field) {
        let stored = as_stored(autoscaler);
        let document = Document::new(&stored);
        super::Autoscaler.validate(document.root());
        document.into_errors().into_iter().for_each(|error| autoscaler.relay(error));
    }

    fn validate_status(&self, new: Field, old: Field) {
        super::Autoscaler.validate_status(new, old);
    }

    fn warn(&self, autoscaler: Field) {
        let stored = as_stored(autoscaler);
        let document = Document::new(&stored);
        super::Autoscaler.warn(document.root());
        document.into_warnings().into_iter().for_each(|warning| autoscaler.warn(warning));
    }

    fn columns(&self) -> Vec<Column> {
        super::columns(|autoscaler| super::targets::summary(Document::new(&as_stored(autoscaler)).root()))
    }
}

pub struct View(pub Resource);

impl Conversion for View {
    fn stored_as(&self) -> &Resource {
        &self.0
    }

    fn read(&self, autoscaler: &mut Value) {
        let (mut metrics, current_metrics) =
            (take_list(autoscaler, "spec", "metrics"), take_list(autoscaler, "status", "currentMetrics"));
        let utilization = |list: &[Value], side| list.iter().find_map(|one| cpu_utilization(one, side));
        let target = utilization(&metrics, "target");
        // The one CPU target is implied where writing would put it back: at the end.
        let first = metrics.iter().position(|one| cpu_utilization(one, "target").is_some());
        if first.is_some_and(|first| metrics[first..] == [cpu_target(target.unwrap_or_default())]) {
            metrics.pop();
        }
        let behavior = autoscaler.ensure("spec").set(TARGET_CPU, target).unset("behavior");
        let status = autoscaler.ensure("status").or_insert("currentReplicas", 0);
        let conditions =
            status.set(CURRENT_CPU, utilization(&current_metrics, "current")).unset("conditions");
        let flattened = |list: Vec<Value>, side| {
            (!list.is_empty()).then(|| list.into_iter().map(|one| flatten(one, side)).collect())
        };
        for (name, value) in [
            (METRICS, flattened(metrics, "target")),
            (CURRENT_METRICS, flattened(current_metrics, "current")),
            (BEHAVIOR, behavior.map(|behavior| recase(behavior, str::to_ascii_uppercase))),
            (CONDITIONS, conditions),
        ] {
            set_annotation(autoscaler, name, value.map(|value| value.to_string()).into());
        }
        autoscaler.set("apiVersion", "autoscaling/v1");
    }

    fn write(&self, autoscaler: &mut Value) {
        to_stored(autoscaler);
    }
}

fn as_stored(autoscaler: Field) -> Value {
    let mut stored = autoscaler.value().clone();
    to_stored(&mut stored);
    stored
}

/// An annotation that does not hold what it should is dropped, as in Kubernetes.
fn to_stored(autoscaler: &mut Value) {
    let schema = flyball_schema::Schema::builtin("autoscaling/v2", "HorizontalPodAutoscaler");
    let nested = |list: Value, side| {
        list.as_array().into_iter().flatten().map(|one| nest(one.clone(), side)).collect()
    };
    for (name, holder, field) in [
        (METRICS, "spec", "metrics"),
        (BEHAVIOR, "spec", "behavior"),
        (CURRENT_METRICS, "status", "currentMetrics"),
        (CONDITIONS, "status", "conditions"),
    ] {
        let text = autoscaler["metadata"]["annotations"][name].as_str();
        let Some(value) = text.map(|text| formats::json(text).unwrap_or_default()) else { continue };
        let value = match name {
            METRICS => nested(value, "target"),
            CURRENT_METRICS => nested(value, "current"),
            BEHAVIOR => recase(value, str::to_ascii_lowercase),
            _ => value,
        };
        let mut part = json!({field: value});
        if schema
            .as_ref()
            .and_then(|schema| schema.field(holder))
            .is_some_and(|schema| schema.conform(&mut part).is_ok())
        {
            autoscaler.ensure(holder).copy_from(&part, field);
        }
        set_annotation(autoscaler, name, Value::Null);
    }
    if let Some(percent) = autoscaler.ensure("spec").unset(TARGET_CPU).and_then(|percent| percent.as_i64()) {
        set_cpu_utilization(autoscaler.ensure("spec"), "metrics", "target", cpu_target(percent));
    }
    if let Some(percent) = autoscaler.ensure("status").unset(CURRENT_CPU) {
        let reading = json!({"type": "Resource", "resource": {"name": "cpu", "current": {"averageUtilization": percent}}});
        set_cpu_utilization(autoscaler.ensure("status"), "currentMetrics", "current", reading);
    }
    if autoscaler["status"]["currentReplicas"] == 0 {
        autoscaler.ensure("status").unset("currentReplicas");
    }
    if let Some(status) = autoscaler.ensure("status").as_object_mut() {
        status.entry("currentMetrics").or_insert(Value::Null);
    }
    super::Autoscaler.set_defaults(autoscaler.set("apiVersion", "autoscaling/v2"));
}

fn cpu_utilization(metric: &Value, side: &str) -> Option<i64> {
    metric["resource"][side]["averageUtilization"].as_i64().filter(|_| metric["resource"]["name"] == "cpu")
}

/// Gives the first CPU utilization in the list the amount of `metric`, or adds `metric`.
fn set_cpu_utilization(holder: &mut Value, list: &str, side: &str, metric: Value) {
    let mut all = holder[list].as_array().cloned().unwrap_or_default();
    match all.iter_mut().find(|one| cpu_utilization(one, side).is_some()) {
        Some(first) => {
            _ = first
                .ensure("resource")
                .ensure(side)
                .copy_from(&metric["resource"][side], "averageUtilization")
        }
        None => all.push(metric),
    }
    holder.set(list, all);
}

fn take_list(autoscaler: &mut Value, holder: &str, name: &str) -> Vec<Value> {
    match autoscaler.ensure(holder).unset(name) {
        Some(Value::Array(items)) => items,
        _ => Vec::new(),
    }
}

fn set_annotation(autoscaler: &mut Value, name: &str, text: Value) {
    if autoscaler.ensure("metadata.annotations").set(name, text) == &json!({}) {
        autoscaler.ensure("metadata").unset("annotations");
    }
}

/// Each field of a source in v2, as its parent and its name, with its name in the annotations.
fn flat_names<'a>(source: &str, side: &'a str) -> [(&'a str, &'static str, String); 5] {
    let average = if source == "object" { "averageValue".into() } else { format!("{side}AverageValue") };
    [
        ("metric", "name", "metricName".into()),
        ("metric", "selector", if source == "external" { "metricSelector" } else { "selector" }.into()),
        (side, "value", format!("{side}Value")),
        (side, "averageValue", average),
        (side, "averageUtilization", format!("{side}AverageUtilization")),
    ]
}

/// The annotations leave a target's type to be told from its amounts.
fn implied_type(target: &Value) -> &'static str {
    match (&target["averageUtilization"], &target["averageValue"]) {
        (Value::Null, Value::Null) => "Value",
        (Value::Null, _) => "AverageValue",
        _ => "Utilization",
    }
}

fn flatten(mut metric: Value, side: &str) -> Value {
    for (_, name) in SOURCES {
        let Some(source) = metric.at_mut(name) else { continue };
        let nested = source.clone();
        for (parent, field, flat) in flat_names(name, side) {
            source.set(parent, Value::Null).set(&flat, nested[parent][field].clone());
        }
        if nested["target"]["type"] != implied_type(&nested["target"]) {
            source.set("targetType", nested["target"]["type"].clone());
        }
        let described = source.unset("describedObject");
        source.set("target", described);
    }
    metric
}

fn nest(mut metric: Value, side: &str) -> Value {
    for (_, name) in SOURCES {
        let Some(source) = metric.at_mut(name) else { continue };
        let (described, stated_type) = (source.unset("target"), source.unset("targetType"));
        source.set("describedObject", described);
        for (parent, field, flat) in flat_names(name, side) {
            // Kubernetes writes a zero for the amount of an object that it does not use.
            let value = source
                .unset(&flat)
                .filter(|value| !(flat == "targetValue" && name == "object" && value == "0"));
            if let Some(value) = value {
                source.ensure(parent).set(field, value);
            }
        }
        if side == "target" {
            let implied = implied_type(&source["target"]);
            source.ensure("target").set("type", stated_type.unwrap_or(implied.into()));
        }
    }
    metric
}

/// The behaviour's annotation spells each name with a capital.
fn recase(value: Value, change: fn(&str) -> String) -> Value {
    let rename =
        |name: String| name.split_at_checked(1).map_or(name.clone(), |(first, rest)| change(first) + rest);
    match value {
        Value::Object(fields) => {
            fields.into_iter().map(|(name, value)| (rename(name), recase(value, change))).collect()
        }
        Value::Array(items) => items.into_iter().map(|item| recase(item, change)).collect(),
        other => other,
    }
}
