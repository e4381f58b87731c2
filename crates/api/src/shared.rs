//! Keeps the objects that daemons cache small. Pods of one template have most of their fields in common.

use std::{
    any::Any,
    cell::RefCell,
    hash::{DefaultHasher, Hash, Hasher},
    ops::{Deref, DerefMut},
    slice,
    sync::{Arc, Weak},
};

use serde::{Deserialize, Deserializer, Serialize};

use crate::kinds::null_as_default;

const SLOTS: usize = 2048;

thread_local! {
    /// Recently decoded values, each in the slot of its hash. A collision only costs a copy.
    static RECENT: RefCell<Vec<Option<Weak<dyn Any + Send + Sync>>>> = RefCell::new(vec![None; SLOTS]);
}

/// A `Vec` that shares its memory with the equal ones that were decoded before it, until it is changed.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(transparent)]
pub struct SharedList<T>(Arc<Vec<T>>);

/// Returns a recent equal value in place of this one, if there is any.
pub fn intern<T: Hash + PartialEq + Send + Sync + 'static>(value: T) -> Arc<T> {
    intern_with(value, |_| {})
}

/// `prepare` is called only for a value that is kept.
fn intern_with<T: Hash + PartialEq + Send + Sync + 'static>(mut value: T, prepare: fn(&mut T)) -> Arc<T> {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    RECENT.with_borrow_mut(|recent| {
        let slot = &mut recent[hasher.finish() as usize % SLOTS];
        let known = slot.as_ref().and_then(|known| known.upgrade()?.downcast::<T>().ok());
        known.filter(|known| **known == value).unwrap_or_else(|| {
            prepare(&mut value);
            let fresh = Arc::new(value);
            *slot = Some(Arc::<T>::downgrade(&fresh));
            fresh
        })
    })
}

/// For `deserialize_with`: an optional value that goes through [`intern`].
pub fn interned<'de, D: Deserializer<'de>, T: Deserialize<'de> + Hash + PartialEq + Send + Sync + 'static>(
    from: D,
) -> Result<Option<Arc<T>>, D::Error> {
    Ok(Option::<T>::deserialize(from)?.map(intern))
}

/// `null` is an empty list.
impl<'de, T: Deserialize<'de> + Hash + PartialEq + Send + Sync + 'static> Deserialize<'de> for SharedList<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        null_as_default(from).map(|items| Self(intern_with(items, Vec::shrink_to_fit)))
    }
}

impl<T> Default for SharedList<T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<T> Deref for SharedList<T> {
    type Target = Vec<T>;

    fn deref(&self) -> &Vec<T> {
        &self.0
    }
}

impl<T: Clone> DerefMut for SharedList<T> {
    fn deref_mut(&mut self) -> &mut Vec<T> {
        Arc::make_mut(&mut self.0)
    }
}

impl<T> FromIterator<T> for SharedList<T> {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        Self(Arc::new(Vec::from_iter(items)))
    }
}

impl<'a, T> IntoIterator for &'a SharedList<T> {
    type Item = &'a T;
    type IntoIter = slice::Iter<'a, T>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.iter()
    }
}

/// For `deserialize_with`: a `Vec` of one item would otherwise keep room for four.
pub(crate) fn without_spare_capacity<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    from: D,
) -> Result<Vec<T>, D::Error> {
    Box::<[T]>::deserialize(from).map(Vec::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_lists_are_one_until_either_changes() {
        let decode = |json| serde_json::from_str::<SharedList<u8>>(json).unwrap();
        let (first, mut second) = (decode("[1, 2]"), decode("[1,2]"));
        assert!(Arc::ptr_eq(&first.0, &second.0));
        second.push(3);
        assert_eq!((first.len(), second.len(), decode("[1, 2]").len(), decode("null").len()), (2, 3, 2, 0));
    }
}
