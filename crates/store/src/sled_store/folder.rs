//! The data folder: who may use it, which format it has, and what an interrupted start leaves in it.
//!
//! | Entry | Meaning |
//! |---|---|
//! | `format` | The format's number, in decimal |
//! | `format.new` | Stands in its place until the first start is complete |
//! | `sled/` | The database |
//! | `sled.new/` | Its replacement, while a compaction writes that |
//! | `sled.old/` | The database that was replaced, until it is removed. The replacement is whole by then |
//! | `journal/` | The commits that came after the database was written |
//! | `journaled` | A revision from the journal's newest file, as 8 big-endian bytes. Absent or empty until the first commit |
//! | `restoring` | A restore is unfinished. Holds the revision that it gives the store |
//!
//! Only a restore removes the last copy of an acknowledged commit.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use super::damaged;
use crate::{OpenError, Revision};

/// The version of this layout and of the records in the database.
const FORMAT: u32 = 3;
/// Its journal never skips a revision, and it has no `journaled`. So such a folder only needs a new label.
const FORMAT_WITHOUT_SKIPS: u32 = 2;

const FORMAT_FILE: &str = "format";
const UNFINISHED_FORMAT_FILE: &str = "format.new";
const JOURNALED_FILE: &str = "journaled";
const RESTORE_FILE: &str = "restoring";
const REPLACEMENT: &str = "sled.new";
const REPLACED: &str = "sled.old";
const PRIVATE: u32 = 0o700;

/// A process that was just killed keeps its locks until the kernel has taken it apart.
const LOCK_TIMEOUT: Duration = Duration::from_secs(3);
const LOCK_RETRY_INTERVAL: Duration = Duration::from_millis(5);

/// A data folder that only this process may use, until it is dropped.
pub struct Folder {
    path: PathBuf,
    handle: File,
    /// Whether it was found without a database.
    is_new: bool,
}

impl Folder {
    /// Locks the folder and leaves it fit for sled to open.
    pub fn claim(path: &Path) -> Result<Self, OpenError> {
        let failed = |cause| OpenError::from_io(path, cause);
        let handle = create_and_lock(path).map_err(failed)?;
        if path.join(RESTORE_FILE).try_exists().map_err(failed)? {
            return Err(OpenError::UnfinishedRestore { place: format!("the data folder {path:?}") });
        }
        let is_new = match read_format(path).map_err(failed)? {
            None => true,
            Some(FORMAT) => false,
            Some(FORMAT_WITHOUT_SKIPS) => relabel(path).map(|()| false).map_err(failed)?,
            Some(found) => {
                return Err(OpenError::OtherFormat { folder: path.to_owned(), found, expected: FORMAT });
            }
        };
        let folder = Self { path: path.to_owned(), handle, is_new };
        if is_new { folder.begin_creation() } else { folder.prepare_recovery() }.map_err(failed)?;
        Ok(folder)
    }

    /// Locks and empties the folder for a restore. Returns `revision`, or that of an interrupted restore if
    /// it is higher, since the database that it had to exceed is gone.
    pub fn clear(path: &Path, revision: Revision) -> io::Result<(Self, Revision)> {
        let folder = Self { path: path.to_owned(), handle: create_and_lock(path)?, is_new: true };
        let marker = path.join(RESTORE_FILE);
        let earlier = fs::read_to_string(&marker).ok().and_then(|text| text.parse().ok());
        let revision = revision.max(earlier.unwrap_or_default());
        fs::write(&marker, revision.to_string())?;
        sync(&marker)?;
        folder.handle.sync_all()?;
        for part in [path.join(REPLACEMENT), path.join(REPLACED), folder.sled(), folder.journal()] {
            remove_if_there(&part)?;
        }
        fs::write(path.join(JOURNALED_FILE), "")?;
        sync(&path.join(JOURNALED_FILE))?;
        folder.begin_creation()?;
        Ok((folder, revision))
    }

    pub fn finish_restore(&self) -> io::Result<()> {
        fs::remove_file(self.path.join(RESTORE_FILE))?;
        self.handle.sync_all()
    }

    /// Whether there is no database yet.
    pub fn is_new(&self) -> bool {
        self.is_new
    }

    pub fn sled(&self) -> PathBuf {
        self.path.join("sled")
    }

    pub fn journal(&self) -> PathBuf {
        self.path.join("journal")
    }

    /// The revision that the journal must reach.
    pub fn journaled(&self) -> io::Result<Revision> {
        match fs::read(self.path.join(JOURNALED_FILE)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(0),
            // A crash can leave the file empty.
            bytes => Ok(bytes?.try_into().map_or(0, Revision::from_be_bytes)),
        }
    }

    /// The bytes change in place and lie within a sector, so they cannot tear.
    pub fn note_journaled(&self, revision: Revision) -> io::Result<()> {
        let file =
            File::options().write(true).create(true).truncate(false).open(self.path.join(JOURNALED_FILE))?;
        let is_new = file.metadata()?.len() == 0;
        file.write_all_at(&revision.to_be_bytes(), 0)?;
        file.sync_data()?;
        if is_new { self.handle.sync_all() } else { Ok(()) }
    }

    /// Returns the empty directory for a database that is to replace the one in use.
    pub fn create_replacement(&self) -> io::Result<PathBuf> {
        let replacement = self.path.join(REPLACEMENT);
        self.clean_up_replacement()?;
        fs::create_dir(&replacement)?;
        self.handle.sync_all()?;
        Ok(replacement)
    }

    /// Not every file system can exchange two names at once, so a crash may come between these two steps.
    pub fn switch_to_replacement(&self) -> io::Result<()> {
        self.rename(&self.sled(), &self.path.join(REPLACED))?;
        self.rename(&self.path.join(REPLACEMENT), &self.sled())
    }

    /// Completes a switch that was begun, and removes the database that is not in use.
    pub fn clean_up_replacement(&self) -> io::Result<()> {
        let (replacement, replaced) = (self.path.join(REPLACEMENT), self.path.join(REPLACED));
        let [has_replacement, has_replaced] = [replacement.try_exists()?, replaced.try_exists()?];
        match (self.sled().try_exists()?, has_replacement, has_replaced) {
            (false, true, true) => fs::rename(&replacement, self.sled())?,
            (false, ..) | (true, false, false) => return Ok(()),
            (true, ..) => {}
        }
        // A switch may have been killed before its flush.
        self.handle.sync_all()?;
        remove_if_there(&replacement)?;
        remove_if_there(&replaced)
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)?;
        self.handle.sync_all()
    }

    /// The bytes that an unprivileged user may still write to this file system.
    pub fn available(&self) -> io::Result<u64> {
        let space = rustix::fs::fstatvfs(&self.handle)?;
        Ok(space.f_bavail.saturating_mul(space.f_frsize))
    }

    /// For a new folder, once its database has been written.
    pub fn finish_creation(&self) -> io::Result<()> {
        sync_with_ancestors(&self.path)?;
        self.rename(&self.path.join(UNFINISHED_FORMAT_FILE), &self.path.join(FORMAT_FILE))
    }

    fn begin_creation(&self) -> io::Result<()> {
        let unfinished = self.path.join(UNFINISHED_FORMAT_FILE);
        let has_data = self.sled().try_exists()? || self.journal().try_exists()?;
        if has_data && !unfinished.try_exists()? {
            return Err(damaged("it has a database but no `format` file"));
        }
        // A database that is there is from an interrupted first start, and never took a commit.
        remove_if_there(&self.sled())?;
        fs::write(&unfinished, format!("{FORMAT}\n"))?;
        sync(&unfinished)?;
        self.handle.sync_all()?;
        fs::create_dir_all(self.journal())
    }

    fn prepare_recovery(&self) -> io::Result<()> {
        if !self.journal().try_exists()? {
            return Err(damaged("`journal` is missing"));
        }
        // A rename may have been killed before its flush.
        self.handle.sync_all()?;
        self.clean_up_replacement()?;
        let log = open_log(&self.sled()).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => damaged("`sled/db` is missing"),
            _ => error,
        })?;
        // sled locks this file too, but would not wait for the last holder to let go.
        lock(&log)?;
        // After a kill, recovery would otherwise build on writes that a power cut can still undo.
        log.sync_data()?;
        // sled would take a half-written index for the newest one. The previous one is still there.
        for entry in fs::read_dir(self.sled())? {
            let path = entry?.path();
            if path.extension().is_some_and(|extension| extension == "generating") {
                fs::remove_file(path)?;
            }
        }
        log.unlock()
    }
}

/// Opens the file to which a database writes all its pages.
pub fn open_log(database: &Path) -> io::Result<File> {
    File::open(database.join("db"))
}

fn remove_if_there(folder: &Path) -> io::Result<()> {
    if folder.try_exists()? { fs::remove_dir_all(folder) } else { Ok(()) }
}

fn create_and_lock(path: &Path) -> io::Result<File> {
    DirBuilder::new().recursive(true).mode(PRIVATE).create(path)?;
    let handle = File::open(path)?;
    lock(&handle)?;
    handle.set_permissions(Permissions::from_mode(PRIVATE))?;
    Ok(handle)
}

pub fn lock(file: &File) -> io::Result<()> {
    let started = Instant::now();
    loop {
        match file.try_lock() {
            Err(TryLockError::WouldBlock) if started.elapsed() < LOCK_TIMEOUT => {
                thread::sleep(LOCK_RETRY_INTERVAL)
            }
            outcome => return Ok(outcome?),
        }
    }
}

/// One byte changes in place, which cannot tear and needs no free room.
fn relabel(folder: &Path) -> io::Result<()> {
    let file = File::options().write(true).open(folder.join(FORMAT_FILE))?;
    file.write_all_at(FORMAT.to_string().as_bytes(), 0)?;
    file.sync_data()
}

fn read_format(folder: &Path) -> io::Result<Option<u32>> {
    match fs::read_to_string(folder.join(FORMAT_FILE)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        text => text?.trim().parse().map(Some).map_err(|_| damaged("its `format` file holds no number")),
    }
}

pub fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

/// Any folder on the way to `path` may be as new as it is, unless it is unreadable or on another device.
fn sync_with_ancestors(path: &Path) -> io::Result<()> {
    let device = path.metadata()?.dev();
    for folder in path.canonicalize()?.ancestors().map_while(|folder| File::open(folder).ok()) {
        if folder.metadata()?.dev() == device {
            folder.sync_all()?;
        }
    }
    Ok(())
}
