//! The writes that cross the network, and how it can tamper with them.

use std::{fmt, iter};

use bytes::{Buf, Bytes};
use flyball_api::{
    ApiError,
    proto::{
        BatchRequest, BatchResponse, BatchedWrite, CreateRequest, DeleteCollectionRequest, DeleteRequest,
        PatchRequest, ReplaceRequest, Target, WriteOptions, WriteResponse, batched_write::Verb,
        write_outcome,
    },
};
use itertools::Itertools;
use prost::Message;
use serde_json::Value;

use crate::state::ROLLING;

/// Something that keeps a cluster safe, and that the network can defeat with no change to the daemons.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Safeguard {
    /// A leader's write names its term. The network strips that.
    Fencing,
    /// A key is not planned again before the cache shows its last writes. The network misreports their revision.
    ReadYourWrites,
    /// A create or an adoption requires a living owner. The network strips that.
    OwnerPrecondition,
    /// A workload is checked when its configuration may have changed. The network makes that a dry run.
    ConfigCheck,
    /// A rollout that fails is taken back. The network makes that a dry run.
    Rollback,
    /// A rollback names the revision of the workload that has failed. The network strips that.
    RollbackPrecondition,
}

/// A call that writes.
pub enum Call {
    Single(Box<Write>),
    /// A write that the network has dropped leaves its position empty, which the server refuses.
    Batch(Vec<Option<Write>>),
}

#[derive(Clone)]
pub enum Write {
    Create(CreateRequest),
    Replace(ReplaceRequest),
    Patch(PatchRequest),
    Delete(DeleteRequest),
    DeleteCollection(DeleteCollectionRequest),
}

/// Evaluates `$body` with `$request` bound to the request, whichever its type.
macro_rules! with_request {
    ($write:expr, $request:ident => $body:expr) => {
        match $write {
            Write::Create($request) => $body,
            Write::Replace($request) => $body,
            Write::Patch($request) => $body,
            Write::Delete($request) => $body,
            Write::DeleteCollection($request) => $body,
        }
    };
}

impl Call {
    /// Nothing, if `method` is a read.
    pub fn decode(method: &str, body: &Bytes) -> Option<Self> {
        let write = match method {
            "Create" => Write::Create(unframe(body)?),
            "Replace" => Write::Replace(unframe(body)?),
            "Patch" => Write::Patch(unframe(body)?),
            "Delete" => Write::Delete(unframe(body)?),
            "DeleteCollection" => Write::DeleteCollection(unframe(body)?),
            "Batch" => {
                let writes = unframe::<BatchRequest>(body)?.writes.into_iter();
                return Some(Self::Batch(writes.map(|write| write.verb.map(Write::from)).collect()));
            }
            _ => return None,
        };
        Some(Self::Single(write.into()))
    }

    pub fn writes(&self) -> impl Iterator<Item = &Write> {
        let (single, batch) = match self {
            Self::Single(write) => (Some(&**write), &[][..]),
            Self::Batch(writes) => (None, &writes[..]),
        };
        single.into_iter().chain(batch.iter().flatten())
    }

    /// The term of the writes that are not events. Events can be left over from an earlier term.
    pub fn term(&self) -> Option<u64> {
        self.writes().min_by_key(|write| write.is_event())?.term()
    }

    /// Nothing, if no other write is left.
    pub fn without_events(self, is_dropped: impl Fn(&Write) -> bool) -> Option<Self> {
        let kept = |write: Option<Write>| write.filter(|write| !(write.is_event() && is_dropped(write)));
        let call = match self {
            Self::Single(write) => Self::Single(kept(Some(*write))?.into()),
            Self::Batch(writes) => Self::Batch(writes.into_iter().map(kept).collect()),
        };
        let is_left = call.writes().next().is_some();
        is_left.then_some(call)
    }

    pub fn encode_without(&self, removed: Option<Safeguard>) -> Bytes {
        match self {
            Self::Single(write) => with_request!(write.without(removed), request => frame(&request)),
            Self::Batch(writes) => {
                let batched = |write: &Option<Write>| BatchedWrite {
                    verb: write.as_ref().and_then(|write| write.without(removed).into_verb()),
                };
                frame(&BatchRequest { writes: writes.iter().map(batched).collect() })
            }
        }
    }

    /// The writes that one piece of a batch's reply refuses.
    pub fn refusals(&self, reply: &Bytes) -> Vec<(&Write, ApiError)> {
        let Self::Batch(writes) = self else { return Vec::new() };
        let outcomes = messages::<BatchResponse>(reply).flat_map(|reply| reply.outcomes);
        let refusals = outcomes.filter_map(|outcome| match outcome.result? {
            write_outcome::Result::Refused(refusal) => {
                Some((writes.get(outcome.position as usize)?.as_ref()?, refusal.into()))
            }
            write_outcome::Result::Done(_) => None,
        });
        refusals.collect()
    }

    /// The reply, changed to say that every cache shows the writes already.
    pub fn without_revisions(&self, reply: Bytes) -> Bytes {
        if let Self::Single(_) = self {
            return unframe(&reply).map_or(reply, |reply| frame(&WriteResponse { revision: 0, ..reply }));
        }
        let mut outcomes: Vec<_> = messages::<BatchResponse>(&reply).flat_map(|it| it.outcomes).collect();
        for outcome in &mut outcomes {
            if let Some(write_outcome::Result::Done(done)) = &mut outcome.result {
                done.revision = 0;
            }
        }
        frame(&BatchResponse { outcomes })
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.writes().format(", ").fmt(f)
    }
}

impl From<Verb> for Write {
    fn from(verb: Verb) -> Self {
        match verb {
            Verb::Create(request) => Self::Create(request),
            Verb::Patch(request) => Self::Patch(request),
            Verb::Delete(request) => Self::Delete(request),
        }
    }
}

impl Write {
    fn into_verb(self) -> Option<Verb> {
        match self {
            Self::Create(request) => Some(Verb::Create(request)),
            Self::Patch(request) => Some(Verb::Patch(request)),
            Self::Delete(request) => Some(Verb::Delete(request)),
            Self::Replace(_) | Self::DeleteCollection(_) => None,
        }
    }

    pub fn is_event(&self) -> bool {
        self.resource() == "events" && matches!(self, Self::Create(_) | Self::Patch(_))
    }

    pub fn term(&self) -> Option<u64> {
        Some(with_request!(self, request => request.options.as_ref())?.term.as_ref()?.revision)
    }

    fn without(&self, removed: Option<Safeguard>) -> Self {
        let mut write = self.clone();
        write.remove(removed);
        write
    }

    fn remove(&mut self, removed: Option<Safeguard>) {
        match removed {
            Some(Safeguard::Fencing) => self.options().term = None,
            Some(Safeguard::OwnerPrecondition) => self.options().live_owner = None,
            Some(Safeguard::ConfigCheck) => {
                self.options().dry_run |=
                    self.patch_of_workload().is_some_and(|patch| patch["spec"].is_null());
            }
            Some(Safeguard::Rollback) => {
                self.options().dry_run |=
                    self.patch_of_workload().is_some_and(|patch| patch["spec"].is_object());
            }
            Some(Safeguard::RollbackPrecondition) => {
                if let (Some(mut patch), Self::Patch(request)) = (self.patch_of_workload(), &mut *self) {
                    patch["metadata"].as_object_mut().and_then(|metadata| metadata.remove("resourceVersion"));
                    request.json = patch.to_string();
                }
            }
            Some(Safeguard::ReadYourWrites) | None => {}
        }
    }

    /// What a leader patches into a Deployment, StatefulSet or DaemonSet, unless it only collects garbage.
    fn patch_of_workload(&self) -> Option<Value> {
        let Self::Patch(PatchRequest { target: Some(target), options: Some(options), json, .. }) = self
        else {
            return None;
        };
        let is_workload = ROLLING.contains(&target.resource.as_str()) && target.subresource.is_empty();
        let is_collection = json.contains("finalizers") || json.contains("ownerReferences");
        serde_json::from_str(json).ok().filter(|_| is_workload && options.term.is_some() && !is_collection)
    }

    fn options(&mut self) -> &mut WriteOptions {
        with_request!(self, request => request.options.get_or_insert_default())
    }

    pub fn resource(&self) -> &str {
        match self {
            Self::DeleteCollection(request) => request.selection.as_ref().map_or("", |it| &it.resource),
            _ => self.target().map_or("", |target| &target.resource),
        }
    }

    fn target(&self) -> Option<&Target> {
        match self {
            Self::Create(CreateRequest { target, .. })
            | Self::Replace(ReplaceRequest { target, .. })
            | Self::Patch(PatchRequest { target, .. })
            | Self::Delete(DeleteRequest { target, .. }) => target.as_ref(),
            Self::DeleteCollection(_) => None,
        }
    }
}

/// Such as `patch pods/web/status`.
impl fmt::Display for Write {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = match self {
            Self::Create(_) => "create",
            Self::Replace(_) => "replace",
            Self::Patch(_) => "patch",
            Self::Delete(_) | Self::DeleteCollection(_) => "delete",
        };
        write!(f, "{verb} {}", self.resource())?;
        let path = self.target().into_iter().flat_map(|target| [&target.name, &target.subresource]);
        path.filter(|part| !part.is_empty()).try_for_each(|part| write!(f, "/{part}"))
    }
}

fn unframe<M: Message + Default>(body: &Bytes) -> Option<M> {
    messages(body).next()
}

/// A server may put several messages into one piece of a body.
fn messages<M: Message + Default>(mut body: &[u8]) -> impl Iterator<Item = M> {
    iter::from_fn(move || {
        let (_flag, length) = (body.try_get_u8().ok()?, body.try_get_u32().ok()?);
        M::decode(body.split_off(..length as usize)?).ok()
    })
}

fn frame(message: &impl Message) -> Bytes {
    let message = message.encode_to_vec();
    let length = u32::try_from(message.len()).expect("it came in a frame of this size");
    [&[0][..], &length.to_be_bytes(), &message].concat().into()
}
