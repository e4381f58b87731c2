//! The feed: one watch after another, each going on where the last one broke.
//!
//! etcd never splits a revision's events between messages, and delivers them in order. That none is missing
//! is checked all the same, by the head's version.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use futures::{Stream, StreamExt, stream};
use tokio::time::{Instant, sleep, timeout};
use tonic::{Streaming, transport::Channel};
use tracing::{debug, info};

use super::Connection;
use super::members::{Failure, RETRY_INTERVAL, require_leader};
use super::snapshot::{Position, copy_out, replaced};
use super::wire::{self, event, watch_client::WatchClient, watch_request};
use crate::{Commit, StoreError, Write};

const OPEN_TIMEOUT: Duration = Duration::from_secs(3);
/// How long no member may take a watch before the feed's reader is told. An election is over sooner.
const OUTAGE_THRESHOLD: Duration = Duration::from_secs(4);

pub fn follow(
    connection: Arc<Connection>,
    position: Position,
) -> impl Stream<Item = Result<Commit, StoreError>> {
    let follower = Follower { connection, position, watch: None, unread: VecDeque::new(), outage: None };
    stream::unfold(Some(follower), |follower| async {
        let mut follower = follower?;
        let item = follower.next().await;
        let goes_on = matches!(item, Ok(_) | Err(StoreError::Unreachable(_)));
        Some((item, goes_on.then_some(follower)))
    })
}

struct Follower {
    connection: Arc<Connection>,
    position: Position,
    /// With the number of failovers before it was opened.
    watch: Option<(usize, Streaming<wire::WatchResponse>)>,
    unread: VecDeque<wire::Event>,
    outage: Option<Outage>,
}

enum Outage {
    Since(Instant),
    Reported,
}

impl Follower {
    async fn next(&mut self) -> Result<Commit, StoreError> {
        loop {
            while !self.unread.is_empty() {
                if let Some(commit) = self.take_revision()? {
                    return Ok(commit);
                }
            }
            match self.receive().await {
                Ok(events) => {
                    self.unread = events.into();
                    if let Some(Outage::Reported) = self.outage.take() {
                        info!("etcd can be reached again");
                    }
                }
                Err(Failure::Compacted) => return Err(StoreError::Compacted),
                Err(failure) => self.back_off(failure).await?,
            }
        }
    }

    async fn back_off(&mut self, failure: Failure) -> Result<(), StoreError> {
        debug!(%failure, "the watch on etcd broke");
        let outage = self.outage.get_or_insert_with(|| Outage::Since(Instant::now()));
        if matches!(outage, Outage::Since(since) if since.elapsed() >= OUTAGE_THRESHOLD) {
            *outage = Outage::Reported;
            return Err(failure.into());
        }
        sleep(RETRY_INTERVAL).await;
        Ok(())
    }

    /// The events of the next message. A watch leaves its member as soon as any call to it has failed.
    async fn receive(&mut self) -> Result<Vec<wire::Event>, Failure> {
        let members = &self.connection.members;
        let (failovers, received) = match self.watch.take() {
            Some((failovers, watch)) => tokio::select! {
                () = members.failed_over(failovers) => return Err(Failure::Unanswered("the member has failed".into())),
                received = read(watch) => (failovers, received),
            },
            None => {
                let (failovers, channel) = members.current();
                let opened =
                    timeout(OPEN_TIMEOUT, open(channel, &self.connection, self.position.etcd_revision)).await;
                (failovers, opened.unwrap_or_else(|_| Err(Failure::Unanswered("no answer".into()))))
            }
        };
        let (events, watch) = received.inspect_err(|_| members.fail_over(failovers))?;
        self.watch = Some((failovers, watch));
        Ok(events)
    }

    /// Takes the events of one revision, and returns them as a commit if they are new and about entries.
    fn take_revision(&mut self) -> Result<Option<Commit>, StoreError> {
        let Connection { keys, epoch, .. } = &*self.connection;
        let revision_of = |event: &wire::Event| event.kv.as_ref().map_or(0, |stored| stored.mod_revision);
        let revision = self.unread.front().map_or(0, revision_of);
        let mut writes = Vec::new();
        while let Some(event) = self.unread.pop_front_if(|event| revision_of(event) == revision) {
            let is_put = event.r#type() == event::Type::Put;
            let Some(stored) = event.kv.filter(|_| revision > self.position.etcd_revision) else { continue };
            if let Some(key) = keys.parse_entry(&stored.key) {
                let value = copy_out(&stored.value);
                writes.push(if is_put { Write::Put { key, value } } else { Write::Delete { key } });
            } else if stored.key == keys.head() {
                self.position.commits += 1;
                if stored.version != self.position.commits {
                    return Err(StoreError::Compacted);
                }
            } else if stored.key == keys.epoch() {
                return Err(replaced());
            }
        }
        self.position.etcd_revision = revision.max(self.position.etcd_revision);
        Ok((!writes.is_empty()).then(|| Commit { revision: epoch.to_store_revision(revision), writes }))
    }
}

type Received = Result<(Vec<wire::Event>, Streaming<wire::WatchResponse>), Failure>;

/// The watch starts at a revision that was seen already. One that starts exactly where etcd has compacted
/// may lack the deletions made there, and this way it is refused instead.
async fn open(channel: Channel, connection: &Connection, start_revision: i64) -> Received {
    let (key, range_end) = connection.keys.everything();
    let create = Some(watch_request::Create { key, range_end, start_revision });
    let requests = stream::iter([wire::WatchRequest { create }]).chain(stream::pending());
    let mut client = WatchClient::new(channel).max_decoding_message_size(usize::MAX);
    read(client.watch(require_leader(requests)).await?.into_inner()).await
}

async fn read(mut watch: Streaming<wire::WatchResponse>) -> Received {
    match watch.message().await? {
        Some(message) if message.compact_revision != 0 => Err(Failure::Compacted),
        Some(message) if message.canceled => Err(Failure::Rejected(message.cancel_reason)),
        Some(message) => Ok((message.events, watch)),
        None => Err(Failure::Unanswered("etcd ended the watch".into())),
    }
}
