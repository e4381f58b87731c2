//! The files of a projected volume, replaced all at once.
//!
//! Each version is a hidden folder. The link `..data` names the current one, and every visible entry
//! is a link through `..data`: the layout that programs watch for on Kubernetes. Only a mount point and the
//! folders above it are no links, because a mount would go with the version that it was made in.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, Permissions},
    io::{self, ErrorKind},
    os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink},
    path::{Path, PathBuf},
};

use flyball_files as files;

const CURRENT: &str = "..data";
const DEFAULT_MODE: u32 = 0o644;
const GROUP_MODE: u32 = 0o440;

#[derive(Default, Hash)]
pub struct Payload {
    /// Each with its mode.
    files: BTreeMap<PathBuf, (Vec<u8>, u32)>,
    /// May read every file.
    group: Option<u32>,
}

impl Payload {
    pub fn for_group(group: Option<u32>) -> Self {
        Self { group, ..Self::default() }
    }

    pub fn add(&mut self, path: &str, content: impl Into<Vec<u8>>, mode: Option<u32>) -> io::Result<()> {
        let relative_path = files::relative_path(path)?;
        if relative_path.as_os_str().as_encoded_bytes().starts_with(b"..") {
            return Err(io::Error::other(format!("the path {path:?} begins with \"..\", which is reserved")));
        }
        let for_group = if self.group.is_some() { GROUP_MODE } else { 0 };
        self.files.insert(relative_path, (content.into(), mode.unwrap_or(DEFAULT_MODE) & 0o777 | for_group));
        Ok(())
    }

    pub fn is_written(volume: &Path) -> bool {
        volume.join(CURRENT).exists()
    }

    /// Takes over those files at the top of the volume's current version that this one lacks.
    pub fn inherit(&mut self, volume: &Path) -> io::Result<()> {
        for file in files::entries(&volume.join(CURRENT))?.iter().filter(|file| file.is_file()) {
            let old = (fs::read(file)?, file.metadata()?.permissions().mode() & 0o777);
            self.files.entry(PathBuf::from(file.file_name().unwrap_or_default())).or_insert(old);
        }
        Ok(())
    }

    /// Leaves the mount points alone, whether or not they are there yet. They hide the files of their paths.
    pub fn write(&self, volume: &Path, mount_points: &BTreeSet<PathBuf>) -> io::Result<()> {
        fs::create_dir_all(volume)?;
        // A program that watches the volume is not woken for nothing.
        let current = fs::read_link(volume.join(CURRENT)).ok().filter(|name| self.is_in(&volume.join(name)));
        let version = current.map_or_else(|| self.add_version(volume), Ok)?;

        let folders = folders_above(mount_points);
        folders.iter().skip(1).try_for_each(|folder| make_folder(&volume.join(folder)))?;
        let links = self
            .files
            .keys()
            .filter_map(|file| file.ancestors().take_while(|it| !folders.contains(it)).last());
        let links: BTreeSet<_> = links.filter(|link| !mount_points.contains(*link)).collect();
        for link in &links {
            let (place, top) = (volume.join(link), PathBuf::from_iter(link.iter().skip(1).map(|_| "..")));
            if !place.is_symlink() {
                files::remove_tree(&place)?;
                symlink(top.join(CURRENT).join(link), place)?;
            }
        }

        let is_wanted = |path: &Path| {
            [version.as_path(), Path::new(CURRENT)].contains(&path)
                || links.contains(path)
                || folders.contains(path)
                || mount_points.contains(path)
        };
        for folder in &folders {
            for entry in files::entries(&volume.join(folder))? {
                if !entry.strip_prefix(volume).is_ok_and(is_wanted) {
                    files::remove_tree(&entry)?;
                }
            }
        }
        Ok(())
    }

    /// Makes it the current one, and returns its name.
    fn add_version(&self, volume: &Path) -> io::Result<PathBuf> {
        let version = tempfile::Builder::new().prefix("..").tempdir_in(volume)?;
        self.folders().into_iter().try_for_each(|folder| make_folder(&version.path().join(folder)))?;
        for (path, (content, mode)) in &self.files {
            let file = version.path().join(path);
            fs::write(&file, content)?;
            fs::set_permissions(&file, Permissions::from_mode(*mode))?;
        }
        if let Some(group) = self.group {
            files::set_group(version.path(), group, GROUP_MODE)?;
        }
        let version = version.keep();
        let (name, staged) = (version.file_name().unwrap_or_default(), version.with_added_extension("link"));
        symlink(name, &staged)?;
        fs::rename(&staged, volume.join(CURRENT))?;
        Ok(name.into())
    }

    fn is_in(&self, version: &Path) -> bool {
        let count = self.files.len() + self.folders().len();
        files::measure(version).is_ok_and(|size| size.files == count as u64)
            && self
                .files
                .iter()
                .all(|(path, (content, _))| fs::read(version.join(path)).is_ok_and(|it| it == *content))
    }

    /// The top one too.
    fn folders(&self) -> BTreeSet<&Path> {
        folders_above(self.files.keys())
    }
}

/// Copies a file or folder of a volume as it is now, for a subPath. Returns false, and makes an empty folder, if
/// the volume has no such thing.
pub fn copy_sub_path(part: &Path, to: &Path) -> io::Result<bool> {
    let found = match part.metadata() {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            return make_folder(to).map(|()| false);
        }
        found => found?,
    };
    if found.is_dir() {
        make_folder(to)?;
        for entry in files::entries(part)? {
            copy_sub_path(&entry, &to.join(entry.file_name().unwrap_or_default()))?;
        }
    } else {
        fs::copy(part, to)?;
    }
    chown(to, None, Some(found.gid()))?;
    fs::set_permissions(to, found.permissions())?;
    Ok(true)
}

fn folders_above<'a>(paths: impl IntoIterator<Item = &'a PathBuf>) -> BTreeSet<&'a Path> {
    paths.into_iter().flat_map(|path| path.ancestors().skip(1)).chain([Path::new("")]).collect()
}

/// The agent's umask has no say in its mode.
fn make_folder(folder: &Path) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    fs::set_permissions(folder, Permissions::from_mode(0o755))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_version_replaces_the_old_one_whole() {
        let volume = tempfile::tempdir().unwrap();
        for files in
            [[("a", "1"), ("deep/b", "2")], [("deep/c", "3"), ("a", "4")], [("a/now", "5"), ("d", "6")]]
        {
            let mut payload = Payload::default();
            files.iter().for_each(|(path, content)| payload.add(path, *content, Some(0o4400)).unwrap());
            let [first, again] = [(); 2].map(|()| {
                payload.write(volume.path(), &BTreeSet::new()).unwrap();
                fs::read_link(volume.path().join(CURRENT)).unwrap()
            });
            assert_eq!(first, again);
            for (path, content) in files {
                assert_eq!(fs::read_to_string(volume.path().join(path)).unwrap(), content);
                assert_eq!(volume.path().join(path).metadata().unwrap().permissions().mode() & 0o7777, 0o400);
            }
            // Two visible entries, the link and one version.
            assert_eq!(files::entries(volume.path()).unwrap().len(), 4);
        }
    }

    #[test]
    fn a_version_inherits_only_what_it_lacks() {
        let volume = tempfile::tempdir().unwrap();
        for (paths, content) in [(vec!["token", "namespace"], "old"), (vec!["namespace"], "new")] {
            let mut payload = Payload::default();
            paths.iter().for_each(|path| payload.add(path, content, None).unwrap());
            payload.inherit(volume.path()).unwrap();
            payload.write(volume.path(), &BTreeSet::new()).unwrap();
        }
        let read = |path: &str| fs::read_to_string(volume.path().join(path)).unwrap();
        assert_eq!([read("token"), read("namespace")], ["old", "new"]);
    }

    fn write(volume: &Path, paths: &[&str], content: &str, mount_points: &[&str]) {
        let mut payload = Payload::default();
        paths.iter().for_each(|path| payload.add(path, content, Some(0o440)).unwrap());
        payload.write(volume, &mount_points.iter().map(PathBuf::from).collect()).unwrap();
    }

    #[test]
    fn mount_points_stay_while_the_files_around_them_change() {
        let scratch = tempfile::tempdir().unwrap();
        let (volume, points) = (scratch.path(), ["more", "hidden", "deep/er/more"]);
        write(volume, &["top", "hidden", "deep/old", "deep/er/file"], "1", &points);
        points.iter().for_each(|point| fs::create_dir(volume.join(point)).unwrap());
        let inodes = || points.map(|point| volume.join(point).symlink_metadata().unwrap().ino());
        let before = inodes();

        let paths = ["top", "deep/new/file", "deep/er/file"];
        write(volume, &[&paths[..], &["hidden", "more/hidden"]].concat(), "2", &points);
        assert_eq!(inodes(), before);
        assert_eq!(paths.map(|path| fs::read_to_string(volume.join(path)).unwrap()), ["2"; 3]);
        assert!(!volume.join("deep/old").is_symlink());
    }

    #[test]
    fn a_key_takes_the_place_of_a_stray_folder() {
        let volume = tempfile::tempdir().unwrap();
        fs::create_dir(volume.path().join("key")).unwrap();
        write(volume.path(), &["key"], "1", &[]);
        assert_eq!(fs::read_to_string(volume.path().join("key")).unwrap(), "1");
    }

    #[test]
    fn a_copied_sub_path_outlasts_its_version() {
        let scratch = tempfile::tempdir().unwrap();
        let at = |path: &str| scratch.path().join(path);
        write(&at("volume"), &["tls/deep/key"], "1", &[]);
        for (part, copy, is_found) in [
            ("tls", "folder", true),
            ("tls/deep/key", "file", true),
            ("absent", "empty", false),
            ("tls/deep/key/more", "void", false),
        ] {
            assert_eq!(copy_sub_path(&at("volume").join(part), &at(copy)).unwrap(), is_found, "{part}");
        }
        write(&at("volume"), &["tls/deep/key"], "2", &[]);
        for file in ["folder/deep/key", "file"].map(at) {
            assert_eq!(fs::read_to_string(&file).unwrap(), "1");
            assert_eq!(file.metadata().unwrap().mode() & 0o777, 0o440);
        }
        assert!(at("empty").is_dir() && !at("volume/absent").exists());
    }

    #[test]
    fn no_path_leaves_the_volume_or_meddles_with_its_versions() {
        for path in ["../x", "/x", "a/../../x", "..data", "./..data/x", ""] {
            assert!(Payload::default().add(path, "", None).is_err(), "{path}");
        }
    }
}
