//! The objects of one resource at one revision. A copy costs nothing, so readers scan outside any lock.

use std::ops::Bound::{Excluded, Included, Unbounded};
use std::sync::Arc;

use flyball_api::ObjectKey;
use imbl::{OrdMap, OrdSet};
use smol_str::SmolStr;

use crate::object::Stored;

/// A part of a resource that can be scanned and watched without touching the rest.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Topic {
    All,
    Namespace(SmolStr),
    Object(ObjectKey),
    /// The pods of a node.
    Node(SmolStr),
}

impl Topic {
    /// The namespace that all its objects are in, if there is one.
    pub fn namespace(&self) -> Option<&SmolStr> {
        match self {
            Self::Namespace(namespace) => Some(namespace),
            Self::Object(key) => Some(&key.namespace).filter(|namespace| !namespace.is_empty()),
            Self::All | Self::Node(_) => None,
        }
    }
}

#[derive(Clone, Default)]
pub struct Contents {
    objects: OrdMap<ObjectKey, Arc<Stored>>,
    by_node: OrdSet<(SmolStr, ObjectKey)>,
    bytes: usize,
}

impl Contents {
    pub fn get(&self, key: &ObjectKey) -> Option<&Arc<Stored>> {
        self.objects.get(key)
    }

    pub fn is_empty(&self) -> bool {
        self.objects.is_empty()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Stores or removes an object, and returns what was there.
    pub fn set(&mut self, key: &ObjectKey, object: Option<Arc<Stored>>) -> Option<Arc<Stored>> {
        let node = object.as_ref().and_then(|object| object.node.clone());
        self.bytes += object.as_ref().map_or(0, |object| object.size());
        let previous = match object {
            Some(object) => self.objects.insert(key.clone(), object),
            None => self.objects.remove(key),
        };
        self.bytes -= previous.as_ref().map_or(0, |previous| previous.size());
        let previous_node = previous.as_ref().and_then(|previous| previous.node.clone());
        if previous_node != node {
            if let Some(node) = previous_node {
                self.by_node.remove(&(node, key.clone()));
            }
            if let Some(node) = node {
                self.by_node.insert((node, key.clone()));
            }
        }
        previous
    }

    /// The objects of `topic` whose keys follow `after`, in order. The default key precedes them all.
    pub fn scan<'a>(
        &'a self,
        topic: &'a Topic,
        after: &ObjectKey,
    ) -> Box<dyn Iterator<Item = &'a Arc<Stored>> + 'a> {
        let from = |start| self.objects.range::<_, ObjectKey>((start, Unbounded)).map(|(_, object)| object);
        match topic {
            Topic::All => Box::new(from(Excluded(after.clone()))),
            Topic::Namespace(namespace) => {
                let first = ObjectKey::new(namespace.clone(), "");
                let start = if first > *after { Included(first) } else { Excluded(after.clone()) };
                Box::new(from(start).take_while(move |object| object.key.namespace == *namespace))
            }
            Topic::Object(key) => Box::new(self.objects.get(key).filter(|_| key > after).into_iter()),
            Topic::Node(node) => {
                let start = Excluded((node.clone(), after.clone()));
                let by_node = self.by_node.range::<_, (SmolStr, ObjectKey)>((start, Unbounded));
                let own = by_node.take_while(move |(its_node, _)| its_node == node);
                Box::new(own.filter_map(|(_, key)| self.objects.get(key)))
            }
        }
    }
}
