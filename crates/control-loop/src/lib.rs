//! The kit that Flyball's controllers are built from.
//!
//! ```text
//! one watch ─ Informer ─ Snapshot ─ handlers ─ work queue ─ Controller::plan ─ executor ─ API server
//! ```
//!
//! A [`Controller`] says what it [`Watches`], and turns a [`Snapshot`] of the cluster into a
//! [`Plan`]. A [`Manager`] competes for a Lease and, while it leads, runs its controllers and
//! performs their plans. A [`Sandbox`] runs one controller in a test.

mod clock;
mod controller;
mod election;
mod events;
mod executor;
mod informer;
mod manager;
mod plan;
mod query;
mod queue;
mod sandbox;
mod snapshot;
mod watches;
mod worker;
mod write;

pub use clock::{Clock, after_seconds};
pub use controller::{Context, Controller, Refusal};
pub use events::{Note, Recorder, Subject};
pub use informer::{Informer, Interests};
pub use manager::{Manager, ManagerOptions};
pub use plan::{Outcome, Plan, Reason};
pub use query::{Answer, Query};
pub use sandbox::Sandbox;
pub use snapshot::{AnyChange, Change, Index, Snapshot};
pub use watches::{Trigger, Watches};
pub use write::{Verb, Write};
