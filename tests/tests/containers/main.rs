//! End-to-end tests on real containers, in namespaces: `cargo xtask e2e containers`.

#![allow(clippy::unwrap_used)]

mod csi_driver;
mod faults;
mod harness;
mod kubectl;
mod launcher;
mod lifecycle;
mod mounts;
mod network;
mod resize;
mod storage;
