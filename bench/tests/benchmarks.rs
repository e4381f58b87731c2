//! A tiny run of every benchmark and of the soak, on the ordinary build. It shows that each still works, and
//! judges no figure.

#![allow(clippy::unwrap_used)]

use std::{fs, path::Path, process::Command};

use flyball_tests::{Run, program};
use serde_json::Value;

/// A frozen leader is replaced after this long.
const LEASE_SECONDS: &str = "5";

/// The arguments are split at spaces.
fn bench(arguments: &str) -> Command {
    let mut command = Command::new(program("flyball-bench"));
    command.args(arguments.split(' ')).arg("--programs").arg(program(""));
    command
}

#[track_caller]
fn assert_prints(command: &mut Command, text: &str, times: usize) {
    let printed = command.succeeds();
    assert_eq!(printed.matches(text).count(), times, "{text:?} in:\n{printed}");
}

#[test]
fn every_benchmark_has_its_run_here() {
    let help = Command::new(env!("CARGO_BIN_EXE_flyball-bench")).arg("-h").succeeds();
    let commands = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let names: Vec<_> = commands.map_while(|line| line.split_whitespace().next()).collect();
    assert_eq!(names, ["chart", "failover", "flood", "node", "plan", "scale", "shapes", "help"]);
}

/// One test, since whichever comes first makes Python's environment.
#[test]
#[ignore = "needs Python and Kubernetes: cargo xtask e2e benchmarks"]
fn comparison_and_chart() {
    bench("chart --check").succeeds();

    let file = tempfile::NamedTempFile::new().unwrap();
    bench("--pods 100 --percent 2").arg("--json").arg(file.path()).succeeds();
    let names = |file: &Path| {
        let figures: Value = fs::read_to_string(file).unwrap().parse().unwrap();
        ["kubernetes", "flyball"]
            .map(|side| Vec::from_iter(figures[side].as_object().unwrap().keys().cloned()))
    };
    assert_eq!(names(file.path()), names(&xtask::repository().join("bench/figures.json")));
}

#[test]
#[ignore = "needs etcd: cargo xtask e2e benchmarks"]
fn failover() {
    let mut failover = bench("failover --kills 1 --freezes 1");
    // Two stores, two leaders and two signals.
    assert_prints(failover.env("FLYBALL_LEASE_SECONDS", LEASE_SECONDS), " ms (", 8);
}

#[test]
#[ignore = "slow: cargo xtask e2e benchmarks"]
fn flood() {
    // A row for each kind of flood.
    assert_prints(&mut bench("flood --pods 10 --connections 2 --calls 5 --max-p99 3600000"), " ok", 16);
}

#[test]
#[ignore = "needs root, containerd and Kubernetes: cargo xtask e2e benchmarks"]
fn node() {
    // Three times, on two sides.
    assert_prints(&mut bench("node --samples 1 --pods 2"), " ms (", 6);
}

#[test]
#[ignore = "slow: cargo xtask e2e benchmarks"]
fn plan() {
    assert_prints(&mut bench("plan --nodes 2 --pods 10 --samples 1"), " ms (", 2);
}

#[test]
#[ignore = "slow: cargo xtask e2e benchmarks"]
fn scale() {
    let mut scale = bench("scale --nodes 3 --pods 20 --settle 0 --calls 5 --max-p99 3600000");
    assert_prints(&mut scale, "20 of 20 pods are Ready", 1);
}

#[test]
#[ignore = "slow: cargo xtask e2e benchmarks"]
fn shapes() {
    // Five shapes of three phases.
    assert_prints(&mut bench("shapes --percent 1"), " growth  ", 15);
}

#[test]
#[ignore = "slow: cargo xtask e2e benchmarks"]
fn soak() {
    let mut soak = Command::new(program("xtask"));
    soak.args(["soak", "--minutes", "1", "--rate", "10", "--programs"]).arg(program(""));
    assert_prints(&mut soak, "No verdict", 1);
}
