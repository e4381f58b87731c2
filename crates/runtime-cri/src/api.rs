//! The connection to the runtime, and its messages.

use std::{error::Error, io, iter, path::Path, time::Duration};

use anyhow::Context;
use flyball_client::Backoff;
use itertools::Itertools;
use tokio::time::{Instant, sleep, timeout};
pub use tonic::transport::Channel;
use tonic::{
    Code, Request, Status, TimeoutExpired,
    metadata::MetadataValue,
    service::{Interceptor, interceptor::InterceptedService},
    transport::Endpoint,
};
use tracing::warn;

pub use self::cri::{
    image_service_client::ImageServiceClient, runtime_service_client::RuntimeServiceClient, *,
};
use self::tasks::tasks_client::TasksClient;

#[allow(clippy::enum_variant_names)]
mod cri {
    tonic::include_proto!("runtime.v1");
}

pub mod containers {
    tonic::include_proto!("containerd.services.containers.v1");
}

pub mod content {
    tonic::include_proto!("containerd.services.content.v1");
}

pub mod tasks {
    tonic::include_proto!("containerd.services.tasks.v1");
}

const STATUS_TIMEOUT: Duration = Duration::from_secs(10);
/// Enough for all that the runtime keeps of a command's two streams.
const MAX_RESPONSE_BYTES: usize = 40 << 20;
pub const RETRY: Backoff = Backoff { first: Duration::from_millis(50), longest: Duration::from_secs(10) };
const MIN_POLL_PERIOD: Duration = Duration::from_millis(3);
const MAX_POLL_PERIOD: Duration = Duration::from_secs(1);

/// Connects again by itself after the runtime has been down.
#[derive(Clone)]
pub struct Connection {
    channel: Channel,
    timeout: Duration,
}

/// A channel whose calls have a deadline, which both ends keep.
pub type TimedChannel = InterceptedService<Channel, CallTimeout>;

#[derive(Clone)]
pub struct CallTimeout(Duration);

impl Interceptor for CallTimeout {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        request.set_timeout(self.0);
        Ok(request)
    }
}

impl Connection {
    pub fn new(socket: &Path, timeout: Duration) -> anyhow::Result<Self> {
        let socket = socket.to_str().context("the path of the runtime's socket is not UTF-8")?;
        let address = format!("unix://{}", socket.trim_start_matches("unix://"));
        Ok(Self { channel: Endpoint::from_shared(address)?.connect_lazy(), timeout })
    }

    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    pub fn containers(&self) -> RuntimeServiceClient<TimedChannel> {
        RuntimeServiceClient::new(self.timed_channel()).max_decoding_message_size(MAX_RESPONSE_BYTES)
    }

    /// A client for calls that last as long as a user's program does.
    pub fn containers_without_deadline(&self) -> RuntimeServiceClient<Channel> {
        RuntimeServiceClient::new(self.channel()).max_decoding_message_size(MAX_RESPONSE_BYTES)
    }

    pub fn images(&self) -> ImageServiceClient<TimedChannel> {
        ImageServiceClient::new(self.timed_channel()).max_decoding_message_size(MAX_RESPONSE_BYTES)
    }

    pub fn timed_channel(&self) -> TimedChannel {
        InterceptedService::new(self.channel(), CallTimeout(self.timeout))
    }

    /// Its calls have no deadline.
    pub fn channel(&self) -> Channel {
        self.channel.clone()
    }

    pub async fn status(&self, verbose: bool) -> io::Result<StatusResponse> {
        let answer = timeout(STATUS_TIMEOUT, self.containers().status(StatusRequest { verbose })).await?;
        Ok(answer.map_err(to_io_error)?.into_inner())
    }

    /// Whether a call failed because the runtime was down, starting or stopping. It may be back by now.
    pub async fn is_unavailable(&self, error: &Status) -> bool {
        error.source().is_some()
            || error.message() == "server is not initialized yet"
            || self.status(false).await.is_err()
    }

    pub async fn health(&self) -> Result<(), String> {
        let answer =
            self.status(false).await.map_err(|error| format!("container runtime is down: {error}"))?;
        let conditions = answer.status.unwrap_or_default().conditions;
        let is_needed = |type_: &str| matches!(type_, "RuntimeReady" | "NetworkReady");
        match conditions.iter().find(|condition| is_needed(&condition.r#type) && !condition.status) {
            Some(unmet) => Err(format!("{}=false: {}: {}", unmet.r#type, unmet.reason, unmet.message)),
            None => Ok(()),
        }
    }

    /// Returns when `poll` finds that a container or a sandbox has ended.
    ///
    /// containerd reports the exit of the process, and CRI shows it a moment later. So polls are frequent just
    /// after an exit and then slow down, to once a second. That also serves other runtimes, and one that is
    /// unavailable.
    pub async fn watch<T, F: Future<Output = Option<T>>>(&self, id: &str, poll: impl Fn() -> F) -> T {
        let (mut since, mut has_exited) = (Instant::now(), false);
        loop {
            if let Some(ended) = poll().await {
                return ended;
            }
            if !has_exited && self.wait_for_task(id).await.is_ok() {
                (since, has_exited) = (Instant::now(), true);
            }
            sleep((since.elapsed() / 8).clamp(MIN_POLL_PERIOD, MAX_POLL_PERIOD)).await;
        }
    }

    /// Returns when containerd reports that a container's process has exited. CRI shows that only once the
    /// container's root is unmounted, which waits for the disk. With another runtime, this never returns.
    pub async fn wait_for_exit(&self, id: &str) {
        while let Err(code) = self.wait_for_task(id).await.map_err(|status| status.code()) {
            if code == Code::Unimplemented {
                std::future::pending::<()>().await;
            }
            sleep(MAX_POLL_PERIOD).await;
        }
    }

    async fn wait_for_task(&self, id: &str) -> Result<(), Status> {
        let request = in_cri_namespace(tasks::Process { container_id: id.into(), exec_id: String::new() });
        TasksClient::new(self.channel()).wait(request).await.map(drop)
    }
}

/// Addresses a call of containerd's own API to the containers of CRI.
pub fn in_cri_namespace<T>(message: T) -> Request<T> {
    let mut request = Request::new(message);
    request.metadata_mut().insert("containerd-namespace", MetadataValue::from_static("k8s.io"));
    request
}

pub fn to_io_error(status: Status) -> io::Error {
    if status.code() == Code::Cancelled && status.message() == TimeoutExpired(()).to_string() {
        return io::Error::new(io::ErrorKind::TimedOut, "the container runtime did not answer in time");
    }
    let kind = match status.code() {
        Code::NotFound => io::ErrorKind::NotFound,
        Code::Unimplemented => io::ErrorKind::Unsupported,
        _ => io::ErrorKind::Other,
    };
    let cause = iter::successors(status.source(), |&error| error.source()).last().map(ToString::to_string);
    io::Error::new(kind, iter::once(status.message().to_owned()).chain(cause).unique().join(": "))
}

/// For calls that stop or remove something, which may be gone already.
pub fn ignore_not_found<T>(answer: Result<T, Status>) -> io::Result<()> {
    crate::files::ignore_error(io::ErrorKind::NotFound, answer.map(drop).map_err(to_io_error))
}

/// Retries until `attempt` succeeds, so that the work outlasts a restart of the runtime.
pub async fn retry_forever<T, F: Future<Output = io::Result<T>>>(what: &str, attempt: impl Fn() -> F) -> T {
    let mut failures = 0_u32;
    loop {
        let error = match attempt().await {
            Ok(done) => return done,
            Err(error) => error,
        };
        failures = failures.saturating_add(1);
        if failures.is_power_of_two() {
            warn!(%error, failures, "cannot {what}");
        }
        sleep(RETRY.after(failures)).await;
    }
}
