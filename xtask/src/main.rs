//! Development tasks: `cargo xtask --help`.

mod conformance;
mod parity;
mod schema;
mod soak;

use std::{ffi::OsString, process::Command};

use anyhow::Result;
use clap::{Parser, ValueEnum};
use xtask::{
    build_dist_programs, build_programs, cargo, exec,
    package::{Compression, package},
    repository, run, tools,
};

const SHELL_SCRIPTS: [&str; 11] = [
    ".ci/full",
    ".ci/install",
    ".ci/run",
    "conformance/adapt",
    "conformance/install",
    "conformance/rig",
    "conformance/run",
    "deploy/debian/postinst",
    "deploy/debian/postrm",
    "deploy/debian/prerm",
    "xtask/install-tools",
];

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
    /// Run ShellCheck on the shell scripts.
    CheckShell,
    /// Run the tests that need root or outside programs.
    E2e {
        /// If none is named, every group but `cargo-install` and `provisioners`.
        group: Option<Group>,
    },
    /// Start a cluster, run the black-box scenarios that also pass on Kubernetes, and stop it.
    Parity(parity::Args),
    /// Run Kubernetes' own conformance suite on two nodes with real containers. Needs root and Debian 12.
    Conformance(conformance::Args),
    /// Send manifests to Kubernetes and to Flyball, and list where their defaults or verdicts differ.
    Differ(parity::DifferArgs),
    /// Start or stop a control plane of Kubernetes 1.34 with no nodes: `up --dir DIR`, `down --dir DIR`.
    Kubernetes(Forwarded),
    /// Build the programs in the `dist` profile, and pack them into a .deb. Needs dpkg.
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

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Group {
    /// The store through power cuts, on a full disk and on etcd. Needs root, for loop devices.
    Store,
    /// Real containers on two nodes. Needs root, and containerd and the other packages in .ci/install.
    Containers,
    /// The real kubectl, grpcurl and etcd. Needs busybox and libfaketime.
    Clients,
    /// Recorded clients through kills, power cuts, a full disk and partitions. Needs root and nft.
    Faults,
    /// The API server under limits on memory and descriptors, against costly, slow and idle callers.
    Guards,
    /// Other people's controllers and webhooks. Needs git and Python 3.
    Operators,
    /// A tiny run of every benchmark and of the soak. Needs root, Python 3 and the packages in .ci/install.
    Benchmarks,
    /// The package under systemd, and the manual's commands. Needs root and the packages in .ci/install.
    Install,
    /// The manual's `cargo install`, which builds everything again. Needs root and git.
    CargoInstall,
    /// The real OpenTofu and Ansible, which take a gigabyte to install.
    Provisioners,
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Up(forwarded) => forwarded.to("flyball", &["up"]),
        Task::Down(forwarded) => forwarded.to("flyball", &["down"]),
        Task::Demo(forwarded) => forwarded.to("flyball-demo", &[]),
        Task::Simulate { debug: true, forwarded } => forwarded.to("flyball-simulation", &[]),
        Task::Simulate { debug: false, forwarded } => {
            exec(cargo(["run", "--release", "--package", "flyball-simulation", "--"]).args(forwarded.flags))
        }
        Task::Bench(forwarded) => forwarded.to("flyball-bench", &[]),
        Task::Check => {
            run_cargo("fmt --all --check")?;
            for outside_workspace in ["fuzz", "tests/tests/operators/kube-rs"] {
                run_cargo(&format!("fmt --check --manifest-path {outside_workspace}/Cargo.toml"))?;
            }
            run_cargo("clippy --workspace --all-targets -- --deny warnings")?;
            run(cargo(["doc", "--workspace", "--no-deps"]).env("RUSTDOCFLAGS", "--deny warnings"))
        }
        Task::CheckPython => check_python(),
        Task::CheckShell => {
            let shellcheck = tools::install(&["shellcheck"])?.join("shellcheck");
            run(Command::new(shellcheck).args(SHELL_SCRIPTS).current_dir(repository()))
        }
        Task::E2e { group: Some(group) } => group.run(),
        Task::E2e { group: None } => {
            let is_quick = |group: &&Group| !matches!(group, Group::CargoInstall | Group::Provisioners);
            let mut groups = Group::value_variants().iter().filter(is_quick);
            groups.try_for_each(|group| group.run())
        }
        Task::Parity(args) => parity::run(args),
        Task::Conformance(args) => conformance::run(args),
        Task::Differ(args) => parity::differ(args),
        Task::Kubernetes(forwarded) => parity::kubernetes(forwarded.flags),
        Task::Package => {
            let programs = build_dist_programs()?;
            println!("{}", package(&programs, &programs, Compression::Xz)?.display());
            Ok(())
        }
        Task::Schema(args) => schema::run(&args),
        Task::Soak(args) => soak::run(args),
    }
}

impl Forwarded {
    /// Replaces this process with the freshly built `program`.
    fn to(self, program: &str, subcommand: &[&str]) -> Result<()> {
        exec(Command::new(build_programs()?.join(program)).args(subcommand).args(self.flags))
    }
}

impl Group {
    fn run(self) -> Result<()> {
        let (programs, selections): (&[_], &[_]) = match self {
            Self::Store => (
                &["etcd", "etcdctl", "etcdutl"],
                &["--lib tests::formats -- --ignored", "--test power_cut --test contract -- --ignored"],
            ),
            Self::Containers => (&["kubectl"], &["--test containers -- --ignored"]),
            Self::Clients => {
                (&["kubectl", "grpcurl", "etcd"], &["--test cluster -- --ignored --skip provisioners"])
            }
            Self::Provisioners => {
                (&["kubectl", "tofu", "ansible-playbook"], &["--test cluster provisioners -- --ignored"])
            }
            Self::Faults => (&["etcd"], &["--test faults -- --ignored"]),
            Self::Guards => (&["etcd"], &["--test guards -- --ignored"]),
            Self::Operators => (&["kubectl"], &["--test operators -- --include-ignored"]),
            // Each benchmark installs what it needs.
            Self::Benchmarks => (&[], &["--test benchmarks -- --ignored"]),
            // One by one, or the compiler would starve the clusters of the other tests.
            Self::Install => (
                &["kubectl", "grpcurl"],
                &["--test install -- --ignored --test-threads 1 --skip cargo_install"],
            ),
            Self::CargoInstall => (&["kubectl"], &["--test install cargo_install -- --ignored"]),
        };
        let path = tools::search_path(&[tools::install(programs)?])?;
        // With `--package` in place of `--workspace`, the dependencies would be built a second time.
        selections.iter().try_for_each(|selection| {
            run(cargo(["test", "--workspace"]).args(selection.split(' ')).env("PATH", &path))
        })
    }
}

fn check_python() -> Result<()> {
    for tool in ["ruff format --no-cache --check", "ruff check --no-cache", "mypy --cache-dir target/mypy"] {
        run(tools::python()?.arg("-m").args(tool.split(' ')).current_dir(repository()))?;
    }
    Ok(())
}

fn run_cargo(arguments: &str) -> Result<()> {
    run(&mut cargo(arguments.split(' ')))
}
