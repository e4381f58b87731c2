//! What the checks find wrong with a pod, and how it is worded.

use std::{collections::BTreeMap, fmt};

use itertools::Itertools;

/// With these bounds, the checks at the end of a warning are not cut off by those at its start.
const MAX_LISTED: usize = 4;
const MAX_PROBLEM_CHARACTERS: usize = 200;

/// The checks that a pod fails, each with its name.
pub struct Violations<'a>(pub(super) Vec<(&'static str, Findings<'a>)>);

/// What one check has found: each problem, and the parts of the pod that have it.
#[derive(Default)]
pub struct Findings<'a>(BTreeMap<String, Vec<PodPart<'a>>>);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PodPart<'a> {
    Pod,
    Container(&'a str),
    Volume(&'a str),
}

impl Violations<'_> {
    /// Their names alone.
    pub fn checks(&self) -> String {
        self.0.iter().map(|(check, _)| check).join(", ")
    }
}

impl<'a> Findings<'a> {
    pub fn add(&mut self, part: PodPart<'a>, problem: impl fmt::Display) {
        let parts = self.0.entry(problem.to_string()).or_default();
        if parts.last() != Some(&part) {
            parts.push(part);
        }
    }

    pub fn problems(&self) -> usize {
        self.0.len()
    }
}

impl fmt::Display for Violations<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let each = self.0.iter().format_with(", ", |(check, found), f| f(&format_args!("{check} ({found})")));
        write!(f, "{each}")
    }
}

impl fmt::Display for Findings<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let each = self.0.iter().map(|(problem, parts)| {
            format!("{}: {problem:.MAX_PROBLEM_CHARACTERS$}", abridged(parts.iter(), ", "))
        });
        f.write_str(&abridged(each, "; "))
    }
}

impl fmt::Display for PodPart<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pod => f.write_str("pod"),
            Self::Container(name) => write!(f, "container {name:?}"),
            Self::Volume(name) => write!(f, "volume {name:?}"),
        }
    }
}

fn abridged(items: impl ExactSizeIterator<Item: fmt::Display>, separator: &str) -> String {
    let left_out = items.len().saturating_sub(MAX_LISTED);
    let listed = items.take(MAX_LISTED).join(separator);
    if left_out == 0 { listed } else { format!("{listed}{separator}and {left_out} more") }
}
