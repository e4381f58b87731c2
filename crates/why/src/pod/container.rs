//! One container: its crashes, its probes, its image, and whatever else its node says that it waits for.

use flyball_api::{
    Kind,
    kinds::{ContainerStatusView, Event, Pod, PodView, Secret, Terminated, Waiting},
};
use flyball_client::LogTail;
use jiff::Timestamp;
use k8s_openapi::{
    api::core::v1::{Container, PodSpec, Probe},
    apimachinery::pkg::util::intstr::IntOrString,
};

use super::{last_crash, pull::Failure, runs_to_completion};
use crate::{Evidence, Finding, ReadError, finding::or_unknown, references, wording};

/// The reason of a finding that only quotes the node's message about a volume or a variable.
pub const SETUP_FAILED: &str = "Unsupplied";
const GENERIC_FIX: &str = "mend what the node's message names";
const LOG_LINES: usize = 5;

pub fn faults(evidence: &Evidence, pod: &PodView, spec: &PodSpec) -> Vec<Finding> {
    let is_sidecar = |container: &Container| container.restart_policy.as_deref() == Some("Always");
    let inits = spec.init_containers.iter().flatten().map(|it| (it, !is_sidecar(it)));
    // When a pod ends, its sidecars are killed.
    let inits = inits.filter(|(_, is_init)| *is_init || !pod.is_finished());
    let all = inits.chain(spec.containers.iter().map(|it| (it, false)));
    let diagnosed = all.filter_map(|(container, is_init)| {
        let status = pod.container_status(&container.name)?;
        ContainerCheck { evidence, pod, spec, container, status, is_init }.diagnose()
    });
    diagnosed.collect()
}

/// The restarts of a pod that runs well now.
pub fn recoveries(pod: &PodView, now: Timestamp) -> Vec<Finding> {
    let note = |status: &ContainerStatusView| {
        let exit = status.last_state.terminated.as_ref().filter(|_| status.state.running.is_some())?;
        let (restarts, ago) =
            (wording::count(status.restart_count, "restart"), wording::elapsed(exit.finished_at?, now));
        let cause = if exit.reason == "OOMKilled" { ", out of memory" } else { "" };
        let summary = format!("{restarts}; it last exited {ago} ago, with code {}{cause}", exit.exit_code);
        Some(Finding::note("Restarted", summary).about(format!("container {}", status.name)))
    };
    pod.container_statuses().filter_map(note).collect()
}

pub fn lacks_image(wait: &Waiting) -> bool {
    matches!(
        wait.reason.as_str(),
        "ErrImagePull" | "ImagePullBackOff" | "ErrImageNeverPull" | "InvalidImageName"
    )
}

struct ContainerCheck<'a> {
    evidence: &'a Evidence,
    pod: &'a PodView,
    spec: &'a PodSpec,
    container: &'a Container,
    status: &'a ContainerStatusView,
    /// It must finish before the others start.
    is_init: bool,
}

impl<'a> ContainerCheck<'a> {
    fn diagnose(&self) -> Option<Finding> {
        let state = &self.status.state;
        let finding = match (last_crash(self.status, self.evidence.now), &state.waiting, &state.running) {
            (Some(exit), ..) => self.crash(exit),
            (_, Some(wait), _) if lacks_image(wait) => self.image(wait),
            // These are about the whole pod, and each of its containers says the same.
            (_, Some(wait), _) if matches!(wait.reason.as_str(), "ContainerCreating" | "PodInitializing") => {
                let finding = Finding::fault(SETUP_FAILED, "its node cannot set it up")
                    .quoting(&wait.message)
                    .fix(GENERIC_FIX);
                return (!wait.message.is_empty()).then_some(finding);
            }
            (_, Some(wait), _) => {
                let is_config = wait.reason == "CreateContainerConfigError";
                let summary = format!("it cannot start: {}", wait.reason);
                Finding::fault(if is_config { SETUP_FAILED } else { "CannotStart" }, summary)
                    .quoting(&wait.message)
                    .fix(GENERIC_FIX)
            }
            (_, _, Some(run)) if self.is_init => {
                let elapsed =
                    wording::elapsed(run.started_at.unwrap_or(self.evidence.now), self.evidence.now);
                let summary =
                    format!("it has been running for {elapsed}, and the others wait for it to finish");
                self.with_log(
                    Finding::fault("Initializing", summary).fix("wait, or supply what it waits for"),
                    false,
                )
            }
            (_, _, Some(run)) if !self.status.ready => self.unready(run.started_at.unwrap_or_default())?,
            _ => return None,
        };
        let role = if self.is_init { "init container" } else { "container" };
        Some(finding.about(format!("{role} {}", self.container.name)))
    }

    fn crash(&self, exit: &Terminated) -> Finding {
        let (code, restarts) = (exit.exit_code, self.status.restart_count);
        let (reason, summary) = match restarts {
            0 => ("Exited", format!("it exited with code {code}")),
            _ => (
                "CrashLoop",
                format!("crash loop: exit code {code}, after {}", wording::count(restarts, "restart")),
            ),
        };
        // A waiting container may start at any moment. Its previous log is that of the crash in both cases.
        let is_previous = self.status.state.terminated.is_none();
        let finding = self.with_log(Finding::fault(reason, summary), is_previous);
        // With FallbackToLogsOnError, the message is the end of the log.
        let is_repeat = finding.quote.last().map(String::as_str) == exit.message.trim_end().lines().last();
        let finding = if is_repeat { finding } else { finding.quoting(&exit.message) };
        if exit.reason == "OOMKilled" {
            return finding.because([self.out_of_memory()]);
        }
        let kill_cause = self.kill_cause(exit);
        if let Ok(Some(cause)) = &kill_cause {
            return finding.because([cause.clone()]);
        }
        let flags = ["-c", self.container.name.as_str(), "--previous"];
        let flags = if is_previous { &flags[..] } else { &flags[..2] };
        let logs = wording::kubectl("logs", Pod::resource(), &self.pod.metadata, flags);
        let fix = match code {
            0 if !runs_to_completion(self.pod) => "keep the program running, or run it as a Job".into(),
            _ if exit.reason == "StartError" => "correct the container's command".into(),
            126 | 127 => "correct the container's command: it was not found, or cannot be run".into(),
            _ => format!("mend what makes the program exit; for its whole log: {logs}"),
        };
        finding.fix(fix).because(or_unknown(kill_cause))
    }

    fn with_log(&self, finding: Finding, previous: bool) -> Finding {
        let (pod, container) = (self.pod.metadata.key(), self.container.name.clone());
        match self.evidence.log(LogTail { pod, container, previous, lines: LOG_LINES }) {
            Ok(text) => finding.quoting(text),
            Err(error) => finding.because([Finding::from(error)]),
        }
    }

    fn out_of_memory(&self) -> Finding {
        let limits = self.container.resources.as_ref().and_then(|resources| resources.limits.as_ref());
        match limits.and_then(|limits| limits.get("memory")) {
            Some(limit) => {
                Finding::fault("OutOfMemory", format!("it was killed at its memory limit of {}", limit.0))
                    .fix("raise resources.limits.memory")
            }
            None => Finding::fault("OutOfMemory", "it was killed when its node ran out of memory")
                .fix("set resources.requests.memory to what it uses"),
        }
    }

    /// The probe or the hook for which the node ended this run.
    fn kill_cause(&self, exit: &Terminated) -> Result<Option<Finding>, ReadError> {
        let since = exit.started_at.unwrap_or_default();
        for (name, probe) in
            [("liveness", &self.container.liveness_probe), ("startup", &self.container.startup_probe)]
        {
            let Some(probe) = probe else { continue };
            if self.event("Killing", &format!("{name} probe"), since)?.is_some() {
                let failure = self.event("Unhealthy", &format!("{name} probe"), Timestamp::default())?;
                let summary = format!("it is killed because its {name} probe fails: {}", describe(probe));
                return Ok(Some(failed_probe(name, summary, failure)));
            }
        }
        let has_hook = self.container.lifecycle.as_ref().is_some_and(|it| it.post_start.is_some());
        if has_hook && let Some(failure) = self.event("FailedPostStartHook", "", since)? {
            let finding = Finding::fault("HookFailed", "it is killed because its postStart hook fails");
            return Ok(Some(finding.quoting(&failure.message).fix("correct lifecycle.postStart")));
        }
        Ok(None)
    }

    fn unready(&self, since: Timestamp) -> Option<Finding> {
        let startup = self.container.startup_probe.as_ref().filter(|_| self.status.started != Some(true));
        let (name, probe) = match startup {
            Some(probe) => ("startup", probe),
            None => ("readiness", self.container.readiness_probe.as_ref()?),
        };
        let unproven = || {
            let delay = probe.initial_delay_seconds.filter(|delay| *delay > 0);
            let delay = delay.map(|delay| format!(", first tried after {delay}s")).unwrap_or_default();
            Finding::fault(
                "ProbeNotPassed",
                format!("its {name} probe has not passed: {}{delay}", describe(probe)),
            )
            .fix(format!("wait, or correct {name}Probe"))
        };
        Some(match self.event("Unhealthy", &format!("{name} probe"), since) {
            Ok(None) => unproven(),
            Ok(failure) => {
                failed_probe(name, format!("its {name} probe fails: {}", describe(probe)), failure)
            }
            Err(error) => unproven().because([Finding::from(error)]),
        })
    }

    fn event(&self, reason: &str, phrase: &str, since: Timestamp) -> Result<Option<&'a Event>, ReadError> {
        let own = format!("{{{}}}", self.container.name);
        self.evidence.latest_event(&self.pod.metadata, since, |event| {
            event.reason == reason
                && event.involved_object.field_path.as_ref().is_some_and(|path| path.ends_with(&own))
                && event.message.to_lowercase().contains(phrase)
        })
    }

    fn image(&self, wait: &Waiting) -> Finding {
        let image = self.container.image.as_deref().unwrap_or_default();
        let message = wait.message.trim_start_matches("Back-off pulling image: ");
        let finding =
            Finding::fault("ImagePull", format!("its node cannot get the image {image}")).quoting(message);
        let pull_secrets = self.spec.image_pull_secrets.iter().flatten().flat_map(|secret| {
            let key = self.pod.metadata.key().sibling(secret.name.as_str());
            or_unknown(references::absence(self.evidence, Secret::resource(), &key, "imagePullSecrets"))
        });
        match wait.reason.as_str() {
            "InvalidImageName" => finding.fix("correct the image's name"),
            "ErrImageNeverPull" => finding.fix("load the image onto the node, or change imagePullPolicy"),
            _ => match Failure::of(message) {
                Some(failure) if failure.may_be_for_credentials() => {
                    finding.because([failure.finding()]).because(pull_secrets)
                }
                Some(failure) => finding.because([failure.finding()]),
                None => finding.fix(GENERIC_FIX).because(pull_secrets),
            },
        }
    }
}

fn failed_probe(name: &str, summary: String, failure: Option<&Event>) -> Finding {
    Finding::fault("ProbeFailed", summary)
        .quoting(failure.map_or("", |event| event.message.as_str()))
        .fix(format!("make the program pass it, or correct {name}Probe, or give it more time"))
}

fn describe(probe: &Probe) -> String {
    let port = |port: &IntOrString| match port {
        IntOrString::Int(number) => number.to_string(),
        IntOrString::String(name) => name.clone(),
    };
    let action = match probe {
        Probe { http_get: Some(get), .. } => {
            format!("GET {} on port {}", get.path.as_deref().unwrap_or("/"), port(&get.port))
        }
        Probe { tcp_socket: Some(socket), .. } => format!("connect to port {}", port(&socket.port)),
        Probe { grpc: Some(grpc), .. } => format!("gRPC on port {}", grpc.port),
        Probe { exec, .. } => {
            format!(
                "run `{}`",
                exec.as_ref().and_then(|it| it.command.as_deref()).unwrap_or_default().join(" ")
            )
        }
    };
    format!("{action}, every {}s", probe.period_seconds.unwrap_or(10))
}
