//! What the server fills in on a CertificateSigningRequest.

use flyball_kinds::Edit;
use serde_json::json;

use super::{AdmissionResult, Operation, Review};
use crate::json::{items, time};
use crate::registry::SIGNING_REQUESTS;

/// Replaces whatever the requester says about itself.
pub fn record_requester(review: &mut Review) -> AdmissionResult {
    if review.creates(&SIGNING_REQUESTS) {
        let user = review.user;
        let spec = review.object.ensure("spec");
        spec.set("username", user.name.as_str())
            .set("uid", (!user.uid.is_empty()).then_some(user.uid.as_str()))
            .set("groups", (!user.groups.is_empty()).then(|| json!(user.groups)))
            .set("extra", (!user.extra.is_empty()).then(|| json!(user.extra)));
    }
    Ok(())
}

/// Gives each condition the times that it lacks.
pub fn date_conditions(review: &mut Review) -> AdmissionResult {
    let is_update = review.operation == Operation::Update && review.is(&SIGNING_REQUESTS);
    let Some(old) = review.old.filter(|_| is_update) else { return Ok(()) };
    let now = time(review.clock.now());
    for condition in review.object.each_mut("status.conditions") {
        let unchanged = items(&old["status"]["conditions"])
            .iter()
            .find(|it| it["type"] == condition["type"] && it["status"] == condition["status"]);
        let since = unchanged.map_or(&now, |it| &it["lastTransitionTime"]);
        condition.or_insert("lastUpdateTime", now.clone()).or_insert("lastTransitionTime", since.clone());
    }
    Ok(())
}
