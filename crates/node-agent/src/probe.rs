//! Runs a container's hooks and probes, and reports their results.
//!
//! Until a startup or readiness probe first passes, it is also tried between its periods, so a program is seen to
//! be ready soon after it is. Those extra tries never count against it.

mod action;
mod http;
#[cfg(test)]
mod tests;

use std::{fs::File, io, net::IpAddr, sync::Arc, time::Duration};

use flyball_node::pod::{Action, Container, Probe, seconds};
use flyball_runtime::{RunId, Runtime};
use tokio::time::{Instant, sleep, timeout};
use tracing::warn;

use crate::{
    environment,
    plan::{Health, StopReason},
};

const FIRST_EXTRA_DELAY: Duration = Duration::from_millis(20);
/// Between the tries of a hook while the runtime is unavailable.
const HOOK_RETRY_DELAY: Duration = Duration::from_secs(1);

#[derive(Debug, PartialEq)]
pub enum ProbeResult {
    Started,
    Ready(bool),
    Unhealthy(StopReason),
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
    pub notify: Box<dyn Fn(ProbeResult) + Send + Sync>,
}

impl Prober {
    /// Starts from `health`, and runs for as long as the container has a probe left to run.
    pub async fn supervise(self, health: Health) {
        let begun = Instant::now();
        let probe_loop = |name, probe: &'_ Probe, passing| {
            ProbeLoop::new(name, probe, self.age + begun.elapsed(), passing)
        };
        if !health.started {
            if !self.post_start().await {
                return (self.notify)(ProbeResult::Unhealthy(StopReason::PostStart));
            }
            if let Some(probe) = &self.container.startup_probe
                && !probe_loop("Startup", probe, None).next_change(&self).await
            {
                return (self.notify)(ProbeResult::Unhealthy(StopReason::Startup));
            }
            (self.notify)(ProbeResult::Started);
        }
        let readiness = async {
            let Some(probe) = &self.container.readiness_probe else { return };
            let mut probe_loop = probe_loop("Readiness", probe, health.ready.then_some(true));
            loop {
                let ready = probe_loop.next_change(&self).await;
                (self.notify)(ProbeResult::Ready(ready));
            }
        };
        let liveness = async {
            if let Some(probe) = &self.container.liveness_probe {
                probe_loop("Liveness", probe, Some(true)).next_change(&self).await;
                (self.notify)(ProbeResult::Unhealthy(StopReason::Liveness));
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
        (self.notify)(ProbeResult::PreStopDone);
    }

    /// Kubernetes expands references in the command of a probe, and not in that of a hook.
    async fn probe(&self, action: &Action) -> anyhow::Result<()> {
        let warning = match action {
            Action::Exec { command } => {
                self.perform(&Action::Exec { command: environment::expand_probe(&self.container, command)? })
                    .await?
            }
            other => self.perform(other).await?,
        };
        warning.into_iter().for_each(|warning| (self.notify)(ProbeResult::Warning("ProbeWarning", warning)));
        Ok(())
    }

    /// Whether the hook, if there is one, succeeded.
    async fn hook(&self, hook: Option<&Action>, reason: &'static str) -> bool {
        let Some(action) = hook else { return true };
        let mut failure = self.perform(action).await.err();
        while failure.as_ref().is_some_and(is_runtime_unavailable) {
            sleep(HOOK_RETRY_DELAY).await;
            failure = self.perform(action).await.err();
        }
        // Any answer shows that an HTTP hook was delivered.
        let failure = failure.filter(|failure| !failure.is::<http::BadResponse>());
        failure
            .inspect(|failure| (self.notify)(ProbeResult::Warning(reason, format!("{failure:#}"))))
            .is_none()
    }
}

/// Such a failure says nothing about the container.
fn is_runtime_unavailable(failure: &anyhow::Error) -> bool {
    failure.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::NotConnected)
}

/// The tries of one probe.
struct ProbeLoop {
    name: &'static str,
    probe: Probe,
    first_period: Instant,
    next_period: Instant,
    /// The last verdict.
    passing: Option<bool>,
    has_passed: bool,
}

impl ProbeLoop {
    fn new(name: &'static str, probe: &Probe, age: Duration, passing: Option<bool>) -> Self {
        let first_period = Instant::now() + seconds(probe.initial_delay_seconds).saturating_sub(age);
        // Without a delay, the first try would come before any program could be listening.
        let next_period =
            if probe.initial_delay_seconds == 0 { first_period + probe.period() } else { first_period };
        Self {
            name,
            probe: probe.clone(),
            first_period,
            next_period,
            passing,
            has_passed: passing == Some(true),
        }
    }

    /// Probes until enough results in a row change the verdict, and returns the new one.
    async fn next_change(&mut self, prober: &Prober) -> bool {
        let (mut successes, mut failures) = (0_u32, 0_u32);
        loop {
            let counts = self.wait().await;
            let limit = seconds(self.probe.timeout_seconds.max(1));
            let result = timeout(limit, prober.probe(&self.probe.action)).await;
            match result.unwrap_or_else(|_| Err(anyhow::anyhow!("no answer within {limit:?}"))) {
                Ok(()) => {
                    (successes, failures, self.has_passed) = (successes.saturating_add(1), 0, true);
                    if !counts {
                        self.next_period = Instant::now() + self.probe.period();
                    }
                }
                Err(failure) if counts && !is_runtime_unavailable(&failure) => {
                    (successes, failures) = (0, failures.saturating_add(1));
                    (prober.notify)(ProbeResult::ProbeFailed(format!(
                        "{} probe failed: {failure:#}",
                        self.name
                    )));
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

    /// Waits for the next try. Returns whether a failure of it counts, which that of an extra try does not. Extra
    /// tries get rarer as the wait grows.
    async fn wait(&mut self) -> bool {
        let now = Instant::now();
        let until_period = self.next_period.saturating_duration_since(now);
        let extra_delay = FIRST_EXTRA_DELAY.max(now.saturating_duration_since(self.first_period) / 4);
        if !self.has_passed && now >= self.first_period && extra_delay < until_period {
            sleep(extra_delay).await;
            return false;
        }
        sleep(until_period).await;
        self.next_period = Instant::now() + self.probe.period();
        true
    }
}
