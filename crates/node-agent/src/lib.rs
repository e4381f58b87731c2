//! The node agent: it registers a node, runs the pods that are bound to it and reports on them.
//!
//! ```text
//! watch ─ Agent ─┬─ a NodeReporter for each node: registration, conditions, Lease
//!                └─ a Worker for each pod ─ plan ─ operations ─┬─ Runtime
//!                                                              ├─ PodVolumes
//!                                                              └─ Network
//! ```
//!
//! Beside these runs the tunnel, which serves logs, streams and usage. Where programs really run, there are also
//! eviction, the volume manager and, without a pod network, the Service proxy.

mod agent;
mod context;
mod environment;
pub mod eviction;
mod image;
mod node;
mod plan;
mod probe;
mod tunnel;
mod usage;
mod worker;

pub use agent::{Agent, Nodes};
