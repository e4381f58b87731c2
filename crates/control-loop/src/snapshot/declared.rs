//! What a snapshot's reader has said that it reads. Anything else would look empty, or depend on what other
//! controllers of the same program happen to watch, so to read it is a panic.

use std::any::{TypeId, type_name};

use flyball_api::{Kind, Meta, ResourceId};

#[derive(Clone, Default)]
pub(crate) struct Declared {
    /// The types that may be read.
    types: Vec<TypeId>,
    /// The resources whose metadata may be read.
    resources: Vec<ResourceId>,
    every_resource: bool,
}

impl Declared {
    pub fn add<K: Kind>(&mut self) {
        if !self.types.contains(&TypeId::of::<K>()) {
            self.types.push(TypeId::of::<K>());
        }
        self.add_resource(&K::resource().id);
    }

    pub fn add_metadata<K: Kind>(&mut self) {
        // Such a type has nothing else.
        if size_of::<K>() == size_of::<Meta>() {
            self.add::<K>();
        }
        self.add_resource(&K::resource().id);
    }

    pub fn add_every_resource(&mut self) {
        self.every_resource = true;
    }

    pub fn require<K: Kind>(&self) {
        let (resource, name) = (&K::resource().id, type_name::<K>().rsplit("::").next().unwrap_or_default());
        assert!(
            self.types.contains(&TypeId::of::<K>()),
            "{resource} are read as {name}, but {}: declare them, as with `watches.reads::<{name}>()`",
            if self.covers(resource) {
                "are watched only as metadata or as another type"
            } else {
                "are not watched"
            },
        );
    }

    pub fn require_metadata(&self, resource: &ResourceId) {
        assert!(self.covers(resource), "{resource} are read, but are not watched: declare them in `watches`");
    }

    pub fn require_every_resource(&self) {
        assert!(
            self.every_resource,
            "objects of every kind are read, but are not watched: declare them, as with `watches.reads_any()`"
        );
    }

    fn add_resource(&mut self, resource: &ResourceId) {
        if !self.resources.contains(resource) {
            self.resources.push(resource.clone());
        }
    }

    fn covers(&self, resource: &ResourceId) -> bool {
        self.every_resource || self.resources.contains(resource)
    }
}
