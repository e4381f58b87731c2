//! Files that only their owner can read, and that appear whole or not at all.

use std::{
    fs::{self, DirBuilder, File},
    io::{self, ErrorKind, Write},
    os::unix::fs::DirBuilderExt,
    path::{self, Path},
};

use anyhow::Context;
use tempfile::NamedTempFile;

pub fn create_folder(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

/// Of several processes that find `file` missing, one writes it and all read the same text.
pub fn read_or_create(file: &Path, make: impl FnOnce() -> anyhow::Result<String>) -> anyhow::Result<String> {
    if !file.exists() {
        create_durably(file, &make()?).with_context(|| format!("cannot write {file:?}"))?;
    }
    fs::read_to_string(file).with_context(|| format!("cannot read {file:?}"))
}

/// For what can be made again, so it does not wait for the disk.
pub fn replace(file: &Path, text: &str) -> anyhow::Result<()> {
    let write = || io::Result::Ok(draft(file, text)?.persist(file)?);
    write().map(drop).with_context(|| format!("cannot write {file:?}"))
}

fn create_durably(file: &Path, text: &str) -> io::Result<()> {
    let draft = draft(file, text)?;
    draft.as_file().sync_all()?;
    match draft.persist_noclobber(file) {
        Err(failure) if failure.error.kind() != ErrorKind::AlreadyExists => Err(failure.error),
        _ => File::open(path::absolute(file)?.with_file_name(""))?.sync_all(),
    }
}

/// A file beside `file`, with mode 0600.
fn draft(file: &Path, text: &str) -> io::Result<NamedTempFile> {
    let folder = path::absolute(file)?.with_file_name("");
    create_folder(&folder)?;
    let mut draft = NamedTempFile::new_in(folder)?;
    draft.write_all(text.as_bytes())?;
    Ok(draft)
}
