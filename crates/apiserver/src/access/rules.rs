//! The rules of a role, and what they allow.

use std::{borrow::Cow, fmt, sync::Arc};

use flyball_api::{
    ResourceId, SmolStr,
    kinds::{is_default, null_as_default},
};
use itertools::iproduct;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub const ROLES: ResourceId = ResourceId::from_static("roles.rbac.authorization.k8s.io");
pub const BINDINGS: ResourceId = ResourceId::from_static("rolebindings.rbac.authorization.k8s.io");
pub const CLUSTER_ROLES: ResourceId = ResourceId::from_static("clusterroles.rbac.authorization.k8s.io");
pub const CLUSTER_BINDINGS: ResourceId =
    ResourceId::from_static("clusterrolebindings.rbac.authorization.k8s.io");

/// The rules of one role.
pub type RuleSet = Arc<[Rule]>;

pub const ANY: &str = "*";

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Rule {
    #[serde(deserialize_with = "null_as_default")]
    verbs: Vec<SmolStr>,
    #[serde(skip_serializing_if = "is_default")]
    api_groups: Vec<SmolStr>,
    #[serde(skip_serializing_if = "is_default")]
    resources: Vec<SmolStr>,
    #[serde(skip_serializing_if = "is_default")]
    resource_names: Vec<SmolStr>,
    #[serde(skip_serializing_if = "is_default", rename = "nonResourceURLs")]
    paths: Vec<SmolStr>,
}

/// One thing that a rule may allow. A `*` here stands for itself, so only a `*` in a rule allows it.
#[derive(Clone, Copy, Debug)]
pub enum Permission<'a> {
    Resource { verb: &'a str, group: &'a str, resource: &'a str, subresource: &'a str, name: &'a str },
    Path { verb: &'a str, path: &'a str },
}

impl Rule {
    pub fn all_of(role: &Value) -> Vec<Self> {
        Vec::deserialize(&role["rules"]).unwrap_or_default()
    }

    pub fn allows(&self, permission: &Permission) -> bool {
        let lists = |list: &[SmolStr], wanted: &str| list.iter().any(|item| item == ANY || item == wanted);
        match *permission {
            Permission::Resource { verb, group, resource, subresource, name } => {
                let names_resource = |listed: &SmolStr| match listed.split_once('/') {
                    Some((parent, part)) => {
                        !part.is_empty() && part == subresource && [ANY, resource].contains(&parent)
                    }
                    None => listed == ANY || (listed == resource && subresource.is_empty()),
                };
                let names_object =
                    || !name.is_empty() && self.resource_names.iter().any(|listed| listed == name);
                lists(&self.verbs, verb)
                    && lists(&self.api_groups, group)
                    && self.resources.iter().any(names_resource)
                    && (self.resource_names.is_empty() || names_object())
            }
            Permission::Path { verb, path } => {
                let names_path = |listed: &SmolStr| {
                    listed.strip_suffix(ANY).map_or(listed == path, |prefix| path.starts_with(prefix))
                };
                lists(&self.verbs, verb) && self.paths.iter().any(names_path)
            }
        }
    }

    /// Everything that the rule grants.
    pub fn permissions(&self) -> impl Iterator<Item = Permission<'_>> {
        let names = self
            .resource_names
            .iter()
            .map(SmolStr::as_str)
            .chain(self.resource_names.is_empty().then_some(""));
        let on_resources = iproduct!(&self.verbs, &self.api_groups, &self.resources, names);
        let on_resources = on_resources.map(|(verb, group, resource, name)| {
            let (resource, subresource) = resource.split_once('/').unwrap_or((resource, ""));
            Permission::Resource { verb, group, resource, subresource, name }
        });
        on_resources
            .chain(iproduct!(&self.verbs, &self.paths).map(|(verb, path)| Permission::Path { verb, path }))
    }

    pub fn is_about_paths(&self) -> bool {
        !self.paths.is_empty()
    }

    /// How many names it lists, which is what one question to it costs.
    pub fn size(&self) -> usize {
        [&self.verbs, &self.api_groups, &self.resources, &self.resource_names, &self.paths]
            .map(Vec::len)
            .iter()
            .sum()
    }
}

/// `pods`, or `pods/log`.
pub fn path<'a>(resource: &'a str, subresource: &str) -> Cow<'a, str> {
    if subresource.is_empty() { resource.into() } else { format!("{resource}/{subresource}").into() }
}

impl fmt::Display for Permission<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Path { verb, path } => write!(f, "{verb:?} on the path {path:?}"),
            Self::Resource { verb, group, resource, subresource, name } => {
                write!(f, "{verb:?} on {:?} in API group {group:?}", path(resource, subresource))?;
                if name.is_empty() { Ok(()) } else { write!(f, " named {name:?}") }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn rule(groups: &str, resources: &str, names: &[&str]) -> Rule {
        let rule = json!({"verbs": ["get"], "apiGroups": [groups], "resources": [resources], "resourceNames": names});
        serde_json::from_value(rule).unwrap()
    }

    #[test]
    fn one_rule_covers_another_only_if_it_is_as_wide() {
        let url =
            |path| serde_json::from_value(json!({"verbs": ["get"], "nonResourceURLs": [path]})).unwrap();
        for (held, wanted, covers) in [
            (rule("*", "*", &[]), rule("apps", "deployments/scale", &["a"]), true),
            (rule("", "*/scale", &[]), rule("", "pods/scale", &[]), true),
            (rule("", "*/scale", &[]), rule("", "pods", &[]), false),
            (rule("", "pods", &[]), rule("", "pods/log", &[]), false),
            (rule("", "pods/*", &[]), rule("", "pods/log", &[]), false),
            (rule("", "pods", &[]), rule("", "*", &[]), false),
            (rule("", "pods", &[]), rule("*", "pods", &[]), false),
            (rule("", "pods", &["a"]), rule("", "pods", &["a"]), true),
            (rule("", "pods", &["a"]), rule("", "pods", &[]), false),
            (rule("", "pods", &["*"]), rule("", "pods", &["a"]), false),
            (rule("", "pods", &[""]), rule("", "pods", &[]), false),
            (url("/apis/*"), url("/apis/apps"), true),
            (url("/apis"), url("/apis/apps"), false),
            (rule("*", "*", &[]), url("/apis"), false),
        ] {
            assert_eq!(
                wanted.permissions().all(|permission| held.allows(&permission)),
                covers,
                "{held:?} {wanted:?}"
            );
        }
    }
}
