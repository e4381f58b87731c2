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
pub type Holder = (ResourceId, SmolStr);

/// What the objects of one namespace use. A change costs the same however many they are.
#[derive(Clone, Default)]
pub struct Usage {
    charges: BTreeMap<Holder, Charge>,
    by_scopes: BTreeMap<Labels, Resources>,
    lapses: BTreeSet<(Timestamp, Holder)>,
}

impl Usage {
    /// Records what an object is charged, or that it is gone.
    pub fn set(&mut self, holder: Holder, charge: Option<Charge>) {
        if let Some(old) = self.charges.remove(&holder) {
            self.by_scopes.entry(old.scopes).or_default().subtract(&old.amounts);
            old.lapses_at.map(|time| self.lapses.remove(&(time, holder.clone())));
        }
        if let Some(new) = charge {
            self.by_scopes.entry(new.scopes.clone()).or_default().add(&new.amounts);
            self.lapses.extend(new.lapses_at.map(|time| (time, holder.clone())));
            self.charges.insert(holder, new);
        }
    }

    pub fn get(&self, holder: &Holder) -> Option<&Charge> {
        self.charges.get(holder)
    }

    /// Releases the charges whose time is up, and says when the next one's is.
    pub fn lapse(&mut self, now: Timestamp) -> Option<Timestamp> {
        loop {
            let (time, holder) = self.lapses.first()?.clone();
            if time > now {
                return Some(time);
            }
            let lapsed = self
                .get(&holder)
                .map(|charge| Charge { scopes: charge.scopes.clone(), ..Charge::of_any(&holder.0) });
            self.set(holder, lapsed);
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
