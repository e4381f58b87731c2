//! The memory that the store's contents take in this process, and how the size limit is divided.
//!
//! The history and the watch cache trim themselves, so each has a fixed share, and objects get the rest.
//! Deleting an object therefore makes room at once, although both of the others keep a copy for a while.

use std::sync::LazyLock;

use bytes::Bytes;
use flyball_daemon::metrics::{self, Gauge};

use crate::{Stored, layout};

/// What a key takes beside its text and its value: its header, and its entries in the maps of the cache and
/// of the store.
const KEY_OVERHEAD_BYTES: usize = 640;
/// What the history keeps by default, and what the watch cache is sure of on a full store.
const MAX_SHARE_BYTES: usize = 128 << 20;

static SIZE: LazyLock<Gauge> = LazyLock::new(|| {
    let help = "The memory that objects, the history and the watch cache take";
    metrics::register("store_size_bytes", help, Gauge::default())
});
static FREE: LazyLock<Gauge> = LazyLock::new(|| {
    let help = "What objects may still grow by before the store is full";
    metrics::register("store_free_bytes", help, Gauge::default())
});

/// The most memory, in bytes, that objects, hidden keys, the history and the watch cache may take together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SizeLimit(pub usize);

impl Default for SizeLimit {
    fn default() -> Self {
        Self(isize::MAX.cast_unsigned())
    }
}

impl SizeLimit {
    /// The most that the history can keep within its share.
    pub fn history_bytes(self) -> usize {
        (self.0 / 8).min(MAX_SHARE_BYTES)
    }

    /// The records of Secrets are held twice.
    fn history_share(self) -> usize {
        2 * self.history_bytes()
    }

    fn watch_cache_share(self) -> usize {
        (self.0 / 8).min(MAX_SHARE_BYTES)
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub limit: SizeLimit,
    /// Objects, and the hidden keys that are not records of the history.
    pub objects: usize,
    pub history: usize,
    pub watch_cache: usize,
}

impl Usage {
    /// What counts against the limit. A history that was set to exceed its share takes from the objects'.
    pub fn charged(&self) -> usize {
        self.objects + self.history.max(self.limit.history_share()) + self.limit.watch_cache_share()
    }

    pub fn is_within_limit(&self) -> bool {
        self.charged() <= self.limit.0
    }

    pub fn replace_object(&mut self, key: &str, old: Option<&Stored>, new: Option<&Stored>) {
        let [old, new] =
            [old, new].map(|it| it.map_or(0, |it| memory_of(key, it.bytes()) + it.label_bytes()));
        self.objects = (self.objects + new).saturating_sub(old);
    }

    pub fn replace_hidden(&mut self, key: &str, old: Option<&Bytes>, new: Option<&Bytes>) {
        let [old, new] = [old, new].map(|value| value.map_or(0, |value| memory_of(key, value)));
        let part = if key.starts_with(layout::HISTORY) { &mut self.history } else { &mut self.objects };
        *part = (*part + new).saturating_sub(old);
    }

    /// The watch cache may borrow whatever is unused.
    pub(super) fn watch_cache_limit(&self) -> usize {
        self.limit.0.saturating_sub(self.objects + self.history).max(self.limit.watch_cache_share())
    }

    pub(super) fn report(&self) {
        SIZE.set((self.objects + self.history + self.watch_cache) as i64);
        FREE.set(self.limit.0.saturating_sub(self.charged()) as i64);
    }
}

/// What a key and its value take. A Secret is held both encrypted and decrypted.
pub fn memory_of(key: &str, value: &[u8]) -> usize {
    let is_secret = key.starts_with(layout::SECRETS) || key.starts_with(layout::SECRET_HISTORY);
    KEY_OVERHEAD_BYTES + key.len() + value.len() * if is_secret { 2 } else { 1 }
}
