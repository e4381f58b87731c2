//! How entries are laid out in sled. Every number is big-endian.
//!
//! sled puts a page of more than 128 KiB in a file of its own under `blobs/`, and never syncs that
//! file. A leaf page holds up to about 20 pairs and an inner page 320 keys, so no page comes near that
//! size if sled sees only short keys and values. Each entry therefore gets a numbered slot, and its
//! record is cut into chunks:
//!
//! | sled key | sled value |
//! |---|---|
//! | empty | The head: the revision (8 bytes), the number of entries (8), the journal's revision (8) |
//! | slot (8), chunk number (2) | The next 4 KiB of: revision (8), key length (2), value length (4), key, value |
//!
//! A value is compressed if that makes it shorter. Its length then has the top bit set, and it is an LZ4 block
//! after the value's own length (4).

use std::io;

use bytes::{Buf, BufMut};
use sled::IVec;

use super::damaged;
use crate::{Entry, MAX_KEY_BYTES, MAX_VALUE_BYTES, Revision};

const CHUNK_BYTES: usize = 4 << 10;
const HEADER_BYTES: usize = 8 + 2 + 4;
const COMPRESSED: u32 = 1 << 31;

// A key fits in the first chunk, and the narrowing casts below lose nothing.
const _: () = assert!(HEADER_BYTES + MAX_KEY_BYTES <= CHUNK_BYTES);
const _: () = assert!(HEADER_BYTES + MAX_KEY_BYTES + MAX_VALUE_BYTES <= CHUNK_BYTES * u16::MAX as usize);

/// What a database says of itself. Its revision outlives the entries that carried it.
pub struct Head {
    pub revision: Revision,
    pub entries: u64,
    /// The entries are whole once the journal has been replayed this far. Format 2 may have it above `revision`.
    pub journaled: Revision,
}

impl Head {
    pub const KEY: &[u8] = b"";

    pub fn encode(&self) -> Vec<u8> {
        [self.revision, self.entries, self.journaled].map(u64::to_be_bytes).concat()
    }

    pub fn decode(mut bytes: &[u8]) -> Option<Self> {
        let (revision, entries) = (bytes.try_get_u64().ok()?, bytes.try_get_u64().ok()?);
        Some(Self { revision, entries, journaled: bytes.try_get_u64().ok()? })
    }
}

fn chunk_key(slot: u64, number: u16) -> IVec {
    [&slot.to_be_bytes()[..], &number.to_be_bytes()].concat().into()
}

fn chunk_count(key_bytes: usize, value_bytes: usize) -> u16 {
    (HEADER_BYTES + key_bytes + value_bytes).div_ceil(CHUNK_BYTES) as u16
}

/// What an entry's key and value take in sled.
pub fn stored_len(Entry { key, value, .. }: &Entry) -> usize {
    key.len() + compress(value).len().min(value.len())
}

/// The pairs that hold an entry in sled.
pub fn encode(slot: u64, Entry { key, value, revision }: &Entry) -> Vec<(IVec, IVec)> {
    let compressed = compress(value);
    let (value, mark) =
        if compressed.len() < value.len() { (&compressed[..], COMPRESSED) } else { (&value[..], 0) };
    let mut record = Vec::with_capacity(HEADER_BYTES + key.len() + value.len());
    record.put_u64(*revision);
    record.put_u16(key.len() as u16);
    record.put_u32(value.len() as u32 | mark);
    record.put_slice(key.as_bytes());
    record.put_slice(value);
    (0..)
        .zip(record.chunks(CHUNK_BYTES))
        .map(|(number, chunk)| (chunk_key(slot, number), chunk.into()))
        .collect()
}

/// Reads the next record from sled's pairs, if there is one.
pub fn read(pairs: &mut impl Iterator<Item = sled::Result<(IVec, IVec)>>) -> io::Result<Option<Entry>> {
    let Some((first_key, first)) = pairs.next().transpose()? else { return Ok(None) };
    let broken = || damaged(format!("the record at {first_key:?} is incomplete"));
    let slot = (&first_key[..]).try_get_u64().ok().filter(|&slot| first_key == chunk_key(slot, 0));
    let (slot, start) = slot.zip(FirstChunk::decode(&first)).ok_or_else(broken)?;
    let chunks = chunk_count(start.key.len(), start.value_bytes);
    let mut value = Vec::with_capacity(start.value_bytes);
    value.extend_from_slice(start.value);
    for number in 1..chunks {
        let next = pairs.next().transpose()?.filter(|(key, _)| *key == chunk_key(slot, number));
        value.extend_from_slice(&next.ok_or_else(broken)?.1);
    }
    if value.len() != start.value_bytes {
        return Err(broken());
    }
    if start.is_compressed {
        value = decompress(&value).ok_or_else(broken)?;
    }
    Ok(Some(Entry { key: start.key.into(), value: value.into(), revision: start.revision }))
}

fn compress(value: &[u8]) -> Vec<u8> {
    [&(value.len() as u32).to_be_bytes()[..], &lz4_flex::block::compress(value)].concat()
}

fn decompress(mut compressed: &[u8]) -> Option<Vec<u8>> {
    let length = Some(compressed.try_get_u32().ok()? as usize).filter(|length| *length <= MAX_VALUE_BYTES)?;
    lz4_flex::block::decompress(compressed, length).ok().filter(|value| value.len() == length)
}

struct FirstChunk<'a> {
    revision: Revision,
    key: &'a str,
    /// The length of the whole value, of which `value` is the beginning.
    value_bytes: usize,
    value: &'a [u8],
    is_compressed: bool,
}

impl<'a> FirstChunk<'a> {
    fn decode(mut chunk: &'a [u8]) -> Option<Self> {
        let revision = chunk.try_get_u64().ok()?;
        let key_bytes = chunk.try_get_u16().ok()?.into();
        let length = chunk.try_get_u32().ok()?;
        let (value_bytes, is_compressed) = ((length & !COMPRESSED) as usize, length & COMPRESSED != 0);
        let (key, value) = chunk.split_at_checked(key_bytes)?;
        let key = str::from_utf8(key).ok()?;
        (value_bytes <= MAX_VALUE_BYTES).then_some(Self { revision, key, value_bytes, value, is_compressed })
    }
}
