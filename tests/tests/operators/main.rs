//! Controllers that are not Flyball's own, against the real programs: `cargo xtask e2e operators`.

#![allow(clippy::unwrap_used)]

mod guide;
mod kit;
mod kopf;
mod kube_rs;
mod memo;
mod sample;
mod webhooks;

use std::process::{Child, Command};

/// Flags of `up` for the tests that need no pod.
const NO_NODES: &str = "--nodes 0 --managers 1 --schedulers 0";

/// A program that is killed when this is dropped.
struct Running(Child);

impl Running {
    fn start(command: &mut Command) -> Self {
        Self(command.spawn().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}")))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        drop((self.0.kill(), self.0.wait()));
    }
}
