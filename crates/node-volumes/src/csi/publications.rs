//! Which volumes the node's pods have, or may have, published.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    io::{self, ErrorKind, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use flyball_api::{
    SmolStr, Uid,
    csi::{VolumeId, fingerprint},
    kinds::NodeStatus,
};
use flyball_files::{self as files, blocking};
use itertools::Itertools;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

/// Everything needed to unpublish a volume, since its pod and its PersistentVolume may be gone by then. It is
/// stored as JSON.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Publication {
    pub pod: Uid,
    pub volume: VolumeId,
    pub is_attached: bool,
    pub target: PathBuf,
    pub staging: Option<PathBuf>,
}

pub struct Publications {
    folder: PathBuf,
    state: Mutex<State>,
    /// A publication has come or gone.
    pub changed: Notify,
}

#[derive(Default)]
struct State {
    /// By target.
    entries: BTreeMap<PathBuf, Entry>,
    /// The volumes that the Node lists as both attached and in use, so that the controller will not detach them.
    safe_to_mount: BTreeSet<SmolStr>,
}

struct Entry {
    publication: Publication,
    /// It is on disk, and the driver may have been called for it.
    is_committed: bool,
}

impl Publications {
    pub fn open(folder: PathBuf) -> anyhow::Result<Self> {
        let mut state = State::default();
        for file in files::entries(&folder)?.iter().filter(|file| file.extension() == Some("json".as_ref())) {
            let publication: Publication =
                files::read_json(file).with_context(|| format!("cannot read {}", file.display()))?;
            state.entries.insert(publication.target.clone(), Entry { publication, is_committed: true });
        }
        fs::create_dir_all(&folder)?;
        Ok(Self { folder, state: state.into(), changed: Notify::new() })
    }

    /// From now on the volume counts as in use.
    pub fn reserve(&self, publication: &Publication) -> anyhow::Result<()> {
        let mut state = self.state.lock();
        let entry = state.entries.entry(publication.target.clone()).or_insert_with(|| {
            self.changed.notify_one();
            Entry { publication: publication.clone(), is_committed: false }
        });
        ensure!(
            entry.publication.volume == publication.volume,
            "the pod has another CSI volume of that name"
        );
        Ok(())
    }

    pub async fn commit(&self, publication: &Publication) -> io::Result<()> {
        let is_same = |entry: &Entry| entry.is_committed && entry.publication == *publication;
        if self.state.lock().entries.get(&publication.target).is_some_and(is_same) {
            return Ok(());
        }
        let (folder, path, json) =
            (self.folder.clone(), self.file(&publication.target), serde_json::to_vec(publication)?);
        blocking(move || {
            let mut file = tempfile::NamedTempFile::new_in(&folder)?;
            file.write_all(&json)?;
            file.as_file().sync_all()?;
            file.persist(path)?;
            File::open(folder)?.sync_all()
        })
        .await?;
        let entry = Entry { publication: publication.clone(), is_committed: true };
        self.state.lock().entries.insert(publication.target.clone(), entry);
        Ok(())
    }

    pub async fn remove(&self, publication: &Publication) -> io::Result<()> {
        let file = self.file(&publication.target);
        blocking(move || files::ignore_error(ErrorKind::NotFound, fs::remove_file(file))).await?;
        let mut state = self.state.lock();
        state.entries.remove(&publication.target);
        state.safe_to_mount.remove(&publication.volume.unique_name());
        self.changed.notify_one();
        Ok(())
    }

    /// Updates which volumes are safe to mount. Returns what the Node should list as in use, and whether any volume
    /// has just become safe.
    pub fn sync_with_node(&self, node: &NodeStatus) -> (Vec<SmolStr>, bool) {
        let mut state = self.state.lock();
        let attached = state.entries.values().map(|entry| &entry.publication).filter(|it| it.is_attached);
        let in_use = attached.map(|it| it.volume.unique_name()).sorted().dedup().collect_vec();
        let listed = node.volumes_attached.iter().map(|volume| &volume.name);
        let safe_to_mount: BTreeSet<_> = listed
            .filter(|name| node.volumes_in_use.contains(name) && in_use.contains(name))
            .cloned()
            .collect();
        let has_more = !safe_to_mount.is_subset(&state.safe_to_mount);
        state.safe_to_mount = safe_to_mount;
        (in_use, has_more)
    }

    pub fn is_safe_to_mount(&self, volume: &VolumeId) -> bool {
        self.state.lock().safe_to_mount.contains(&volume.unique_name())
    }

    pub fn is_committed(&self, publication: &Publication) -> bool {
        self.state.lock().entries.get(&publication.target).is_some_and(|entry| entry.is_committed)
    }

    /// Whether another publication rests on the same staging.
    pub fn is_shared(&self, publication: &Publication) -> bool {
        let is_other =
            |it: &Publication| it.staging == publication.staging && it.target != publication.target;
        self.state.lock().entries.values().any(|entry| entry.is_committed && is_other(&entry.publication))
    }

    pub fn of_pod(&self, pod: &Uid) -> Vec<Publication> {
        self.state
            .lock()
            .entries
            .values()
            .map(|entry| &entry.publication)
            .filter(|it| it.pod == *pod)
            .cloned()
            .collect()
    }

    pub fn pods(&self) -> Vec<Uid> {
        self.state.lock().entries.values().map(|entry| entry.publication.pod.clone()).unique().collect()
    }

    fn file(&self, target: &Path) -> PathBuf {
        self.folder.join(fingerprint(&target.to_string_lossy())).with_extension("json")
    }
}

#[cfg(test)]
mod tests {
    use flyball_api::kinds::AttachedVolume;

    use super::*;

    fn publication(pod: &str) -> Publication {
        let volume = VolumeId { driver: "d".into(), handle: "../7".into() };
        Publication {
            pod: pod.into(),
            volume,
            is_attached: true,
            target: pod.into(),
            staging: Some("s".into()),
        }
    }

    #[tokio::test]
    async fn only_a_committed_publication_outlasts_a_restart() {
        let folder = tempfile::tempdir().unwrap();
        let open = || Publications::open(folder.path().into()).unwrap();
        let (publications, [a, b, c]) = (open(), ["a", "b", "c"].map(publication));
        publications.commit(&a).await.unwrap();
        publications.reserve(&b).unwrap();
        assert!(!publications.is_shared(&a));
        publications.commit(&c).await.unwrap();
        assert!(open().is_shared(&a));
        publications.remove(&c).await.unwrap();
        assert_eq!((open().pods(), open().of_pod(&a.pod)), (vec![a.pod.clone()], vec![a]));
    }

    #[tokio::test]
    async fn a_volume_is_safe_to_mount_while_the_node_lists_it_as_both_in_use_and_attached() {
        let folder = tempfile::tempdir().unwrap();
        let (publications, a) = (Publications::open(folder.path().into()).unwrap(), publication("a"));
        let name = a.volume.unique_name();
        let mut node = NodeStatus::default();
        node.volumes_attached.push(AttachedVolume { name: name.clone(), ..AttachedVolume::default() });
        publications.reserve(&a).unwrap();
        assert_eq!(publications.sync_with_node(&node), (vec![name.clone()], false));
        node.volumes_in_use.push(name.clone());
        assert_eq!(publications.sync_with_node(&node), (vec![name], true));
        assert!(publications.is_safe_to_mount(&a.volume));

        // The Node may be about to be told that the volume is free.
        publications.remove(&a).await.unwrap();
        publications.reserve(&publication("b")).unwrap();
        assert!(!publications.is_safe_to_mount(&a.volume));
    }
}
