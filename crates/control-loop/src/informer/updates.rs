//! One endless, decoded stream out of as many watches as it takes.

use std::sync::Arc;

use flyball_api::{
    ApiError, ErrorReason, Object, ObjectKey, Resource, ResourceId, Revision,
    proto::{self, change::Type, watch_response::Part},
};
use flyball_client::{Backoff, Client, QUIET_FAILURES, is_worth_warning};
use futures::{StreamExt, stream, stream::BoxStream};
use tonic::Streaming;
use tracing::{info, warn};

use super::Interests;
use crate::{AnyChange, Snapshot};

pub(super) enum Update {
    Relist(Snapshot),
    Delta(Delta),
}

/// One message of a watch.
pub(super) struct Delta {
    revision: Revision,
    objects: Vec<Entry>,
    served: Vec<Resource>,
}

/// An object's new state, or `None` when it is gone.
type Entry = (ResourceId, ObjectKey, Option<Arc<dyn Object>>);

pub(super) struct Updates {
    client: Client,
    interests: Interests,
    watch: Option<Streaming<proto::WatchResponse>>,
    /// The revision of the last update that was returned.
    revision: Revision,
    can_resume: bool,
    failures: u32,
}

impl Updates {
    pub fn new(client: Client, interests: Interests) -> Self {
        Self { client, interests, watch: None, revision: Revision::ZERO, can_resume: false, failures: 0 }
    }

    /// Opens the watch at once. It is an error if the server refuses to resume after `revision`.
    pub async fn resumed_after(mut self, revision: Revision) -> Result<Self, ApiError> {
        (self.revision, self.can_resume) = (revision, true);
        self.watch = Some(self.client.watch(self.request()).await?);
        Ok(self)
    }

    pub fn into_stream(self) -> BoxStream<'static, Update> {
        stream::unfold(self, |mut updates| async { Some((updates.next().await, updates)) }).boxed()
    }

    async fn next(&mut self) -> Update {
        loop {
            match self.try_next().await {
                Ok(update) => {
                    self.failures = 0;
                    return update;
                }
                Err(error) => self.recover_from(&error).await,
            }
        }
    }

    /// If the watch breaks partway through a list, the partial snapshot is dropped.
    async fn try_next(&mut self) -> Result<Update, ApiError> {
        let mut snapshot = Snapshot::default();
        loop {
            let message = self.message().await?;
            let (part, delta) = (message.part(), self.decode(message));
            if part != Part::Snapshot {
                (self.revision, self.can_resume) = (delta.revision, true);
            }
            if part == Part::Changes {
                return Ok(Update::Delta(delta));
            }
            delta.apply_to(&mut snapshot);
            if part == Part::SnapshotEnd {
                return Ok(Update::Relist(snapshot));
            }
        }
    }

    async fn message(&mut self) -> Result<proto::WatchResponse, ApiError> {
        let watch = match &mut self.watch {
            Some(watch) => watch,
            None => {
                let watch = self.client.watch(self.request()).await?;
                self.watch.insert(watch)
            }
        };
        watch
            .message()
            .await?
            .ok_or_else(|| ApiError::new(ErrorReason::Unreachable, "the server ended the watch"))
    }

    fn request(&self) -> proto::WatchRequest {
        proto::WatchRequest {
            resume_after: if self.can_resume { self.revision.0 } else { 0 },
            not_older_than: self.revision.0,
            ..self.interests.request()
        }
    }

    async fn recover_from(&mut self, error: &ApiError) {
        self.watch = None;
        self.can_resume &= !self.interests.resyncs;
        self.failures = self.failures.saturating_add(1);
        if error.reason == ErrorReason::Expired {
            info!("the watch cannot be resumed; taking a new snapshot");
            self.can_resume = false;
        } else if self.is_ahead_of_store(error) {
            warn!(ours = %self.revision, store = %error.revision, "the store has gone back; taking a new snapshot");
            (self.revision, self.can_resume) = (Revision::ZERO, false);
        } else if is_worth_warning(error, self.failures) && !self.is_expected_refusal(error) {
            warn!(%error, failures = self.failures, "cannot watch");
        }
        tokio::time::sleep(Backoff::RECONNECT.after(self.failures)).await;
    }

    fn is_expected_refusal(&self, error: &ApiError) -> bool {
        self.interests.expects_refusals
            && error.reason == ErrorReason::Forbidden
            && self.failures < QUIET_FAILURES
    }

    /// A server catches up with its store before it answers, so this error cannot come from a server that
    /// merely lags.
    fn is_ahead_of_store(&self, error: &ApiError) -> bool {
        error.reason == ErrorReason::Timeout && !error.revision.is_zero() && error.revision < self.revision
    }

    fn decode(&self, message: proto::WatchResponse) -> Delta {
        let entry = |change: &proto::Change| {
            let object = change.object.as_ref()?;
            let resource = ResourceId::from(object.resource.as_str());
            let exists = change.r#type() != Type::Deleted;
            let state = exists.then(|| self.interests.decode(&resource, object)).flatten();
            Some((resource, object.key(), state))
        };
        Delta {
            revision: Revision(message.revision),
            objects: message.changes.iter().filter_map(entry).collect(),
            served: message.served.iter().map(Resource::from).collect(),
        }
    }
}

impl Delta {
    pub fn apply_to(self, snapshot: &mut Snapshot) -> Vec<AnyChange> {
        snapshot.revision = self.revision;
        if !self.served.is_empty() {
            snapshot.served = self.served;
        }
        self.objects
            .into_iter()
            .flat_map(|(resource, key, state)| snapshot.set(resource, key, state))
            .collect()
    }
}
