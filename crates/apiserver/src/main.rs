//! Flyball's API server.

use std::process::ExitCode;

use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand};
use flyball_apiserver::command::{Inspect, Invite, Issue, Restore, Serve};
use flyball_daemon::{TelemetryOptions, allocator::Allocator};

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

/// Flyball's API server: the Kubernetes API and gRPC on one TLS port
#[derive(Parser)]
#[command(version, args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,

    #[command(flatten)]
    telemetry: TelemetryOptions,
}

#[derive(Subcommand)]
enum Command {
    /// Write a kubeconfig with a fresh client certificate
    Issue(Issue),
    /// Print a token with which nodes can join
    Invite(Invite),
    /// Check a backup, and describe it as JSON
    Inspect(Inspect),
    /// Load a backup into a store, and its keys into their folder
    Restore(Restore),
}

fn main() -> ExitCode {
    // The flags of `Serve` are read only without a subcommand, whatever the environment says of them.
    let command = || Serve::augment_args(Arguments::command().next_help_heading(None));
    flyball_daemon::manual::write_if_asked(command);
    let matches = command().get_matches();
    let Arguments { command, telemetry } =
        Arguments::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    flyball_daemon::run_beside_a_thread(&telemetry, async |shutdown| match command {
        Some(Command::Issue(issue)) => issue.run(),
        Some(Command::Invite(invite)) => invite.run(),
        Some(Command::Inspect(inspect)) => inspect.run(),
        Some(Command::Restore(restore)) => restore.run().await,
        None => {
            flyball_daemon::allocator::spawn_trimming();
            Serve::from_arg_matches(&matches)?.run(shutdown).await
        }
    })
}
