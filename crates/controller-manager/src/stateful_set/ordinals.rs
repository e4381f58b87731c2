//! A StatefulSet's ordinals, and the pod names that they give.

use std::ops::Range;

use flyball_api::{Meta, ObjectKey, kinds::StatefulSet};

/// The ordinals that should have a pod.
pub fn wanted(set: &StatefulSet) -> Range<u32> {
    let start = natural(set.spec.ordinals.as_ref().and_then(|ordinals| ordinals.start));
    start..start + natural(set.spec.replicas.or(Some(1)))
}

/// The first ordinal that takes a new template.
pub fn partition(set: &StatefulSet) -> u32 {
    let rolling = set.spec.update_strategy.as_ref().and_then(|strategy| strategy.rolling_update.as_ref());
    wanted(set).start + natural(rolling.and_then(|rolling| rolling.partition))
}

/// Two of these add up without overflow.
fn natural(number: Option<i32>) -> u32 {
    number.and_then(|number| number.try_into().ok()).unwrap_or_default()
}

pub fn pod_key(set: &StatefulSet, ordinal: u32) -> ObjectKey {
    set.metadata.key().sibling(format!("{}-{ordinal}", set.metadata.name))
}

pub fn of(set: &StatefulSet, pod: &Meta) -> Option<u32> {
    split_name(&pod.name).filter(|(prefix, _)| *prefix == set.metadata.name).map(|(_, ordinal)| ordinal)
}

/// `db-1` is `db` and 1. `db-01` is nothing, or it would be a second pod of that ordinal.
pub fn split_name(name: &str) -> Option<(&str, u32)> {
    let (prefix, digits) = name.rsplit_once('-')?;
    let is_plain = digits == "0" || !digits.starts_with('0');
    Some((prefix, digits.parse().ok().filter(|_| is_plain)?))
}
