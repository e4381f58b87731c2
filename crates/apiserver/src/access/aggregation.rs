//! ClusterRoles that gather the rules of the roles that they select.
//!
//! Decisions use [`resolve`] directly, so they never wait for the stored rules to catch up. Those are
//! for people to read.

use std::{collections::HashMap, sync::Arc};

use flyball_api::{ApiError, Revision, Selector, SmolStr};
use itertools::Itertools;
use serde::Deserialize;
use serde_json::json;

use super::rules::{CLUSTER_ROLES, Rule, RuleSet};
use crate::write::{Intent, Writer};
use crate::{Detail, Object, Progress, Selection, Target, WatchStart, json::items, retry};

/// The rules of each of the cluster's `roles`, by name.
pub fn resolve(roles: &[Object]) -> HashMap<SmolStr, RuleSet> {
    let roles = parse(roles);
    roles.iter().map(|role| (role.object.key().name.clone(), role.effective_rules(&roles).into())).collect()
}

/// Writes the gathered rules into the roles, until the server stops.
pub async fn run(writer: &Arc<Writer>) -> Result<(), ApiError> {
    let all = Selection::all(CLUSTER_ROLES);
    let start = WatchStart::Snapshot { not_older_than: Revision::ZERO };
    let mut changes = writer.cache().watch(vec![all.clone()], start, Progress::Never).await?;
    while changes.next().await.transpose()?.is_some() {
        let objects = writer.cache().select(&all);
        let roles = parse(&objects);
        for role in roles.iter().filter(|role| role.selectors.is_some()) {
            let rules = role.effective_rules(&roles);
            if rules != role.rules {
                let patch = json!({"metadata": {"resourceVersion": role.object.revision()}, "rules": rules});
                let target = Target::new(CLUSTER_ROLES, role.object.key().clone());
                retry::ignore_stale(writer.write_as_server(target, Intent::merge(patch)).await)?;
            }
        }
    }
    Ok(())
}

struct Role<'a> {
    object: &'a Object,
    rules: Vec<Rule>,
    /// Present if the role aggregates, and then its own rules count for nothing.
    selectors: Option<Vec<Selector>>,
}

fn parse(objects: &[Object]) -> Vec<Role<'_>> {
    let roles = objects.iter().map(|object| {
        let role = object.to_value(Detail::WithoutManagedFields);
        let selectors = items(&role["aggregationRule"]["clusterRoleSelectors"]).iter();
        let selectors =
            selectors.filter_map(|spec| Selector::try_from(&Deserialize::deserialize(spec).ok()?).ok());
        let selectors = role["aggregationRule"].is_object().then(|| selectors.collect());
        Role { object, rules: Rule::all_of(&role), selectors }
    });
    roles.collect()
}

impl Role<'_> {
    /// Follows roles that aggregate in their turn. Each is visited once, so a cycle does no harm.
    fn effective_rules(&self, all: &[Self]) -> Vec<Rule> {
        if self.selectors.is_none() {
            return self.rules.clone();
        }
        let mut is_reached = vec![false; all.len()];
        let mut unvisited = vec![self];
        while let Some(visited) = unvisited.pop() {
            for selector in visited.selectors.iter().flatten() {
                for (role, is_reached) in all.iter().zip(&mut is_reached) {
                    if !*is_reached && selector.matches(role.object.labels()) {
                        *is_reached = true;
                        unvisited.push(role);
                    }
                }
            }
        }
        let sources =
            all.iter().zip(is_reached).filter(|(role, is_reached)| *is_reached && role.selectors.is_none());
        sources.flat_map(|(role, _)| &role.rules).unique().cloned().collect()
    }
}
