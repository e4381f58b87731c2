//! A set of field paths, held in its wire form `FieldsV1` so that a write neither parses nor encodes it.
//!
//! The form is a tree of objects. A key is one step: `f:NAME` to a field, `k:KEYS` or `v:VALUE` to a list item.
//! A path is in the set if its node is empty or has the key `.`.

use std::fmt::Write;
use std::mem;

use flyball_api::document;
use serde_json::{Map, Value};

const ITSELF: &str = ".";

type Steps = Map<String, Value>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct FieldSet(Steps);

/// A view of the paths that start with certain steps.
#[derive(Clone, Copy)]
pub struct Branch<'a>(&'a Steps);

impl FieldSet {
    pub fn parse(tree: Value) -> Option<Self> {
        fn is_tree(node: &Value) -> bool {
            node.as_object().is_some_and(|steps| {
                steps.iter().all(|(step, below)| match step.as_bytes() {
                    [b'.'] => below.as_object().is_some_and(Map::is_empty),
                    [_, b':', ..] => is_tree(below),
                    _ => false,
                })
            })
        }
        (tree.is_null() || is_tree(&tree)).then(|| Self::open(tree).1)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn root(&self) -> Branch<'_> {
        Branch(&self.0)
    }

    /// Sets what starts with `step`: the step itself if `member`, and the paths `below` it.
    pub fn insert(&mut self, step: impl FnOnce() -> String, member: bool, below: Self) {
        if let Some(node) = below.close(member) {
            self.0.insert(step(), node);
        }
    }

    /// Removes all that starts with `step`, and returns what was below it.
    pub fn take_below(&mut self, step: &str) -> Option<Self> {
        self.0.remove(step).map(|node| Self::open(node).1)
    }

    pub fn retain_steps(&mut self, keep: impl Fn(&str) -> bool) {
        self.0.retain(|step, _| keep(step));
    }

    pub fn add(&mut self, other: Self) {
        for (step, theirs) in other.0 {
            let Some((mut member, mut below)) = self.0.remove(&step).map(Self::open) else {
                self.0.insert(step, theirs);
                continue;
            };
            let (their_member, their_below) = Self::open(theirs);
            member |= their_member;
            below.add(their_below);
            self.insert(|| step, member, below);
        }
    }

    pub fn subtract(&mut self, other: &Self) {
        self.filter(other.root(), false);
    }

    pub fn intersect(&mut self, other: &Self) {
        self.filter(other.root(), true);
    }

    /// Keeps the paths whose being in `other` equals `in_other`.
    fn filter(&mut self, other: Branch, in_other: bool) {
        self.0.retain(|step, node| {
            let Some(theirs) = other.step(step) else { return !in_other };
            let (member, mut below) = Self::open(mem::take(node));
            below.filter(theirs, in_other);
            *node = below.close(member && theirs.is_member() == in_other).unwrap_or_default();
            !node.is_null()
        });
    }

    /// The first `limit` paths as people read them, such as `.spec.containers[name="web"].image`.
    pub fn paths(&self, limit: usize) -> Vec<String> {
        let mut paths = Vec::new();
        self.root().collect_paths(&mut String::new(), &mut paths, limit);
        paths
    }

    /// Splits a node into whether it is a member and what is below it.
    fn open(node: Value) -> (bool, Self) {
        let Value::Object(mut steps) = node else { return Default::default() };
        (steps.is_empty() || steps.remove(ITSELF).is_some(), Self(steps))
    }

    /// The reverse of [`Self::open`].
    fn close(mut self, member: bool) -> Option<Value> {
        if member && !self.is_empty() {
            self.0.insert(ITSELF.to_owned(), Steps::new().into());
        }
        (member || !self.is_empty()).then(|| self.into())
    }
}

impl From<FieldSet> for Value {
    fn from(set: FieldSet) -> Self {
        Self::Object(set.0)
    }
}

impl<'a> Branch<'a> {
    pub fn step(self, step: &str) -> Option<Branch<'a>> {
        self.0.get(step)?.as_object().map(Branch)
    }

    pub fn is_member(self) -> bool {
        self.0.is_empty() || self.0.contains_key(ITSELF)
    }

    /// Whether no path goes on from here.
    pub fn is_leaf(self) -> bool {
        self.0.keys().all(|step| step == ITSELF)
    }

    fn collect_paths(self, prefix: &mut String, paths: &mut Vec<String>, limit: usize) {
        for (step, node) in self.0.iter().filter(|(step, _)| *step != ITSELF) {
            let Some(branch) = node.as_object().filter(|_| paths.len() < limit).map(Branch) else { return };
            let length = prefix.len();
            write_step(prefix, step).expect("writing to a string cannot fail");
            paths.extend(branch.is_member().then(|| prefix.clone()));
            branch.collect_paths(prefix, paths, limit);
            prefix.truncate(length);
        }
    }
}

fn write_step(path: &mut String, step: &str) -> std::fmt::Result {
    match step.split_once(':').unwrap_or_default() {
        ("f", name) => write!(path, ".{name}"),
        ("k", keys) => {
            let keys = document::read_json(keys.as_bytes()).map(|keys| keys.value).unwrap_or_default();
            let keys = keys.as_object().into_iter().flatten();
            let keys: Vec<_> = keys.map(|(name, value)| format!("{name}={value}")).collect();
            write!(path, "[{}]", keys.join(","))
        }
        (_, value) => write!(path, "[={value}]"),
    }
}
