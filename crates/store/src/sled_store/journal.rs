//! The commits that sled does not have. A flush is one write to a file here, and one `fdatasync`.
//!
//! Each file is named after the revision that follows the commit before it, and holds a frame for each
//! flush. Revisions rise, and may skip. Every number is big-endian.
//!
//! | Part | Layout |
//! |---|---|
//! | Frame | Length of the commits (4 bytes), their CRC-32 (4), commits |
//! | Commit | Revision (8), number of writes (4), writes |
//! | Write | Key length (2), value length (4, all ones for a deletion), key, value |
//!
//! A file is never appended to after a restart, so no frame follows a torn one. If one does, that is damage.
//! So is a bad last frame that no torn write can explain. A frame is written over zeros or past the end of its
//! file, so tearing leaves a sector of it blank or missing, and never shortens the file.

#[cfg(test)]
mod tests;

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use bytes::{Buf, BufMut, Bytes};

use super::damaged;
use crate::{Commit, Revision, Write};

const FILE_BYTES: u64 = 2 << 20;
/// Zeros written ahead. A flush that lands on them changes no metadata, which halves its time.
const PADDING_BYTES: usize = 128 << 10;
/// The least that a drive writes at once.
const SECTOR_BYTES: usize = 512;
const FRAME_HEADER_BYTES: usize = 8;
const DELETION: u32 = u32::MAX;

pub struct Journal {
    folder: PathBuf,
    /// The length of all its files.
    bytes: u64,
    tail: Option<Tail>,
    last: Revision,
}

/// The file that takes the next frame.
struct Tail {
    file: File,
    used: u64,
    length: u64,
}

impl Tail {
    fn has_room(&self) -> bool {
        self.used < FILE_BYTES
    }
}

impl Journal {
    /// Replays the commits that follow `after`, which must reach `through`. They are durable from now on, even if they
    /// were not before. Files without any such commit are left from a compaction, and are removed.
    pub fn open(
        folder: PathBuf,
        after: Revision,
        through: Revision,
        mut replay: impl FnMut(Commit),
    ) -> io::Result<Self> {
        let files = files_in(&folder)?;
        // Every other file was durable before the next was begun.
        if let Some(&newest) = files.last() {
            File::open(path_of(&folder, newest))?.sync_data()?;
        }
        File::open(&folder)?.sync_all()?;
        let (mut journal, mut bytes) = (Self { folder, bytes: 0, tail: None, last: after }, Vec::new());
        let mut replaced = 0;
        for first in files {
            journal.require_through(first.saturating_sub(1))?;
            if first <= journal.last && journal.last > after {
                return Err(corrupt(first));
            }
            bytes.clear();
            File::open(journal.path(first))?.read_to_end(&mut bytes)?;
            for commit in decode_file(first, &bytes)?.into_iter().filter(|commit| commit.revision > after) {
                journal.last = commit.revision;
                replay(commit);
            }
            if journal.last == after {
                replaced = first;
            }
        }
        journal.require_through(through)?;
        remove_through(&journal.folder, replaced)?;
        journal.measure()?;
        Ok(journal)
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// To follow [`remove_through`].
    pub fn measure(&mut self) -> io::Result<()> {
        let lengths = files_in(&self.folder)?.into_iter().map(|first| Ok(self.path(first).metadata()?.len()));
        self.bytes = lengths.sum::<io::Result<_>>()?;
        Ok(())
    }

    /// Makes the next frame begin a file.
    pub fn end_file(&mut self) {
        // The padding does no harm if it stays.
        let _ = self.tail.take().map(|tail| tail.file.set_len(tail.used));
    }

    fn require_through(&self, revision: Revision) -> io::Result<()> {
        if self.last < revision {
            return Err(damaged(format!(
                "`journal` has lost the commits from {} to {revision}",
                self.last + 1
            )));
        }
        Ok(())
    }

    /// Whether the next frame begins a file.
    pub fn needs_file(&self) -> bool {
        !self.tail.as_ref().is_some_and(Tail::has_room)
    }

    /// Makes all of `commits` durable, or none. After an error the journal must not be used again.
    pub fn append<'a>(&mut self, commits: impl Iterator<Item = &'a Commit> + Clone) -> io::Result<()> {
        let Some(last) = commits.clone().last() else { return Ok(()) };
        let mut tail = match self.tail.take().filter(Tail::has_room) {
            Some(tail) => tail,
            None => self.begin_file()?,
        };
        let mut frame = encode(commits);
        let start = tail.used;
        tail.used += frame.len() as u64;
        if tail.used > tail.length {
            frame.reserve_exact(PADDING_BYTES);
            frame.put_bytes(0, PADDING_BYTES);
            let length = start + frame.len() as u64;
            self.bytes += length - tail.length;
            tail.length = length;
        }
        if let Err(error) = tail.file.write_all_at(&frame, start).and_then(|()| tail.file.sync_data()) {
            // Linux keeps serving pages that it failed to write, and the next start would build on them.
            let _ = tail.file.set_len(start);
            return Err(error);
        }
        (self.tail, self.last) = (Some(tail), last.revision);
        Ok(())
    }

    /// If a file has that name already, it holds no whole frame.
    fn begin_file(&mut self) -> io::Result<Tail> {
        let file = File::create(self.path(self.last + 1))?;
        File::open(&self.folder)?.sync_all()?;
        Ok(Tail { file, used: 0, length: 0 })
    }

    fn path(&self, first: Revision) -> PathBuf {
        path_of(&self.folder, first)
    }
}

/// Removes the files that begin no later than `revision`. The journal may be in use.
pub fn remove_through(folder: &Path, revision: Revision) -> io::Result<()> {
    let mut earlier = files_in(folder)?.into_iter().filter(|first| *first <= revision);
    earlier.try_for_each(|first| fs::remove_file(path_of(folder, first)))
}

/// The first revision of each file, in order.
fn files_in(folder: &Path) -> io::Result<Vec<Revision>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        files.extend(entry?.file_name().to_str().and_then(|name| name.parse::<Revision>().ok()));
    }
    files.sort_unstable();
    Ok(files)
}

fn path_of(folder: &Path, first: Revision) -> PathBuf {
    folder.join(format!("{first:020}"))
}

fn decode_file(first: Revision, bytes: &[u8]) -> io::Result<Vec<Commit>> {
    let (mut unread, mut commits) = (bytes, Vec::new());
    let (mut due, mut padded_length) = (first, 0);
    while let Some((mut payload, rest)) = split_frame(unread) {
        while !payload.is_empty() {
            let commit = decode(&mut payload).filter(|commit| commit.revision >= due);
            let commit = commit.ok_or_else(|| corrupt(first))?;
            due = commit.revision.saturating_add(1);
            commits.push(commit);
        }
        unread = rest;
        let used = bytes.len() - unread.len();
        if used > padded_length {
            padded_length = used + PADDING_BYTES;
        }
    }
    // A frame is begun only once those before it are durable, and their padding with them.
    let is_damaged = !is_blank(unread)
        && (bytes.len() < padded_length
            || is_written_in_full(bytes, bytes.len() - unread.len())
            || has_frame_after(unread, due));
    if is_damaged { Err(corrupt(first)) } else { Ok(commits) }
}

fn corrupt(file: Revision) -> io::Error {
    damaged(format!("`journal/{file:020}` is corrupt"))
}

/// If `bytes` begin with a whole frame: its commits, and what follows them.
fn split_frame(mut bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (length, checksum) = (bytes.try_get_u32().ok()?, bytes.try_get_u32().ok()?);
    let (payload, rest) = bytes.split_at_checked(length as usize)?;
    (!payload.is_empty() && crc32fast::hash(payload) == checksum).then_some((payload, rest))
}

/// Whether every sector of the frame at `start` has reached `file`. Zeros of the frame's own may hide that.
fn is_written_in_full(file: &[u8], start: usize) -> bool {
    let length = (&file[start..]).try_get_u32().ok();
    let frame = length.and_then(|length| file[start..].get(..FRAME_HEADER_BYTES + length as usize));
    frame.is_some_and(|frame| {
        let (first, others) = frame.split_at(frame.len().min(SECTOR_BYTES - start % SECTOR_BYTES));
        // A kill can also stop a write within its last sector.
        !(is_blank(first) || others.chunks(SECTOR_BYTES).any(is_blank) || frame.ends_with(&[0]))
    })
}

fn is_blank(bytes: &[u8]) -> bool {
    bytes.iter().all(|&byte| byte == 0)
}

/// Looks at every position, since the length of a bad frame cannot be trusted.
fn has_frame_after(bytes: &[u8], revision: Revision) -> bool {
    let revisions = bytes.get(FRAME_HEADER_BYTES..).unwrap_or_default().array_windows();
    revisions.enumerate().any(|(start, first)| {
        Revision::from_be_bytes(*first) > revision && split_frame(&bytes[start..]).is_some()
    })
}

/// What a commit takes of a frame.
pub fn encoded_len(commit: &Commit) -> usize {
    let write_len = |write: &Write| 2 + 4 + write.key().len() + write.value().map_or(0, Bytes::len);
    8 + 4 + commit.writes.iter().map(write_len).sum::<usize>()
}

/// The limits on keys, values and flushes keep the narrowing casts exact.
fn encode<'a>(commits: impl Iterator<Item = &'a Commit> + Clone) -> Vec<u8> {
    let mut frame = Vec::with_capacity(FRAME_HEADER_BYTES + commits.clone().map(encoded_len).sum::<usize>());
    frame.put_bytes(0, FRAME_HEADER_BYTES);
    for Commit { revision, writes } in commits {
        frame.put_u64(*revision);
        frame.put_u32(writes.len() as u32);
        for write in writes {
            frame.put_u16(write.key().len() as u16);
            frame.put_u32(write.value().map_or(DELETION, |value| value.len() as u32));
            frame.put_slice(write.key().as_bytes());
            frame.put_slice(write.value().map_or(&[], |value| value));
        }
    }
    let (mut header, payload) = frame.split_at_mut(FRAME_HEADER_BYTES);
    header.put_u32(payload.len() as u32);
    header.put_u32(crc32fast::hash(payload));
    frame
}

fn decode(bytes: &mut &[u8]) -> Option<Commit> {
    let (revision, count) = (bytes.try_get_u64().ok()?, bytes.try_get_u32().ok()?);
    let writes = (0..count).map(|_| {
        let (key_bytes, value_bytes) = (bytes.try_get_u16().ok()?, bytes.try_get_u32().ok()?);
        let key = str::from_utf8(bytes.split_off(..usize::from(key_bytes))?).ok()?.into();
        Some(match value_bytes {
            DELETION => Write::Delete { key },
            length => Write::Put { key, value: Bytes::copy_from_slice(bytes.split_off(..length as usize)?) },
        })
    });
    Some(Commit { revision, writes: writes.collect::<Option<_>>()? })
}
