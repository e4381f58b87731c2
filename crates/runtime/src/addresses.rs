//! Gives each pod an address of its own from the node's range.

use std::{
    collections::{HashMap, HashSet},
    net::{IpAddr, Ipv4Addr},
};

use anyhow::ensure;
use flyball_api::Uid;
use ipnet::Ipv4Net;

use crate::{Failure, SandboxSpec};

/// The node has the range's first address. Pods get the others in rotation, so a freed address is not reused at
/// once, while clients of its old pod may still send to it.
pub struct AddressPool {
    range: Ipv4Net,
    /// The place in the range from which the next search starts.
    cursor: u32,
    holders: HashMap<Uid, IpAddr>,
    taken: HashSet<IpAddr>,
}

impl AddressPool {
    pub fn new(range: Ipv4Net) -> anyhow::Result<Self> {
        ensure!(range.prefix_len() <= 30, "the pod range {range} is too small: expected a /30 or wider");
        Ok(Self { range, cursor: 0, holders: HashMap::new(), taken: HashSet::new() })
    }

    pub fn node(&self) -> IpAddr {
        Ipv4Addr::from_bits(self.range.network().to_bits() + 1).into()
    }

    /// All but the network's address, the node's and the broadcast address.
    pub fn capacity(&self) -> u32 {
        self.range.hostmask().to_bits() - 2
    }

    pub fn assign(&mut self, pod: &SandboxSpec) -> Result<IpAddr, Failure> {
        if pod.namespaces.host_network {
            return Ok(self.node());
        }
        if let Some(&address) = self.holders.get(&pod.uid) {
            return Ok(address);
        }
        for _ in 0..self.capacity() {
            let address = Ipv4Addr::from_bits(self.range.network().to_bits() + 2 + self.cursor).into();
            self.cursor = (self.cursor + 1) % self.capacity();
            if !self.taken.contains(&address) {
                self.restore(&pod.uid, address);
                return Ok(address);
            }
        }
        Err(Failure::new("ContainerCreating", format!("no address is free in {}", self.range)))
    }

    pub fn restore(&mut self, pod: &Uid, address: IpAddr) {
        self.holders.insert(pod.clone(), address);
        self.taken.insert(address);
    }

    pub fn release(&mut self, pod: &Uid) {
        if let Some(address) = self.holders.remove(pod) {
            self.taken.remove(&address);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn goes_round_the_range_and_never_gives_an_address_twice() {
        let mut addresses = AddressPool::new("127.9.0.0/29".parse().unwrap()).unwrap();
        addresses.restore(&"old".into(), "127.9.0.3".parse().unwrap());
        let assign = |addresses: &mut AddressPool, uid: &str| {
            let pod = SandboxSpec { uid: uid.into(), ..SandboxSpec::default() };
            addresses.assign(&pod).map_or_else(|full| full.message, |address| address.to_string())
        };
        assert_eq!(
            ["a", "b", "a"].map(|uid| assign(&mut addresses, uid)),
            ["127.9.0.2", "127.9.0.4", "127.9.0.2"]
        );
        addresses.release(&"a".into());
        assert_eq!(
            ["c", "d", "e", "f"].map(|uid| assign(&mut addresses, uid)),
            ["127.9.0.5", "127.9.0.6", "127.9.0.2", "no address is free in 127.9.0.0/29"]
        );
    }
}
