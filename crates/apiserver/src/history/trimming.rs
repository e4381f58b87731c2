//! Keeping the record within its limits. Every server does so for the whole store, and none minds the others.

use std::collections::{BTreeMap, BinaryHeap, HashMap};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use flyball_api::ApiError;
use flyball_store::{Key, Transaction};
use smol_str::SmolStr;
use tokio::{sync::Notify, time::timeout};

use super::HistoryLimits;
use super::record::{Entry, Header, weight};
use crate::{Api, layout};

/// A trim leaves one part in this many of the limit free, and the next is due once that much is written.
const HEADROOM: usize = 8;
/// When room is short, an object's records may take one part in this many of the limit.
const OBJECT_SHARE: usize = 16;
/// How often expired records are looked for. No answer shows them meanwhile.
const PERIOD: Duration = Duration::from_secs(3600);
/// Below the 128 operations that etcd allows by default.
const DELETIONS_AT_ONCE: usize = 100;

/// What this server has recorded since it last trimmed.
#[derive(Default)]
pub struct Growth {
    bytes: AtomicUsize,
    is_due: Notify,
}

impl Growth {
    pub(super) fn add(&self, bytes: usize, limits: HistoryLimits) {
        if self.bytes.fetch_add(bytes, Relaxed) + bytes >= limits.bytes / HEADROOM {
            self.is_due.notify_one();
        }
    }
}

pub async fn keep_trimmed(api: Api) -> Result<(), ApiError> {
    let growth = &api.0.history_growth;
    loop {
        // An empty commit returns once the cache shows the records that have been counted.
        if growth.bytes.swap(0, Relaxed) > 0 {
            api.commit(Transaction::new()).await?;
        }
        let doomed = surplus(&api, &Entry::under(api.cache(), layout::HISTORY));
        for batch in doomed.chunks(DELETIONS_AT_ONCE) {
            let deletions = batch.iter().fold(Transaction::new(), |all, key| all.delete(key.clone()));
            api.commit(deletions).await?;
        }
        timeout(PERIOD, growth.is_due.notified()).await.ok();
    }
}

/// Whether a record is too old to show.
pub fn has_expired(api: &Api, header: &Header) -> bool {
    seconds_since(api, header) >= api.0.config.record.age.as_secs()
}

pub fn seconds_since(api: &Api, header: &Header) -> u64 {
    api.now().as_second().saturating_sub(header.second).try_into().unwrap_or_default()
}

/// The keys to delete among `entries`, which come latest first. The expired go. If that is not enough, so do
/// the older records of each object that is over its share, and then the oldest of whoever has most.
fn surplus(api: &Api, entries: &[Entry]) -> Vec<Key> {
    let limit = api.0.config.record.bytes;
    let room = limit - limit / HEADROOM;
    let weigh = |entry: &Entry| weight(&entry.key, &entry.value);
    let (mut doomed, mut current) = (Vec::new(), Vec::new());
    for entry in entries {
        match entry.header().filter(|header| !has_expired(api, header)) {
            Some(header) => current.push((entry, header.user)),
            None => doomed.push(entry.key.clone()),
        }
    }
    if current.iter().map(|(entry, _)| weigh(entry)).sum::<usize>() <= room {
        return doomed;
    }

    let mut by_object = HashMap::<(&str, SmolStr), usize>::new();
    let mut by_user = BTreeMap::<SmolStr, Vec<&Entry>>::new();
    for (entry, user) in current {
        let later = by_object.entry((entry.object(), user.clone())).or_default();
        if *later <= limit / OBJECT_SHARE {
            *later += weigh(entry);
            by_user.entry(user).or_default().push(entry);
        } else {
            doomed.push(entry.key.clone());
        }
    }

    let mut users: Vec<Vec<&Entry>> = by_user.into_values().collect();
    let loads = users.iter().map(|own| own.iter().map(|entry| weigh(entry)).sum::<usize>());
    let mut heaviest: BinaryHeap<(usize, usize)> = loads.zip(0..).collect();
    let mut total: usize = heaviest.iter().map(|(load, _)| load).sum();
    while total > room
        && let Some((load, user)) = heaviest.pop()
        && let Some(oldest) = users[user].pop()
    {
        total -= weigh(oldest);
        heaviest.push((load - weigh(oldest), user));
        doomed.push(oldest.key.clone());
    }
    doomed
}
