//! Runs Kubernetes' own conformance suite, with the scripts in `conformance/`.

use std::{path::PathBuf, process::Command};

use anyhow::Result;
use xtask::{Programs, repository, run as run_command, tools};

#[derive(clap::Args)]
pub struct Args {
    #[arg(long, default_value = "sled", value_parser = ["sled", "etcd"])]
    store: String,

    /// Run only the tests whose names match, as for `grep -E`
    #[arg(long, default_value = "", value_name = "REGEX")]
    focus: String,

    /// Leave out the tests whose names match
    #[arg(long, default_value = "^$", value_name = "REGEX")]
    skip: String,

    /// How many tests run at a time
    #[arg(long, default_value_t = 16, value_name = "N")]
    parallel: u16,

    /// Gets `results.tsv`, `failures/`, and the clusters' logs [default: target/conformance-results]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,

    #[command(flatten)]
    programs: Programs,
}

pub fn run(Args { store, focus, skip, parallel, out, programs }: Args) -> Result<()> {
    let (scripts, suite) = (repository().join("conformance"), repository().join("target/conformance"));
    run_command(Command::new(scripts.join("install")).arg(&suite))?;
    let tools = tools::install(if store == "etcd" { &["kubectl", "etcd", "etcdctl"] } else { &["kubectl"] })?;
    let programs = programs.or_else(xtask::build_dist_programs)?.canonicalize()?;
    let out = std::path::absolute(out.unwrap_or_else(|| repository().join("target/conformance-results")))?;
    let mut script = Command::new(scripts.join("run"));
    script.env("PATH", tools::search_path(&[programs, tools])?).envs([("prefix", suite), ("out", out)]);
    run_command(script.envs([
        ("store", store),
        ("focus", focus),
        ("skip", skip),
        ("parallel", parallel.to_string()),
    ]))
}
