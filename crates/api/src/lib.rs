//! The types that Flyball's daemons and clients share: how objects are named, selected and
//! measured, how requests fail, and the rules that more than one daemon applies.

// Lets `kind!` name this crate in the same way inside it and outside.
extern crate self as flyball_api;

mod condition;
pub mod csi;
pub mod document;
mod error;
mod field_error;
mod host_port;
mod identity;
pub mod indexes;
pub mod kinds;
pub mod limit_range;
mod meta;
pub mod names;
pub mod placement;
pub mod proto;
mod quantity;
pub mod quota;
pub mod references;
mod resources;
pub mod rollouts;
pub mod schedule;
mod selector;
pub mod services;
mod shared;
mod small_map;
pub mod time;
pub mod views;
pub mod volumes;
pub mod well_known;

pub use condition::{Condition, ConditionStatus, Conditions};
pub use error::{ApiError, Details, ErrorCause, ErrorReason, StatusCause};
pub use field_error::{FieldError, FieldErrors, Problem};
pub use host_port::HostPort;
pub use identity::{ObjectKey, Resource, ResourceId, Revision, Scope, Uid};
pub use kinds::{Kind, Object};
pub use meta::{Labels, Meta, OwnerReference};
pub use quantity::{Quantity, QuantityError};
pub use resources::Resources;
pub use selector::{
    Constraint, FieldSelector, FieldTerm, MergedSelector, Requirement, Selector, SelectorError, Test,
};
pub use shared::{SharedList, intern, interned};
pub use small_map::SmallMap;
pub use smol_str::SmolStr;
