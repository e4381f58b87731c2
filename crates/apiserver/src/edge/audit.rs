//! The stage that writes one `audit.k8s.io/v1` Event for each request, at the level `Metadata`.
//!
//! An event holds no body, no header but `User-Agent`, no error message and only known query parameters, because
//! any of those can quote a Secret or a credential.

mod file;

use std::{borrow::Cow, collections::BTreeMap, net::IpAddr, sync::Arc};

use flyball_api::{ApiError, ErrorReason, SmolStr};
use http::{HeaderMap, Uri, header::USER_AGENT, request::Parts};
use itertools::Itertools;
use jiff::Timestamp;
use serde::Serialize;
use uuid::Uuid;

pub use self::file::AuditLog;
use super::{
    limits::Peer,
    reply::Reply,
    request::{RequestTarget, Verb},
};
use crate::{Answer, User, task::AnnotationSink};

/// The query parameters whose values are logged. The others, such as exec's `command`, are left out.
const LOGGED_PARAMETERS: [&str; 28] = [
    "allowWatchBookmarks",
    "container",
    "dryRun",
    "fieldManager",
    "fieldSelector",
    "fieldValidation",
    "follow",
    "force",
    "gracePeriodSeconds",
    "labelSelector",
    "limit",
    "limitBytes",
    "orphanDependents",
    "ports",
    "previous",
    "propagationPolicy",
    "resourceVersion",
    "resourceVersionMatch",
    "sendInitialEvents",
    "sinceSeconds",
    "stderr",
    "stdin",
    "stdout",
    "tailLines",
    "timeout",
    "timeoutSeconds",
    "tty",
    "watch",
];
/// Text that a client chooses is cut to this, so that a few requests cannot rotate the others out of the log.
const MAX_TEXT_BYTES: usize = 1024;
const RESOURCES_ANNOTATION: &str = "flyball/resources";
/// nginx's code for a client that left before its answer began.
const CLIENT_CLOSED_REQUEST: u16 = 499;

/// A request's line, which the stages fill in. It is written when it is dropped, so also for a request that is
/// cancelled. Without an audit log it is empty, and its methods do nothing.
pub struct AuditEntry(Option<Box<Pending>>);

struct Pending {
    log: AuditLog,
    event: Event,
    annotations: AnnotationSink,
}

#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
struct Event {
    kind: &'static str,
    api_version: &'static str,
    level: &'static str,
    #[serde(rename = "auditID")]
    audit_id: String,
    stage: &'static str,
    #[serde(rename = "requestURI")]
    request_uri: String,
    verb: String,
    user: UserInfo,
    #[serde(skip_serializing_if = "Option::is_none")]
    impersonated_user: Option<UserInfo>,
    #[serde(rename = "sourceIPs", skip_serializing_if = "Option::is_none")]
    source_ips: Option<[IpAddr; 1]>,
    #[serde(skip_serializing_if = "String::is_empty")]
    user_agent: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    object_ref: Option<ObjectReference>,
    response_status: Status,
    request_received_timestamp: String,
    stage_timestamp: String,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    annotations: BTreeMap<Cow<'static, str>, Cow<'static, str>>,
}

#[derive(Clone, Default, Serialize)]
struct UserInfo {
    #[serde(skip_serializing_if = "String::is_empty")]
    username: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    uid: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    groups: Vec<SmolStr>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    extra: BTreeMap<String, Vec<String>>,
}

/// The parts that are not empty, by their names in Kubernetes.
type ObjectReference = BTreeMap<&'static str, String>;

#[derive(Clone, Default, Serialize)]
struct Status {
    metadata: BTreeMap<(), ()>,
    #[serde(skip_serializing_if = "Option::is_none")]
    status: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<&'static str>,
    code: u16,
}

impl AuditEntry {
    pub fn begin(log: Option<&AuditLog>, head: &Parts) -> Self {
        let Some(log) = log else { return Self(None) };
        let user_agent = head.headers.get(USER_AGENT).and_then(|value| value.to_str().ok());
        let event = Event {
            kind: "Event",
            api_version: "audit.k8s.io/v1",
            level: "Metadata",
            audit_id: Uuid::new_v4().to_string(),
            stage: "ResponseComplete",
            request_uri: loggable_uri(&head.uri),
            verb: abridge(&head.method.as_str().to_lowercase()),
            user: UserInfo::default(),
            impersonated_user: None,
            source_ips: head.extensions.get::<Arc<Peer>>().map(|peer| [peer.address.ip().to_canonical()]),
            user_agent: abridge(user_agent.unwrap_or_default()),
            object_ref: None,
            response_status: Status { code: CLIENT_CLOSED_REQUEST, ..Status::default() },
            request_received_timestamp: now(),
            stage_timestamp: String::new(),
            annotations: BTreeMap::new(),
        };
        Self::of(log, event)
    }

    /// For one call of this entry's batch.
    pub fn for_batched_call(&self) -> Self {
        let Some(Pending { log, event: batch, .. }) = self.0.as_deref() else { return Self(None) };
        let annotations = [("flyball/batch".into(), batch.audit_id.clone().into())].into();
        Self::of(log, Event { audit_id: Uuid::new_v4().to_string(), annotations, ..batch.clone() })
    }

    fn of(log: &AuditLog, event: Event) -> Self {
        Self(Some(Box::new(Pending { log: log.clone(), event, annotations: AnnotationSink::default() })))
    }

    pub fn is_logged(&self) -> bool {
        self.0.is_some()
    }

    pub fn annotation_sink(&self) -> Option<AnnotationSink> {
        Some(self.0.as_ref()?.annotations.clone())
    }

    pub fn set_caller(&mut self, user: &User) {
        let Some(event) = self.event() else { return };
        event.user = UserInfo::of(user);
    }

    pub fn set_impersonated(&mut self, user: &User) {
        let Some(event) = self.event() else { return };
        event.impersonated_user = Some(UserInfo::of(user));
    }

    /// For an impersonation that was refused, whose groups and extras are the client's unchecked text.
    pub fn set_impersonated_name(&mut self, name: &str) {
        let Some(event) = self.event() else { return };
        event.impersonated_user = Some(UserInfo { username: abridge(name), ..UserInfo::default() });
    }

    pub fn set_request(&mut self, verb: &Verb, target: &RequestTarget) {
        let Some(event) = self.event() else { return };
        event.verb = abridge(verb.as_str());
        event.object_ref = object_reference(target);
        if let RequestTarget::Collections(selections) = target
            && selections.len() > 1
        {
            let resources = selections.iter().map(|selection| selection.resource.as_str()).join(",");
            event.annotations.insert(RESOURCES_ANNOTATION.into(), resources.into());
        }
    }

    pub fn set_decision(&mut self, is_allowed: bool) {
        let Some(event) = self.event() else { return };
        let decision = if is_allowed { "allow" } else { "forbid" };
        event.annotations.insert("authorization.k8s.io/decision".into(), decision.into());
    }

    /// A stream is logged when it opens, since it may stay open for days.
    pub fn set_reply(&mut self, reply: &Reply, is_stream: bool) {
        let Some(event) = self.event() else { return };
        if is_stream {
            event.stage = "ResponseStarted";
        }
        if let (Reply::Written(_, written), Some(reference)) = (reply, &mut event.object_ref)
            && let Answer::Object(object) = &written.answer
        {
            reference.insert("name", object.key().name.to_string());
        }
    }

    /// `outcome` holds the HTTP status code of a success, whichever protocol carries it.
    pub fn finish(mut self, outcome: Result<u16, &ApiError>) {
        let Some(event) = self.event() else { return };
        let reason = outcome.err().map(|error| error.reason).map(ErrorReason::as_str);
        let code = outcome.unwrap_or_else(ApiError::http_code);
        event.response_status =
            Status { status: reason.map(|_| "Failure"), reason, code, ..Status::default() };
    }

    /// Tells the client which line is its request's.
    pub fn add_id_to(&self, headers: &mut HeaderMap) {
        if let Some(id) = self.0.as_ref().and_then(|pending| pending.event.audit_id.parse().ok()) {
            headers.insert("audit-id", id);
        }
    }

    fn event(&mut self) -> Option<&mut Event> {
        Some(&mut self.0.as_mut()?.event)
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        let annotations = std::mem::take(&mut *self.annotations.lock());
        // A policy's author chooses its keys, and may not replace what the server has noted.
        for (key, value) in annotations {
            self.event.annotations.entry(key.into()).or_insert(value.into());
        }
        // A watch that began names only served resources, and cutting them would hide what it reads.
        if self.event.response_status.code != 200
            && let Some(resources) = self.event.annotations.get_mut(RESOURCES_ANNOTATION)
        {
            *resources = abridge(resources).into();
        }
        self.event.stage_timestamp = now();
        self.log.append(&serde_json::to_vec(&self.event).expect("an event is plain data"));
    }
}

impl UserInfo {
    fn of(user: &User) -> Self {
        let (groups, extra) = (user.groups.clone(), user.extra.clone());
        Self { username: abridge(&user.name), uid: abridge(&user.uid), groups, extra }
    }
}

fn object_reference(target: &RequestTarget) -> Option<ObjectReference> {
    let (resource, version, subresource) = target.resource()?;
    let (namespace, name) = match target {
        RequestTarget::Object(target) => (&*target.key.namespace, &*target.key.name),
        RequestTarget::Objects(targets) if targets.len() == 1 => ("", &*targets[0].key.name),
        RequestTarget::Collections(selections) => {
            let first = selections.first()?;
            (&*first.namespace, first.fields.required("metadata.name").map_or("", SmolStr::as_str))
        }
        _ => ("", ""),
    };
    let parts = [
        ("resource", resource.plural()),
        ("apiGroup", resource.group()),
        ("apiVersion", version),
        ("namespace", namespace),
        ("name", name),
        ("subresource", subresource),
    ];
    Some(
        parts
            .into_iter()
            .filter(|(_, text)| !text.is_empty())
            .map(|(key, text)| (key, abridge(text)))
            .collect(),
    )
}

fn loggable_uri(uri: &Uri) -> String {
    let is_logged = |pair: &&str| LOGGED_PARAMETERS.contains(&pair.split('=').next().unwrap_or_default());
    let query = uri.query().unwrap_or_default().split('&').filter(is_logged).join("&");
    abridge(&[uri.path(), if query.is_empty() { "" } else { "?" }, &query].concat())
}

fn abridge(text: &str) -> String {
    text[..text.floor_char_boundary(MAX_TEXT_BYTES)].to_owned()
}

/// Kubernetes' `MicroTime` has exactly six digits after the point.
fn now() -> String {
    format!("{:.6}", Timestamp::now())
}
