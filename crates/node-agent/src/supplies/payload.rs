//! The files of a volume that the agent fills, replaced all at once.
//!
//! Each version is a hidden folder. The link `..data` names the current one, and every visible entry
//! is a link through `..data`: the layout that programs watch for on Kubernetes.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, Permissions},
    io::{self, ErrorKind},
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
};

use crate::files;

const CURRENT: &str = "..data";
const DEFAULT_MODE: u32 = 0o644;

#[derive(Default, Hash)]
pub struct Payload(BTreeMap<PathBuf, (Vec<u8>, u32)>);

impl Payload {
    pub fn add(&mut self, path: &str, content: impl Into<Vec<u8>>, mode: Option<u32>) -> io::Result<()> {
        let confined = files::confined(path)?;
        if confined.as_os_str().as_encoded_bytes().starts_with(b"..") {
            return Err(io::Error::other(format!("the path {path:?} begins with \"..\", which is reserved")));
        }
        self.0.insert(confined, (content.into(), mode.unwrap_or(DEFAULT_MODE) & 0o777));
        Ok(())
    }

    pub fn write(&self, volume: &Path) -> io::Result<()> {
        fs::create_dir_all(volume)?;
        let version = tempfile::Builder::new()
            .prefix("..")
            .permissions(Permissions::from_mode(0o755))
            .tempdir_in(volume)?;
        for (path, (content, mode)) in &self.0 {
            let file = version.path().join(path);
            fs::create_dir_all(file.parent().unwrap_or(volume))?;
            fs::write(&file, content)?;
            fs::set_permissions(&file, Permissions::from_mode(*mode))?;
        }
        let version = version.keep();
        let (name, staged) = (version.file_name().unwrap_or_default(), version.with_added_extension("link"));
        symlink(name, &staged)?;
        fs::rename(&staged, volume.join(CURRENT))?;

        let visible: BTreeSet<_> = self.0.keys().filter_map(|path| path.iter().next()).collect();
        for entry in &visible {
            files::unless(
                ErrorKind::AlreadyExists,
                symlink(Path::new(CURRENT).join(entry), volume.join(entry)),
            )?;
        }
        for entry in files::entries(volume)? {
            if entry
                .file_name()
                .is_some_and(|found| found != name && found != CURRENT && !visible.contains(found))
            {
                fs::remove_file(&entry).or_else(|_| files::remove_tree(&entry))?;
            }
        }
        Ok(())
    }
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
            payload.write(volume.path()).unwrap();
            for (path, content) in files {
                assert_eq!(fs::read_to_string(volume.path().join(path)).unwrap(), content);
                assert_eq!(volume.path().join(path).metadata().unwrap().permissions().mode() & 0o7777, 0o400);
            }
            // Two visible entries, the link and one version.
            assert_eq!(files::entries(volume.path()).unwrap().len(), 4);
        }
    }

    #[test]
    fn no_path_leaves_the_volume_or_meddles_with_its_versions() {
        for path in ["../x", "/x", "a/../../x", "..data", "./..data/x", ""] {
            assert!(Payload::default().add(path, "", None).is_err(), "{path}");
        }
    }
}
