//! `exec`, `attach` and `portforward` once the client's connection is upgraded: each of its wire
//! protocols, translated to a [`NodeCall`](crate::edge::tunnel::NodeCall) to the pod's node.
//!
//! Every queue is short, so the slower end sets the pace in both directions. A client that goes away
//! ends its calls, even while its input is held up.

mod client;
pub mod forward;
pub mod terminal;
#[cfg(test)]
mod tests;
mod upgrade;

use bytes::Bytes;
use flyball_api::proto::CallerFrame;
use tokio::sync::mpsc;

pub use self::{client::ClientStream, upgrade::Upgrade};
use crate::edge::tunnel::MAX_FRAME_BYTES;

/// Input that the other end no longer wants is dropped.
async fn send_input(input: &mpsc::Sender<CallerFrame>, mut data: Bytes) {
    while !data.is_empty() {
        let data = data.split_to(data.len().min(MAX_FRAME_BYTES));
        let _ = input.send(CallerFrame { data, ..CallerFrame::default() }).await;
    }
}

async fn end_input(input: &mpsc::Sender<CallerFrame>) {
    let _ = input.send(CallerFrame { ends_input: true, ..CallerFrame::default() }).await;
}

/// A WebSocket message of the channel protocols, whose first byte is the channel.
fn on_channel(channel: u8, data: &[u8]) -> Bytes {
    [&[channel], data].concat().into()
}
