//! A store's contents in memory, and the one place where transactions are judged.

use std::collections::HashMap;

use bytes::Bytes;

use crate::{Commit, CommitError, Condition, Entry, Key, Revision, Snapshot, Transaction, Write};

pub(crate) const FIRST_REVISION: Revision = 1;

pub(crate) struct Table {
    revision: Revision,
    /// No commit takes a lower revision.
    floor: Revision,
    rows: HashMap<Key, Row>,
    /// Of all keys and values.
    bytes: usize,
}

pub(crate) struct Row {
    pub value: Bytes,
    pub revision: Revision,
}

impl Default for Table {
    fn default() -> Self {
        Self { revision: FIRST_REVISION, floor: 0, rows: HashMap::new(), bytes: 0 }
    }
}

impl From<Snapshot> for Table {
    fn from(snapshot: Snapshot) -> Self {
        let row = |Entry { key, value, revision }| (key, Row { value, revision });
        let bytes = snapshot.entries.iter().map(|entry| entry.key.len() + entry.value.len()).sum();
        let rows = snapshot.entries.into_iter().map(row).collect();
        Self { revision: snapshot.revision, floor: 0, rows, bytes }
    }
}

impl Table {
    /// Returns what `transaction` would change, if anything, without changing it.
    pub fn prepare(&self, transaction: Transaction) -> Result<Option<Commit>, CommitError> {
        let Transaction { conditions, mut writes, .. } = transaction.normalized()?;
        if let Some((condition, failed)) = conditions.into_iter().enumerate().find(|(_, c)| !self.holds(c)) {
            return Err(CommitError::Conflict { condition, key: failed.key, revision: self.revision });
        }
        writes.retain(|write| write.value().is_some() || self.rows.contains_key(write.key()));
        Ok((!writes.is_empty()).then(|| Commit { revision: self.floor.max(self.revision + 1), writes }))
    }

    pub fn skip_to(&mut self, next: Revision) {
        self.floor = next;
    }

    pub fn apply(&mut self, commit: &Commit) {
        self.revision = commit.revision;
        for write in &commit.writes {
            let old = match write {
                Write::Put { key, value } => {
                    self.rows.insert(key.clone(), Row { value: value.clone(), revision: commit.revision })
                }
                Write::Delete { key } => self.rows.remove(key),
            };
            self.bytes += write.value().map_or(0, |value| write.key().len() + value.len());
            self.bytes -= old.map_or(0, |old| write.key().len() + old.value.len());
        }
    }

    pub fn revision(&self) -> Revision {
        self.revision
    }

    pub fn get(&self, key: &Key) -> Option<&Row> {
        self.rows.get(key)
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    pub fn len(&self) -> usize {
        self.rows.len()
    }

    pub fn bytes(&self) -> u64 {
        self.bytes as u64
    }

    /// In no order. The values are shared.
    pub fn entries(&self) -> Vec<Entry> {
        let entry = |(key, row): (&Key, &Row)| Entry {
            key: key.clone(),
            value: row.value.clone(),
            revision: row.revision,
        };
        self.rows.iter().map(entry).collect()
    }

    pub fn snapshot(&self) -> Snapshot {
        let mut entries = self.entries();
        entries.sort_unstable_by(|a, b| a.key.cmp(&b.key));
        Snapshot { revision: self.revision, entries }
    }

    fn holds(&self, condition: &Condition) -> bool {
        condition.expected.is_met_by(self.rows.get(&condition.key).map(|row| (&row.value, row.revision)))
    }
}
