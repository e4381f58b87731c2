//! Things that only one object may hold, such as an address or the name of a kind. Each is a hidden key
//! that is written and deleted in the same commit as its holder changes.

use std::collections::BTreeSet;

use flyball_store::{Condition, Expected, Key, Write};

use super::Review;

pub fn is_free(review: &Review, key: &Key) -> bool {
    review.cache.hidden(key).is_none()
}

/// Takes a key that was just seen to be free. If another write takes it first, this one starts over.
pub fn take(review: &mut Review, key: Key) {
    review.transaction.conditions.push(Condition { key: key.clone(), expected: Expected::Absent });
    review.transaction.writes.push(Write::Put { key, value: review.key.to_string().into() });
}

/// Releases what the object held, or took in this attempt, and does not keep.
pub fn keep_only(review: &mut Review, held: BTreeSet<Key>, kept: &BTreeSet<Key>) {
    let taken = taken(review);
    let released = held.union(&taken).filter(|key| !kept.contains(*key));
    review.transaction.writes.extend(released.map(|key| Write::Delete { key: key.clone() }));
}

/// The keys that this attempt has taken so far.
pub fn taken(review: &Review) -> BTreeSet<Key> {
    let keys = review.transaction.writes.iter().map(Write::key);
    keys.filter(|key| key.starts_with(crate::layout::ALLOCATIONS)).cloned().collect()
}
