//! JSON files that can be written on a full disk, because their space was allocated beforehand.

use std::{
    fs::{File, OpenOptions},
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
    path::Path,
};

use serde::Serialize;

/// Until it is overwritten, the file holds only spaces, which are no JSON.
pub fn reserve(path: &Path, bytes: usize) -> io::Result<()> {
    open(path)?.write_all(&vec![b' '; bytes])
}

/// Writes over the whole file in one call, and then frees the space that is left.
pub fn overwrite(path: &Path, value: &impl Serialize) -> io::Result<()> {
    let (mut file, mut json) = (open(path)?, serde_json::to_vec(value)?);
    let length = json.len();
    json.resize(length.max(file.metadata()?.len().try_into().unwrap_or(0)), b' ');
    file.write_all(&json)?;
    file.set_len(length as u64)
}

fn open(path: &Path) -> io::Result<File> {
    OpenOptions::new().write(true).create(true).truncate(false).mode(0o600).open(path)
}
