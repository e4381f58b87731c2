//! Showing records to those who may read their objects now. A Secret's values never leave this module.

use flyball_api::{ApiError, ObjectKey, ResourceId, Revision, proto};
use flyball_kinds::Edit;
use serde_json::Value;

use super::record::{Action, Entry, Record};
use super::trimming::{has_expired, seconds_since};
use crate::registry::{NAMESPACES, SECRETS};
use crate::{Api, Attributes, Stored, Target, User, layout};

const PAGE_RECORDS: usize = 1000;
/// With the record that crosses it, a page stays near the 4 MiB that gRPC clients take by default.
const PAGE_BYTES: usize = 1 << 20;
/// Where a Secret has its values. Deployment tools copy whole manifests into annotations.
const CONFIDENTIAL: [&str; 2] = ["data", "metadata.annotations"];

impl Api {
    /// One page of the record, the latest change first.
    pub fn history(
        &self,
        user: &User,
        request: &proto::HistoryRequest,
    ) -> Result<proto::HistoryResponse, ApiError> {
        let entries = Entry::under(self.cache(), &self.scope_of(user, request)?);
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
                    || seconds_since(self, &record.header) <= request.since_seconds)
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
            let message = record.to_message();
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

    /// A role in a namespace gives no right to the past of an earlier namespace of that name.
    pub(super) fn may_see(&self, user: &User, record: &Record) -> bool {
        let mut attributes = Attributes::of("get", &record.target);
        if let Some(uid) = &record.header.namespace_uid {
            let namespace = self.cache().get(&NAMESPACES, &ObjectKey::cluster_wide(attributes.namespace));
            if namespace.is_none_or(|namespace| namespace.uid() != uid) {
                attributes.namespace = "";
            }
        }
        !has_expired(self, &record.header) && self.authorize(user, &attributes).is_ok()
    }
}

fn parse_token(token: &str) -> Result<(Revision, &str), ApiError> {
    let position = token.split_once(' ').and_then(|(id, key)| Some((id.parse().ok()?, key)));
    position.ok_or_else(|| ApiError::bad_request("the continue token is not one of this call's"))
}

impl Record {
    pub(super) fn to_message(&self) -> proto::Record {
        use proto::record::Action as Sent;
        let header = &self.header;
        let states = self.after().and_then(|after| Some((to_value(&self.before()?), to_value(&after))));
        let (before, after) =
            states.map(|(before, after)| shown(&self.target.resource, before, after)).unwrap_or_default();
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
            before,
            after,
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

/// The JSON of two states of an object. Of a Secret's values, it tells only which have changed.
pub fn shown(resource: &ResourceId, mut before: Value, mut after: Value) -> (String, String) {
    for object in [&mut before, &mut after] {
        object.unset("metadata.managedFields");
    }
    if *resource == SECRETS {
        for path in CONFIDENTIAL {
            let old = crate::json::at(&before, path);
            for (name, value) in after.at_mut(path).and_then(Value::as_object_mut).into_iter().flatten() {
                *value = if old[name.as_str()] == *value { "(hidden)" } else { "(hidden, new)" }.into();
            }
            before.each_mut(path).for_each(|value| *value = "(hidden)".into());
        }
        before.set("kind", "Secret");
        after.set("kind", "Secret");
    }
    (before.to_string(), after.to_string())
}
