//! Selectors with all the terms on one key merged, for matching many objects against a selector of any length.

use std::collections::{BTreeMap, BTreeSet};

use smol_str::SmolStr;

use super::{FieldSelector, Selector, Test};
use crate::Labels;

/// Matches what its [`Selector`] matches, in no more steps than the object has labels.
#[derive(Clone, Debug, Default)]
pub struct MergedSelector {
    constraints: BTreeMap<SmolStr, Constraint>,
    /// How many of the keys must be present.
    required: usize,
}

/// All that a selector asks of one label or field.
#[derive(Clone, Debug, Default)]
pub struct Constraint {
    is_required: bool,
    /// Empty if the key must be absent, or if its terms contradict each other.
    one_of: Option<BTreeSet<SmolStr>>,
    none_of: BTreeSet<SmolStr>,
    above: Option<i64>,
    below: Option<i64>,
}

impl Selector {
    pub fn merged(&self) -> MergedSelector {
        let mut constraints = BTreeMap::<_, Constraint>::new();
        for requirement in &self.0 {
            constraints.entry(requirement.key.clone()).or_default().add(&requirement.test);
        }
        let required = constraints.values().filter(|constraint| constraint.is_required).count();
        MergedSelector { constraints, required }
    }
}

impl FieldSelector {
    /// By field. A field that is unset has the empty string as its value.
    pub fn merged(&self) -> BTreeMap<SmolStr, Constraint> {
        let mut constraints = BTreeMap::<_, Constraint>::new();
        for term in &self.0 {
            let values = [term.value.clone()].into();
            let test = if term.equal { Test::In(values) } else { Test::NotIn(values) };
            constraints.entry(term.field.clone()).or_default().add(&test);
        }
        constraints
    }
}

impl MergedSelector {
    /// The number of distinct keys.
    pub fn len(&self) -> usize {
        self.constraints.len()
    }

    pub fn is_empty(&self) -> bool {
        self.constraints.is_empty()
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        if self.len() <= labels.len() {
            return self.constraints.iter().all(|(key, constraint)| {
                labels.get(key).map_or(!constraint.is_required, |value| constraint.admits(value))
            });
        }
        let mut present = 0;
        let all_admitted = labels.iter().all(|(key, value)| {
            let Some(constraint) = self.constraints.get(key) else { return true };
            present += usize::from(constraint.is_required);
            constraint.admits(value)
        });
        all_admitted && present == self.required
    }
}

impl Constraint {
    pub fn admits(&self, value: &str) -> bool {
        let number = || value.parse::<i64>().ok();
        self.one_of.as_ref().is_none_or(|values| values.contains(value))
            && !self.none_of.contains(value)
            && self.above.is_none_or(|bound| number().is_some_and(|number| number > bound))
            && self.below.is_none_or(|bound| number().is_some_and(|number| number < bound))
    }

    fn add(&mut self, test: &Test) {
        self.is_required |= !test.admits(None);
        match test {
            Test::In(values) => {
                self.one_of.get_or_insert_with(|| values.clone()).retain(|value| values.contains(value));
            }
            Test::NotIn(values) => self.none_of.extend(values.iter().cloned()),
            Test::Exists => {}
            Test::DoesNotExist => self.one_of = Some(BTreeSet::new()),
            Test::GreaterThan(bound) => self.above = self.above.max(Some(*bound)),
            Test::LessThan(bound) => self.below = Some(self.below.map_or(*bound, |below| below.min(*bound))),
        }
    }
}
