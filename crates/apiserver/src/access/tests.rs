//! Access control, as callers of both protocols meet it.

mod claims;
mod daemons;
mod history;
mod node_restriction;
mod oidc;
mod policies;
mod revocation;
mod roles;
mod signing_requests;
mod tokens;

use serde_json::{Value, json};

use crate::edge::tests::{Caller, Cluster};

const RBAC: &str = "/apis/rbac.authorization.k8s.io/v1";
const RBAC_GROUP: &str = "rbac.authorization.k8s.io";

fn rule(verbs: &[&str], group: &str, resource: &str) -> Value {
    json!({"verbs": verbs, "apiGroups": [group], "resources": [resource]})
}

fn role(name: &str, rules: &[Value]) -> Value {
    json!({"metadata": {"name": name}, "rules": rules})
}

fn binding(kind: &str, role: &str, user: &str) -> Value {
    json!({
        "metadata": {"name": format!("{user}-{role}")},
        "roleRef": {"apiGroup": RBAC_GROUP, "kind": kind, "name": role},
        "subjects": [{"kind": "User", "name": user}],
    })
}

fn in_default(plural: &str) -> String {
    format!("{RBAC}/namespaces/default/{plural}")
}

impl Cluster {
    /// A user who has `rules` in the default namespace.
    async fn holder(&self, name: &str, rules: &[Value]) -> Caller {
        self.admin.create(&in_default("roles"), role(name, rules)).await;
        self.admin.create(&in_default("rolebindings"), binding("Role", name, name)).await;
        self.user(name, &[])
    }

    /// A user who has `rules` everywhere.
    async fn cluster_holder(&self, name: &str, rules: &[Value]) -> Caller {
        self.admin.create(&format!("{RBAC}/clusterroles"), role(name, rules)).await;
        self.admin.create(&format!("{RBAC}/clusterrolebindings"), binding("ClusterRole", name, name)).await;
        self.user(name, &[])
    }
}

impl Caller {
    async fn can(&self, verb: &str, group: &str, resource: &str) -> bool {
        let asked = json!({"namespace": "default", "verb": verb, "group": group, "resource": resource});
        let review = json!({"spec": {"resourceAttributes": asked}});
        self.create("/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", review).await["status"]["allowed"]
            == true
    }

    /// Null if the caller is refused.
    async fn identity(&self) -> Value {
        let reply = self.post("/apis/authentication.k8s.io/v1/selfsubjectreviews", json!({})).await;
        reply.json["status"]["userInfo"].clone()
    }
}
