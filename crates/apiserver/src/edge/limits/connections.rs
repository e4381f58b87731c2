//! Keeps the connections below a limit. To make room, the oldest unauthenticated one is closed.
//!
//! Once a request on a connection is authenticated, the connection counts against that user.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    sync::{Arc, OnceLock},
};

use flyball_api::ApiError;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;

use super::{Charge, Flow, Quota};

/// Bounds their memory. Two clients on each of 5,000 nodes can still connect at the same moment.
const MAX_UNAUTHENTICATED: usize = 10_000;

/// What evicts each unauthenticated connection, in the order of their arrival.
type Unauthenticated = Arc<Mutex<BTreeMap<u64, CancellationToken>>>;

pub struct Connections {
    slots: Arc<Semaphore>,
    unauthenticated: Unauthenticated,
    accepted: u64,
}

/// One connection. Each of its requests carries this as an extension.
pub struct Peer {
    pub address: SocketAddr,
    /// Cancelled when the connection must be closed to make room.
    pub evicted: CancellationToken,
    number: u64,
    unauthenticated: Unauthenticated,
    owner: OnceLock<Charge>,
    _slot: OwnedSemaphorePermit,
}

impl Connections {
    pub fn new(limit: usize) -> Self {
        Self {
            slots: Arc::new(Semaphore::new(limit)),
            unauthenticated: Unauthenticated::default(),
            accepted: 0,
        }
    }

    /// Returns once there is room for one more.
    pub async fn admit(&mut self, address: SocketAddr) -> Arc<Peer> {
        let evicted = CancellationToken::new();
        {
            let mut unauthenticated = self.unauthenticated.lock();
            if (self.slots.available_permits() == 0 || unauthenticated.len() >= MAX_UNAUTHENTICATED)
                && let Some((_, oldest)) = unauthenticated.pop_first()
            {
                oldest.cancel();
            }
        }
        let slot = self.slots.clone().acquire_owned().await.expect("the semaphore is never closed");
        self.accepted += 1;
        let (number, unauthenticated) = (self.accepted, self.unauthenticated.clone());
        unauthenticated.lock().insert(number, evicted.clone());
        Arc::new(Peer { address, evicted, number, unauthenticated, owner: OnceLock::new(), _slot: slot })
    }
}

impl Peer {
    /// Refuses a flow that has its share of the connections, and this one then stays unauthenticated.
    pub fn assign_to(&self, flow: &Arc<Flow>) -> Result<(), ApiError> {
        if self.owner.get().is_none() && self.owner.set(flow.take(Quota::Connections, 1)?).is_ok() {
            self.unauthenticated.lock().remove(&self.number);
        }
        Ok(())
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.unauthenticated.lock().remove(&self.number);
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;
    use crate::{
        Limits,
        edge::limits::{FlowKey, Flows},
    };

    #[tokio::test]
    async fn the_oldest_unauthenticated_connection_makes_room_and_a_user_keeps_only_its_share() {
        let (mut connections, address) = (Connections::new(8), SocketAddr::from(([127, 0, 0, 1], 1)));
        let flows = Flows::new(&Limits { connections: 8, ..Limits::default() });
        let flow = |user: &str| flows.get(FlowKey { user: user.into(), is_for_leases: false });
        let mut peers = Vec::new();
        for _ in 0..8 {
            peers.push(connections.admit(address).await);
        }
        let assigned = peers.iter().take_while(|peer| peer.assign_to(&flow("ada")).is_ok());
        assert_eq!(assigned.count(), 4);

        let mut newcomer = connections.admit(address).boxed();
        assert!((&mut newcomer).now_or_never().is_none());
        let evicted = (0..8).filter(|&index| peers[index].evicted.is_cancelled());
        assert_eq!(Vec::from_iter(evicted), [4]);
        peers.remove(4);
        newcomer.await.assign_to(&flow("bob")).unwrap();
    }
}
