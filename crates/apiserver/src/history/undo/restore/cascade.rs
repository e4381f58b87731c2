//! The deletions that followed from another, and what the history lacks of them.

use std::collections::{BTreeMap, HashMap, HashSet};

use flyball_api::Uid;

use crate::history::{
    contents::Recovery,
    record::{Entry, Record},
};
use crate::registry::{DEFINITIONS, NAMESPACES, SERVICES};

#[derive(Default)]
pub struct Cascade {
    /// In the order of their deletion.
    pub records: Vec<Record>,
    /// How many of the contents that the cause counted have no record, by resource.
    pub missing: BTreeMap<String, usize>,
}

impl Cascade {
    /// `entries` come latest first.
    pub fn of(cause: &Record, entries: &[Entry]) -> Self {
        let Some((uid, _)) = cause.identity() else { return Self::default() };
        let later = entries.iter().take_while(|entry| entry.id > cause.id);
        let changes = later.filter_map(|entry| Some((entry.object(), entry.read()?)));
        let changes: Vec<_> = changes.filter(|(_, record)| !record.is_part_of_a_deletion()).collect();
        let last: HashMap<_, _> = changes.iter().rev().map(|(object, record)| (*object, record.id)).collect();

        let counted = cause.header.contents.iter().flat_map(|contents| &contents.recorded);
        let missing = counted.map(|(resource, count)| (resource.to_string(), *count)).collect();
        let mut cascade = Self { records: Vec::new(), missing };
        let (mut gone, mut seen) = (HashSet::from([uid.clone()]), HashSet::new());
        for (object, record) in changes.into_iter().rev().filter(|(_, record)| record.is_deletion()) {
            let (own, owners) = record.identity().unzip();
            if is_among_contents(cause, &uid, &record) {
                // Somebody may have been quicker than the daemons, also with what those would not record.
                let recovery = record.before().map(|deleted| Recovery::of(&record.target.resource, &deleted));
                if recovery.is_some_and(|recovery| recovery != Recovery::FromRecord) || !seen.insert(object) {
                    continue;
                }
                let missing = cascade.missing.get_mut(record.target.resource.as_str());
                missing.into_iter().for_each(|count| *count = count.saturating_sub(1));
            } else {
                let is_dependent = owners.iter().flatten().any(|owner| gone.contains(owner))
                    || are_endpoints_of(cause, &record);
                if !(is_dependent && record.header.by_daemon && last[object] == record.id) {
                    continue;
                }
            }
            gone.extend(own);
            cascade.records.push(record);
        }
        cascade.missing.retain(|_, count| *count > 0);
        cascade
    }
}

/// `uid` is that of the object that `cause` deleted.
fn is_among_contents(cause: &Record, uid: &Uid, record: &Record) -> bool {
    (record.header.namespace_uid.as_ref() == Some(uid) && record.target.resource != NAMESPACES)
        || (cause.target.resource == DEFINITIONS
            && record.target.resource.as_str() == cause.target.key.name.as_str())
}

fn are_endpoints_of(cause: &Record, record: &Record) -> bool {
    cause.target.resource == SERVICES
        && record.target.resource.as_str() == "endpoints"
        && record.target.key == cause.target.key
}
