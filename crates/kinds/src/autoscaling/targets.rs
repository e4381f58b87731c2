//! The `Targets` column: each metric's current amount beside the wanted one.

use itertools::Itertools;

use super::SOURCES;
use crate::Field;
use crate::cells::{self, NONE};

const MAX_SHOWN: usize = 2;

pub fn summary(autoscaler: Field) -> String {
    let (metrics, mut current_metrics) =
        (autoscaler.at("spec.metrics"), autoscaler.at("status.currentMetrics").items());
    let shown =
        metrics.items().take(MAX_SHOWN).map(|metric| compare(metric, current_metrics.next())).join(", ");
    match metrics.len().saturating_sub(MAX_SHOWN) {
        0 => cells::or(shown, NONE),
        more => format!("{shown} + {more} more..."),
    }
}

fn compare(metric: Field, reading: Option<Field>) -> String {
    let Some((kind, name)) = SOURCES.into_iter().find(|(kind, _)| *kind == metric.get("type").str()) else {
        return "<unknown type>".into();
    };
    let (source, target) = (metric.get(name), metric.get(name).get("target"));
    let is_resource = kind.ends_with("Resource");
    let (amount, unit, note) = match kind {
        "Object" | "External" if target.has("averageValue") => ("averageValue", "", " (avg)"),
        _ if target.has("averageValue") => ("averageValue", "", ""),
        _ if is_resource => ("averageUtilization", "%", ""),
        _ => ("value", "", ""),
    };
    let spell = |holder: Field| holder.get(amount).present().map(|amount| cells::scalar(amount, "") + unit);
    let current = reading.and_then(|reading| spell(reading.get(name).get("current")));
    let label = if is_resource { format!("{}: ", source.get("name").str()) } else { String::new() };
    format!(
        "{label}{}/{}{note}",
        current.as_deref().unwrap_or("<unknown>"),
        spell(target).as_deref().unwrap_or("<auto>")
    )
}
