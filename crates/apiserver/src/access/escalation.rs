//! Nobody grants more than they hold, unless they may `escalate` or `bind` the role in question.

use serde_json::Value;

use super::{
    policy::Policy,
    rules::{ANY, BINDINGS, CLUSTER_BINDINGS, CLUSTER_ROLES, Permission, ROLES, Rule},
};
use crate::{Operation, Review, json::text, users::MASTERS};

/// A rule grants the product of its lists, so a small role can ask a vast number of questions.
const MAX_COMPARISONS: usize = 20_000_000;

pub fn check(policy: &Policy, review: &Review) -> Result<(), String> {
    let id = &review.resource.id;
    let (is_role, is_binding) =
        ([ROLES, CLUSTER_ROLES].contains(id), [BINDINGS, CLUSTER_BINDINGS].contains(id));
    if !(is_role || is_binding) || review.operation == Operation::Delete || review.user.is_in(MASTERS) {
        return Ok(());
    }
    if review.old.is_some_and(|old| grants_the_same(old, review.object)) {
        return Ok(());
    }
    let (cache, namespace, object) = (review.cache, &review.key.namespace, &*review.object);
    let may = |verb, resource, name| {
        let permission = Permission::Resource { verb, group: id.group(), resource, subresource: "", name };
        policy.allows(cache, review.user, namespace, &permission)
    };
    if is_role {
        if may("escalate", id.plural(), &review.key.name) {
            return Ok(());
        }
        // A selector may come to gather any rule at all.
        if review.old.into_iter().chain([object]).any(|role| role["aggregationRule"].is_object()) {
            let everything =
                Permission::Resource { verb: ANY, group: ANY, resource: ANY, subresource: "", name: "" };
            return require(
                policy,
                review,
                [everything, Permission::Path { verb: ANY, path: ANY }].into_iter(),
            );
        }
        return require(policy, review, Rule::all_of(object).iter().flat_map(Rule::permissions));
    }
    let (reference, name) = (&object["roleRef"], text(&object["roleRef"]["name"]));
    if may("bind", if reference["kind"] == "ClusterRole" { "clusterroles" } else { "roles" }, name) {
        return Ok(());
    }
    let rules = policy
        .role(cache, namespace, reference)
        .ok_or_else(|| format!("the role {name:?} does not exist"))?;
    require(policy, review, rules.iter().flat_map(Rule::permissions))
}

/// Labels count, since they decide which roles gather this one.
fn grants_the_same(old: &Value, new: &Value) -> bool {
    ["/rules", "/aggregationRule", "/roleRef", "/subjects", "/metadata/labels"]
        .iter()
        .all(|field| old.pointer(field) == new.pointer(field))
}

fn require<'a>(
    policy: &Policy,
    review: &Review,
    permissions: impl Iterator<Item = Permission<'a>>,
) -> Result<(), String> {
    let roles = policy.rules_of(review.cache, review.user, &review.key.namespace);
    let held: Vec<&Rule> = roles.iter().flat_map(|rules| rules.iter()).collect();
    let max_permissions = MAX_COMPARISONS / held.iter().map(|rule| rule.size()).sum::<usize>().max(1);
    for (count, permission) in permissions.enumerate() {
        if count > max_permissions {
            return Err("the role grants too many things to compare with what its writer holds".into());
        }
        if !held.iter().any(|rule| rule.allows(&permission)) {
            let user = &review.user.name;
            return Err(format!(
                "user {user:?} is attempting to grant RBAC permissions not currently held: {permission}"
            ));
        }
    }
    Ok(())
}
