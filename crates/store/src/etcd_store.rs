//! The replicated store: a range of keys in an etcd cluster, which several API servers share.
//!
//! A commit is one etcd transaction, and the feed is one watch. Both move to another member when theirs
//! is lost, frozen or cut off from its leader. A commit that may have reached etcd is never sent again.

mod commit;
mod feed;
mod keyspace;
mod members;
mod renumber;
mod restore;
mod snapshot;

mod wire {
    #![allow(clippy::all)]
    tonic::include_proto!("etcdserverpb");
}

use std::{sync::Arc, time::Duration};

use futures::{FutureExt, StreamExt, future::BoxFuture};
use tokio::runtime::Handle;
use tokio_util::sync::{CancellationToken, DropGuard};
use tracing::debug;

use self::commit::Committer;
use self::keyspace::{Epoch, Keyspace, get};
use self::members::{Failure, Members, RetryPolicy};
pub(crate) use self::restore::restore;
use crate::{CommitError, Feed, OpenError, Renumbering, Revision, Snapshot, Store, StoreError, Transaction};

const MIN_ETCD_VERSION: semver::Version = semver::Version::new(3, 5, 13);

/// Holds a private key, so it has no `Debug`.
#[derive(Clone)]
pub struct EtcdConfig {
    /// The members' client URLs. The first is used until it fails.
    pub servers: Vec<String>,
    /// The authority behind the members' certificates, as PEM. Without one, the URLs must be `http`.
    pub authority: Option<Vec<u8>>,
    /// A client certificate and its key, as PEM.
    pub identity: Option<(Vec<u8>, Vec<u8>)>,
    /// What every key starts with, such as `/flyball`.
    pub prefix: String,
    /// How often etcd is told to forget the history that is older than this. `None` leaves that to etcd.
    pub compaction: Option<Duration>,
}

/// Dropping the store ends its feeds. Commits that are under way go on.
pub struct EtcdStore {
    connection: Arc<Connection>,
    committer: Arc<Committer>,
    runtime: Handle,
    closed: CancellationToken,
    _close: DropGuard,
}

/// The members of etcd, and one cluster's keys in it.
struct Connection {
    members: Members,
    keys: Keyspace,
    epoch: Epoch,
}

impl EtcdStore {
    /// Waits some time for etcd to have a leader, and marks the prefix as Flyball's if it is new.
    pub async fn open(config: &EtcdConfig) -> Result<Self, OpenError> {
        Self::open_with(config, None).await
    }

    pub(crate) async fn open_with(
        config: &EtcdConfig,
        renumbering: Option<Renumbering>,
    ) -> Result<Self, OpenError> {
        let (mut connection, status) = connect(config).await?;
        if let Some(renumbering) = renumbering.filter(|_| connection.epoch.is_complete) {
            let renumbered = renumber::if_put_back(&mut connection, &status, renumbering).await;
            renumbered.map_err(|failure| config.unusable(failure.to_string()))?;
        }
        if !connection.epoch.is_complete {
            return Err(OpenError::UnfinishedRestore { place: connection.keys.to_string() });
        }
        let (connection, closed) = (Arc::new(connection), CancellationToken::new());
        if let Some(period) = config.compaction {
            tokio::spawn(closed.clone().run_until_cancelled_owned(compact(connection.clone(), period)));
        }
        Ok(Self {
            committer: Arc::new(Committer::new(connection.clone())),
            connection,
            runtime: Handle::current(),
            _close: closed.clone().drop_guard(),
            closed,
        })
    }
}

impl Store for EtcdStore {
    fn commit(&self, transaction: Transaction) -> BoxFuture<'static, Result<Revision, CommitError>> {
        let committer = self.committer.clone();
        let task = self.runtime.spawn(async move { committer.commit(transaction).await });
        task.map(|outcome| outcome.unwrap_or(Err(CommitError::OutcomeUnknown(StoreError::Closed)))).boxed()
    }

    fn subscribe(&self) -> BoxFuture<'static, Result<(Snapshot, Feed), StoreError>> {
        let (connection, closed) = (self.connection.clone(), self.closed.clone());
        Box::pin(async move {
            let (snapshot, position) = snapshot::read(&connection).await?;
            Ok((snapshot, feed::follow(connection, position).take_until(closed.cancelled_owned()).boxed()))
        })
    }
}

impl EtcdConfig {
    fn unusable(&self, cause: String) -> OpenError {
        OpenError::Etcd { servers: self.servers.join(", "), cause }
    }
}

async fn connect(config: &EtcdConfig) -> Result<(Connection, wire::StatusResponse), OpenError> {
    let unusable = |cause: String| config.unusable(cause);
    let failed = |failure: Failure| unusable(failure.to_string());
    let (members, keys) = (Members::new(config).map_err(unusable)?, Keyspace::new(&config.prefix));
    let status = members.status().await.map_err(failed)?;
    let version = &status.version;
    if semver::Version::parse(version).is_ok_and(|version| version < MIN_ETCD_VERSION) {
        return Err(unusable(format!(
            "it has version {version}, and Flyball needs {MIN_ETCD_VERSION} or later"
        )));
    }
    // Reading comes first, because an etcd that is full refuses whatever might write.
    let mut found = members.range(RetryPolicy::START, get(keys.epoch())).await.map_err(failed)?.kvs.pop();
    if found.is_none() {
        found = members
            .txn(RetryPolicy::START, keys.create(status.raft_index))
            .await
            .map_err(failed)?
            .take_last();
    }
    let epoch = found.as_ref().and_then(Epoch::decode);
    let foreign = || unusable(format!("{keys} was written by another program or a newer Flyball"));
    let epoch = epoch.ok_or_else(foreign)?;
    Ok((Connection { members, keys, epoch }, status))
}

/// etcd keeps every version of every key until it is told otherwise. Each API server does this, and a
/// refusal means that another was first.
async fn compact(connection: Arc<Connection>, period: Duration) {
    loop {
        let now = connection.members.range(RetryPolicy::READ, get(connection.keys.head())).await;
        tokio::time::sleep(period).await;
        let Ok(Some(then)) = now.map(|response| response.header) else { continue };
        if let Err(failure) = connection.members.compact(then.revision).await {
            debug!(%failure, "did not compact etcd");
        }
    }
}
