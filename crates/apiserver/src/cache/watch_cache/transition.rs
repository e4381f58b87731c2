//! One change of one object, and the memory that keeping it takes.

use std::ops::{Add, Mul, Sub};
use std::sync::Arc;

use flyball_api::{ObjectKey, Revision};
use tokio::time::Instant;

use crate::Stored;
use crate::cache::contents::Topic;
use crate::cache::filter::FieldCache;

/// Roughly what a change takes in memory, apart from its objects.
const OVERHEAD_BYTES: usize = 512;
/// Above a running pod, and low enough for the default budget to hold a thousand changes.
const MAX_ORDINARY_BYTES: usize = 12 << 10;

/// An object before and after a commit. At least one side is there.
pub struct Transition {
    pub revision: Revision,
    pub at: Instant,
    pub before: Option<Arc<Stored>>,
    pub after: Option<Arc<Stored>>,
    /// For `before` and for `after`, shared by all the watchers that select by fields.
    pub fields: [FieldCache; 2],
}

impl Transition {
    pub fn new(revision: Revision, before: Option<Arc<Stored>>, after: Option<Arc<Stored>>) -> Self {
        Self { revision, at: Instant::now(), before, after, fields: Default::default() }
    }

    /// The object's latest state.
    pub fn object(&self) -> &Stored {
        self.after.as_ref().or(self.before.as_ref()).expect("a transition has an object on at least one side")
    }

    pub fn key(&self) -> &ObjectKey {
        &self.object().key
    }

    pub fn topics(&self) -> impl Iterator<Item = Topic> + use<> {
        let key = self.key();
        let node = |side: &Option<Arc<Stored>>| side.as_ref()?.node.clone().map(Topic::Node);
        let (left, entered) = (node(&self.before), node(&self.after));
        let namespace = (!key.namespace.is_empty()).then(|| Topic::Namespace(key.namespace.clone()));
        let left = left.filter(|left| Some(left) != entered.as_ref());
        [Some(Topic::All), Some(Topic::Object(key.clone())), namespace, left, entered].into_iter().flatten()
    }
}

/// Memory, measured for the two budgets: that of ordinary objects, and the total.
#[derive(Clone, Copy, Default)]
pub struct MemoryUse {
    /// With each change counted as no larger than an ordinary one.
    pub capped: usize,
    pub bytes: usize,
}

impl MemoryUse {
    /// That of a change which alone keeps these states alive.
    pub fn of<const N: usize>(states: [&Option<Arc<Stored>>; N]) -> Self {
        let objects: usize = states.into_iter().flatten().map(|it| it.size() + it.label_bytes()).sum();
        let bytes = OVERHEAD_BYTES + objects;
        Self { capped: bytes.min(MAX_ORDINARY_BYTES), bytes }
    }

    pub fn exceeds(self, budget: Self) -> bool {
        self.capped > budget.capped || self.bytes > budget.bytes
    }
}

impl Add for MemoryUse {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { capped: self.capped + other.capped, bytes: self.bytes + other.bytes }
    }
}

impl Sub for MemoryUse {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self { capped: self.capped - other.capped, bytes: self.bytes - other.bytes }
    }
}

impl Mul<usize> for MemoryUse {
    type Output = Self;

    fn mul(self, factor: usize) -> Self {
        Self { capped: self.capped * factor, bytes: self.bytes * factor }
    }
}
