//! What clients asked and were told, and the checker of that record.
//!
//! Every write has a value of its own and names the revision that it replaces. So each answer, whoever got
//! it, reveals some of the store's true changes, and every other answer must agree with those.

mod tests;

use std::collections::BTreeMap;

pub type Key = u8;
pub type Value = u64;
pub type Revision = u64;
/// The reading of a counter that all clients share.
pub type Time = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Change {
    pub key: Key,
    /// `None` stands for a deletion.
    pub value: Option<Value>,
    pub revision: Revision,
}

#[derive(Clone, Debug)]
pub struct Record {
    pub client: String,
    pub began: Time,
    pub ended: Time,
    pub event: Event,
}

#[derive(Clone, Debug)]
pub enum Event {
    /// It creates the key if it `replaces` nothing.
    Wrote {
        key: Key,
        value: Option<Value>,
        replaces: Option<Revision>,
        outcome: Outcome,
    },
    Got {
        key: Key,
        found: Option<Change>,
    },
    Listed {
        revision: Revision,
        found: Vec<Change>,
    },
    /// A watch that had reached `after`, perhaps on another connection, delivered this next.
    Watched {
        after: Revision,
        change: Change,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Acknowledged(Revision),
    Refused,
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// Two changes at one revision, or one write at two.
    Contradiction,
    /// A value that nobody wrote, or whose write was refused.
    Phantom,
    /// A write went ahead as if an earlier change had not happened.
    LostWrite,
    /// An answer lacks a change that some client knew of before it was asked for, or that its revision covers.
    StaleRead,
    /// A watch repeated a change, or went backwards.
    WatchOrder,
    WatchGap,
}

/// Returns each record that cannot be true.
pub fn check(history: &[Record]) -> Vec<(Fault, &Record)> {
    let known = KnownChanges::of(history);
    history.iter().filter_map(|record| Some((known.check(record).err()?, record))).collect()
}

impl Event {
    fn reveals(&self) -> Vec<Change> {
        match *self {
            Self::Wrote { key, value, outcome: Outcome::Acknowledged(revision), .. } => {
                vec![Change { key, value, revision }]
            }
            Self::Wrote { .. } => Vec::new(),
            Self::Got { found, .. } => found.into_iter().collect(),
            Self::Listed { ref found, .. } => found.clone(),
            Self::Watched { change, .. } => vec![change],
        }
    }
}

#[derive(Default)]
struct KnownChanges {
    changes: BTreeMap<Revision, Change>,
    revision_of: BTreeMap<Value, Revision>,
    /// The writes that may have committed: by value, their key and what they replace.
    puts: BTreeMap<Value, (Key, Option<Revision>)>,
    /// The deletions that may have committed: by key and what they replace, when the first began.
    deletions: BTreeMap<(Key, Revision), Time>,
    /// For each key, the times at which clients came to know a later change than before.
    learned: BTreeMap<Key, BTreeMap<Time, Change>>,
}

impl KnownChanges {
    fn of(history: &[Record]) -> Self {
        let mut known = Self::default();
        let mut in_order: Vec<_> = history.iter().collect();
        in_order.sort_by_key(|record| record.ended);
        for record in in_order {
            if let Event::Wrote { key, value, replaces, outcome } = record.event
                && outcome != Outcome::Refused
            {
                known.puts.extend(value.map(|value| (value, (key, replaces))));
                if let (None, Some(replaced)) = (value, replaces) {
                    let began = known.deletions.entry((key, replaced)).or_insert(record.began);
                    *began = record.began.min(*began);
                }
            }
            record.event.reveals().into_iter().for_each(|change| known.learn(change, record.ended));
        }
        known
    }

    fn learn(&mut self, change: Change, time: Time) {
        self.changes.entry(change.revision).or_insert(change);
        if let Some(value) = change.value {
            self.revision_of.entry(value).or_insert(change.revision);
        }
        let learned = self.learned.entry(change.key).or_default();
        if learned.values().next_back().is_none_or(|last| last.revision < change.revision) {
            learned.insert(time, change);
        }
    }

    fn check(&self, record: &Record) -> Result<(), Fault> {
        record.event.reveals().into_iter().try_for_each(|change| self.check_change(change))?;
        match &record.event {
            Event::Wrote { outcome: Outcome::Acknowledged(revision), .. } => {
                require(*revision > self.latest_known(record.began), Fault::LostWrite)
            }
            Event::Wrote { .. } => Ok(()),
            Event::Got { key, found } => self.check_read(record, *found, self.known(*key, record.began)),
            Event::Listed { revision, found } => {
                require(*revision >= self.latest_known(record.began), Fault::StaleRead)?;
                require(found.iter().all(|change| change.revision <= *revision), Fault::Contradiction)?;
                self.learned.keys().try_for_each(|&key| {
                    let found = found.iter().find(|change| change.key == key).copied();
                    self.check_read(record, found, self.before(key, revision + 1))
                })
            }
            Event::Watched { after, change } => {
                require(change.revision > *after, Fault::WatchOrder)?;
                require(self.changes.range(after + 1..change.revision).next().is_none(), Fault::WatchGap)
            }
        }
    }

    fn check_change(&self, change: Change) -> Result<(), Fault> {
        require(self.changes[&change.revision] == change, Fault::Contradiction)?;
        let previous = self.before(change.key, change.revision);
        let Some(value) = change.value else {
            return require(previous.is_none_or(|it| self.may_be_deleted(it, Time::MAX)), Fault::Phantom);
        };
        require(self.revision_of[&value] == change.revision, Fault::Contradiction)?;
        match self.puts.get(&value).filter(|(key, _)| *key == change.key).ok_or(Fault::Phantom)? {
            (_, Some(replaced)) => {
                require(previous.is_some_and(|it| it.revision == *replaced), Fault::LostWrite)
            }
            (_, None) => require(previous.is_none_or(|it| self.may_be_gone(it, Time::MAX)), Fault::LostWrite),
        }
    }

    /// `due` is the latest change that the read must reflect.
    fn check_read(&self, read: &Record, found: Option<Change>, due: Option<Change>) -> Result<(), Fault> {
        let is_fresh = due.is_none_or(|due| match found {
            Some(found) => found.revision >= due.revision,
            None => self.may_be_gone(due, read.ended),
        });
        require(is_fresh, Fault::StaleRead)
    }

    fn may_be_gone(&self, since: Change, by: Time) -> bool {
        since.value.is_none() || self.may_be_deleted(since, by)
    }

    /// Whether a deletion of this state of the key, or of a later one, had begun.
    fn may_be_deleted(&self, Change { key, revision, .. }: Change, by: Time) -> bool {
        self.deletions.range((key, revision)..=(key, Revision::MAX)).any(|(_, &began)| began < by)
    }

    fn before(&self, key: Key, revision: Revision) -> Option<Change> {
        self.changes.range(..revision).rev().map(|(_, change)| *change).find(|change| change.key == key)
    }

    fn known(&self, key: Key, time: Time) -> Option<Change> {
        self.learned.get(&key)?.range(..time).next_back().map(|(_, change)| *change)
    }

    fn latest_known(&self, time: Time) -> Revision {
        self.learned.keys().filter_map(|&key| self.known(key, time)).map(|it| it.revision).max().unwrap_or(0)
    }
}

fn require(holds: bool, fault: Fault) -> Result<(), Fault> {
    if holds { Ok(()) } else { Err(fault) }
}
