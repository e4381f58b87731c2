//! The kinds that daemons read and write, as Rust types.
//!
//! A type may hold only some of its kind's fields. That is safe because daemons change objects with
//! patches, which [keep what the type lacks](crate::views). Serde generates a copy of a type's code
//! for each source that it is read from, and a pod spec's is large. So these kinds are decoded only from text, and only here.

mod apps;
mod autoscaling;
mod batch;
mod cluster;
mod network;
mod node;
mod pod;
mod policy;
mod storage;

use std::{any::Any, fmt::Debug};

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

pub use self::{
    apps::*, autoscaling::*, batch::*, cluster::*, network::*, node::*, pod::*, policy::*, storage::*,
};
use crate::{Meta, Resource};

/// Anything with metadata.
pub trait Object: Any + Debug + Send + Sync {
    fn meta(&self) -> &Meta;
    fn meta_mut(&mut self) -> &mut Meta;
}

/// A type that stands for the objects of one resource. [`kind!`](crate::kind) declares one.
pub trait Kind: Object + Clone + Default {
    fn resource() -> &'static Resource;
    fn decode(json: &str) -> serde_json::Result<Self>;
    /// The object as JSON, with its `apiVersion` and `kind`.
    fn encode(&self) -> Value;
}

/// An object of any kind, of which only the metadata is known.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct PartialObject {
    pub metadata: Meta,
}

impl PartialObject {
    pub fn decode(json: &str) -> serde_json::Result<Self> {
        serde_json::from_str(json)
    }
}

impl Object for PartialObject {
    fn meta(&self) -> &Meta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut Meta {
        &mut self.metadata
    }
}

/// Declares a struct with `metadata` and the given fields, and makes it a [`Kind`].
///
/// ```
/// flyball_api::kind! {
///     Colour("example.com/v1", "Colour", "colours.example.com", Namespaced) { hue: u16 }
/// }
/// ```
#[macro_export]
macro_rules! kind {
    ($($(#[$doc:meta])* $name:ident($api_version:literal, $kind:literal, $id:literal, $scope:ident) {
        $($(#[$field_doc:meta])* $field:ident: $type:ty),* $(,)?
    })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        pub struct $name {
            pub metadata: $crate::Meta,
            $($(#[$field_doc])* #[serde(deserialize_with = "flyball_api::kinds::null_as_default")] pub $field: $type,)*
        }

        impl $crate::Object for $name {
            fn meta(&self) -> &$crate::Meta {
                &self.metadata
            }

            fn meta_mut(&mut self) -> &mut $crate::Meta {
                &mut self.metadata
            }
        }

        impl $crate::Kind for $name {
            fn resource() -> &'static $crate::Resource {
                static RESOURCE: $crate::Resource =
                    $crate::Resource::new($api_version, $kind, $id, $crate::Scope::$scope);
                &RESOURCE
            }

            fn decode(json: &str) -> serde_json::Result<Self> {
                serde_json::from_str(json)
            }

            fn encode(&self) -> serde_json::Value {
                $crate::kinds::encode(self, Self::resource())
            }
        }
    )*};
}

#[doc(hidden)]
pub fn encode(object: &impl Serialize, resource: &Resource) -> Value {
    let mut json = serde_json::to_value(object).expect("a kind is a struct whose maps have text for keys");
    json["apiVersion"] = resource.api_version.as_str().into();
    json["kind"] = resource.kind.as_str().into();
    json
}

/// For `deserialize_with`: Kubernetes writes an empty list as `null` unless the field is `omitempty`.
pub fn null_as_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    from: D,
) -> Result<T, D::Error> {
    Option::deserialize(from).map(Option::unwrap_or_default)
}

/// For `skip_serializing_if`.
pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
