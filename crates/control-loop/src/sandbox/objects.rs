//! The sandbox's stand-in for the API server: revisions, preconditions, finalizers and little else.

use std::collections::{BTreeMap, BTreeSet};

use flyball_api::{
    ApiError, Labels, Meta, ObjectKey, Resource, ResourceId, Revision, Selector,
    proto::{self, deletion::Propagation},
    views,
    well_known::finalizers,
};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::{Answer, Query, Verb, Write, executor::Written};

#[derive(Default)]
pub(super) struct Objects {
    stored: BTreeMap<(ResourceId, ObjectKey), Value>,
    served: BTreeSet<Resource>,
    /// By their paths.
    pub documents: BTreeMap<String, Value>,
    /// The JSON is empty for an object that is gone.
    changes: Vec<(ResourceId, proto::Object)>,
    revision: u64,
    created: u64,
    writes_seen: u64,
}

impl Objects {
    pub fn get(&self, resource: &ResourceId, key: &ObjectKey) -> Option<&Value> {
        self.stored.get(&(resource.clone(), key.clone()))
    }

    pub fn list(&self, resource: &ResourceId) -> impl Iterator<Item = &Value> {
        self.stored.iter().filter(move |((id, _), _)| id == resource).map(|(_, object)| object)
    }

    pub fn revision(&self) -> Revision {
        Revision(self.revision)
    }

    /// Counts also the writes that failed or changed nothing.
    pub fn writes_seen(&self) -> u64 {
        self.writes_seen
    }

    pub fn served(&self) -> Vec<Resource> {
        self.served.iter().cloned().collect()
    }

    pub fn take_changes(&mut self) -> Vec<(ResourceId, proto::Object)> {
        std::mem::take(&mut self.changes)
    }

    /// Creates or merges, unconditionally. Returns the uid.
    pub fn put(&mut self, resource: &Resource, key: ObjectKey, patch: &Value, now: Timestamp) -> String {
        self.served.insert(resource.clone());
        let old = self.get(&resource.id, &key).cloned();
        let mut new = old.clone().unwrap_or_else(|| {
            self.created += 1;
            json!({"metadata": {
                "namespace": key.namespace, "name": key.name, "uid": format!("uid-{}", self.created),
                "creationTimestamp": now, "generation": 1,
            }})
        });
        json_patch::merge(&mut new, patch);
        let meta = meta(&new);
        if old.as_ref().is_some_and(|old| old["spec"] != new["spec"]) {
            new["metadata"]["generation"] = json!(meta.generation + 1);
        }
        let is_held = !meta.finalizers.is_empty() || new["spec"]["finalizers"].get(0).is_some();
        if meta.deletion_grace_period_seconds == Some(0) && !is_held {
            self.remove(&resource.id, &key);
        } else if old.as_ref() != Some(&new) {
            new["metadata"]["resourceVersion"] = json!(Revision(self.revision + 1));
            self.commit(&resource.id, &key, new.to_string());
            self.stored.insert((resource.id.clone(), key), new);
        }
        meta.uid.to_string()
    }

    pub fn remove(&mut self, resource: &ResourceId, key: &ObjectKey) {
        self.stored.remove(&(resource.clone(), key.clone()));
        self.commit(resource, key, String::new());
    }

    pub fn send(&mut self, write: Write, now: Timestamp) -> Result<Written, ApiError> {
        self.writes_seen += 1;
        self.check(&write).map_err(|error| error.at(self.revision()))?;
        let Write { resource, mut key, subresource, verb, seen_lists, .. } = write;
        let patch = match verb {
            Verb::Create(binding) if subresource == "binding" => {
                json!({"spec": {"nodeName": binding["target"]["name"]}})
            }
            Verb::Create(_) if subresource == "eviction" => {
                self.deletion(&resource, &key, &Default::default(), now)
            }
            Verb::Create(body) => {
                if key.name.is_empty() {
                    key.name = format!("{}{}", meta(&body).generate_name, self.created + 1).into();
                }
                Value::clone(&body)
            }
            Verb::Patch(mut patch) => {
                if let Some((seen, live)) = seen_lists.zip(self.get(&resource.id, &key)) {
                    views::keep_unseen(&mut patch, &seen, live);
                }
                patch
            }
            Verb::Delete(deletion) => self.deletion(&resource, &key, &deletion, now),
            Verb::DeleteCollection(options) => {
                let inside = self.list(&resource.id).map(meta).filter(|meta| meta.namespace == key.namespace);
                for key in inside.map(|meta| meta.key()).collect::<Vec<_>>() {
                    let deletion = self.deletion(&resource, &key, &options, now);
                    self.put(&resource, key, &deletion, now);
                }
                return Ok(Written { revision: self.revision(), name: String::new() });
            }
        };
        let name = key.name.to_string();
        self.put(&resource, key, &patch, now);
        Ok(Written { revision: self.revision(), name })
    }

    /// A `scale` is the object itself, with its selector as text. A list takes no account of selectors.
    pub fn answer(&self, query: &Query) -> Answer {
        match query {
            Query::Path(path) => {
                let missing = || {
                    ApiError::new(flyball_api::ErrorReason::NotFound, format_args!("nothing is at {path}"))
                };
                Ok(vec![self.documents.get(&path.to_string()).ok_or_else(missing)?.to_string()])
            }
            Query::List(selection) => {
                Ok(self.list(&selection.resource.as_str().into()).map(Value::to_string).collect())
            }
            Query::Get(proto::Target { resource, namespace, name, subresource, .. }) => {
                let resource = resource.as_str().into();
                let found = self.get(&resource, &ObjectKey::new(namespace, name));
                let mut object = found.ok_or_else(|| ApiError::not_found(&resource, name))?.clone();
                if subresource == "scale" {
                    let labels: Labels =
                        serde_json::from_value(object["spec"]["selector"]["matchLabels"].take())
                            .unwrap_or_default();
                    object["spec"]["selector"] = json!("");
                    object["status"]["selector"] = json!(
                        Selector::exactly(labels.iter().map(|(k, v)| (k.clone(), v.clone()))).to_string()
                    );
                }
                Ok(vec![object.to_string()])
            }
        }
    }

    fn check(&self, write: &Write) -> Result<(), ApiError> {
        let (id, name) = (&write.resource.id, write.key.name.as_str());
        if let Some(owner) = &write.live_owner {
            let found =
                self.get(&owner.resource.as_str().into(), &ObjectKey::new(&owner.namespace, &owner.name));
            if !found.map(meta).is_some_and(|found| found.uid.as_str() == owner.uid && !found.is_deleting()) {
                return Err(ApiError::conflict(id, name, "its owner is gone or going"));
            }
        }
        let conditions = |body: &Value| {
            let seen = meta(&json!({"metadata": {
                "uid": body["metadata"]["uid"].as_str().unwrap_or_default(),
                "resourceVersion": body["metadata"]["resourceVersion"].as_str().unwrap_or("0"),
            }}));
            (seen.uid.to_string(), seen.revision.0)
        };
        let (uid, revision) = match &write.verb {
            Verb::DeleteCollection(_) => return Ok(()),
            Verb::Create(body) => conditions(body),
            Verb::Patch(patch) => conditions(patch),
            Verb::Delete(deletion) => (deletion.if_uid().to_owned(), deletion.if_revision()),
        };
        match (self.get(id, &write.key).map(meta), write.creates_object()) {
            (None, true) => Ok(()),
            (Some(_), true) => Err(ApiError::already_exists(id, name)),
            (None, false) => Err(ApiError::not_found(id, name)),
            (Some(live), false)
                if [live.uid.as_str(), ""].contains(&uid.as_str())
                    && [live.revision.0, 0].contains(&revision) =>
            {
                Ok(())
            }
            (Some(_), false) => Err(ApiError::conflict(id, name, "it has changed")),
        }
    }

    /// The patch that marks an object as being deleted.
    fn deletion(
        &self,
        resource: &Resource,
        key: &ObjectKey,
        options: &proto::Deletion,
        now: Timestamp,
    ) -> Value {
        let object = self.get(&resource.id, key).unwrap_or(&Value::Null);
        let is_finished = matches!(object["status"]["phase"].as_str(), Some("Succeeded" | "Failed"));
        let is_running = resource.kind == "Pod" && object["spec"]["nodeName"].is_string() && !is_finished;
        let grace = if is_running { options.grace_period_seconds.unwrap_or(30) } else { 0 };
        let Meta { mut finalizers, deletion_timestamp, .. } = meta(object);
        let added = match options.propagation() {
            Propagation::Foreground => Some(finalizers::FOREGROUND.into()),
            Propagation::Orphan => Some(finalizers::ORPHAN.into()),
            Propagation::Default | Propagation::Background => None,
        };
        finalizers.extend(added.filter(|added| !finalizers.contains(added)));
        json!({"metadata": {
            "deletionTimestamp": deletion_timestamp.unwrap_or(crate::after_seconds(now, grace)),
            "deletionGracePeriodSeconds": grace, "finalizers": finalizers,
        }})
    }

    fn commit(&mut self, resource: &ResourceId, key: &ObjectKey, json: String) {
        self.revision += 1;
        let object = proto::Object {
            namespace: key.namespace.to_string(),
            name: key.name.to_string(),
            json,
            ..Default::default()
        };
        self.changes.push((resource.clone(), object));
    }
}

fn meta(object: &Value) -> Meta {
    serde_json::from_value(object["metadata"].clone()).expect("a test's objects have well-formed metadata")
}
