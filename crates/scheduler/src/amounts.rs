//! Amounts of resources. Every decision compares CPU, memory and the pod count on a hundred nodes, so those
//! three are kept in an array and not looked up by name.

use std::{array, iter};

use flyball_api::{Quantity, Resources, SmolStr};

/// The resource of which every pod takes one.
pub const PODS: &str = "pods";
const COMMON: [&str; 3] = ["cpu", "memory", PODS];

/// What is absent counts as zero.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Amounts {
    common: [Quantity; COMMON.len()],
    others: Resources,
}

/// The name of a resource, or for a common one its position.
#[derive(Clone, Copy)]
pub enum ResourceName<'a> {
    Common(usize),
    Other(&'a SmolStr),
}

impl Amounts {
    pub fn of(resources: &Resources) -> Self {
        let others =
            resources.iter().filter(|(name, amount)| !amount.is_zero() && !COMMON.contains(&name.as_str()));
        Self {
            common: COMMON.map(|name| resources.amount(name)),
            others: others.map(|(name, &amount)| (name.clone(), amount)).collect(),
        }
    }

    pub fn get(&self, resource: ResourceName) -> Quantity {
        match resource {
            ResourceName::Common(position) => self.common[position],
            ResourceName::Other(name) => self.others.amount(name),
        }
    }

    /// Those that are not zero.
    pub fn iter(&self) -> impl Iterator<Item = (ResourceName<'_>, Quantity)> {
        let common = iter::zip((0..).map(ResourceName::Common), self.common);
        let others = self.others.iter().map(|(name, &amount)| (ResourceName::Other(name), amount));
        common.chain(others).filter(|(_, amount)| !amount.is_zero())
    }

    pub fn add(&mut self, other: &Self) {
        self.common = array::from_fn(|position| self.common[position] + other.common[position]);
        self.others.add(&other.others);
    }

    pub fn subtract(&mut self, other: &Self) {
        self.common = array::from_fn(|position| self.common[position] - other.common[position]);
        self.others.subtract(&other.others);
    }
}

impl ResourceName<'_> {
    pub const CPU: Self = Self::Common(0);
    pub const MEMORY: Self = Self::Common(1);

    pub fn name(self) -> SmolStr {
        match self {
            Self::Common(position) => SmolStr::new_static(COMMON[position]),
            Self::Other(name) => name.clone(),
        }
    }
}
