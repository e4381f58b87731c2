//! A write that would take a namespace past a ResourceQuota is refused.
//!
//! Use is counted from the cache, plus what this server's writes in flight have reserved, so those
//! writes can share a flush. That count is whole while no other server charges the namespace and no
//! quota has changed, which is what each write's condition on the namespace's ledger key says. A
//! write that fails leaves nothing behind: its reservation ends with it. One whose outcome is unknown
//! could still commit without a reservation, so the server then signs its ledgers anew, which fences it.

mod books;

use std::{ops::Range, sync::atomic::Ordering::SeqCst, time::Duration};

use flyball_api::{
    ApiError, ErrorCause, ErrorReason, Kind, Quantity, ResourceId, Resources,
    kinds::{PersistentVolumeClaim, PodSpecView, PodView, ResourceQuota, Service},
    quota::{Charge, Excess},
};
use flyball_store::{Condition, Expected, Transaction, Write};
use futures::future::BoxFuture;
use itertools::Itertools;
use serde::Deserialize;

use self::books::Books;
use super::{Admission, Operation, Review, Verdict};
use crate::layout;
use crate::registry::{NAMESPACES, PODS, SERVICES, VOLUME_CLAIMS};

/// Before a ledger is taken from another server, that one's writes get this many milliseconds to commit.
/// Busy servers would otherwise keep taking it from each other, and none would write.
const COURTESY: Range<u64> = 5..30;

pub struct Quotas {
    /// In a ledger key, says that this run of this server keeps the namespace's books.
    signature: String,
    books: Books,
}

impl Admission for Quotas {
    fn validate<'a>(&'a self, review: &'a mut Review<'_>) -> BoxFuture<'a, Verdict> {
        Box::pin(async {
            if may_cost_more(review) {
                self.charge(review).await?;
            }
            void_stale_ledger(review);
            Ok(())
        })
    }
}

impl Quotas {
    pub fn new(signature: String) -> Self {
        Self { signature, books: Books::default() }
    }

    async fn charge(&self, review: &mut Review<'_>) -> Verdict {
        let (cache, key) = (review.api.cache(), layout::ledger(&review.key.namespace));
        let doubts = review.api.0.doubtful_commits.load(SeqCst);
        let signature = format!("{}/{doubts}", self.signature);
        let (ledger, quotas) = loop {
            let (ledger, quotas) = (cache.hidden(&key), review.in_namespace::<ResourceQuota>()?);
            if quotas.is_empty()
                || review.dry_run
                || ledger.as_ref().is_some_and(|ledger| ledger.value == signature)
            {
                break (ledger, quotas);
            }
            let is_foreign = |by: &[u8]| !by.is_empty() && !by.starts_with(self.signature.as_bytes());
            if ledger.as_ref().is_some_and(|ledger| is_foreign(&ledger.value)) {
                let pause = review.api.0.random.lock().u64(COURTESY);
                tokio::time::sleep(Duration::from_millis(pause)).await;
            }
            // Once the cache shows this, it also shows every charge that the last keeper could make.
            let takeover =
                Transaction::new().require(key.clone(), as_seen(ledger.map(|ledger| ledger.revision.0)));
            review.api.commit(takeover.put(key.clone(), signature.clone())).await?;
        };
        review
            .transaction
            .conditions
            .push(Condition { key, expected: as_seen(ledger.map(|ledger| ledger.revision.0)) });
        if quotas.is_empty() {
            self.books.close(&review.key.namespace);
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
        let reservation = self.books.reserve(review, new.clone(), |used_by_others| {
            quotas.iter().try_for_each(|quota| {
                let (mut used, mut requested) = (used_by_others(quota), new.amounts.clone());
                if let Some(old) = old.as_ref().filter(|old| quota.covers(&old.scopes)) {
                    used.add(&old.amounts);
                    requested.subtract(&old.amounts);
                }
                require_room(review, quota, &used, &requested)
            })
        })?;
        if review.api.0.doubtful_commits.load(SeqCst) != doubts {
            let why = "the namespace's use is uncertain, since the store has left a write unanswered";
            return Err(ApiError::new(ErrorReason::ServiceUnavailable, why).retry_after(1));
        }
        if !review.dry_run {
            review.holds.push(Box::new(reservation));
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

/// A write that was judged by the old quotas must be judged again. The key goes with its namespace.
fn void_stale_ledger(review: &mut Review) {
    let changes_quota = review.writes(&ResourceQuota::resource().id)
        && review.old.is_none_or(|old| old["spec"] != review.object["spec"]);
    if changes_quota {
        review
            .transaction
            .writes
            .push(Write::Put { key: layout::ledger(&review.key.namespace), value: Default::default() });
    } else if review.removes && review.is(&NAMESPACES) {
        review.transaction.writes.push(Write::Delete { key: layout::ledger(&review.key.name) });
    }
}

fn as_seen(revision: Option<u64>) -> Expected {
    revision.map_or(Expected::Absent, Expected::Revision)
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

fn require_specified(review: &Review, quota: &ResourceQuota, pod: &PodSpecView) -> Verdict {
    let unspecified = quota.unspecified(pod);
    if unspecified.is_empty() {
        return Ok(());
    }
    let list =
        unspecified.iter().map(|it| format!("{} for: {}", it.name, it.containers.join(","))).join("; ");
    let why = format_args!("failed quota: {}: must specify {list}", quota.metadata.name);
    Err(review.forbid(why).with_cause(ErrorCause::QuotaUnspecified))
}

fn require_room(review: &Review, quota: &ResourceQuota, used: &Resources, requested: &Resources) -> Verdict {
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
