//! Header blocks. All that go one way on a connection form one zlib stream.

use std::{collections::BTreeMap, io};

use bytes::{Buf, BufMut};
use flate2::{Compress, Compression, Decompress, FlushCompress, FlushDecompress};

use crate::{MAX_CONTROL_BYTES, dictionary::dictionary, invalid};

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Headers(BTreeMap<String, String>);

impl Headers {
    /// Empty if absent. Names are in lower case.
    pub fn get(&self, name: &str) -> &str {
        self.0.get(name).map_or("", String::as_str)
    }

    fn parse(mut block: &[u8]) -> Option<Self> {
        let count = block.try_get_u32().ok()?;
        let mut text = || {
            let length = block.try_get_u32().ok()? as usize;
            Some(String::from_utf8_lossy(block.split_off(..length)?).into_owned())
        };
        (0..count).map(|_| Some((text()?, text()?))).collect::<Option<_>>().map(Self)
    }
}

pub struct HeaderCompressor(Compress);

impl Default for HeaderCompressor {
    fn default() -> Self {
        let mut zlib = Compress::new(Compression::default(), true);
        zlib.set_dictionary(&dictionary()).expect("a fresh stream takes a dictionary");
        Self(zlib)
    }
}

impl HeaderCompressor {
    pub fn pack(&mut self, headers: &[(&str, &str)]) -> Vec<u8> {
        let mut block = (headers.len() as u32).to_be_bytes().to_vec();
        headers.iter().flat_map(|&(name, value)| [name, value]).for_each(|text| put_text(&mut block, text));
        // More than deflate needs at its worst.
        let mut packed = Vec::with_capacity(2 * block.len() + 64);
        self.0.compress_vec(&block, &mut packed, FlushCompress::Sync).expect("the stream is never finished");
        packed
    }
}

pub fn put_text(block: &mut Vec<u8>, text: &str) {
    block.put_u32(text.len() as u32);
    block.put(text.as_bytes());
}

pub struct HeaderDecompressor(Decompress);

impl Default for HeaderDecompressor {
    fn default() -> Self {
        Self(Decompress::new(true))
    }
}

impl HeaderDecompressor {
    pub fn unpack(&mut self, packed: &[u8]) -> io::Result<Headers> {
        let (zlib, mut block) = (&mut self.0, Vec::with_capacity(MAX_CONTROL_BYTES));
        let before = zlib.total_in();
        let mut outcome = zlib.decompress_vec(packed, &mut block, FlushDecompress::Sync);
        if outcome.as_ref().is_err_and(|error| error.needs_dictionary().is_some()) {
            zlib.set_dictionary(&dictionary()).map_err(|_| invalid("it wants another dictionary"))?;
            let rest = packed.get((zlib.total_in() - before) as usize..).unwrap_or_default();
            outcome = zlib.decompress_vec(rest, &mut block, FlushDecompress::Sync);
        }
        if block.len() >= MAX_CONTROL_BYTES {
            return Err(invalid("its headers are too long"));
        }
        outcome.ok().and_then(|_| Headers::parse(&block)).ok_or_else(|| invalid("its headers are damaged"))
    }
}
