//! The selections of one watch: those that name a resource, and the wildcard for every other resource.

use std::collections::BTreeMap;
use std::sync::Arc;

use flyball_api::proto::EVERY_OTHER_RESOURCE;
use flyball_api::{ApiError, MergedSelector, ResourceId};

use super::contents::Topic;
use super::filter::Filter;
use super::watchers::Interest;
use crate::registry::EVENTS;
use crate::{Registry, Selection};

pub struct Subscription {
    /// By the resource that stores their objects.
    named: BTreeMap<ResourceId, Arc<Filter>>,
    wildcard: Option<(Selection, Arc<MergedSelector>)>,
}

impl Subscription {
    pub fn new(selections: Vec<Selection>, registry: &Registry) -> Result<Self, ApiError> {
        if selections.is_empty() {
            return Err(ApiError::bad_request("a watch needs at least one selection"));
        }
        let (mut named, mut wildcard) = (BTreeMap::new(), None);
        for selection in selections {
            let resource = selection.resource.clone();
            let is_repeated = if resource.as_str() == EVERY_OTHER_RESOURCE {
                if !selection.fields.0.is_empty() {
                    return Err(ApiError::bad_request("a watch of every resource takes no field selector"));
                }
                let labels = Arc::new(selection.labels.merged());
                wildcard.replace((Selection { metadata_only: true, ..selection }, labels)).is_some()
            } else {
                let filter = Filter::new(registry.find(&resource, &selection.version)?.clone(), &selection)?;
                named.insert(filter.served.storage().clone(), Arc::new(filter)).is_some()
            };
            if is_repeated {
                return Err(ApiError::bad_request(format_args!("the watch selects {resource} twice")));
            }
        }
        Ok(Self { named, wildcard })
    }

    pub fn has_wildcard(&self) -> bool {
        self.wildcard.is_some()
    }

    pub fn interests(&self) -> Vec<Interest> {
        let named = self.named.iter().map(|(id, filter)| Interest::Topic(id.clone(), filter.topic.clone()));
        named.chain(self.has_wildcard().then_some(Interest::AllChanges)).collect()
    }

    pub fn topic(&self, resource: &ResourceId) -> Option<&Topic> {
        match self.named.get(resource) {
            Some(filter) => Some(&filter.topic),
            None => (self.has_wildcard() && *resource != EVENTS).then_some(&Topic::All),
        }
    }

    pub fn wants_whole_objects(&self, resource: &ResourceId) -> bool {
        self.named.get(resource).is_some_and(|filter| !filter.metadata_only)
    }

    /// Whether every resource that it names is still served as it was at the start.
    pub fn is_served_by(&self, registry: &Registry) -> bool {
        self.named.values().all(|filter| registry.serves(&filter.served))
    }

    pub fn filter(&self, resource: &ResourceId, registry: &Registry) -> Option<Arc<Filter>> {
        self.topic(resource)?;
        self.named.get(resource).cloned().or_else(|| {
            let (selection, labels) = self.wildcard.as_ref()?;
            let served = registry.find(resource, "").ok()?.clone();
            Filter::with_labels(served, selection, labels.clone()).ok().map(Arc::new)
        })
    }

    pub fn filters<'a>(&'a self, registry: &'a Registry) -> impl Iterator<Item = Arc<Filter>> {
        let others = self.wildcard.iter().flat_map(|_| registry.stored()).map(|served| served.storage());
        let others = others.filter(|resource| !self.named.contains_key(resource));
        self.named.values().cloned().chain(others.filter_map(|resource| self.filter(resource, registry)))
    }
}
