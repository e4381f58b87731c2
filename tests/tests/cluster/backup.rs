//! Backups, restores, and Secrets at rest.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
};

use flyball_api::{
    ErrorReason, Kind,
    kinds::{ConfigMap, Service},
    proto::{Selection, WatchRequest},
};
use flyball_client::{Client, Kubeconfig};
use flyball_demo::Page;
use flyball_tests::{Cluster, Run, eventually};

use crate::{SERVER_ONLY, config_map, hello, hello_pods};

/// Its base64 begins with the second of these.
const PASSWORD: [&str; 2] = ["swordfish", "c3dvcmRmaXNo"];
const SECRET: &str =
    "---\napiVersion: v1\nkind: Secret\nmetadata: {name: door}\nstringData: {key: swordfish}\n";
const SERVICE: &str =
    "---\n{apiVersion: v1, kind: Service, metadata: {name: hello}, spec: {ports: [{port: 8080}]}}";

/// Returns the file.
fn back_up(cluster: &Cluster, flags: &str) -> PathBuf {
    let file = cluster.scratch().join("saved");
    cluster.flyball(&format!("backup {flags}")).arg(&file).succeeds();
    file
}

fn restore(cluster: &Cluster, file: &Path, flags: &str) -> Command {
    let mut command = cluster.flyball(&format!("restore --port 0 {flags}"));
    command.arg(file);
    command
}

fn assert_holds_the_secret(cluster: &Cluster) {
    assert!(cluster.flyball("get secret door -o json").succeeds().contains(PASSWORD[1]));
}

fn assert_hides_the_secret(files: impl IntoIterator<Item = PathBuf>) {
    let bytes: Vec<_> = files.into_iter().flat_map(|file| fs::read(file).unwrap()).collect();
    let text = String::from_utf8_lossy(&bytes);
    assert!(text.contains("objects/secrets/default/door") && !PASSWORD.iter().any(|it| text.contains(it)));
}

/// A backup of a running cluster comes up elsewhere, with the same objects and the same credentials.
async fn move_a_cluster(flags: &str) {
    let old = Cluster::up("--nodes 1");
    old.apply(&(hello(1) + SECRET + SERVICE));
    let pod = hello_pods(&old).await.remove(0);
    let (service, credentials) = (old.find::<Service>("hello").await.unwrap(), old.kubeconfig());
    let file = back_up(&old, "");
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);
    assert_hides_the_secret([file.clone()]);
    old.flyball("down").succeeds();

    let new = Cluster::unstarted();
    restore(&new, &file, flags).succeeds();
    new.flyball("up").succeeds();
    assert_holds_the_secret(&new);
    let restored = new.find::<Service>("hello").await.unwrap();
    assert_eq!((restored.metadata.uid, restored.spec), (service.metadata.uid, service.spec));
    let as_before = Kubeconfig { server: new.kubeconfig().server, origin: None, ..credentials };
    Client::new(&as_before).unwrap().discover(Default::default()).await.unwrap();
    eventually("the pod serves again", async || Page::fetch(&hello_pods(&new).await[0]).await.ok()).await;
    assert_eq!(hello_pods(&new).await[0].metadata.uid, pod.metadata.uid);
    assert!(new.flyball("backup again").succeeds().contains("Saved"));
}

#[tokio::test]
async fn a_backup_comes_up_in_another_folder() {
    move_a_cluster("").await;
}

#[tokio::test]
#[ignore = "needs etcd: cargo xtask e2e clients"]
async fn a_backup_moves_a_cluster_from_sled_to_etcd() {
    move_a_cluster("--store etcd --apiservers 2").await;
}

#[tokio::test]
async fn a_restore_overwrites_only_when_asked_and_then_every_watcher_lists_again() {
    let cluster = Cluster::up(SERVER_ONLY);
    cluster.apply(&config_map("earlier", "a"));
    let file = back_up(&cluster, "");
    cluster.flyball("backup").arg(&file).fails_with("--force");
    cluster.apply(&config_map("later", "b"));
    let seen = cluster.find::<ConfigMap>("later").await.unwrap().metadata.revision;

    restore(&cluster, &file, "--force").fails_with("flyball down");
    cluster.flyball("down").succeeds();
    restore(&cluster, &file, "").fails_with("already holds a cluster");
    let whole = fs::read(&file).unwrap();
    let damaged = file.with_extension("damaged");
    let flipped = [&whole[..5000], &[!whole[5000]], &whole[5001..]].concat();
    for bytes in [&whole[..whole.len() - 1], &flipped] {
        fs::write(&damaged, bytes).unwrap();
        restore(&cluster, &damaged, "--force").fails_with("checksum");
    }
    cluster.flyball("up").succeeds();
    assert!(cluster.find::<ConfigMap>("later").await.is_some());

    cluster.flyball("down").succeeds();
    restore(&cluster, &file, "--force").succeeds();
    cluster.flyball("up").succeeds();
    assert!(cluster.find::<ConfigMap>("later").await.is_none());
    assert!(cluster.find::<ConfigMap>("earlier").await.unwrap().metadata.revision > seen);
    let selections = vec![Selection::all(ConfigMap::resource())];
    let resumed = async {
        let request = WatchRequest { selections, resume_after: seen.0, ..Default::default() };
        Ok::<_, flyball_api::ApiError>(cluster.client().watch(request).await?.message().await?)
    };
    assert_eq!(resumed.await.unwrap_err().reason, ErrorReason::Expired);
}

#[tokio::test]
async fn secrets_open_only_with_their_key() {
    let (cluster, other) = (Cluster::up(SERVER_ONLY), Cluster::unstarted());
    cluster.apply(SECRET);
    let file = back_up(&cluster, "--without-encryption-keys");
    cluster.flyball("down").succeeds();
    let store = cluster.dir().join("data/store");
    let journal = store.join("journal").read_dir().unwrap().map(|file| file.unwrap().path());
    assert_hides_the_secret(journal.chain([store.join("sled/db")]));

    let key_file = cluster.dir().join("pki/encryption.key");
    let key = fs::read_to_string(&key_file).unwrap();
    assert!(!String::from_utf8_lossy(&fs::read(&file).unwrap()).contains(key.trim()));
    let with_keys = || {
        let mut command = restore(&other, &file, SERVER_ONLY);
        command.arg("--encryption-keys").arg(&key_file);
        command
    };
    restore(&other, &file, "").fails_with("--encryption-keys");
    fs::remove_file(&key_file).unwrap();
    cluster.flyball("up").fails_with("is missing");
    fs::write(&key_file, "A".repeat(43) + "=").unwrap();
    cluster.flyball("up").fails_with("does not hold");
    with_keys().fails_with("does not hold");

    fs::write(&key_file, key).unwrap();
    with_keys().succeeds();
    for cluster in [&cluster, &other] {
        cluster.flyball("up").succeeds();
        assert_holds_the_secret(cluster);
    }
}
