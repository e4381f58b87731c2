//! Undoing the deletion of a PersistentVolumeClaim.

use flyball_api::proto::{Target, UndoRequest};

use super::*;

const CLAIMS: &str = "/api/v1/namespaces/default/persistentvolumeclaims";
const CLAIM: &str = "/api/v1/namespaces/default/persistentvolumeclaims/data";
const VOLUME: &str = "/api/v1/persistentvolumes/disk";

/// A provisioned volume with this policy, whose claim has been deleted.
async fn released(policy: &str) -> Cluster {
    let cluster = Cluster::start().await;
    let (admin, size) = (&cluster.admin, json!({"storage": "1Gi"}));
    let spec =
        json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": size}, "volumeName": "disk"});
    let claim = admin.create(CLAIMS, json!({"metadata": {"name": "data"}, "spec": spec})).await;
    let volume = json!({
        "metadata": {"name": "disk", "annotations": {"pv.kubernetes.io/provisioned-by": "a.io/b"}},
        "spec": {
            "accessModes": ["ReadWriteOnce"], "capacity": size, "hostPath": {"path": "/disk"},
            "persistentVolumeReclaimPolicy": policy,
            "claimRef": {"namespace": "default", "name": "data", "uid": claim["metadata"]["uid"]},
        },
    });
    admin.create("/api/v1/persistentvolumes", volume).await;
    remove(admin, CLAIM).await;
    cluster
}

async fn remove(admin: &Caller, url: &str) {
    admin.delete(url).await;
    admin.merge(url, json!({"metadata": {"finalizers": null}})).await;
}

/// Gives the note, whether the claim names its volume, and whether the volume names the claim.
async fn undo(cluster: &Cluster, caller: &Caller) -> (String, bool, bool) {
    let (resource, namespace, name) = ("persistentvolumeclaims".into(), "default".into(), "data".into());
    let target = Some(Target { resource, namespace, name, ..Default::default() });
    let undone = caller.grpc().undo(UndoRequest { target, ..Default::default() }).await.unwrap();
    let (claim, volume) = (cluster.admin.get(CLAIM).await.json, cluster.admin.get(VOLUME).await.json);
    let is_held = volume["spec"]["claimRef"]["uid"] == claim["metadata"]["uid"];
    (undone.caveats.join("\n"), claim["spec"]["volumeName"] == "disk", is_held)
}

#[tokio::test]
async fn a_restored_claim_does_not_wait_for_a_volume_that_is_going() {
    let note =
        |state| format!("its volume disk {state}; it comes back without its data, and needs a new volume");
    let deleting = note("is being deleted, and its data with it");

    let cluster = released("Delete").await;
    assert_eq!(undo(&cluster, &cluster.admin).await, (deleting.clone(), false, false));

    let cluster = released("Delete").await;
    cluster.admin.delete(VOLUME).await;
    assert_eq!(undo(&cluster, &cluster.admin).await, (deleting, false, false));

    let cluster = released("Delete").await;
    remove(&cluster.admin, VOLUME).await;
    assert_eq!(undo(&cluster, &cluster.admin).await, (note("is gone"), false, false));
}

#[tokio::test]
async fn a_retained_volume_goes_back_to_its_claim_only_by_the_callers_rights() {
    let cluster = released("Retain").await;
    let note = "its volume disk was retained, and its data is there; it is bound to it again";
    assert_eq!(undo(&cluster, &cluster.admin).await, (note.into(), true, true));

    let cluster = released("Retain").await;
    let ann = cluster.holder("ann", &[rule(&["*"], "", "persistentvolumeclaims")]).await;
    let (note, names_volume, is_held) = undo(&cluster, &ann).await;
    assert!(names_volume && !is_held && note.contains(r#"User "ann" cannot patch"#), "{note}");
    let advised = note.split('\'').nth(1).unwrap().parse().unwrap();
    let holder = &cluster.admin.merge(VOLUME, advised).await.json["spec"]["claimRef"];
    assert_eq!(holder["uid"], cluster.admin.get(CLAIM).await.json["metadata"]["uid"]);
}

#[tokio::test]
async fn a_volume_that_an_earlier_namesake_left_is_not_handed_over() {
    let cluster = released("Retain").await;
    cluster.admin.merge(VOLUME, json!({"spec": {"claimRef": {"uid": "earlier"}}})).await;
    let (note, names_volume, is_held) = undo(&cluster, &cluster.admin).await;
    assert!(names_volume && !is_held && note.contains("belongs to another claim"), "{note}");
}
