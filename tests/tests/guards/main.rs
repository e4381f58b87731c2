//! No caller can stall the API server, or make it run out of memory or descriptors.
//!
//! Each test runs the real program under limits on memory and descriptors, and tries both protocols. Tests judge
//! order, counts and memory. Their deadline only catches a hang.

#![allow(clippy::unwrap_used)]

mod connections;
mod fairness;
mod memory;
mod server;
mod store;
mod watch_cache;

use std::time::Duration;

const DEADLINE: Duration = Duration::from_secs(300);

async fn within_deadline(test: impl Future<Output = ()>) {
    // This builds the programs, which can take longer than the deadline.
    flyball_tests::program("flyball");
    tokio::time::timeout(DEADLINE, test).await.expect("the test hangs");
}

/// A megabyte of base64 that does not shrink when it is compressed.
fn megabyte() -> String {
    let mut random = fastrand::Rng::new();
    (0..1_000_000).map(|_| random.alphanumeric()).collect()
}
