//! What one caller, or all of them, may cost the server. Past a limit the answer is a quick 429.
//!
//! Each limit follows one rule: a caller may hold no more than is left for the others. So one caller gets at most
//! half, two a third each, and there is room for a newcomer.

mod body;
mod connections;
mod flow;
mod flow_control;
mod queue;
mod response;
mod unread;

use std::time::Duration;

use flyball_api::{ApiError, ErrorReason};

pub use self::{
    body::{BodyReader, DiscardOnDrop, MAX_BODY_BYTES, SMALL_BODY_BYTES},
    connections::{Connections, Peer},
    flow::{Charge, Flow, FlowKey, Flows, Quota},
    flow_control::{Asked, FlowControl, Placement},
    queue::FairQueue,
    response::{Content, ResponseBody},
};

/// How long a request waits for its turn. Clients give up on a Lease's renewal after 10 s, so they can retry once.
const QUEUE_TIMEOUT: Duration = Duration::from_secs(5);

/// For all callers together.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Requests that are being worked on. Those for Leases have a queue of their own.
    pub requests_in_flight: usize,
    /// Requests from their arrival until the client has read the answer, streams aside.
    pub open_requests: usize,
    /// Watches, logs, sessions in pods, campaigns and nodes' tunnels.
    pub open_streams: usize,
    /// Requests that are passed on to a pod, a Service or a node. They count as streams too.
    pub proxied_requests: usize,
    pub connections: usize,
    /// The large request bodies that are held at one time.
    pub large_body_bytes: usize,
    /// Whether callers' CPU time is measured and shared. That reads the real clock, and needs a multi-threaded
    /// runtime and a real HTTP server, so it is off in a simulation.
    pub shares_cpu: bool,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            requests_in_flight: 1000,
            // One account that runs on each of 5,000 nodes can have two open on each.
            open_requests: 20_000,
            // The same account can have 20 watches on each.
            open_streams: 200_000,
            // Each takes two sockets of a node's agent, and buffers on both sides.
            proxied_requests: 500,
            connections: 100_000,
            large_body_bytes: 128 << 20,
            shares_cpu: false,
        }
    }
}

fn too_many(what: &str) -> ApiError {
    let message = format_args!("too many {what}: this user has its share of the API server; try again later");
    ApiError::new(ErrorReason::TooManyRequests, message).retry_after(1)
}
