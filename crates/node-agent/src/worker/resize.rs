//! Resizes running containers. The sandbox grows before they do and shrinks after them, so that each always fits in it.

use std::time::Duration;

use flyball_api::Condition;
use flyball_client::Backoff;
use flyball_control_loop::Note;
use flyball_node::pod::Pod;
use flyball_runtime::{Failure, Run};
use tokio::time::Instant;
use tracing::warn;

use super::{Outcome, Worker};
use crate::{context::Context, plan};

/// Most failures are a memory limit below use, and nothing announces that the use has dropped.
const RETRY: Backoff = Backoff { first: Duration::from_secs(1), longest: Duration::from_secs(10) };

impl Worker {
    pub(super) fn resize(&self) {
        let (context, pod, notify) =
            (self.context.clone(), self.pod.clone(), self.notifier(|outcome| outcome));
        let resized = plan::runs_to_resize(&pod, &self.observed);
        let mut runs: Vec<Run> = self.observed.runs().cloned().collect();
        let resize = async move {
            let failed = |what: &str, error| Failure::new("Error", format!("cannot resize {what}: {error}"));
            let sandbox = pod.with_room_for(runs.iter()).sandbox_spec(context.domain());
            context.runtime.resize_sandbox(&sandbox).await.map_err(|error| failed("the pod", error))?;
            for (index, run) in resized {
                let resources = &pod.container(index).resources;
                let result = context.runtime.resize_container(&sandbox, &run, resources).await;
                result.map_err(|error| failed(&format!("container {}", run.id.container), error))?;
                notify(Outcome::ContainerResized(index, resources.clone()));
                runs.retain(|other| other.id != run.id);
            }
            let sandbox = pod.with_room_for(runs.iter()).sandbox_spec(context.domain());
            context.runtime.resize_sandbox(&sandbox).await.map_err(|error| failed("the pod", error))
        };
        self.spawn(async move { Some(Outcome::Resized(resize.await)) });
    }

    pub(super) fn on_resized(&mut self, result: Result<(), Failure>, now: Instant) {
        match result {
            Err(failure) if self.observed.termination.is_none() => {
                if self.observed.resize.failure() != Some(&failure) {
                    self.note(None, Note::warning("ResizeError", &failure.message));
                }
                self.observed.resize.fail(failure, RETRY, now);
            }
            _ => self.observed.resize = Default::default(),
        }
    }

    /// Reacts to the pod's next version, before it replaces the current one.
    pub(super) fn follow_resize(&mut self, next: &Pod) {
        if next.metadata.generation != self.pod.metadata.generation {
            self.observed.resize.retry_now();
        }
        let is_resizing = |pod: &Pod| pod.status.conditions.is_true(Condition::RESIZE_IN_PROGRESS);
        if is_resizing(&self.pod) && !is_resizing(next) && self.observed.termination.is_none() {
            self.note(None, Note::normal("ResizeCompleted", "The pod has its new resources"));
        }
    }
}

/// Gives the sandbox the pod's resources. A failure leaves it with those it had, and holds up nothing.
pub async fn fit_sandbox(context: &Context, pod: &Pod) {
    if let Err(error) = context.runtime.resize_sandbox(&pod.sandbox_spec(context.domain())).await {
        warn!(pod = %pod.metadata.key(), %error, "cannot limit a pod");
    }
}
