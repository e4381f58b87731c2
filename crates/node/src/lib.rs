//! The cluster as a node sees it. The node agent, its volumes and its network all build on this crate.

pub mod admission;
pub mod client;
pub mod clock;
pub mod downward;
pub mod objects;
pub mod pod;
