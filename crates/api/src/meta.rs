//! The metadata that every object has, less `managedFields`.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use crate::{
    Kind, ObjectKey, Resource, Revision, SmallMap, Uid, kinds::is_default, shared::without_spare_capacity,
};

pub type Labels = SmallMap<SmolStr>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Meta {
    #[serde(skip_serializing_if = "is_default")]
    pub name: SmolStr,
    #[serde(skip_serializing_if = "is_default")]
    pub generate_name: SmolStr,
    #[serde(skip_serializing_if = "is_default")]
    pub namespace: SmolStr,
    #[serde(skip_serializing_if = "is_default")]
    pub uid: Uid,
    #[serde(rename = "resourceVersion", skip_serializing_if = "is_default")]
    pub revision: Revision,
    #[serde(skip_serializing_if = "is_default")]
    pub generation: i64,
    #[serde(skip_serializing_if = "is_default")]
    pub creation_timestamp: Timestamp,
    #[serde(skip_serializing_if = "is_default")]
    pub deletion_timestamp: Option<Timestamp>,
    #[serde(skip_serializing_if = "is_default")]
    pub deletion_grace_period_seconds: Option<i64>,
    #[serde(skip_serializing_if = "is_default")]
    pub labels: Labels,
    #[serde(skip_serializing_if = "is_default")]
    pub annotations: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "is_default", deserialize_with = "without_spare_capacity")]
    pub owner_references: Vec<OwnerReference>,
    #[serde(skip_serializing_if = "is_default")]
    pub finalizers: Vec<SmolStr>,
}

impl Meta {
    pub fn named(key: &ObjectKey) -> Self {
        Self { namespace: key.namespace.clone(), name: key.name.clone(), ..Self::default() }
    }

    pub fn key(&self) -> ObjectKey {
        ObjectKey::new(self.namespace.clone(), self.name.clone())
    }

    pub fn is_deleting(&self) -> bool {
        self.deletion_timestamp.is_some()
    }

    pub fn label(&self, key: &str) -> Option<&str> {
        self.labels.get(key).map(SmolStr::as_str)
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations.get(key).map(String::as_str)
    }

    pub fn has_finalizer(&self, finalizer: &str) -> bool {
        self.finalizers.iter().any(|held| held == finalizer)
    }

    /// The one owner that manages this object.
    pub fn controller(&self) -> Option<&OwnerReference> {
        self.owner_references.iter().find(|owner| owner.controller)
    }

    pub fn is_controlled_by(&self, owner: &Meta) -> bool {
        self.controller().is_some_and(|controller| controller.uid == owner.uid)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct OwnerReference {
    pub api_version: SmolStr,
    pub kind: SmolStr,
    pub name: SmolStr,
    pub uid: Uid,
    #[serde(skip_serializing_if = "is_default")]
    pub controller: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub block_owner_deletion: bool,
}

impl OwnerReference {
    /// The reference that a controller puts on what it makes for `owner`.
    pub fn controller<K: Kind>(owner: &K) -> Self {
        Self {
            api_version: K::resource().api_version.clone(),
            kind: K::resource().kind.clone(),
            name: owner.meta().name.clone(),
            uid: owner.meta().uid.clone(),
            controller: true,
            block_owner_deletion: true,
        }
    }

    pub fn is_a(&self, resource: &Resource) -> bool {
        resource.is_named_by(&self.api_version, &self.kind)
    }

    /// Where the owner is, given that it is a `resource`: beside its dependent, or cluster-wide.
    pub fn key(&self, resource: &Resource, dependent: &Meta) -> ObjectKey {
        let namespace =
            if resource.is_namespaced() { dependent.namespace.clone() } else { SmolStr::default() };
        ObjectKey::new(namespace, self.name.clone())
    }
}
