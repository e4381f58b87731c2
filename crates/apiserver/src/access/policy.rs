//! Roles and bindings, compiled to the rules of each user and group.
//!
//! What is compiled carries the revisions that it was read at, and is used only while they are current.
//! A change costs a namespace's bindings when that namespace is next asked about, and nothing before.

use std::{collections::HashMap, sync::Arc};

use flyball_api::{ObjectKey, ResourceId, Revision, SmolStr};
use parking_lot::Mutex;
use serde_json::Value;

use super::{
    aggregation,
    rules::{BINDINGS, CLUSTER_BINDINGS, CLUSTER_ROLES, Permission, ROLES, Rule, RuleSet},
};
use crate::{
    Cache, Detail, Selection, User,
    json::{items, text},
    users::{self, MASTERS},
};

#[derive(Default)]
pub struct Policy {
    cluster_roles: Memo<1, Arc<HashMap<SmolStr, RuleSet>>>,
    cluster: Memo<2, Arc<Grants>>,
    /// Holds only namespaces that have bindings.
    namespaces: Memo<3, HashMap<SmolStr, Arc<Grants>>>,
}

impl Policy {
    pub fn allows(&self, cache: &Cache, user: &User, namespace: &str, permission: &Permission) -> bool {
        let allows = |grants: &Grants| {
            grants.of(user).flat_map(|rules| rules.iter()).any(|rule| rule.allows(permission))
        };
        user.is_in(MASTERS)
            || allows(&self.cluster_grants(cache))
            || self.namespace_grants(cache, namespace).is_some_and(|grants| allows(&grants))
    }

    /// The rules of each role that is bound to `user`, in `namespace` or everywhere.
    pub fn rules_of(&self, cache: &Cache, user: &User, namespace: &str) -> Vec<RuleSet> {
        let scopes = [Some(self.cluster_grants(cache)), self.namespace_grants(cache, namespace)];
        scopes.iter().flatten().flat_map(|grants| grants.of(user)).cloned().collect()
    }

    /// The rules of the role that a binding in `namespace` refers to.
    pub fn role(&self, cache: &Cache, namespace: &str, reference: &Value) -> Option<RuleSet> {
        let name = text(&reference["name"]);
        if reference["kind"] == "ClusterRole" {
            let compile = || Arc::new(aggregation::resolve(&cache.select(&Selection::all(CLUSTER_ROLES))));
            return self
                .cluster_roles
                .with(cache, [CLUSTER_ROLES], compile, |roles| roles.get(name).cloned());
        }
        let role = cache.get(&ROLES, &ObjectKey::new(namespace, name))?;
        Some(Rule::all_of(&role.to_value(Detail::WithoutManagedFields)).into())
    }

    fn cluster_grants(&self, cache: &Cache) -> Arc<Grants> {
        let compile = || self.compile(cache, &Selection::all(CLUSTER_BINDINGS)).unwrap_or_default();
        self.cluster.with(cache, [CLUSTER_ROLES, CLUSTER_BINDINGS], compile, |grants| grants.clone())
    }

    fn namespace_grants(&self, cache: &Cache, namespace: &str) -> Option<Arc<Grants>> {
        if namespace.is_empty() {
            return None;
        }
        self.namespaces.with(cache, [CLUSTER_ROLES, ROLES, BINDINGS], HashMap::new, |compiled| {
            if !compiled.contains_key(namespace) {
                let bindings = Selection { namespace: namespace.into(), ..Selection::all(BINDINGS) };
                compiled.insert(namespace.into(), self.compile(cache, &bindings)?);
            }
            compiled.get(namespace).cloned()
        })
    }

    fn compile(&self, cache: &Cache, selection: &Selection) -> Option<Arc<Grants>> {
        let bindings = Some(cache.select(selection)).filter(|bindings| !bindings.is_empty())?;
        let mut grants = Grants::default();
        for binding in bindings {
            let binding = binding.to_value(Detail::WithoutManagedFields);
            let Some(rules) = self.role(cache, &selection.namespace, &binding["roleRef"]) else { continue };
            for subject in items(&binding["subjects"]) {
                grants.add(subject, &selection.namespace, rules.clone());
            }
        }
        Some(grants.into())
    }
}

/// Whether any binding names this user.
pub fn is_bound(cache: &Cache, user: &str) -> bool {
    let mut bindings =
        [BINDINGS, CLUSTER_BINDINGS].into_iter().flat_map(|id| cache.select(&Selection::all(id)));
    bindings.any(|binding| {
        let subjects = binding.stored().field("subjects").unwrap_or_default();
        items(&subjects).iter().any(|subject| subject["kind"] == "User" && subject["name"] == user)
    })
}

#[derive(Default)]
struct Grants {
    by_user: HashMap<SmolStr, Vec<RuleSet>>,
    by_group: HashMap<SmolStr, Vec<RuleSet>>,
}

impl Grants {
    fn add(&mut self, subject: &Value, binding_namespace: &str, rules: RuleSet) {
        let name = text(&subject["name"]);
        let entry = match (text(&subject["kind"]), text(&subject["namespace"])) {
            ("User", _) => self.by_user.entry(name.into()),
            ("Group", _) => self.by_group.entry(name.into()),
            ("ServiceAccount", "") => self.by_user.entry(users::of_service_account(binding_namespace, name)),
            ("ServiceAccount", namespace) => self.by_user.entry(users::of_service_account(namespace, name)),
            _ => return,
        };
        entry.or_default().push(rules);
    }

    fn of<'a>(&'a self, user: &'a User) -> impl Iterator<Item = &'a RuleSet> {
        let as_member = user.groups.iter().filter_map(|group| self.by_group.get(group));
        self.by_user.get(&user.name).into_iter().chain(as_member).flatten()
    }
}

/// A value that is made again once any of the `N` resources that it depends on has changed.
#[derive(Default)]
struct Memo<const N: usize, T>(Mutex<Option<([Revision; N], T)>>);

impl<const N: usize, T> Memo<N, T> {
    fn with<R>(
        &self,
        cache: &Cache,
        sources: [ResourceId; N],
        make: impl FnOnce() -> T,
        read: impl FnOnce(&mut T) -> R,
    ) -> R {
        let mut memo = self.0.lock();
        // Read before the objects are, so that a change in between counts as not seen.
        let revisions = sources.map(|source| cache.last_change(&source));
        memo.take_if(|(made_at, _)| *made_at != revisions);
        read(&mut memo.get_or_insert_with(|| (revisions, make())).1)
    }
}
