//! What a manager publishes through `/metrics`. A process may hold many managers, so each only ever
//! adds its own share to a gauge, and takes it back when its term ends.

use std::{sync::LazyLock, time::Duration};

use flyball_daemon::metrics::{self, Counter, Family, Gauge, Histogram};

type ByController<M> = Family<[(&'static str, &'static str); 1], M>;

struct Families {
    queue_depth: ByController<Gauge>,
    seconds: ByController<Histogram>,
    errors: ByController<Counter>,
    conflicts: ByController<Counter>,
    leading: Family<[(&'static str, String); 1], Gauge>,
}

static FAMILIES: LazyLock<Families> = LazyLock::new(|| Families {
    queue_depth: metrics::register("queue_depth", "Keys that are due to be planned", Family::default()),
    seconds: metrics::register(
        "reconcile_seconds",
        "The time to make one plan and perform it",
        ByController::new_with_constructor(metrics::seconds),
    ),
    errors: metrics::register("reconcile_errors", "Plans that were refused or panicked", Family::default()),
    conflicts: metrics::register("reconcile_conflicts", "Plans that met a newer state", Family::default()),
    leading: metrics::register("leading", "1 while this process holds the Lease", Family::default()),
});

/// One controller's metrics, for one term.
pub(crate) struct ControllerMetrics {
    pub queue_depth: GaugeShare,
    pub errors: Counter,
    pub conflicts: Counter,
    seconds: Histogram,
}

impl ControllerMetrics {
    pub fn new(controller: &'static str) -> Self {
        let labels = [("controller", controller)];
        Self {
            queue_depth: GaugeShare { gauge: FAMILIES.queue_depth.get_or_create_owned(&labels), amount: 0 },
            errors: FAMILIES.errors.get_or_create_owned(&labels),
            conflicts: FAMILIES.conflicts.get_or_create_owned(&labels),
            seconds: FAMILIES.seconds.get_or_create_owned(&labels),
        }
    }

    pub fn time(&self, taken: Duration) {
        self.seconds.observe(taken.as_secs_f64());
    }
}

/// A part of a gauge's value.
pub(crate) struct GaugeShare {
    gauge: Gauge,
    amount: i64,
}

impl GaugeShare {
    pub fn of_leadership(lease: &str) -> Self {
        Self { gauge: FAMILIES.leading.get_or_create_owned(&[("lease", lease.into())]), amount: 0 }
    }

    pub fn set(&mut self, amount: usize) {
        let amount = amount.try_into().unwrap_or(i64::MAX);
        self.gauge.inc_by(amount - self.amount);
        self.amount = amount;
    }
}

impl Drop for GaugeShare {
    fn drop(&mut self) {
        self.set(0);
    }
}
