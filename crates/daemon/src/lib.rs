//! What the main function of every daemon shares: logging, metrics, readiness, signals and the exit status.

pub mod allocator;
pub mod flags;
mod log_rotation;
mod logging;
pub mod manual;
pub mod metrics;
mod monitor;
mod supervisor;
pub mod tls;

use std::{io, net::SocketAddr, process::ExitCode, thread, time::Duration};

use tokio::{
    runtime::Builder,
    signal::unix::{SignalKind, signal},
};
pub use tokio_util::sync::CancellationToken;
use tracing::{info, level_filters::LevelFilter};

#[doc(hidden)]
pub use self::log_rotation::ROTATE_LOGS;
pub use self::logging::LogFormat;

/// How long blocking work may hold up the exit.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(1);

/// The flags for logs, metrics and health checks, which every daemon takes.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Logging and monitoring")]
pub struct TelemetryOptions {
    /// The least severe messages to log: error, warn, info, debug or trace
    #[arg(long, env = "FLYBALL_LOG_LEVEL", default_value = "info", value_name = "LEVEL")]
    pub log_level: LevelFilter,

    /// How log lines are written to standard error
    #[arg(long, env = "FLYBALL_LOG_FORMAT", default_value = "text", value_name = "FORMAT")]
    pub log_format: LogFormat,

    /// Serve /healthz, /readyz and /metrics here, over plain HTTP and to anyone who can connect
    #[arg(long, env = "FLYBALL_MONITOR_LISTEN", value_name = "IP:PORT")]
    pub monitor_listen: Option<SocketAddr>,
}

/// Runs a daemon to its end. The token is cancelled on SIGTERM or SIGINT, which asks the daemon to
/// return. An error becomes one line on standard error, and exit status 1.
pub fn run<F>(options: &TelemetryOptions, daemon: impl FnOnce(CancellationToken) -> F) -> ExitCode
where
    F: Future<Output = anyhow::Result<()>>,
{
    run_on(Builder::new_multi_thread(), options, daemon)
}

/// Like [`run`], for a daemon that does its work in one task. Passing messages between threads would
/// cost it more than the parallelism gains.
pub fn run_on_one_thread<F>(
    options: &TelemetryOptions,
    daemon: impl FnOnce(CancellationToken) -> F,
) -> ExitCode
where
    F: Future<Output = anyhow::Result<()>>,
{
    run_on(Builder::new_current_thread(), options, daemon)
}

/// Like [`run`], for a daemon with a busy thread of its own, for which the runtime leaves one core free.
/// Otherwise each hand-over between the threads would wait for a core.
pub fn run_beside_a_thread<F>(
    options: &TelemetryOptions,
    daemon: impl FnOnce(CancellationToken) -> F,
) -> ExitCode
where
    F: Future<Output = anyhow::Result<()>>,
{
    /// Besides two for each worker. On a busy machine, each `block_in_place` starts a thread before the last one has
    /// had time to become idle, and tokio would let that go on up to 512.
    const BLOCKING_THREADS: usize = 24;
    let workers = thread::available_parallelism().map_or(1, |cores| (cores.get() - 1).max(1));
    let mut threads = Builder::new_multi_thread();
    threads.worker_threads(workers).max_blocking_threads(BLOCKING_THREADS + 2 * workers);
    run_on(threads, options, daemon)
}

fn run_on<F>(
    mut threads: Builder,
    options: &TelemetryOptions,
    daemon: impl FnOnce(CancellationToken) -> F,
) -> ExitCode
where
    F: Future<Output = anyhow::Result<()>>,
{
    logging::start(options.log_level, options.log_format);
    let outcome = threads.enable_all().build().map_err(anyhow::Error::from).and_then(|runtime| {
        let outcome = runtime.block_on(async {
            let shutdown = cancelled_by_signal()?;
            if let Some(address) = options.monitor_listen {
                monitor::serve(address, shutdown.clone()).await?;
            }
            tokio::spawn(supervisor::ping_watchdog());
            tokio::spawn(log_rotation::keep_rotated());
            daemon(shutdown).await
        });
        runtime.shutdown_timeout(SHUTDOWN_TIMEOUT);
        outcome
    });
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{}error: {error:#}", options.log_format.error_prefix());
            ExitCode::FAILURE
        }
    }
}

/// Tells whoever started the daemon, systemd or `flyball up`, that it is ready.
pub fn ready() {
    info!("ready");
    monitor::mark_started();
    supervisor::notify("READY=1\n");
}

fn cancelled_by_signal() -> io::Result<CancellationToken> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let shutdown = CancellationToken::new();
    let guard = shutdown.clone().drop_guard();
    tokio::spawn(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        info!("shutting down");
        drop(guard);
    });
    Ok(shutdown)
}
