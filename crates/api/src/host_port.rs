//! The ports that pods take on their node. The scheduler and the node agent must agree on which conflict.

use std::fmt;

use smol_str::SmolStr;

use crate::kinds::{PodSpecView, PortView, Protocol};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct HostPort {
    pub number: u16,
    pub protocol: Protocol,
    /// Unset for every address of the node.
    pub address: Option<SmolStr>,
}

impl HostPort {
    fn of(port: &PortView) -> Option<Self> {
        let address = Some(port.host_ip.clone()).filter(|ip| !matches!(ip.as_str(), "" | "0.0.0.0"));
        Some(Self { number: port.host_port.filter(|&number| number != 0)?, protocol: port.protocol, address })
    }

    pub fn clashes_with(&self, other: &Self) -> bool {
        (self.number, self.protocol) == (other.number, other.protocol)
            && self.address.as_ref().zip(other.address.as_ref()).is_none_or(|(ours, theirs)| ours == theirs)
    }
}

impl fmt::Display for HostPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.number, self.protocol)?;
        self.address.iter().try_for_each(|address| write!(f, " on {address}"))
    }
}

impl PodSpecView {
    /// The ports that the pod holds while it runs. On the host's network, the API server makes every port one.
    pub fn host_ports(&self) -> impl Iterator<Item = HostPort> {
        self.lasting_containers().flat_map(|container| &container.ports).filter_map(HostPort::of)
    }
}
