//! Containers' logs, in CRI's format: each record is `TIME STREAM F|P TEXT`, where `P` marks text that
//! the stream's next record continues. A full file moves aside, over the one before it.

mod reader;
#[cfg(test)]
mod tests;

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
};

use jiff::Timestamp;

pub use self::reader::Reader;

const FILE_BYTES: u64 = 10 << 20;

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
            fs::rename(&self.path, older(&self.path))?;
            (self.file, self.written) = (File::create(&self.path)?, 0);
        }
        self.written += records.len() as u64;
        self.file.write_all(&records)
    }
}

fn older(path: &Path) -> PathBuf {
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
