//! The real programs under faults, while concurrent clients write, read and watch on both protocols.
//!
//! `workload` records what the clients asked and were told, and `history` checks that record.

#![allow(clippy::unwrap_used)]

mod connection;
mod etcd;
mod history;
mod rest;
mod sled;
mod workload;

use std::{path::Path, process::Command};

use flyball_api::{
    Kind, ObjectKey,
    kinds::{Namespace, ServiceAccount},
    proto::{CreateRequest, Target},
};
use flyball_client::{Client, Kubeconfig};
use flyball_tests::{
    namespaces::{Daemon, Host},
    program, until,
};

/// One of Flyball's daemons on `host`. The flags are split at spaces.
fn spawn(host: &Host, name: &str, role: &str, flags: &str) -> Daemon {
    host.spawn(name, Command::new(program(&format!("flyball-{role}"))).args(flags.split_whitespace()))
}

/// Waits until a controller manager has done something new: given a fresh namespace its ServiceAccount.
async fn controllers_act(kubeconfig: &Path) {
    let client = Client::new(&Kubeconfig::load(kubeconfig).unwrap()).unwrap();
    let namespace = flyball_tests::eventually("a namespace is made", async || {
        let target = Some(Target::new(Namespace::resource(), &ObjectKey::default()));
        let json = r#"{"metadata": {"generateName": "proof-"}}"#.into();
        client.create(CreateRequest { target, json, options: None }).await.ok()?.object
    })
    .await;
    let account = ObjectKey::new(namespace.name, "default");
    until("the controllers act", async || {
        matches!(client.find::<ServiceAccount>(&account).await, Ok(Some(_)))
    })
    .await;
}
