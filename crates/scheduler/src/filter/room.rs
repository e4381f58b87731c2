//! The node must have enough left of each resource, and the pod's host ports to spare.

use flyball_api::HostPort;

use super::{Filter, Site};
use crate::{
    amounts::Amounts,
    diagnosis::{Misfit, Obstacle},
};

impl Filter for Amounts {
    fn check(&self, site: &Site, misfits: &mut Vec<Misfit>) {
        for (ware, requested) in self.iter() {
            let free = site.host.free.get(ware) - site.shift(|pod| pod.requests.get(ware));
            if requested > free {
                let obstacle = Obstacle::Insufficient { resource: ware.name(), requested };
                misfits.push(Misfit { obstacle, shortfall: requested - free });
            }
        }
    }
}

impl Filter for Vec<HostPort> {
    fn check(&self, site: &Site, misfits: &mut Vec<Misfit>) {
        for port in self {
            let clashes =
                |taken: &[HostPort]| taken.iter().map(|it| i64::from(it.clashes_with(port))).sum::<i64>();
            if clashes(&site.host.ports) + site.shift(|pod| clashes(&pod.ports)) > 0 {
                misfits.push(Obstacle::PortTaken(port.clone()).into());
            }
        }
    }
}
