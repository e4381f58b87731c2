//! Chooses a node for each pod.
//!
//! ```text
//! changes ─ NodeCache ─ decide (filter, score, preempt) ─ Plan
//!             └─ events ─ UnschedulablePods ─ the pods that are worth another try
//! ```
//!
//! The [`Scheduler`] is a controller whose keys are pods. Its handlers keep a cache of the pods on each node,
//! in which its own bindings count from the moment they are planned. A new leader builds the cache from a
//! snapshot that shows every binding of earlier terms, so no node is ever overcommitted. [`explain`] says what
//! keeps a pod off each node.

mod amounts;
mod cache;
mod controller;
mod decision;
mod diagnosis;
mod filter;
mod plans;
mod pod_info;
mod preemption;
mod requirements;
mod score;
mod spread;
mod state;
mod storage;
#[cfg(test)]
mod testing;
mod unschedulable;

pub use controller::{DEFAULT_NAME, Scheduler};
pub use decision::explain;
pub use diagnosis::{ClaimProblem, FilterFailure, UnschedulableReason};
pub use pod_info::AffinityTerm;
