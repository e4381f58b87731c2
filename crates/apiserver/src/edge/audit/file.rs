//! The audit log's file. A thread of its own writes and rotates it, so no request waits for the disk.
//!
//! If the disk is full or far too slow, lines are lost. They are counted, and the daemon's log says so.

use std::{
    fs::{self, File, Permissions},
    io::{self, Write},
    mem,
    os::unix::fs::{OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::{Arc, Weak},
    thread,
    time::Duration,
};

use parking_lot::{Condvar, Mutex};
use tracing::error;

use crate::telemetry::AUDIT_EVENTS_LOST;

/// Several seconds of a busy server's lines.
const MAX_BACKLOG_BYTES: usize = 32 << 20;
/// How many full files are kept, as `PATH.1` (the latest) to `PATH.5`.
const ROTATED_FILES: u32 = 5;
/// How long a stopping server waits for its last lines.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);
/// How often an idle writer looks whether the log has been dropped.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
const MODE: u32 = 0o600;

#[derive(Clone)]
pub struct AuditLog(Arc<Shared>);

#[derive(Default)]
struct Shared {
    backlog: Mutex<Backlog>,
    changed: Condvar,
}

#[derive(Default)]
struct Backlog {
    lines: Vec<u8>,
    /// Lines that did not fit since the writer last looked.
    overflow: u64,
    is_writing: bool,
}

impl AuditLog {
    /// Appends to `path`, which is rotated before it exceeds `max_bytes`.
    pub fn open(path: &Path, max_bytes: u64) -> io::Result<Self> {
        let file = RotatingFile::open(path, max_bytes)?;
        let log = Self(Arc::default());
        let shared = Arc::downgrade(&log.0);
        thread::Builder::new().name("audit-log".into()).spawn(move || keep_writing(&shared, file))?;
        Ok(log)
    }

    /// `line` has no line break.
    pub(super) fn append(&self, line: &[u8]) {
        let mut backlog = self.0.backlog.lock();
        if backlog.lines.len() < MAX_BACKLOG_BYTES {
            backlog.lines.extend_from_slice(line);
            backlog.lines.push(b'\n');
        } else {
            backlog.overflow += 1;
            AUDIT_EVENTS_LOST.inc();
        }
        drop(backlog);
        self.0.changed.notify_all();
    }

    /// Blocks until what has been appended is in the file. Returns false if that takes too long.
    pub fn flush(&self) -> bool {
        let is_busy = |backlog: &mut Backlog| backlog.is_writing || !backlog.lines.is_empty();
        !self.0.changed.wait_while_for(&mut self.0.backlog.lock(), is_busy, FLUSH_TIMEOUT).timed_out()
    }
}

fn keep_writing(shared: &Weak<Shared>, mut file: RotatingFile) {
    let mut is_failing = false;
    while let Some(shared) = shared.upgrade() {
        let Backlog { lines, overflow, .. } = {
            let mut backlog = shared.backlog.lock();
            shared.changed.wait_while_for(&mut backlog, |backlog| backlog.lines.is_empty(), IDLE_TIMEOUT);
            mem::replace(&mut *backlog, Backlog { is_writing: true, ..Backlog::default() })
        };
        if overflow > 0 {
            error!(lost = overflow, "the audit log's disk is too slow");
        }
        let mut unwritten = &lines[..];
        let outcome = file.write(&mut unwritten);
        AUDIT_EVENTS_LOST.inc_by(unwritten.iter().filter(|&&byte| byte == b'\n').count() as u64);
        if let (Err(error), false) = (&outcome, is_failing) {
            error!(%error, path = %file.path.display(), "cannot write the audit log");
        }
        is_failing = outcome.is_err();
        shared.backlog.lock().is_writing = false;
        shared.changed.notify_all();
    }
}

struct RotatingFile {
    file: File,
    path: PathBuf,
    max_bytes: u64,
}

impl RotatingFile {
    fn open(path: &Path, max_bytes: u64) -> io::Result<Self> {
        let file = open(path)?;
        // Rotation must rename the file, and not a link to it, such as `/dev/stdout`. A pipe has no real path.
        Ok(Self { file, path: path.canonicalize().unwrap_or_else(|_| path.to_owned()), max_bytes })
    }

    /// Advances `lines` past those that it has written. No line is split, between files or by a failure.
    fn write(&mut self, lines: &mut &[u8]) -> io::Result<()> {
        while !lines.is_empty() {
            // A pipe or a terminal has no length, so it is never rotated.
            let length = self.file.metadata()?.len();
            let room = usize::try_from(self.max_bytes.saturating_sub(length)).unwrap_or(usize::MAX);
            let is_end = |&byte: &u8| byte == b'\n';
            let last = match lines[..room.min(lines.len())].iter().rposition(is_end) {
                Some(last) => last,
                None if length == 0 => lines.iter().position(is_end).unwrap_or(lines.len() - 1),
                None => {
                    self.rotate()?;
                    continue;
                }
            };
            self.file.write_all(&lines[..=last]).inspect_err(|_| drop(self.file.set_len(length)))?;
            *lines = &lines[last + 1..];
        }
        Ok(())
    }

    fn rotate(&mut self) -> io::Result<()> {
        let name = |age: u32| {
            if age == 0 { self.path.clone() } else { self.path.with_added_extension(age.to_string()) }
        };
        // Only as far as the first free name, so that trying again after a failure pushes no more files out.
        let free = (0..ROTATED_FILES).find(|&age| !name(age).exists()).unwrap_or(ROTATED_FILES);
        for age in (0..free).rev() {
            fs::rename(name(age), name(age + 1))?;
        }
        self.file = open(&self.path)?;
        Ok(())
    }
}

fn open(path: &Path) -> io::Result<File> {
    let file = File::options().append(true).create(true).mode(MODE).open(path)?;
    if file.metadata()?.is_file() {
        file.set_permissions(Permissions::from_mode(MODE))?;
    }
    Ok(file)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_latest_lines_are_kept_whole_and_in_order_in_private_files() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("audit.log");
        fs::write(&path, "").unwrap();
        let mut file = RotatingFile::open(&path, 10).unwrap();
        let lines: String = (100..120).map(|number| format!("{number}\n")).collect();
        file.write(&mut lines.as_bytes()).unwrap();
        file.write(&mut &b"a line that is longer than a file\n"[..]).unwrap();

        let read = |suffix| {
            let path = folder.path().join(format!("audit.log{suffix}"));
            assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, MODE);
            fs::read_to_string(path).unwrap()
        };
        assert_eq!([".5", ".4", ".3", ".2", ".1"].map(read).concat(), lines[lines.len() / 2..]);
        assert_eq!(read(""), "a line that is longer than a file\n");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 6);
    }

    #[test]
    fn rotation_keeps_a_link_and_resumes_without_losing_a_file() {
        let folder = tempfile::tempdir().unwrap();
        let at = |name: &str| folder.path().join(name);
        std::os::unix::fs::symlink(at("log"), at("link")).unwrap();
        let mut file = RotatingFile::open(&at("link"), 2).unwrap();
        file.write(&mut &b"a\n"[..]).unwrap();
        // What a rotation leaves if it cannot open the new file.
        fs::rename(at("log"), at("log.1")).unwrap();
        file.write(&mut &b"b\nc\n"[..]).unwrap();

        let read = |name| fs::read_to_string(at(name)).unwrap();
        assert_eq!(["log.2", "log.1", "log", "link"].map(read).concat(), "a\nb\nc\nc\n");
    }
}
