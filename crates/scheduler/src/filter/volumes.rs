//! Each of the pod's claims must be usable, and have or be able to get a volume that the node reaches.

use std::collections::BTreeSet;

use flyball_api::{
    ObjectKey,
    kinds::{CsiNode, PersistentVolume, PersistentVolumeClaim, StorageClass},
};
use flyball_control_loop::Snapshot;

use super::{Filter, NodeView};
use crate::{
    diagnosis::{ClaimProblem, FilterFailure, UnschedulableReason},
    pod_info::PodInfo,
    requirements::ClaimUse,
    state::State,
    storage::Storage,
};

impl Filter for Storage<'_> {
    fn check(&self, view: &NodeView, failures: &mut Vec<FilterFailure>) {
        failures.extend(self.on(view.node).filter_map(Result::err).map(FilterFailure::from));
    }
}

/// No other pod may use a `ReadWriteOncePod` claim.
pub struct ReadWriteOncePod<'a> {
    claim: &'a ObjectKey,
    users: usize,
}

impl<'a> ReadWriteOncePod<'a> {
    /// `None` for a claim that pods may share.
    pub fn new(claim: &'a ObjectKey, State { cache, cluster, .. }: State) -> Option<Self> {
        let is_for_one_pod = cluster.get(claim).is_some_and(PersistentVolumeClaim::is_for_one_pod);
        is_for_one_pod.then(|| Self { claim, users: cache.users_of(claim) })
    }
}

impl Filter for ReadWriteOncePod<'_> {
    fn check(&self, view: &NodeView, failures: &mut Vec<FilterFailure>) {
        let uses = |pods: &[&PodInfo]| {
            pods.iter().flat_map(|pod| &pod.claims).filter(|it| *it == self.claim).count()
        };
        if self.users + uses(&view.nominated) > uses(view.removed) {
            failures.push(
                UnschedulableReason::Claim { claim: self.claim.name.clone(), problem: ClaimProblem::InUse }
                    .into(),
            );
        }
    }
}

/// A node takes only as many volumes of a CSI driver as its CSINode says.
pub struct AttachLimits<'a> {
    claims: &'a [ClaimUse],
    cluster: &'a Snapshot,
}

impl<'a> AttachLimits<'a> {
    pub fn new(claims: &'a [ClaimUse], State { cluster, .. }: State<'a>) -> Option<Self> {
        (!claims.is_empty()).then_some(Self { claims, cluster })
    }

    /// The driver that has made the claim's volume, or will.
    fn driver(&self, claim: &ObjectKey) -> Option<&'a str> {
        let claim = self.cluster.get::<PersistentVolumeClaim>(claim)?;
        Some(match claim.volume() {
            Some(volume) => &self.cluster.get::<PersistentVolume>(&volume)?.spec.csi.as_ref()?.driver,
            None => &self.cluster.get::<StorageClass>(&ObjectKey::cluster_wide(claim.class()))?.provisioner,
        })
    }
}

impl Filter for AttachLimits<'_> {
    fn check(&self, view: &NodeView, failures: &mut Vec<FilterFailure>) {
        let Some(node) = self.cluster.get::<CsiNode>(&view.node.metadata.key()) else { return };
        for driver in &node.spec.drivers {
            let limit = driver.allocatable.as_ref().and_then(|it| usize::try_from(it.count?).ok());
            let is_served = |claim: &&ObjectKey| self.driver(claim) == Some(&driver.name);
            let own: Vec<_> = self.claims.iter().map(|it| &it.claim).filter(is_served).collect();
            let Some(limit) = limit.filter(|_| !own.is_empty()) else { continue };
            let staying = view.info.pods().filter(|pod| view.removed.iter().all(|gone| gone.uid != pod.uid));
            let pods = staying.chain(view.nominated.iter().copied());
            let mut claims: BTreeSet<_> = pods.flat_map(|pod| &pod.claims).filter(is_served).collect();
            let held = claims.len();
            claims.extend(own);
            if claims.len() > limit.max(held) {
                failures
                    .push(UnschedulableReason::TooManyVolumes { driver: driver.name.as_str().into() }.into());
            }
        }
    }
}
