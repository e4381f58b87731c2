//! Whether a pod runs as it should, and whether a container is in a crash loop.

use flyball_api::kinds::{ContainerStatusView, Phase, PodView, Terminated};
use jiff::Timestamp;

/// A run of this many seconds is no part of a crash loop.
const STABLE_RUN_SECONDS: i64 = 600;
/// The same for a run that may have been stopped from outside, as by a restart of its node.
const STABLE_STOPPED_RUN_SECONDS: i64 = 90;
/// A crash loop is over once a run has outlasted the one before by this many seconds.
const RECOVERY_MARGIN_SECONDS: i64 = 10;

/// Whether the pod has succeeded, or runs as it should. A pod in a crash loop is ready now and then.
pub fn is_healthy(pod: &PodView, now: Timestamp) -> bool {
    let mains = &pod.status.container_statuses;
    let is_partly_done = super::runs_to_completion(pod)
        && mains.iter().any(ContainerStatusView::has_succeeded)
        && mains.iter().all(|container| container.ready || container.has_succeeded());
    let runs = (pod.is_ready() || is_partly_done)
        && pod.container_statuses().all(|it| last_crash(it, now).is_none());
    !pod.metadata.is_deleting() && (pod.status.phase == Phase::Succeeded || (runs && !pod.is_finished()))
}

/// The exit that shows the container to be failing, if it has not recovered since.
pub fn last_crash(container: &ContainerStatusView, now: Timestamp) -> Option<&Terminated> {
    if let Some(exit) = container.state.terminated.as_deref() {
        return (exit.exit_code != 0).then_some(exit);
    }
    let last = container.last_state.terminated.as_deref()?;
    if container.state.waiting.is_some() {
        return container.is_in_crash_loop_back_off().then_some(last);
    }
    let lasted = last.finished_at?.as_second() - last.started_at?.as_second();
    let has_run = now.as_second() - container.state.running.as_ref()?.started_at?.as_second();
    let stable = if may_have_been_stopped(last) { STABLE_STOPPED_RUN_SECONDS } else { STABLE_RUN_SECONDS };
    (container.restart_count >= 2 && lasted < stable && has_run <= lasted + RECOVERY_MARGIN_SECONDS)
        .then_some(last)
}

/// Whether the exit is what SIGTERM or SIGKILL brings about.
fn may_have_been_stopped(exit: &Terminated) -> bool {
    matches!(exit.exit_code, 0 | 137 | 143) && exit.reason != "OOMKilled"
}
