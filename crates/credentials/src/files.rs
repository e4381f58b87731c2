//! Files that only their owner can read, and that appear whole or not at all.

use std::{
    fs::{self, DirBuilder, File},
    io::{self, ErrorKind, Write},
    os::unix::fs::DirBuilderExt,
    path::{self, Path, PathBuf},
};

use tempfile::NamedTempFile;

#[derive(Debug, thiserror::Error)]
#[error("cannot {verb} {path:?}")]
pub struct FileError {
    verb: &'static str,
    path: PathBuf,
    #[source]
    cause: io::Error,
}

/// A file that is written under a temporary name. Dropping it leaves nothing behind.
pub struct AtomicFile {
    scratch: NamedTempFile,
    target: PathBuf,
}

impl AtomicFile {
    pub fn new(target: &Path) -> Result<Self, FileError> {
        let folder = folder_of(target).map_err(failed("write", target))?;
        create_folder(&folder)?;
        let scratch = NamedTempFile::new_in(folder).map_err(failed("write", target))?;
        Ok(Self { scratch, target: target.into() })
    }

    pub fn append(&mut self, bytes: &[u8]) -> Result<(), FileError> {
        self.scratch.write_all(bytes).map_err(failed("write", &self.target))
    }

    /// Returns once the file is on disk, in place of any other.
    pub fn replace(self) -> Result<(), FileError> {
        self.persist(|scratch, target| Ok(scratch.persist(target)?))
    }

    /// As [`AtomicFile::replace`], but fails if the file exists.
    pub fn create(self) -> Result<(), FileError> {
        self.persist(|scratch, target| Ok(scratch.persist_noclobber(target)?))
    }

    fn persist(self, rename: fn(NamedTempFile, &Path) -> io::Result<File>) -> Result<(), FileError> {
        let Self { scratch, target } = self;
        let synced = scratch.as_file().sync_all();
        let renamed = synced.and_then(|()| rename(scratch, &target));
        renamed.and_then(|_| File::open(folder_of(&target)?)?.sync_all()).map_err(failed("write", &target))
    }

    fn with_text(target: &Path, text: &str) -> Result<Self, FileError> {
        let mut draft = Self::new(target)?;
        draft.append(text.as_bytes())?;
        Ok(draft)
    }
}

pub fn create_folder(folder: &Path) -> Result<(), FileError> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder).map_err(failed("create the folder", folder))
}

pub fn read(file: &Path) -> Result<String, FileError> {
    fs::read_to_string(file).map_err(failed("read", file))
}

/// `None` if there is no such file.
pub fn find(file: &Path) -> Result<Option<String>, FileError> {
    match read(file) {
        Err(error) if error.cause.kind() == ErrorKind::NotFound => Ok(None),
        text => text.map(Some),
    }
}

/// Of several processes that find `file` missing, one writes it and all read the same text.
pub fn read_or_create<E: From<FileError>>(
    file: &Path,
    make: impl FnOnce() -> Result<String, E>,
) -> Result<String, E> {
    if let Some(text) = find(file)? {
        return Ok(text);
    }
    match AtomicFile::with_text(file, &make()?)?.create() {
        Err(error) if error.cause.kind() != ErrorKind::AlreadyExists => Err(error.into()),
        _ => Ok(read(file)?),
    }
}

/// Returns once the text is on disk.
pub fn replace(file: &Path, text: &str) -> Result<(), FileError> {
    AtomicFile::with_text(file, text)?.replace()
}

/// For what can be made again, so it does not wait for the disk.
pub fn refresh(file: &Path, text: &str) -> Result<(), FileError> {
    let renamed = AtomicFile::with_text(file, text)?.scratch.persist(file);
    renamed.map(drop).map_err(|failure| failed("write", file)(failure.error))
}

fn folder_of(file: &Path) -> io::Result<PathBuf> {
    Ok(path::absolute(file)?.with_file_name(""))
}

fn failed(verb: &'static str, path: &Path) -> impl FnOnce(io::Error) -> FileError {
    move |cause| FileError { verb, path: path.into(), cause }
}
