//! The code of `docs/writing-a-controller.md`, as a crate outside the workspace that has the kit from a git URL.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use flyball_tests::{Cluster, Run, commit_to_git, program, until};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use xtask::repository;

use crate::{NO_NODES, Running};

/// Stands for the repository in the guide.
const URL: &str = "FLYBALL_REPOSITORY";

#[tokio::test]
#[ignore = "needs git and kubectl, and builds the kit again: cargo xtask e2e operators"]
async fn the_guides_controller_builds_passes_its_test_and_runs() {
    let scratch = TempDir::new().unwrap();
    let publisher = build(scratch.path());
    let cluster = Cluster::up(NO_NODES);
    cluster.apply(&Command::new(&publisher).arg("--print-crds").succeeds());
    let start = || {
        let mut command = Command::new(&publisher);
        Running::start(
            command.arg("--folder").arg(scratch.path()).env("KUBECONFIG", cluster.dir().join("kubeconfig")),
        )
    };
    let file = scratch.path().join("default/welcome");

    let mut first = start();
    cluster.apply(&blocks("yaml"));
    cluster.kubectl("wait page/welcome --for=jsonpath={.status.published}=1 --timeout=120s").succeeds();
    assert_eq!(fs::read_to_string(&file).unwrap(), "Hello");

    kill_process(Pid::from_child(&first.0), Signal::TERM).unwrap();
    assert!(first.0.wait().unwrap().success());
    cluster.kubectl("delete page welcome --wait=false").succeeds();
    assert!(file.exists());
    let _second = start();
    until("the Page is gone", async || cluster.kubectl("get pages -o name").succeeds().is_empty()).await;
    assert!(!file.exists());
}

/// All of the guide's code in one language.
fn blocks(language: &str) -> String {
    let guide = fs::read_to_string(repository().join("docs/writing-a-controller.md")).unwrap();
    let fence = format!("```{language}\n");
    guide.split(&fence).skip(1).map(|rest| rest.split_once("```").unwrap().0).collect()
}

/// Our lock file, profile and target folder spare it from building much of what we have built.
fn build(scratch: &Path) -> PathBuf {
    let (package, target) =
        (scratch.join("publisher"), program("flyball").ancestors().nth(2).unwrap().to_owned());
    let ours = fs::read_to_string(repository().join("Cargo.toml")).unwrap();
    let url = commit_to_git(
        &Path::new(env!("CARGO_TARGET_TMPDIR")).join("kit.git"),
        &["Cargo.toml", "crates", "proto"],
    );
    let manifest = blocks("toml").replace(URL, &url) + &ours[ours.find("\n[profile").unwrap()..];
    fs::create_dir_all(package.join("src")).unwrap();
    fs::write(package.join("Cargo.toml"), manifest).unwrap();
    fs::write(package.join("src/main.rs"), format!("#![deny(warnings)]\n{}", blocks("rust"))).unwrap();
    fs::copy(repository().join("Cargo.lock"), package.join("Cargo.lock")).unwrap();
    let cargo = |task| xtask::cargo([task]).current_dir(&package).env("CARGO_TARGET_DIR", &target).succeeds();
    assert!(cargo("test").contains("1 passed"));
    cargo("build");
    target.join("debug/publisher")
}
