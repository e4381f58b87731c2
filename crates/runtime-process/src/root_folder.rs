//! A container's working folder, which stands in for its file system: `/data` there is `./data`.

use std::{
    fs,
    io::{self, ErrorKind},
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use flyball_files as files;
use flyball_runtime::{ContainerSpec, Failure, Mount};
use itertools::Itertools;

pub struct RootFolder {
    pub root: PathBuf,
    /// Each mount's path under the root, and what it links to.
    links: Vec<(PathBuf, PathBuf)>,
    working_folder: WorkingFolder,
    message_file: Option<PathBuf>,
}

enum WorkingFolder {
    Within(PathBuf),
    OnHost(PathBuf),
}

impl RootFolder {
    pub fn plan(root: PathBuf, container: &ContainerSpec) -> Result<Self, Failure> {
        let link = |mount: &Mount| match within(&mount.target) {
            Some(path) => Ok((path, mount.source.clone())),
            None => Err(Failure::needs_cri(format_args!("the mount at {:?}", mount.target))),
        };
        let mut links: Vec<_> = container.mounts.iter().map(link).try_collect()?;
        links.sort();
        // The inner link would have to be written into the outer volume, for all its users to see.
        if let Some(((outer, _), (inner, _))) =
            links.iter().tuple_windows().find(|(a, b)| b.0.starts_with(&a.0))
        {
            let (inner, outer) = (inner.display(), outer.display());
            return Err(Failure::needs_cri(format_args!(
                "the mount at /{inner}, inside the one at /{outer},"
            )));
        }
        let asked = Path::new(&container.working_dir);
        let path = within(&container.working_dir).unwrap_or_default();
        let is_mounted = links.iter().any(|(link, _)| path.starts_with(link) || link.starts_with(&path));
        let working_folder = if asked.is_absolute() && !is_mounted && asked.is_dir() {
            WorkingFolder::OnHost(asked.into())
        } else {
            WorkingFolder::Within(path)
        };
        Ok(Self { root, links, working_folder, message_file: within(&container.termination_message_path) })
    }

    pub fn build(&self) -> io::Result<()> {
        fs::create_dir_all(&self.root)?;
        for (path, source) in &self.links {
            files::make_within(&self.root, path.parent().unwrap_or(path))?;
            let link = self.root.join(path);
            files::remove_tree(&link)?;
            symlink(source, link)?;
        }
        if let WorkingFolder::Within(path) = &self.working_folder {
            fs::create_dir_all(self.root.join(path))?;
        }
        // A message file in a volume is the user's own.
        if let Some(file) = &self.message_file
            && files::make_within(&self.root, file.parent().unwrap_or(file)).is_ok()
            && !self.root.join(file).is_symlink()
        {
            files::ignore_error(ErrorKind::NotFound, fs::remove_file(self.root.join(file)))?;
        }
        Ok(())
    }

    pub fn working_folder(&self) -> PathBuf {
        match &self.working_folder {
            WorkingFolder::Within(path) => self.root.join(path),
            WorkingFolder::OnHost(folder) => folder.clone(),
        }
    }

    pub fn message_file(&self) -> Option<PathBuf> {
        self.message_file.as_ref().map(|file| self.root.join(file))
    }
}

/// Where a path of the container is, below the root.
fn within(path: &str) -> Option<PathBuf> {
    files::relative_path(path.trim_start_matches('/')).ok()
}
