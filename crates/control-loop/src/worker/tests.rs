use std::sync::Arc;

use flyball_api::{ApiError, ErrorReason, Kind, Meta, ObjectKey, kinds::ConfigMap};

use super::*;
use crate::{Reason, Watches};

/// Waits for `Refused` once a write has been refused, and panics at the name `poison`.
#[derive(Clone)]
struct Probe;

#[derive(Debug)]
struct Refused;

impl Reason for Refused {}

impl Controller for Probe {
    const NAME: &str = "probe";
    type Key = ObjectKey;

    fn watches(watches: &mut Watches<Self>) {
        watches.plans::<ConfigMap>();
    }

    fn plan(&mut self, key: &ObjectKey, cx: &Context) -> Plan {
        assert_ne!(key.name, "poison");
        let mut plan = Plan::idle();
        cx.refusal.inspect(|_| plan.wait(Refused));
        plan
    }
}

struct Bench {
    worker: Worker<Probe>,
    cluster: Snapshot,
    uptime: Duration,
}

impl Bench {
    fn new() -> Self {
        let worker = Worker::new(Probe, &mut Interests::default());
        Self { worker, cluster: Snapshot::default(), uptime: Duration::ZERO }
    }

    fn with<T>(&mut self, act: impl FnOnce(&mut Worker<Probe>, Moment) -> T) -> T {
        act(
            &mut self.worker,
            Moment { cluster: &self.cluster, now: Timestamp::UNIX_EPOCH, uptime: self.uptime },
        )
    }

    fn touch(&mut self, name: &str, revision: u64) {
        let key = ObjectKey::cluster_wide(name);
        let object = Arc::new(ConfigMap { metadata: Meta::named(&key), ..ConfigMap::default() });
        self.cluster.revision = Revision(revision);
        let changes = self.cluster.set(ConfigMap::resource().id.clone(), key, Some(object));
        self.with(|worker, moment| worker.observe(&changes, moment));
    }

    /// Plans the next key, if one is due, and ends that plan at `revision`.
    fn run(&mut self, revision: u64, failure: Option<ErrorReason>) -> Option<String> {
        let failure =
            failure.map(|reason| Refusal { error: ApiError::new(reason, "no"), reason: Arc::new(Refused) });
        self.with(|worker, moment| {
            worker.observe(&[], moment);
            let (ticket, plan) = worker.plan_next(moment)?;
            worker.finish(
                ticket,
                Performance { revision: Revision(revision), failure, ..Performance::default() },
                moment,
            );
            Some(plan.to_string())
        })
    }
}

#[test]
fn a_key_is_not_planned_again_until_the_snapshot_shows_its_writes() {
    let mut bench = Bench::new();
    bench.touch("a", 1);
    assert!(bench.run(3, None).is_some());
    bench.touch("a", 2);
    assert!(bench.run(0, None).is_none());
    bench.cluster.revision = Revision(3);
    assert!(bench.run(0, None).is_some());
}

#[test]
fn changes_during_a_rest_are_answered_by_one_plan_at_its_end() {
    let (mut bench, rests_until) = (Bench::new(), Duration::from_secs(1));
    bench.touch("a", 1);
    bench.with(|worker, moment| {
        let (ticket, _) = worker.plan_next(moment).unwrap();
        worker.finish(ticket, Performance { rests_until, ..Performance::default() }, moment);
    });
    (2..10).for_each(|revision| bench.touch("a", revision));
    assert_eq!((bench.run(0, None), bench.worker.next_due()), (None, Some(rests_until)));
    bench.uptime = rests_until;
    assert!(bench.run(0, None).is_some() && bench.run(0, None).is_none());
}

#[test]
fn failures_back_off_and_a_refusal_is_remembered_until_a_plan_succeeds() {
    let mut bench = Bench::new();
    bench.touch("a", 1);
    let mut seen = Vec::new();
    for failure in
        [Some(ErrorReason::Conflict), Some(ErrorReason::Forbidden), Some(ErrorReason::Conflict), None]
    {
        seen.push(format!("{}ms {}", bench.uptime.as_millis(), bench.run(0, failure).unwrap()));
        bench.uptime = bench.worker.next_due().unwrap_or_default();
    }
    assert_eq!(seen, ["0ms idle", "10ms idle", "30ms wait: Refused", "70ms wait: Refused"]);
    assert!(bench.worker.failing.is_empty() && bench.worker.next_due().is_none());
}

#[test]
fn a_panic_stops_no_other_key_and_is_retried() {
    let mut bench = Bench::new();
    bench.touch("poison", 1);
    bench.touch("sound", 2);
    assert!(bench.run(0, None).is_some() && bench.run(0, None).is_some());
    assert_eq!(bench.worker.next_due(), Some(RETRY.first));
}
