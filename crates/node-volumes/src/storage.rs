//! Storage that outlives a pod: paths of the host, and PersistentVolumes.

use std::{
    fs::{self, File, FileType},
    io,
    os::unix::fs::FileTypeExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, bail, ensure};
use flyball_api::{
    SmolStr,
    kinds::{PersistentVolume, PersistentVolumeClaim},
    volumes::{LOCAL_PROVISIONER, PROVISIONED_BY},
};
use flyball_files::blocking;
use flyball_node::pod::{HostPath, Pod};

use crate::{PodVolumes, csi_volume::CsiVolume, refresh::ReadyVolume, tokens::Tokens, use_record::UseRecord};

impl PodVolumes {
    /// The volume that a claim is bound to.
    pub(super) async fn bound_volume(
        &self,
        pod: &Pod,
        name: SmolStr,
        must_own: bool,
    ) -> anyhow::Result<Arc<PersistentVolume>> {
        let claim =
            self.objects.require::<PersistentVolumeClaim>(pod.metadata.key().sibling(name.clone())).await?;
        ensure!(
            !must_own || claim.metadata.is_controlled_by(&pod.metadata),
            "the claim {name:?} was not made for this pod"
        );
        let unbound = || format!("the claim {name:?} is not bound");
        let volume = self.objects.require::<PersistentVolume>(claim.volume().with_context(unbound)?).await?;
        let holder = volume.spec.claim_ref.as_ref().and_then(|holder| holder.uid.as_deref());
        ensure!(holder == Some(claim.metadata.uid.as_str()), unbound());
        Ok(volume)
    }

    /// `name` is the one that the pod gives it.
    pub(super) async fn persistent(
        &self,
        pod: &Pod,
        name: &SmolStr,
        volume: &PersistentVolume,
        read_only: bool,
        tokens: &mut Tokens,
    ) -> anyhow::Result<ReadyVolume> {
        let (spec, is_device) = (&volume.spec, volume.spec.volume_mode.as_deref() == Some("Block"));
        let ready = match (&spec.csi, &spec.local, &spec.host_path) {
            (Some(source), ..) => {
                return self
                    .publish(CsiVolume { pod, name, volume, source, read_only, is_inline: false }, tokens)
                    .await;
            }
            (_, Some(_), _) if volume.metadata.annotation(PROVISIONED_BY) == Some(LOCAL_PROVISIONER) => {
                self.manager.find_local_folder(&pod.spec.node_name, volume).await?
            }
            (_, Some(local), _) => {
                let type_ = if is_device { "BlockDevice" } else { "Directory" };
                self.on_host(volume, &local.path, type_).await?
            }
            (.., Some(host)) => {
                self.on_host(volume, &host.path, host.type_.as_deref().unwrap_or_default()).await?
            }
            _ => bail!("Flyball has no plugin for the type of its PersistentVolume: use a CSI driver"),
        };
        let ready = ReadyVolume { read_only, is_device, ..ready };
        ready.require_exists().await?;
        if spec.local.is_some() {
            self.apply_fs_group(pod, name, &ready).await?;
        }
        Ok(ready)
    }

    /// A path without a type is made for the volume's first pod on this node, and never again.
    async fn on_host(
        &self,
        volume: &PersistentVolume,
        path: &str,
        type_: &str,
    ) -> anyhow::Result<ReadyVolume> {
        let asked = HostPath { path: path.into(), type_: type_.into() };
        let advice = match type_ {
            "" | "Directory" => "put its data back, or make an empty folder there to go on without",
            _ => "put it back",
        };
        let missing_message =
            (!type_.ends_with("OrCreate")).then(|| format!("its path {path:?} is gone: {advice}"));
        if !type_.is_empty() {
            return Ok(ReadyVolume { missing_message, ..host_path(asked).await?.into() });
        }
        let record = Arc::new(UseRecord::of(&self.manager.machine, volume)?);
        let known = record.clone();
        let path = match blocking(move || known.exists()).await? {
            true => Path::new("/").join(path),
            false => host_path(asked).await?,
        };
        blocking(move || record.write()).await?;
        Ok(ReadyVolume { missing_message, ..path.into() })
    }
}

/// Makes or checks a path, as its type asks.
pub async fn host_path(HostPath { path, type_ }: HostPath) -> io::Result<PathBuf> {
    blocking(move || {
        let explain = |error: io::Error| io::Error::new(error.kind(), format!("{path:?}: {error}"));
        let absolute = Path::new("/").join(&path);
        match type_.as_str() {
            "" | "DirectoryOrCreate" if !absolute.exists() => {
                fs::create_dir_all(&absolute).map_err(explain)?
            }
            "FileOrCreate" if !absolute.exists() => drop(File::create_new(&absolute).map_err(explain)?),
            _ => {}
        }
        let is_right: fn(&FileType) -> bool = match type_.trim_end_matches("OrCreate") {
            "Directory" => FileType::is_dir,
            "File" => FileType::is_file,
            "Socket" => FileType::is_socket,
            "CharDevice" => FileType::is_char_device,
            "BlockDevice" => FileType::is_block_device,
            _ => |_| true,
        };
        match is_right(&absolute.metadata().map_err(explain)?.file_type()) {
            true => Ok(absolute),
            false => Err(io::Error::other(format!("{path:?} is not of the type {type_}"))),
        }
    })
    .await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_host_path_is_made_or_refused_as_its_type_asks() {
        let root = tempfile::tempdir().unwrap();
        for (path, type_, is_given) in [
            ("folder", "Directory", false),
            ("folder/file", "FileOrCreate", false),
            ("folder", "DirectoryOrCreate", true),
            ("folder/file", "FileOrCreate", true),
            ("folder/file", "DirectoryOrCreate", false),
            ("folder/file", "Socket", false),
            ("folder/file", "", true),
            ("/dev/null", "CharDevice", true),
            ("/dev/null", "BlockDevice", false),
        ] {
            let asked = HostPath { path: root.path().join(path).display().to_string(), type_: type_.into() };
            assert_eq!(host_path(asked).await.is_ok(), is_given, "{path} {type_}");
        }
    }
}
