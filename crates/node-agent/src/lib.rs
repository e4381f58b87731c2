//! The node agent: it registers a node, runs the pods that are bound to it and reports on them.
//!
//! ```text
//! one watch ─ Agent ─┬─ a keeper for each node: registration, conditions, Lease
//!                    └─ a worker for each pod ─ plan ─ operations ─ Runtime
//! ```
//!
//! Beside these run the tunnel, which answers for logs and usage, and, where programs really run, the
//! Service proxy and the making and removing of `local` volumes.

pub mod admission;
mod agent;
mod connections;
mod context;
pub mod csi;
mod dns;
mod files;
mod image;
mod log;
pub mod network;
mod node;
mod plan;
pub mod pod;
pub mod pressure;
mod probe;
mod proxy;
pub mod runtime;
mod service;
mod supplies;
mod tunnel;
mod usage;
mod worker;

pub use agent::{Agent, Nodes};
