//! Limits: quotas on what a namespace uses, and budgets on how many pods are taken down on purpose.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::api::{core::v1::ScopeSelector, policy::v1::PodDisruptionBudgetSpec};
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use crate::{Conditions, Resources, Selector, kind};

kind! {
    ResourceQuota("v1", "ResourceQuota", "resourcequotas", Namespaced) {
        spec: QuotaSpec,
        status: QuotaStatus,
    }
    PodDisruptionBudget("policy/v1", "PodDisruptionBudget", "poddisruptionbudgets.policy", Namespaced) {
        spec: PodDisruptionBudgetSpec,
        status: BudgetStatus,
    }
}

impl PodDisruptionBudget {
    /// Which pods of its namespace the budget covers. Without a selector it covers none.
    pub fn selector(&self) -> Option<Selector> {
        self.spec.selector.as_ref()?.try_into().ok()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct BudgetStatus {
    pub observed_generation: i64,
    /// When each eviction was granted, until the pod is seen to be terminating.
    pub disrupted_pods: BTreeMap<SmolStr, Timestamp>,
    pub disruptions_allowed: i32,
    pub current_healthy: i32,
    pub desired_healthy: i32,
    pub expected_pods: i32,
    pub conditions: Conditions,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct QuotaSpec {
    pub hard: Resources,
    pub scopes: Vec<SmolStr>,
    pub scope_selector: ScopeSelector,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct QuotaStatus {
    pub hard: Resources,
    pub used: Resources,
}
