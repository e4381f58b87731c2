//! What released versions wrote still opens, whole.
//!
//! The programs of commit d3ab94c wrote `tests/fixtures`, all from one cluster. The files stand for the data
//! that users have, so never make them again. Their keys guard nothing.
//!
//! | Fixture | Holds |
//! |---|---|
//! | `folder-2`, `encryption.key` | The store of an API server that was killed. Revisions from 140 on are only in its journal, and create, replace, shrink and delete objects |
//! | `backup-1` | A backup from just before the kill |
//! | `etcd-1` | The snapshot of an etcd into which that backup was restored |
//! | `objects.jsonl`, `history.jsonl` | Every object and every record, as that server showed them |

use std::{
    fs,
    net::TcpListener,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use flyball_api::proto::{HistoryRequest, Record};
use flyball_store::{EtcdConfig, Existing, Location};
use tempfile::TempDir;

use super::*;
use crate::{backup::Backup, encryption::Encrypted, layout, pki::ENCRYPTION_KEYS};

/// Soon after the fixtures were written, so that no record and no Event has expired.
const NOW: &str = "2027-01-01T07:40:00Z";

#[tokio::test]
async fn a_data_folder_of_format_2_opens_whole() {
    let folder = TempDir::new().unwrap();
    let store = folder.path().join("store");
    assert!(Command::new("cp").arg("-R").arg(fixture("folder-2")).arg(&store).status().unwrap().success());
    // The first start replays the journal, and the second reads what the first has left.
    for _ in 0..2 {
        assert_whole(Location::Folder(store.clone()), &fixture(ENCRYPTION_KEYS), Revisions::Kept).await;
    }
}

#[tokio::test]
async fn a_backup_of_format_1_restores_whole() {
    let (folder, backup) = (TempDir::new().unwrap(), Backup::load(&fixture("backup-1")).unwrap());
    backup.header.keys.write(folder.path()).unwrap();
    let location = Location::Folder(folder.path().join("store"));
    location.restore(backup.into_image(NOW.parse().unwrap()), Existing::Refuse).await.unwrap();
    assert_whole(location, &folder.path().join(ENCRYPTION_KEYS), Revisions::Raised).await;
}

#[tokio::test]
#[ignore = "needs etcd: cargo xtask e2e store"]
async fn an_etcd_of_format_1_opens_whole() {
    let etcd = Etcd::from_snapshot(&fixture("etcd-1"));
    let (servers, prefix) = (vec![etcd.url.clone()], "/flyball".into());
    let config = EtcdConfig { servers, authority: None, identity: None, prefix, compaction: None };
    assert_whole(Location::Etcd(config), &fixture(ENCRYPTION_KEYS), Revisions::Raised).await;
}

/// What became of the objects' `resourceVersion`.
#[derive(Clone, Copy)]
enum Revisions {
    Kept,
    Raised,
}

async fn assert_whole(location: Location, key_file: &Path, revisions: Revisions) {
    let store = Encrypted::open(location.open().await.unwrap(), key_file).await.unwrap();
    let (snapshot, _) = store.subscribe().await.unwrap();
    let objects = expected("objects.jsonl");
    let stored = snapshot.entries.iter().filter_map(|entry| layout::parse_object(&entry.key));
    assert_eq!(stored.count(), objects.len());

    let opened_at = Revision(snapshot.revision);
    let store = SlowStore { memory: snapshot.into(), ..SlowStore::default() };
    let cluster =
        Cluster::on(store.into(), Config { clock: Arc::new(|| NOW.parse().unwrap()), ..config() }).await;
    for line in objects {
        assert_serves(&cluster, line, opened_at, revisions).await;
    }
    let page = cluster.api.history(&user(), &HistoryRequest::default()).unwrap();
    let records = expected("history.jsonl");
    assert_eq!(page.records.len(), records.len());
    for (record, expected) in page.records.into_iter().zip(records) {
        assert_eq!(described(record), expected);
    }
    assert_undoes(&cluster).await;
}

async fn assert_serves(cluster: &Cluster, mut line: Value, opened_at: Revision, revisions: Revisions) {
    let mut object = line["object"].take();
    let (resource, metadata) = (text(&line["resource"]), &object["metadata"]);
    let path = format!("{resource} {}/{}", text(&metadata["namespace"]), text(&metadata["name"]));
    let served = cluster.get(&path).await.unwrap();
    // A server brings the built-in roles up to date as it starts.
    if resource.ends_with("rbac.authorization.k8s.io") && revision_of(&served) > opened_at {
        return assert_eq!(served["metadata"]["uid"], metadata["uid"], "{path}");
    }
    if let Revisions::Raised = revisions {
        assert!(revision_of(&served) > revision_of(&object), "{path}");
        object["metadata"]["resourceVersion"] = served["metadata"]["resourceVersion"].clone();
    }
    assert_eq!(served, object, "{path}");
}

/// The records of deletions and of Secrets hold more than the history shows, and only an undo brings that out.
async fn assert_undoes(cluster: &Cluster) {
    let undo = async |path: &str| {
        let outcome = cluster.api.undo(&user(), cluster.target(path), None, false).await.unwrap();
        assert_eq!(outcome.failures, [""; 0], "{path}");
    };
    let value = async |path: &str| cluster.get(path).await.unwrap()["data"]["key"].take();
    for (path, earlier) in [
        ("configmaps shop/replaced", "first"),
        ("configmaps shop/deleted", "first"),
        ("configmaps shop/brief", "gone"),
        ("secrets shop/door", "c3dvcmRmaXNo"),
        ("secrets shop/replaced", "Zmlyc3Q="),
        ("secrets shop/deleted", "Zmlyc3Q="),
    ] {
        undo(path).await;
        assert_eq!(value(path).await, earlier, "{path}");
    }
    undo("namespaces closed").await;
    assert_eq!(value("configmaps closed/prices").await, "low");
    assert_eq!(value("secrets closed/till").await, "MTIzNA==");
    undo("notes.example.com shop/long").await;
    assert_eq!(cluster.get("notes.example.com shop/long").await.unwrap().get("mood"), None);
}

/// As a line of `history.jsonl`.
fn described(record: Record) -> Value {
    let state = |json: &str| if json.is_empty() { Value::Null } else { json.parse().unwrap() };
    let (action, target) = (record.action().as_str_name(), record.target.unwrap());
    json!({
        "id": record.id, "unixSeconds": record.unix_seconds, "action": action, "undoes": record.undoes,
        "resource": target.resource, "namespace": target.namespace, "name": target.name,
        "subresource": target.subresource,
        "user": record.user, "impersonator": record.impersonator, "fieldManager": record.field_manager,
        "before": state(&record.before), "after": state(&record.after),
    })
}

fn expected(name: &str) -> Vec<Value> {
    fs::read_to_string(fixture(name)).unwrap().lines().map(|line| line.parse().unwrap()).collect()
}

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

/// One member, on loopback. Opening a store waits until it is up.
struct Etcd {
    url: String,
    process: Child,
    _folder: TempDir,
}

impl Etcd {
    fn from_snapshot(snapshot: &Path) -> Self {
        let folder = TempDir::new().unwrap();
        let mut restore = Command::new("etcdutl");
        restore.args(["snapshot", "restore", "--data-dir", "data"]).arg(snapshot);
        let restored = restore.current_dir(&folder).output();
        assert!(restored.as_ref().unwrap().status.success(), "{restored:?}");
        // On an address of its own, no other test can take the ports between now and etcd's start.
        let host = format!("127.254.{}.{}", fastrand::u8(1..255), fastrand::u8(1..255));
        let ports = [(); 2].map(|()| TcpListener::bind((&*host, 0)).unwrap());
        let [url, peer] = ports.map(|port| format!("http://{}", port.local_addr().unwrap()));
        let process = Command::new("etcd")
            .args(["--listen-client-urls", &url, "--advertise-client-urls", &url])
            .args(["--listen-peer-urls", &peer, "--data-dir", "data"])
            .current_dir(&folder)
            .stderr(Stdio::null())
            .spawn();
        Self { url, process: process.unwrap(), _folder: folder }
    }
}

impl Drop for Etcd {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}
