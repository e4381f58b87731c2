//! Performs the planner's operations.

use std::{io, mem, time::Duration};

use flyball_api::{ObjectKey, SmolStr, kind};
use flyball_client::Backoff;
use flyball_control_loop::{Note, Subject};
use flyball_node::pod::Pod;
use flyball_runtime::{ContainerSpec, DnsConfig, Failure, Sandbox, Signal};
use futures::{FutureExt, StreamExt};
use tokio::time::{Instant, sleep};
use tracing::{debug, warn};

use super::{Outcome, Worker, fit_sandbox};
use crate::{
    context::Context,
    environment, image,
    plan::{Operation, StopReason, TerminationCause},
};

const STOP_RETRY: Backoff = Backoff { first: Duration::from_millis(100), longest: Duration::from_secs(10) };

kind! {
    RuntimeClass("node.k8s.io/v1", "RuntimeClass", "runtimeclasses.node.k8s.io", Cluster) {
        handler: String,
    }
}

impl Worker {
    pub(super) fn perform(&mut self, operation: Operation, now: Instant) {
        debug!(pod = %self.pod.metadata.key(), ?operation, "performing");
        self.observed.begin(operation, now);
        let (context, pod) = (self.context.clone(), self.pod.clone());
        match operation {
            Operation::RunSandbox => {
                self.spawn(
                    async move { Some(Outcome::SandboxRun(Box::pin(run_sandbox(&context, &pod)).await)) },
                );
            }
            Operation::Start { index, attempt, streak } => {
                self.start(index, ContainerSpec { streak, ..pod.container_spec(index, attempt) });
            }
            Operation::BackOff(index) => {
                let message = format!("Back-off restarting failed container {}", self.name(index));
                self.note(Some(index), Note::warning("BackOff", message));
            }
            Operation::BackOffPull(index) => {
                let message = format!("Back-off pulling image {:?}", pod.container(index).image);
                self.note(Some(index), Note::normal("BackOff", message));
            }
            Operation::Resize => self.resize(),
            // The sandbox itself is stopped when it is replaced, or with the release of the pod.
            Operation::AbandonSandbox | Operation::StopSandbox => {
                self.volumes.take().iter().for_each(|volumes| volumes.close());
            }
            Operation::End(cause) => {
                self.termination.cancel();
                if cause == TerminationCause::DeadlineExceeded {
                    self.note(
                        None,
                        Note::normal(TerminationCause::DEADLINE_REASON, TerminationCause::DEADLINE_MESSAGE),
                    );
                }
            }
            Operation::Stop { index, stop_reason, hook } => self.stop(index, stop_reason, hook),
            Operation::Terminate(index) => self.signal(index, Signal::Terminate),
            Operation::Kill(index) => self.signal(index, Signal::Kill),
            Operation::Delete => {
                let release = self.release();
                self.spawn(async move {
                    release.await;
                    context.client.delete::<Pod>(&pod.metadata).await.err().map(Outcome::DeletionFailed)
                });
            }
            Operation::Forget => {}
        }
    }

    fn start(&self, index: usize, spec: ContainerSpec) {
        let (context, pod, volumes) = (self.context.clone(), self.pod.clone(), self.volumes.clone());
        let termination = self.termination.clone();
        let notify = self.notifier(move |note| Outcome::Event(index, note));
        // The pod may have been resized, and a container's limits must fit in its pod's.
        let resized =
            (pod.metadata.generation > 1).then(|| Box::new(pod.with_room_for(self.observed.runs())));
        let start = async move {
            if let Some(resized) = resized {
                Box::pin(fit_sandbox(&context, &resized)).await;
            }
            if let Some(images) = context.runtime.images() {
                let fetch =
                    Box::pin(image::fetch(images, &context.client.api, &pod, pod.container(index), &notify));
                termination.run_until_cancelled(fetch).await.unwrap_or(Err(Failure::default()))?;
            }
            let spec = match volumes {
                Some(volumes) => environment::resolve(&context, &volumes, &pod, pod.container(index), spec)
                    .await
                    .map_err(|error| Failure::new("CreateContainerConfigError", format!("{error:#}")))?,
                None => spec,
            };
            let sandbox = pod.sandbox_spec(context.domain());
            context.runtime.start_container(&sandbox, spec).await
        };
        self.spawn(start.boxed().map(move |started| Some(Outcome::Started(index, started))));
    }

    fn stop(&mut self, index: usize, stop_reason: Option<StopReason>, hook: bool) {
        let why = match stop_reason {
            None => "",
            Some(StopReason::PostStart) => ": its postStart hook failed",
            Some(StopReason::Startup) => ": it failed its startup probe",
            Some(StopReason::Liveness) => ": it failed its liveness probe",
            Some(StopReason::ImageChanged) => ": its image has changed",
            Some(StopReason::Resized) => ": its resize needs a restart",
            Some(StopReason::SandboxLost) => ": its sandbox has died",
        };
        self.note(
            Some(index),
            Note::normal("Killing", format!("Stopping container {}{why}", self.name(index))),
        );
        match self.prober(index).filter(|_| hook) {
            Some(prober) => self.spawn_during_run(index, prober.pre_stop()),
            None => self.observed.containers[index].finish_hook(),
        }
    }

    fn signal(&self, index: usize, signal: Signal) {
        let Some(run) = &self.observed.containers[index].run else { return };
        let (context, pod, run) = (self.context.clone(), self.pod.clone(), run.id.clone());
        self.spawn_during_run(index, async move {
            let what = format!("container {}", run.container);
            stop_with_retries(&context, &pod, &what, || context.runtime.stop_container(&run, signal)).await;
        });
    }

    /// Also stops what is left of a sandbox that was half made, or that an earlier agent half stopped.
    pub(super) fn release_if_terminated(&mut self) {
        if self.observed.is_terminated()
            && self.observed.sandbox.is_none()
            && !mem::replace(&mut self.is_releasing, true)
        {
            let (context, pod) = (self.context.clone(), self.pod.clone());
            self.spawn(async move {
                let stop = || context.runtime.stop_sandbox(&pod.metadata.uid);
                stop_with_retries(&context, &pod, "the sandbox", stop).await;
                None
            });
            self.spawn(self.release().map(|()| None));
        }
    }

    /// Ends once the pod holds no volume.
    fn release(&self) -> impl Future<Output = ()> + use<> {
        let (context, pod, lock) =
            (self.context.clone(), self.pod.clone(), self.volume_lock.clone().lock_owned());
        async move {
            let _lock = lock.await;
            let notify =
                |why| context.client.record(&Subject::of(&*pod), Note::warning("FailedUnmount", why));
            Box::pin(context.volumes.release(&pod.metadata.uid, notify)).await;
        }
    }

    /// What cannot be removed now is found again by the next agent.
    pub(super) async fn forget(mut self) {
        while self.tasks.next().await.is_some() {}
        if let Err(error) = self.context.runtime.remove_sandbox(&self.pod.metadata.uid).await {
            warn!(pod = %self.pod.metadata.key(), %error, "cannot remove a sandbox");
        }
    }
}

/// Tries until `stop` succeeds. It reports the second failure, the fourth and so on. containerd may fail a first
/// attempt because the process has just ended by itself.
async fn stop_with_retries<F>(context: &Context, pod: &Pod, what: &str, stop: impl Fn() -> F)
where
    F: Future<Output = io::Result<()>>,
{
    let mut failures = 0_u32;
    while let Err(error) = stop().await {
        failures = failures.saturating_add(1);
        if failures > 1 && failures.is_power_of_two() {
            warn!(pod = %pod.metadata.key(), %error, failures, "cannot stop {what}");
            let note = Note::warning("FailedKillPod", format!("Cannot stop {what}: {error}"));
            context.client.record(&Subject::of(pod), note);
        }
        sleep(STOP_RETRY.after(failures)).await;
    }
}

async fn run_sandbox(context: &Context, pod: &Pod) -> Result<Sandbox, Failure> {
    let handler = match pod.spec.runtime_class_name.as_ref().filter(|_| context.runtime.machine().isolates) {
        Some(class) => runtime_handler(context, class).await?,
        None => String::new(),
    };
    let dns = match &context.network {
        Some(network) => network.dns_config(pod).await.map_err(|error| Failure::no_sandbox(&error))?,
        None => DnsConfig::default(),
    };
    context.runtime.run_sandbox(&pod.sandbox_spec(context.domain()), &handler, dns).await
}

async fn runtime_handler(context: &Context, class: &SmolStr) -> Result<String, Failure> {
    let why = match context.client.api.find::<RuntimeClass>(&ObjectKey::cluster_wide(class.clone())).await {
        Ok(Some(found)) => return Ok(found.handler),
        Ok(None) => "not found".into(),
        Err(error) => error.to_string(),
    };
    Err(Failure::new("ContainerCreating", format!("RuntimeClass {class:?}: {why}")))
}
