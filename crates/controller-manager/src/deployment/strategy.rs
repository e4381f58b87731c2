//! A Deployment's update strategy, with its bounds as numbers of pods.

use flyball_api::kinds::Deployment;

use super::desired;
use crate::workload::{Rounding, share};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Strategy {
    Recreate,
    Rolling { surge: i32, unavailable: i32 },
}

impl Strategy {
    pub fn of(deployment: &Deployment) -> Self {
        let strategy = deployment.spec.strategy.as_ref();
        let Some(bounds) = strategy.and_then(|strategy| strategy.rolling_update.as_ref()) else {
            return Self::Recreate;
        };
        let desired = desired(deployment);
        let surge = share(bounds.max_surge.as_ref(), desired, Rounding::Up);
        let unavailable = share(bounds.max_unavailable.as_ref(), desired, Rounding::Down);
        // Percentages can round both down to zero, which would allow no move at all.
        let least = if surge == 0 { 1 } else { 0 };
        Self::Rolling { surge, unavailable: unavailable.max(least).min(desired) }
    }

    pub fn max_pods(self, desired: i32) -> i32 {
        match self {
            Self::Rolling { surge, .. } if desired > 0 => desired.saturating_add(surge),
            _ => desired,
        }
    }

    pub fn min_available(self, desired: i32) -> i32 {
        match self {
            Self::Rolling { unavailable, .. } => desired - unavailable,
            Self::Recreate => desired,
        }
    }
}
