//! Objects for tests, as JSON, and a snapshot made of them.

use flyball_api::{
    Kind,
    kinds::{Node, PodView},
};
use flyball_control_loop::Snapshot;
use serde_json::{Value, json};

pub const HOST: &str = "kubernetes.io/hostname";
pub const ZONE: &str = "topology.kubernetes.io/zone";
pub const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
pub const PREFERRED: &str = "preferredDuringSchedulingIgnoredDuringExecution";

pub trait Fixture: Sized {
    fn with(self, patch: Value) -> Value;

    fn spec(self, patch: Value) -> Value {
        self.with(json!({"spec": patch}))
    }

    fn label(self, key: &str, value: &str) -> Value {
        self.with(json!({"metadata": {"labels": {key: value}}}))
    }

    fn on(self, node: &str) -> Value {
        self.spec(json!({"nodeName": node}))
    }

    fn priority(self, priority: i32) -> Value {
        self.spec(json!({"priority": priority}))
    }

    fn affinity(self, kind: &str, when: &str, terms: Value) -> Value {
        self.spec(json!({"affinity": {kind: {when: terms}}}))
    }

    fn claiming(self, claims: &[&str]) -> Value {
        let volume = |claim| json!({"name": claim, "persistentVolumeClaim": {"claimName": claim}});
        self.spec(json!({"volumes": claims.iter().map(volume).collect::<Value>()}))
    }

    fn leaving(self) -> Value {
        self.with(json!({"metadata": {"deletionTimestamp": "2020-01-01T00:00:00Z"}}))
    }
}

impl Fixture for Value {
    fn with(mut self, patch: Value) -> Value {
        json_patch::merge(&mut self, &patch);
        self
    }
}

pub fn node(name: &str, cpu: &str) -> Value {
    json!({
        "metadata": {"labels": {HOST: name}},
        "status": {"allocatable": {"cpu": cpu, "memory": "64Gi", "pods": "110"}},
    })
}

pub fn pod(cpu: &str) -> Value {
    let containers = json!([{"resources": {"requests": {"cpu": cpu}}}]);
    json!({"spec": {"schedulerName": crate::DEFAULT_NAME, "containers": containers}})
}

pub fn app(name: &str) -> Value {
    pod("0").label("app", name)
}

pub fn term(app: &str, topology: &str) -> Value {
    json!({"labelSelector": {"matchLabels": {"app": app}}, "topologyKey": topology})
}

/// A pod of `web` that spreads over zones.
pub fn spreading(constraint: Value) -> Value {
    let strict = term("web", ZONE).with(json!({"maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}));
    app("web").spec(json!({"topologySpreadConstraints": [strict.with(constraint)]}))
}

pub fn class(provisioner: &str) -> Value {
    json!({"provisioner": provisioner, "volumeBindingMode": "WaitForFirstConsumer"})
}

pub fn claim(class: &str, size: &str) -> Value {
    json!({"spec": {"storageClassName": class, "resources": {"requests": {"storage": size}}}})
}

pub fn bound_to(volume: &str) -> Value {
    json!({"spec": {"volumeName": volume}, "status": {"phase": "Bound"}})
}

/// Of the class `static`, and only for the nodes with this label.
pub fn volume(size: &str, label: &str, value: &str) -> Value {
    let terms = json!([{"matchExpressions": [{"key": label, "operator": "In", "values": [value]}]}]);
    json!({"status": {"phase": "Available"}, "spec": {
        "storageClassName": "static", "capacity": {"storage": size},
        "nodeAffinity": {"required": {"nodeSelectorTerms": terms}},
    }})
}

/// In the namespace `default`, unless the JSON has another.
pub fn object<K: Kind>(name: &str, json: Value) -> K {
    let namespace = if K::resource().is_namespaced() { "default" } else { "" };
    let named = json!({"metadata": {"namespace": namespace, "name": name, "uid": name}});
    K::decode(&named.with(json).to_string()).unwrap()
}

/// The nodes a1 and a2 in zone a, b1 in zone b and x in none, each with 4 CPUs, and these pods.
pub fn zoned(pods: Vec<Value>) -> Snapshot {
    let mut cluster = Snapshot::default();
    for name in ["a1", "a2", "b1"] {
        cluster.insert(object::<Node>(name, node(name, "4").label(ZONE, &name[..1])));
    }
    cluster.insert(object::<Node>("x", node("x", "4")));
    for (number, pod) in pods.into_iter().enumerate() {
        cluster.insert(object::<PodView>(&format!("p{number}"), pod));
    }
    cluster
}
