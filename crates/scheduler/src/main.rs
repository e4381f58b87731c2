//! The scheduler daemon.

use std::process::ExitCode;

use clap::{Parser, builder::NonEmptyStringValueParser};
use flyball_api::well_known::namespaces;
use flyball_client::{Client, Kubeconfig, renewal};
use flyball_control_loop::{Clock, Manager, internal::ManagerOptions};
use flyball_daemon::{TelemetryOptions, allocator::Allocator};
use flyball_scheduler::{DEFAULT_NAME, Scheduler};

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

/// Chooses a node for each pod. Of several replicas one leads, and the others stand by
#[derive(Parser)]
#[command(version)]
struct Options {
    #[command(flatten)]
    manager: ManagerOptions,

    /// Place the pods with this spec.schedulerName. Any name but the default is also that of the Lease
    #[arg(long, env = "FLYBALL_SCHEDULER_NAME", default_value = DEFAULT_NAME, value_name = "NAME")]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    scheduler_name: String,

    #[command(flatten)]
    telemetry: TelemetryOptions,
}

fn main() -> ExitCode {
    let Options { manager: options, scheduler_name, telemetry } = flyball_daemon::manual::parse();
    flyball_daemon::run_on_one_thread(&telemetry, |shutdown| async move {
        flyball_daemon::allocator::spawn_trimming();
        let client = Client::new(&Kubeconfig::load(&options.kubeconfig)?)?;
        tokio::spawn(renewal::keep_renewed(options.kubeconfig.clone()));
        let scheduler = Scheduler::named(&scheduler_name);
        let mut manager =
            Manager::new(client, options.candidacy(namespaces::SYSTEM, scheduler.lease()), Clock::System);
        manager.add(scheduler);
        shutdown.run_until_cancelled(manager.run(flyball_daemon::ready)).await;
        Ok(())
    })
}
