//! Performs the planner's operations.

use std::{io, mem, time::Duration};

use flyball_api::{ObjectKey, kind};
use flyball_client::Backoff;
use flyball_control_loop::{Note, Subject};
use futures::{FutureExt, StreamExt};
use jiff::Timestamp;
use tokio::time::sleep;
use tracing::{debug, warn};

use super::{Outcome, Worker};
use crate::{
    context::Context,
    image,
    plan::{Cause, Fault, Operation},
    pod::{Hindrance, Pod},
    runtime::{Launch, Sandbox, Signal},
    supplies,
};

const STOP_RETRY: Backoff = Backoff { first: Duration::from_millis(100), longest: Duration::from_secs(10) };

kind! {
    RuntimeClass("node.k8s.io/v1", "RuntimeClass", "runtimeclasses.node.k8s.io", Cluster) {
        handler: String,
    }
}

impl Worker {
    pub(super) fn perform(&mut self, operation: Operation, now: Timestamp) {
        debug!(pod = %self.pod.metadata.key(), ?operation, "performing");
        self.observed.begin(operation, now);
        let (context, pod) = (self.context.clone(), self.pod.clone());
        match operation {
            Operation::RunSandbox => {
                self.spawn(async move { Some(Outcome::SandboxRun(run_sandbox(&context, &pod).await)) });
            }
            Operation::Start { index, attempt, streak } => {
                self.start(Launch { index, attempt, streak, ..Launch::default() });
            }
            Operation::BackOff(index) => {
                let message = format!("Back-off restarting failed container {}", self.name(index));
                self.note(Some(index), Note::warning("BackOff", message));
            }
            Operation::BackOffPull(index) => {
                let message = format!("Back-off pulling image {:?}", pod.container(index).image);
                self.note(Some(index), Note::normal("BackOff", message));
            }
            // The sandbox itself is stopped when it is replaced, or with the release of the pod.
            Operation::AbandonSandbox | Operation::StopSandbox => {
                self.supplies.take().iter().for_each(|supplies| supplies.close());
            }
            Operation::End(cause) => {
                self.ending.cancel();
                if cause == Cause::DeadlineExceeded {
                    self.note(None, Note::normal(Cause::DEADLINE_REASON, Cause::DEADLINE_MESSAGE));
                }
            }
            Operation::Stop { index, fault, hook } => self.stop(index, fault, hook),
            Operation::Terminate(index) => self.signal(index, Signal::Terminate),
            Operation::Kill(index) => self.signal(index, Signal::Kill),
            Operation::Delete => {
                let release = self.release();
                self.spawn(async move {
                    release.await;
                    context.delete::<Pod>(&pod.metadata).await.err().map(Outcome::DeletionFailed)
                });
            }
            Operation::Forget => {}
        }
    }

    fn start(&self, launch: Launch) {
        let (context, pod, supplies) = (self.context.clone(), self.pod.clone(), self.supplies.clone());
        let (index, ending) = (launch.index, self.ending.clone());
        let tell = self.teller(move |note| Outcome::Noted(index, note));
        let start = async move {
            if let Some(images) = context.runtime.images() {
                let fetch =
                    Box::pin(image::fetch(images, &context.client, &pod, pod.container(index), &tell));
                ending.run_until_cancelled(fetch).await.unwrap_or(Err(Hindrance::default()))?;
            }
            let launch = match supplies {
                Some(supplies) => supplies.complete(&pod, launch).await?,
                None => launch,
            };
            context.runtime.start_container(&pod, launch).await
        };
        self.spawn(async move { Some(Outcome::Started(index, start.await)) });
    }

    fn stop(&mut self, index: usize, fault: Option<Fault>, hook: bool) {
        let why = match fault {
            None => "",
            Some(Fault::PostStart) => ": its postStart hook failed",
            Some(Fault::Startup) => ": it failed its startup probe",
            Some(Fault::Liveness) => ": it failed its liveness probe",
            Some(Fault::Outdated) => ": its image has changed",
            Some(Fault::Homeless) => ": its sandbox has died",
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
            insist_on_stop(&context, &pod, &what, || context.runtime.stop_container(&run, signal)).await;
        });
    }

    /// Also stops what is left of a sandbox that was half made, or that an earlier agent half stopped.
    pub(super) fn release_when_over(&mut self) {
        if self.observed.is_over()
            && self.observed.sandbox.is_none()
            && !mem::replace(&mut self.is_releasing, true)
        {
            let (context, pod) = (self.context.clone(), self.pod.clone());
            self.spawn(async move {
                let stop = || context.runtime.stop_sandbox(&pod.metadata.uid);
                insist_on_stop(&context, &pod, "the sandbox", stop).await;
                None
            });
            self.spawn(self.release().map(|()| None));
        }
    }

    /// Ends once the pod holds no volume.
    fn release(&self) -> impl Future<Output = ()> + use<> {
        let (context, pod, turn) =
            (self.context.clone(), self.pod.clone(), self.volume_work.clone().lock_owned());
        async move {
            let _turn = turn.await;
            let tell = |why| context.record(&Subject::of(&*pod), Note::warning("FailedUnmount", why));
            Box::pin(supplies::release(&context, &pod.metadata.uid, tell)).await;
        }
    }

    /// What cannot be removed now is found again by the next agent.
    pub(super) async fn forget(mut self) {
        while self.activities.next().await.is_some() {}
        if let Err(error) = self.context.runtime.remove_sandbox(&self.pod.metadata.uid).await {
            warn!(pod = %self.pod.metadata.key(), %error, "cannot remove a sandbox");
        }
    }
}

/// Tries until `stop` succeeds, and tells of its failures ever more rarely.
async fn insist_on_stop<F>(context: &Context, pod: &Pod, what: &str, stop: impl Fn() -> F)
where
    F: Future<Output = io::Result<()>>,
{
    let mut failures = 0_u32;
    while let Err(error) = stop().await {
        failures = failures.saturating_add(1);
        if failures.is_power_of_two() {
            warn!(pod = %pod.metadata.key(), %error, failures, "cannot stop {what}");
            let note = Note::warning("FailedKillPod", format!("Cannot stop {what}: {error}"));
            context.record(&Subject::of(pod), note);
        }
        sleep(STOP_RETRY.after(failures)).await;
    }
}

async fn run_sandbox(context: &Context, pod: &Pod) -> Result<Sandbox, Hindrance> {
    let Some(name) = pod.spec.runtime_class_name.as_ref().filter(|_| context.runtime.machine().isolates)
    else {
        return context.runtime.run_sandbox(pod, "").await;
    };
    let class = Box::pin(context.client.find::<RuntimeClass>(&ObjectKey::cluster_wide(name.clone()))).await;
    let class = class.map_err(|error| error.to_string()).and_then(|class| class.ok_or("not found".into()));
    let class =
        class.map_err(|why| Hindrance::new("ContainerCreating", format!("RuntimeClass {name:?}: {why}")))?;
    context.runtime.run_sandbox(pod, &class.handler).await
}
