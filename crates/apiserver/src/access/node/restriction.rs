//! NodeRestriction: what a node may not write, whatever its roles grant.
//!
//! It judges the object as the node proposes it, so what a mutating webhook adds is not held against the node.

use std::collections::BTreeSet;

use flyball_api::{
    ApiError, ObjectKey,
    placement::{ARCH_LABEL, HOSTNAME_LABEL, OS_LABEL, REGION_LABEL, ZONE_LABEL},
    references::{self, SourceKind},
    volumes::{FOLDER_MISSING, LOCAL_FOLDER, MAKE_FOLDER},
    well_known::namespaces,
};
use flyball_kinds::Edit;
use itertools::Itertools;
use serde_json::Value;

use super::{Node, claimed_volumes, read};
use crate::{
    Cache, Operation, Review, User,
    access::{policy::Policy, rules::Permission},
    json::{at, items, text},
    pod_spec,
    registry::{PODS, SERVICE_ACCOUNTS},
    users::{NODE_PREFIX, NODES_GROUP},
};

/// Labels in these domains say what a node is trusted with, so they are the administrators'.
const RESERVED_DOMAINS: [&str; 2] = ["kubernetes.io", "k8s.io"];
/// Apart from those in these domains, and these labels.
const NODE_DOMAINS: [&str; 2] = ["kubelet.kubernetes.io", "node.kubernetes.io"];
const NODE_LABELS: [&str; 10] = [
    "beta.kubernetes.io/arch",
    "beta.kubernetes.io/instance-type",
    "beta.kubernetes.io/os",
    "failure-domain.beta.kubernetes.io/region",
    "failure-domain.beta.kubernetes.io/zone",
    ARCH_LABEL,
    HOSTNAME_LABEL,
    OS_LABEL,
    REGION_LABEL,
    ZONE_LABEL,
];
/// The verb that grants tokens for an audience, which takes the place of the resource.
const REQUEST_AUDIENCE: &str = "request-serviceaccounts-token-audience";

/// The error completes "the node is not allowed to".
type CheckResult = Result<(), String>;

/// Passes every write whose user is no node.
pub fn check_write(review: &Review) -> Result<(), ApiError> {
    let Some(node) = Node::of(review.user) else {
        let is_nameless = review.user.name == NODE_PREFIX && review.user.is_in(NODES_GROUP);
        return if is_nameless { Err(review.forbid("the user is a node without a name")) } else { Ok(()) };
    };
    let write = Write { node, review, old: review.old.unwrap_or(&Value::Null), new: review.object };
    let result = match review.resource.id.as_str() {
        "nodes" => write.own_name().and_then(|()| write.node()),
        "csinodes.storage.k8s.io" => write.own_name(),
        "leases.coordination.k8s.io" => write.own_name().and_then(|()| write.lease()),
        "pods" => write.pod(),
        "persistentvolumeclaims" => write.claim(),
        "persistentvolumes" => write.volume(),
        _ => Ok(()),
    };
    result.map_err(|act| review.forbid(node.refusal(&act)))
}

impl Node<'_> {
    /// A node's tokens are bound to its pods, and are for an audience that the pod needs or a role grants.
    pub(in crate::access) fn check_token_request(
        self,
        policy: &Policy,
        cache: &Cache,
        user: &User,
        account: &ObjectKey,
        spec: &Value,
    ) -> Result<(), ApiError> {
        let refuse =
            |act: &str| Err(ApiError::forbidden(&SERVICE_ACCOUNTS, &account.name, self.refusal(act)));
        let [version, kind, name, uid] =
            ["apiVersion", "kind", "name", "uid"].map(|field| text(&spec["boundObjectRef"][field]));
        if (version, kind) != ("v1", "Pod") || name.is_empty() || uid.is_empty() {
            return refuse("request a token that is not bound to a pod by name and uid");
        }
        let pod = read(cache, "pods", &account.sibling(name));
        if pod.is_null() {
            return Err(ApiError::not_found(&PODS, name));
        } else if pod["metadata"]["uid"] != uid || !self.runs(&pod) {
            return refuse("request a token for a pod that is not bound to it");
        }
        let Ok(audience) = items(&spec["audiences"]).iter().map(text).at_most_one() else {
            return refuse("request a token for several audiences");
        };
        let audience = audience.unwrap_or_default();
        let permission = Permission::Resource {
            verb: REQUEST_AUDIENCE,
            group: "",
            resource: audience,
            subresource: "",
            name: &account.name,
        };
        if needs_audience(cache, &pod, audience)
            || policy.allows(cache, user, &account.namespace, &permission)
        {
            return Ok(());
        }
        refuse(&format!("request a token for the audience {audience:?}, which no volume of the pod names"))
    }

    fn refusal(self, act: &str) -> String {
        format!("node {:?} is not allowed to {act}", self.0)
    }
}

fn needs_audience(cache: &Cache, pod: &Value, audience: &str) -> bool {
    let driver_needs_it = |driver: &str| {
        let driver = read(cache, "csidrivers.storage.k8s.io", &ObjectKey::cluster_wide(driver));
        items(&driver["spec"]["tokenRequests"]).iter().any(|request| text(&request["audience"]) == audience)
    };
    pod_spec::token_audiences(&pod["spec"]).contains(audience)
        || pod_spec::csi_drivers(&pod["spec"]).any(driver_needs_it)
        || pod_spec::decode(pod).is_ok_and(|pod| {
            claimed_volumes(cache, &pod).any(|volume| driver_needs_it(text(at(&volume, "spec.csi.driver"))))
        })
}

struct Write<'a> {
    node: Node<'a>,
    review: &'a Review<'a>,
    /// Null for a create.
    old: &'a Value,
    new: &'a Value,
}

impl Write<'_> {
    fn own_name(&self) -> CheckResult {
        require(self.review.key.name == self.node.0, "write for another node")
    }

    fn lease(&self) -> CheckResult {
        require(self.review.key.namespace == namespaces::NODE_LEASE, "write a Lease outside kube-node-lease")
    }

    fn node(&self) -> CheckResult {
        let [old, new] = [self.old, self.new].map(|node| &node["metadata"]["labels"]);
        let keys = [old, new].into_iter().filter_map(Value::as_object).flat_map(|labels| labels.keys());
        let reserved: BTreeSet<_> = keys.filter(|key| old[key] != new[key] && is_reserved(key)).collect();
        if !reserved.is_empty() {
            return Err(format!("modify labels: {}", reserved.iter().join(", ")));
        }
        let source = at(self.new, "spec.configSource");
        require(source.is_null() || source == at(self.old, "spec.configSource"), "set its configSource")?;
        // It may register with taints, but a node that could remove one would attract pods that are kept from it.
        self.keeps(&["spec.taints", "metadata.ownerReferences"])
    }

    fn pod(&self) -> CheckResult {
        match (self.review.operation, self.review.subresource) {
            (Operation::Create, _) => self.mirror_pod(),
            _ if !self.node.runs(self.old) => Err("write a pod that is not bound to it".into()),
            (Operation::Delete, _) => Ok(()),
            (Operation::Update, "status") => self.keeps(&[
                "metadata.labels",
                "status.resourceClaimStatuses",
                "status.extendedResourceClaimStatus",
            ]),
            _ => Err("change more of a pod than its status".into()),
        }
    }

    fn mirror_pod(&self) -> CheckResult {
        let (pod, spec) = (self.new, &self.new["spec"]);
        require(
            pod_spec::is_mirror(pod) && self.node.runs(pod),
            "create a pod other than its own mirror pod",
        )?;
        let node = read(self.review.cache, "nodes", &ObjectKey::cluster_wide(self.node.0));
        let is_own_node = |owner: &Value| {
            (text(&owner["apiVersion"]), text(&owner["kind"])) == ("v1", "Node")
                && ["name", "uid"].iter().all(|field| owner[field] == node["metadata"][field])
                && owner["controller"] == true
                && owner["blockOwnerDeletion"] != true
        };
        require(
            matches!(items(&pod["metadata"]["ownerReferences"]), [owner] if is_own_node(owner)),
            "create a pod whose one owner is not its Node, as a controller that blocks no deletion",
        )?;
        // The ServiceAccount step refuses accounts, tokens and Secrets in any mirror pod.
        let has_endpoints = items(&spec["volumes"]).iter().any(|volume| !volume["glusterfs"].is_null());
        let has_no_config_map_or_claim = pod_spec::decode(pod).is_ok_and(|pod| {
            references::all(&pod.spec).iter().all(|it| it.source.kind != SourceKind::ConfigMap)
                && references::claims(&pod).next().is_none()
        });
        require(
            has_no_config_map_or_claim
                && pod_spec::csi_drivers(spec).next().is_none()
                && items(&spec["resourceClaims"]).is_empty()
                && !has_endpoints,
            "create a pod that refers to other objects",
        )
    }

    fn claim(&self) -> CheckResult {
        let fixed_part = |claim: &Value| {
            let mut claim = claim.clone();
            claim.unset("metadata.managedFields");
            for field in ["capacity", "conditions", "allocatedResources", "allocatedResourceStatuses"] {
                claim.ensure("status").unset(field);
            }
            claim
        };
        require(
            self.review.subresource == "status" && fixed_part(self.old) == fixed_part(self.new),
            "change more of a claim than the progress of its expansion",
        )
    }

    fn volume(&self) -> CheckResult {
        const ACT: &str = "change a volume, beyond its own finalizer and annotations";
        self.keeps(&["spec", "metadata.labels", "metadata.ownerReferences"])?;
        let metadata = [self.old, self.new].map(|volume| &volume["metadata"]);
        let [old, new] = metadata.map(|it| items(&it["finalizers"]));
        require(old == new || old.iter().filter(|held| *held != LOCAL_FOLDER).eq(new), ACT)?;
        let [mut old, mut new] =
            metadata.map(|it| it["annotations"].as_object().cloned().unwrap_or_default());
        // The node sets and removes this one as it likes.
        old.remove(FOLDER_MISSING);
        new.remove(FOLDER_MISSING);
        require(old == new || old.iter().filter(|(key, _)| *key != MAKE_FOLDER).eq(&new), ACT)
    }

    /// An update leaves these fields as they are.
    fn keeps(&self, paths: &[&str]) -> CheckResult {
        match paths.iter().find(|path| at(self.old, path) != at(self.new, path)) {
            Some(path) if self.review.operation == Operation::Update => Err(format!("modify {path}")),
            _ => Ok(()),
        }
    }
}

fn require(holds: bool, otherwise: &str) -> CheckResult {
    if holds { Ok(()) } else { Err(otherwise.into()) }
}

fn is_reserved(label: &str) -> bool {
    let Some((domain, _)) = label.split_once('/') else { return false };
    let is_in =
        |parent: &&str| domain.strip_suffix(parent).is_some_and(|it| it.is_empty() || it.ends_with('.'));
    RESERVED_DOMAINS.iter().any(is_in) && !NODE_DOMAINS.iter().any(is_in) && !NODE_LABELS.contains(&label)
}
