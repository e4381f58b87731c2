//! Reads the manifests that `-f` names: files, folders and standard input.

use std::{
    fs,
    io::{self, Read},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use flyball_manifests::Manifest;
use itertools::Itertools;

use crate::terminal;

const EXTENSIONS: [&str; 3] = ["yaml", "yml", "json"];
/// Stops a device or an endless pipe from filling the memory.
const MAX_FILE_BYTES: u64 = 256 << 20;

#[derive(clap::Args)]
pub struct FileArgs {
    /// A YAML or JSON file, a folder of them, or - for standard input; may be repeated
    #[arg(short = 'f', long = "filename", value_name = "PATH")]
    pub paths: Vec<PathBuf>,

    /// Also read the folders inside a folder
    #[arg(short = 'R', long)]
    recursive: bool,
}

impl FileArgs {
    pub fn read(&self) -> Result<Vec<Manifest>> {
        let mut manifests = Vec::new();
        for path in &self.paths {
            self.read_path(path, &mut manifests)?;
        }
        let names = self.paths.iter().map(|path| describe(path));
        ensure!(!manifests.is_empty(), "there are no objects in {}", names.format(", "));
        Ok(manifests)
    }

    fn read_path(&self, path: &Path, manifests: &mut Vec<Manifest>) -> Result<()> {
        let unreadable = || format!("cannot read {}", describe(path));
        if path == "-" || !path.is_dir() {
            let (bytes, mut warnings) = (read_bytes(path).with_context(unreadable)?, Vec::new());
            let parsed = Manifest::parse(&describe(path), &bytes, &mut warnings);
            warnings.iter().for_each(terminal::warn);
            return parsed.map(|parsed| manifests.extend(parsed));
        }
        let entries: Vec<_> = fs::read_dir(path).and_then(Iterator::collect).with_context(unreadable)?;
        for entry in entries.iter().sorted_by_cached_key(|entry| entry.file_name()) {
            let path = entry.path();
            // Links to folders are left alone, since they can form a loop.
            let is_folder = entry.file_type().with_context(unreadable)?.is_dir();
            if (is_folder && self.recursive) || is_manifest_file(&path) {
                self.read_path(&path, manifests)?;
            }
        }
        Ok(())
    }
}

fn is_manifest_file(path: &Path) -> bool {
    let extension = path.extension().unwrap_or_default();
    EXTENSIONS.iter().any(|known| extension.eq_ignore_ascii_case(known)) && !path.is_dir()
}

fn describe(path: &Path) -> String {
    if path == "-" { "standard input".into() } else { path.display().to_string() }
}

fn read_bytes(path: &Path) -> Result<Vec<u8>> {
    let source: Box<dyn Read> =
        if path == "-" { Box::new(io::stdin()) } else { Box::new(fs::File::open(path)?) };
    let mut bytes = Vec::new();
    let length = source.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(length as u64 <= MAX_FILE_BYTES, "it is larger than {} MiB", MAX_FILE_BYTES >> 20);
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_gives_its_manifests_in_order_of_name() {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("inner")).unwrap();
        std::os::unix::fs::symlink(folder.path(), folder.path().join("inner/loop.yaml")).unwrap();
        for name in ["b.YML", "a.json", "inner/c.yaml", "notes.txt"] {
            let manifest = format!("{{apiVersion: v1, kind: Pod, metadata: {{name: {name}}}}}");
            fs::write(folder.path().join(name), manifest).unwrap();
        }
        for (recursive, expected) in [(false, "a.json b.YML"), (true, "a.json b.YML inner/c.yaml")] {
            let manifests = FileArgs { paths: vec![folder.path().into()], recursive }.read().unwrap();
            assert_eq!(manifests.iter().map(Manifest::name).join(" "), expected);
        }
    }
}
