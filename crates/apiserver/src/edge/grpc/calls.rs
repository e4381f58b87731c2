//! The methods of `proto/`, and the request that each one's message stands for.

use std::sync::Arc;

use axum::body::Body;
use bytes::Bytes;
use flyball_api::{
    ApiError, ObjectKey, Revision, document,
    proto::{self, batched_write},
};
use futures::{StreamExt, TryStreamExt, future::ready, stream};
use http::request::Parts;
use prost::Message;

use super::{framing, messages};
use crate::{
    Candidacy, ChangeId, ListOptions, PatchType, Progress, Target, User, WatchStart, WriteOptions,
    edge::{
        limits::{BodyReader, Flow, MAX_BODY_BYTES, SMALL_BODY_BYTES},
        reply::{Style, View},
        request::{ClusterCall, Decoder, Incoming, Operation, Options, Request, RequestTarget, Verb},
        table::Include,
        tunnel::Tunnel,
    },
    pki::CertificateIdentity,
    registry::{LEASES, NODES},
};

/// With the object that crosses it, a page stays near the 4 MiB that gRPC clients take by default.
const PAGE_BYTES: usize = 2 << 20;
const MAX_BATCH_WRITES: usize = 256;
/// A watch selects each resource at most once, and large clusters serve some hundreds.
const MAX_WATCH_SELECTIONS: usize = 4096;
/// For a call that carries names and selectors, and no object.
const MAX_QUERY_BYTES: usize = 512 << 10;

macro_rules! methods {
    ($($service:ident: $($method:ident)*;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Method { $($($method,)*)* }

        impl Method {
            pub const ALL: &[Self] = &[$($(Self::$method,)*)*];

            pub fn name(self) -> &'static str {
                match self { $($(Self::$method => stringify!($method),)*)* }
            }

            pub fn path(self) -> &'static str {
                match self {
                    $($(Self::$method => concat!("/flyball.v1.", stringify!($service), "/", stringify!($method)),)*)*
                }
            }
        }
    };
}

methods! {
    Objects: Discover Get List Watch Create Replace Patch Delete DeleteCollection Batch History Undo;
    Elections: Campaign;
    Nodes: Attend Answer;
    Cluster: Backup Issue Invite Join Renew Revoke ListCredentials;
}

/// A request less its user and its body.
struct Call {
    verb: Verb,
    target: RequestTarget,
    decode: Decoder,
}

/// What a message is parsed with.
struct Context<'a> {
    user: &'a Arc<User>,
    head: &'a Parts,
    tunnel: &'a Tunnel,
    /// The messages that follow, in a stream.
    rest: Incoming<Bytes>,
}

impl Method {
    pub fn at(path: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|method| method.path() == path)
    }

    /// Reads as much of `body` as it takes to learn the target. `tunnel` knows which node an answer is from.
    pub async fn parse(
        self,
        user: Arc<User>,
        head: Parts,
        body: Body,
        flow: &Arc<Flow>,
        tunnel: &Tunnel,
    ) -> Result<Request, ApiError> {
        let (mut body, max_bytes) = (BodyReader::new(body), self.max_message_bytes());
        if let Some(verb) = self.verb_with_object()
            && let Some(target) = BodyReader::in_time(framing::leading_target(&mut body, flow)).await??
        {
            return Ok(self.unread_write(verb, target)?.into_request(user, body));
        }
        let context = |rest| Context { user: &user, head: &head, tunnel, rest };
        if matches!(self, Self::Campaign | Self::Answer) {
            let first = BodyReader::in_time(framing::next_message(&mut body, flow, max_bytes)).await??;
            let first = first.ok_or_else(|| ApiError::bad_request("the stream has no message"))?;
            let rest = stream::try_unfold((body, flow.clone()), move |(mut body, flow)| async move {
                let message = framing::next_message(&mut body, &flow, max_bytes).await?;
                Ok(message.map(|message| (message, (body, flow))))
            });
            let call = self.call(&first, context(rest.boxed()))?;
            return Ok(call.into_request(user, BodyReader::default()));
        }
        body.read_to_end(flow, max_bytes).await?;
        let call = self.call(framing::only_message(body.bytes())?, context(stream::empty().boxed()))?;
        // These wait in memory, where each takes far more than it does in the message.
        let target_bytes = match &call.target {
            RequestTarget::Objects(targets) => size_of_val(&targets[..]),
            RequestTarget::Collections(selections) => size_of_val(&selections[..]),
            RequestTarget::Object(_) | RequestTarget::Path(_) => 0,
        };
        if target_bytes > SMALL_BODY_BYTES {
            body.charge(flow, target_bytes)?;
        }
        Ok(call.into_request(user, body))
    }

    fn max_message_bytes(self) -> usize {
        match self {
            Self::Create | Self::Replace | Self::Patch | Self::Batch | Self::Answer => MAX_BODY_BYTES,
            // It needs no credentials.
            Self::Join => SMALL_BODY_BYTES,
            _ => MAX_QUERY_BYTES,
        }
    }

    fn verb_with_object(self) -> Option<Verb> {
        match self {
            Self::Create => Some(Verb::Create),
            Self::Replace => Some(Verb::Update),
            Self::Patch => Some(Verb::Patch),
            _ => None,
        }
    }

    /// A write of which only the target has been read.
    fn unread_write(self, verb: Verb, target: proto::Target) -> Result<Call, ApiError> {
        let target = RequestTarget::Object(write_target(&verb, Some(target))?);
        let authorized = target.clone();
        let decode = Box::new(move |body: &[u8]| {
            let call = self.write(framing::only_message(body)?)?;
            // Protobuf lets a field occur again, and merges the two.
            if call.target != authorized {
                return Err(ApiError::bad_request("the request has two targets"));
            }
            (call.decode)(body)
        });
        Ok(Call { verb, target, decode })
    }

    fn write(self, message: &[u8]) -> Result<Call, ApiError> {
        match self {
            Self::Create => create(decode(message)?),
            Self::Replace => replace(decode(message)?),
            Self::Patch => patch(decode(message)?),
            _ => delete(decode(message)?),
        }
    }

    fn call(self, message: &[u8], context: Context) -> Result<Call, ApiError> {
        let own_path = |operation| {
            Call::decoded(Verb::Method("post".into()), RequestTarget::Path(self.path().into()), operation)
        };
        let cluster = |call| own_path(Operation::Cluster(call));
        Ok(match self {
            Self::Discover => {
                Call::decoded(Verb::Get, RequestTarget::Path("/apis".into()), Operation::Discover)
            }
            Self::Get => get(decode(message)?)?,
            Self::List => list(decode(message)?)?,
            Self::Watch => watch(message)?,
            Self::Create | Self::Replace | Self::Patch | Self::Delete => self.write(message)?,
            Self::DeleteCollection => delete_collection(decode(message)?)?,
            Self::Batch => own_path(batch(message, context.user)?),
            Self::History => history(decode(message)?),
            Self::Undo => undo(decode(message)?)?,
            Self::Campaign => campaign(decode(message)?, context.rest),
            Self::Attend => {
                let proto::AttendRequest { nodes } = decode(message)?;
                let target = RequestTarget::Objects(nodes.iter().map(|name| node(name)).collect());
                Call::decoded(Verb::Attend, target, Operation::Attend(nodes))
            }
            Self::Answer => {
                let first: proto::AnswerFrame = decode(message)?;
                let target = RequestTarget::Object(node(&context.tunnel.node_of(&first.call_id)?));
                let rest = context.rest.and_then(|frame| ready(Message::decode(frame).map_err(undecodable)));
                Call::decoded(Verb::Attend, target, Operation::Answer(first, rest.boxed()))
            }
            Self::Backup => cluster(ClusterCall::Backup(decode(message)?)),
            Self::Issue => cluster(ClusterCall::Issue(decode(message)?)),
            Self::Invite => cluster(ClusterCall::Invite(decode(message)?)),
            Self::Join => cluster(ClusterCall::Join(decode(message)?)),
            Self::Renew => cluster(ClusterCall::Renew(
                context.head.extensions.get::<Arc<CertificateIdentity>>().cloned(),
            )),
            Self::Revoke => cluster(ClusterCall::Revoke(decode(message)?)),
            Self::ListCredentials => cluster(ClusterCall::ListCredentials),
        })
    }
}

impl Call {
    fn decoded(verb: Verb, target: RequestTarget, operation: Operation) -> Self {
        Self::styled(verb, target, operation, Style::default())
    }

    fn styled(verb: Verb, target: RequestTarget, operation: Operation, style: Style) -> Self {
        Self { verb, target, decode: Box::new(move |_| Ok((operation, style))) }
    }

    /// `operation` is put off, because it parses JSON.
    fn write(
        verb: Verb,
        target: Option<proto::Target>,
        options: Option<proto::WriteOptions>,
        operation: impl FnOnce(Target, WriteOptions) -> Result<Operation, ApiError> + Send + 'static,
    ) -> Result<Self, ApiError> {
        let (target, options) = (write_target(&verb, target)?, options.unwrap_or_default());
        let style = Style { is_quiet: options.quiet, ..Style::default() };
        Ok(Self {
            verb,
            target: RequestTarget::Object(target.clone()),
            decode: Box::new(move |_| Ok((operation(target, options.into())?, style))),
        })
    }

    fn into_request(self, user: Arc<User>, body: BodyReader) -> Request {
        Request { user, verb: self.verb, target: self.target, options: Options::Grpc(self.decode), body }
    }
}

fn get(request: proto::GetRequest) -> Result<Call, ApiError> {
    let target = messages::target(request.target)?;
    let view = if request.as_table { View::Table(Include::Metadata) } else { View::Whole };
    let style = Style { view, with_managed_fields: request.with_managed_fields, ..Style::default() };
    let operation = Operation::Get { target: target.clone(), not_older_than: Revision::ZERO };
    Ok(Call::styled(Verb::Get, RequestTarget::Object(target), operation, style))
}

fn list(request: proto::ListRequest) -> Result<Call, ApiError> {
    let mut selection = messages::selection(request.selection)?;
    // Cells show more than metadata, so they need the right to more.
    selection.metadata_only &= !request.as_table;
    let view = match (request.as_table, selection.metadata_only) {
        (true, _) => View::Table(Include::Metadata),
        (false, true) => View::Metadata,
        (false, false) => View::Whole,
    };
    let style = Style { view, with_managed_fields: request.with_managed_fields, ..Style::default() };
    let options = ListOptions {
        limit: request.limit as usize,
        limit_bytes: PAGE_BYTES,
        continue_token: request.continue_token,
        ..ListOptions::default()
    };
    let target = RequestTarget::Collections(vec![selection.clone()]);
    Ok(Call::styled(Verb::List, target, Operation::List(selection, options), style))
}

fn watch(message: &[u8]) -> Result<Call, ApiError> {
    if count_items(message)? > MAX_WATCH_SELECTIONS {
        return Err(ApiError::bad_request(format_args!(
            "a watch has at most {MAX_WATCH_SELECTIONS} selections"
        )));
    }
    let request: proto::WatchRequest = decode(message)?;
    let selections: Vec<_> =
        request.selections.into_iter().map(Some).map(messages::selection).collect::<Result<_, _>>()?;
    let start = match request.resume_after {
        0 => WatchStart::Snapshot { not_older_than: Revision(request.not_older_than) },
        revision => WatchStart::After(Revision(revision)),
    };
    let progress = if request.report_progress { Progress::Always } else { Progress::Bookmarks };
    let style = Style { with_managed_fields: request.with_managed_fields, ..Style::default() };
    let target = RequestTarget::Collections(selections.clone());
    Ok(Call::styled(Verb::Watch, target, Operation::Watch(selections, start, progress), style))
}

fn create(proto::CreateRequest { target, json, options }: proto::CreateRequest) -> Result<Call, ApiError> {
    Call::write(Verb::Create, target, options, move |target, options| {
        Ok(Operation::Create(target, read_json(&json)?, options))
    })
}

fn replace(proto::ReplaceRequest { target, json, options }: proto::ReplaceRequest) -> Result<Call, ApiError> {
    Call::write(Verb::Update, target, options, move |target, options| {
        Ok(Operation::Replace(target, read_json(&json)?, options))
    })
}

fn patch(request: proto::PatchRequest) -> Result<Call, ApiError> {
    use proto::patch_request::Type;
    let how = match Type::try_from(request.r#type).map_err(ApiError::bad_request)? {
        Type::Merge => PatchType::Merge,
        Type::Strategic => PatchType::Strategic,
        Type::Json => PatchType::Json,
        Type::Apply => PatchType::Apply { force: request.force },
    };
    let json = request.json;
    Call::write(Verb::Patch, request.target, request.options, move |target, options| {
        Ok(Operation::Patch(target, how, read_json(&json)?, options))
    })
}

fn delete(
    proto::DeleteRequest { target, deletion, options }: proto::DeleteRequest,
) -> Result<Call, ApiError> {
    Call::write(Verb::Delete, target, options, move |target, options| {
        Ok(Operation::Delete(target, messages::deletion(deletion)?, options))
    })
}

fn delete_collection(request: proto::DeleteCollectionRequest) -> Result<Call, ApiError> {
    let (selection, deletion) =
        (messages::selection(request.selection)?, messages::deletion(request.deletion)?);
    let target = RequestTarget::Collections(vec![selection.clone()]);
    let operation =
        Operation::DeleteCollection(selection, deletion, request.options.unwrap_or_default().into());
    Ok(Call::decoded(Verb::DeleteCollection, target, operation))
}

fn batch(message: &[u8], user: &Arc<User>) -> Result<Operation, ApiError> {
    if count_items(message)? > MAX_BATCH_WRITES {
        return Err(ApiError::bad_request(format_args!("a batch holds at most {MAX_BATCH_WRITES} writes")));
    }
    let calls = decode::<proto::BatchRequest>(message)?.writes.into_iter().map(|write| {
        let (method, call) = match write.verb {
            Some(batched_write::Verb::Create(request)) => (Method::Create, create(request)),
            Some(batched_write::Verb::Patch(request)) => (Method::Patch, patch(request)),
            Some(batched_write::Verb::Delete(request)) => (Method::Delete, delete(request)),
            None => (Method::Batch, Err(ApiError::bad_request("a write has no verb"))),
        };
        (method.name(), call.map(|call| call.into_request(user.clone(), BodyReader::default())))
    });
    Ok(Operation::Batch(calls.collect()))
}

fn history(request: proto::HistoryRequest) -> Call {
    let key = ObjectKey::new(request.namespace.as_str(), request.name.as_str());
    let target = RequestTarget::Object(Target::new(request.resource.as_str(), key));
    Call::decoded(Verb::History, target, Operation::History(request))
}

fn undo(request: proto::UndoRequest) -> Result<Call, ApiError> {
    let Target { resource, key, .. } = messages::target(request.target)?;
    let (target, id) = (Target::new(resource, key), (request.id != 0).then_some(ChangeId(request.id)));
    let operation = Operation::Undo { target: target.clone(), id, dry_run: request.dry_run };
    Ok(Call::decoded(Verb::Undo, RequestTarget::Object(target), operation))
}

fn campaign(first: proto::Candidacy, rest: Incoming<Bytes>) -> Call {
    let proto::Candidacy { namespace, lease, identity, duration_seconds } = first;
    let candidacy = Candidacy { lease: ObjectKey::new(namespace, lease), identity, duration_seconds };
    let target = RequestTarget::Object(Target::new(LEASES, candidacy.lease.clone()));
    Call::decoded(Verb::Update, target, Operation::Campaign(candidacy, rest.map_ok(drop).boxed()))
}

/// A new object takes its name from its JSON, so a right that is limited to some names allows no create.
fn write_target(verb: &Verb, target: Option<proto::Target>) -> Result<Target, ApiError> {
    let mut target = messages::target(target)?;
    if *verb == Verb::Create && target.subresource.is_empty() {
        target.key.name = Default::default();
    }
    Ok(target)
}

fn node(name: &str) -> Target {
    Target::new(NODES, ObjectKey::cluster_wide(name))
}

fn read_json(json: &str) -> Result<crate::Body, ApiError> {
    Ok(document::read_json(json.as_bytes())?.into())
}

/// Counts the messages in field 1 without keeping them. Two bytes in the message can take hundreds in memory.
fn count_items(message: &[u8]) -> Result<usize, ApiError> {
    #[derive(Message)]
    struct Items {
        #[prost(message, repeated, tag = "1")]
        items: Vec<()>,
    }
    Ok(decode::<Items>(message)?.items.len())
}

fn decode<M: Message + Default>(message: &[u8]) -> Result<M, ApiError> {
    M::decode(message).map_err(undecodable)
}

fn undecodable(error: prost::DecodeError) -> ApiError {
    ApiError::bad_request(format_args!("cannot read the request's message: {error}"))
}
