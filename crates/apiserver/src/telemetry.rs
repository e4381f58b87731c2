//! What the API server tells Prometheus. No label takes its value from a request, so none grows without bound.

use std::{sync::LazyLock, time::Instant};

use axum::{extract::Request, middleware::Next, response::Response};
use flyball_daemon::metrics::{self, Family, Gauge, Histogram};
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

fn timings<const N: usize>(name: &str, help: &str) -> Timings<N> {
    metrics::register(name, help, Timings::new_with_constructor(metrics::seconds))
}

pub async fn time_request(request: Request, next: Next) -> Response {
    let call = request.uri().path().strip_prefix("/flyball.v1.Objects/").unwrap_or(request.method().as_str());
    let method = METHODS.into_iter().find(|known| *known == call).unwrap_or("other");
    let start = Instant::now();
    let response = next.run(request).await;
    let outcome = match (response.status().as_u16(), response.headers().get("grpc-status").map(AsRef::as_ref))
    {
        // Deadline exceeded, internal and unavailable.
        (500.., _) | (_, Some(b"4" | b"13" | b"14")) => "failed",
        (..400, None | Some(b"0")) => "served",
        _ => "refused",
    };
    REQUESTS
        .get_or_create(&[("method", method), ("outcome", outcome)])
        .observe(start.elapsed().as_secs_f64());
    response
}

/// A write in a batch counts as the request that it stands for.
pub async fn time_batched<T>(
    method: &'static str,
    call: impl Future<Output = Result<T, tonic::Status>>,
) -> Result<T, tonic::Status> {
    let start = Instant::now();
    let reply = call.await;
    let outcome = match reply.as_ref().map_err(tonic::Status::code) {
        Ok(_) => "served",
        Err(tonic::Code::DeadlineExceeded | tonic::Code::Internal | tonic::Code::Unavailable) => "failed",
        Err(_) => "refused",
    };
    REQUESTS
        .get_or_create(&[("method", method), ("outcome", outcome)])
        .observe(start.elapsed().as_secs_f64());
    reply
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
