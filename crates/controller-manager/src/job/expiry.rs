//! Deletes a finished Job, and its pods with it, once its time to live has run out.

use flyball_api::{ObjectKey, kinds::Job, proto::deletion::Propagation};
use flyball_control_loop::{Context, Controller, Plan, Reason, Watches, Write};
use jiff::Timestamp;

#[derive(Clone)]
pub struct JobExpiry;

#[derive(Debug)]
struct TimeToLive;

impl Reason for TimeToLive {}

impl Controller for JobExpiry {
    const NAME: &'static str = "ttl-after-finished-controller";
    type Key = ObjectKey;

    fn watches(watches: &mut Watches<Self>) {
        watches.plans::<Job>();
    }

    fn plan(&mut self, key: &ObjectKey, cx: &Context) -> Plan {
        let mut plan = Plan::idle();
        let Some(job) = cx.cluster.get::<Job>(key).filter(|job| !job.metadata.is_deleting()) else {
            return plan;
        };
        match expiry(job, cx) {
            Some(time) if cx.now < time => plan.wake_at(time, TimeToLive),
            // The snapshot may trail an extension of the time, so only the version that was seen is deleted.
            Some(_) => {
                plan.write(Write::delete_if_unchanged(job).propagating(Propagation::Foreground), TimeToLive)
            }
            None => {}
        }
        plan
    }
}

fn expiry(job: &Job, cx: &Context) -> Option<Timestamp> {
    Some(cx.deadline(job.ending()?.last_transition_time?, job.spec.ttl_seconds_after_finished?))
}
