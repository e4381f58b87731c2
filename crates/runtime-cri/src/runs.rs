//! Reads runs back from the runtime's containers, and watches for their exits.

use std::{collections::HashMap, io, path::Path, sync::Arc};

use flyball_api::{SmolStr, Uid, kinds::Requirements};
use flyball_files::{self as files, blocking};
use flyball_runtime::{ContainerSpec, Exit, Run, RunId, TerminationMessagePolicy, log};
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use tracing::warn;

use crate::{
    CriRuntime, POD_LABEL,
    api::{self, ContainerState, Id, to_io_error},
};

const RUN_ANNOTATION: &str = "flyball/run";
/// containerd's reason for a container that vanished while containerd was down, as in a reboot.
const UNKNOWN_REASON: &str = "Unknown";
const RUN_FILE: &str = "run.json";
const KILLED: i32 = 128 + libc::SIGKILL;
/// containerd learns of an exit and of an OOM kill separately, in either order. This is how long after the exit the
/// second may still come.
const OOM_REPORT_DELAY: SignedDuration = SignedDuration::from_secs(2);

/// What the agent stores on a container, as an annotation, because CRI has no field for it.
#[derive(Default, Serialize, Deserialize)]
pub struct RunAnnotation {
    image: SmolStr,
    streak: u32,
    message_policy: TerminationMessagePolicy,
    /// Those that it started with. Earlier releases did not store them.
    resources: Option<Arc<Requirements>>,
}

impl RunAnnotation {
    pub fn of(container: &ContainerSpec) -> Self {
        Self {
            image: container.image.clone(),
            streak: container.streak,
            message_policy: container.termination_message_policy,
            resources: Some(container.resources.clone().into()),
        }
    }

    pub fn into_annotations(self) -> HashMap<String, String> {
        [(RUN_ANNOTATION.into(), serde_json::json!(self).to_string())].into()
    }
}

impl CriRuntime {
    pub(super) fn container_id(&self, run: &RunId) -> io::Result<String> {
        let id = self.runs.lock().get(run).map(|run| bare_id(run).to_owned());
        id.ok_or_else(|| io::Error::new(io::ErrorKind::NotFound, "the container does not exist"))
    }

    pub(super) fn running_id(&self, pod: &Uid, container: &str) -> io::Result<String> {
        let runs = self.runs.lock();
        let run =
            runs.values().find(|run| run.id.pod == *pod && run.id.container == container && run.is_running());
        let run =
            run.ok_or_else(|| io::Error::other(format!("the container {container:?} is not running")))?;
        Ok(bare_id(run).into())
    }

    pub(super) async fn list_containers(
        &self,
        label_selector: HashMap<String, String>,
    ) -> io::Result<Vec<api::Container>> {
        let filter = Some(api::list_containers_request::Filter { label_selector });
        let answer = self.containers().list_containers(api::ListContainersRequest { filter }).await;
        Ok(answer.map_err(to_io_error)?.into_inner().containers)
    }

    /// Oldest first.
    pub(super) async fn recover_runs(&self) -> io::Result<Vec<Run>> {
        let mut runs = Vec::new();
        for container in self.list_containers(self.selector(None)).await? {
            match self.inspect(&container.id).await {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                run => runs.push(run?),
            }
        }
        let pods = self.state.join("pods");
        let recorded = blocking(move || recorded_runs(&pods)).await?;
        for mut removed in recorded.into_iter().filter(|run| !self.runs.lock().contains_key(&run.id)) {
            if removed.is_running() {
                removed.exit = Some(Exit::lost(Timestamp::now()));
                self.record(&removed).await;
            }
            runs.push(removed);
        }
        runs.sort_by_key(|run| run.id.attempt);
        Ok(runs)
    }

    pub(super) async fn watch_run(&self, run: &RunId) -> Exit {
        let Ok(id) = self.container_id(run) else { return Exit::lost(Timestamp::now()) };
        let poll = || async {
            match self.poll_exit(&id).await {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {
                    self.runs.lock().remove(run);
                    Some(Exit::lost(Timestamp::now()))
                }
                exit => exit.ok().flatten(),
            }
        };
        self.connection.watch(&id, poll).await
    }

    async fn poll_exit(&self, id: &str) -> io::Result<Option<Exit>> {
        let mut status = self.status(id).await?;
        // The runtime has lost track of it. It must not run on beside its successor.
        if status.state() == ContainerState::ContainerUnknown {
            let kill = api::StopContainerRequest { container_id: id.into(), timeout: 0 };
            self.containers().stop_container(kill).await.map_err(to_io_error)?;
            status = api::ContainerStatus { reason: UNKNOWN_REASON.into(), ..self.status(id).await? };
        }
        Ok(self.update_run(&status).await?.exit)
    }

    /// A container whose program has not begun is no run, and is not found.
    pub(super) async fn inspect(&self, id: &str) -> io::Result<Run> {
        self.update_run(&self.status(id).await?).await
    }

    async fn status(&self, id: &str) -> io::Result<api::ContainerStatus> {
        let answer = self.containers().container_status(Id { id: id.into() }).await.map_err(to_io_error)?;
        Ok(answer.into_inner().status.unwrap_or_default())
    }

    async fn update_run(&self, status: &api::ContainerStatus) -> io::Result<Run> {
        if !has_started(status) {
            return Err(io::Error::new(io::ErrorKind::NotFound, "the container has not started"));
        }
        let annotation =
            status.annotations.get(RUN_ANNOTATION).map(|annotation| serde_json::from_str(annotation));
        let annotation: RunAnnotation = annotation.and_then(Result::ok).unwrap_or_default();
        let mut run = self.read_run(status, &annotation);
        run.resources = self.resized_to(&run.id).await.or_else(|| annotation.resources.clone());
        if status.state() == ContainerState::ContainerExited
            && (!may_become_oom_killed(status, Timestamp::now()) || self.killed.lock().contains(&run.id))
        {
            run.exit = Some(self.read_exit(&run.id, status, &annotation).await?);
        }
        if self.runs.lock().insert(run.id.clone(), run.clone()).as_ref() != Some(&run) {
            self.record(&run).await;
        }
        Ok(run)
    }

    /// Keeps a run from being taken for one that is yet to come, should its container be removed before the pod's
    /// status reports it.
    async fn record(&self, run: &Run) {
        let (file, record) = (self.run_folder(&run.id).join(RUN_FILE), run.clone());
        let written = blocking(move || files::write_json(&file, &record)).await;
        if let Err(error) = files::ignore_error(io::ErrorKind::NotFound, written) {
            warn!(run = ?run.id, %error, "cannot record a run");
        }
    }

    fn read_run(&self, status: &api::ContainerStatus, annotation: &RunAnnotation) -> Run {
        let api::ContainerMetadata { name, attempt } = status.metadata.clone().unwrap_or_default();
        let pod = status.labels.get(POD_LABEL).map_or("", String::as_str).into();
        let started_at = time(status.started_at.max(status.created_at));
        Run {
            image_id: status.image_ref.as_str().into(),
            container_id: Some(format!("{}://{}", self.features.name, status.id).into()),
            streak: annotation.streak,
            ..Run::new(RunId { pod, container: name.into(), attempt }, annotation.image.clone(), started_at)
        }
    }

    async fn read_exit(
        &self,
        run: &RunId,
        status: &api::ContainerStatus,
        annotation: &RunAnnotation,
    ) -> io::Result<Exit> {
        let falls_back = annotation.message_policy == TerminationMessagePolicy::FallbackToLogsOnError
            && status.exit_code != 0;
        let (file, log) = (self.message_path(run), falls_back.then(|| self.log_path(run)));
        let termination_message =
            blocking(move || Ok(log::termination_message(Some(&file), log.as_deref()))).await?;
        let exit = Exit::new(status.exit_code, time(status.finished_at));
        Ok(Exit {
            reason: if status.reason.is_empty() {
                exit.reason.clone()
            } else {
                status.reason.as_str().into()
            },
            message: if termination_message.is_empty() {
                status.message.clone()
            } else {
                termination_message
            },
            interrupted: status.reason == UNKNOWN_REASON,
            ..exit
        })
    }
}

fn recorded_runs(pods: &Path) -> io::Result<Vec<Run>> {
    let mut runs = Vec::new();
    for pod in files::entries(pods)? {
        for container in files::entries(&pod.join("containers"))? {
            let attempts = files::entries(&container)?;
            runs.extend(attempts.iter().filter_map(|it| files::read_json::<Run>(&it.join(RUN_FILE)).ok()));
        }
    }
    Ok(runs)
}

/// containerd first creates a task, which waits, and then starts it. A start that was cancelled or ran out of
/// time in the first step is no fault of the program, which cannot have run.
fn has_started(status: &api::ContainerStatus) -> bool {
    let message = status.message.trim_end_matches(": unknown");
    // The last is the program that starts the shim, which containerd kills when it gives up.
    let causes = ["context canceled", "context deadline exceeded", "start failed: : signal: killed"];
    let was_abandoned = status.reason == "StartError"
        && message.starts_with("failed to create containerd task")
        && causes.iter().any(|cause| message.ends_with(cause));
    status.state() != ContainerState::ContainerCreated && !was_abandoned
}

fn may_become_oom_killed(status: &api::ContainerStatus, now: Timestamp) -> bool {
    status.exit_code == KILLED
        && status.reason == "Error"
        && now.duration_since(time(status.finished_at)).abs() < OOM_REPORT_DELAY
}

/// The container's id, without the prefix `RUNTIME://`.
pub fn bare_id(run: &Run) -> &str {
    run.container_id.as_ref().and_then(|id| id.split_once("://")).map_or("", |(_, id)| id)
}

fn time(nanoseconds: i64) -> Timestamp {
    Timestamp::from_nanosecond(nanoseconds.into()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn exited(exit_code: i32, reason: &str, message: &str) -> api::ContainerStatus {
        let (state, reason, message) =
            (ContainerState::ContainerExited.into(), reason.into(), message.into());
        api::ContainerStatus { state, exit_code, reason, message, ..Default::default() }
    }

    #[test]
    fn a_kill_without_a_reason_is_not_final_at_once() {
        for (code, reason, second, is_open) in [
            (137, "Error", 1, true),
            (137, "Error", 2, false),
            (137, "Error", -3600, false),
            (137, "OOMKilled", 0, false),
            (1, "Error", 0, false),
        ] {
            let now = Timestamp::from_second(second).unwrap();
            assert_eq!(may_become_oom_killed(&exited(code, reason, ""), now), is_open, "{reason} {second}");
        }
    }

    #[test]
    fn only_a_start_that_cannot_have_run_the_program_is_tried_again() {
        let creating = "failed to create containerd task: failed to create shim task";
        for (message, expected) in [
            (format!("{creating}: context canceled: unknown"), false),
            (format!("{creating}: context deadline exceeded"), false),
            (
                "failed to create containerd task: failed to start shim: start failed: : signal: killed"
                    .into(),
                false,
            ),
            (format!(r#"{creating}: exec: "context canceled": executable file not found: unknown"#), true),
            (r#"failed to start containerd task "a": context canceled: unknown"#.into(), true),
        ] {
            assert_eq!(has_started(&exited(128, "StartError", &message)), expected, "{message}");
        }
    }
}
