//! Chooses a node for each pod.
//!
//! ```text
//! changes ─ Ledger ─ decide (filter, score, preempt) ─ Plan
//!             └─ news ─ WaitingRoom ─ the pods that are worth another try
//! ```
//!
//! The [`Scheduler`] is a controller whose keys are pods. Its handlers keep a ledger of what each
//! node holds, in which its own bindings count from the moment they are planned. A new leader
//! builds the ledger from a snapshot that shows every binding of earlier terms, so no node is ever
//! given more than it has room for. [`explain`] says what keeps a pod off each node.

mod amounts;
mod controller;
mod decision;
mod diagnosis;
mod filter;
mod ledger;
mod needs;
mod peers;
mod plans;
mod preemption;
mod resident;
mod score;
mod storage;
#[cfg(test)]
mod testing;
mod waiting;

pub use controller::{DEFAULT_NAME, Scheduler};
pub use decision::explain;
pub use diagnosis::{ClaimProblem, Misfit, Obstacle};
pub use peers::Term;
