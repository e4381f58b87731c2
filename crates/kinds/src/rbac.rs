//! Roles and their bindings, in a namespace or across the cluster.

use flyball_api::Scope::{self, Cluster, Namespaced};
use flyball_api::{Resource, names};
use itertools::Itertools;
use serde_json::Value;

use crate::{Column, Definition, Edit, Field, Format, Part, Rules};

const GROUP: &str = "rbac.authorization.k8s.io";

pub fn definitions() -> Vec<Definition> {
    let resource = |kind, id, scope| Resource::new("rbac.authorization.k8s.io/v1", kind, id, scope);
    let role = |kind, id, scope| Definition::new(resource(kind, id, scope), Role(scope));
    let binding = |kind, id, scope| Definition::new(resource(kind, id, scope), Binding(scope));
    vec![
        binding("ClusterRoleBinding", "clusterrolebindings.rbac.authorization.k8s.io", Cluster),
        role("ClusterRole", "clusterroles.rbac.authorization.k8s.io", Cluster),
        binding("RoleBinding", "rolebindings.rbac.authorization.k8s.io", Namespaced),
        role("Role", "roles.rbac.authorization.k8s.io", Namespaced),
    ]
}

struct Role(Scope);

impl Rules for Role {
    fn name_format(&self) -> Format {
        names::path_segment
    }

    fn validate(&self, role: Field) {
        for rule in role.get("rules").items() {
            rule.get("verbs").required();
            if let Some(urls) = rule.get("nonResourceURLs").present() {
                let names_resources =
                    ["apiGroups", "resources", "resourceNames"].iter().any(|name| rule.has(name));
                urls.must(self.0 == Cluster, "namespaced rules cannot apply to non-resource URLs").must(
                    !names_resources,
                    "rules cannot apply to both regular resources and non-resource URLs",
                );
            } else {
                rule.get("apiGroups").required();
                rule.get("resources").required();
            }
        }
        if let Some(aggregation) = role.key("aggregationRule").present() {
            aggregation
                .get("clusterRoleSelectors")
                .required()
                .items()
                .for_each(|selector| _ = selector.label_selector());
        }
    }

    fn columns(&self) -> Vec<Column> {
        vec![Column::created_at()]
    }

    fn allows_create_on_update(&self) -> bool {
        true
    }
}

struct Binding(Scope);

impl Rules for Binding {
    fn set_defaults(&self, binding: &mut Value) {
        binding.ensure("roleRef").or_replace_zero("apiGroup", GROUP);
        for subject in binding.each_mut("subjects") {
            if subject["kind"] == "User" || subject["kind"] == "Group" {
                subject.or_replace_zero("apiGroup", GROUP);
            }
        }
    }

    fn name_format(&self) -> Format {
        names::path_segment
    }

    fn validate(&self, binding: Field) {
        let role = binding.get("roleRef");
        role.get("apiGroup").one_of(&[GROUP]);
        role.get("kind").one_of(if self.0 == Cluster { &["ClusterRole"] } else { &["Role", "ClusterRole"] });
        role.get("name").required().format(names::path_segment);
        for subject in binding.get("subjects").items() {
            let name = subject.get("name").required();
            if subject.get("kind").one_of(&["ServiceAccount", "User", "Group"]).str() != "ServiceAccount" {
                subject.get("apiGroup").one_of(&[GROUP]);
                continue;
            }
            name.format(names::dns_subdomain);
            subject.get("apiGroup").one_of(&[""]);
            if self.0 == Cluster {
                subject.get("namespace").required();
            }
        }
    }

    fn validate_update(&self, new: Field, old: Field, _part: Part) {
        new.get("roleRef").must(new.get("roleRef") == old.get("roleRef"), "cannot change roleRef");
    }

    fn columns(&self) -> Vec<Column> {
        let role = |binding: Field| {
            format!("{}/{}", binding.at("roleRef.kind").str(), binding.at("roleRef.name").str())
        };
        let subjects = |name, kind| Column::text(name, move |binding| subjects(binding, kind)).wide();
        vec![
            Column::text("Role", role),
            Column::age(),
            subjects("Users", "User"),
            subjects("Groups", "Group"),
            subjects("ServiceAccounts", "ServiceAccount"),
        ]
    }

    fn allows_create_on_update(&self) -> bool {
        true
    }
}

fn subjects(binding: Field, kind: &str) -> String {
    let spell = |subject: Field| match kind {
        "ServiceAccount" => format!("{}/{}", subject.get("namespace").str(), subject.get("name").str()),
        _ => subject.get("name").str().into(),
    };
    binding.get("subjects").items().filter(|subject| subject.get("kind").str() == kind).map(spell).join(", ")
}

#[cfg(test)]
mod tests {
    use crate::testing::{assert_invalid_fields, row, stored};

    #[test]
    fn roles() {
        assert_invalid_fields(
            "{apiVersion: rbac.authorization.k8s.io/v1, kind: Role, metadata: {name: 'system:a'}}",
            &[
                ("rules: [{verbs: [get]}]", "rules[0].apiGroups rules[0].resources"),
                ("rules: [{verbs: [get], nonResourceURLs: [/a]}]", "rules[0].nonResourceURLs"),
            ],
            &[],
        );
    }

    #[test]
    fn bindings() {
        let binding = "{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRoleBinding, roleRef: {kind: ClusterRole, name: a},
            subjects: [{kind: User, name: b}, {kind: ServiceAccount, name: c, namespace: d}]}";
        assert_eq!(row(&stored(binding)), "one | ClusterRole/a | 60m | b |  | d/c");
        assert_invalid_fields(
            binding,
            &[
                ("roleRef: {kind: Role}", "roleRef.kind"),
                ("subjects: [{kind: ServiceAccount, name: c}]", "subjects[0].namespace"),
            ],
            &[("roleRef: {name: b}", "roleRef")],
        );
    }
}
