//! The writes that cross the network, and how it can tamper with them.

use std::fmt;

use bytes::Bytes;
use flyball_api::proto::{
    CreateRequest, DeleteCollectionRequest, DeleteRequest, PatchRequest, ReplaceRequest, Target,
    WriteOptions, WriteResponse,
};
use prost::Message;
use serde_json::Value;

use crate::state::ROLLING;

/// A flag and a length come before each gRPC message.
const PREFIX_BYTES: usize = 5;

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

impl Write {
    /// Nothing, if `method` is a read.
    pub fn decode(method: &str, body: &Bytes) -> Option<Self> {
        match method {
            "Create" => unframe(body).map(Self::Create),
            "Replace" => unframe(body).map(Self::Replace),
            "Patch" => unframe(body).map(Self::Patch),
            "Delete" => unframe(body).map(Self::Delete),
            "DeleteCollection" => unframe(body).map(Self::DeleteCollection),
            _ => None,
        }
    }

    pub fn encode_without(&mut self, removed: Option<Safeguard>) -> Bytes {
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
        with_request!(self, request => frame(request))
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

    pub fn options(&mut self) -> &mut WriteOptions {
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

/// The reply to a write, changed to say that every cache shows it already.
pub fn without_revision(reply: Bytes) -> Bytes {
    unframe(&reply).map_or(reply, |reply| frame(&WriteResponse { revision: 0, ..reply }))
}

fn unframe<M: Message + Default>(body: &Bytes) -> Option<M> {
    M::decode(body.get(PREFIX_BYTES..)?).ok()
}

fn frame(message: &impl Message) -> Bytes {
    let message = message.encode_to_vec();
    let length = u32::try_from(message.len()).expect("it came in a frame of this size");
    [&[0][..], &length.to_be_bytes(), &message].concat().into()
}
