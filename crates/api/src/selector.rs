//! Label and field selectors, from their text or from an object's spec.

mod fields;
mod merged;
mod parse;
#[cfg(test)]
mod tests;

use std::{collections::BTreeSet, fmt};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use smol_str::SmolStr;

pub use self::fields::{FieldSelector, FieldTerm};
pub use self::merged::{Constraint, MergedSelector};
use crate::{Labels, names};

/// The longest selector that is read from text.
const MAX_BYTES: usize = 16 * 1024;

/// Matches the labels that meet every requirement, so the default matches all.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Selector(pub Vec<Requirement>);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Requirement {
    pub key: SmolStr,
    pub test: Test,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Test {
    In(BTreeSet<SmolStr>),
    /// Also met by an absent label.
    NotIn(BTreeSet<SmolStr>),
    Exists,
    DoesNotExist,
    GreaterThan(i64),
    LessThan(i64),
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("invalid selector: {0}")]
pub struct SelectorError(String);

impl Selector {
    /// Requires each of these labels.
    pub fn exactly<K: Into<SmolStr>, V: Into<SmolStr>>(labels: impl IntoIterator<Item = (K, V)>) -> Self {
        let equal =
            |(key, value): (K, V)| Requirement { key: key.into(), test: Test::In([value.into()].into()) };
        Self(labels.into_iter().map(equal).collect())
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        self.0
            .iter()
            .all(|requirement| requirement.test.admits(labels.get(&requirement.key).map(SmolStr::as_str)))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The labels that every match carries, by which an index can find the candidates.
    pub fn required_labels(&self) -> impl Iterator<Item = (&SmolStr, &SmolStr)> {
        self.0.iter().filter_map(|requirement| match &requirement.test {
            Test::In(values) if values.len() == 1 => Some((&requirement.key, values.first()?)),
            _ => None,
        })
    }
}

impl Requirement {
    /// From the fields of a `matchExpressions` entry.
    pub fn new<V: AsRef<str>>(key: &str, operator: &str, values: &[V]) -> Result<Self, SelectorError> {
        let set = || values.iter().map(|value| value.as_ref().into()).collect();
        let number = |text: &V| {
            let text = text.as_ref();
            text.parse().map_err(|_| SelectorError(format!("{text:?} is not a whole number")))
        };
        let test = match (operator, values) {
            ("In", [_, ..]) => Test::In(set()),
            ("NotIn", [_, ..]) => Test::NotIn(set()),
            ("Exists", []) => Test::Exists,
            ("DoesNotExist", []) => Test::DoesNotExist,
            ("Gt", [bound]) => Test::GreaterThan(number(bound)?),
            ("Lt", [bound]) => Test::LessThan(number(bound)?),
            _ => {
                return Err(SelectorError(format!("no operator {operator:?} takes {} values", values.len())));
            }
        };
        names::qualified_name(key).map_err(|expected| SelectorError(format!("key {key:?}: {expected}")))?;
        Ok(Self { key: key.into(), test })
    }
}

impl Test {
    pub fn admits(&self, value: Option<&str>) -> bool {
        let number = || value?.parse::<i64>().ok();
        match self {
            Self::In(values) => value.is_some_and(|value| values.contains(value)),
            Self::NotIn(values) => !value.is_some_and(|value| values.contains(value)),
            Self::Exists => value.is_some(),
            Self::DoesNotExist => value.is_none(),
            Self::GreaterThan(bound) => number().is_some_and(|number| number > *bound),
            Self::LessThan(bound) => number().is_some_and(|number| number < *bound),
        }
    }
}

impl TryFrom<&LabelSelector> for Selector {
    type Error = SelectorError;

    fn try_from(spec: &LabelSelector) -> Result<Self, SelectorError> {
        let mut selector = Self::exactly(spec.match_labels.iter().flatten());
        for expression in spec.match_expressions.iter().flatten() {
            let values = expression.values.as_deref().unwrap_or_default();
            selector.0.push(Requirement::new(&expression.key, &expression.operator, values)?);
        }
        selector.0.sort();
        Ok(selector)
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(ToString::to_string).collect::<Vec<_>>().join(","))
    }
}

impl fmt::Display for Requirement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let key = &self.key;
        let list =
            |values: &BTreeSet<SmolStr>| values.iter().map(SmolStr::as_str).collect::<Vec<_>>().join(",");
        match &self.test {
            Test::In(values) if values.len() == 1 => write!(f, "{key}={}", list(values)),
            Test::NotIn(values) if values.len() == 1 => write!(f, "{key}!={}", list(values)),
            Test::In(values) => write!(f, "{key} in ({})", list(values)),
            Test::NotIn(values) => write!(f, "{key} notin ({})", list(values)),
            Test::Exists => write!(f, "{key}"),
            Test::DoesNotExist => write!(f, "!{key}"),
            Test::GreaterThan(bound) => write!(f, "{key}>{bound}"),
            Test::LessThan(bound) => write!(f, "{key}<{bound}"),
        }
    }
}

fn check_length(text: &str) -> Result<(), SelectorError> {
    if text.len() > MAX_BYTES {
        return Err(SelectorError(format!("it is {} bytes long, and the limit is {MAX_BYTES}", text.len())));
    }
    Ok(())
}
