//! Amounts of resources. Every decision compares the usual three on a hundred nodes, so those are not
//! looked up by name.

use std::{array, iter};

use flyball_api::{Quantity, Resources, SmolStr};

use crate::resident::PODS;

const USUAL: [&str; 3] = ["cpu", "memory", PODS];

/// What is absent counts as zero.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Amounts {
    usual: [Quantity; USUAL.len()],
    others: Resources,
}

/// A kind of resource.
#[derive(Clone, Copy)]
pub enum Ware<'a> {
    Usual(usize),
    Other(&'a SmolStr),
}

impl Amounts {
    pub fn of(resources: &Resources) -> Self {
        let others =
            resources.iter().filter(|(name, amount)| !amount.is_zero() && !USUAL.contains(&name.as_str()));
        Self {
            usual: USUAL.map(|name| resources.amount(name)),
            others: others.map(|(name, &amount)| (name.clone(), amount)).collect(),
        }
    }

    pub fn get(&self, ware: Ware) -> Quantity {
        match ware {
            Ware::Usual(position) => self.usual[position],
            Ware::Other(name) => self.others.amount(name),
        }
    }

    /// Those that are not zero.
    pub fn iter(&self) -> impl Iterator<Item = (Ware<'_>, Quantity)> {
        let usual = iter::zip((0..).map(Ware::Usual), self.usual);
        let others = self.others.iter().map(|(name, &amount)| (Ware::Other(name), amount));
        usual.chain(others).filter(|(_, amount)| !amount.is_zero())
    }

    pub fn add(&mut self, other: &Self) {
        self.usual = array::from_fn(|position| self.usual[position] + other.usual[position]);
        self.others.add(&other.others);
    }

    pub fn subtract(&mut self, other: &Self) {
        self.usual = array::from_fn(|position| self.usual[position] - other.usual[position]);
        self.others.subtract(&other.others);
    }
}

impl Ware<'_> {
    pub const CPU: Self = Self::Usual(0);
    pub const MEMORY: Self = Self::Usual(1);

    pub fn name(self) -> SmolStr {
        match self {
            Self::Usual(position) => SmolStr::new_static(USUAL[position]),
            Self::Other(name) => name.clone(),
        }
    }
}
