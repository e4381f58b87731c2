//! The mounts that the agent makes itself. They need root, and outlive the agent.

use std::{
    ffi::CString,
    fs::{self, File},
    io::{self, ErrorKind},
    os::fd::{AsFd, AsRawFd, OwnedFd},
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering},
};

use rustix::{
    fs::{FileType, Mode, OFlags, ResolveFlags, chmod, fstat, mkdirat, mknodat, open, openat2},
    io::Errno,
    mount::{MountFlags, MountPropagationFlags, UnmountFlags, mount, mount_bind, mount_change, unmount},
};

/// Opens a file only to refer to it, which has no effect on a device or a pipe.
pub(super) const PATH_ONLY: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

/// Makes a folder that is kept in memory, and out of swap if the kernel can do that, unless it is there already.
pub fn ensure_tmpfs(folder: &Path, mode: u32, max_bytes: u64) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let (parent, name) = folder.parent().zip(folder.file_name()).ok_or(ErrorKind::InvalidInput)?;
    let parent = open(parent, PATH_ONLY, Mode::empty())?;
    if openat2(parent, name, PATH_ONLY, Mode::empty(), ResolveFlags::NO_XDEV).err() != Some(Errno::XDEV) {
        // To tmpfs, a size of zero means no limit.
        mount_tmpfs(folder, &format!("mode={mode:o},size={}", max_bytes.max(1)))?;
    }
    Ok(())
}

fn mount_tmpfs(folder: &Path, options: &str) -> io::Result<()> {
    /// `noswap` needs Linux 6.4 and the first user namespace. Each refusal is a line in the kernel's log.
    static LACKS_NOSWAP: AtomicBool = AtomicBool::new(false);
    let mount_with = |more: &str| {
        let options = CString::new([options, more].concat())?;
        io::Result::Ok(mount("tmpfs", folder, "tmpfs", MountFlags::NODEV, &*options)?)
    };
    if !LACKS_NOSWAP.load(Ordering::Relaxed) {
        match mount_with(",noswap") {
            Err(error) if error.kind() == ErrorKind::InvalidInput => {}
            outcome => return outcome,
        }
    }
    mount_with("").inspect(|()| LACKS_NOSWAP.store(true, Ordering::Relaxed))
}

/// Makes an empty file or folder in a volume, unless something is there. A path through a link that leads out of
/// the volume or nowhere is left to the runtime, since only the container's root gives it a meaning.
pub fn make_mount_point(volume: &Path, path: &Path, is_folder: bool) -> io::Result<()> {
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(ErrorKind::InvalidInput)?;
    let parent = match open_beneath(volume, parent) {
        Err(error) if matches!(error.kind(), ErrorKind::CrossesDevices | ErrorKind::NotFound) => {
            return Ok(());
        }
        opened => opened?,
    };
    let made = match is_folder {
        true => mkdirat(parent, name, Mode::from_raw_mode(0o755)),
        false => mknodat(parent, name, FileType::RegularFile, Mode::from_raw_mode(0o644), 0),
    };
    super::ignore_error(ErrorKind::AlreadyExists, made.map_err(io::Error::from))
}

/// Mounts a subPath of a volume at `target`, in place of whatever was there. What is mounted is the very file that
/// was found to be inside the volume, so swapping it for a link meanwhile achieves nothing.
pub fn bind_sub_path(volume: &Path, part: &Path, target: &Path) -> io::Result<()> {
    let source = open_beneath(volume, part)?;
    super::remove_tree(target)?;
    fs::create_dir_all(target.parent().unwrap_or(target))?;
    match FileType::from_raw_mode(fstat(&source)?.st_mode) {
        FileType::Directory => fs::create_dir(target)?,
        _ => drop(File::create_new(target)?),
    }
    Ok(mount_bind(path_of(&source), target)?)
}

/// Makes what is missing of `root/path` as folders with the root's mode. A link may not lead out of `root`.
fn open_beneath(root: &Path, path: &Path) -> io::Result<OwnedFd> {
    let root = open(root, PATH_ONLY, Mode::empty())?;
    let mode = Mode::from_raw_mode(fstat(&root)?.st_mode);
    let find = |path: &Path| {
        openat2(&root, path, PATH_ONLY, Mode::empty(), ResolveFlags::BENEATH | ResolveFlags::NO_MAGICLINKS)
    };
    let (mut place, mut walked) = (root.try_clone()?, PathBuf::new());
    for name in path {
        walked.push(name);
        let made = mkdirat(&place, name, mode);
        place = find(&walked).map_err(|error| match (error, made) {
            (Errno::XDEV, _) => super::escapes_root_error(),
            (Errno::NOENT, Err(cause)) if cause != Errno::EXIST => cause.into(),
            _ => error.into(),
        })?;
        if made.is_ok() {
            chmod(path_of(&place), mode)?;
        }
    }
    Ok(place)
}

pub(super) fn detach(mount: &Path) -> io::Result<()> {
    // Otherwise the mounts below it would take their peers with them, which may be the host's own.
    mount_change(mount, MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    Ok(unmount(mount, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW)?)
}

/// A path that leads to the open file, whatever has become of its name.
pub(super) fn path_of(file: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_fd().as_raw_fd()).into()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{MetadataExt, symlink};

    use super::*;

    #[test]
    fn a_sub_path_is_made_and_found_only_inside_its_volume() {
        let scratch = tempfile::tempdir().unwrap();
        let [root, outside] = ["root", "outside"].map(|name| scratch.path().join(name));
        [&root, &outside].into_iter().for_each(|folder| fs::create_dir(folder).unwrap());
        chmod(&root, Mode::from_raw_mode(0o777)).unwrap();
        open_beneath(&root, Path::new("real")).unwrap();
        for (link, target) in [
            ("near", "real"),
            ("up", "../outside"),
            ("far", outside.to_str().unwrap()),
            ("dangling", "../absent"),
        ] {
            symlink(target, root.join(link)).unwrap();
        }

        open_beneath(&root, Path::new("near/new")).unwrap();
        assert_eq!(root.join("real/new").metadata().unwrap().mode() & 0o777, 0o777);
        for path in ["up", "up/new", "far", "far/new", "dangling", "dangling/new"] {
            let refusal = open_beneath(&root, Path::new(path)).unwrap_err().to_string();
            assert!(refusal.contains("leads outside"), "{path}: {refusal}");
        }
        for is_folder in [true, false] {
            for path in ["up", "up/new", "far/new", "dangling", "dangling/new"] {
                make_mount_point(&root, Path::new(path), is_folder).unwrap();
            }
            let path = format!("near/{is_folder}/point");
            make_mount_point(&root, Path::new(&path), is_folder).unwrap();
            assert_eq!(root.join(path).metadata().unwrap().is_dir(), is_folder);
        }
        assert!(!scratch.path().join("absent").exists());
        assert_eq!(fs::read_dir(&outside).unwrap().count(), 0);
    }
}
