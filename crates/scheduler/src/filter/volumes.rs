//! Each of the pod's claims must be usable, and have or be able to get a volume that the node reaches.

use flyball_api::{ObjectKey, kinds::PersistentVolumeClaim};

use super::{Filter, Site};
use crate::{
    decision::World,
    diagnosis::{ClaimProblem, Misfit, Obstacle},
    resident::Resident,
    storage::Storage,
};

impl Filter for Storage<'_> {
    fn check(&self, site: &Site, misfits: &mut Vec<Misfit>) {
        misfits.extend(self.on(site.node).filter_map(Result::err).map(Misfit::from));
    }
}

/// No other pod may use a `ReadWriteOncePod` claim.
pub struct SoleUser<'a> {
    claim: &'a ObjectKey,
    users: usize,
}

impl<'a> SoleUser<'a> {
    /// `None` for a claim that pods may share.
    pub fn new(claim: &'a ObjectKey, World { ledger, cluster, .. }: World) -> Option<Self> {
        let is_for_one_pod = cluster.get(claim).is_some_and(PersistentVolumeClaim::is_for_one_pod);
        is_for_one_pod.then(|| Self { claim, users: ledger.users_of(claim) })
    }
}

impl Filter for SoleUser<'_> {
    fn check(&self, site: &Site, misfits: &mut Vec<Misfit>) {
        let uses = |pods: &[&Resident]| {
            pods.iter().flat_map(|pod| &pod.claims).filter(|it| *it == self.claim).count()
        };
        if self.users + uses(&site.coming) > uses(site.going) {
            misfits.push(
                Obstacle::Claim { claim: self.claim.name.clone(), problem: ClaimProblem::InUse }.into(),
            );
        }
    }
}
