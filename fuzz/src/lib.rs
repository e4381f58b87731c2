//! What each fuzz target checks. A `check` takes any bytes, and panics only on a fault in Flyball.
//!
//! The workspace's test `fuzz_seeds` compiles these modules too, so none names `crate` or libFuzzer.

pub mod apply;
pub mod builtin;
pub mod custom;
pub mod document;
pub mod patch;
pub mod protobuf;
pub mod request;
pub mod text;

mod edits;
mod kind;
