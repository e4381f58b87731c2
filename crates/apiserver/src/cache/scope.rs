//! The selections of one watch: those that name a resource, and the one for every other resource.

use std::collections::BTreeMap;
use std::sync::Arc;

use flyball_api::proto::EVERY_OTHER_RESOURCE;
use flyball_api::{ApiError, ResourceId};

use super::audience::Interest;
use super::contents::Topic;
use super::filter::Filter;
use crate::registry::EVENTS;
use crate::{Registry, Selection};

pub struct Scope {
    /// By the resource that stores their objects.
    pub named: BTreeMap<ResourceId, Arc<Filter>>,
    pub others: Option<Selection>,
}

impl Scope {
    pub fn new(selections: Vec<Selection>, registry: &Registry) -> Result<Self, ApiError> {
        if selections.is_empty() {
            return Err(ApiError::bad_request("a watch needs at least one selection"));
        }
        let mut scope = Self { named: BTreeMap::new(), others: None };
        for selection in selections {
            let resource = selection.resource.clone();
            let is_repeated = if resource.as_str() == EVERY_OTHER_RESOURCE {
                if !selection.fields.0.is_empty() {
                    return Err(ApiError::bad_request("a watch of every resource takes no field selector"));
                }
                scope.others.replace(Selection { metadata_only: true, ..selection }).is_some()
            } else {
                let filter = Filter::new(registry.find(&resource, &selection.version)?.clone(), &selection)?;
                scope.named.insert(filter.served.storage().clone(), Arc::new(filter)).is_some()
            };
            if is_repeated {
                return Err(ApiError::bad_request(format_args!("the watch selects {resource} twice")));
            }
        }
        Ok(scope)
    }

    pub fn interests(&self) -> Vec<Interest> {
        let named = self.named.iter().map(|(id, filter)| Interest::Topic(id.clone(), filter.topic.clone()));
        named.chain(self.others.as_ref().map(|_| Interest::Changes)).collect()
    }

    pub fn topic(&self, resource: &ResourceId) -> Option<&Topic> {
        match self.named.get(resource) {
            Some(filter) => Some(&filter.topic),
            None => (self.others.is_some() && *resource != EVENTS).then_some(&Topic::All),
        }
    }

    pub fn shows_whole(&self, resource: &ResourceId) -> bool {
        self.named.get(resource).is_some_and(|filter| !filter.selection.metadata_only)
    }

    pub fn filter(&self, resource: &ResourceId, registry: &Registry) -> Option<Arc<Filter>> {
        self.topic(resource)?;
        self.named.get(resource).cloned().or_else(|| {
            Filter::new(registry.find(resource, "").ok()?.clone(), self.others.as_ref()?).ok().map(Arc::new)
        })
    }

    pub fn filters<'a>(&'a self, registry: &'a Registry) -> impl Iterator<Item = Arc<Filter>> {
        let others = self.others.iter().flat_map(|_| registry.stored()).map(|served| served.storage());
        let others = others.filter(|resource| !self.named.contains_key(resource));
        self.named.values().cloned().chain(others.filter_map(|resource| self.filter(resource, registry)))
    }
}
