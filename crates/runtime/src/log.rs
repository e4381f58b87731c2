//! Containers' logs, in CRI's format: each record is `TIME STREAM F|P TEXT`, where `P` marks text that the stream's
//! next record continues. A full file is rotated, and one earlier file is kept.

mod reader;
#[cfg(test)]
mod tests;

use std::{
    fs::{self, File},
    io::{self, Read, Seek, SeekFrom},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use flyball_files as files;
use jiff::Timestamp;

pub use self::reader::Reader;

pub const FILE_BYTES: u64 = 10 << 20;
const MESSAGE_BYTES: usize = 4096;
/// How much of the output may stand in for a termination message, and how much of a log holds that.
const TAIL_BYTES: usize = 2048;
const TAIL_LINES: usize = 80;
const TAIL_RECORD_BYTES: u64 = 64 << 10;

pub struct Writer {
    path: PathBuf,
    file: File,
    written: u64,
    capacity: u64,
}

impl Writer {
    pub fn create(path: PathBuf) -> io::Result<Self> {
        Ok(Self { file: File::create(&path)?, path, written: 0, capacity: FILE_BYTES })
    }

    /// Records a piece of a stream, which may begin and end within a line.
    pub fn write(&mut self, stream: &str, output: &[u8], now: Timestamp) -> io::Result<()> {
        let (prefix, mut records) = (format!("{now:.9} {stream} "), Vec::new());
        for piece in output.split_inclusive(|&byte| byte == b'\n') {
            let (tag, end): (&[u8], &[u8]) =
                if piece.ends_with(b"\n") { (b"F ", b"") } else { (b"P ", b"\n") };
            [prefix.as_bytes(), tag, piece, end].iter().for_each(|part| records.extend_from_slice(part));
        }
        if self.written >= self.capacity {
            // An earlier try may have got no further than this.
            files::ignore_error(io::ErrorKind::NotFound, fs::rename(&self.path, rotated_path(&self.path)))?;
            (self.file, self.written) = (File::create(&self.path)?, 0);
        }
        if let Err(error) = self.file.write_all_at(&records, self.written) {
            // Half a record, as a full disk leaves it, would swallow the next.
            return self.file.set_len(self.written).and(Err(error));
        }
        self.written += records.len() as u64;
        Ok(())
    }
}

/// A run's termination message: what it wrote to its message file, or else the end of `log`.
pub fn termination_message(message_file: Option<&Path>, log: Option<&Path>) -> String {
    let end =
        |path: Option<&Path>, bytes| path.and_then(|path| read_end(path, bytes).ok()).unwrap_or_default();
    // One byte more than is kept shows whether the beginning is cut off.
    let (mut message, mut limit) = (end(message_file, MESSAGE_BYTES as u64 + 1), MESSAGE_BYTES);
    if message.is_empty() {
        let records = end(log, TAIL_RECORD_BYTES);
        let records = records.split_inclusive(|&byte| byte == b'\n').rev().filter_map(Record::parse);
        let last: Vec<_> = records.take(TAIL_LINES).map(|record| record.text).collect();
        message.extend(last.into_iter().rev().flatten());
        limit = TAIL_BYTES;
    }
    // The API carries the message as text, so bytes that are not UTF-8 cannot arrive as they are.
    String::from_utf8_lossy(tail(&message, limit)).into()
}

/// At most the last `limit` bytes, without the rest of a character that the cut divides.
fn tail(text: &[u8], limit: usize) -> &[u8] {
    let Some(cut @ 1..) = text.len().checked_sub(limit) else { return text };
    let divided = text[cut..].iter().take(3).take_while(|&&byte| byte & 0xc0 == 0x80).count();
    &text[cut + divided..]
}

/// Reads only a regular file, since anything else may never end.
fn read_end(path: &Path, bytes: u64) -> io::Result<Vec<u8>> {
    let mut end = Vec::new();
    if path.is_file() {
        let mut file = File::open(path)?;
        file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(bytes)))?;
        file.take(bytes).read_to_end(&mut end)?;
    }
    Ok(end)
}

/// The size of a log, with its rotated file.
pub fn bytes_on_disk(path: &Path) -> u64 {
    [path, &rotated_path(path)]
        .into_iter()
        .filter_map(|file| fs::metadata(file).ok())
        .map(|file| file.len())
        .sum()
}

/// Where a log's file goes when it is full.
pub fn rotated_path(path: &Path) -> PathBuf {
    path.with_added_extension("1")
}

struct Record<'a> {
    time: &'a str,
    /// With its line break, if it ends a line.
    text: &'a [u8],
}

impl<'a> Record<'a> {
    fn parse(line: &'a [u8]) -> Option<Self> {
        let mut fields = line.splitn(4, |&byte| byte == b' ');
        let (time, _stream, tag, text) = (fields.next()?, fields.next()?, fields.next()?, fields.next()?);
        let text = if tag == b"P" { text.strip_suffix(b"\n")? } else { text };
        Some(Self { time: str::from_utf8(time).ok()?, text })
    }

    fn ends_line(&self) -> bool {
        self.text.ends_with(b"\n")
    }
}
