//! Runs a container's hooks and probes, and tells what they find.
//!
//! Until a startup or readiness probe first passes, it is also tried between its turns, so a program is
//! seen to be ready soon after it is. Those extra tries never count against it.

mod action;
mod http;
#[cfg(test)]
mod tests;

use std::{fs::File, io, net::IpAddr, sync::Arc, time::Duration};

use tokio::time::{Instant, sleep, timeout};
use tracing::warn;

use crate::{
    plan::{Fault, Vitals},
    pod::{Action, Container, Probe, seconds},
    runtime::{RunId, Runtime},
    supplies,
};

const FIRST_EXTRA_PAUSE: Duration = Duration::from_millis(20);
/// Between the tries of a hook while the runtime is away.
const RUNTIME_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Debug, PartialEq)]
pub enum Finding {
    Started,
    Ready(bool),
    Faulty(Fault),
    PreStopDone,
    ProbeFailed(String),
    /// An event's reason and message.
    Warning(&'static str, String),
}

pub struct Prober {
    pub runtime: Arc<dyn Runtime>,
    pub container: Container,
    pub run: RunId,
    pub address: IpAddr,
    /// How long the run has lasted so far.
    pub age: Duration,
    pub tell: Box<dyn Fn(Finding) + Send + Sync>,
}

impl Prober {
    /// Goes on from `vitals`, for as long as there is anything to find out.
    pub async fn supervise(self, vitals: Vitals) {
        let begun = Instant::now();
        let series =
            |name, probe: &'_ Probe, passing| Series::new(name, probe, self.age + begun.elapsed(), passing);
        if !vitals.started {
            if !self.post_start().await {
                return (self.tell)(Finding::Faulty(Fault::PostStart));
            }
            if let Some(probe) = &self.container.startup_probe
                && !series("Startup", probe, None).next_verdict(&self).await
            {
                return (self.tell)(Finding::Faulty(Fault::Startup));
            }
            (self.tell)(Finding::Started);
        }
        let readiness = async {
            let Some(probe) = &self.container.readiness_probe else { return };
            let mut series = series("Readiness", probe, vitals.ready.then_some(true));
            loop {
                let ready = series.next_verdict(&self).await;
                (self.tell)(Finding::Ready(ready));
            }
        };
        let liveness = async {
            if let Some(probe) = &self.container.liveness_probe {
                series("Liveness", probe, Some(true)).next_verdict(&self).await;
                (self.tell)(Finding::Faulty(Fault::Liveness));
            }
        };
        tokio::join!(biased; readiness, liveness);
    }

    /// A hook that has succeeded is not run again for a later agent.
    async fn post_start(&self) -> bool {
        let hook = self.container.lifecycle.post_start.as_deref();
        let marker = hook.and_then(|_| self.runtime.post_start_marker(&self.run));
        if marker.as_ref().is_some_and(|marker| marker.exists()) {
            return true;
        }
        let succeeded = self.hook(hook, "FailedPostStartHook").await;
        if let Some(Err(error)) = marker.filter(|_| succeeded).map(File::create) {
            warn!(run = ?self.run, %error, "cannot record a postStart hook's success");
        }
        succeeded
    }

    pub async fn pre_stop(self) {
        self.hook(self.container.lifecycle.pre_stop.as_deref(), "FailedPreStopHook").await;
        (self.tell)(Finding::PreStopDone);
    }

    /// Kubernetes expands references in the command of a probe, and not in that of a hook.
    async fn probe(&self, action: &Action) -> anyhow::Result<()> {
        let doubt = match action {
            Action::Exec { command } => {
                self.perform(&Action::Exec { command: supplies::expand_probe(&self.container, command)? })
                    .await?
            }
            other => self.perform(other).await?,
        };
        doubt.into_iter().for_each(|doubt| (self.tell)(Finding::Warning("ProbeWarning", doubt)));
        Ok(())
    }

    /// Whether the hook, if there is one, succeeded.
    async fn hook(&self, hook: Option<&Action>, reason: &'static str) -> bool {
        let Some(action) = hook else { return true };
        let mut failure = self.perform(action).await.err();
        while failure.as_ref().is_some_and(is_runtime_away) {
            sleep(RUNTIME_PATIENCE).await;
            failure = self.perform(action).await.err();
        }
        // Any answer shows that an HTTP hook was delivered.
        let failure = failure.filter(|failure| !failure.is::<http::BadAnswer>());
        failure.inspect(|failure| (self.tell)(Finding::Warning(reason, format!("{failure:#}")))).is_none()
    }
}

/// Such a failure says nothing about the container.
fn is_runtime_away(failure: &anyhow::Error) -> bool {
    failure.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::NotConnected)
}

/// The tries of one probe.
struct Series {
    name: &'static str,
    probe: Probe,
    first_turn: Instant,
    next_turn: Instant,
    /// The last verdict.
    passing: Option<bool>,
    has_passed: bool,
}

impl Series {
    fn new(name: &'static str, probe: &Probe, age: Duration, passing: Option<bool>) -> Self {
        let first_turn = Instant::now() + seconds(probe.initial_delay_seconds).saturating_sub(age);
        // Without a delay, the first turn would come before any program could be listening.
        let next_turn =
            if probe.initial_delay_seconds == 0 { first_turn + probe.period() } else { first_turn };
        Self { name, probe: probe.clone(), first_turn, next_turn, passing, has_passed: passing == Some(true) }
    }

    /// Probes until enough results in a row overturn the last verdict.
    async fn next_verdict(&mut self, prober: &Prober) -> bool {
        let (mut successes, mut failures) = (0_u32, 0_u32);
        loop {
            let is_turn = self.wait().await;
            let limit = seconds(self.probe.timeout_seconds.max(1));
            let result = timeout(limit, prober.probe(&self.probe.action)).await;
            match result.unwrap_or_else(|_| Err(anyhow::anyhow!("no answer within {limit:?}"))) {
                Ok(()) => {
                    (successes, failures, self.has_passed) = (successes.saturating_add(1), 0, true);
                    if !is_turn {
                        self.next_turn = Instant::now() + self.probe.period();
                    }
                }
                Err(failure) if is_turn && !is_runtime_away(&failure) => {
                    (successes, failures) = (0, failures.saturating_add(1));
                    (prober.tell)(Finding::ProbeFailed(format!("{} probe failed: {failure:#}", self.name)));
                }
                Err(_) => {}
            }
            let verdict = successes > 0;
            let threshold = if verdict { self.probe.success_threshold } else { self.probe.failure_threshold };
            if successes.max(failures) >= threshold.max(1) && self.passing != Some(verdict) {
                self.passing = Some(verdict);
                return verdict;
            }
        }
    }

    /// Until the next try, and says whether that is a turn. Extra tries thin out as the wait grows.
    async fn wait(&mut self) -> bool {
        let now = Instant::now();
        let until_turn = self.next_turn.saturating_duration_since(now);
        let extra_pause = FIRST_EXTRA_PAUSE.max(now.saturating_duration_since(self.first_turn) / 4);
        if !self.has_passed && now >= self.first_turn && extra_pause < until_turn {
            sleep(extra_pause).await;
            return false;
        }
        sleep(until_turn).await;
        self.next_turn = Instant::now() + self.probe.period();
        true
    }
}
