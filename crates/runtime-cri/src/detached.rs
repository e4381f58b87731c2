//! The calls that make and start things, each made by a short-lived process that outlives the agent.
//!
//! containerd abandons a call whose connection closes. An abandoned `StartContainer` kills a program that
//! may already have begun and records `StartError`, so neither its exit code nor whether it ran can be
//! known. An abandoned `RunPodSandbox` kills a CNI plugin halfway.
//!
//! Each of these processes shares a lock on one file, by which the next agent waits for those under way.

use std::{
    fs::{File, TryLockError},
    io::{self, Read},
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use clap::ValueEnum;
use prost::Message;
use tokio::{
    io::AsyncWriteExt,
    process::Command,
    time::{Instant, sleep},
};

use crate::{
    CriRuntime,
    api::{self, Connection, to_io_error},
};

/// The subcommand that makes one call.
pub const COMMAND: &str = "cri-call";
const LOCK_FILE: &str = "calls.lock";
const LOCK_POLL_PERIOD: Duration = Duration::from_millis(10);
/// One hung call must not keep an agent from its other pods. containerd starts a container only once, so
/// going on beside that call is safe.
const LOCK_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, Debug, ValueEnum)]
#[value(rename_all = "verbatim")]
pub enum Method {
    RunPodSandbox,
    CreateContainer,
    StartContainer,
}

/// The request comes on standard input, and the answer goes to standard output.
#[derive(clap::Args)]
pub struct Call {
    method: Method,
    timeout_seconds: u64,
    socket: PathBuf,
}

/// The id of the sandbox or the container, or an error's message.
type Response = Result<String, String>;

impl CriRuntime {
    /// Returns the id of the sandbox or the container. Dropping the future does not end the call.
    pub(super) async fn call_detached(&self, method: Method, request: impl Message) -> io::Result<String> {
        let lock = open_lock(&self.state)?;
        lock.lock_shared()?;
        // This path still leads to the running binary after an upgrade has replaced its file.
        let mut child = Command::new("/proc/self/exe")
            .arg0("flyball-cri-call")
            .args([COMMAND, &format!("{method:?}"), &self.connection.timeout().as_secs().to_string(), "--"])
            .arg(&self.socket)
            .env_clear()
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            // A lock belongs to the open file, so the child holds it from its first moment to its last.
            .stderr(lock)
            .spawn()?;
        let mut input = child.stdin.take().expect("the child's input is piped");
        // The length tells a whole request from the beginning of one.
        input.write_all(&request.encode_length_delimited_to_vec()).await?;
        drop(input);
        let output = child.wait_with_output().await?;
        let answer: Response = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| {
            Err(format!("the process that calls {method:?} ended with {}", output.status))
        });
        answer.map_err(io::Error::other)
    }

    /// Waits until the calls of earlier agents have ended, for at most [`LOCK_TIMEOUT`].
    pub(super) async fn wait_for_detached_calls(&self) -> io::Result<()> {
        let (lock, began) = (open_lock(&self.state)?, Instant::now());
        loop {
            match lock.try_lock() {
                Ok(()) => return lock.unlock(),
                Err(TryLockError::Error(error)) => return Err(error),
                Err(TryLockError::WouldBlock) if began.elapsed() > LOCK_TIMEOUT => return Ok(()),
                Err(TryLockError::WouldBlock) => sleep(LOCK_POLL_PERIOD).await,
            }
        }
    }
}

fn open_lock(state: &Path) -> io::Result<File> {
    File::create(state.join(LOCK_FILE))
}

impl Call {
    /// The entry point of the child process.
    pub fn run(self) -> anyhow::Result<()> {
        let mut request = Vec::new();
        io::stdin().read_to_end(&mut request)?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let answer = runtime.block_on(self.make(&request))?;
        Ok(serde_json::to_writer(io::stdout(), &answer)?)
    }

    async fn make(&self, request: &[u8]) -> anyhow::Result<Response> {
        let (method, timeout, began) =
            (self.method, Duration::from_secs(self.timeout_seconds), Instant::now());
        let mut client = Connection::new(&self.socket, timeout)?.containers();
        let answer = match method {
            Method::RunPodSandbox => {
                let request = api::RunPodSandboxRequest::decode_length_delimited(request)?;
                client.run_pod_sandbox(request).await.map(|made| made.into_inner().id)
            }
            Method::CreateContainer => {
                let request = api::CreateContainerRequest::decode_length_delimited(request)?;
                client.create_container(request).await.map(|made| made.into_inner().id)
            }
            Method::StartContainer => {
                let request = api::Id::decode_length_delimited(request)?;
                client.start_container(request.clone()).await.map(|_| request.id)
            }
        };
        // The runtime knows the deadline too, and may be the first to give up, in words of its own.
        Ok(answer.map_err(|status| {
            if began.elapsed() < timeout {
                to_io_error(status).to_string()
            } else {
                format!("the container runtime did not answer {method:?} within {timeout:?}")
            }
        }))
    }
}
