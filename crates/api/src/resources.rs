//! Amounts of CPU, memory and the like, by name. A name that is absent counts as zero.

use crate::{Quantity, SmallMap};

pub type Resources = SmallMap<Quantity>;

impl Resources {
    pub fn amount(&self, name: &str) -> Quantity {
        self.get(name).copied().unwrap_or_default()
    }

    pub fn add(&mut self, other: &Self) {
        self.combine(other, |ours, theirs| ours + theirs);
    }

    pub fn subtract(&mut self, other: &Self) {
        self.combine(other, |ours, theirs| ours - theirs);
    }

    /// Raises each amount to at least that of `other`.
    pub fn raise_to(&mut self, other: &Self) {
        self.combine(other, Quantity::max);
    }

    fn combine(&mut self, other: &Self, operation: fn(Quantity, Quantity) -> Quantity) {
        for (name, &theirs) in other.iter() {
            self.insert(name.clone(), operation(self.amount(name), theirs));
        }
    }
}
