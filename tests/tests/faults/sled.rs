//! One API server on sled, on a disk of its own: through kills, power cuts and a full disk.
//!
//! The disk is ext4 on a loop device. Its image holds only what the file system has sent to the device, so a
//! copy taken while it is mounted is what a power cut would leave. The page cache outlives a mere kill.

use std::{
    env,
    path::PathBuf,
    time::{Duration, Instant},
};

use flyball_api::{
    ErrorReason, Kind, ObjectKey,
    kinds::ConfigMap,
    proto::{CreateRequest, Selection, Target},
};
use flyball_client::{Client, Kubeconfig};
use flyball_tests::{
    Run,
    namespaces::{Daemon, Host, Network},
};
use tokio::time::sleep;

use crate::{controllers_act, spawn, workload::Workload};

/// With the other entries of its data, a ConfigMap then comes to its limit of 1 MiB.
const LARGEST_VALUE: usize = (1 << 20) - 64;
/// The journal must not save by its timer what the store forgot to sync.
const MOUNT: &str = "mount -o loop,commit=600 image /var/lib/disk";

#[tokio::test]
#[ignore = "needs root: cargo xtask e2e faults"]
async fn kills_lose_nothing() {
    let rounds = env::var("FLYBALL_KILL_ROUNDS").map_or(10, |rounds| rounds.parse().unwrap());
    Machine::new().survives(rounds, 20_000, |_| {}).await;
}

#[tokio::test]
#[ignore = "needs root: cargo xtask e2e faults"]
async fn power_cuts_lose_nothing() {
    Machine::new().survives(8, LARGEST_VALUE, Machine::cut_power).await;
}

#[tokio::test]
#[ignore = "needs root: cargo xtask e2e faults"]
async fn a_full_disk_refuses_writes_clearly_and_the_cluster_goes_on_once_there_is_room() {
    let machine = Machine::new();
    let _network_guard = machine.host.enter();
    machine.server.ready();
    spawn(&machine.host, "manager", "controller-manager", "--kubeconfig kubeconfig --identity manager")
        .ready();
    let workload = Workload::start(&machine.kubeconfig(), 20_000);
    workload.await_progress().await;

    let fill = "free=$(df --output=avail -B1 . | tail -n 1); fallocate -l $((free - 6000000)) filler";
    machine.host.sh(&format!("cd /var/lib/disk; {fill}")).succeeds();
    let client = Client::new(&Kubeconfig::load(&machine.kubeconfig()).unwrap()).unwrap();
    let target = Some(Target::new(ConfigMap::resource(), &ObjectKey::new("default", "")));
    let request = CreateRequest { target, json: r#"{"metadata": {"name": "late"}}"#.into(), options: None };
    let refusal = client.create(request.clone()).await.unwrap_err();
    assert_eq!(refusal.reason, ErrorReason::ServiceUnavailable);
    assert!(refusal.message.contains("disk is nearly full"), "{refusal}");
    assert!(!client.list_all(Selection::all(ConfigMap::resource())).await.unwrap().is_empty());

    machine.host.sh("rm /var/lib/disk/filler; sync -f /var/lib/disk").succeeds();
    client.create(request).await.unwrap();
    controllers_act(&machine.kubeconfig()).await;
    workload.finish().await;
}

struct Machine {
    server: Daemon,
    host: Host,
    network: Network,
}

impl Machine {
    fn new() -> Self {
        let network = Network::new();
        let host = network.host("machine");
        let format = "mkfs.ext4 -q -b 4096 -m 0 -E lazy_itable_init=0,lazy_journal_init=0 image 768M";
        host.sh(&format!("mkdir /var/lib/disk; {format}; {MOUNT}")).succeeds();
        let flags = "--data-dir /var/lib/disk/data --pki-dir pki --kubeconfig-out kubeconfig";
        Self { server: spawn(&host, "apiserver", "apiserver", flags), host, network }
    }

    /// Each round kills the server under load, and every other round again while it starts.
    async fn survives(&self, rounds: u32, largest: usize, after_each_kill: fn(&Self)) {
        let _network_guard = self.host.enter();
        self.server.ready();
        let (workload, mut start_up) = (Workload::start(&self.kubeconfig(), largest), Duration::ZERO);
        for round in 0..rounds {
            workload.await_progress().await;
            self.server.kill();
            after_each_kill(self);
            if round % 2 == 1 {
                self.server.start();
                sleep(start_up.mul_f64(fastrand::f64())).await;
                self.server.kill();
                after_each_kill(self);
            }
            self.server.start();
            let began = Instant::now();
            self.server.ready();
            start_up = began.elapsed();
        }
        workload.finish().await;
    }

    fn cut_power(&self) {
        // A copy that overlaps the kernel's writeback mixes moments, as no power cut does.
        let copy = r#"until before=$(stat -c %y image); cp --sparse=always image copy
            [ "$(stat -c %y image)" = "$before" ]; do :; done"#;
        self.host.sh(&format!("{copy}; umount --lazy /var/lib/disk; mv copy image; {MOUNT}")).succeeds();
    }

    fn kubeconfig(&self) -> PathBuf {
        self.network.dir().join("kubeconfig")
    }
}
