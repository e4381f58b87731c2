//! Maps from the names of resources to amounts, in nodes, quotas and limit ranges.

use flyball_api::Quantity;
use flyball_api::names::{self, FormatResult};

use crate::pod_spec::resources::{HUGE_PAGES, is_extended};
use crate::{Field, formats};

/// The objects that a quota can count without a `count/` in front.
const COUNTED_OBJECTS: &[&str] = &[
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

pub fn standard_name(name: &str) -> FormatResult {
    if name == "storage" { Ok(()) } else { quota_name(name) }
}

pub fn quota_name(name: &str) -> FormatResult {
    names::qualified_name(name)?;
    let requested = name.strip_prefix("requests.").unwrap_or(name);
    let is_known = name.contains('/')
        || COUNTED_OBJECTS.contains(&name)
        || name == "requests.storage"
        || requested.starts_with(HUGE_PAGES)
        || matches!(
            name.strip_prefix("limits.").unwrap_or(requested),
            "cpu" | "memory" | "ephemeral-storage"
        );
    formats::require(is_known, "must be a standard resource or fully qualified")
}

pub fn validate_amounts(list: Field) {
    for (name, amount) in list.entries() {
        let is_countable =
            is_extended(name) && !name.starts_with("requests.") || COUNTED_OBJECTS.contains(&name);
        let fits = !is_countable || amount.quantity().is_none_or(Quantity::is_whole);
        amount.non_negative().must(fits, "must be an integer");
    }
}
