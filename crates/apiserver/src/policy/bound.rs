//! The policies that have bindings, compiled.

use std::{collections::BTreeMap, sync::Arc};

use flyball_api::{ObjectKey, Revision, SmolStr};
use flyball_kinds::{Document, Field, expressions::PolicyProgram};
use serde::Serialize;
use serde_json::Value;

use super::parameters::{ParamKind, ParamRef};
use crate::admission::matching::Matcher;
use crate::registry::{ADMISSION_POLICIES, ADMISSION_POLICY_BINDINGS};
use crate::{Cache, Detail, Selection};

pub struct BoundPolicies {
    changed_at: [Revision; 2],
    by_name: BTreeMap<SmolStr, BoundPolicy>,
}

pub struct BoundPolicy {
    pub policy: Arc<Policy>,
    /// By name.
    pub bindings: Vec<Binding>,
}

pub struct Policy {
    pub name: SmolStr,
    /// What it was compiled from.
    spec: Value,
    pub matcher: Matcher,
    pub param_kind: Option<ParamKind>,
    pub fails_open: bool,
    pub program: PolicyProgram,
}

pub struct Binding {
    pub name: SmolStr,
    pub matcher: Matcher,
    pub param_ref: Option<ParamRef>,
    pub actions: Vec<ValidationAction>,
}

#[derive(Clone, Copy, Serialize)]
pub enum ValidationAction {
    Deny,
    Warn,
    Audit,
}

impl BoundPolicies {
    /// What the cache holds now. Of the `previous` ones, only those that have changed are compiled again.
    pub(super) fn current(cache: &Cache, previous: Option<Arc<Self>>) -> Arc<Self> {
        // Read before the objects are, so that a change in between counts as not seen.
        let changed_at = [ADMISSION_POLICIES, ADMISSION_POLICY_BINDINGS].map(|it| cache.last_change(&it));
        if let Some(unchanged) = previous.as_ref().filter(|it| it.changed_at == changed_at) {
            return unchanged.clone();
        }
        let by_name = bindings_by_policy(cache).into_iter().filter_map(|(name, bindings)| {
            let stored = cache.get(&ADMISSION_POLICIES, &ObjectKey::cluster_wide(name.clone()))?;
            let stored = stored.to_value(Detail::WithoutManagedFields);
            let known = previous.as_ref().and_then(|it| it.by_name.get(&name)).map(|it| it.policy.clone());
            let known = known.filter(|known| known.spec == stored["spec"]);
            let policy = known.unwrap_or_else(|| Policy::new(Document::new(&stored).root()).into());
            Some((name, BoundPolicy { policy, bindings }))
        });
        Arc::new(Self { changed_at, by_name: by_name.collect() })
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &BoundPolicy> {
        self.by_name.values()
    }
}

fn bindings_by_policy(cache: &Cache) -> BTreeMap<SmolStr, Vec<Binding>> {
    let mut by_policy = BTreeMap::<_, Vec<_>>::new();
    for stored in cache.select(&Selection::all(ADMISSION_POLICY_BINDINGS)) {
        let stored = stored.to_value(Detail::WithoutManagedFields);
        let document = Document::new(&stored);
        let binding = document.root();
        by_policy.entry(binding.at("spec.policyName").str().into()).or_default().push(Binding::new(binding));
    }
    by_policy
}

impl Policy {
    fn new(policy: Field) -> Self {
        let spec = policy.get("spec");
        Self {
            name: policy.at("metadata.name").str().into(),
            spec: spec.value().clone(),
            matcher: Matcher::of_resources(spec.get("matchConstraints")),
            param_kind: ParamKind::of(policy.value()),
            fails_open: spec.get("failurePolicy").str() == "Ignore",
            program: PolicyProgram::compile(spec),
        }
    }
}

impl Binding {
    fn new(binding: Field) -> Self {
        let spec = binding.get("spec");
        let actions = spec.get("validationActions").strs().map(|action| match action {
            "Warn" => ValidationAction::Warn,
            "Audit" => ValidationAction::Audit,
            _ => ValidationAction::Deny,
        });
        Self {
            name: binding.at("metadata.name").str().into(),
            matcher: Matcher::of_resources(spec.get("matchResources")),
            param_ref: spec.get("paramRef").present().map(ParamRef::new),
            actions: actions.collect(),
        }
    }
}
