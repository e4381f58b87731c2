//! A daemon as a process that can be killed, frozen or cut off, and that is restarted when it dies.

use std::{future::poll_fn, pin::pin, sync::Arc, task::Poll, time::Duration};

use flyball_client::{Client, Transport};
use flyball_control_loop::Clock;
use futures::FutureExt;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;
use tower::service_fn;

use super::{World, network::Connection};
use crate::cluster::{Daemon, Identity};

pub struct Process {
    pub name: String,
    pub identity: Identity,
    pub lease: Option<String>,
    condition: Mutex<Condition>,
}

struct Condition {
    /// Cancelled when this life of the process ends.
    life: CancellationToken,
    watches: CancellationToken,
    restart_at: Instant,
    frozen_until: Instant,
    cut_off_until: Instant,
    lag: Duration,
    lags_until: Instant,
}

impl Process {
    pub fn new(name: String, identity: Identity, lease: Option<String>) -> Self {
        let (now, (life, watches, lag)) = (Instant::now(), Default::default());
        let condition = Condition {
            life,
            watches,
            restart_at: now,
            frozen_until: now,
            cut_off_until: now,
            lag,
            lags_until: now,
        };
        Self { name, identity, lease, condition: condition.into() }
    }

    pub async fn supervise(self: Arc<Self>, daemon: Daemon, clock: Clock, world: Arc<World>) {
        // So that no replica always wins the first election.
        sleep(world.time(1..5)).await;
        loop {
            let life = self.condition.lock().life.clone();
            life.run_until_cancelled(self.unless_frozen(daemon.run(self.client(&world), clock))).await;
            let restart_at = self.condition.lock().restart_at;
            sleep_until(restart_at).await;
            self.condition.lock().life = CancellationToken::new();
            world.journal.note(format_args!("{} starts again", self.name));
        }
    }

    /// A client that lasts for this life of the process.
    pub fn client(self: &Arc<Self>, world: &Arc<World>) -> Client {
        let life = self.condition.lock().life.clone();
        let connection = Connection { world: world.clone(), process: self.clone(), life };
        let transport = Transport::new(service_fn(move |request| connection.clone().call(request)));
        let client = Client::over(move || transport.clone());
        if world.weather.lock().is_batching { client.batching() } else { client }
    }

    /// The tasks that `main` has spawned go on, but nothing that they send or await gets through.
    async fn unless_frozen(&self, main: impl Future<Output = ()>) {
        let (mut main, mut thaw) = (pin!(main), pin!(sleep(Duration::ZERO)));
        poll_fn(|cx| {
            let frozen_until = self.condition.lock().frozen_until;
            if Instant::now() < frozen_until {
                thaw.as_mut().reset(frozen_until);
                if thaw.poll_unpin(cx).is_pending() {
                    return Poll::Pending;
                }
            }
            main.poll_unpin(cx)
        })
        .await
    }

    pub fn crash(&self, downtime: Duration) {
        let mut condition = self.condition.lock();
        (condition.restart_at, condition.frozen_until) = (Instant::now() + downtime, Instant::now());
        condition.life.cancel();
    }

    pub fn freeze(&self, time: Duration) {
        self.condition.lock().frozen_until = Instant::now() + time;
    }

    pub fn cut_off(&self, time: Duration) {
        self.condition.lock().cut_off_until = Instant::now() + time;
    }

    pub fn lag(&self, lag: Duration, time: Duration) {
        let mut condition = self.condition.lock();
        (condition.lag, condition.lags_until) = (lag, Instant::now() + time);
    }

    pub fn break_watches(&self) {
        std::mem::take(&mut self.condition.lock().watches).cancel();
    }

    /// Cancelled when the watches that are open now break.
    pub fn watches(&self) -> CancellationToken {
        self.condition.lock().watches.clone()
    }

    /// The most that a message of a watch is held up now.
    pub fn watch_lag(&self) -> Duration {
        let condition = self.condition.lock();
        condition.lag.min(condition.lags_until.saturating_duration_since(Instant::now()))
    }

    /// Waits until messages can pass.
    pub async fn reachable(&self) {
        let back_at = || {
            let condition = self.condition.lock();
            Some(condition.frozen_until.max(condition.cut_off_until)).filter(|time| Instant::now() < *time)
        };
        while let Some(time) = back_at() {
            sleep_until(time).await;
        }
    }
}
