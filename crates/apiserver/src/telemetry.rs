//! What the API server tells Prometheus. No label takes its value from a request, so none grows without bound.

use std::{sync::LazyLock, time::Instant};

use flyball_daemon::metrics::{self, Counter, Family, Gauge, Histogram};
use flyball_store::CommitError;

type Timings<const N: usize> = Family<[(&'static str, &'static str); N], Histogram, fn() -> Histogram>;

/// HTTP's methods, and those of the gRPC service for objects.
const METHODS: [&str; 13] = [
    "GET", "POST", "PUT", "PATCH", "DELETE", "Get", "List", "Watch", "Create", "Replace", "Patch", "Delete",
    "Batch",
];

static REQUESTS: LazyLock<Timings<2>> =
    LazyLock::new(|| timings("request_seconds", "The time from a request to the start of its answer"));
static COMMITS: LazyLock<Timings<1>> =
    LazyLock::new(|| timings("store_commit_seconds", "The time that the store takes over a commit"));
pub static WATCHERS: LazyLock<Gauge> = LazyLock::new(|| {
    metrics::register("watchers", "Open watches, the server's own included", Gauge::default())
});
pub static AUDIT_EVENTS_LOST: LazyLock<Counter> = LazyLock::new(|| {
    metrics::register("audit_events_lost", "Lines that did not reach the audit log", Counter::default())
});

fn timings<const N: usize>(name: &str, help: &str) -> Timings<N> {
    metrics::register(name, help, Timings::new_with_constructor(metrics::seconds))
}

pub struct RequestTimer {
    method: &'static str,
    start: Instant,
}

impl RequestTimer {
    pub fn start(method: &str) -> Self {
        let method = METHODS.into_iter().find(|known| *known == method).unwrap_or("other");
        Self { method, start: Instant::now() }
    }

    /// `status` is an HTTP status code, whichever protocol carries the answer.
    pub fn finish(self, status: u16) {
        let outcome = match status {
            ..400 => "served",
            400..500 => "refused",
            500.. => "failed",
        };
        REQUESTS
            .get_or_create(&[("method", self.method), ("outcome", outcome)])
            .observe(self.start.elapsed().as_secs_f64());
    }
}

pub async fn time_commit<T>(commit: impl Future<Output = Result<T, CommitError>>) -> Result<T, CommitError> {
    let start = Instant::now();
    let committed = commit.await;
    let outcome = match committed {
        Ok(_) => "committed",
        Err(CommitError::Conflict { .. }) => "conflict",
        Err(_) => "failed",
    };
    COMMITS.get_or_create(&[("outcome", outcome)]).observe(start.elapsed().as_secs_f64());
    committed
}
