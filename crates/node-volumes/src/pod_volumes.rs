//! The volumes of one pod, for the life of one sandbox.

use std::{collections::BTreeMap, net::IpAddr, path::Path, sync::Arc};

use flyball_api::SmolStr;
use flyball_node::{
    clock::sleep_until,
    downward::DownwardApi,
    objects::ObjectReader,
    pod::{Pod, Volume, VolumeSource},
};
use flyball_runtime::Failure;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::{
    VolumeManager,
    refresh::{ReadyVolume, Refresher},
};

#[derive(Debug, PartialEq)]
pub enum VolumeEvent {
    Mounted,
    MountFailed(String),
    /// An object that was read for the pod has been created, changed or deleted.
    ObjectChanged,
}

pub struct PodVolumes {
    pub(crate) manager: Arc<VolumeManager>,
    pub(crate) objects: ObjectReader,
    address: IpAddr,
    /// Holds the pod's own volumes.
    pub(crate) folder: Arc<Path>,
    /// The volumes that are ready, and their views.
    pub(crate) ready: Mutex<BTreeMap<SmolStr, ReadyVolume>>,
    /// Held while a volume's files are written or a subPath of them is copied, so that a copy is of one version.
    pub(crate) payload_lock: Arc<Mutex<()>>,
    closed: CancellationToken,
}

impl PodVolumes {
    /// `address` and `folder` are the sandbox's.
    pub fn new(
        manager: Arc<VolumeManager>,
        objects: ObjectReader,
        address: IpAddr,
        folder: Arc<Path>,
    ) -> Self {
        let (ready, payload_lock, closed) = Default::default();
        Self { manager, objects, address, folder, ready, payload_lock, closed }
    }

    /// Keeps the volumes current until [`close`](Self::close), and never stops in the middle of a write.
    pub async fn run(&self, mut pod: watch::Receiver<Arc<Pod>>, notify: impl Fn(VolumeEvent)) {
        let (mut refresher, mut objects) = (Refresher::new(self), self.objects.changes());
        let mut clock_jumps = self.manager.clock_jumps.subscribe();
        while !self.closed.is_cancelled() {
            let (seen, csi_progress) = (pod.borrow().clone(), self.manager.csi_progress());
            let (event, next_refresh) = refresher.refresh(&seen).await;
            event.into_iter().for_each(&notify);
            let is_changed = |pod: &Arc<Pod>| {
                (&pod.metadata.labels, &pod.metadata.annotations, pod.containers().count())
                    != (&seen.metadata.labels, &seen.metadata.annotations, seen.containers().count())
            };
            tokio::select! {
                biased;
                () = self.closed.cancelled() => {}
                _ = objects.changed() => notify(VolumeEvent::ObjectChanged),
                true = async { pod.wait_for(is_changed).await.is_ok() } => {}
                () = csi_progress, if !refresher.is_complete() => {}
                _ = clock_jumps.changed() => refresher.expire_tokens(),
                () = sleep_until(next_refresh) => {}
            }
        }
    }

    pub fn close(&self) {
        self.closed.cancel();
    }

    /// What is read through this also raises [`VolumeEvent::ObjectChanged`].
    pub fn objects(&self) -> &ObjectReader {
        &self.objects
    }

    pub fn downward_api<'a>(&'a self, pod: &'a Pod) -> DownwardApi<'a> {
        DownwardApi { pod, address: self.address, machine: &self.manager.machine }
    }

    pub(crate) fn isolates(&self) -> bool {
        self.manager.machine.isolates
    }

    pub(crate) fn node_memory(&self) -> u64 {
        self.manager.machine.capacity.amount("memory").units().unsigned_abs()
    }
}

impl VolumeManager {
    /// A message for each setting of the pod's volumes that will not hold.
    pub fn caveats(&self, pod: &Pod) -> Vec<String> {
        let has_plain_folders = self.machine.runs_programs() && !self.machine.isolates;
        if has_plain_folders { needs_mounts(pod) } else { Vec::new() }
    }
}

/// Only a mount can make a folder read-only, or keep it in memory.
fn needs_mounts(pod: &Pod) -> Vec<String> {
    let mounts = pod.containers().filter(|container| !container.command.is_empty()).flat_map(|container| {
        let read_only =
            container.volume_mounts.iter().filter(|mount| mount.read_only && !mount.is_api_access());
        read_only.map(|mount| format!("keeping {} from writing to {:?}", container.name, mount.mount_path))
    });
    let volumes = pod.spec.volumes.iter().filter_map(|Volume { name, source }| match source.as_ref()? {
        VolumeSource::EmptyDir(folder) if folder.medium == "Memory" => {
            Some(format!("keeping volume {name:?} in memory"))
        }
        VolumeSource::PersistentVolumeClaim { read_only: true, .. } => {
            Some(format!("keeping volume {name:?} read-only"))
        }
        _ => None,
    });
    mounts.chain(volumes).map(|what| Failure::needs_cri(what).message).collect()
}

#[cfg(test)]
mod tests {
    use flyball_api::Kind;
    use serde_json::json;

    use super::*;

    #[test]
    fn what_a_plain_folder_cannot_do_is_named() {
        let mounts = json!([{"name": "plain", "mountPath": "/in", "readOnly": true}]);
        let spec = json!({"containers": [{"name": "a", "command": ["b"], "volumeMounts": mounts}], "volumes": [
            {"name": "plain", "emptyDir": {"sizeLimit": "1Mi"}},
            {"name": "fast", "emptyDir": {"medium": "Memory", "sizeLimit": "1Mi"}},
            {"name": "data", "persistentVolumeClaim": {"claimName": "data", "readOnly": true}},
        ]});
        let expected = [
            r#"keeping a from writing to "/in""#,
            r#"keeping volume "fast" in memory"#,
            r#"keeping volume "data" read-only"#,
        ];
        let pod = Pod::decode(&json!({"spec": spec}).to_string()).unwrap();
        assert_eq!(needs_mounts(&pod), expected.map(|what| Failure::needs_cri(what).message));
    }
}
