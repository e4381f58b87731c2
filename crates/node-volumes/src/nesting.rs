//! Mounts that lie inside other mounts. The runtime makes a missing mount point through the outer mount,
//! which fails if that is read-only, so the agent makes it beforehand from the node's side.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Component, Path, PathBuf},
};

use flyball_api::SmolStr;
use flyball_node::pod::{Container, Pod};

/// What the agent or the runtime mounts in every container, besides its termination message.
const STANDARD_FILES: [&str; 3] = ["/etc/hostname", "/etc/hosts", "/etc/resolv.conf"];

#[derive(Debug, PartialEq)]
pub struct InnerMount {
    /// Relative to the outer mount.
    pub path: PathBuf,
    /// Its index in `volumeMounts`. Unset for a file that every container gets.
    pub mount: Option<usize>,
}

/// The mounts directly inside each of a container's `volumeMounts` that has any, by its index.
pub fn inner_mounts(container: &Container) -> BTreeMap<usize, Vec<InnerMount>> {
    let standard = STANDARD_FILES.into_iter().chain([container.termination_message_path.as_str()]);
    let asked = container.volume_mounts.iter().enumerate();
    let targets: BTreeMap<_, _> = standard
        .map(|path| (normalize(path), None))
        .chain(asked.map(|(index, mount)| (normalize(&mount.mount_path), Some(index))))
        .collect();
    let outer_of = |target: &Path| {
        let (outer, index) = target.ancestors().skip(1).find_map(|it| Some((it, (*targets.get(it)?)?)))?;
        Some((index, target.strip_prefix(outer).ok()?.to_owned()))
    };
    // In nearly every image `/var/run` is a link to `/run`, which puts the API credentials inside a volume
    // at `/run/secrets`.
    let through_link =
        |target: &Path| outer_of(&Path::new("/run").join(target.strip_prefix("/var/run").ok()?));
    let mut nested = BTreeMap::<_, Vec<_>>::new();
    for (target, &mount) in &targets {
        if let Some((outer, path)) = outer_of(target).or_else(|| through_link(target)) {
            nested.entry(outer).or_default().push(InnerMount { path, mount });
        }
    }
    nested
}

fn normalize(path: &str) -> PathBuf {
    let mut normal = PathBuf::from("/");
    for part in Path::new(path).components() {
        match part {
            Component::Normal(name) => normal.push(name),
            Component::ParentDir => _ = normal.pop(),
            _ => {}
        }
    }
    normal
}

/// A copy of a projected volume, for one mount that has others inside it. Its mount points stay through every
/// update, and no other mount of the volume shows them or loses a key to them.
#[derive(Clone, Hash)]
pub struct View {
    pub volume: SmolStr,
    /// The name of its folder among the pod's volumes.
    pub name: SmolStr,
    pub mount_points: BTreeSet<PathBuf>,
}

impl View {
    /// The views that the pod's mounts need. Those of volumes that are not projected go unused.
    pub fn all(pod: &Pod) -> Vec<Self> {
        let mut views = Vec::new();
        for container in pod.containers() {
            for (index, inner) in inner_mounts(container) {
                let outer = &container.volume_mounts[index];
                if is_whole(&outer.sub_path) {
                    let mount_points = inner.into_iter().map(|inner| inner.path).collect();
                    views.push(Self {
                        volume: outer.name.clone(),
                        name: Self::name(container, index),
                        mount_points,
                    });
                }
            }
        }
        views
    }

    pub fn name(container: &Container, mount: usize) -> SmolStr {
        format!(".views/{}/{mount}", container.name).into()
    }
}

/// Whether a subPath means all of its volume.
pub fn is_whole(sub_path: &str) -> bool {
    Path::new(sub_path).components().all(|part| part == Component::CurDir)
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;
    use serde_json::json;

    use super::*;

    #[test]
    fn a_mount_belongs_to_the_nearest_one_around_it() {
        for (paths, expected) in [
            (&["/conf", "/config", "/data"][..], ""),
            (&["/a/b/c/d", "a/", "/a/./b", "/x/../a/e/f"], "1: b e/f, 2: c/d"),
            (&["/etc", "/etc/hosts"], "0: hostname hosts resolv.conf"),
            (&["/log"], "0: end"),
            (&["/run/secrets", "/var/run/secrets/token"], "0: token"),
            (&["/run", "/var", "/var/run/x"], "1: run/x"),
        ] {
            let mounts = paths.iter().map(|path| json!({"mountPath": path})).collect_vec();
            let container = json!({"volumeMounts": mounts, "terminationMessagePath": "/log/end"});
            let found = inner_mounts(&serde_json::from_value(container).unwrap());
            let line = |(outer, inner): (_, Vec<InnerMount>)| {
                format!("{outer}: {}", inner.iter().map(|it| it.path.display()).join(" "))
            };
            assert_eq!(found.into_iter().map(line).join(", "), expected);
        }
    }
}
