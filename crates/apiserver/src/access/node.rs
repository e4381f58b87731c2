//! What a node's agent may do beyond its role: all of it concerns its own node.
//!
//! [`Node::may`] is Kubernetes' node authorizer, which judges a request by its attributes. [`restriction`] then
//! judges what is written.

pub mod restriction;

use flyball_api::{
    ApiError, FieldSelector, Kind, ObjectKey,
    kinds::Pod,
    references,
    volumes::LOCAL_NODE,
    well_known::{annotations::MIRROR_POD, namespaces},
};
use serde_json::Value;

use crate::{
    Attributes, Cache, Detail, Selection, User,
    json::{at, text},
    registry::PODS,
    users::{NODE_PREFIX, NODES_GROUP},
};

#[derive(Clone, Copy)]
pub struct Node<'a>(&'a str);

impl<'a> Node<'a> {
    pub fn of(user: &'a User) -> Option<Self> {
        user.name
            .strip_prefix(NODE_PREFIX)
            .filter(|name| !name.is_empty() && user.is_in(NODES_GROUP))
            .map(Self)
    }

    /// An agent cleans up after a pod or volume that is gone, so for those it is told NotFound.
    pub fn may(self, cache: &Cache, attributes: &Attributes) -> Result<bool, ApiError> {
        let Attributes { verb, resource, subresource, namespace, name, selection } = *attributes;
        let existing = || {
            let revision = cache.revision();
            let object = cache.get(resource, &ObjectKey::new(namespace, name));
            object.ok_or_else(|| ApiError::not_found(resource, name).at(revision))
        };
        Ok(match (resource.as_str(), subresource, verb) {
            ("nodes" | "csinodes.storage.k8s.io", "", "create") => true,
            ("csinodes.storage.k8s.io", "", "get" | "update" | "patch" | "delete") => name == self.0,
            ("volumeattachments.storage.k8s.io", "", "get") => {
                existing()?.to_value(Detail::WithoutManagedFields)["spec"]["nodeName"] == self.0
            }
            ("nodes", "", "get" | "list" | "watch" | "attend")
            | ("nodes", "" | "status", "update" | "patch") => name == self.0,
            ("leases.coordination.k8s.io", "", "create") => namespace == namespaces::NODE_LEASE,
            ("leases.coordination.k8s.io", "", "get" | "update" | "patch" | "delete") => {
                namespace == namespaces::NODE_LEASE && name == self.0
            }
            ("pods", "", "list" | "watch") => selection
                .and_then(|it| it.fields.required("spec.nodeName"))
                .is_some_and(|node| node == self.0),
            ("pods", "", "get" | "delete")
            | ("pods", "status", "update" | "patch")
            | ("pods", "eviction", "create") => existing()?.stored().node.as_deref() == Some(self.0),
            ("secrets", "", "get") if self.mounts_with(cache, namespace, name) => true,
            ("secrets" | "configmaps" | "persistentvolumeclaims", "", "get" | "list" | "watch")
            | ("serviceaccounts", "", "get")
            | ("serviceaccounts", "token", "create") => self.uses(cache, resource.as_str(), namespace, name),
            ("persistentvolumes", "", "get") => {
                existing()?.labels().get(LOCAL_NODE).is_some_and(|node| node == self.0)
                    || self.mounts(cache, name)
            }
            ("persistentvolumes", "", "patch") => {
                existing()?.labels().get(LOCAL_NODE).is_some_and(|node| node == self.0)
            }
            ("persistentvolumes", "", "list" | "watch") => {
                let mut labels = selection.iter().flat_map(|selection| selection.labels.required_labels());
                labels.any(|(key, value)| key == LOCAL_NODE && value == self.0) || self.mounts(cache, name)
            }
            _ => false,
        })
    }

    fn runs(self, pod: &Value) -> bool {
        pod["spec"]["nodeName"] == self.0
    }

    /// Whether one of the node's pods refers to this object, which need not exist.
    fn uses(self, cache: &Cache, resource: &str, namespace: &str, name: &str) -> bool {
        if namespace.is_empty() || name.is_empty() {
            return false;
        }
        self.pods(cache, namespace).any(|pod| refers_to(&pod, resource, name))
    }

    /// Those of its pods that give it rights, in one namespace or, with an empty one, in all.
    fn pods(self, cache: &Cache, namespace: &str) -> impl Iterator<Item = Pod> {
        let own = Selection { fields: FieldSelector::equal("spec.nodeName", self.0), ..Selection::all(PODS) };
        let pods = cache.select(&own).into_iter();
        pods.filter(move |pod| namespace.is_empty() || pod.key().namespace == namespace)
            .filter_map(|pod| Pod::decode(&pod.to_json(Detail::WithoutManagedFields)).ok())
            .filter(|pod| pod.metadata.annotation(MIRROR_POD).is_none())
    }

    /// Whether a CSI volume of one of the node's pods is staged or published with this Secret.
    fn mounts_with(self, cache: &Cache, namespace: &str, name: &str) -> bool {
        let needs_it = |volume: Value| {
            let paths = ["spec.csi.nodeStageSecretRef", "spec.csi.nodePublishSecretRef"];
            paths.map(|path| key_at(&volume, path)).contains(&ObjectKey::new(namespace, name))
        };
        self.pods(cache, "").any(|pod| claimed_volumes(cache, &pod).any(needs_it))
    }

    /// Whether a volume is bound to a claim that one of the node's pods uses.
    fn mounts(self, cache: &Cache, volume: &str) -> bool {
        cache.get(&"persistentvolumes".into(), &ObjectKey::cluster_wide(volume)).is_some_and(|volume| {
            let claim = &volume.to_value(Detail::WithoutManagedFields)["spec"]["claimRef"];
            self.uses(cache, "persistentvolumeclaims", text(&claim["namespace"]), text(&claim["name"]))
        })
    }
}

/// Null if there is no such object.
fn read(cache: &Cache, resource: &str, key: &ObjectKey) -> Value {
    cache.get(&resource.into(), key).map_or(Value::Null, |it| it.to_value(Detail::WithoutManagedFields))
}

/// The volumes that are bound to the pod's claims, and name those claims in turn.
fn claimed_volumes(cache: &Cache, pod: &Pod) -> impl Iterator<Item = Value> {
    references::claims(pod).map(|it| it.claim).filter_map(|key| {
        let claim = read(cache, "persistentvolumeclaims", &key);
        let volume =
            read(cache, "persistentvolumes", &ObjectKey::cluster_wide(text(&claim["spec"]["volumeName"])));
        (key_at(&volume, "spec.claimRef") == key).then_some(volume)
    })
}

fn key_at(object: &Value, path: &str) -> ObjectKey {
    let reference = at(object, path);
    ObjectKey::new(text(&reference["namespace"]), text(&reference["name"]))
}

fn refers_to(pod: &Pod, resource: &str, name: &str) -> bool {
    match resource {
        "persistentvolumeclaims" => references::claims(pod).any(|it| it.claim.name == name),
        "serviceaccounts" => pod.spec.service_account_name.as_deref() == Some(name),
        _ => {
            let mut sources = references::all(&pod.spec).into_iter().map(|it| it.source);
            sources.any(|source| source.kind.resource().id.as_str() == resource && source.name == name)
        }
    }
}
