use std::process::ExitCode;

use clap::Parser;
use flyball_api::well_known::namespaces;
use flyball_client::{Client, Kubeconfig, renewal};
use flyball_control_loop::{Clock, Manager, internal::ManagerOptions};
use flyball_controller_manager::{LEASE, Options, add_controllers};
use flyball_daemon::{TelemetryOptions, allocator::Allocator};

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

/// Runs Flyball's built-in controllers. Replicas compete for a Lease, and only its holder acts.
#[derive(Parser)]
#[command(version)]
struct Flags {
    #[command(flatten)]
    manager: ManagerOptions,
    #[command(flatten)]
    controllers: Options,
    #[command(flatten)]
    telemetry: TelemetryOptions,
}

fn main() -> ExitCode {
    let flags: Flags = flyball_daemon::manual::parse();
    flyball_daemon::run_on_one_thread(&flags.telemetry, async |shutdown| {
        flyball_daemon::allocator::spawn_trimming();
        let config = Kubeconfig::load(&flags.manager.kubeconfig)?;
        tokio::spawn(renewal::keep_renewed(flags.manager.kubeconfig.clone()));
        let candidacy = flags.manager.candidacy(namespaces::SYSTEM, LEASE);
        let mut manager = Manager::new(Client::new(&config)?, candidacy, Clock::System);
        add_controllers(&mut manager, &flags.controllers, str::from_utf8(&config.authority)?)?;
        shutdown.run_until_cancelled(manager.run(flyball_daemon::ready)).await;
        Ok(())
    })
}
