use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Wake, Waker};

use super::watches::changes_seen;
use super::*;

async fn bind(cluster: &Cluster, name: &str, node: &str) -> Outcome {
    cluster.create(&format!("pods {name} binding"), json!({"target": {"name": node}})).await
}

#[tokio::test(start_paused = true)]
async fn a_pod_is_bound_once() {
    let cluster = Cluster::start().await;
    cluster.create("pods one", pod(json!({}))).await.unwrap();
    let for_another = json!({"metadata": {"uid": "other"}, "target": {"name": "a"}});
    assert_eq!(refusal(cluster.create("pods one binding", for_another).await), ErrorReason::Conflict);
    assert_eq!(refusal(bind(&cluster, "one", "").await), ErrorReason::Invalid);
    assert_eq!(bind(&cluster, "one", "a").await.unwrap()["status"], "Success");
    assert_eq!(refusal(bind(&cluster, "one", "b").await), ErrorReason::Conflict);
    let bound = cluster.get("pods one").await.unwrap();
    assert!(bound["spec"]["nodeName"] == "a" && json::has_condition(&bound, "PodScheduled"));

    cluster.create("pods gated", pod(json!({"schedulingGates": [{"name": "wait"}]}))).await.unwrap();
    assert_eq!(refusal(bind(&cluster, "gated", "a").await), ErrorReason::Conflict);
    assert_eq!(refusal(bind(&cluster, "absent", "a").await), ErrorReason::NotFound);
}

#[tokio::test(start_paused = true)]
async fn a_binding_or_an_eviction_can_only_be_created() {
    let cluster = Cluster::start().await;
    cluster.create("pods one", pod(json!({}))).await.unwrap();
    for path in ["pods one binding", "pods one eviction"] {
        assert_eq!(refusal(cluster.get(path).await), ErrorReason::MethodNotAllowed);
        assert_eq!(refusal(cluster.patch(path, json!({})).await), ErrorReason::MethodNotAllowed);
        assert_eq!(refusal(cluster.delete(path).await), ErrorReason::MethodNotAllowed);
    }
    assert_eq!(refusal(cluster.get("pods one unknown").await), ErrorReason::NotFound);
}

#[tokio::test(start_paused = true)]
async fn a_binding_a_graceful_delete_and_an_eviction_keep_the_managed_fields() {
    let cluster = Cluster::start().await;
    let owners = |pod: Outcome| pod.unwrap()["metadata"]["managedFields"].take();
    for name in ["deleted", "evicted"] {
        let path = format!("pods {name}");
        cluster.create(&path, pod(json!({}))).await.unwrap();
        let running = json!({"status": {"phase": "Running"}});
        let before = owners(cluster.patch(&format!("{path} status"), running).await);
        assert_eq!(json::items(&before).len(), 2);

        bind(&cluster, name, "a").await.unwrap();
        assert_eq!(owners(cluster.get(&path).await), before);
        match name {
            "deleted" => assert_eq!(owners(cluster.delete(&path).await), before),
            _ => drop(cluster.create(&format!("{path} eviction"), json!({})).await.unwrap()),
        }
        let leaving = cluster.get(&path).await.unwrap();
        assert!(leaving["metadata"]["deletionTimestamp"].is_string());
        assert_eq!(owners(Ok(leaving)), before);
        let at_once = Deletion { grace_period_seconds: Some(0), ..Deletion::default() };
        assert_eq!(owners(cluster.delete_as(&path, at_once).await), before);
    }
}

#[tokio::test(start_paused = true)]
async fn a_pull_secret_without_a_name_does_not_count_against_a_mirror_pod() {
    let cluster = Cluster::start().await;
    let mirror_pod = |pull_secret: Value| {
        let mut mirror = pod(json!({"nodeName": "a", "imagePullSecrets": [pull_secret]}));
        mirror["metadata"] = json!({"annotations": {"kubernetes.io/config.mirror": "hash"}});
        mirror
    };
    cluster.create("pods blank", mirror_pod(json!({}))).await.unwrap();
    let named = cluster.create("pods named", mirror_pod(json!({"name": "registry"}))).await;
    assert_eq!(refusal(named), ErrorReason::Forbidden);
}

#[tokio::test(start_paused = true)]
async fn a_node_sees_its_own_pods_come_and_go() {
    let cluster = Cluster::start().await;
    cluster.create("pods earlier", pod(json!({"nodeName": "a"}))).await.unwrap();
    cluster.create("pods elsewhere", pod(json!({"nodeName": "b"}))).await.unwrap();
    let watch = async |fields: &str| {
        let selection = Selection { fields: fields.parse().unwrap(), ..Selection::all("pods") };
        cluster.watch([selection], WatchStart::Snapshot { not_older_than: Revision::ZERO }).await
    };
    let (mut node, mut unbound) = (watch("spec.nodeName=a").await, watch("spec.nodeName=").await);
    let mut running = watch("status.phase=Running").await;
    cluster.create("pods later", pod(json!({}))).await.unwrap();
    bind(&cluster, "later", "a").await.unwrap();
    cluster.patch("pods elsewhere status", json!({"status": {"phase": "Running"}})).await.unwrap();
    let at_once = Deletion { grace_period_seconds: Some(0), ..Deletion::default() };
    cluster.delete_as("pods earlier", at_once).await.unwrap();

    assert_eq!(changes_seen(&mut node).await, ["Added earlier", "Added later", "Deleted earlier"]);
    assert_eq!(changes_seen(&mut unbound).await, ["Added later", "Deleted later"]);
    assert_eq!(changes_seen(&mut running).await, ["Added elsewhere"]);
}

#[tokio::test(start_paused = true)]
async fn a_grace_period_can_only_be_cut_short() {
    let cluster = Cluster::start().await;
    cluster.create("pods one", pod(json!({"nodeName": "a"}))).await.unwrap();
    for (requested, deadline, grace) in [
        (Some(i64::MAX), "9999-12-30T22:00:00Z", i64::MAX),
        (Some(40), "2030-01-01T00:00:40Z", 40),
        (Some(50), "2030-01-01T00:00:40Z", 40),
        (None, "2030-01-01T00:00:40Z", 40),
        (Some(10), "2030-01-01T00:00:10Z", 10),
    ] {
        let deletion = Deletion { grace_period_seconds: requested, ..Deletion::default() };
        let metadata = cluster.delete_as("pods one", deletion).await.unwrap()["metadata"].take();
        assert_eq!(metadata["deletionTimestamp"], deadline, "{requested:?}");
        assert_eq!(metadata["deletionGracePeriodSeconds"], grace);
    }
    cluster.patch("pods one", json!({"metadata": {"labels": {"still": "here"}}})).await.unwrap();
    cluster
        .delete_as("pods one", Deletion { grace_period_seconds: Some(0), ..Deletion::default() })
        .await
        .unwrap();
    assert_eq!(refusal(cluster.get("pods one").await), ErrorReason::NotFound);
}

#[tokio::test(start_paused = true)]
async fn each_subresource_writes_its_own_part_only() {
    let cluster = Cluster::start().await;
    let container =
        |cpu| json!([{"name": "main", "image": "app:1", "resources": {"requests": {"cpu": cpu}}}]);
    cluster.create("pods one", pod(json!({"containers": container("1")}))).await.unwrap();
    let patch = json!({
        "spec": {"containers": container("2"), "ephemeralContainers": [{"name": "debug", "image": "tools"}]},
        "status": {"message": "set"},
    });
    let parts = async |subresource| {
        let path = format!("pods one {subresource}");
        let pod = cluster.patch_as(PatchType::Strategic, &path, patch.clone()).await.unwrap();
        let is_resized = pod["spec"]["containers"][0]["resources"]["requests"]["cpu"] == "2";
        [pod["status"]["message"] == "set", pod["spec"]["ephemeralContainers"].is_array(), is_resized]
    };
    assert_eq!(parts("status").await, [true, false, false]);
    assert_eq!(parts("ephemeralcontainers").await, [true, true, false]);
    assert_eq!(parts("resize").await, [true, true, true]);
    for subresource in ["log", "exec", "unknown"] {
        assert_eq!(refusal(cluster.get(&format!("pods one {subresource}")).await), ErrorReason::NotFound);
    }
    assert_eq!(refusal(cluster.delete("pods one status").await), ErrorReason::MethodNotAllowed);
}

#[tokio::test(start_paused = true)]
async fn scale_reads_and_writes_replicas() {
    let cluster = Cluster::start().await;
    cluster.create("deployments.apps web", kinds::sample("deployments.apps")).await.unwrap();
    let path = "deployments.apps web scale";
    let first = cluster.get(path).await.unwrap();
    assert_eq!((&first["spec"], &first["status"]["selector"]), (&json!({"replicas": 1}), &json!("app=a")));
    assert_eq!(cluster.patch(path, json!({"spec": {"replicas": 0}})).await.unwrap()["spec"], json!({}));
    assert_eq!(refusal(cluster.replace(path, first).await), ErrorReason::Conflict);
    assert_eq!(refusal(cluster.patch(path, json!({"spec": {"replicas": -1}})).await), ErrorReason::Invalid);
    let apply = |force| cluster.patch_as(PatchType::Apply { force }, path, json!({"spec": {"replicas": 3}}));
    assert_eq!(refusal(apply(false).await), ErrorReason::Conflict);
    apply(true).await.unwrap();
    let scaled = cluster.get("deployments.apps web").await.unwrap();
    assert_eq!((&scaled["spec"]["replicas"], &scaled["metadata"]["generation"]), (&json!(3), &json!(3)));
}

#[tokio::test(start_paused = true)]
async fn a_node_is_not_woken_by_the_changes_of_other_nodes_pods() {
    #[derive(Default)]
    struct Woken(AtomicBool);

    impl Wake for Woken {
        fn wake(self: Arc<Self>) {
            self.0.store(true, Ordering::Relaxed);
        }
    }

    let cluster = Cluster::start().await;
    let own = Selection { fields: "spec.nodeName=a".parse().unwrap(), ..Selection::all("pods") };
    let mut watch = cluster.watch([own], WatchStart::Now).await;
    let (woken, mut next) = (Arc::new(Woken::default()), pin!(watch.next()));
    assert!(next.as_mut().poll(&mut Context::from_waker(&Waker::from(woken.clone()))).is_pending());
    for (name, node, wakes) in [("one", "b", false), ("two", "a", true)] {
        cluster.create(&format!("pods {name}"), pod(json!({}))).await.unwrap();
        bind(&cluster, name, node).await.unwrap();
        assert_eq!(woken.0.load(Ordering::Relaxed), wakes);
    }
}

#[tokio::test(start_paused = true)]
async fn an_eviction_takes_the_options_of_a_delete() {
    let cluster = Cluster::start().await;
    cluster.create("pods one", pod(json!({"nodeName": "a"}))).await.unwrap();
    let evict = |options| cluster.create("pods one eviction", json!({"deleteOptions": options}));
    for (options, reason) in [
        (json!({"propagationPolicy": "Sideways"}), ErrorReason::Invalid),
        (json!({"dryRun": ["Some"]}), ErrorReason::Invalid),
        (json!({"preconditions": {"resourceVersion": "latest"}}), ErrorReason::BadRequest),
        (json!({"preconditions": {"resourceVersion": "0"}}), ErrorReason::Conflict),
        (json!({"preconditions": {"uid": ""}}), ErrorReason::Conflict),
    ] {
        assert_eq!(refusal(evict(options).await), reason);
    }
    evict(json!({"dryRun": ["All"], "gracePeriodSeconds": 0})).await.unwrap();
    evict(json!({"propagationPolicy": "Orphan", "gracePeriodSeconds": 7})).await.unwrap();
    let metadata = cluster.get("pods one").await.unwrap()["metadata"].take();
    assert_eq!(metadata["finalizers"], json!(["orphan"]));
    assert_eq!(metadata["deletionGracePeriodSeconds"], 7);
}
