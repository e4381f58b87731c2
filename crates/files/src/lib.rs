//! File operations for the node agent and its runtimes: on paths that come from users, on trees that a container
//! may still be changing, and on files that must never be seen half written.

mod mounts;
mod tree;

use std::{
    fs,
    io::{self, ErrorKind, Write},
    os::unix::fs::PermissionsExt,
    path::{Component, Path, PathBuf},
};

use serde::{Serialize, de::DeserializeOwned};
use tempfile::NamedTempFile;

pub use self::{
    mounts::{bind_sub_path, ensure_tmpfs, make_mount_point},
    tree::{DiskUsage, detach_below, measure, remove_tree, set_group},
};

/// CRI and CSI carry paths as text.
pub fn text(path: &Path) -> String {
    path.to_string_lossy().into()
}

/// `path` without its `.` parts. Fails unless it is relative, is not empty and has no `..`.
pub fn relative_path(path: &str) -> io::Result<PathBuf> {
    let parts = || Path::new(path).components().filter(|part| *part != Component::CurDir);
    if parts().next().is_none() || !parts().all(|part| matches!(part, Component::Normal(_))) {
        return Err(io::Error::other(format!(
            "the path {path:?} does not lead to a place inside its folder"
        )));
    }
    Ok(parts().collect())
}

/// Makes what is missing of `root/path` as folders, and refuses a link on the way that leaves `root`.
pub fn make_within(root: &Path, path: &Path) -> io::Result<PathBuf> {
    let real_root = root.canonicalize()?;
    let mut place = root.to_owned();
    for part in path {
        place.push(part);
        ignore_error(ErrorKind::AlreadyExists, fs::create_dir(&place))?;
        if !place.canonicalize()?.starts_with(&real_root) {
            return Err(escapes_root_error());
        }
    }
    Ok(place)
}

/// It does not name the path, which may hold a Secret's value.
fn escapes_root_error() -> io::Error {
    io::Error::new(ErrorKind::CrossesDevices, "a link in the path leads outside its folder")
}

/// Makes a folder in which a container may write as any user, unless it is there already.
pub fn make_world_writable(folder: &Path) -> io::Result<()> {
    if folder.exists() {
        return Ok(());
    }
    fs::create_dir_all(folder)?;
    fs::set_permissions(folder, fs::Permissions::from_mode(0o777))
}

/// Replaces a file in one step. Only its owner can read it.
pub fn write_json(path: &Path, value: &impl Serialize) -> io::Result<()> {
    let mut file = NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    file.write_all(&serde_json::to_vec(value)?)?;
    file.persist(path)?;
    Ok(())
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> io::Result<T> {
    Ok(serde_json::from_slice(&fs::read(path)?)?)
}

/// The entries of a folder. One that does not exist has none.
pub fn entries(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let listing = fs::read_dir(folder).and_then(|listing| listing.map(|entry| Ok(entry?.path())).collect());
    ignore_error(ErrorKind::NotFound, listing)
}

/// Turns one kind of error into a success with the default value.
pub fn ignore_error<T: Default>(ignored: ErrorKind, result: io::Result<T>) -> io::Result<T> {
    result.or_else(|error| if error.kind() == ignored { Ok(T::default()) } else { Err(error) })
}

/// Runs file operations on tokio's blocking threads.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn only_downward_paths_are_accepted() {
        assert_eq!(relative_path("./a//b/.").unwrap(), Path::new("a/b"));
        for path in ["", ".", "/etc", "..", "a/../b", "a/.."] {
            assert!(relative_path(path).is_err(), "{path}");
        }
    }

    #[test]
    fn links_are_followed_only_within_the_root() {
        let (root, outside) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        make_within(root.path(), Path::new("real")).unwrap();
        symlink("real", root.path().join("near")).unwrap();
        symlink(outside.path(), root.path().join("far")).unwrap();
        symlink(outside.path().join("absent"), root.path().join("dangling")).unwrap();

        assert!(make_within(root.path(), Path::new("near/new")).unwrap().is_dir());
        for path in ["far", "far/new", "dangling", "dangling/new"] {
            assert!(make_within(root.path(), Path::new(path)).is_err(), "{path}");
        }
        assert!(entries(outside.path()).unwrap().is_empty());
    }
}
