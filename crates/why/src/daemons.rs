//! When nothing happens and nothing says why, the daemon that should act may not be running.

use flyball_api::{
    ObjectKey,
    kinds::Lease,
    well_known::{leases, namespaces},
};

use crate::{Evidence, Finding, Health, wording};

/// For an object whose status is older than its spec.
pub fn unobserved(evidence: &Evidence) -> Finding {
    no_controller_manager(evidence).unwrap_or_else(unobserved_change)
}

pub fn unobserved_change() -> Finding {
    Finding::fault("Unobserved", "its controller has yet to see its latest change")
        .fix("wait, or check that the controller of this kind is running")
}

pub fn no_controller_manager(evidence: &Evidence) -> Option<Finding> {
    no_leader(evidence, leases::CONTROLLER_MANAGER, "controller manager")
}

/// For an object that is healthy by a status which only the controller manager keeps true.
pub fn stale_status(evidence: &Evidence) -> Option<Finding> {
    let absent = no_controller_manager(evidence)?;
    let summary = format!("its status may be out of date, since {}", absent.summary);
    Some(Finding { health: Health::Unknown, summary, ..absent })
}

pub fn no_scheduler(evidence: &Evidence) -> Option<Finding> {
    no_leader(evidence, leases::SCHEDULER, "scheduler")
}

pub fn lease(evidence: &Evidence, lease: &Lease) -> Finding {
    const FIX: &str = "start the program that should hold it, or delete it if that is gone for good";
    match (lease.spec.holder_identity.as_deref().unwrap_or_default(), expired_for(evidence, lease)) {
        ("", _) => Finding::fault("NoLeader", "nobody holds it").fix(FIX),
        (holder, Some(expired_for)) => {
            Finding::fault("Expired", format!("{holder} has not renewed it for {expired_for}")).fix(FIX)
        }
        (holder, None) if lease.spec.renew_time.is_some() && lease.spec.lease_duration_seconds.is_some() => {
            Finding::state(true, format!("{holder} holds it"))
        }
        (holder, None) => Finding::unproven(format!("it names {holder}, and does not say for how long")),
    }
}

/// How long ago a Lease was renewed, if it has run out. This machine's clock may be ahead of the cluster's, so a
/// leading controller manager's own last renewal must agree.
pub fn expired_for(evidence: &Evidence, lease: &Lease) -> Option<String> {
    let renewed = lease.spec.renew_time.as_ref()?.0;
    let expiry = renewed.as_second() + i64::from(lease.spec.lease_duration_seconds?);
    if evidence.now.as_second() <= expiry {
        return None;
    }
    let leader =
        evidence.get::<Lease>(&ObjectKey::new(namespaces::SYSTEM, leases::CONTROLLER_MANAGER)).ok().flatten();
    let leader =
        leader.filter(|it| it.spec.holder_identity.as_ref().is_some_and(|holder| !holder.is_empty()));
    let now = leader.and_then(|it| it.spec.renew_time.as_ref()).map_or(evidence.now, |time| time.0);
    (now.as_second() > expiry).then(|| wording::elapsed(renewed, now))
}

/// Few users may read the Lease, and it is seldom the cause, so a failed read is not reported.
fn no_leader(evidence: &Evidence, lease: &str, daemon: &str) -> Option<Finding> {
    let held = evidence.get::<Lease>(&ObjectKey::new(namespaces::SYSTEM, lease)).ok()?;
    let holder = held.and_then(|held| held.spec.holder_identity.as_deref()).unwrap_or_default();
    holder.is_empty().then(|| {
        Finding::fault("NoLeader", format!("no {daemon} is running: nobody holds the Lease {lease}"))
            .fix("start one; `flyball status` shows the daemons")
    })
}
