//! Operations on a tree of files that a container has written, and may still be changing.
//!
//! They use file descriptors, so they follow no link and enter no mount, whatever is renamed meanwhile. Only a few
//! descriptors are open at a time, however deep the tree is.

use std::{
    collections::HashSet,
    ffi::{OsStr, OsString},
    fs, io, mem,
    os::fd::{AsFd, OwnedFd},
    path::Path,
};

use rustix::{
    fs::{
        AtFlags, FileType, Gid, Mode, OFlags, ResolveFlags, Stat, chmod, chownat, fstat, open, openat,
        openat2, unlinkat,
    },
    io::Errno,
};

use crate::mounts::{self, PATH_ONLY, path_of};

/// Removes a file or folder if it exists, also when parts of it are read-only. Whatever is mounted on or
/// below it is detached, and keeps its contents.
pub fn remove_tree(root: &Path) -> io::Result<()> {
    walk(root, Mounts::Detach, |step| match step {
        Step::Found(file, stat) if is_folder(stat) && stat.st_mode & 0o700 != 0o700 => {
            chmod(path_of(file), Mode::RWXU)
        }
        Step::Found(..) => Ok(()),
        Step::Done { folder, name, is_folder } => {
            unlinkat(folder, name, if is_folder { AtFlags::REMOVEDIR } else { AtFlags::empty() })
        }
    })
}

/// Detaches whatever is mounted on or below a folder.
pub fn detach_below(root: &Path) -> io::Result<()> {
    walk(root, Mounts::Detach, |_| Ok(()))
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct DiskUsage {
    pub bytes: u64,
    pub files: u64,
}

/// The disk space that a tree takes. A file with several hard links counts once.
pub fn measure(root: &Path) -> io::Result<DiskUsage> {
    let (mut size, mut linked) = (DiskUsage::default(), HashSet::new());
    walk(root, Mounts::Skip, |step| {
        if let Step::Found(_, stat) = step
            && (stat.st_nlink < 2 || is_folder(stat) || linked.insert(stat.st_ino))
        {
            size.bytes =
                size.bytes.saturating_add(u64::try_from(stat.st_blocks).unwrap_or(0).saturating_mul(512));
            size.files += 1;
        }
        Ok(())
    })?;
    Ok(size)
}

/// Gives a tree to a group, with at least these permissions. New files in its folders inherit the group.
/// The root is changed last, so it shows whether the work was finished.
pub fn set_group(root: &Path, group: u32, permissions: u32) -> io::Result<()> {
    let change = |file: &OwnedFd, stat: &Stat| {
        if FileType::from_raw_mode(stat.st_mode) == FileType::Symlink {
            return Ok(());
        }
        chownat(file, "", None, Some(Gid::from_raw(group)), AtFlags::EMPTY_PATH)?;
        let for_folders = if is_folder(stat) { 0o2110 } else { 0 };
        chmod(path_of(file), Mode::from_raw_mode(stat.st_mode | permissions | for_folders))
    };
    let root = root.canonicalize()?;
    let top = open(&root, PATH_ONLY, Mode::empty())?;
    let top_stat = fstat(&top)?;
    walk(&root, Mounts::Skip, |step| match step {
        Step::Found(file, stat) if identity(stat) != identity(&top_stat) => change(file, stat),
        _ => Ok(()),
    })?;
    Ok(change(&top, &top_stat)?)
}

#[derive(Clone, Copy, PartialEq)]
enum Mounts {
    /// Skips every mount, except one on the root itself.
    Skip,
    Detach,
}

enum Step<'a> {
    /// Comes before a folder's contents.
    Found(&'a OwnedFd, &'a Stat),
    /// Comes after them.
    Done { folder: &'a OwnedFd, name: &'a OsStr, is_folder: bool },
}

/// A folder that the walk has gone down from.
struct Level {
    identity: (u64, u64),
    entered: OsString,
    pending: Vec<OsString>,
}

fn walk(root: &Path, mounts: Mounts, mut visit: impl FnMut(Step) -> Result<(), Errno>) -> io::Result<()> {
    let mut visit =
        |step: Step| visit(step).or_else(|error| if error == Errno::NOENT { Ok(()) } else { Err(error) });
    let (parent, name) = root.parent().zip(root.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
    let mut folder = match open(Path::new(".").join(parent), PATH_ONLY, Mode::empty()) {
        Err(Errno::NOENT) => return Ok(()),
        opened => opened?,
    };
    let (mut pending, mut levels) = (vec![name.to_owned()], Vec::<Level>::new());
    loop {
        let Some(name) = pending.pop() else {
            let Some(level) = levels.pop() else { return Ok(()) };
            folder = openat(&folder, "..", PATH_ONLY, Mode::empty())?;
            if identity(&fstat(&folder)?) != level.identity {
                return Err(io::Error::other(format!("a folder in {root:?} was moved meanwhile")));
            }
            visit(Step::Done { folder: &folder, name: &level.entered, is_folder: true })?;
            pending = level.pending;
            continue;
        };
        let may_cross = mounts == Mounts::Skip && levels.is_empty();
        let resolve = if may_cross { ResolveFlags::empty() } else { ResolveFlags::NO_XDEV };
        let file = match openat2(&folder, &name, PATH_ONLY | OFlags::NOFOLLOW, Mode::empty(), resolve) {
            Err(Errno::XDEV) if mounts == Mounts::Detach => {
                mounts::detach(&path_of(&folder).join(&name))?;
                pending.push(name);
                continue;
            }
            Err(Errno::NOENT | Errno::XDEV) => continue,
            opened => opened?,
        };
        let stat = fstat(&file)?;
        visit(Step::Found(&file, &stat))?;
        if is_folder(&stat) {
            let pending = mem::replace(&mut pending, names_in(&file)?);
            levels.push(Level { identity: identity(&fstat(&folder)?), entered: name, pending });
            folder = file;
        } else {
            visit(Step::Done { folder: &folder, name: &name, is_folder: false })?;
        }
    }
}

fn names_in(folder: impl AsFd) -> io::Result<Vec<OsString>> {
    fs::read_dir(path_of(folder))?.map(|entry| Ok(entry?.file_name())).collect()
}

fn is_folder(stat: &Stat) -> bool {
    FileType::from_raw_mode(stat.st_mode) == FileType::Directory
}

fn identity(stat: &Stat) -> (u64, u64) {
    (stat.st_dev, stat.st_ino)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{MetadataExt, symlink};

    use rustix::{fs::mkdirat, process::getegid};

    use super::*;

    #[test]
    fn no_work_on_a_tree_follows_a_link_out_of_it() {
        let scratch = tempfile::tempdir().unwrap();
        let [root, outside] = ["root", "outside"].map(|name| scratch.path().join(name));
        for folder in [&root.join("inner"), &outside] {
            fs::create_dir_all(folder).unwrap();
            fs::write(folder.join("file"), [1; 100_000]).unwrap();
            chmod(folder.join("file"), Mode::RUSR).unwrap();
        }
        fs::hard_link(root.join("inner/file"), root.join("again")).unwrap();
        symlink(&outside, root.join("link")).unwrap();
        let mode = |path: &Path| path.metadata().unwrap().mode() & 0o7777;

        let size = measure(&root).unwrap();
        assert!(size.files == 4 && size.bytes < 200_000, "{size:?}");
        set_group(&root, getegid().as_raw(), 0o660).unwrap();
        assert_eq!([mode(&root) & 0o2770, mode(&root.join("inner/file"))], [0o2770, 0o660]);
        chmod(root.join("inner"), Mode::empty()).unwrap();
        remove_tree(&root).unwrap();
        assert!(!root.exists());
        assert_eq!(mode(&outside.join("file")), 0o400);
        remove_tree(&root.join("absent")).unwrap();
    }

    #[test]
    fn a_tree_may_be_deeper_than_a_path_is_long() {
        let root = tempfile::tempdir().unwrap();
        let mut folder = open(root.path(), PATH_ONLY, Mode::empty()).unwrap();
        for _ in 0..3000 {
            mkdirat(&folder, "deep", Mode::RWXU).unwrap();
            folder = openat(&folder, "deep", PATH_ONLY, Mode::empty()).unwrap();
        }
        assert_eq!(measure(root.path()).unwrap().files, 3001);
        remove_tree(root.path()).unwrap();
        assert!(!root.path().exists());
    }
}
