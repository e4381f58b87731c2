//! The part of 127.0.0.0/8 from which the `process` runtime takes a cluster's addresses.
//!
//! Two clusters on one network would answer for each other's pods and Services, so a running cluster
//! holds a lock on its own, and a new one takes a network that is not locked.

use std::{
    fmt, iter,
    num::NonZeroU8,
    os::{
        fd::OwnedFd,
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixDatagram},
    },
    process::Stdio,
};

use serde::{Deserialize, Serialize};

const NETWORKS: u8 = 254;

/// The X of 127.X.0.0/16.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Network(NonZeroU8);

/// A socket named after a network. The name is taken for as long as any process holds the socket.
pub struct NetworkLock(OwnedFd);

impl Network {
    pub fn random() -> Self {
        Self::after(fastrand::u8(..NETWORKS))
    }

    /// The network whose Services have this range, if there is one.
    pub fn with_services(range: &str) -> Option<Self> {
        (0..NETWORKS).map(Self::after).find(|network| network.services() == range)
    }

    /// `None` if another cluster has it.
    pub fn lock(self) -> Option<NetworkLock> {
        let name = SocketAddr::from_abstract_name(format!("flyball-network-{}", self.0)).ok()?;
        UnixDatagram::bind_addr(&name).ok().map(|socket| NetworkLock(socket.into()))
    }

    /// Moves on to the first network that is free, if there is one.
    pub fn lock_first_free(&mut self) -> Option<NetworkLock> {
        let in_turn = iter::successors(Some(*self), |network| Some(Self::after(network.0.get())));
        let (network, lock) = in_turn.take(NETWORKS.into()).find_map(|it| Some((it, it.lock()?)))?;
        *self = network;
        Some(lock)
    }

    pub fn pods(self, node: u16) -> String {
        format!("127.{}.{node}.0/24", self.0)
    }

    pub fn services(self) -> String {
        format!("127.{}.128.0/17", self.0)
    }

    fn after(number: u8) -> Self {
        Self(NonZeroU8::MIN.saturating_add(number % NETWORKS))
    }
}

impl fmt::Display for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "127.{}.0.0/16", self.0)
    }
}

/// As a daemon's standard input, the lock lasts as long as that daemon.
impl From<NetworkLock> for Stdio {
    fn from(lock: NetworkLock) -> Self {
        lock.0.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_clusters_that_draw_the_same_network_get_different_ones() {
        let mut first = Network::random();
        let _claim = first.lock_first_free().unwrap();
        assert!(first.lock().is_none());
        let mut second = first;
        assert!(second.lock_first_free().is_some());
        assert_ne!(first, second);
    }

    #[test]
    fn the_search_goes_round() {
        assert_eq!(
            [253, 254].map(|last| Network::after(last).to_string()),
            ["127.254.0.0/16", "127.1.0.0/16"]
        );
    }
}
