//! One type for the conditions of every kind.

use std::borrow::Cow;

use jiff::Timestamp;
use k8s_openapi::schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use crate::{SharedList, kinds::is_default};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum ConditionStatus {
    True,
    False,
    #[default]
    #[serde(other)]
    Unknown,
}

impl From<bool> for ConditionStatus {
    fn from(holds: bool) -> Self {
        if holds { Self::True } else { Self::False }
    }
}

/// Each kind uses some of the optional fields; the others stay unset.
#[derive(Clone, Debug, Default, PartialEq, Hash, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Condition {
    #[serde(rename = "type")]
    pub type_: SmolStr,
    pub status: ConditionStatus,
    #[serde(skip_serializing_if = "is_default")]
    pub reason: SmolStr,
    #[serde(skip_serializing_if = "is_default")]
    pub message: String,
    #[serde(skip_serializing_if = "is_default")]
    pub last_transition_time: Option<Timestamp>,
    #[serde(skip_serializing_if = "is_default")]
    pub last_update_time: Option<Timestamp>,
    #[serde(skip_serializing_if = "is_default")]
    pub last_probe_time: Option<Timestamp>,
    #[serde(skip_serializing_if = "is_default")]
    pub last_heartbeat_time: Option<Timestamp>,
    #[serde(skip_serializing_if = "is_default")]
    pub observed_generation: i64,
}

impl Condition {
    pub fn new(type_: &str, status: impl Into<ConditionStatus>) -> Self {
        Self { type_: type_.into(), status: status.into(), ..Self::default() }
    }

    pub fn because(self, reason: &str, message: impl Into<String>) -> Self {
        Self { reason: reason.into(), message: message.into(), ..self }
    }

    pub fn is_true(&self) -> bool {
        self.status == ConditionStatus::True
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Conditions(pub SharedList<Condition>);

impl Conditions {
    pub fn get(&self, type_: &str) -> Option<&Condition> {
        self.0.iter().find(|condition| condition.type_ == type_)
    }

    pub fn is_true(&self, type_: &str) -> bool {
        self.get(type_).is_some_and(Condition::is_true)
    }

    /// Adds or replaces a condition. Its transition time moves to `now` only if its status changes.
    pub fn set(&mut self, mut condition: Condition, now: Timestamp) {
        condition.last_transition_time = Some(now);
        match self.0.iter_mut().find(|existing| existing.type_ == condition.type_) {
            Some(existing) => {
                if existing.status == condition.status {
                    condition.last_transition_time = existing.last_transition_time;
                }
                *existing = condition;
            }
            None => self.0.push(condition),
        }
    }

    pub fn remove(&mut self, type_: &str) {
        self.0.retain(|condition| condition.type_ != type_);
    }
}

/// For the status of a custom kind.
impl JsonSchema for Conditions {
    fn schema_name() -> Cow<'static, str> {
        "Conditions".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "type": "array",
            "x-kubernetes-list-type": "map",
            "x-kubernetes-list-map-keys": ["type"],
            "items": {
                "type": "object",
                "required": ["type", "status"],
                "properties": {
                    "type": {"type": "string"},
                    "status": {"type": "string", "enum": ["True", "False", "Unknown"]},
                    "reason": {"type": "string"},
                    "message": {"type": "string"},
                    "lastTransitionTime": {"type": "string", "format": "date-time"},
                    "lastUpdateTime": {"type": "string", "format": "date-time"},
                    "lastProbeTime": {"type": "string", "format": "date-time"},
                    "lastHeartbeatTime": {"type": "string", "format": "date-time"},
                    "observedGeneration": {"type": "integer", "format": "int64"},
                },
            },
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn transition_time_moves_only_with_the_status() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let mut conditions = Conditions::default();
        for (second, ready, reason, since) in [(1, false, "A", 1), (2, false, "B", 1), (3, true, "C", 3)] {
            conditions.set(Condition::new("Ready", ready).because(reason, ""), at(second));
            let [ready] = &conditions.0[..] else { panic!("expected one condition") };
            assert_eq!((ready.reason.as_str(), ready.last_transition_time), (reason, Some(at(since))));
        }
    }
}
