//! LimitRanges.

use flyball_api::Quantity;
use flyball_api::names::{self, FormatResult};
use itertools::Itertools;
use serde_json::Value;

use super::resource_list;
use crate::pod_spec::resources::{self, HUGE_PAGES};
use crate::{Column, Edit, Field, Rules, formats};

/// In the order that their amounts must keep.
const BOUNDS: [&str; 4] = ["min", "defaultRequest", "default", "max"];
const RATIO: &str = "maxLimitRequestRatio";

pub struct LimitRange;

impl Rules for LimitRange {
    fn set_defaults(&self, range: &mut Value) {
        for limit in range.each_mut("spec.limits") {
            BOUNDS.into_iter().chain([RATIO]).for_each(|list| resources::round_to_millis(limit, list));
            if limit["type"] != "Container" {
                continue;
            }
            for (from, to) in [("max", "default"), ("default", "defaultRequest"), ("min", "defaultRequest")] {
                for (name, amount) in limit[from].as_object().cloned().unwrap_or_default() {
                    limit.ensure(to).or_insert(&name, amount);
                }
            }
        }
    }

    fn validate(&self, range: Field) {
        for limit in range.at("spec.limits").unique("type").items() {
            let kind = limit.get("type");
            kind.format(limit_type);
            let is_compute = matches!(kind.str(), "Pod" | "Container");
            for list in BOUNDS.into_iter().chain([RATIO]) {
                limit.get(list).keys(if is_compute {
                    resources::container_resource_name
                } else {
                    resource_list::standard_name
                });
            }
            if kind.str() == "Pod" {
                for list in ["default", "defaultRequest"] {
                    limit.get(list).forbidden("may not be specified when `type` is 'Pod'");
                }
            }
            if kind.str() == "PersistentVolumeClaim"
                && !limit.get("min").has("storage")
                && !limit.get("max").has("storage")
            {
                limit.missing("either minimum or maximum storage value is required");
            }
            validate_amounts(limit);
        }
    }

    fn columns(&self) -> Vec<Column> {
        vec![Column::created_at()]
    }

    fn allows_create_on_update(&self) -> bool {
        true
    }
}

fn limit_type(name: &str) -> FormatResult {
    names::qualified_name(name)?;
    let is_known = name.contains('/') || matches!(name, "Pod" | "Container" | "PersistentVolumeClaim");
    formats::require(is_known, "must be a standard limit type or fully qualified")
}

fn validate_amounts(limit: Field) {
    for [lower, upper] in BOUNDS.into_iter().array_combinations() {
        for (name, amount) in limit.get(lower).entries() {
            let bound = limit.get(upper).key(name);
            let holds = !bound.is_set() || amount.quantity() <= bound.quantity();
            amount.must(holds, format_args!("{lower} value is greater than {upper} value {}", bound.str()));
        }
    }
    for (name, request) in limit.get("defaultRequest").entries() {
        let default = limit.get("default").key(name);
        let is_exclusive = resources::is_extended(name) || name.starts_with(HUGE_PAGES);
        let holds = !is_exclusive || !default.is_set() || request.quantity() == default.quantity();
        request.must(holds, "must equal the default limit, since the resource cannot be overcommitted");
    }
    for (name, ratio) in limit.get(RATIO).entries() {
        let amount = |field: Field| field.quantity().map(|amount: Quantity| amount.nanos() as f64);
        let widest = amount(limit.get("max").key(name)).zip(amount(limit.get("min").key(name)));
        let exceeds = widest.zip(amount(ratio)).is_some_and(|((max, min), ratio)| ratio / 1e9 > max / min);
        ratio.at_least(1).must(!exceeds, "ratio is greater than max/min");
    }
}
