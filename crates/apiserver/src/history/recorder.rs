//! Which writes enter the history, and the record that then joins their transaction.
//!
//! All that users do is recorded, except for status, bindings, Events and Leases. Of what the daemons do, only
//! two things are: deleting an object that nothing will create again, and changing a workload's spec.

use std::sync::Arc;

use bytes::Bytes;
use flyball_api::ObjectKey;
use flyball_store::{Key, Write};

use super::History;
use super::contents::{ContentCounts, Recovery, owners_of};
use super::record::{self, ChangeType, Header};
use crate::commit::OptionalWrite;
use crate::registry::{EVENTS, LEASES, NAMESPACES};
use crate::write::{Change, Recorder};
use crate::{Attributes, ChangeId, Operation, Stored, User, layout, users};

/// What the controller manager may restart or roll back.
const WORKLOADS: [&str; 3] = ["daemonsets.apps", "deployments.apps", "statefulsets.apps"];

pub struct HistoryRecorder {
    pub history: Arc<History>,
    /// The change that the recorded writes revert.
    pub undoes: Option<ChangeId>,
}

impl Recorder for HistoryRecorder {
    fn record(&self, change: &Change) -> Option<Box<dyn OptionalWrite>> {
        if self.history.limits.keep_nothing() || !is_recorded(change) {
            return None;
        }
        let after = (change.operation == Operation::Update).then_some(change.after);
        Some(Box::new(PendingRecord {
            history: self.history.clone(),
            key: layout::record(change.served.storage(), &change.target.key, self.history.next_id()),
            value: record::encode(&self.header(change), change.before.map(Stored::bytes), after),
        }))
    }
}

impl HistoryRecorder {
    fn header(&self, &Change { user, field_manager, target, operation, before, .. }: &Change) -> Header {
        let (action, subresource) = match (operation, target.subresource.as_str()) {
            (Operation::Create, _) => (ChangeType::Created, ""),
            (Operation::Delete, "eviction") => (ChangeType::Evicted, ""),
            (Operation::Delete, _) => (ChangeType::Deleted, ""),
            (_, subresource) => (ChangeType::Updated, subresource),
        };
        let (cache, deleted) = (self.history.cache(), before.filter(|_| operation == Operation::Delete));
        let namespace = ObjectKey::cluster_wide(Attributes::of("get", target).namespace);
        Header {
            second: self.history.clock.now().as_second(),
            action,
            user: user.name.clone(),
            impersonator: user.impersonator.clone(),
            token_requester: user.lineage.token_requester().cloned(),
            manager: field_manager.into(),
            subresource: subresource.into(),
            by_daemon: is_daemon(user),
            undoes: self.undoes,
            namespace_uid: cache.get(&NAMESPACES, &namespace).map(|found| found.uid().clone()),
            uid: deleted.map(|deleted| deleted.uid.clone()),
            owners: deleted.map(owners_of).unwrap_or_default(),
            contents: deleted.and_then(|_| ContentCounts::of(cache, target)),
        }
    }
}

fn is_recorded(&Change { user, served, target, operation, before, after, .. }: &Change) -> bool {
    let (resource, subresource) = (served.storage(), target.subresource.as_str());
    if *resource == LEASES || *resource == EVENTS || matches!(subresource, "status" | "binding") {
        return false;
    }
    match (before, operation, is_daemon(user)) {
        (None, _, by_daemon) => !by_daemon,
        (Some(_), Operation::Delete, false) => true,
        (Some(before), Operation::Delete, true) => Recovery::of(resource, before) == Recovery::FromRecord,
        (Some(before), _, false) => !(before.has_body_of(after) && before.has_metadata_of(after)),
        (Some(before), _, true) => {
            subresource.is_empty() && WORKLOADS.contains(&resource.as_str()) && !before.has_body_of(after)
        }
    }
}

/// Somebody who impersonates a daemon is still a user.
fn is_daemon(user: &User) -> bool {
    let name = user.name.as_str();
    user.impersonator.is_none()
        && (name == users::API_SERVER || users::DAEMONS.contains(&name) || user.is_in(users::NODES_GROUP))
}

/// A record on its way to the store.
struct PendingRecord {
    history: Arc<History>,
    key: Key,
    value: Bytes,
}

impl OptionalWrite for PendingRecord {
    fn write(&self) -> Write {
        Write::Put { key: self.key.clone(), value: self.value.clone() }
    }

    fn shrink(&mut self) -> bool {
        record::header_alone(&self.value).map(|header| self.value = header).is_some()
    }

    fn included(&self) {
        self.history.count_written(record::size(&self.key, &self.value));
    }

    fn postponed(&self) {
        self.history.postpone(self.key.clone(), self.value.clone());
    }
}
