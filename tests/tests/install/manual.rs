//! The commands of the README and the manual, as they are written.

use std::{fs, path::Path, process::Command};

use flyball_tests::{
    Run, commit_to_git,
    namespaces::{Host, Network},
};
use xtask::repository;

/// The lines of a page's shell blocks.
fn commands(page: &str) -> Vec<String> {
    let page = fs::read_to_string(repository().join(page)).unwrap();
    let blocks = page.split("```sh\n").skip(1).map(|rest| rest.split_once("```").unwrap().0);
    blocks.flat_map(str::lines).map(String::from).collect()
}

fn bash(mut command: Command, folder: &Path, script: &str) -> Command {
    xtask::remove_package_variables(&mut command);
    command.args(["-eo", "pipefail", "-c", &format!("cd \"$0\"\n{script}")]).arg(folder);
    command
}

/// A host on which the default port is free, and the checkout's `.flyball` is an empty folder of its own.
fn developers_machine(network: &Network) -> Host {
    let host = network.host("laptop");
    bash(host.command("bash"), &repository(), "mkdir -p .flyball; mount -t tmpfs tmpfs .flyball").succeeds();
    host
}

#[test]
#[ignore = "needs root, kubectl, grpcurl and jq: cargo xtask e2e install"]
fn the_readme_and_the_grpc_page_run() {
    let network = Network::new();
    let host = developers_machine(&network);
    let run = |script: &str| bash(host.command("bash"), &repository(), script).succeeds();
    // `.ci/run` runs the tests itself.
    let mut readme = commands("README.md");
    readme.retain(|line| !line.starts_with("cargo test"));
    assert!(run(&readme.join("\n")).contains("hello-"));

    run("cargo xtask up");
    let page = bash(Command::new("bash"), &repository(), &commands("docs/grpc.md").join("\n"));
    let grpcurl = host.spawn("grpcurl", &page);
    grpcurl.wait_for("SNAPSHOT_END");
    assert!(grpcurl.log().contains(r#""kind": "Deployment""#));
}

#[test]
#[ignore = "needs root, git and kubectl, and builds every program again: cargo xtask e2e cargo-install"]
fn programs_from_cargo_install_run_a_deployment() {
    let network = Network::new();
    let install =
        commands("docs/install.md").into_iter().find(|line| line.starts_with("cargo install")).unwrap();
    let install = install.replace("URL", "\"$URL\"");
    let kept = Path::new(env!("CARGO_TARGET_TMPDIR"));
    // Unoptimised, and with one target folder for the five, so that it takes minutes and not an hour.
    bash(Command::new("bash"), network.dir(), &format!("{install} --debug --root \"$PWD\""))
        .env("URL", commit_to_git(&kept.join("flyball.git"), &["."]))
        .env("CARGO_TARGET_DIR", kept.join("installed"))
        .succeeds();

    let host = network.host("laptop");
    let script = "
        bin/flyball up
        export KUBECONFIG=.flyball/kubeconfig KUBECACHEDIR=cache
        kubectl create deployment nap --image none -- sleep 600
        kubectl rollout status deployment nap --timeout 120s
        kubectl create deployment more --image none --replicas 2 --dry-run=client -o yaml | bin/flyball plan -f -
        bin/flyball down";
    let said = host.sh(script).succeeds();
    assert!(said.contains("successfully rolled out") && said.contains("2 pods created"), "{said}");
}
