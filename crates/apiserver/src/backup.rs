//! A backup: all that a store held at one revision, with the cluster's keys, as one file.
//!
//! ```text
//! "flyball-backup 1\n"
//! header as JSON, key, value, key, value, ...      each after its length (4 bytes, big-endian)
//! SHA-256 of all the above
//! ```
//!
//! Keys and values are as the store holds them, so Secrets stay encrypted.

#[cfg(test)]
mod tests;

use std::{
    collections::HashSet,
    fs::File,
    io::{self, Read},
    iter,
    path::Path,
};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use flyball_store::{Image, Key, Revision, Snapshot};
use ipnet::IpNet;
use jiff::Timestamp;
use ring::digest::{self, SHA256, SHA256_OUTPUT_LEN};
use serde::{Deserialize, Serialize};

use crate::{layout, pki::Keys, registry::LEASES, revisions};

const NAME: &str = "flyball-backup ";
const FIRST_LINE: &str = "flyball-backup 1\n";
const PIECE_BYTES: usize = 256 << 10;

pub struct Backup {
    pub header: Header,
    pub entries: Vec<(Key, Bytes)>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Header {
    pub taken: Timestamp,
    pub revision: Revision,
    pub service_range: IpNet,
    pub keys: Keys,
}

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("it is not a Flyball backup")]
    Foreign,
    #[error("it is damaged, or in a format that only a newer Flyball can read")]
    UnknownFormat,
    #[error("it is damaged or cut short: its checksum does not match")]
    Checksum,
    #[error("it is damaged, although its checksum matches")]
    Malformed,
}

impl Backup {
    pub fn new(Snapshot { revision, entries }: Snapshot, service_range: IpNet, keys: Keys) -> Self {
        Self {
            header: Header { taken: Timestamp::now(), revision, service_range, keys },
            entries: entries.into_iter().map(|entry| (entry.key, entry.value)).collect(),
        }
    }

    /// The file, a piece at a time.
    pub fn into_pieces(self) -> impl Iterator<Item = Bytes> {
        let header = serde_json::to_vec(&self.header).expect("a header is plain data").into();
        let entries = self.entries.into_iter();
        let entries = entries.flat_map(|(key, value)| [Bytes::copy_from_slice(key.as_bytes()), value]);
        let mut fields = iter::once(header).chain(entries);
        let (mut pending, mut checksum) = (BytesMut::from(FIRST_LINE), Some(digest::Context::new(&SHA256)));
        iter::from_fn(move || {
            while pending.len() < PIECE_BYTES
                && let Some(field) = fields.next()
            {
                pending.put_u32(field.len().try_into().expect("a store limits its values"));
                pending.put(field);
            }
            if pending.is_empty() {
                return Some(Bytes::copy_from_slice(checksum.take()?.finish().as_ref()));
            }
            let piece = pending.split_to(pending.len().min(PIECE_BYTES)).freeze();
            checksum.as_mut()?.update(&piece);
            Some(piece)
        })
    }

    pub fn load(file: &Path) -> Result<Self, ReadError> {
        Self::read(File::open(file)?)
    }

    /// Looks at nothing past the first line until the checksum has matched.
    fn read(mut file: impl Read) -> Result<Self, ReadError> {
        let mut bytes = Vec::new();
        file.by_ref().take(FIRST_LINE.len() as u64).read_to_end(&mut bytes)?;
        if bytes != FIRST_LINE.as_bytes() {
            return Err(if bytes.starts_with(NAME.as_bytes()) {
                ReadError::UnknownFormat
            } else {
                ReadError::Foreign
            });
        }
        file.read_to_end(&mut bytes)?;
        let mut bytes = Bytes::from(bytes);
        let checksum = bytes.split_off(bytes.len().saturating_sub(SHA256_OUTPUT_LEN));
        if !bytes.starts_with(FIRST_LINE.as_bytes()) || checksum != digest::digest(&SHA256, &bytes).as_ref() {
            return Err(ReadError::Checksum);
        }
        Self::parse(bytes.split_off(FIRST_LINE.len())).ok_or(ReadError::Malformed)
    }

    fn parse(mut fields: Bytes) -> Option<Self> {
        let next = |fields: &mut Bytes| {
            let length = usize::try_from(fields.try_get_u32().ok()?).ok()?;
            (length <= fields.len()).then(|| fields.split_to(length))
        };
        let header = serde_json::from_slice(&next(&mut fields)?).ok()?;
        let mut entries = Vec::new();
        while !fields.is_empty() {
            let key = str::from_utf8(&next(&mut fields)?).ok()?.into();
            entries.push((key, next(&mut fields)?));
        }
        Some(Self { header, entries })
    }

    /// What a store should hold after a restore at the time `now`.
    ///
    /// The leaders of that day are gone, so their terms and Leases go too, and nobody waits for those to expire.
    /// Clients may hold revisions from after the backup, and from earlier restores.
    pub fn into_image(self, now: Timestamp) -> Image {
        let Self { header, mut entries } = self;
        let leases = entries.iter().filter_map(|(key, _)| layout::parse_term(key));
        let ended: HashSet<Key> =
            leases.flat_map(|lease| [layout::term(&lease), layout::object(&LEASES, &lease)]).collect();
        entries.retain(|(key, _)| !ended.contains(key));
        Image { entries, beyond: revisions::beyond(header.revision, now, &mut fastrand::Rng::new()) }
    }
}
