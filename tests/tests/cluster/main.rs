//! End-to-end tests on the real programs. They share one binary, because linking is slow.

#![allow(clippy::unwrap_used)]

mod aggregation;
mod backup;
mod clients;
mod command_line;
mod credentials;
mod demo;
mod history;
mod https;
mod launcher;
mod machines;
mod node_agent;
mod oidc;
mod plan;
mod pod_security;
mod provisioners;
mod put_back;
mod recovery;
mod revoke;
mod rollouts;
mod services;
mod streams;
mod virtual_time;
mod volumes;
mod warnings;
mod why;
mod workloads;
mod wrong_clock;

use std::fs;

use flyball_api::kinds::PodView;
use flyball_tests::{Cluster, eventually};

/// Flags of `up` for the tests that need no other daemon.
const SERVER_ONLY: &str = "--nodes 0 --managers 0 --schedulers 0";

/// The example Deployment, with this many replicas.
fn hello(replicas: u32) -> String {
    fs::read_to_string(flyball_demo::manifest())
        .unwrap()
        .replace("replicas: 3", &format!("replicas: {replicas}"))
}

/// Waits until `hello` is rolled out, and returns its pods.
async fn hello_pods(cluster: &Cluster) -> Vec<PodView> {
    let client = cluster.client();
    eventually("hello is rolled out", async || flyball_demo::rolled_out(&client).await.unwrap()).await
}

fn config_map(name: &str, value: &str) -> String {
    format!("---\napiVersion: v1\nkind: ConfigMap\nmetadata: {{name: {name}}}\ndata: {{key: {value}}}\n")
}
