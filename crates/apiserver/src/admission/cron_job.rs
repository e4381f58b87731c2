//! Records when a CronJob's schedule was set, in the write that sets it. A controller could not, since it may
//! be down.

use flyball_api::{Kind, kinds::CronJob};

use super::{AdmissionResult, Review};
use crate::json::{self, annotate, at};

const ANNOTATIONS: &str = "metadata.annotations";

/// A manifest can neither remove nor set the annotation. A new CronJob has none, and counts from its creation.
pub fn record_schedule_change(review: &mut Review) -> AdmissionResult {
    if review.writes(&CronJob::resource().id) {
        let record = review.old.map(|old| {
            let is_kept = |field| old["spec"][field] == review.object["spec"][field];
            if ["schedule", "timeZone"].into_iter().all(is_kept) {
                at(old, ANNOTATIONS)[CronJob::SCHEDULE_SET].clone()
            } else {
                json::time(review.clock.now())
            }
        });
        annotate(review.object, ANNOTATIONS, CronJob::SCHEDULE_SET, record.unwrap_or_default());
    }
    Ok(())
}
