//! Flyball's API server.
//!
//! [`Api`] is the protocol-neutral core: one path for every verb and kind, over a [`Cache`] that follows
//! the store. It opens no socket and reads no file, so a simulation can run it in memory.

mod action;
mod admission;
mod api;
mod authorization;
mod cache;
mod election;
mod housekeeping;
mod json;
mod layout;
mod object;
mod registry;
mod request;
#[cfg(test)]
mod tests;
mod write;

pub use action::{Action, ActionRoute};
pub use admission::{Admission, Operation, Review};
pub use api::{Api, Config};
pub use authorization::{AllowAll, Attributes, Authorizer, User};
pub use cache::{Batch, Cache, Change, ChangeKind, Part, Watch};
pub use object::{Answer, Detail, Object};
pub use registry::{Registry, Served};
pub use request::*;
