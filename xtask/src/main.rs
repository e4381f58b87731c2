//! Development tasks: `cargo xtask --help`.

mod schema;
mod soak;

use std::{ffi::OsString, os::unix::process::CommandExt, path::Path, process::Command};

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum};
use xtask::{
    build_programs, build_programs_with, build_release_programs, cargo,
    package::{Compression, package},
    python, python_sources, run,
};

/// Development tasks for Flyball.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Build, then start a local cluster. Takes the flags of `flyball up`.
    Up(Forwarded),
    /// Stop a local cluster. Takes the flags of `flyball down`.
    Down(Forwarded),
    /// Build, then take a tour: deploy, break things, and time each recovery.
    Demo(Forwarded),
    /// Build, then run the fault simulator. Takes the flags of `flyball-simulation`, such as `--seeds N`.
    #[command(disable_help_flag = true)]
    Simulate {
        /// Use the ordinary build, which is ready sooner and runs ten times slower. It must come first.
        #[arg(long)]
        debug: bool,
        #[command(flatten)]
        forwarded: Forwarded,
    },
    /// Measure Flyball, beside Kubernetes where that applies.
    Bench(Forwarded),
    /// Check the formatting, and run clippy and rustdoc with warnings denied.
    Check,
    /// Run ruff and mypy on the Python of the tests and the benchmarks.
    CheckPython,
    /// Run the tests that need root or outside programs.
    E2e {
        /// If none is named, every group.
        group: Option<Group>,
    },
    /// Build the programs, optimised, and pack them into a .deb. Needs dpkg.
    Package,
    /// Regenerate the schema table from the Kubernetes 1.34 cluster that KUBECONFIG names.
    Schema(schema::Args),
    /// Churn a cluster for a while, and judge whether its memory and disk use stay flat.
    Soak(soak::Args),
}

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
struct Forwarded {
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    flags: Vec<OsString>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Group {
    /// The store through power cuts, on a full disk and on etcd. Needs root, for loop devices, and etcd on PATH.
    Store,
    /// Real containers on two nodes. Needs root, kubectl, containerd and the packages in .ci/run.
    Containers,
    /// Needs kubectl, grpcurl and etcd on PATH.
    Clients,
    /// Recorded clients through kills, power cuts, a full disk and partitions. Needs root, nft, and etcd on PATH.
    Faults,
    /// Other people's controllers and webhooks. Needs kubectl, git and Python 3.
    Operators,
    /// A tiny run of every benchmark and of the soak. Needs root, Python 3, the packages in .ci/run, and
    /// Kubernetes' programs and etcd in one folder on PATH.
    Benchmarks,
    /// The package under systemd, the manual's commands, and `cargo install`, which builds everything again.
    /// Needs root, git, kubectl, grpcurl and the packages in .ci/run.
    Install,
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Up(forwarded) => forwarded.to("flyball", &["up"]),
        Task::Down(forwarded) => forwarded.to("flyball", &["down"]),
        Task::Demo(forwarded) => forwarded.to("flyball-demo", &[]),
        Task::Simulate { debug, forwarded } => {
            forwarded.exec(&build_programs_with(!debug)?.join("flyball-simulation"), &[])
        }
        Task::Bench(forwarded) => forwarded.to("flyball-bench", &[]),
        Task::Check => {
            run_cargo("fmt --all --check")?;
            run_cargo("clippy --workspace --all-targets -- --deny warnings")?;
            run(cargo(["doc", "--workspace", "--no-deps"]).env("RUSTDOCFLAGS", "--deny warnings"))
        }
        Task::CheckPython => check_python(),
        Task::E2e { group: Some(group) } => group.run(),
        Task::E2e { group: None } => Group::value_variants().iter().try_for_each(|group| group.run()),
        Task::Package => {
            let programs = build_release_programs()?;
            println!("{}", package(&programs, &programs, Compression::Xz)?.display());
            Ok(())
        }
        Task::Schema(args) => schema::run(&args),
        Task::Soak(args) => soak::run(args),
    }
}

impl Forwarded {
    /// Becomes the freshly built `program`.
    fn to(self, program: &str, subcommand: &[&str]) -> Result<()> {
        self.exec(&build_programs()?.join(program), subcommand)
    }

    fn exec(self, program: &Path, subcommand: &[&str]) -> Result<()> {
        let error = Command::new(program).args(subcommand).args(self.flags).exec();
        Err(error).with_context(|| format!("cannot run {}", program.display()))
    }
}

impl Group {
    fn run(self) -> Result<()> {
        if let Self::Store = self {
            run_cargo("test --workspace --lib tests::formats -- --ignored")?;
        }
        // With `--package` in place of `--workspace`, the dependencies would be built a second time.
        run_cargo(match self {
            Self::Containers => "test --workspace --test containers -- --ignored",
            Self::Store => "test --workspace --test power_cut --test contract -- --ignored",
            Self::Faults => "test --workspace --test faults -- --ignored",
            Self::Clients => "test --workspace --test cluster -- --ignored",
            Self::Benchmarks => "test --workspace --test benchmarks -- --ignored",
            // One by one, or the compiler would starve the clusters of the other tests.
            Self::Install => "test --workspace --test install -- --ignored --test-threads 1",
            Self::Operators => "test --workspace --test operators -- --include-ignored",
        })
    }
}

fn check_python() -> Result<()> {
    let python = python()?;
    for folder in [python_sources(), xtask::repository().join("bench/python")] {
        for tool in
            ["ruff format --no-cache --check .", "ruff check --no-cache .", "mypy --cache-dir /dev/null ."]
        {
            run(Command::new(&python).arg("-m").args(tool.split(' ')).current_dir(&folder))?;
        }
    }
    Ok(())
}

fn run_cargo(arguments: &str) -> Result<()> {
    run(&mut cargo(arguments.split(' ')))
}
