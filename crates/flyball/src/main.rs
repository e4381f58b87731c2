//! The command line: starts a local cluster, and talks to a cluster where there is no kubectl.

mod apply;
mod backup;
mod connection;
mod credentials;
mod delete;
mod diff;
mod files;
mod get;
mod history;
mod launcher;
mod machine;
mod plan;
mod revoke;
mod status;
mod terminal;
mod undo;
mod why;

use std::process::ExitCode;

use clap::Parser;
use flyball_daemon::allocator::Allocator;

/// `plan` runs an API server, whose writes make and drop many small values.
#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

/// A container orchestrator that speaks the Kubernetes API
#[derive(Parser)]
#[command(name = "flyball", version)]
enum Command {
    /// Start a local cluster, or whatever part of it is not running
    Up(launcher::Up),
    /// Stop a local cluster and its pods, and keep its data
    Down(launcher::Down),
    /// Load an image into a local cluster that runs real containers
    Load(launcher::Load),
    /// Show the daemons, the leaders and the nodes
    Status(status::Status),
    /// Create or update the objects in manifests
    Apply(apply::Apply),
    /// Show what applying manifests or draining a node would do, and change nothing
    Plan(plan::Plan),
    /// Show objects
    Get(get::Get),
    /// Delete objects
    Delete(delete::Delete),
    /// Say what keeps an object from being healthy, and what would fix it
    Why(why::Why),
    /// Show who changed what, and when
    History(history::History),
    /// Revert the last change to an object, or bring a deleted one back
    Undo(undo::Undo),
    /// Save a running cluster, with its keys, in one file
    Backup(backup::Backup),
    /// Load a backup into a cluster that is stopped, or a new one
    Restore(backup::Restore),
    /// Make this machine a control plane, and start it under systemd
    Init(machine::Init),
    /// Add this machine to a cluster, as a node or a replica of the control plane
    Join(machine::Join),
    /// Print the line with which another machine joins
    Token(credentials::Token),
    /// Issue credentials to a user
    Kubeconfig(credentials::Kubeconfig),
    /// End the credentials of a user, a node or a join token, at once
    #[command(subcommand)]
    Revoke(revoke::Revoke),
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let outcome = match flyball_daemon::manual::parse::<Command>() {
        Command::Up(up) => up.run().await,
        Command::Down(down) => down.run().await,
        Command::Load(load) => load.run().await,
        Command::Status(status) => status.run().await,
        Command::Apply(apply) => apply.run().await,
        Command::Plan(plan) => return terminal::health_exit_code(plan.run().await),
        Command::Get(get) => get.run().await,
        Command::Delete(delete) => delete.run().await,
        Command::Why(why) => return terminal::health_exit_code(why.run().await),
        Command::History(history) => history.run().await,
        Command::Undo(undo) => undo.run().await,
        Command::Backup(backup) => backup.run().await,
        Command::Restore(restore) => restore.run().await,
        Command::Init(init) => init.run().await,
        Command::Join(join) => join.run().await,
        Command::Token(token) => token.run().await,
        Command::Kubeconfig(kubeconfig) => kubeconfig.run().await,
        Command::Revoke(revoke) => revoke.run().await,
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            terminal::report(&error);
            ExitCode::FAILURE
        }
    }
}
