//! Flyball's API server.
//!
//! [`Api`] is the protocol-neutral core: one path for every verb and kind, over a [`Cache`] that follows
//! the store. It listens on no socket, and connects only to webhooks, so a simulation can run it in memory.
//! [`Server`] adds access control and both protocols, still without a listener, and [`command`] the rest.

mod access;
mod action;
mod admission;
mod aggregator;
mod api;
mod audit;
mod authorization;
mod backends;
mod backup;
mod cache;
mod clock;
mod cluster;
pub mod command;
mod commit;
mod config;
mod cpu;
mod dynamic_admission;
mod edge;
mod election;
mod encryption;
mod history;
mod housekeeping;
mod json;
mod layout;
mod listener;
mod object;
mod options;
mod outbound;
mod own_certificates;
mod pki;
mod pod_spec;
mod policy;
mod random;
mod read_barrier;
mod registry;
mod request;
mod resolve;
mod retry;
mod revisions;
mod revocation;
mod rope;
mod server;
mod service_addresses;
mod size_limit;
pub mod storage;
mod task;
mod telemetry;
#[cfg(test)]
mod tests;
mod tls;
mod users;
mod webhook;
mod write;

pub use access::TokenConfig;
pub use action::Action;
pub use admission::{Admission, Operation, Review};
pub use api::Api;
pub use audit::AuditAnnotations;
pub use authorization::{AllowAll, Attributes, Authorizer, User};
pub use cache::{Cache, Change, ChangeKind, Part, Retention, SizeLimit, Watch, WatchBatch};
pub use config::Config;
pub use edge::{AuditLog, ClientCertificate, EdgeConfig, Limits};
pub use history::HistoryLimits;
pub use layout::ChangeId;
pub use object::{Answer, DecodeError, Detail, Import, Object, Stored};
pub use pki::new_key;
pub use registry::{ActionRoute, Registry, Served};
pub use request::*;
pub use revocation::Lineage;
pub use server::{Server, ServerConfig};
