//! An API server as a process that can be killed, over a store that outlives it.

use std::{sync::Arc, time::Duration};

use fastrand::Rng;
use flyball_api::ApiError;
use flyball_apiserver::{Admission, Config, Retention, Review};
use flyball_control_loop::Clock;
use flyball_store::{Commit, CommitError, Feed, Revision, Snapshot, Store, StoreError, Transaction, Write};
use futures::{
    FutureExt, StreamExt, TryFutureExt,
    future::{self, BoxFuture},
    stream,
};
use ipnet::Ipv4Net;
use jiff::SignedDuration;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::World;
use crate::{Author, cluster::Cluster};

/// Before an [`Author`] as JSON, in the name of a group; and alone, as a key of the store.
const SIGNATURE: &str = "simulation/author";

pub struct Replica {
    pub name: String,
    running: Mutex<Option<Running>>,
    restart_at: Mutex<Instant>,
    /// By how much its clock is wrong, and until when.
    clock_error: Arc<Mutex<(SignedDuration, Instant)>>,
    /// The highest revision that its machine has served, which is kept apart from the store.
    mark: Mutex<Revision>,
}

#[derive(Clone)]
pub struct Running {
    pub cluster: Arc<Cluster>,
    pub incarnation: CancellationToken,
}

impl Replica {
    pub fn new(number: usize) -> Self {
        Self {
            name: format!("apiserver-{number}"),
            running: Mutex::default(),
            restart_at: Instant::now().into(),
            clock_error: Arc::new((SignedDuration::ZERO, Instant::now()).into()),
            mark: Mutex::default(),
        }
    }

    pub async fn supervise(self: Arc<Self>, world: Arc<World>) {
        loop {
            let incarnation = CancellationToken::new();
            let (seed, is_shared) = (world.draw(|random| random.u64(..)), world.servers.len() > 1);
            let disk =
                Disk { store: world.store.lock().clone(), incarnation: incarnation.clone(), seed, is_shared };
            let config = self.config(world.clock, world.draw(Rng::fork));
            let cluster = Cluster::start_with_own_clock(Arc::new(disk), world.clock, config).await;
            let cluster = Arc::new(cluster.expect("an API server starts on what another has left"));
            *self.running.lock() = Some(Running { cluster, incarnation: incarnation.clone() });
            incarnation.cancelled().await;
            let restart_at = *self.restart_at.lock();
            sleep_until(restart_at).await;
            world.journal.note(format_args!("{} starts again", self.name));
        }
    }

    /// Few addresses and ports make Services compete for them, and a short history makes watches expire.
    fn config(&self, clock: Clock, mut random: Rng) -> Config {
        let clock_error = self.clock_error.clone();
        Config {
            server_name: self.name.clone(),
            served_revision: flyball_api::Revision(*self.mark.lock()),
            clock: Arc::new(move || match *clock_error.lock() {
                (error, until) if Instant::now() < until => clock.now() + error,
                _ => clock.now(),
            }),
            service_range: Ipv4Net::new_assert([10, 96, 0, 0].into(), 28).into(),
            node_ports: 30_000..=30_007,
            watch_cache: Retention {
                age: Duration::from_secs(if random.bool() { 2 } else { 120 }),
                ..Retention::default()
            },
            admission: vec![Arc::new(Signing)],
            random,
            ..Config::default()
        }
    }

    pub fn running(&self) -> Option<Running> {
        self.running.lock().clone()
    }

    pub fn set_clock_off(&self, error: SignedDuration, time: Duration) {
        *self.clock_error.lock() = (error, Instant::now() + time);
    }

    pub fn set_mark(&self, revision: Revision) {
        *self.mark.lock() = revision;
    }

    pub fn crash(&self, downtime: Duration) {
        if let Some(running) = self.running.lock().take() {
            *self.restart_at.lock() = Instant::now() + downtime;
            running.incarnation.cancel();
        }
    }
}

/// The store as one incarnation of one server sees it. A commit takes a moment to show, so that writes overlap.
struct Disk {
    store: Arc<dyn Store>,
    incarnation: CancellationToken,
    seed: u64,
    is_shared: bool,
}

impl Store for Disk {
    fn is_shared(&self) -> bool {
        self.is_shared
    }

    fn skip_to(&self, next: Revision) {
        self.store.skip_to(next);
    }

    fn commit(&self, transaction: Transaction) -> BoxFuture<'static, Result<Revision, CommitError>> {
        if self.incarnation.is_cancelled() {
            return future::err(CommitError::Closed).boxed();
        }
        self.store.commit(transaction)
    }

    fn subscribe(&self) -> BoxFuture<'static, Result<(Snapshot, Feed), StoreError>> {
        let (mut random, death) = (Rng::with_seed(self.seed), self.incarnation.clone().cancelled_owned());
        let flush =
            move |commits| sleep(Duration::from_millis(random.u64(1..4))).map(|()| stream::iter(commits));
        let slow =
            |feed: Feed| feed.ready_chunks(usize::from(u8::MAX)).then(flush).flatten().take_until(death);
        self.store.subscribe().map_ok(|(snapshot, feed)| (snapshot, slow(feed).boxed())).boxed()
    }
}

/// The group whose members' commits name this author.
pub fn signature(author: &Author) -> String {
    format!("{SIGNATURE}{}", serde_json::json!(author))
}

pub fn author_of(commit: &Commit) -> Option<Author> {
    let signature = commit.writes.iter().find(|write| **write.key() == *SIGNATURE)?;
    serde_json::from_slice(signature.value()?).ok()
}

/// Puts the author of each write into its commit, under a key that no client sees.
struct Signing;

impl Admission for Signing {
    fn validate<'a>(&'a self, review: &'a mut Review<'_>) -> BoxFuture<'a, Result<(), ApiError>> {
        let author = review.user.groups.iter().find_map(|group| group.strip_prefix(SIGNATURE));
        let signed =
            author.map(|author| Write::Put { key: SIGNATURE.into(), value: author.to_owned().into() });
        review.transaction.writes.extend(signed);
        future::ok(()).boxed()
    }
}
