use std::sync::Arc;

use flyball_api::{ApiError, ErrorReason, Kind, Meta, ObjectKey, kinds::ConfigMap};

use super::*;
use crate::{Controller, Interests, Reason, Watches};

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

struct Fixture {
    worker: Worker<ObjectKey>,
    cluster: Snapshot,
    uptime: Duration,
}

impl Fixture {
    fn new() -> Self {
        let worker = Worker::new(Box::new(Probe), Handlers::of::<Probe>(&mut Interests::default()));
        Self { worker, cluster: Snapshot::default(), uptime: Duration::ZERO }
    }

    fn with<T>(&mut self, act: impl FnOnce(&mut Worker<ObjectKey>, Inputs) -> T) -> T {
        act(
            &mut self.worker,
            Inputs { cluster: &self.cluster, now: Timestamp::UNIX_EPOCH, uptime: self.uptime },
        )
    }

    fn touch(&mut self, name: &str, revision: u64) {
        let key = ObjectKey::cluster_wide(name);
        let object = Arc::new(ConfigMap { metadata: Meta::named(&key), ..ConfigMap::default() });
        self.cluster.revision = Revision(revision);
        let changes = self.cluster.set(ConfigMap::resource().id.clone(), key, Some(object));
        self.with(|worker, inputs| worker.observe(&changes, inputs));
    }

    /// Plans the next key, if one is due, and ends that plan at `revision`.
    fn run(&mut self, revision: u64, failure: Option<ErrorReason>) -> Option<String> {
        let failure =
            failure.map(|reason| Refusal { error: ApiError::new(reason, "no"), reason: Arc::new(Refused) });
        self.with(|worker, inputs| {
            worker.observe(&[], inputs);
            let (id, plan) = worker.plan_next(inputs)?;
            worker.finish(
                id,
                PlanResult { revision: Revision(revision), failure, ..PlanResult::default() },
                inputs,
            );
            Some(plan.to_string())
        })
    }
}

#[test]
fn a_key_is_not_planned_again_until_the_snapshot_shows_its_writes() {
    let mut fixture = Fixture::new();
    fixture.touch("a", 1);
    assert!(fixture.run(3, None).is_some());
    fixture.touch("a", 2);
    assert!(fixture.run(0, None).is_none());
    fixture.cluster.revision = Revision(3);
    assert!(fixture.run(0, None).is_some());
}

#[test]
fn changes_during_the_debounce_get_one_plan_at_its_end() {
    let (mut fixture, debounced_until) = (Fixture::new(), Duration::from_secs(1));
    fixture.touch("a", 1);
    fixture.with(|worker, inputs| {
        let (id, _) = worker.plan_next(inputs).unwrap();
        worker.finish(id, PlanResult { debounced_until, ..PlanResult::default() }, inputs);
    });
    (2..10).for_each(|revision| fixture.touch("a", revision));
    assert_eq!((fixture.run(0, None), fixture.worker.next_due()), (None, Some(debounced_until)));
    fixture.uptime = debounced_until;
    assert!(fixture.run(0, None).is_some() && fixture.run(0, None).is_none());
}

#[test]
fn failures_back_off_and_a_refusal_is_remembered_until_a_plan_succeeds() {
    let mut fixture = Fixture::new();
    fixture.touch("a", 1);
    let mut seen = Vec::new();
    for failure in
        [Some(ErrorReason::Conflict), Some(ErrorReason::Forbidden), Some(ErrorReason::Conflict), None]
    {
        seen.push(format!("{}ms {}", fixture.uptime.as_millis(), fixture.run(0, failure).unwrap()));
        fixture.uptime = fixture.worker.next_due().unwrap_or_default();
    }
    assert_eq!(seen, ["0ms idle", "10ms idle", "30ms wait: Refused", "70ms wait: Refused"]);
    assert!(fixture.worker.failing.is_empty() && fixture.worker.next_due().is_none());
}

#[test]
fn a_panic_stops_no_other_key_and_is_retried() {
    let mut fixture = Fixture::new();
    fixture.touch("poison", 1);
    fixture.touch("sound", 2);
    assert!(fixture.run(0, None).is_some() && fixture.run(0, None).is_some());
    assert_eq!(fixture.worker.next_due(), Some(RETRY.first));
}
