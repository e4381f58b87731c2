//! What a snapshot's reader has said that it reads. Anything else would look empty, or depend on what other
//! controllers of the same program happen to watch, so to read it is a panic.

use std::any::{TypeId, type_name};

use flyball_api::{Kind, Meta, Resource, ResourceId};

/// The Rust type of a [`Kind`] as a value, for code that should not be compiled once for each kind.
#[derive(Clone, Copy)]
pub(crate) struct KindInfo {
    pub resource: &'static Resource,
    pub type_id: TypeId,
    type_name: &'static str,
    /// The type has no field but `metadata`.
    is_metadata_only: bool,
}

impl KindInfo {
    pub fn of<K: Kind>() -> Self {
        Self {
            resource: K::resource(),
            type_id: TypeId::of::<K>(),
            type_name: type_name::<K>(),
            is_metadata_only: size_of::<K>() == size_of::<Meta>(),
        }
    }
}

#[derive(Clone, Default)]
pub(crate) struct Declared {
    /// The types that may be read.
    types: Vec<TypeId>,
    /// The resources whose metadata may be read.
    resources: Vec<ResourceId>,
    every_resource: bool,
}

impl Declared {
    pub fn add(&mut self, kind: KindInfo) {
        if !self.types.contains(&kind.type_id) {
            self.types.push(kind.type_id);
        }
        self.add_resource(&kind.resource.id);
    }

    pub fn add_metadata(&mut self, kind: KindInfo) {
        if kind.is_metadata_only {
            self.add(kind);
        }
        self.add_resource(&kind.resource.id);
    }

    pub fn add_every_resource(&mut self) {
        self.every_resource = true;
    }

    pub fn require(&self, kind: KindInfo) {
        let resource = &kind.resource.id;
        assert!(
            self.types.contains(&kind.type_id),
            "{resource} are read as {name}, but {}: declare them, as with `watches.reads::<{name}>()`",
            if self.covers(resource) {
                "are watched only as metadata or as another type"
            } else {
                "are not watched"
            },
            name = kind.type_name.rsplit("::").next().unwrap_or_default(),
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
