//! Showing records to those who may read their objects now. Earlier values take the right to change the
//! object, and a Secret's are never shown.

use flyball_api::{ApiError, ObjectKey, ResourceId, Revision, proto};
use flyball_kinds::Edit;
use serde_json::Value;

use super::age::current_entries;
use super::record::{Action, Entry, Record};
use super::redaction::{outline, without_secrets};
use crate::registry::NAMESPACES;
use crate::{Api, Attributes, Stored, Target, User, layout};

const PAGE_RECORDS: usize = 1000;
/// With the record that crosses it, a page stays near the 4 MiB that gRPC clients take by default.
const PAGE_BYTES: usize = 1 << 20;

impl Api {
    /// One page of the record, the latest change first.
    pub fn history(
        &self,
        user: &User,
        request: &proto::HistoryRequest,
    ) -> Result<proto::HistoryResponse, ApiError> {
        let (scope, now) = (self.scope_of(user, request)?, self.now().as_second());
        let mut entries = current_entries(self);
        entries.retain(|entry| entry.key.starts_with(&scope));
        let start = match request.continue_token.as_str() {
            "" => 0,
            token => {
                let last = parse_token(token)?;
                entries.partition_point(|entry| entry.position() >= last)
            }
        };
        let is_wanted = |record: &Record| {
            let namespace = record.target.key.namespace.as_str();
            (request.namespace.is_empty() || namespace.is_empty() || namespace == request.namespace)
                && (request.since_seconds == 0
                    || record.header.second >= now.saturating_sub_unsigned(request.since_seconds))
                && self.may_see(user, record)
        };
        let limit = if request.limit == 0 { PAGE_RECORDS } else { PAGE_RECORDS.min(request.limit as usize) };
        let (mut page, mut bytes, mut last) = (proto::HistoryResponse::default(), 0, None::<&Entry>);
        for entry in &entries[start..] {
            let Some(record) = entry.read().filter(is_wanted) else { continue };
            if let Some(last) = last.filter(|_| page.records.len() == limit || bytes >= PAGE_BYTES) {
                page.continue_token = format!("{} {}", last.id, last.key);
                break;
            }
            let message = self.describe(user, &record);
            bytes += message.before.len() + message.after.len();
            page.records.push(message);
            last = Some(entry);
        }
        Ok(page)
    }

    /// What the keys of the requested records start with. Asking about one object takes the right to read it.
    fn scope_of(&self, user: &User, request: &proto::HistoryRequest) -> Result<String, ApiError> {
        let resource = ResourceId::from(request.resource.as_str());
        match (request.resource.as_str(), request.name.as_str()) {
            ("", "") => Ok(layout::HISTORY.into()),
            ("", _) => Err(ApiError::bad_request("the request has a name but no resource")),
            (_, "") => Ok(layout::records_of_resource(&resource)),
            (_, name) => {
                let target = Target::new(resource, ObjectKey::new(request.namespace.as_str(), name));
                self.authorize(user, &Attributes::of("get", &target))?;
                Ok(layout::records_of(&target.resource, &target.key))
            }
        }
    }

    pub(super) fn may_see(&self, user: &User, record: &Record) -> bool {
        self.authorize_past(user, "get", record).is_ok()
    }

    pub(super) fn may_change(&self, user: &User, record: &Record) -> Result<(), ApiError> {
        self.authorize_past(user, "patch", record).or_else(|_| self.authorize_past(user, "update", record))
    }

    /// A role in a namespace gives no right to the past of an earlier namespace of that name.
    pub(super) fn authorize_past(&self, user: &User, verb: &str, record: &Record) -> Result<(), ApiError> {
        let mut attributes = Attributes::of(verb, &record.target);
        if let Some(uid) = &record.header.namespace_uid {
            let namespace = self.cache().get(&NAMESPACES, &ObjectKey::cluster_wide(attributes.namespace));
            if namespace.is_none_or(|namespace| namespace.uid() != uid) {
                attributes.namespace = "";
            }
        }
        self.authorize(user, &attributes)
    }

    /// For a user who may see the record.
    pub(super) fn describe(&self, user: &User, record: &Record) -> proto::Record {
        let Target { resource, key, .. } = &record.target;
        let states = record.after().and_then(|after| Some([to_value(&record.before()?), to_value(&after)]));
        let Some(states) = states else { return record.to_message() };
        let mut states = without_secrets(resource, states);
        let values_hidden = self.may_change(user, record).is_err();
        if values_hidden {
            let live = self.cache().get(resource, key).map(|live| to_value(live.stored()));
            states = outline(states.each_ref(), &live.unwrap_or_default());
        }
        let [before, after] = states.map(|state| state.to_string());
        proto::Record { before, after, values_hidden, ..record.to_message() }
    }
}

fn parse_token(token: &str) -> Result<(Revision, &str), ApiError> {
    let position = token.split_once(' ').and_then(|(id, key)| Some((id.parse().ok()?, key)));
    position.ok_or_else(|| ApiError::bad_request("the continue token is not one of this call's"))
}

impl Record {
    /// Without the states.
    fn to_message(&self) -> proto::Record {
        use proto::record::Action as Sent;
        let header = &self.header;
        proto::Record {
            id: self.id.0,
            unix_seconds: header.second,
            action: match header.action {
                Action::Created => Sent::Created,
                Action::Updated => Sent::Updated,
                Action::Deleted => Sent::Deleted,
                Action::Evicted => Sent::Evicted,
            } as i32,
            target: Some(to_message(&self.target).subresource(&header.subresource)),
            user: header.user.to_string(),
            impersonator: header.impersonator.as_deref().unwrap_or_default().into(),
            field_manager: header.manager.to_string(),
            undoes: header.undoes.unwrap_or_default().0,
            ..Default::default()
        }
    }
}

pub fn to_message(target: &Target) -> proto::Target {
    proto::Target {
        resource: target.resource.to_string(),
        namespace: target.key.namespace.to_string(),
        name: target.key.name.to_string(),
        ..Default::default()
    }
}

/// In the version in which it was stored, so that neither its definition nor a webhook is needed.
fn to_value(stored: &Stored) -> Value {
    let parse = |json: &[u8]| serde_json::from_slice::<Value>(json).unwrap_or_default();
    let mut object = parse(stored.body());
    object.set("apiVersion", stored.api_version.as_str()).set("metadata", parse(stored.metadata()));
    object
}
