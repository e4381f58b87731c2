//! What a container gets of the volumes that are ready, and who may use their files.

use std::{
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use flyball_api::SmolStr;
use flyball_control_loop::{Note, Subject};
use flyball_files::{self as files, blocking};
use flyball_node::pod::{Container, Pod, VolumeDevice, VolumeMount};
use flyball_runtime::Mount;

use crate::{
    PodVolumes,
    nesting::{self, InnerMount, View},
    payload,
    refresh::ReadyVolume,
};

impl PodVolumes {
    /// `sub_paths` has the subPath of each of the container's mounts, with its variables expanded.
    pub async fn mounts(
        &self,
        pod: &Pod,
        container: &Container,
        sub_paths: &[String],
    ) -> anyhow::Result<Vec<Mount>> {
        // Plain processes cannot have one mount inside another, so the mount of API credentials is left out.
        let is_covered = |automatic: &VolumeMount| {
            let mut own = container.volume_mounts.iter().filter(|mount| !mount.is_api_access());
            own.any(|mount| Path::new(&automatic.mount_path).starts_with(&mount.mount_path))
        };
        let nested = if self.isolates() { nesting::inner_mounts(container) } else { Default::default() };
        let mut mounts = Vec::new();
        for (index, (asked, sub_path)) in container.volume_mounts.iter().zip(sub_paths).enumerate() {
            if !self.isolates() && asked.is_api_access() && is_covered(asked) {
                continue;
            }
            let ready = self.ready_volume(&asked.name, false)?;
            ready.require_exists().await.with_context(|| format!("cannot mount volume {:?}", asked.name))?;

            let source = if !nesting::is_whole(sub_path) {
                self.sub_path_source(pod, container, index, &ready, sub_path).await?
            } else if ready.is_projected && nested.contains_key(&index) {
                self.ready_volume(&View::name(container, index), false)?.path
            } else {
                ready.path
            };
            mounts.push(Mount {
                source,
                target: asked.mount_path.clone(),
                read_only: ready.read_only || asked.read_only,
                recursive_read_only: asked.recursive_read_only,
                propagation: asked.mount_propagation,
            });
        }
        for (outer, inner) in nested.into_iter().filter(|(outer, _)| mounts[*outer].read_only) {
            self.make_mount_points(&container.volume_mounts[outer], &mounts[outer], inner, &mounts).await?;
        }
        Ok(mounts)
    }

    /// Where the subPath of one of a container's mounts is. Messages give it as it was written, since a
    /// variable in it may come from a Secret.
    async fn sub_path_source(
        &self,
        pod: &Pod,
        container: &Container,
        index: usize,
        volume: &ReadyVolume,
        sub_path: &str,
    ) -> anyhow::Result<PathBuf> {
        let VolumeMount { name, mount_path, sub_path: fixed, sub_path_expr, .. } =
            &container.volume_mounts[index];
        let written = format!("{sub_path_expr}{fixed}");
        let failure = || format!("cannot use the subPath {written:?} of volume {name:?}");
        let part =
            files::relative_path(sub_path).ok().context("it does not lead to a place inside the volume");
        let (part, root) = (part.with_context(failure)?, volume.path.clone());
        let (own, isolates) =
            (self.folder.join(format!(".parts/{}/{index}", container.name)), self.isolates());
        if !volume.is_projected {
            let find = move || match isolates {
                true => files::bind_sub_path(&root, &part, &own).map(|()| own),
                false => files::make_within(&root, &part),
            };
            return blocking(find).await.with_context(failure);
        }

        // The volume's next update removes the files that it has now, so the container gets a copy.
        let (payload_lock, max_bytes) = (self.payload_lock.clone(), self.node_memory());
        let copy = move || {
            let _lock = payload_lock.lock();
            files::remove_tree(&own)?;
            if isolates { files::ensure_tmpfs(&own, 0o700, max_bytes) } else { fs::create_dir_all(&own) }?;
            let copy = own.join("copy");
            Ok((payload::copy_sub_path(&root.join(part), &copy)?, copy))
        };
        let (is_found, copy) = blocking(copy).await.with_context(failure)?;
        if !is_found {
            let message = format!(
                "The subPath {written:?} is no key or file of volume {name:?}, so container {} gets an empty \
                 folder at {mount_path:?}",
                container.name
            );
            self.manager.client.record(&Subject::of(pod), Note::warning("SubPathNotFound", message));
        }
        Ok(copy)
    }

    async fn make_mount_points(
        &self,
        asked: &VolumeMount,
        outer: &Mount,
        inner: Vec<InnerMount>,
        mounts: &[Mount],
    ) -> anyhow::Result<()> {
        let is_copy = self.ready_volume(&asked.name, false)?.is_projected;
        for InnerMount { path, mount } in inner {
            let failure =
                format!("cannot make the mount point {path:?} in the read-only volume {:?}", asked.name);
            let (root, source) = (outer.source.clone(), mount.map(|index| mounts[index].source.clone()));
            let make = move || {
                let is_folder = source.is_some_and(|source| source.is_dir());
                if is_copy {
                    remove_obstacle(&root, &path, is_folder)?;
                }
                files::make_mount_point(&root, &path, is_folder)
            };
            blocking(make).await.context(failure)?;
        }
        Ok(())
    }

    pub fn devices(&self, container: &Container) -> anyhow::Result<Vec<Mount>> {
        let device = |asked: &VolumeDevice| {
            let ReadyVolume { path, read_only, .. } = self.ready_volume(&asked.name, true)?;
            Ok(Mount { source: path, target: asked.device_path.clone(), read_only, ..Mount::default() })
        };
        container.volume_devices.iter().map(device).collect()
    }

    fn ready_volume(&self, name: &SmolStr, is_device: bool) -> anyhow::Result<ReadyVolume> {
        let ready =
            self.ready.lock().get(name).cloned().with_context(|| format!("volume {name:?} is not ready"))?;
        let (mode, list) =
            if ready.is_device { ("Block", "volumeDevices") } else { ("Filesystem", "volumeMounts") };
        ensure!(
            ready.is_device == is_device,
            "volume {name:?} has the volumeMode {mode}, and belongs in {list}"
        );
        Ok(ready)
    }

    pub(super) fn fs_group(&self, pod: &Pod) -> Option<u32> {
        pod.spec.security_context.as_ref().filter(|_| self.isolates())?.fs_group?.try_into().ok()
    }

    /// Gives a volume to the pod's `fsGroup`. That is done once, since the pod may then set modes of its own.
    pub(super) async fn apply_fs_group(
        &self,
        pod: &Pod,
        name: &SmolStr,
        ready: &ReadyVolume,
    ) -> anyhow::Result<()> {
        let Some(group) = self.fs_group(pod).filter(|_| !ready.read_only && !ready.is_device) else {
            return Ok(());
        };
        let policy = pod.spec.security_context.as_ref().and_then(|it| it.fs_group_change_policy.as_deref());
        let trusts_root = policy == Some("OnRootMismatch");
        let (path, marks, name) = (ready.path.clone(), self.folder.join(".shared"), name.clone());
        let apply_fs_group = move || {
            let root = path.metadata()?;
            let root_matches = root.gid() == group && root.mode() & 0o2770 == 0o2770;
            if !(root_matches && (trusts_root || marks.join(&name).exists())) {
                files::set_group(&path, group, 0o660)?;
            }
            fs::create_dir_all(&marks)?;
            fs::write(marks.join(&name), "")?;
            io::Result::Ok(())
        };
        blocking(apply_fs_group).await.context("cannot give it to the fsGroup")
    }
}

/// In a container's own copy of a volume, a file gives way to a folder that a mount needs, and the reverse.
fn remove_obstacle(copy: &Path, mount_point: &Path, is_folder: bool) -> io::Result<()> {
    for path in mount_point.ancestors().filter(|path| *path != Path::new("")) {
        let needs_folder = is_folder || path != mount_point;
        if copy.join(path).metadata().is_ok_and(|found| found.is_dir() != needs_folder) {
            files::remove_tree(&copy.join(path))?;
        }
    }
    Ok(())
}
