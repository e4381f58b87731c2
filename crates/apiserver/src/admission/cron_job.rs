//! Records when a CronJob's schedule was set, in the write that sets it. No controller could: it may be down.

use flyball_api::{Kind, kinds::CronJob};

use super::{Review, Verdict};
use crate::json::{self, annotate, at};

const ANNOTATIONS: &str = "metadata.annotations";

/// No manifest drops or forges the record. A new CronJob has none, and counts from its creation.
pub fn date_schedule(review: &mut Review) -> Verdict {
    if review.writes(&CronJob::resource().id) {
        let record = review.old.map(|old| {
            let is_kept = |field| old["spec"][field] == review.object["spec"][field];
            if ["schedule", "timeZone"].into_iter().all(is_kept) {
                at(old, ANNOTATIONS)[CronJob::SCHEDULE_SET].clone()
            } else {
                json::time(review.api.now())
            }
        });
        annotate(review.object, ANNOTATIONS, CronJob::SCHEDULE_SET, record.unwrap_or_default());
    }
    Ok(())
}
