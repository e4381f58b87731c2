//! Reads a status that has no known schema for signs of health and of faults.

use flyball_api::{Condition, ConditionStatus};
use serde_json::Value;

use super::vocabulary::{self, Meaning};
use crate::{AnyObject, Finding, daemons, wording};

/// Fields that hold a state in words, as do those that end in one of them, such as `clusterStatus`.
const PHRASES: [&str; 4] = ["phase", "state", "status", "health"];
/// Fields that should be true, at any depth.
const FLAGS: [&str; 3] = ["ready", "readyToUse", "healthy"];
/// Also should be true, but only at the top. Deeper down it may be about an upgrade or a backup.
const AVAILABLE: &str = "available";
const ERRORS: [&str; 4] = ["error", "errorMessage", "failureMessage", "failureReason"];
const READY_COUNTS: [&str; 4] = ["availableReplicas", "readyReplicas", "readyInstances", "numberReady"];
/// In the spec, or else in the status.
const WANTED_COUNTS: [&str; 4] = ["desiredReplicas", "desiredNumberScheduled", "replicas", "instances"];
/// Fields that begin with one of these are about the past.
const PAST: [&str; 3] = ["history", "last", "previous"];
/// What names an item of a list: a listener, a route's parent, or a policy's ancestor.
const ITEM_NAMES: [&str; 3] = ["/name", "/parentRef/name", "/ancestorRef/name"];

#[derive(Default)]
pub struct Signals {
    /// Such as `Ready is True`.
    pub proofs: Vec<String>,
    /// Such as `status.phase is Running`, which is too little for health.
    pub running: Option<String>,
    pub faults: Vec<Finding>,
    /// What should have been reported and is not, or says that the object may not be at work.
    pub doubts: Vec<Finding>,
}

impl Signals {
    pub fn of(object: &AnyObject) -> Self {
        let mut walker = StatusWalker { signals: Self::default(), newest_observed: None };
        let AnyObject { metadata, spec, status } = object;
        match status {
            Value::String(phrase) => walker.phrase("status", phrase, "", true),
            _ => walker.part("", status),
        }
        let StatusWalker { mut signals, newest_observed } = walker;
        signals.check_counts(spec, status);
        signals.check_parents(spec, status);
        if number(&status["observedGeneration"])
            .or(newest_observed)
            .is_some_and(|it| it < metadata.generation)
        {
            signals.faults.push(daemons::unobserved_change());
        }
        signals
    }

    fn check_counts(&mut self, spec: &Value, status: &Value) {
        let first = |part: &Value, fields: &[&str]| fields.iter().find_map(|field| part[field].as_i64());
        let stated =
            first(status, &READY_COUNTS).zip(first(spec, &WANTED_COUNTS).or(first(status, &WANTED_COUNTS)));
        let fraction = status["ready"].as_str().and_then(|text| text.split_once('/'));
        let fraction = fraction.and_then(|(ready, wanted)| ready.parse().ok().zip(wanted.parse().ok()));
        if let Some((ready, wanted)) = stated.or(fraction) {
            let summary = format!("{ready} of {wanted} are ready");
            if ready < wanted {
                self.faults.push(Finding::fault("NotReady", summary));
            } else if wanted > 0 {
                self.proofs.push(summary);
            }
        } else if let Some(count @ 1..) = status["unavailableReplicas"].as_i64() {
            self.faults.push(Finding::fault("NotReady", format!("status.unavailableReplicas is {count}")));
        }
    }

    /// Each parent of a route reports for itself.
    fn check_parents(&mut self, spec: &Value, status: &Value) {
        let Some(reports) = status["parents"].as_array().filter(|reports| !reports.is_empty()) else {
            return;
        };
        for name in spec["parentRefs"].as_array().into_iter().flatten().filter_map(|it| it["name"].as_str()) {
            if reports.iter().all(|report| report["parentRef"]["name"] != name) {
                let doubt = Finding::unproven(format!("its parent {name} has not reported on it"));
                self.doubts
                    .push(doubt.fix(format!("check that {name} exists, and that its controller runs")));
            }
        }
    }
}

struct StatusWalker {
    signals: Signals,
    /// The latest generation that any condition is about.
    newest_observed: Option<i64>,
}

impl StatusWalker {
    /// `path` is empty for the status itself. A nested field describes only a part of the object, so it can show a
    /// fault but not health.
    fn part(&mut self, path: &str, part: &Value) {
        for (field, value) in part.as_object().into_iter().flatten() {
            if PAST.iter().any(|past| field.starts_with(past)) {
                continue;
            }
            let own = if path.is_empty() { field.clone() } else { format!("{path}.{field}") };
            let is_whole = path.is_empty() || PHRASES.contains(&path);
            match value {
                Value::Array(conditions) if field == "conditions" => {
                    conditions.iter().for_each(|condition| self.condition(path, condition));
                }
                Value::Array(items) => {
                    for (index, item) in items.iter().enumerate() {
                        let name = ITEM_NAMES.iter().find_map(|name| item.pointer(name)?.as_str());
                        self.part(&format!("{own}[{}]", name.map_or(index.to_string(), str::to_owned)), item);
                    }
                }
                _ if is_whole && ERRORS.contains(&field.as_str()) => self.error(&own, value),
                Value::Object(_) => self.part(&own, value),
                _ if FLAGS.contains(&field.as_str()) || (is_whole && field == AVAILABLE) => {
                    match boolean(value) {
                        Some(true) if is_whole => self.signals.proofs.push(format!("status.{own} is true")),
                        Some(false) => {
                            let fault = Finding::fault("NotReady", format!("status.{own} is false"));
                            self.signals.faults.push(fault.quoting(message(part)));
                        }
                        _ => {}
                    }
                }
                Value::String(phrase)
                    if PHRASES.iter().any(|name| field.to_ascii_lowercase().ends_with(name)) =>
                {
                    self.phrase(&format!("status.{own}"), phrase, message(part), is_whole);
                }
                _ => {}
            }
        }
    }

    fn phrase(&mut self, path: &str, phrase: &str, message: &str, is_whole: bool) {
        let summary = format!("{path} is {phrase}");
        match (vocabulary::of_phrase(phrase), is_whole) {
            (Some(Meaning::Bad), _) => {
                self.signals.faults.push(Finding::fault("Phase", summary).quoting(message))
            }
            (Some(Meaning::UnderWay), true) => {
                self.signals.faults.push(Finding::fault("Phase", summary).quoting(message).fix("wait"));
            }
            (Some(Meaning::Required | Meaning::Positive), true) => self.signals.proofs.push(summary),
            (Some(Meaning::Running), true) => self.signals.running = Some(summary),
            (None, true) if vocabulary::is_doubtful(phrase) => {
                self.signals.doubts.push(Finding::unproven(summary).quoting(message));
            }
            _ => {}
        }
    }

    fn error(&mut self, path: &str, error: &Value) {
        let text = error.as_str().unwrap_or(message(error));
        if !text.is_empty() || *error == true {
            self.signals.faults.push(Finding::fault("Error", format!("status.{path} is set")).quoting(text));
        }
    }

    /// Reads only the fields that it needs, so that a malformed timestamp cannot hide a fault.
    fn condition(&mut self, path: &str, json: &Value) {
        let text = |field: &str| json[field].as_str().unwrap_or_default();
        // Argo CD's conditions have no status: one that is listed holds.
        let is_listed_fault =
            json["status"].is_null() && vocabulary::of_type(text("type")) == Some(Meaning::Bad);
        let status = boolean(&json["status"])
            .or(is_listed_fault.then_some(true))
            .map_or(ConditionStatus::Unknown, ConditionStatus::from);
        let condition = Condition::new(text("type"), status).because(text("reason"), text("message"));
        self.newest_observed =
            self.newest_observed.max(number(&json["observedGeneration"]).filter(|it| *it > 0));
        let is_fault = match (vocabulary::of_type(&condition.type_), status) {
            _ if text("severity") == "Info" && status != ConditionStatus::True => false,
            (Some(Meaning::Required | Meaning::Positive), ConditionStatus::True) => {
                let place = if path.is_empty() { String::new() } else { format!(" in {path}") };
                return self.signals.proofs.push(format!("{} is True{place}", condition.type_));
            }
            (Some(Meaning::Running), ConditionStatus::True) => {
                self.signals.running = Some(format!("{} is True", condition.type_));
                false
            }
            (Some(Meaning::Required), _) => true,
            (Some(Meaning::Bad), _) => status == ConditionStatus::True,
            // `Progressing` stays true after a rollout, by the example of a Deployment.
            (_, ConditionStatus::True) => condition.type_ == "Reconciling",
            (_, _) => vocabulary::of_phrase(&condition.reason) == Some(Meaning::Bad),
        };
        if is_fault {
            let fault =
                Finding::fault("Condition", wording::condition(&condition)).quoting(&condition.message);
            self.signals.faults.push(if path.is_empty() {
                fault
            } else {
                fault.about(format!("status.{path}"))
            });
        }
    }
}

fn message(part: &Value) -> &str {
    ["message", "reason"].iter().find_map(|field| part[field].as_str()).unwrap_or_default()
}

/// Operators also spell these as strings, such as `"False"`.
fn boolean(value: &Value) -> Option<bool> {
    value.as_bool().or_else(|| value.as_str()?.to_ascii_lowercase().parse().ok())
}

fn number(value: &Value) -> Option<i64> {
    value.as_i64().or_else(|| value.as_str()?.parse().ok())
}
