//! The finalizer that keeps a Job's pod until its result is recorded.

use flyball_api::{
    Kind, ObjectKey, SmolStr,
    kinds::{Job, PodView},
    well_known::finalizers,
};
use flyball_control_loop::{Context, Controller, Plan, Reason, Snapshot, Watches, Write};
use serde_json::json;

use super::{is_managed_elsewhere, is_over};

/// Takes the finalizer off the pods that no Job will count: theirs is gone, going or finished.
#[derive(Clone)]
pub struct FinalizerRemover;

#[derive(Debug)]
struct NoJobCountsIt;

impl Reason for NoJobCountsIt {}

impl Controller for FinalizerRemover {
    const NAME: &'static str = "job-tracking-controller";
    type Key = ObjectKey;

    fn watches(watches: &mut Watches<Self>) {
        watches.on::<PodView>(|_, change, trigger| {
            let abandoned = change.new.filter(|pod| is_abandoned(pod, trigger.cluster));
            trigger.queue_all(abandoned.map(|pod| pod.metadata.key()));
        });
        watches.on::<Job>(|_, change, trigger| {
            if change.affects(is_over) && change.new.is_none_or(is_over) {
                let pods = trigger.cluster.controlled::<PodView>(&change.latest().metadata);
                trigger
                    .queue_all(pods.into_iter().filter(|pod| is_tracked(pod)).map(|pod| pod.metadata.key()));
            }
        });
    }

    fn plan(&mut self, key: &ObjectKey, cx: &Context) -> Plan {
        let abandoned = cx.cluster.get::<PodView>(key).filter(|pod| is_abandoned(pod, cx.cluster));
        Plan::idle().with(abandoned.and_then(release), NoJobCountsIt)
    }
}

/// Another kind of owner, or another manager of Jobs, may use the finalizer for its own count.
fn is_abandoned(pod: &PodView, cluster: &Snapshot) -> bool {
    is_tracked(pod)
        && pod.metadata.controller().is_none_or(|owner| owner.is_a(Job::resource()))
        && cluster
            .controller_of::<Job>(&pod.metadata)
            .is_none_or(|job| is_over(job) && !is_managed_elsewhere(job))
}

pub fn is_tracked(pod: &PodView) -> bool {
    pod.metadata.has_finalizer(finalizers::JOB_TRACKING)
}

/// For a pod that lost the finalizer ahead of a deletion, and is needed after all.
pub fn track(pod: &PodView) -> Write {
    set_finalizers(pod, Some(finalizers::JOB_TRACKING))
}

pub fn release(pod: &PodView) -> Option<Write> {
    is_tracked(pod).then(|| set_finalizers(pod, None))
}

fn set_finalizers(pod: &PodView, ours: Option<&str>) -> Write {
    let others = pod
        .metadata
        .finalizers
        .iter()
        .map(SmolStr::as_str)
        .filter(|finalizer| *finalizer != finalizers::JOB_TRACKING);
    let finalizers: Vec<_> = others.chain(ours).collect();
    Write::patch(PodView::resource(), &pod.metadata, json!({"metadata": {"finalizers": finalizers}}))
}
