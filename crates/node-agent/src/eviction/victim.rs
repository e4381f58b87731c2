//! Chooses the pod to evict, and words the reason. The messages begin as Kubernetes' do, which alerts match on.

use std::{cmp::Reverse, collections::BTreeMap, sync::Arc};

use flyball_api::{Quantity, Resources, SmolStr};
use flyball_files::DiskUsage;
use flyball_node::pod::{EmptyDir, Pod, VolumeSource};

use super::signal::ResourcePressure;

const STORAGE: &str = "ephemeral-storage";
/// The priority of `system-cluster-critical`. Such a pod is never evicted.
const CRITICAL_PRIORITY: i32 = 2_000_000_000;

/// What a pod takes of memory, or else of disk.
pub struct PodUsage {
    pub pod: Arc<Pod>,
    /// In bytes.
    pub containers: BTreeMap<SmolStr, u64>,
    pub volumes: BTreeMap<SmolStr, DiskUsage>,
}

/// A pod that uses more than it requests goes first, then one of lower priority, then the one that is
/// further over.
pub fn choose<'a>(shortage: &ResourcePressure, usages: &'a [PodUsage]) -> Option<(&'a Pod, String)> {
    let (resource, counts_files) = (shortage.signal.resource(), shortage.signal.counts_files());
    let candidates = usages.iter().filter(|used| used.pod.spec.priority < CRITICAL_PRIORITY).map(|used| {
        let amount =
            if counts_files { used.volumes.values().map(|size| size.files).sum() } else { used.bytes() };
        (&*used.pod, amount, bytes(&used.pod.spec.view().requests(), resource).unwrap_or(0))
    });
    let (pod, amount, request) = candidates.min_by_key(|&(pod, amount, request)| {
        let is_within = !counts_files && amount <= request;
        (is_within, pod.spec.priority, Reverse(i128::from(amount) - i128::from(request)))
    })?;
    let [threshold, free, amount, request] =
        [shortage.threshold, shortage.free, amount, request].map(quantity);
    let message = format!(
        "The node was low on resource: {resource}. It had {free} left, below its threshold of {threshold}. \
         The pod used {amount} and requests {request}."
    );
    Some((pod, message))
}

pub fn has_limits(pod: &Pod, has_tmpfs: bool) -> bool {
    let is_limited = pod.containers().any(|container| container.resources.limits.contains_key(STORAGE))
        || volumes_on_disk(pod, has_tmpfs).any(|(_, volume)| volume.limit().is_some());
    is_limited && pod.spec.priority < CRITICAL_PRIORITY
}

/// On a node that mounts no tmpfs, a `Memory` volume is a folder on disk too.
pub fn volumes_on_disk(pod: &Pod, has_tmpfs: bool) -> impl Iterator<Item = (&SmolStr, &EmptyDir)> {
    pod.spec.volumes.iter().filter_map(move |volume| match &volume.source {
        Some(VolumeSource::EmptyDir(folder)) if folder.medium.is_empty() || !has_tmpfs => {
            Some((&volume.name, folder))
        }
        _ => None,
    })
}

impl PodUsage {
    /// The first storage limit that the pod is over.
    pub fn exceeded_limit(&self) -> Option<String> {
        let exceeded = |used: u64, limit: Option<u64>| limit.filter(|limit| used > *limit).map(quantity);
        // Only the volumes that are on disk have been measured.
        let of_volume = volumes_on_disk(&self.pod, false).find_map(|(name, volume)| {
            let limit = exceeded(self.volumes.get(name)?.bytes, volume.limit())?;
            Some(format!("Usage of EmptyDir volume {name:?} exceeds the limit \"{limit}\"."))
        });
        // A `Memory` volume is no ephemeral storage, even on a node that keeps it on disk.
        let in_volumes = volumes_on_disk(&self.pod, true).filter_map(|(name, _)| self.volumes.get(name));
        let in_volumes = in_volumes.map(|size| size.bytes);
        let total = self.containers.values().copied().chain(in_volumes).fold(0, u64::saturating_add);
        let of_pod = exceeded(total, bytes(&self.pod.spec.view().limits(), STORAGE)).map(|limit| {
            format!("Pod ephemeral local storage usage exceeds the total limit of containers {limit}.")
        });
        let of_container = self.pod.containers().find_map(|container| {
            let limit = exceeded(
                *self.containers.get(&container.name)?,
                bytes(&container.resources.limits, STORAGE),
            )?;
            Some(format!(
                "Container {} exceeded its local ephemeral storage limit \"{limit}\".",
                container.name
            ))
        });
        of_volume.or(of_pod).or(of_container)
    }

    fn bytes(&self) -> u64 {
        let volumes = self.volumes.values().map(|size| size.bytes);
        self.containers.values().copied().chain(volumes).fold(0, u64::saturating_add)
    }
}

fn bytes(amounts: &Resources, resource: &str) -> Option<u64> {
    u64::try_from(amounts.amount(resource).units()).ok().filter(|bytes| *bytes > 0)
}

fn quantity(amount: u64) -> Quantity {
    Quantity::from_bytes(amount.try_into().unwrap_or(i64::MAX))
}
