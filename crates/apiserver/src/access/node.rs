//! What a node's agent may do beyond its role: all of it concerns its own node.
//!
//! [`Node::may`] judges a request by its address. [`Node::check_write`] then judges the object, in the
//! very state that is about to be committed.

use flyball_api::{
    ApiError, FieldSelector, ObjectKey,
    volumes::{LOCAL_FOLDER, LOCAL_NODE, MAKE_FOLDER},
};
use serde_json::Value;

use crate::{
    Attributes, Cache, Detail, Operation, Review, Selection, User,
    json::{at, items, text},
    registry::PODS,
};

const GROUP: &str = "system:nodes";
const LEASE_NAMESPACE: &str = "kube-node-lease";
/// Labels under this domain are how administrators tell nodes apart, so no node sets its own.
const RESTRICTED_LABELS: &str = "node-restriction.kubernetes.io";
const VOLUME_FIELDS: [&str; 3] = ["spec", "metadata.labels", "metadata.ownerReferences"];

#[derive(Clone, Copy)]
pub struct Node<'a>(&'a str);

impl<'a> Node<'a> {
    pub fn of(user: &'a User) -> Option<Self> {
        user.name.strip_prefix("system:node:").filter(|name| !name.is_empty() && user.is_in(GROUP)).map(Self)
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
            ("csinodes.storage.k8s.io", "", "get" | "update" | "patch") => name == self.0,
            ("volumeattachments.storage.k8s.io", "", "get") => {
                existing()?.to_value(Detail::WithoutManagedFields)["spec"]["nodeName"] == self.0
            }
            ("nodes", "" | "status", "get" | "list" | "watch" | "update" | "patch")
            | ("nodes", "", "attend") => name == self.0,
            ("leases.coordination.k8s.io", "", "create") => namespace == LEASE_NAMESPACE,
            ("leases.coordination.k8s.io", "", "get" | "update" | "patch") => {
                namespace == LEASE_NAMESPACE && name == self.0
            }
            ("pods", "", "list" | "watch") => selection
                .and_then(|it| it.fields.required("spec.nodeName"))
                .is_some_and(|node| node == self.0),
            ("pods", "", "get" | "delete") | ("pods", "status", "get" | "update" | "patch") => {
                self.runs(&existing()?.to_value(Detail::WithoutManagedFields))
            }
            ("secrets", "", "get") if self.mounts_with(cache, namespace, name) => true,
            ("secrets" | "configmaps" | "persistentvolumeclaims", "", "get" | "list" | "watch")
            | ("serviceaccounts", "", "get")
            | ("serviceaccounts", "token", "create") => self.uses(cache, resource.as_str(), namespace, name),
            ("persistentvolumes", "", "get") => {
                existing()?.labels().get(LOCAL_NODE).is_some_and(|home| home == self.0)
                    || self.mounts(cache, name)
            }
            ("persistentvolumes", "", "patch") => {
                existing()?.labels().get(LOCAL_NODE).is_some_and(|home| home == self.0)
            }
            ("persistentvolumes", "", "list" | "watch") => {
                let mut labels = selection.iter().flat_map(|selection| selection.labels.required_labels());
                labels.any(|(key, value)| key == LOCAL_NODE && value == self.0) || self.mounts(cache, name)
            }
            _ => false,
        })
    }

    pub fn check_write(self, review: &Review) -> Result<(), String> {
        let (old, new) = (review.old.unwrap_or(&Value::Null), &*review.object);
        let changes = |path| review.operation == Operation::Update && at(old, path) != at(new, path);
        let fault = match review.resource.id.as_str() {
            "nodes" | "leases.coordination.k8s.io" | "csinodes.storage.k8s.io"
                if review.key.name != self.0 =>
            {
                "write for another node"
            }
            "nodes" if !restricted_labels(old).eq(restricted_labels(new)) => "change its restricted labels",
            "nodes" if changes("spec.taints") => "change its taints",
            "nodes" if changes("metadata.ownerReferences") => "change its owners",
            "pods" if !self.runs(old) => "write a pod that is not bound to it",
            "pods" if changes("metadata.labels") => "change a pod's labels",
            "persistentvolumes"
                if VOLUME_FIELDS.into_iter().any(changes)
                    || !lifts_only_its_finalizer(old, new)
                    || !removes_only_its_annotation(old, new) =>
            {
                "change a volume, beyond removing its own finalizer and annotation"
            }
            _ => return Ok(()),
        };
        Err(format!("node {:?} is not allowed to {fault}", self.0))
    }

    pub fn runs(self, pod: &Value) -> bool {
        pod["spec"]["nodeName"] == self.0
    }

    /// Whether one of the node's pods refers to this object, which need not exist.
    fn uses(self, cache: &Cache, resource: &str, namespace: &str, name: &str) -> bool {
        if namespace.is_empty() || name.is_empty() {
            return false;
        }
        let pods = cache.select(&self.pods());
        let mut neighbours = pods.iter().filter(|pod| pod.key().namespace == namespace);
        neighbours.any(|pod| refers_to(&pod.to_value(Detail::WithoutManagedFields), resource, name))
    }

    fn pods(self) -> Selection {
        Selection { fields: FieldSelector::equal("spec.nodeName", self.0), ..Selection::all(PODS) }
    }

    /// Whether a CSI volume of one of the node's pods is staged or published with this Secret.
    fn mounts_with(self, cache: &Cache, namespace: &str, name: &str) -> bool {
        let read = |resource: &str, key: &ObjectKey| {
            cache
                .get(&resource.into(), key)
                .map_or(Value::Null, |it| it.to_value(Detail::WithoutManagedFields))
        };
        let needs_it = |claim: ObjectKey| {
            let bound = read("persistentvolumeclaims", &claim);
            let volume =
                read("persistentvolumes", &ObjectKey::cluster_wide(text(&bound["spec"]["volumeName"])));
            let named = |path| {
                ObjectKey::new(text(&at(&volume, path)["namespace"]), text(&at(&volume, path)["name"]))
            };
            let secrets = ["spec.csi.nodeStageSecretRef", "spec.csi.nodePublishSecretRef"].map(named);
            named("spec.claimRef") == claim && secrets.contains(&ObjectKey::new(namespace, name))
        };
        cache.select(&self.pods()).iter().any(|pod| {
            claims(&pod.to_value(Detail::WithoutManagedFields))
                .any(|claim| needs_it(pod.key().sibling(claim)))
        })
    }

    /// Whether a volume is bound to a claim that one of the node's pods uses.
    fn mounts(self, cache: &Cache, volume: &str) -> bool {
        cache.get(&"persistentvolumes".into(), &ObjectKey::cluster_wide(volume)).is_some_and(|volume| {
            let claim = &volume.to_value(Detail::WithoutManagedFields)["spec"]["claimRef"];
            self.uses(cache, "persistentvolumeclaims", text(&claim["namespace"]), text(&claim["name"]))
        })
    }
}

fn lifts_only_its_finalizer(old: &Value, new: &Value) -> bool {
    let [old, new] = [old, new].map(|volume| items(&volume["metadata"]["finalizers"]));
    old == new || old.iter().filter(|held| *held != LOCAL_FOLDER).eq(new)
}

fn removes_only_its_annotation(old: &Value, new: &Value) -> bool {
    let [old, new] =
        [old, new].map(|volume| volume["metadata"]["annotations"].as_object().cloned().unwrap_or_default());
    old == new || old.iter().filter(|(key, _)| *key != MAKE_FOLDER).eq(&new)
}

/// An ephemeral volume's claim is named after its pod and itself.
fn claims(pod: &Value) -> impl Iterator<Item = String> {
    items(&pod["spec"]["volumes"]).iter().filter_map(|volume| match volume["ephemeral"].is_object() {
        true => Some(format!("{}-{}", text(&pod["metadata"]["name"]), text(&volume["name"]))),
        false => volume["persistentVolumeClaim"]["claimName"].as_str().map(String::from),
    })
}

fn restricted_labels(node: &Value) -> impl Iterator<Item = (&String, &Value)> {
    let is_restricted =
        |key: &str| key.split_once('/').is_some_and(|(domain, _)| domain.ends_with(RESTRICTED_LABELS));
    node["metadata"]["labels"].as_object().into_iter().flatten().filter(move |(key, _)| is_restricted(key))
}

fn refers_to(pod: &Value, resource: &str, name: &str) -> bool {
    let (in_spec, in_container): (&[&str], &[&str]) = match resource {
        "secrets" => (
            &[
                "imagePullSecrets.name",
                "volumes.secret.secretName",
                "volumes.projected.sources.secret.name",
                "volumes.csi.nodePublishSecretRef.name",
            ],
            &["env.valueFrom.secretKeyRef.name", "envFrom.secretRef.name"],
        ),
        "configmaps" => (
            &["volumes.configMap.name", "volumes.projected.sources.configMap.name"],
            &["env.valueFrom.configMapKeyRef.name", "envFrom.configMapRef.name"],
        ),
        "persistentvolumeclaims" => return claims(pod).any(|claim| claim == name),
        "serviceaccounts" => (&["serviceAccountName"], &[]),
        _ => return false,
    };
    let spec = &pod["spec"];
    let containers = ["initContainers", "containers", "ephemeralContainers"].map(|list| &spec[list]);
    in_spec.iter().any(|path| holds(spec, path, name))
        || in_container.iter().any(|path| containers.iter().any(|list| holds(list, path, name)))
}

/// Whether `name` is at a dotted `path`, which passes through every item of each list on its way.
fn holds(value: &Value, path: &str, name: &str) -> bool {
    match (value, path.split_once('.')) {
        (Value::Array(items), _) => items.iter().any(|item| holds(item, path, name)),
        (_, Some((field, rest))) => holds(&value[field], rest, name),
        (_, None) => value[path] == name,
    }
}
