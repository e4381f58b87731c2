//! Which nodes a pod can run on. Each filter judges one need, on a node as it is or as it might be.

mod affinity;
mod node;
mod room;
mod spread;
#[cfg(test)]
mod tests;
mod volumes;

use std::{iter::Sum, ops::Sub};

use flyball_api::kinds::Node;

use self::{
    affinity::{Apart, Near, Shunned},
    spread::Even,
    volumes::{AttachLimits, SoleUser},
};
use crate::{
    decision::World, diagnosis::Misfit, ledger::Host, needs::Needs, resident::Resident, storage::Storage,
};

trait Filter {
    /// Adds each reason why the pod cannot go there.
    fn check(&self, site: &Site, misfits: &mut Vec<Misfit>);
}

/// All the filters for one pod.
pub struct Filters<'a> {
    pub needs: &'a Needs,
    pub storage: Storage<'a>,
    /// Those that depend on the pods of other nodes.
    surroundings: Vec<Box<dyn Filter + 'a>>,
}

impl<'a> Filters<'a> {
    pub fn new(needs: &'a Needs, world: World<'a>) -> Self {
        fn boxed<'a>(filter: impl Filter + 'a) -> Box<dyn Filter + 'a> {
            Box::new(filter)
        }
        let mut surroundings = Vec::new();
        surroundings.extend(needs.attractions.iter().map(|attraction| boxed(Near::new(attraction, world))));
        surroundings.extend(needs.aversions.iter().map(|term| boxed(Apart::new(term, world))));
        surroundings.extend(needs.shunned_by.iter().filter_map(|term| Shunned::new(term, world)).map(boxed));
        surroundings.extend(needs.spreads.iter().map(|spread| boxed(Even::new(spread, world))));
        surroundings.extend(needs.claims.iter().filter_map(|it| SoleUser::new(&it.claim, world)).map(boxed));
        surroundings.extend(AttachLimits::new(&needs.claims, world).map(boxed));
        Self { needs, storage: Storage::new(&needs.claims, world), surroundings }
    }

    /// Whether the pod fits the host once these pods have left it.
    pub fn admit(&self, host: &Host, without: &[&Resident]) -> bool {
        passes(self.all(), &Site::new(host, self.needs, without))
    }

    pub fn misfits(&self, host: &Host) -> Vec<Misfit> {
        let (site, mut misfits) = (Site::new(host, self.needs, &[]), Vec::new());
        self.all().for_each(|filter| filter.check(&site, &mut misfits));
        misfits.sort_by(|a, b| a.obstacle.cmp(&b.obstacle));
        misfits.dedup();
        misfits
    }

    fn all(&self) -> impl Iterator<Item = &(dyn Filter + 'a)> {
        let surroundings = self.surroundings.iter().map(Box::as_ref);
        local(self.needs).into_iter().chain(surroundings).chain([&self.storage as &dyn Filter])
    }
}

/// The part of [`Filters::admit`] that needs no preparation.
pub fn admit_locally(needs: &Needs, host: &Host, without: &[&Resident]) -> bool {
    passes(local(needs), &Site::new(host, needs, without))
}

fn local<'a, 'b>(needs: &'a Needs) -> [&'a (dyn Filter + 'b); 4] {
    [&needs.nodes, &needs.tolerations, &needs.requests, &needs.ports]
}

fn passes<'a, 'b: 'a>(filters: impl IntoIterator<Item = &'a (dyn Filter + 'b)>, site: &Site) -> bool {
    let mut misfits = Vec::new();
    filters.into_iter().all(|filter| {
        filter.check(site, &mut misfits);
        misfits.is_empty()
    })
}

/// A host, with the pods that are supposed to come and go.
struct Site<'a> {
    host: &'a Host,
    node: &'a Node,
    /// The nominated pods that the pod must leave room for.
    coming: Vec<&'a Resident>,
    going: &'a [&'a Resident],
}

impl<'a> Site<'a> {
    fn new(host: &'a Host, needs: &Needs, going: &'a [&'a Resident]) -> Self {
        let is_self = |pod: &Resident| needs.nomination.as_ref().is_some_and(|own| own.pod == pod.uid);
        let coming = host.nominees().filter(|pod| pod.priority >= needs.priority && !is_self(pod)).collect();
        Self { host, node: &host.node, coming, going }
    }

    /// By how much the comings and goings change a total over the host's pods.
    fn shift<T: Default + Sum + Sub<Output = T>>(&self, share: impl Fn(&Resident) -> T) -> T {
        if self.coming.is_empty() && self.going.is_empty() {
            return T::default();
        }
        let total = |pods: &[&Resident]| pods.iter().map(|pod| share(pod)).sum::<T>();
        total(&self.coming) - total(self.going)
    }
}
