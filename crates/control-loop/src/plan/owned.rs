//! Keeps an object that a controller owns as the controller wants it.

use std::fmt;

use flyball_api::{Kind, Meta, ObjectKey, OwnerReference};
use serde_json::{Value, json};

use crate::{Note, Outcome, Plan, Reason, Snapshot, Verb, Write};

/// The name that an owner wants for an object is taken by one that it does not control.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NameTaken {
    kind: &'static str,
    key: ObjectKey,
}

/// The reasons for what [`Plan::own`] does. A string is the name of a kind.
enum OwnReason {
    Missing(&'static str),
    Drifted(&'static str),
    NameTaken(NameTaken),
}

impl Plan {
    /// Ensures that `owner` controls a `K` of this name that contains everything in the JSON object `wanted`,
    /// and returns that `K` as the snapshot has it.
    ///
    /// - If it is missing, it is created beside its owner, and the garbage collector removes it with
    ///   its owner. An owner that is cluster-wide gives a `metadata.namespace` in `wanted`.
    /// - If it differs, it is patched. Fields that `wanted` does not mention, such as the server's
    ///   defaults, are left alone. A `null` says that a field must be absent. A list must have the
    ///   wanted length, and is replaced whole.
    /// - If the name belongs to an object that `owner` does not control, that object is not touched.
    ///   The key is planned again when it changes or goes.
    ///
    /// Each of these is announced by an event. Nothing is written once `owner` is being deleted.
    ///
    /// The controller must watch `K`, usually through [`Watches::owns`](crate::Watches::owns). Give only
    /// fields that the type `K` has, and spell values as the server does (`500m`, not `0.5`), or every
    /// plan will hold a patch that changes nothing.
    ///
    /// ```
    /// # use flyball_control_loop::{kinds::*, *};
    /// # let (cluster, mut account) = (Snapshot::default(), ServiceAccount::default());
    /// # account.metadata.namespace = "default".into();
    /// let mut plan = Plan::about(&account);
    /// let settings = plan.own::<ConfigMap>(&cluster, &account, "settings", json!({"data": {"mode": "on"}}));
    /// assert_eq!(settings, Ok(None));
    /// assert_eq!(plan.to_string(), "create ConfigMap settings: Missing");
    /// ```
    pub fn own<'a, K: Kind>(
        &mut self,
        cluster: &'a Snapshot,
        owner: &impl Kind,
        name: &str,
        wanted: Value,
    ) -> Result<Option<&'a K>, NameTaken> {
        let (resource, kind) = (K::resource(), K::resource().kind.as_str());
        let namespace = wanted["metadata"]["namespace"].as_str().unwrap_or(&owner.meta().namespace);
        let key = ObjectKey::new(if resource.is_namespaced() { namespace } else { "" }, name);
        let (seen, object) = (cluster.meta(&resource.id, &key), cluster.get::<K>(&key));
        match seen {
            Some(seen) if !seen.is_controlled_by(owner.meta()) => {
                self.blockers.push((resource.id.clone(), key.clone()));
                self.wait(OwnReason::NameTaken(NameTaken { kind, key: key.clone() }));
                return Err(NameTaken { kind, key });
            }
            _ if owner.meta().is_deleting() => {}
            Some(seen) if seen.is_deleting() || object.is_some_and(|it| holds(&it.encode(), &wanted)) => {}
            Some(seen) => self.write(Write::patch(resource, seen, wanted), OwnReason::Drifted(kind)),
            None => {
                let mut body = json!({
                    "apiVersion": resource.api_version, "kind": kind,
                    "metadata": {"name": name, "ownerReferences": [OwnerReference::controller(owner)]},
                });
                json_patch::merge(&mut body, &wanted);
                let create = Write::new(resource, &Meta::named(&key), Verb::Create(body.into()));
                self.write(create.while_alive(owner), OwnReason::Missing(kind));
            }
        }
        Ok(object)
    }
}

/// Whether `actual` contains all of `wanted`. The server omits empty lists and maps, so those equal an absent
/// one.
fn holds(actual: &Value, wanted: &Value) -> bool {
    match (actual, wanted) {
        (_, Value::Object(fields)) => fields.iter().all(|(name, wanted)| holds(&actual[name], wanted)),
        (Value::Array(actual), Value::Array(wanted)) => {
            actual.len() == wanted.len() && actual.iter().zip(wanted).all(|(a, w)| holds(a, w))
        }
        (Value::Null, Value::Array(items)) | (Value::Array(items), Value::Null) => items.is_empty(),
        (Value::Object(fields), Value::Null) => fields.is_empty(),
        _ => actual == wanted,
    }
}

impl Reason for OwnReason {
    fn note(&self, outcome: Outcome) -> Option<Note> {
        Some(match (self, outcome) {
            (Self::NameTaken(taken), _) => Note::warning("NameTaken", taken),
            (Self::Missing(kind), Outcome::Done(name)) => {
                Note::normal("Created", format!("Created {kind} {name}"))
            }
            (Self::Drifted(kind), Outcome::Done(name)) => {
                Note::normal("Updated", format!("Updated {kind} {name}"))
            }
            (Self::Missing(_), Outcome::Refused(error)) => Note::warning("FailedCreate", error),
            (Self::Drifted(_), Outcome::Refused(error)) => Note::warning("FailedUpdate", error),
            (_, Outcome::Waiting) => return None,
        })
    }
}

/// A plan's text already names the object of a write.
impl fmt::Debug for OwnReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Missing(_) => f.write_str("Missing"),
            Self::Drifted(_) => f.write_str("Drifted"),
            Self::NameTaken(taken) => write!(f, "{taken}"),
        }
    }
}

impl fmt::Display for NameTaken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} exists and is not ours", self.kind, self.key.name)
    }
}

impl std::error::Error for NameTaken {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_object_holds_what_is_wanted_whatever_else_it_has() {
        let actual = json!({"size": 1, "ports": [{"port": 80, "protocol": "TCP"}], "labels": {}});
        for (wanted, expected) in [
            (json!({"ports": [{"port": 80}]}), true),
            (json!({"labels": null, "command": [], "other": null, "more": {}}), true),
            (json!({"ports": [{"port": 80, "protocol": null}]}), false),
            (json!({"ports": []}), false),
            (json!({"size": 2}), false),
            (json!({"more": {"size": 0}}), false),
        ] {
            assert_eq!(holds(&actual, &wanted), expected, "{wanted}");
        }
    }
}
