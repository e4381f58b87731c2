//! Maps from the names of resources to amounts, in nodes, quotas, limit ranges and volumes.

use flyball_api::Quantity;
use serde_json::Value;

use crate::{Edit, Field};

/// The objects that a quota can count without a `count/` in front.
pub const COUNTED: &[&str] = &[
    "pods",
    "services",
    "services.nodeports",
    "services.loadbalancers",
    "replicationcontrollers",
    "resourcequotas",
    "secrets",
    "configmaps",
    "persistentvolumeclaims",
];

/// Nothing is measured finer than in thousandths.
pub fn round_up(holder: &mut Value, lists: &[&str]) {
    for list in lists {
        for amount in holder.each_mut(list) {
            if let Some(quantity) = amount.as_str().and_then(|text| text.parse::<Quantity>().ok()) {
                *amount = quantity.rounded_to_millis().to_string().into();
            }
        }
    }
}

pub fn validate_amount(name: &str, amount: Field) {
    let is_extended =
        name.contains('/') && !name.contains("kubernetes.io/") && !name.starts_with("requests.");
    let is_countable = is_extended || COUNTED.contains(&name);
    amount
        .non_negative()
        .must(!is_countable || amount.quantity().is_none_or(Quantity::is_whole), "must be an integer");
}
