//! Showing records to those who may read their objects now. Earlier values take the right to change the
//! object, and a Secret's are never shown.

use std::sync::Arc;

use flyball_api::{ApiError, ObjectKey, ResourceId, proto};

use super::History;
use super::record::{ChangeType, Entry, Record};
use super::redaction::{outline, without_secrets};
use crate::registry::NAMESPACES;
use crate::{Attributes, Authorizer, Cache, ChangeId, Target, User, layout};

const MAX_PAGE_RECORDS: usize = 1000;
/// With the record that crosses it, a page stays near the 4 MiB that gRPC clients take by default.
const MAX_PAGE_BYTES: usize = 1 << 20;

/// The history, as one user may see it.
#[derive(Clone)]
pub struct HistoryReader {
    pub(super) history: Arc<History>,
    pub(super) user: User,
    authorizer: Arc<dyn Authorizer>,
}

impl HistoryReader {
    pub fn new(history: Arc<History>, authorizer: Arc<dyn Authorizer>, user: User) -> Self {
        Self { history, user, authorizer }
    }

    /// The latest change comes first.
    pub fn page(&self, request: &proto::HistoryRequest) -> Result<proto::HistoryResponse, ApiError> {
        let (scope, now) = (self.scope_of(request)?, self.history.clock.now().as_second());
        let mut entries = self.history.entries();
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
                && self.may_see(record)
        };
        let limit =
            if request.limit == 0 { MAX_PAGE_RECORDS } else { MAX_PAGE_RECORDS.min(request.limit as usize) };
        let (mut page, mut bytes, mut last) = (proto::HistoryResponse::default(), 0, None::<&Entry>);
        for entry in &entries[start..] {
            let Some(record) = entry.read().filter(is_wanted) else { continue };
            if let Some(last) = last.filter(|_| page.records.len() == limit || bytes >= MAX_PAGE_BYTES) {
                page.continue_token = format!("{} {}", last.id, last.key);
                break;
            }
            let message = self.describe(&record);
            bytes += message.before.len() + message.after.len();
            page.records.push(message);
            last = Some(entry);
        }
        Ok(page)
    }

    /// What the keys of the requested records start with. Asking about one object takes the right to read it.
    fn scope_of(&self, request: &proto::HistoryRequest) -> Result<String, ApiError> {
        let resource = ResourceId::from(request.resource.as_str());
        match (request.resource.as_str(), request.name.as_str()) {
            ("", "") => Ok(layout::HISTORY.into()),
            ("", _) => Err(ApiError::bad_request("the request has a name but no resource")),
            (_, "") => Ok(layout::records_of_resource(&resource)),
            (_, name) => {
                let target = Target::new(resource, ObjectKey::new(request.namespace.as_str(), name));
                self.authorize("get", &target)?;
                Ok(layout::records_of(&target.resource, &target.key))
            }
        }
    }

    pub(super) fn may_see(&self, record: &Record) -> bool {
        self.authorize_past("get", record).is_ok()
    }

    pub(super) fn may_change(&self, record: &Record) -> Result<(), ApiError> {
        self.authorize_past("patch", record).or_else(|_| self.authorize_past("update", record))
    }

    /// A role in a namespace gives no right to the past of an earlier namespace of that name.
    pub(super) fn authorize_past(&self, verb: &str, record: &Record) -> Result<(), ApiError> {
        let mut attributes = Attributes::of(verb, &record.target);
        if let Some(uid) = &record.header.namespace_uid {
            let namespace = self.cache().get(&NAMESPACES, &ObjectKey::cluster_wide(attributes.namespace));
            if namespace.is_none_or(|namespace| namespace.uid() != uid) {
                attributes.namespace = "";
            }
        }
        self.check(&attributes)
    }

    pub(super) fn authorize(&self, verb: &str, target: &Target) -> Result<(), ApiError> {
        self.check(&Attributes::of(verb, target))
    }

    pub(super) fn check(&self, attributes: &Attributes) -> Result<(), ApiError> {
        self.authorizer.authorize(self.cache(), &self.user, attributes)
    }

    fn cache(&self) -> &Cache {
        self.history.cache()
    }

    /// For a user who may see the record.
    pub(super) fn describe(&self, record: &Record) -> proto::Record {
        let Target { resource, key, .. } = &record.target;
        // In the version in which they were stored, so that neither a definition nor a webhook is needed.
        let states = record.after().and_then(|after| Some([record.before()?.to_value(), after.to_value()]));
        let Some(states) = states else { return record.to_message() };
        let mut states = without_secrets(resource, states);
        let values_hidden = self.may_change(record).is_err();
        if values_hidden {
            let live = self.cache().get(resource, key).map(|live| live.stored().to_value());
            states = outline(states.each_ref(), &live.unwrap_or_default());
        }
        let [before, after] = states.map(|state| state.to_string());
        proto::Record { before, after, values_hidden, ..record.to_message() }
    }
}

fn parse_token(token: &str) -> Result<(ChangeId, &str), ApiError> {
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
                ChangeType::Created => Sent::Created,
                ChangeType::Updated => Sent::Updated,
                ChangeType::Deleted => Sent::Deleted,
                ChangeType::Evicted => Sent::Evicted,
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
