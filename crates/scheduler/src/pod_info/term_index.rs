//! Finds the terms that match a pod without trying them all.

use std::{collections::BTreeMap, sync::Arc};

use flyball_api::{SmolStr, Uid};

use super::{AffinityTerm, Namespaces, PodInfo, term::Peers};

/// A namespace, or `None` for any, and an attribute of a pod.
type Bucket = (Option<SmolStr>, Attribute);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Attribute {
    Any,
    Label(SmolStr, SmolStr),
    Owner(Uid),
}

impl Attribute {
    fn label((key, value): (&SmolStr, &SmolStr)) -> Self {
        Self::Label(key.clone(), value.clone())
    }
}

/// A map whose keys are terms.
#[derive(Clone, Default)]
pub struct TermIndex<V> {
    buckets: BTreeMap<Bucket, BTreeMap<Arc<AffinityTerm>, V>>,
}

impl<V: Default> TermIndex<V> {
    pub fn get(&self, term: &AffinityTerm) -> Option<&V> {
        term.buckets().iter().find_map(|bucket| self.buckets.get(bucket)?.get(term))
    }

    /// Lets `edit` change the term's value, and forgets the term if that is left at its default.
    pub fn update(&mut self, term: &Arc<AffinityTerm>, edit: impl FnOnce(&mut V))
    where
        V: PartialEq,
    {
        let current_or_smallest = |bucket: &Bucket| {
            self.buckets.get(bucket).map_or((true, 0), |terms| (!terms.contains_key(term), terms.len()))
        };
        let bucket = term.buckets().into_iter().min_by_key(current_or_smallest).expect("a term has a bucket");
        let terms = self.buckets.entry(bucket.clone()).or_default();
        let value = terms.entry(term.clone()).or_default();
        edit(value);
        if *value == V::default() && terms.remove(term).is_some() && terms.is_empty() {
            self.buckets.remove(&bucket);
        }
    }

    pub fn including<'a>(
        &'a self,
        pod: &'a PodInfo,
        namespaces: &'a Namespaces,
    ) -> impl Iterator<Item = (&'a Arc<AffinityTerm>, &'a V)> {
        let terms = self.buckets_of(pod).into_iter().filter_map(|bucket| self.buckets.get(&bucket)).flatten();
        terms.filter(|(term, _)| term.includes(pod, namespaces))
    }

    pub fn for_each_including(
        &mut self,
        pod: &PodInfo,
        namespaces: &Namespaces,
        mut visit: impl FnMut(&Arc<AffinityTerm>, &mut V),
    ) {
        for bucket in self.buckets_of(pod) {
            let terms = self.buckets.get_mut(&bucket).into_iter().flatten();
            terms
                .filter(|(term, _)| term.includes(pod, namespaces))
                .for_each(|(term, value)| visit(term, value));
        }
    }

    fn buckets_of(&self, pod: &PodInfo) -> Vec<Bucket> {
        if self.buckets.is_empty() {
            return Vec::new();
        }
        let attributes = pod
            .labels
            .iter()
            .map(Attribute::label)
            .chain(pod.owner.clone().map(Attribute::Owner))
            .chain([Attribute::Any]);
        attributes
            .flat_map(|attribute| [(Some(pod.key.namespace.clone()), attribute.clone()), (None, attribute)])
            .collect()
    }
}

impl AffinityTerm {
    /// The buckets that the term can be stored in. Every pod that it matches is looked up in each of them.
    fn buckets(&self) -> Vec<Bucket> {
        let is_local = self.namespaces.len() == 1 && !self.selects_namespaces();
        let namespace = self.namespaces.first().filter(|_| is_local).cloned();
        let mut attributes = match &self.peers {
            Peers::Labelled(selector) => selector.required_labels().map(Attribute::label).collect(),
            Peers::ControlledBy(owner) => vec![Attribute::Owner(owner.clone())],
            Peers::Nobody => Vec::new(),
        };
        if attributes.is_empty() {
            attributes.push(Attribute::Any);
        }
        attributes.into_iter().map(|attribute| (namespace.clone(), attribute)).collect()
    }
}
