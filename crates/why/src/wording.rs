//! Formats the counts, lists, durations and commands in findings.

use std::fmt::Display;

use flyball_api::{Condition, Meta, Resource};
use itertools::Itertools;
use jiff::{SignedDuration, Timestamp};

const MAX_NAMED: usize = 5;

/// `1 pod`, `2 pods`.
pub fn count<N: Display + PartialEq + From<u8>>(number: N, noun: &str) -> String {
    let ending = if number == N::from(1) { "" } else { "s" };
    format!("{number} {noun}{ending}")
}

/// `a, b, c, d, e and 7 more`.
pub fn short_list(items: impl IntoIterator<Item = impl Display>) -> String {
    let mut items = items.into_iter();
    let named = items.by_ref().take(MAX_NAMED).join(", ");
    match items.count() {
        0 => named,
        more => format!("{named} and {more} more"),
    }
}

/// `1m 30s`, or `2h 5m`.
pub fn elapsed(from: Timestamp, to: Timestamp) -> String {
    let seconds = (to.as_second() - from.as_second()).max(0);
    format!("{:#}", SignedDuration::from_secs(if seconds < 3600 { seconds } else { seconds - seconds % 60 }))
}

/// `Ready is False (KubeletNotReady)`.
pub fn condition(condition: &Condition) -> String {
    let reason = if condition.reason.is_empty() { String::new() } else { format!(" ({})", condition.reason) };
    format!("{} is {:?}{reason}", condition.type_, condition.status)
}

/// A command about an object, which can be pasted into a shell whatever the object's name.
pub fn kubectl(verb: &str, resource: &Resource, object: &Meta, flags: &[&str]) -> String {
    let name = resource.kubectl_name(&object.name);
    let namespace = ["-n", object.namespace.as_str()].into_iter().filter(|_| resource.is_namespaced());
    let arguments = [name.as_str()].into_iter().chain(namespace).chain(flags.iter().copied());
    format!("kubectl {verb} {}", shlex::try_join(arguments).unwrap_or_else(|_| "…".into()))
}
