//! A daemon as a process that can be killed, frozen or cut off, and that is restarted when it dies.

use std::{future::poll_fn, pin::pin, sync::Arc, task::Poll, time::Duration};

use flyball_client::Client;
use flyball_control_loop::Clock;
use futures::FutureExt;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::World;
use crate::cluster::{Daemon, Identity};

pub struct Process {
    pub name: String,
    pub identity: Identity,
    pub lease: Option<String>,
    state: Mutex<ProcessState>,
}

struct ProcessState {
    /// Cancelled when the process crashes.
    incarnation: CancellationToken,
    watches: CancellationToken,
    restart_at: Instant,
    frozen_until: Instant,
    cut_off_until: Instant,
    lag: Duration,
    lags_until: Instant,
}

impl Process {
    pub fn new(name: String, identity: Identity, lease: Option<String>) -> Self {
        let (now, (incarnation, watches, lag)) = (Instant::now(), Default::default());
        let state = ProcessState {
            incarnation,
            watches,
            restart_at: now,
            frozen_until: now,
            cut_off_until: now,
            lag,
            lags_until: now,
        };
        Self { name, identity, lease, state: state.into() }
    }

    /// Runs the daemon, and after each crash runs it again with a new client from `connect`.
    pub async fn supervise(
        self: Arc<Self>,
        daemon: Daemon,
        clock: Clock,
        world: Arc<World>,
        connect: fn(&Arc<World>, &Arc<Self>) -> Client,
    ) {
        // So that no replica always wins the first election.
        sleep(world.time(1..5)).await;
        loop {
            let incarnation = self.incarnation();
            incarnation
                .run_until_cancelled(self.unless_frozen(daemon.run(connect(&world, &self), clock)))
                .await;
            let restart_at = self.state.lock().restart_at;
            sleep_until(restart_at).await;
            self.state.lock().incarnation = CancellationToken::new();
            world.journal.note(format_args!("{} starts again", self.name));
        }
    }

    /// The tasks that `main` has spawned go on, but nothing that they send or await gets through.
    async fn unless_frozen(&self, main: impl Future<Output = ()>) {
        let (mut main, mut thaw) = (pin!(main), pin!(sleep(Duration::ZERO)));
        poll_fn(|cx| {
            let frozen_until = self.state.lock().frozen_until;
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

    /// Cancelled when the process next crashes.
    pub fn incarnation(&self) -> CancellationToken {
        self.state.lock().incarnation.clone()
    }

    pub fn crash(&self, downtime: Duration) {
        let mut state = self.state.lock();
        (state.restart_at, state.frozen_until) = (Instant::now() + downtime, Instant::now());
        state.incarnation.cancel();
    }

    pub fn freeze(&self, time: Duration) {
        self.state.lock().frozen_until = Instant::now() + time;
    }

    pub fn cut_off(&self, time: Duration) {
        self.state.lock().cut_off_until = Instant::now() + time;
    }

    pub fn lag(&self, lag: Duration, time: Duration) {
        let mut state = self.state.lock();
        (state.lag, state.lags_until) = (lag, Instant::now() + time);
    }

    pub fn break_watches(&self) {
        std::mem::take(&mut self.state.lock().watches).cancel();
    }

    /// Cancelled when the watches that are open now break.
    pub fn watches(&self) -> CancellationToken {
        self.state.lock().watches.clone()
    }

    /// The most that a message of a watch is held up now.
    pub fn watch_lag(&self) -> Duration {
        let state = self.state.lock();
        state.lag.min(state.lags_until.saturating_duration_since(Instant::now()))
    }

    /// Waits until messages can pass.
    pub async fn reachable(&self) {
        let back_at = || {
            let state = self.state.lock();
            Some(state.frozen_until.max(state.cut_off_until)).filter(|time| Instant::now() < *time)
        };
        while let Some(time) = back_at() {
            sleep_until(time).await;
        }
    }
}
