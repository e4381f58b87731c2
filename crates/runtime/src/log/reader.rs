//! Turns a log back into the text that the container printed.

use std::{
    collections::VecDeque,
    fs::{self, File},
    io::{self, BufRead, BufReader, ErrorKind, Seek},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use flyball_api::proto::LogRequest;
use jiff::Timestamp;

use super::{Record, rotated_path};

const CHUNK_BYTES: usize = 64 << 10;

/// Its calls block. It keeps its position when the log grows or is rotated.
pub struct Reader {
    records: Records,
    lines_to_skip: u64,
    since: Option<i64>,
    timestamps: bool,
    bytes_left: u64,
    is_within_line: bool,
}

impl Reader {
    pub fn open(path: PathBuf, request: &LogRequest) -> io::Result<Self> {
        let mut records = Records::open(path)?;
        let lines_to_skip = match request.tail_lines {
            Some(tail) => records.count_lines()?.saturating_sub(tail),
            None => 0,
        };
        Ok(Self {
            records,
            lines_to_skip,
            since: request.since_unix_seconds,
            timestamps: request.timestamps,
            bytes_left: request.limit_bytes.unwrap_or(u64::MAX),
            is_within_line: false,
        })
    }

    /// The next piece of text. Empty when there is no more for now.
    pub fn read(&mut self) -> io::Result<Vec<u8>> {
        let mut text = Vec::new();
        while text.len() < CHUNK_BYTES
            && let Some(line) = self.records.next()?
        {
            if let Some(record) = Record::parse(&line) {
                self.render(&record, &mut text);
            }
        }
        text.truncate(usize::try_from(self.bytes_left).unwrap_or(usize::MAX));
        self.bytes_left -= text.len() as u64;
        Ok(text)
    }

    pub fn has_reached_limit(&self) -> bool {
        self.bytes_left == 0
    }

    fn render(&mut self, record: &Record, text: &mut Vec<u8>) {
        if self.lines_to_skip > 0 {
            self.lines_to_skip -= u64::from(record.ends_line());
            return;
        }
        if let Some(since) = self.since {
            if record.time.parse::<Timestamp>().is_ok_and(|time| time.as_second() < since) {
                return;
            }
            self.since = None;
        }
        if self.timestamps && !self.is_within_line {
            text.extend_from_slice(record.time.as_bytes());
            text.push(b' ');
        }
        text.extend_from_slice(record.text);
        self.is_within_line = !record.ends_line();
    }
}

/// The whole records of a log's files, oldest first.
struct Records {
    path: PathBuf,
    files: VecDeque<BufReader<File>>,
    /// As much of the next record as has been written.
    next: Vec<u8>,
}

impl Records {
    fn open(path: PathBuf) -> io::Result<Self> {
        let mut records = Self { path, files: VecDeque::new(), next: Vec::new() };
        records.queue_file(&rotated_path(&records.path))?;
        records.queue_file(&records.path.clone())?;
        Ok(records)
    }

    /// Queues the file at `path`, if there is one and it is not queued yet.
    fn queue_file(&mut self, path: &Path) -> io::Result<bool> {
        let file = match File::open(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(false),
            file => file?,
        };
        let newest = self.files.back().map(|newest| newest.get_ref().metadata()).transpose()?;
        let is_new = newest.as_ref().map(fs::Metadata::ino) != Some(file.metadata()?.ino());
        self.files.extend(is_new.then(|| BufReader::new(file)));
        Ok(is_new)
    }

    fn next(&mut self) -> io::Result<Option<Vec<u8>>> {
        loop {
            if let Some(file) = self.files.front_mut() {
                file.read_until(b'\n', &mut self.next)?;
            }
            if self.next.ends_with(b"\n") {
                return Ok(Some(std::mem::take(&mut self.next)));
            }
            if self.files.len() > 1 {
                self.files.pop_front();
                self.next.clear();
            } else if !self.queue_file(&self.path.clone())? {
                return Ok(None);
            }
            // After a successor is found, its predecessor is read once more, for its last records.
        }
    }

    /// Rewinds the files afterwards.
    fn count_lines(&mut self) -> io::Result<u64> {
        let (mut lines, mut is_within_line, mut line) = (0, false, Vec::new());
        for file in &mut self.files {
            while file.read_until(b'\n', &mut line)? > 0 {
                if let Some(record) = Record::parse(&line) {
                    is_within_line = !record.ends_line();
                    lines += u64::from(record.ends_line());
                }
                line.clear();
            }
            file.rewind()?;
        }
        Ok(lines + u64::from(is_within_line))
    }
}
