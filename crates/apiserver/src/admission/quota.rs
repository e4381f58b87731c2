//! A write that would take a namespace past a ResourceQuota is refused.
//!
//! Usage is counted from the cache, plus what this server's writes in flight have reserved, so that those writes
//! can share a flush. That count is complete only while no other server charges the namespace and no quota has
//! changed. So each namespace has a quota lock: a hidden key that names the server which counts, that a change to
//! a quota empties, and that every charged write has as a condition.
//!
//! A write that fails leaves nothing behind, since its reservation ends with it. One whose outcome is unknown could
//! still commit without a reservation, so the server then takes its locks anew, which fences that write.

mod usage;

use std::{ops::Range, sync::Arc, time::Duration};

use flyball_api::{
    ApiError, ErrorCause, ErrorReason, Kind, Quantity, ResourceId, Resources, Revision,
    kinds::{PersistentVolumeClaim, PodSpecView, PodView, ResourceQuota, Service},
    quota::{Charge, Excess},
};
use flyball_store::{Condition, Transaction, Write};
use futures::future::BoxFuture;
use itertools::Itertools;
use serde::Deserialize;

use self::usage::UsageTracker;
use super::{Admission, AdmissionResult, Operation, Review};
use crate::commit::{Committer, unchanged};
use crate::layout;
use crate::registry::{NAMESPACES, PODS, SERVICES, VOLUME_CLAIMS};

/// Before a lock is taken from another server, that one's writes get this many milliseconds to commit.
/// Busy servers would otherwise keep taking it from each other, and none would write.
const TAKEOVER_DELAY: Range<u32> = 5..30;

pub struct Quotas {
    /// Tells this run of this server from all others.
    instance: String,
    /// Taking a quota lock is the only commit that admission makes by itself.
    committer: Arc<Committer>,
    usage: UsageTracker,
}

impl Admission for Quotas {
    fn validate<'a>(&'a self, review: &'a mut Review<'_>) -> BoxFuture<'a, AdmissionResult> {
        Box::pin(async {
            if may_cost_more(review) {
                self.charge(review).await?;
            }
            reset_lock(review);
            Ok(())
        })
    }
}

impl Quotas {
    pub fn new(instance: String, committer: Arc<Committer>) -> Self {
        Self { instance, committer, usage: UsageTracker::default() }
    }

    /// Returns the namespace's quotas, and the revision of its lock as they were read. Unless there are none or this
    /// is a dry run, the lock then names `holder`.
    async fn lock(
        &self,
        review: &Review<'_>,
        holder: &str,
    ) -> Result<(Vec<ResourceQuota>, Option<Revision>), ApiError> {
        let key = layout::quota_lock(&review.key.namespace);
        loop {
            let (lock, quotas) = (review.cache.hidden(&key), review.in_namespace::<ResourceQuota>()?);
            let (revision, value) = lock.map(|lock| (lock.revision, lock.value)).unzip();
            let value = value.unwrap_or_default();
            if quotas.is_empty() || review.dry_run || value == holder {
                return Ok((quotas, revision));
            }
            if !value.is_empty() && !value.starts_with(self.instance.as_bytes()) {
                tokio::time::sleep(Duration::from_millis(review.random.number(TAKEOVER_DELAY).into())).await;
            }
            // Once the cache shows this, it also shows every charge that the previous holder could make.
            let takeover = Transaction::new().require(key.clone(), unchanged(revision));
            self.committer.commit(takeover.put(key.clone(), holder.to_owned())).await?;
        }
    }

    async fn charge(&self, review: &mut Review<'_>) -> AdmissionResult {
        let unknown_outcomes = self.committer.unknown_outcomes();
        let (quotas, lock) = self.lock(review, &format!("{}/{unknown_outcomes}", self.instance)).await?;
        let key = layout::quota_lock(&review.key.namespace);
        review.transaction.conditions.push(Condition { key, expected: unchanged(lock) });
        if quotas.is_empty() {
            self.usage.forget(&review.key.namespace);
            return Ok(());
        }

        let resource = &review.resource.id;
        let new = charge_of(resource, || review.object.to_string())?;
        let old = review.old.map(|old| charge_of(resource, || old.to_string())).transpose()?;
        let quotas: Vec<_> = quotas.iter().filter(|quota| quota.covers(&new.scopes)).collect();
        if review.creates(&PODS) {
            let pod = PodSpecView::deserialize(&review.object["spec"]).map_err(ApiError::internal)?;
            quotas.iter().try_for_each(|quota| require_specified(review, quota, &pod))?;
        }
        let reservation = self.usage.reserve(review, new.clone(), |used_by_others| {
            quotas.iter().try_for_each(|quota| {
                let (mut used, mut requested) = (used_by_others(quota), new.amounts.clone());
                if let Some(old) = old.as_ref().filter(|old| quota.covers(&old.scopes)) {
                    used.add(&old.amounts);
                    requested.subtract(&old.amounts);
                }
                require_room(review, quota, &used, &requested)
            })
        })?;
        if self.committer.unknown_outcomes() != unknown_outcomes {
            let why = "the namespace's use is uncertain, since the store has left a write unanswered";
            return Err(ApiError::new(ErrorReason::ServiceUnavailable, why).retry_after(1));
        }
        if !review.dry_run {
            review.reservations.push(Box::new(reservation));
        }
        Ok(())
    }
}

/// Status, bindings and deletions never add to a charge, and of other updates only those of these kinds.
fn may_cost_more(review: &Review) -> bool {
    let is_resize = [&PODS, &SERVICES, &VOLUME_CLAIMS].into_iter().any(|resource| review.writes(resource))
        || review.subresource == "resize";
    let is_new = review.operation == Operation::Create && review.resource.kind != "Event";
    review.resource.is_namespaced() && (is_new || is_resize)
}

/// A write that was checked against the old quotas must be checked again. The lock is deleted with its namespace.
fn reset_lock(review: &mut Review) {
    let changes_quota = review.writes(&ResourceQuota::resource().id)
        && review.old.is_none_or(|old| old["spec"] != review.object["spec"]);
    if changes_quota {
        review
            .transaction
            .writes
            .push(Write::Put { key: layout::quota_lock(&review.key.namespace), value: Default::default() });
    } else if review.removes && review.is(&NAMESPACES) {
        review.transaction.writes.push(Write::Delete { key: layout::quota_lock(&review.key.name) });
    }
}

fn charge_of(resource: &ResourceId, json: impl FnOnce() -> String) -> Result<Charge, ApiError> {
    let charge = match resource {
        _ if *resource == PODS => PodView::decode(&json()).map(|pod| Charge::of_pod(&pod)),
        _ if *resource == SERVICES => Service::decode(&json()).map(|service| Charge::of_service(&service)),
        _ if *resource == VOLUME_CLAIMS => {
            PersistentVolumeClaim::decode(&json()).map(|claim| Charge::of_claim(&claim))
        }
        _ => Ok(Charge::of_any(resource)),
    };
    charge.map_err(|error| {
        ApiError::internal(format_args!("cannot measure one of the {resource} for a quota: {error}"))
    })
}

fn require_specified(review: &Review, quota: &ResourceQuota, pod: &PodSpecView) -> AdmissionResult {
    let unspecified = quota.unspecified(pod);
    if unspecified.is_empty() {
        return Ok(());
    }
    let list =
        unspecified.iter().map(|it| format!("{} for: {}", it.name, it.containers.join(","))).join("; ");
    let why = format_args!("failed quota: {}: must specify {list}", quota.metadata.name);
    Err(review.forbid(why).with_cause(ErrorCause::QuotaUnspecified))
}

fn require_room(
    review: &Review,
    quota: &ResourceQuota,
    used: &Resources,
    requested: &Resources,
) -> AdmissionResult {
    let excesses = quota.excesses(used, requested);
    if excesses.is_empty() {
        return Ok(());
    }
    let list = |amount: fn(&Excess) -> Quantity| {
        excesses.iter().map(|excess| format!("{}={}", excess.name, amount(excess))).join(",")
    };
    let why = format!(
        "exceeded quota: {}, requested: {}, used: {}, limited: {}",
        quota.metadata.name,
        list(|excess| excess.requested),
        list(|excess| excess.used),
        list(|excess| excess.hard),
    );
    Err(review.forbid(why).with_cause(ErrorCause::QuotaExceeded))
}
