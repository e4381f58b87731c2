//! One change to one object, with the conditions under which it still makes sense.
//!
//! Every change to an existing object names its uid, so it never affects a newer object of the same name.

use std::{fmt, sync::Arc};

use flyball_api::{
    ApiError, Kind, Meta, ObjectKey, OwnerReference, Resource,
    proto::{self, deletion::Propagation},
    views,
};
use flyball_client::Client;
use serde_json::{Map, Value, json};

/// One change to one object, with the conditions under which it still makes sense.
///
/// A write whose conditions no longer hold changes nothing, and its key is planned again.
///
/// ```
/// # use flyball_control_loop::{kinds::Deployment, *};
/// let mut web = Deployment { metadata: Meta::named(&ObjectKey::new("shop", "web")), ..Default::default() };
/// let scale = |deployment: &mut Deployment| deployment.spec.replicas = Some(3);
/// assert_eq!(Write::update(&web, scale).unwrap().to_string(), "patch Deployment web");
/// scale(&mut web);
/// assert_eq!(Write::update(&web, scale), None);
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Write {
    /// The resource that is written to.
    pub resource: Resource,
    /// The name is empty when the server is to generate one, and for a whole collection.
    pub key: ObjectKey,
    /// Such as `status`, or empty for the object itself.
    pub subresource: &'static str,
    /// What is done.
    pub verb: Verb,
    /// See [`while_alive`](Self::while_alive).
    pub live_owner: Option<proto::Owner>,
    /// For a patch: the lists that it replaces, as they were seen.
    pub(crate) seen_lists: Option<Value>,
    /// See [`deferrable`](Self::deferrable).
    pub(crate) is_deferrable: bool,
}

/// What a write does.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Verb {
    /// Posts this JSON, which the copies of a write share.
    Create(Arc<Value>),
    /// A JSON merge patch.
    Patch(Value),
    /// Deletes one object.
    Delete(proto::Deletion),
    /// Deletes every object of the resource in a namespace.
    DeleteCollection(proto::Deletion),
}

impl Write {
    /// Creates `object`, with no owner but those that it names.
    pub fn create<K: Kind>(object: &K) -> Self {
        Self::new(K::resource(), object.meta(), Verb::Create(object.encode().into()))
    }

    /// Creates `object` beside `owner` and under its control, unless `owner` is on its way out.
    pub fn create_for<K: Kind>(owner: &impl Kind, mut object: K) -> Self {
        let meta = object.meta_mut();
        meta.owner_references.push(OwnerReference::controller(owner));
        if meta.namespace.is_empty() && K::resource().is_namespaced() {
            meta.namespace = owner.meta().namespace.clone();
        }
        Self::create(&object).while_alive(owner)
    }

    /// Posts `body` to a subresource of `object`, such as a pod's `binding`.
    pub fn post<K: Kind>(object: &K, subresource: &'static str, body: Value) -> Self {
        Self { subresource, ..Self::new(K::resource(), object.meta(), Verb::Create(body.into())) }
    }

    /// Patches in what `edit` changes, provided that the object is still at the revision that was seen.
    /// It is `None` if `edit` changes nothing.
    ///
    /// Fields that `K` lacks stay as they are, also in the items of a list that changes. An edited item is
    /// known by its `name`, `type`, `key` or the like, and otherwise by its position.
    pub fn update<K: Kind + PartialEq>(object: &K, edit: impl FnOnce(&mut K)) -> Option<Self> {
        let mut edited = object.clone();
        edit(&mut edited);
        Self::between(object, &edited)
    }

    // Apart from `update`, so that it is compiled once for each kind and not once for each call.
    fn between<K: Kind + PartialEq>(seen: &K, edited: &K) -> Option<Self> {
        if edited == seen {
            return None;
        }
        Some(Self::between_json(K::resource(), seen.meta(), &seen.encode(), edited.encode()))
    }

    fn between_json(resource: &Resource, meta: &Meta, seen: &Value, edited: Value) -> Self {
        let patch = difference(seen, edited);
        let seen_lists = views::replaced_lists(seen, &patch);
        Self { seen_lists, ..Self::patch(resource, meta, patch) }
    }

    /// Like [`update`](Self::update), through the `status` subresource.
    pub fn update_status<K: Kind + PartialEq>(object: &K, edit: impl FnOnce(&mut K)) -> Option<Self> {
        Some(Self::update(object, edit)?.through("status"))
    }

    /// A merge patch, which must be a JSON object, for an object of any kind at the revision that was seen.
    /// Its lists replace the object's whole.
    pub fn patch(resource: &Resource, seen: &Meta, mut patch: Value) -> Self {
        // `Meta` omits fields that are `false`. Sending the references as they were seen lets the server keep
        // those fields.
        let seen_lists = patch["metadata"]["ownerReferences"]
            .is_array()
            .then(|| json!({"metadata": {"ownerReferences": seen.owner_references}}));
        patch["metadata"]["uid"] = json!(seen.uid);
        patch["metadata"]["resourceVersion"] = json!(seen.revision);
        Self { seen_lists, ..Self::new(resource, seen, Verb::Patch(patch)) }
    }

    /// Deletes this object, whatever has happened to it since it was seen.
    pub fn delete<K: Kind>(object: &K) -> Self {
        Self::delete_any(K::resource(), object.meta()).at_any_revision()
    }

    /// Deletes this object, provided that it is still at the revision that was seen.
    pub fn delete_if_unchanged<K: Kind>(object: &K) -> Self {
        Self::delete_any(K::resource(), object.meta())
    }

    /// Deletes an object of any kind at the revision that was seen. Its dependents follow in the background.
    pub fn delete_any(resource: &Resource, seen: &Meta) -> Self {
        let deletion = proto::Deletion {
            if_uid: Some(seen.uid.to_string()),
            if_revision: Some(seen.revision.0),
            propagation: Propagation::Background.into(),
            grace_period_seconds: None,
        };
        Self::new(resource, seen, Verb::Delete(deletion))
    }

    /// Deletes every object of a resource in a namespace.
    pub fn delete_collection(resource: &Resource, namespace: &str) -> Self {
        Self::new(
            resource,
            &Meta::named(&ObjectKey::new(namespace, "")),
            Verb::DeleteCollection(Default::default()),
        )
        .propagating(Propagation::Background)
    }

    /// Sends the write to a subresource, such as `status` or `scale`.
    pub fn through(self, subresource: &'static str) -> Self {
        Self { subresource, ..self }
    }

    /// For an update: replaces each list that changes whole, with no field that the type lacks. For long lists
    /// that are the controller's alone, that halves the request.
    pub fn replacing_lists(self) -> Self {
        Self { seen_lists: None, ..self }
    }

    /// Says that this write, typically a status, is less urgent than the objects that its plan creates. In a plan
    /// of one stage that creates any, it is sent a moment after them.
    #[doc(hidden)]
    pub fn deferrable(self) -> Self {
        Self { is_deferrable: true, ..self }
    }

    /// Commits only while `owner` exists and is not being deleted.
    pub fn while_alive<K: Kind>(self, owner: &K) -> Self {
        self.with_live_owner(K::resource(), owner.meta())
    }

    fn with_live_owner(self, resource: &Resource, meta: &Meta) -> Self {
        let owner = proto::Owner {
            resource: resource.id.to_string(),
            namespace: meta.namespace.to_string(),
            name: meta.name.to_string(),
            uid: meta.uid.to_string(),
        };
        Self { live_owner: Some(owner), ..self }
    }

    /// Drops the condition on the revision, and keeps the one on the uid.
    pub fn at_any_revision(mut self) -> Self {
        match &mut self.verb {
            Verb::Patch(patch) => {
                drop(patch["metadata"].as_object_mut().map(|meta| meta.remove("resourceVersion")))
            }
            Verb::Delete(deletion) => deletion.if_revision = None,
            Verb::Create(_) | Verb::DeleteCollection(_) => {}
        }
        self
    }

    /// For a delete: what becomes of the dependents.
    pub fn propagating(mut self, propagation: Propagation) -> Self {
        if let Verb::Delete(deletion) | Verb::DeleteCollection(deletion) = &mut self.verb {
            deletion.set_propagation(propagation);
        }
        self
    }

    /// For a delete: without waiting for a pod's node to stop it.
    pub fn at_once(mut self) -> Self {
        if let Verb::Delete(deletion) | Verb::DeleteCollection(deletion) = &mut self.verb {
            deletion.grace_period_seconds = Some(0);
        }
        self
    }

    pub(crate) fn creates_object(&self) -> bool {
        matches!(self.verb, Verb::Create(_)) && self.subresource.is_empty()
    }

    pub(crate) async fn send(
        self,
        client: &Client,
        options: proto::WriteOptions,
    ) -> Result<proto::WriteResponse, ApiError> {
        let Self { resource, key, subresource, verb, live_owner, seen_lists, .. } = self;
        let target = Some(proto::Target::new(&resource, &key).subresource(subresource));
        let seen_json = seen_lists.as_ref().map(text).unwrap_or_default();
        let options = Some(proto::WriteOptions { live_owner, seen_json, ..options });
        match verb {
            Verb::Create(body) => {
                client.create(proto::CreateRequest { target, json: text(&body), options }).await
            }
            Verb::Patch(patch) => {
                let json = text(&patch);
                client.patch(proto::PatchRequest { target, json, options, ..Default::default() }).await
            }
            Verb::Delete(deletion) => {
                client.delete(proto::DeleteRequest { target, deletion: Some(deletion), options }).await
            }
            Verb::DeleteCollection(deletion) => {
                let selection = Some(proto::Selection::all(&resource).namespace(&key.namespace));
                let request = proto::DeleteCollectionRequest { selection, deletion: Some(deletion), options };
                client.delete_collection(request).await
            }
        }
    }

    pub(crate) fn new(resource: &Resource, meta: &Meta, verb: Verb) -> Self {
        Self {
            resource: resource.clone(),
            key: meta.key(),
            subresource: "",
            verb,
            live_owner: None,
            seen_lists: None,
            is_deferrable: false,
        }
    }
}

/// Several times as fast as `to_string`, which goes through a formatter.
pub(crate) fn text(json: &Value) -> String {
    serde_json::to_string(json).expect("a JSON value has text for its keys")
}

/// The merge patch that turns `old` into `new`.
fn difference(old: &Value, new: Value) -> Value {
    match (old, new) {
        (Value::Object(old), Value::Object(new)) => {
            let removed = old.keys().filter(|field| !new.contains_key(*field));
            let mut patch: Map<_, _> = removed.map(|field| (field.clone(), Value::Null)).collect();
            for (field, new) in new {
                let old = old.get(&field).unwrap_or(&Value::Null);
                if *old != new {
                    patch.insert(field, difference(old, new));
                }
            }
            patch.into()
        }
        (_, new) => new,
    }
}

/// Such as `patch Deployment web/status`. The namespace is left out.
impl fmt::Display for Write {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (verb, prefix) = match &self.verb {
            Verb::Create(body) => ("create", body["metadata"]["generateName"].as_str()),
            Verb::Patch(_) => ("patch", None),
            Verb::Delete(_) | Verb::DeleteCollection(_) => ("delete", None),
        };
        match self.key.name.as_str() {
            "" => write!(f, "{verb} {} {}*", self.resource.kind, prefix.unwrap_or_default())?,
            name => write!(f, "{verb} {} {name}", self.resource.kind)?,
        }
        match self.subresource {
            "" => Ok(()),
            subresource => write!(f, "/{subresource}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use flyball_api::kinds::ReplicaSet;

    use super::*;

    #[test]
    fn an_update_is_a_guarded_patch_of_what_changed() {
        let seen = r#"{"metadata": {"uid": "u", "resourceVersion": "7", "labels": {"a": "1", "b": "2"}}}"#;
        let seen = ReplicaSet::decode(seen).unwrap();
        assert_eq!(Write::update(&seen, |_| {}), None);

        let write = Write::update(&seen, |set| {
            set.metadata.labels.remove("a");
            set.spec.replicas = Some(3);
        });
        let metadata = json!({"uid": "u", "resourceVersion": "7", "labels": {"a": null}});
        assert_eq!(write.unwrap().verb, Verb::Patch(json!({"metadata": metadata, "spec": {"replicas": 3}})));
    }
}
