//! When nothing happens and nothing says why, the daemon that should act may not be running.

use flyball_api::{ObjectKey, kinds::Lease};

use super::{Evidence, Finding};

/// For an object whose status is older than its spec.
pub fn unobserved(evidence: &Evidence) -> Finding {
    no_controller_manager(evidence).unwrap_or_else(unseen_change)
}

pub fn unseen_change() -> Finding {
    Finding::fault("Unobserved", "its controller has yet to see its latest change")
        .fix("wait, or check that the controller of this kind is running")
}

pub fn no_controller_manager(evidence: &Evidence) -> Option<Finding> {
    leaderless(evidence, "kube-controller-manager", "controller manager")
}

pub fn no_scheduler(evidence: &Evidence) -> Option<Finding> {
    leaderless(evidence, "kube-scheduler", "scheduler")
}

/// Few users may read the Lease, and it is seldom the cause, so a gap here goes unmentioned.
fn leaderless(evidence: &Evidence, lease: &str, daemon: &str) -> Option<Finding> {
    let held = evidence.get::<Lease>(&ObjectKey::new("kube-system", lease)).ok()?;
    let holder = held.and_then(|held| held.spec.holder_identity.as_deref()).unwrap_or_default();
    holder.is_empty().then(|| {
        Finding::fault("NoLeader", format!("no {daemon} is running: nobody holds the Lease {lease}"))
            .fix("start one; `flyball status` shows the daemons")
    })
}
