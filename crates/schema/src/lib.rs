//! The shape of every kind, and what follows from it: strict decoding, patches, field ownership, protobuf
//! request bodies and OpenAPI.
//!
//! Everything works on [`serde_json::Value`] and starts from a [`Schema`], which comes from the generated
//! table for a built-in kind and from its definition for a custom one. Nothing here reads a clock or a file.

mod conform;
mod custom;
#[cfg(test)]
mod fixtures;
mod nesting;
pub mod openapi;
mod ownership;
mod patch;
pub mod protobuf;
mod schema;
mod table;

pub use conform::{ConformError, UnknownField};
pub use ownership::{ApplyError, Conflict, EarlierApply, Scope, Writer, is_unchanged};
pub use patch::{Patch, PatchError};
pub use protobuf::ProtobufError;
pub use schema::{Form, Schema};
