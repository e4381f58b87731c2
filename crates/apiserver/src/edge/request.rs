//! A request as the stages see it, whichever protocol carried it.

use std::sync::Arc;

use axum::body::Body;
use flyball_api::{
    ApiError, ErrorReason, ResourceId, Revision, SmolStr,
    document::{Document, RepeatedKey},
    proto,
};
use futures::stream::BoxStream;

use super::{
    head::Head,
    limits::{Asked, BodyReader, Flow},
    reply::Style,
};
use crate::{
    Candidacy, ChangeId, Deletion, ListOptions, PatchType, Progress, Selection, Target, User, WatchStart,
    WriteOptions, pki::CertificateIdentity,
};

/// Enough to authorize it, audit it and find its route. The costly part of decoding waits until it has its turn.
pub struct Request {
    pub user: Arc<User>,
    pub verb: Verb,
    pub target: RequestTarget,
    pub options: Options,
    /// Still unread, unless the target is inside it.
    pub body: BodyReader,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verb {
    Get,
    List,
    Watch,
    Create,
    Update,
    Patch,
    Delete,
    DeleteCollection,
    /// Taking the API server's calls for a node.
    Attend,
    History,
    Undo,
    /// On a path that names no resource, or for a proxy where no other verb fits: the HTTP method, in lower case.
    Method(SmolStr),
}

impl Verb {
    pub fn as_str(&self) -> &str {
        match self {
            Self::Get => "get",
            Self::List => "list",
            Self::Watch => "watch",
            Self::Create => "create",
            Self::Update => "update",
            Self::Patch => "patch",
            Self::Delete => "delete",
            Self::DeleteCollection => "deletecollection",
            Self::Attend => "attend",
            Self::History => "history",
            Self::Undo => "undo",
            Self::Method(method) => method,
        }
    }

    pub fn is_read(&self) -> bool {
        matches!(self, Self::Get | Self::List | Self::History)
    }

    pub fn takes_body(&self) -> bool {
        matches!(self, Self::Create | Self::Update | Self::Patch | Self::Delete | Self::DeleteCollection)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum RequestTarget {
    Object(Target),
    /// The nodes of one agent.
    Objects(Vec<Target>),
    /// Only a gRPC watch has several.
    Collections(Vec<Selection>),
    /// A path that names no resource.
    Path(String),
}

impl RequestTarget {
    /// The resource, version and subresource of the first object or collection.
    pub fn resource(&self) -> Option<(&ResourceId, &str, &str)> {
        let object = match self {
            Self::Object(target) => target,
            Self::Objects(targets) => targets.first()?,
            Self::Collections(all) => return all.first().map(|first| (&first.resource, &*first.version, "")),
            Self::Path(_) => return None,
        };
        Some((&object.resource, &object.version, &object.subresource))
    }

    /// In the terms of a FlowSchema.
    pub fn asked(&self) -> Asked<'_> {
        let namespace = match self {
            Self::Object(target) => &target.key.namespace,
            Self::Collections(all) => all.first().map_or("", |first| &first.namespace),
            Self::Objects(_) => "",
            Self::Path(path) => return Asked::Path(path),
        };
        let (group, resource, subresource) =
            self.resource().map(|(id, _, part)| (id.group(), id.plural(), part)).unwrap_or_default();
        Asked::Resource { group, resource, subresource, namespace }
    }
}

/// A request's options, as its protocol spells them.
pub enum Options {
    Http(Box<Head>),
    Grpc(Decoder),
}

/// Takes the request's body.
pub type Decoder = Box<dyn FnOnce(&[u8]) -> Result<(Operation, Style), ApiError> + Send>;

/// What a handler is asked to do: a request whose options and body are decoded.
pub enum Operation {
    Get {
        target: Target,
        not_older_than: Revision,
    },
    List(Selection, ListOptions),
    Watch(Vec<Selection>, WatchStart, Progress),
    Create(Target, crate::Body, WriteOptions),
    Replace(Target, crate::Body, WriteOptions),
    Patch(Target, PatchType, crate::Body, WriteOptions),
    Delete(Target, Deletion, WriteOptions),
    DeleteCollection(Selection, Deletion, WriteOptions),
    /// Each call with the name of its method.
    Batch(Vec<(&'static str, Result<Request, ApiError>)>),
    Discover,
    History(proto::HistoryRequest),
    Undo {
        target: Target,
        id: Option<ChangeId>,
        dry_run: bool,
    },
    /// With the candidate's heartbeats.
    Campaign(Candidacy, Incoming<()>),
    Attend(Vec<String>),
    /// The first frame, and the others.
    Answer(proto::AnswerFrame, Incoming<proto::AnswerFrame>),
    Cluster(ClusterCall),
    /// For a route that speaks HTTP itself.
    Http {
        head: Box<Head>,
        body: Body,
        flow: Arc<Flow>,
    },
}

/// What a client goes on sending after its first message.
pub type Incoming<T> = BoxStream<'static, Result<T, ApiError>>;

pub enum ClusterCall {
    Backup(proto::BackupRequest),
    Issue(proto::IssueRequest),
    Invite(proto::InviteRequest),
    Join(proto::JoinRequest),
    /// With the certificate of the connection.
    Renew(Option<Arc<CertificateIdentity>>),
    Revoke(proto::RevokeRequest),
    ListCredentials,
}

pub fn no_such_method() -> ApiError {
    ApiError::new(
        ErrorReason::MethodNotAllowed,
        "the server does not allow this method on the requested resource",
    )
}

impl From<Document> for crate::Body {
    fn from(Document { value, repeated, .. }: Document) -> Self {
        let describe = |repeated: &RepeatedKey| match &repeated.in_yaml {
            Some((line, key)) => format!("{repeated} (line {line}: key {key:?} already set in map)"),
            None => repeated.to_string(),
        };
        Self { value, duplicates: repeated.iter().map(describe).collect() }
    }
}
