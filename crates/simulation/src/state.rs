//! Every object as the store holds it, and each commit as a change to that.
//!
//! It is read from the store's own feed, so it relies on no cache or watch of the code under test.

use std::{collections::BTreeMap, fmt, ops::Index, sync::Arc};

use bytes::Bytes;
use flyball_api::{
    Kind, Meta, ObjectKey, Quantity, ResourceId, Revision, SmolStr, Uid, kinds::decode_pod_template,
    rollouts::template_hash,
};
use flyball_apiserver::Stored;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub(crate) const BUDGETS: &str = "poddisruptionbudgets.policy";
pub(crate) const CLAIMS: &str = "persistentvolumeclaims";
pub(crate) const CONFIG_MAPS: &str = "configmaps";
pub(crate) const DAEMON_SETS: &str = "daemonsets.apps";
pub(crate) const DEPLOYMENTS: &str = "deployments.apps";
pub(crate) const JOBS: &str = "jobs.batch";
pub(crate) const LEASES: &str = "leases.coordination.k8s.io";
pub(crate) const NAMESPACES: &str = "namespaces";
pub(crate) const NODES: &str = "nodes";
pub(crate) const PODS: &str = "pods";
pub(crate) const QUOTAS: &str = "resourcequotas";
pub(crate) const REPLICA_SETS: &str = "replicasets.apps";
pub(crate) const SECRETS: &str = "secrets";
pub(crate) const SERVICES: &str = "services";
pub(crate) const STATEFUL_SETS: &str = "statefulsets.apps";
pub(crate) const VOLUMES: &str = "persistentvolumes";
/// The kinds that roll out.
pub(crate) const ROLLING: [&str; 3] = [DEPLOYMENTS, STATEFUL_SETS, DAEMON_SETS];

/// The cluster at one revision. A resource is named by its plural and group: `pods`, `deployments.apps`.
#[derive(Clone, Default)]
pub struct State {
    objects: BTreeMap<SmolStr, BTreeMap<ObjectKey, Arc<Object>>>,
    by_uid: BTreeMap<Uid, Arc<Object>>,
    /// What was written up to here may have been overtaken on the nodes. Zero unless the store was put back.
    pub(crate) put_back_to: Revision,
    pub(crate) has_clock_jumped: bool,
}

impl State {
    /// The namespace of a cluster-wide object is empty.
    pub fn get(&self, resource: &str, namespace: &str, name: &str) -> Option<&Object> {
        self.objects.get(resource)?.get(&ObjectKey::new(namespace, name)).map(Arc::as_ref)
    }

    pub fn by_uid(&self, uid: &Uid) -> Option<&Object> {
        self.by_uid.get(uid).map(Arc::as_ref)
    }

    pub fn all<'a>(&'a self, resource: &str) -> impl Iterator<Item = &'a Object> + use<'a> {
        self.objects.get(resource).into_iter().flat_map(BTreeMap::values).map(Arc::as_ref)
    }

    pub fn everything(&self) -> impl Iterator<Item = &Object> {
        self.objects.values().flat_map(BTreeMap::values).map(Arc::as_ref)
    }

    pub fn controller_of(&self, object: &Object) -> Option<&Object> {
        self.by_uid(&object.meta.controller()?.uid)
    }

    pub fn controlled<'a>(
        &'a self,
        resource: &str,
        owner: &'a Object,
    ) -> impl Iterator<Item = &'a Object> + use<'a> {
        self.all(resource)
            .filter(|object| object.meta.controller().is_some_and(|it| it.uid == owner.meta.uid))
    }

    /// Those in the namespace of `neighbour`.
    pub fn beside<'a>(
        &'a self,
        resource: &str,
        neighbour: &'a Object,
    ) -> impl Iterator<Item = &'a Object> + use<'a> {
        self.all(resource).filter(|object| object.meta.namespace == neighbour.meta.namespace)
    }

    /// The workloads that stay, and have turned this annotation on.
    pub(crate) fn asking_for<'a>(&'a self, annotation: &'a str) -> impl Iterator<Item = &'a Object> {
        let all = ROLLING.into_iter().flat_map(|resource| self.all(resource));
        all.filter(|app| app.asks_for(annotation) && !app.meta.is_deleting())
    }

    /// The pods that take up room on a node.
    pub(crate) fn pods_on<'a>(&'a self, node: &'a Object) -> impl Iterator<Item = &'a Object> {
        self.all(PODS).filter(|pod| pod.node() == Some(&node.meta.name) && !pod.has_ended())
    }

    /// Takes in what the store holds under `key`, unless that is no object.
    pub(crate) fn store(&mut self, key: &str, value: Option<&Bytes>, revision: u64) -> Option<Change> {
        let (resource, name) = key.strip_prefix("objects/")?.split_once('/')?;
        let key = name.split_once('/').map(|(namespace, name)| ObjectKey::new(namespace, name))?;
        let object =
            value.map(|value| Object::read(resource, key.clone(), value.clone(), Revision(revision)));
        Some(self.set(resource, key, object))
    }

    pub(crate) fn set(&mut self, resource: &str, key: ObjectKey, object: Option<Object>) -> Change {
        let (objects, new) = (self.objects.entry(resource.into()).or_default(), object.map(Arc::new));
        let old = objects.remove(&key);
        if let Some(old) = &old {
            self.by_uid.remove(&old.meta.uid);
        }
        if let Some(new) = &new {
            objects.insert(key, new.clone());
            self.by_uid.insert(new.meta.uid.clone(), new.clone());
        }
        Change { old, new }
    }
}

/// An object of any kind. Indexing reaches all but its metadata: `object["spec"]["replicas"]`.
#[derive(Clone, Debug)]
pub struct Object {
    pub resource: SmolStr,
    pub meta: Meta,
    pub(crate) body: Value,
}

impl Object {
    fn read(resource: &str, key: ObjectKey, value: Bytes, revision: Revision) -> Self {
        const READABLE: &str = "the API server stores only what it can read back";
        let stored = Stored::decode(&ResourceId::from(resource), key, value, revision).expect(READABLE);
        let meta = Meta { revision, ..serde_json::from_slice(stored.metadata()).expect(READABLE) };
        Self { resource: resource.into(), meta, body: serde_json::from_slice(stored.body()).expect(READABLE) }
    }

    pub fn decode<K: Kind>(&self) -> serde_json::Result<K> {
        K::decode(&self.to_json().to_string())
    }

    pub(crate) fn to_json(&self) -> Value {
        let mut json = self.body.clone();
        json["metadata"] = json!(self.meta);
        json
    }

    /// Whether `status.conditions` has this one, as `True`.
    pub fn is(&self, condition: &str) -> bool {
        self.condition(condition).is_some_and(|condition| condition["status"] == "True")
    }

    pub(crate) fn condition(&self, type_: &str) -> Option<&Value> {
        items(&self["status"]["conditions"]).iter().find(|condition| condition["type"] == type_)
    }
}

/// What the checks read from a workload.
impl Object {
    /// A Deployment's ReplicaSets, and the others' revisions, have copies of its annotations.
    pub(crate) fn asks_for(&self, annotation: &str) -> bool {
        ROLLING.contains(&self.resource.as_str()) && self.meta.annotation(annotation) == Some("true")
    }

    /// The name by which the cluster records its template.
    pub(crate) fn template_id(&self) -> Option<String> {
        Some(template_hash(&decode_pod_template(&self["spec"]["template"]).ok()?, None))
    }
}

/// What the checks read from a pod.
impl Object {
    pub(crate) fn node(&self) -> Option<&str> {
        self["spec"]["nodeName"].as_str()
    }

    pub(crate) fn has_ended(&self) -> bool {
        matches!(text(&self["status"]["phase"]), "Succeeded" | "Failed")
    }

    pub(crate) fn is_active(&self) -> bool {
        !self.has_ended() && !self.meta.is_deleting()
    }

    pub(crate) fn is_serving(&self) -> bool {
        self.is_active() && self.is("Ready")
    }

    /// In thousandths. Each pod asks for one of `pods`.
    pub(crate) fn request(&self, resource: &str) -> i64 {
        let asked = |container: &Value| millis(&container["resources"]["requests"][resource]);
        if resource == "pods" { 1000 } else { items(&self["spec"]["containers"]).iter().map(asked).sum() }
    }

    pub(crate) fn host_ports(&self) -> impl Iterator<Item = (i64, &str)> {
        let ports =
            items(&self["spec"]["containers"]).iter().flat_map(|container| items(&container["ports"]));
        ports.filter_map(|port| Some((port["hostPort"].as_i64()?, text(&port["protocol"]))))
    }

    /// Whether the object has all of these labels.
    pub(crate) fn matches(&self, labels: &Value) -> bool {
        labels
            .as_object()
            .is_some_and(|all| all.iter().all(|(key, value)| self.meta.label(key) == value.as_str()))
    }
}

impl Index<&str> for Object {
    type Output = Value;

    fn index(&self, field: &str) -> &Value {
        &self.body[field]
    }
}

/// Such as `deployments/web`.
impl fmt::Display for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", ResourceId::from(self.resource.as_str()).plural(), self.meta.name)
    }
}

/// What the store did in one step.
#[derive(Clone, Debug)]
pub struct Commit {
    pub revision: u64,
    /// The true time, from which any server's clock may have jumped.
    pub time: Timestamp,
    /// Unset for the API server's own writes.
    pub author: Option<Author>,
    pub changes: Vec<Change>,
}

impl Commit {
    pub fn changes_to<'a>(&'a self, resource: &'a str) -> impl Iterator<Item = &'a Change> {
        self.changes.iter().filter(move |change| change.latest().resource == resource)
    }

    /// The Lease whose leader made this commit, or took itself for the leader.
    pub fn lease(&self) -> Option<&str> {
        self.author.as_ref()?.lease.as_deref()
    }

    /// Whether it only says that the holder of a Lease is alive.
    pub fn is_heartbeat(&self) -> bool {
        let is_renewal = |change: &Change| {
            change.latest().resource == LEASES
                && !change.alters(|lease| &lease["spec"]["holderIdentity"])
                && !change.alters(|lease| &lease["spec"]["acquireTime"])
        };
        !self.changes.is_empty() && self.changes.iter().all(is_renewal)
    }
}

/// Who sent the request that led to a commit.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Author {
    /// `user`, or a daemon such as `controller-manager-1` or `node-0`.
    pub name: String,
    /// The Lease that this daemon must hold to act.
    pub lease: Option<String>,
    /// The term in which it sent the request.
    pub term: Option<u64>,
}

/// One object before and after a commit. At least one of the two is set.
#[derive(Clone, Debug)]
pub struct Change {
    pub old: Option<Arc<Object>>,
    pub new: Option<Arc<Object>>,
}

impl Change {
    pub fn latest(&self) -> &Object {
        self.new.as_ref().or(self.old.as_ref()).expect("a commit deletes only what exists")
    }

    pub fn created(&self) -> Option<&Object> {
        self.new.as_deref().filter(|_| self.old.is_none())
    }

    /// The object, if this is the change that removes it or first marks it for deletion.
    pub fn deleted(&self) -> Option<&Object> {
        let is_going = self.new.as_ref().is_none_or(|new| new.meta.is_deleting());
        self.old.as_deref().filter(|old| is_going && !old.meta.is_deleting())
    }

    /// Whether `part` differs. It does if the object came or went.
    pub fn alters<'a, T: PartialEq>(&'a self, part: impl Fn(&'a Object) -> T) -> bool {
        self.old.as_deref().map(&part) != self.new.as_deref().map(&part)
    }

    /// The pod, if this change evicts it.
    pub(crate) fn evicted(&self) -> Option<&Object> {
        let disruption = self.latest().condition("DisruptionTarget");
        self.deleted().filter(|_| disruption.is_some_and(|it| it["reason"] == "EvictionByEvictionAPI"))
    }
}

pub(crate) fn items(list: &Value) -> &[Value] {
    list.as_array().map(Vec::as_slice).unwrap_or_default()
}

pub(crate) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub(crate) fn number(value: &Value) -> i64 {
    value.as_i64().unwrap_or_default()
}

pub(crate) fn count(all: impl IntoIterator) -> i64 {
    all.into_iter().map(|_| 1).sum()
}

pub(crate) fn millis(quantity: &Value) -> i64 {
    text(quantity).parse().map_or(0, Quantity::millis)
}
