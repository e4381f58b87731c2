//! Prepares the programs that the Python in `parity/` starts, and hands over to it.

use std::{ffi::OsString, path::PathBuf};

use anyhow::{Context, Result};
use clap::ValueEnum;
use xtask::{
    Programs, exec,
    tools::{KUBERNETES, install, python_script},
};

const CLIENTS: [&str; 2] = ["kubectl", "helm"];

#[derive(clap::Args)]
pub struct Args {
    /// The cluster to start
    #[arg(long, default_value = "sled")]
    on: Cluster,
    /// Use this running cluster, and start none. It must have no nodes
    #[arg(long, value_name = "FILE", conflicts_with_all = ["on", "programs"])]
    kubeconfig: Option<PathBuf>,
    #[command(flatten)]
    programs: Programs,
    /// For pytest, such as `workloads/test_job.py -m 'not slow'`. Paths start from parity/scenarios
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    pytest: Vec<OsString>,
}

#[derive(clap::Args)]
pub struct DifferArgs {
    #[command(flatten)]
    programs: Programs,
    /// YAML files or folders of them, then optionally `--mutations N` and `--seed N`
    #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Cluster {
    /// Flyball on sled
    Sled,
    /// Flyball on etcd, with three API servers
    Etcd,
    /// Kubernetes itself, which shows whether a scenario is right
    Kubernetes,
}

pub fn run(args: Args) -> Result<()> {
    let flyball = || args.programs.or_else(xtask::build_programs);
    let (cluster, mut folders): (OsString, _) = match (&args.kubeconfig, args.on) {
        (Some(file), _) => {
            let file = file.canonicalize().with_context(|| format!("cannot find {}", file.display()))?;
            (file.into(), Vec::new())
        }
        (None, Cluster::Sled) => ("sled".into(), vec![flyball()?]),
        (None, Cluster::Etcd) => ("etcd".into(), vec![flyball()?, install(&["etcd"])?]),
        (None, Cluster::Kubernetes) => ("kubernetes".into(), vec![install(KUBERNETES)?]),
    };
    folders.push(install(&CLIENTS)?);
    exec(python_script("parity/run.py", &folders)?.arg(cluster).args(args.pytest))
}

pub fn differ(args: DifferArgs) -> Result<()> {
    let folders = [args.programs.or_else(xtask::build_programs)?, install(KUBERNETES)?];
    exec(python_script("parity/differ.py", &folders)?.args(args.arguments))
}

pub fn kubernetes(flags: Vec<OsString>) -> Result<()> {
    exec(python_script("parity/run_kubernetes.py", &[install(KUBERNETES)?])?.args(flags))
}
