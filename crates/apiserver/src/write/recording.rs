//! Which writes enter the history, and the record that then joins their commit.
//!
//! All that users do is recorded, but for status, bindings, Events and Leases. Of what the daemons do, only
//! two things are: deleting an object that nothing will make again, and changing a workload's spec.

use flyball_api::{ObjectKey, Revision};

use super::commit::Fate;
use super::{Intent, Write};
use crate::history::{self, Action, Census, Header, Loss, owners_of};
use crate::registry::{EVENTS, LEASES, NAMESPACES};
use crate::{Attributes, Object, Operation, Stored, User, layout};

/// What the controller manager may restart or roll back.
const WORKLOADS: [&str; 3] = ["daemonsets.apps", "deployments.apps", "statefulsets.apps"];

impl Write {
    /// Marks the write as reverting the change `id`. Its body then says who owns which field.
    pub fn undoing(self, id: Revision) -> Self {
        Self { undoes: Some(id), ..self }
    }

    pub(super) fn record(
        &self,
        operation: Operation,
        live: Option<&Object>,
        fate: &Fate,
    ) -> Option<flyball_store::Write> {
        let (resource, subresource) = (self.served.storage(), &self.target.subresource);
        if *resource == LEASES
            || *resource == EVENTS
            || matches!(subresource.as_str(), "status" | "binding")
            || self.options.dry_run
            || self.api.0.config.record.keep_nothing()
        {
            return None;
        }
        let (before, by_daemon) = (live.map(Object::stored), is_daemon(&self.user));
        let (action, after) = match (before, fate) {
            (_, Fate::Kept(_)) => return None,
            (None, _) => (Action::Created, None),
            _ if matches!(self.intent, Intent::Evict(_)) => (Action::Evicted, None),
            _ if operation == Operation::Delete => (Action::Deleted, None),
            (_, Fate::Stored(bytes)) => (Action::Updated, Some(&bytes[..])),
            (_, Fate::Removed(last)) => (Action::Updated, Some(last.stored().bytes())),
        };
        let is_news = match (before, after) {
            (None, _) => !by_daemon,
            (Some(before), None) => !by_daemon || Loss::of(resource, before) == Loss::Recorded,
            (Some(before), Some(after)) if by_daemon => {
                subresource.is_empty() && WORKLOADS.contains(&resource.as_str()) && !before.has_body_of(after)
            }
            (Some(before), Some(after)) => !(before.has_body_of(after) && before.has_metadata_of(after)),
        };
        let deleted = before.filter(|_| after.is_none());
        is_news.then(|| flyball_store::Write::Put {
            key: layout::record(resource, &self.target.key, history::next_id(&self.api)),
            value: history::encode(
                &self.header(action, by_daemon, deleted),
                before.map(Stored::bytes),
                after,
            ),
        })
    }

    fn header(&self, action: Action, by_daemon: bool, deleted: Option<&Stored>) -> Header {
        let namespace = ObjectKey::cluster_wide(Attributes::of("get", &self.target).namespace);
        Header {
            second: self.api.now().as_second(),
            action,
            user: self.user.name.clone(),
            impersonator: self.user.impersonator.clone(),
            manager: self.options.field_manager.clone(),
            subresource: self.target.subresource.clone(),
            by_daemon,
            undoes: self.undoes,
            namespace_uid: self.api.cache().get(&NAMESPACES, &namespace).map(|found| found.uid().clone()),
            uid: deleted.map(|deleted| deleted.uid.clone()),
            owners: deleted.map(owners_of).unwrap_or_default(),
            contents: deleted.and_then(|_| Census::take(self.api.cache(), &self.target)),
        }
    }
}

/// Somebody who acts as a daemon is still a user.
fn is_daemon(user: &User) -> bool {
    let name = user.name.as_str();
    user.impersonator.is_none()
        && (name == User::SYSTEM || User::DAEMONS.contains(&name) || user.is_in("system:nodes"))
}
