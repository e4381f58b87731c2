//! Quota arithmetic, shared by the API server, which enforces quotas, and the controller that reports them.

mod charge;
mod check;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use smol_str::SmolStr;

pub use self::charge::Charge;
pub use self::check::{Excess, Unspecified};
use crate::{Labels, Requirement, ResourceId, Resources, Selector, kinds::ResourceQuota};

/// Names an object within its namespace.
pub type ObjectName = (ResourceId, SmolStr);

/// What the objects of one namespace use. A change costs the same however many they are.
#[derive(Clone, Default)]
pub struct Usage {
    charges: BTreeMap<ObjectName, Charge>,
    by_scopes: BTreeMap<Labels, Resources>,
    expiries: BTreeSet<(Timestamp, ObjectName)>,
}

impl Usage {
    /// Records what an object is charged, or that it is gone.
    pub fn set(&mut self, object: ObjectName, charge: Option<Charge>) {
        if let Some(old) = self.charges.remove(&object) {
            self.by_scopes.entry(old.scopes).or_default().subtract(&old.amounts);
            old.expires_at.map(|time| self.expiries.remove(&(time, object.clone())));
        }
        if let Some(new) = charge {
            self.by_scopes.entry(new.scopes.clone()).or_default().add(&new.amounts);
            self.expiries.extend(new.expires_at.map(|time| (time, object.clone())));
            self.charges.insert(object, new);
        }
    }

    pub fn get(&self, object: &ObjectName) -> Option<&Charge> {
        self.charges.get(object)
    }

    /// Releases the charges whose time is up, and says when the next one's is.
    pub fn expire(&mut self, now: Timestamp) -> Option<Timestamp> {
        loop {
            let (time, object) = self.expiries.first()?.clone();
            if time > now {
                return Some(time);
            }
            let expired = self
                .get(&object)
                .map(|charge| Charge { scopes: charge.scopes.clone(), ..Charge::of_any(&object.0) });
            self.set(object, expired);
        }
    }

    /// The amount in use of each thing that `quota` limits.
    pub fn under(&self, quota: &ResourceQuota) -> Resources {
        let covered: Vec<_> = self.by_scopes.iter().filter(|(scopes, _)| quota.covers(scopes)).collect();
        let total =
            |name: &str| covered.iter().map(|(_, amounts)| amounts.amount(name)).sum::<crate::Quantity>();
        quota.spec.hard.iter().map(|(name, _)| (name.clone(), total(name))).collect()
    }
}

impl ResourceQuota {
    /// Whether the quota counts an object that is in these scopes.
    pub fn covers(&self, scopes: &Labels) -> bool {
        let named = self.spec.scopes.iter().map(|scope| Requirement::new::<&str>(scope, "Exists", &[]));
        let selected = self.spec.scope_selector.match_expressions.iter().flatten().map(|term| {
            Requirement::new(&term.scope_name, &term.operator, term.values.as_deref().unwrap_or_default())
        });
        let required = named.chain(selected).collect::<Result<_, _>>().map(Selector);
        required.is_ok_and(|required| required.is_empty() || (!scopes.is_empty() && required.matches(scopes)))
    }
}
