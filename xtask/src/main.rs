//! Development tasks: `cargo xtask --help`.

mod schema;

use clap::Parser;

/// Development tasks for Flyball.
#[derive(Parser)]
enum Task {
    /// Regenerate the schema table from the Kubernetes 1.34 cluster that KUBECONFIG names.
    Schema(schema::Args),
}

fn main() -> anyhow::Result<()> {
    match Task::parse() {
        Task::Schema(args) => schema::run(&args),
    }
}
