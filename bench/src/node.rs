//! One node with one containerd, run first by Flyball and then by Kubernetes, under the same workload.

mod api;
mod kubernetes;
mod workload;

use std::path::Path;

use anyhow::{Result, ensure};
use clap::value_parser;
use flyball_tests::{
    Run, block_until,
    namespaces::Daemon,
    rig::{Options, Rig},
};

use self::{api::Api, workload::Workload};
use crate::report;

#[derive(clap::Args)]
pub struct Args {
    /// How often each time is taken
    #[arg(long, default_value_t = 10, value_name = "N", value_parser = value_parser!(u32).range(1..=50))]
    samples: u32,
    /// How many pods run when memory is measured; at least twice the samples
    #[arg(long, default_value_t = 30, value_name = "N", value_parser = value_parser!(u32).range(..=110))]
    pods: u32,
}

/// The rig's client needs a runtime, though nothing here awaits.
#[tokio::main(flavor = "current_thread")]
pub async fn run(args: &Args, programs: &Path) -> Result<()> {
    let rig = Rig::with(Options { nodes: 1, programs: Some(programs), ..Options::default() });
    let (node, samples, pods) = (&rig.nodes[0], args.samples, args.pods.max(2 * args.samples));

    eprintln!("Flyball:");
    let api = Api::open(&rig.control, Path::new("kubeconfig"), 8001);
    let ours = Workload { api, node, samples, pods }.measure(&[node.agent()])?;
    let daemons = [node.agent(), &rig.scheduler, &rig.manager, &rig.apiserver];
    ensure!(daemons.iter().all(|daemon| daemon.is_running()), "a daemon of Flyball has died");
    clear(&rig);

    eprintln!("Kubernetes:");
    let (control_plane, on_node) = kubernetes::start(&rig)?;
    let api = Api::open(&rig.control, Path::new(kubernetes::KUBECONFIG), 8002);
    let theirs = Workload { api, node, samples, pods }.measure(&on_node.each_ref())?;
    ensure!(control_plane.iter().chain(&on_node).all(Daemon::is_running), "a daemon of Kubernetes has died");

    let memory = format!("Memory of the node's daemons at {pods} pods");
    let titles = [
        "Pod created to Ready",
        "Container killed to out of Endpoints",
        "ConfigMap edit to file in the pod",
        &memory,
    ];
    let rows = titles.into_iter().zip(ours).zip(theirs);
    Ok(report::compare(rows.map(|((title, ours), theirs)| (title, ours, theirs)))?)
}

/// Leaves only containerd, its images and the agent's CNI configuration, which the kubelet's pods then use.
fn clear(rig: &Rig) {
    let node = &rig.nodes[0];
    rig.kubectl("delete pods --all --wait=false").succeeds();
    block_until("every container is gone", || node.ctr("containers list --quiet").succeeds().is_empty());
    for daemon in [node.agent(), &rig.scheduler, &rig.manager, &rig.apiserver] {
        daemon.kill();
    }
    node.sh("nft flush ruleset").succeeds();
}
