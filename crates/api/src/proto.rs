//! The gRPC messages and services of `proto/`, and their conversions to this crate's types.

pub use generated::*;

use crate::{ObjectKey, Resource, ResourceId, Scope};

#[allow(clippy::all, clippy::unwrap_used)]
mod generated {
    tonic::include_proto!("flyball.v1");
}

/// What the reflection service hands to clients such as grpcurl.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// In a watch, selects the metadata of every resource that no other selection names.
pub const EVERY_OTHER_RESOURCE: &str = "*";

impl Target {
    pub fn new(resource: &Resource, key: &ObjectKey) -> Self {
        Self {
            resource: resource.id.to_string(),
            version: resource.version().into(),
            namespace: key.namespace.to_string(),
            name: key.name.to_string(),
            subresource: String::new(),
        }
    }

    pub fn subresource(self, subresource: &str) -> Self {
        Self { subresource: subresource.into(), ..self }
    }
}

impl Selection {
    pub fn all(resource: &Resource) -> Self {
        Self { resource: resource.id.to_string(), version: resource.version().into(), ..Self::default() }
    }

    pub fn namespace(self, namespace: &str) -> Self {
        Self { namespace: namespace.into(), ..self }
    }

    pub fn labels(self, selector: impl ToString) -> Self {
        Self { label_selector: selector.to_string(), ..self }
    }

    pub fn fields(self, selector: impl ToString) -> Self {
        Self { field_selector: selector.to_string(), ..self }
    }
}

impl Object {
    pub fn key(&self) -> ObjectKey {
        ObjectKey::new(&self.namespace, &self.name)
    }
}

impl From<&ServedResource> for Resource {
    fn from(served: &ServedResource) -> Self {
        Self {
            id: ResourceId::from(served.resource.as_str()),
            api_version: served.api_version.as_str().into(),
            kind: served.kind.as_str().into(),
            scope: if served.namespaced { Scope::Namespaced } else { Scope::Cluster },
        }
    }
}
