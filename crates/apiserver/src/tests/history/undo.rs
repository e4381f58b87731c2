use flyball_api::proto::UndoResponse;

use super::*;
use crate::tests::custom::define;

const WEB: &str = "deployments.apps web";

impl Cluster {
    pub(super) async fn undo(&self, path: &str) -> Result<UndoResponse, ApiError> {
        self.api.undo(&user(), self.target(path), None, self.options.dry_run).await
    }

    async fn field(&self, path: &str, pointer: &str) -> Value {
        self.get(path).await.unwrap().pointer(pointer).cloned().unwrap_or_default()
    }

    async fn why_not(&self, path: &str) -> String {
        self.undo(path).await.unwrap_err().message
    }
}

fn restored(response: &UndoResponse) -> Vec<&str> {
    assert_eq!(response.failures, [""; 0]);
    response.restored.iter().map(|target| target.name.as_str()).collect()
}

#[tokio::test(start_paused = true)]
async fn an_update_is_reverted_around_later_writes_and_a_second_undo_redoes_it() {
    const IMAGE: &str = "/spec/template/spec/containers/0/image";
    let cluster = Cluster::start().await;
    assert!(cluster.why_not(WEB).await.contains("has no change"));
    cluster.create(WEB, deployment("web:1")).await.unwrap();
    assert!(cluster.why_not(WEB).await.contains("undo deletes nothing"));
    let mut change = deployment("web:2");
    change["spec"]["replicas"] = 2.into();
    cluster.patch(WEB, change).await.unwrap();
    cluster.patch_by(MANAGER, "deployments.apps web scale", json!({"spec": {"replicas": 5}})).await;

    let tried = cluster.using(|options| options.dry_run = true).undo(WEB).await.unwrap();
    assert!(tried.after.contains("web:1") && cluster.field(WEB, IMAGE).await == "web:2");
    let undone = cluster.undo(WEB).await.unwrap();
    assert_eq!(undone.caveats, ["spec.replicas has changed since, and stays as it is"]);
    assert_eq!(cluster.field(WEB, IMAGE).await, "web:1");
    assert_eq!(cluster.field(WEB, "/spec/replicas").await, 5);
    assert_eq!(cluster.records().pop().unwrap().undoes, undone.undone.unwrap().id);
    cluster.undo(WEB).await.unwrap();
    assert_eq!(cluster.field(WEB, IMAGE).await, "web:2");
}

#[tokio::test(start_paused = true)]
async fn an_earlier_change_is_reverted_by_its_id_and_only_once() {
    let cluster = Cluster::start().await;
    cluster.create("configmaps a", data(1)).await.unwrap();
    cluster.patch("configmaps a", data(2)).await.unwrap();
    let id = Some(ChangeId(cluster.records().pop().unwrap().id));
    cluster.patch("configmaps a", json!({"data": {"other": "kept"}})).await.unwrap();
    let user = user();
    let undo = || cluster.api.undo(&user, cluster.target("configmaps a"), id, false);
    let (first, second) = tokio::join!(undo(), undo());
    assert!(first.is_ok() && second.unwrap_err().message.contains("undone already"));
    assert_eq!(cluster.field("configmaps a", "/data").await, json!({"key": "1", "other": "kept"}));
}

#[tokio::test(start_paused = true)]
async fn a_change_to_bookkeeping_annotations_is_skipped() {
    let cluster = Cluster::start().await;
    cluster.create("configmaps a", data(1)).await.unwrap();
    cluster.patch("configmaps a", data(2)).await.unwrap();
    let annotations = json!({"kubectl.kubernetes.io/last-applied-configuration": "{}"});
    cluster.patch("configmaps a", json!({"metadata": {"annotations": annotations}})).await.unwrap();
    cluster.undo("configmaps a").await.unwrap();
    assert_eq!(cluster.field("configmaps a", "/data/key").await, "1");
}

#[tokio::test(start_paused = true)]
async fn an_update_is_reverted_in_a_restored_object_and_not_in_a_namesake() {
    let (cluster, user) = (Cluster::start().await, user());
    for (path, is_restored) in [("configmaps restored", true), ("configmaps namesake", false)] {
        cluster.create(path, data(1)).await.unwrap();
        cluster.patch(path, data(2)).await.unwrap();
        let id = Some(ChangeId(cluster.records().pop().unwrap().id));
        cluster.delete(path).await.unwrap();
        if is_restored {
            cluster.undo(path).await.unwrap();
        } else {
            cluster.create(path, data(2)).await.unwrap();
        }
        assert_eq!(cluster.api.undo(&user, cluster.target(path), id, false).await.is_ok(), is_restored);
        assert_eq!(cluster.field(path, "/data/key").await, if is_restored { "1" } else { "2" });
    }
}

#[tokio::test(start_paused = true)]
async fn the_next_apply_still_owns_its_fields() {
    let cluster = Cluster::start().await;
    let apply = async |value: i32| {
        let config = json!({"apiVersion": "v1", "kind": "ConfigMap", "data": data(value)["data"]});
        cluster.patch_as(PatchType::Apply { force: false }, "configmaps a", config).await.unwrap();
    };
    apply(1).await;
    apply(2).await;
    cluster.undo("configmaps a").await.unwrap();
    apply(3).await;
    cluster.delete("configmaps a").await.unwrap();
    cluster.undo("configmaps a").await.unwrap();
    apply(4).await;
}

#[tokio::test(start_paused = true)]
async fn an_undo_is_validated_as_any_write_is() {
    let cluster = Cluster::start().await;
    cluster.create("configmaps a", data(1)).await.unwrap();
    cluster.patch("configmaps a", json!({"immutable": true})).await.unwrap();
    assert_eq!(refusal(cluster.undo("configmaps a").await), ErrorReason::Invalid);
}

#[tokio::test(start_paused = true)]
async fn a_deletion_that_is_held_is_undone_once_it_is_over() {
    let cluster = Cluster::start().await;
    let old = cluster.create("configmaps a", json!({"metadata": {"finalizers": ["a.io/b"]}})).await.unwrap();
    cluster.delete("configmaps a").await.unwrap();
    assert!(cluster.why_not("configmaps a").await.contains("held by a.io/b"));
    cluster.patch("configmaps a", json!({"metadata": {"finalizers": null}})).await.unwrap();
    cluster.undo("configmaps a").await.unwrap();
    let new = cluster.field("configmaps a", "/metadata").await;
    assert!(new["uid"] != old["metadata"]["uid"] && new["deletionTimestamp"].is_null());
    assert_eq!(new["finalizers"], json!(["a.io/b"]));
}

#[tokio::test(start_paused = true)]
async fn what_names_the_old_object_is_left_behind() {
    let cluster = Cluster::start().await;
    let job = json!({"spec": {"template": pod(json!({"restartPolicy": "Never"}))}});
    cluster.create("jobs.batch a", job).await.unwrap();
    cluster.create("pods a", pod(json!({}))).await.unwrap();
    cluster.create("pods a binding", json!({"target": {"name": "node"}})).await.unwrap();
    cluster.create("pods pinned", pod(json!({"nodeName": "node"}))).await.unwrap();
    for path in ["jobs.batch a", "pods a", "pods pinned"] {
        let (grace_period_seconds, propagation) = (Some(0), Some(Propagation::Background));
        cluster
            .delete_as(path, Deletion { grace_period_seconds, propagation, ..Default::default() })
            .await
            .unwrap();
        assert_eq!(cluster.undo(path).await.unwrap().caveats.len(), 1, "{path}");
    }
    assert_eq!(cluster.field("pods a", "/spec/nodeName").await, Value::Null);
    assert_eq!(cluster.field("pods pinned", "/spec/nodeName").await, "node");
}

#[tokio::test(start_paused = true)]
async fn a_service_gets_its_address_back_unless_that_is_taken() {
    let cluster = Cluster::start().await;
    let service = json!({"spec": {"clusterIP": "10.96.0.99", "ports": [{"port": 80}]}});
    cluster.create("services a", service.clone()).await.unwrap();
    cluster.delete("services a").await.unwrap();
    assert_eq!(cluster.undo("services a").await.unwrap().caveats, [""; 0]);
    assert_eq!(cluster.field("services a", "/spec/clusterIP").await, "10.96.0.99");
    cluster.delete("services a").await.unwrap();
    cluster.create("services b", service).await.unwrap();
    assert!(cluster.undo("services a").await.unwrap().caveats[0].contains("has been taken"));
}

#[tokio::test(start_paused = true)]
async fn dependents_come_back_with_their_owner_or_without_it() {
    let cluster = Cluster::start().await;
    let owner = cluster.create("configmaps owner", data(1)).await.unwrap();
    let child = cluster.create("configmaps child", owned_by(&owner, false)).await.unwrap();
    cluster.create("configmaps grandchild", owned_by(&child, false)).await.unwrap();
    cluster.create("configmaps unrelated", data(1)).await.unwrap();
    cluster.delete("configmaps owner").await.unwrap();
    for name in ["child", "grandchild", "unrelated"] {
        cluster.collect(&format!("configmaps {name}")).await;
    }
    assert_eq!(restored(&cluster.undo("configmaps owner").await.unwrap()), ["child", "grandchild"]);
    let uid = cluster.field("configmaps child", "/metadata/uid").await;
    assert_eq!(cluster.field("configmaps grandchild", "/metadata/ownerReferences/0/uid").await, uid);

    cluster.delete("configmaps owner").await.unwrap();
    cluster.collect("configmaps child").await;
    assert!(cluster.undo("configmaps child").await.unwrap().caveats[0].contains("ConfigMap owner, is gone"));
    assert_eq!(cluster.field("configmaps child", "/metadata/ownerReferences").await, Value::Null);
}

#[tokio::test(start_paused = true)]
async fn a_custom_kind_comes_back_with_its_objects() {
    const DEFINITION: &str = "customresourcedefinitions.apiextensions.k8s.io widgets.example.com";
    const WIDGET: &str = "widgets.example.com one";
    let cluster = Cluster::start().await;
    define(&cluster).await;
    cluster.create(WIDGET, json!({"spec": {"size": 1}})).await.unwrap();
    cluster.patch("widgets.example.com one scale", json!({"spec": {"replicas": 2}})).await.unwrap();
    cluster.undo(WIDGET).await.unwrap();
    cluster.delete(DEFINITION).await.unwrap();
    pass(1).await;
    assert_eq!(cluster.summaries().pop().unwrap(), "system:apiserver Deleted one");
    assert_eq!(restored(&cluster.undo(DEFINITION).await.unwrap()), ["one"]);
    assert_eq!(cluster.field(WIDGET, "/spec/size").await, 1);
}

#[tokio::test(start_paused = true)]
async fn a_dependent_comes_back_although_an_operator_removed_its_finalizer() {
    let cluster = Cluster::start().await;
    let mut child = owned_by(&cluster.create("configmaps owner", data(1)).await.unwrap(), false);
    child["metadata"]["finalizers"] = json!(["a.io/b"]);
    cluster.create("configmaps child", child).await.unwrap();
    cluster.delete("configmaps owner").await.unwrap();
    cluster.collect("configmaps child").await;
    cluster.patch_by("operator", "configmaps child", json!({"metadata": {"finalizers": null}})).await;
    assert_eq!(restored(&cluster.undo("configmaps owner").await.unwrap()), ["child"]);
}

/// Labels each ConfigMap that is updated.
struct Stamp;

impl Admission for Stamp {
    fn mutate<'a>(&'a self, review: &'a mut Review<'_>) -> BoxFuture<'a, Result<(), ApiError>> {
        if review.old.is_some() && review.is(&"configmaps".into()) {
            review.object["metadata"]["labels"] = json!({"stamped": "yes"});
        }
        Box::pin(async { Ok(()) })
    }
}

#[tokio::test(start_paused = true)]
async fn what_admission_puts_back_is_reported() {
    let cluster = Cluster::with(Config { admission: vec![Arc::new(Stamp)], ..config() }).await;
    cluster.create("configmaps a", data(1)).await.unwrap();
    cluster.patch("configmaps a", data(2)).await.unwrap();
    assert!(cluster.undo("configmaps a").await.unwrap().caveats[0].contains("kept some of the change"));
    assert_eq!(cluster.field("configmaps a", "/data/key").await, "1");
}

#[tokio::test(start_paused = true)]
async fn a_restart_is_not_undone_nor_lost_after_an_undo() {
    const MARK: &str = "/spec/template/metadata/annotations/flyball~1restarted";
    let cluster = Cluster::start().await;
    let mut web = deployment("web:1");
    web["metadata"] = json!({"annotations": {"flyball/restart-on-config-change": "true"}});
    web["spec"]["template"]["spec"]["containers"][0]["envFrom"] = json!([{"configMapRef": {"name": "a"}}]);
    let configure = async |value: i32| {
        cluster.patch("configmaps a", data(value)).await.unwrap();
        cluster.patch_by(MANAGER, WEB, json!({})).await;
        cluster.field(WEB, MARK).await
    };
    cluster.create("configmaps a", data(1)).await.unwrap();
    cluster.create(WEB, web).await.unwrap();
    assert_eq!(configure(2).await, "generation 2: ConfigMap a changed");
    assert!(cluster.why_not(WEB).await.contains("followed from a change to a ConfigMap"));

    cluster.delete(WEB).await.unwrap();
    cluster.undo(WEB).await.unwrap();
    assert_eq!(configure(3).await, "generation 3: ConfigMap a changed");

    cluster.patch("configmaps a", data(4)).await.unwrap();
    cluster.patch(WEB, json!({"spec": {"replicas": 2}})).await.unwrap();
    assert_eq!(cluster.undo(WEB).await.unwrap().caveats, [""; 0]);
    assert_eq!(cluster.field(WEB, "/spec/replicas").await, 1);
    assert_eq!(cluster.field(WEB, MARK).await, "generation 4: ConfigMap a changed");
}
