//! Clients that write, read and watch a few keys for as long as a test lasts, on a thread of their own.
//!
//! Each API server has a writer on each protocol that uses no other server, so a server that answers from a
//! stale cache is caught. One more writer fails over. The watchers resume on the next server after each break.

use std::{
    collections::BTreeMap,
    path::Path,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use flyball_client::{Client, Kubeconfig};
use flyball_tests::until;
use futures::{
    StreamExt,
    future::{Either, join_all, select},
};
use tokio::{
    sync::oneshot,
    time::{sleep, timeout},
};

use crate::connection::{Connection, EXPIRED, Failure, NOT_FOUND};
use crate::history::{self, Event, Key, Outcome, Record, Revision, Time};

const KEYS: Key = 8;
/// A pause between calls, which leaves the cluster some CPU.
const THINK_TIME: Duration = Duration::from_millis(20);
const CALL_TIMEOUT: Duration = Duration::from_secs(30);
const WATCH_TIMEOUT: Duration = Duration::from_secs(5);
/// How many acknowledged writes, or changes from a watch, count as a client's progress.
const PROGRESS: usize = 3;
const FAILOVER: &str = "failover";
const WATCHERS: [&str; 2] = ["grpc watcher", "rest watcher"];

pub struct Workload {
    recorder: Arc<Recorder>,
    servers: usize,
    stop: oneshot::Sender<()>,
    thread: JoinHandle<()>,
}

impl Workload {
    /// Against every server in the kubeconfig. One value in ten takes up to `largest` bytes.
    pub fn start(kubeconfig: &Path, largest: usize) -> Self {
        let config = Kubeconfig::load(kubeconfig).unwrap();
        let (servers, recorder) =
            (config.servers().len(), Arc::new(Recorder { largest, ..Default::default() }));
        let (shared, (stop, stopped)) = (recorder.clone(), oneshot::channel());
        let thread = thread::spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            runtime.block_on(shared.run(&config, stopped));
        });
        Self { recorder, servers, stop, thread }
    }

    /// Waits until every client has made progress.
    pub async fn await_progress(&self) {
        self.await_progress_without(usize::MAX).await;
    }

    /// As [`Workload::await_progress`], but for the writers that know only the server `lost`.
    pub async fn await_progress_without(&self, lost: usize) {
        let writers = (0..self.servers).filter(|&server| server != lost).flat_map(writers_of);
        let clients = writers.chain([FAILOVER].into_iter().chain(WATCHERS).map(String::from));
        let goals: Vec<_> =
            clients.map(|client| (self.recorder.successes(&client) + PROGRESS, client)).collect();
        for (goal, client) in goals {
            until(&format!("the client {client:?} makes progress"), async || {
                assert!(!self.thread.is_finished(), "a client has panicked");
                self.recorder.successes(&client) >= goal
            })
            .await;
        }
    }

    /// Lets the clients go on a little, reads every key once more, and judges all that was recorded.
    pub async fn finish(self) {
        self.await_progress().await;
        self.stop.send(()).unwrap();
        self.thread.join().unwrap();
        let history = self.recorder.history.lock().unwrap();
        let mut counts = BTreeMap::<_, usize>::new();
        history.iter().for_each(|record| *counts.entry(kind_of(&record.event)).or_default() += 1);
        println!("{counts:?}");
        let faults = history::check(&history);
        let first: Vec<_> =
            faults.iter().take(5).map(|(fault, it)| (fault, &it.client, it.began, &it.event)).collect();
        assert!(faults.is_empty(), "{} faults, of which the first are {first:#?}", faults.len());
    }
}

fn writers_of(server: usize) -> [String; 2] {
    [format!("grpc {server}"), format!("rest {server}")]
}

fn kind_of(event: &Event) -> &'static str {
    match event {
        Event::Wrote { outcome: Outcome::Acknowledged(_), .. } => "writes acknowledged",
        Event::Wrote { outcome: Outcome::Refused, .. } => "writes refused",
        Event::Wrote { outcome: Outcome::Unknown, .. } => "writes of unknown revision",
        Event::Got { .. } | Event::Listed { .. } => "reads",
        Event::Watched { .. } => "changes watched",
    }
}

#[derive(Default)]
struct Recorder {
    largest: usize,
    clock: AtomicU64,
    history: Mutex<Vec<Record>>,
    successes: Mutex<BTreeMap<String, usize>>,
}

impl Recorder {
    async fn run(&self, config: &Kubeconfig, stopped: oneshot::Receiver<()>) {
        let client = Client::new(config).unwrap();
        let grpc: Vec<_> = client.each_server().into_iter().map(Connection::Grpc).collect();
        let rest: Vec<_> =
            config.servers().into_iter().map(|server| Connection::rest(config, server)).collect();
        let failover = Connection::Grpc(client);
        let connections = grpc.iter().zip(&rest).enumerate();
        let pinned =
            connections.flat_map(|(server, (grpc, rest))| writers_of(server).into_iter().zip([grpc, rest]));
        let writers = pinned
            .chain([(FAILOVER.into(), &failover)])
            .map(|(name, connection)| self.write(name, connection));
        let watchers =
            WATCHERS.into_iter().zip([&grpc, &rest]).map(|(name, connections)| self.watch(name, connections));
        let clients = Box::pin(async { tokio::join!(join_all(writers), join_all(watchers)) });
        // A test that fails drops the sender.
        if matches!(select(clients, stopped).await, Either::Right((Ok(()), _))) {
            until("the last list is answered", async || self.list("last", &failover).await.is_some()).await;
        }
    }

    async fn write(&self, client: String, connection: &Connection) {
        loop {
            sleep(THINK_TIME).await;
            if fastrand::u8(..10) == 0 {
                self.list(&client, connection).await;
            }
            let (key, began) = (fastrand::u8(..KEYS), self.now());
            let found = match with_timeout(connection.get(key)).await {
                Ok(found) => Some(found),
                Err(Failure::Refused(NOT_FOUND)) => None,
                Err(_) => continue,
            };
            self.note(&client, began, Event::Got { key, found });
            self.replace(&client, connection, key, found.map(|found| found.revision)).await;
        }
    }

    async fn replace(&self, client: &str, connection: &Connection, key: Key, replaces: Option<Revision>) {
        let began = self.now();
        let deleted = replaces.filter(|_| fastrand::u8(..8) == 0);
        let wrote =
            |outcome| Event::Wrote { key, value: deleted.is_none().then_some(began), replaces, outcome };
        // It is on record before it is sent, since the test may end while it is under way.
        let index = self.note(client, began, wrote(Outcome::Unknown));
        let bytes = match fastrand::u8(..20) {
            0 => self.largest,
            1 => fastrand::usize(..self.largest),
            _ => fastrand::usize(..200),
        };
        let answer = match deleted {
            Some(deleted) => with_timeout(connection.delete(key, deleted)).await,
            None => with_timeout(connection.put(key, began, bytes, replaces)).await.map(Some),
        };
        let outcome = match answer {
            Ok(Some(revision)) => Outcome::Acknowledged(revision),
            Ok(None) | Err(Failure::Unanswered) => return,
            Err(Failure::Refused(409 | NOT_FOUND | 503)) => Outcome::Refused,
            Err(Failure::Refused(code)) => panic!("a valid write was refused with {code}"),
        };
        let record = Record { client: client.into(), began, ended: self.now(), event: wrote(outcome) };
        self.history.lock().unwrap()[index] = record;
        if outcome != Outcome::Refused {
            self.succeed(client);
        }
    }

    async fn list(&self, client: &str, connection: &Connection) -> Option<Revision> {
        let began = self.now();
        let (revision, found) = with_timeout(connection.list()).await.ok()?;
        self.note(client, began, Event::Listed { revision, found });
        Some(revision)
    }

    async fn watch(&self, client: &str, connections: &[Connection]) {
        let mut position = None;
        for connection in connections.iter().cycle() {
            sleep(THINK_TIME).await;
            if position.is_none() {
                position = timeout(WATCH_TIMEOUT, self.list(client, connection)).await.ok().flatten();
            }
            if let Some(after) = &mut position
                && let Err(Failure::Refused(EXPIRED)) = self.follow(client, connection, after).await
            {
                position = None;
            }
        }
    }

    async fn follow(
        &self,
        client: &str,
        connection: &Connection,
        after: &mut Revision,
    ) -> Result<(), Failure> {
        let mut changes =
            timeout(WATCH_TIMEOUT, connection.watch(*after)).await.or(Err(Failure::Unanswered))??;
        while let Ok(Some(change)) = timeout(WATCH_TIMEOUT, changes.next()).await {
            let change = change?;
            self.note(client, self.now(), Event::Watched { after: *after, change });
            self.succeed(client);
            *after = change.revision;
        }
        Ok(())
    }

    fn now(&self) -> Time {
        self.clock.fetch_add(1, SeqCst)
    }

    /// Returns the record's index in the history.
    fn note(&self, client: &str, began: Time, event: Event) -> usize {
        let mut history = self.history.lock().unwrap();
        history.push(Record { client: client.into(), began, ended: self.now(), event });
        history.len() - 1
    }

    fn succeed(&self, client: &str) {
        *self.successes.lock().unwrap().entry(client.into()).or_default() += 1;
    }

    fn successes(&self, client: &str) -> usize {
        self.successes.lock().unwrap().get(client).copied().unwrap_or_default()
    }
}

async fn with_timeout<T>(call: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    timeout(CALL_TIMEOUT, call).await.unwrap_or(Err(Failure::Unanswered))
}
