//! Upgrades of releases that are written here as Helm writes them.

use std::{io::Write, time::Duration};

use base64::prelude::{BASE64_STANDARD, Engine};
use expect_test::expect;
use flate2::{Compression, write::GzEncoder};
use flyball_api::{
    Kind, ObjectKey,
    kinds::Secret,
    proto::{CreateRequest, DeleteRequest, PatchRequest, Target, WriteOptions, patch_request},
};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{
    assert_contains,
    cluster::{IMAGE, TestCluster, object, with, workload},
    config_map, using,
};

fn rendered(objects: &[Value]) -> String {
    objects.iter().map(|object| format!("---\n# Source: shop/templates/all.yaml\n{object}\n")).collect()
}

fn hook(events: &str, name: &str) -> Value {
    with(workload("Job", name, 1, 1), "metadata.annotations", json!({"helm.sh/hook": events}))
}

fn web() -> Value {
    with(workload("Deployment", "web", 1, 1), "spec.minReadySeconds", 1)
}

/// Installs the release `shop`, with `method` as Helm records it.
async fn install(cluster: &TestCluster, namespace: &str, method: &str, objects: &[Value]) {
    cluster.apply(&[object("v1", "Namespace", namespace, json!({}))]).await;
    let (hooks, own): (Vec<_>, Vec<_>) =
        objects.iter().cloned().partition(|it| it["metadata"]["annotations"]["helm.sh/hook"].is_string());
    let marked = own.iter().cloned().map(|mut object| {
        object["metadata"]["labels"]["app.kubernetes.io/managed-by"] = "Helm".into();
        object["metadata"]["annotations"]["meta.helm.sh/release-name"] = "shop".into();
        object["metadata"]["annotations"]["meta.helm.sh/release-namespace"] = namespace.into();
        object
    });
    for object in marked.chain(hooks) {
        let resource = match object["kind"].as_str().unwrap() {
            "Deployment" => "deployments.apps",
            "Job" => "jobs.batch",
            _ => "configmaps",
        };
        let name = object["metadata"]["name"].as_str().unwrap().into();
        let target = Some(Target {
            resource: resource.into(),
            namespace: namespace.into(),
            name,
            ..Default::default()
        });
        let options = Some(WriteOptions { field_manager: "helm".into(), ..Default::default() });
        let (json, r#type) = (object.to_string(), patch_request::Type::Apply.into());
        match method {
            "ssa" => cluster.admin.patch(PatchRequest { target, r#type, json, force: false, options }).await,
            _ => cluster.admin.create(CreateRequest { target, json, options }).await,
        }
        .unwrap();
    }
    let mut record = GzEncoder::new(Vec::new(), Compression::fast());
    write!(record, "{}", json!({"manifest": rendered(&own), "apply_method": method})).unwrap();
    let labels = json!({"owner": "helm", "name": "shop", "version": "1", "status": "deployed"});
    let secret = json!({
        "metadata": {"namespace": namespace, "labels": labels},
        "stringData": {"release": BASE64_STANDARD.encode(record.finish().unwrap())},
    });
    cluster.apply(&[object("v1", "Secret", "sh.helm.release.v1.shop.v1", secret)]).await;
    sleep(Duration::from_secs(5)).await;
}

#[tokio::test(start_paused = true)]
async fn an_upgrade_runs_its_hooks_and_deletes_what_the_chart_has_dropped() {
    for (method, flags) in [("ssa", ""), ("csa", "--field-manager helm"), ("", "-n web")] {
        let cluster = TestCluster::start(1, 0).await;
        let kept = with(
            config_map("kept", json!({})),
            "metadata.annotations",
            json!({"helm.sh/resource-policy": "keep"}),
        );
        let (same, migrate) =
            (config_map("same", json!({"a": "b"})), hook("pre-install, pre-upgrade", "migrate"));
        let old = [same.clone(), kept, web(), workload("Deployment", "old", 1, 1), migrate.clone()];
        install(&cluster, "web", method, &old).await;

        let new =
            [same, workload("Deployment", "web", 2, 1), with(migrate, IMAGE, "app:2"), hook("test", "probe")];
        expect![[r#"
            Upgrading the Helm release shop in web, from revision 1.

            job.batch/migrate created, as a pre-upgrade hook
            configmap/same unchanged
            deployment.apps/web configured
                - spec.minReadySeconds: 1
                ~ spec.replicas: 1 -> 2
            deployment.apps/old deleted

            deployment.apps/old: 1 pod deleted
                1 removed from node-0
            deployment.apps/web: 1 pod created; ready 1/1 -> 2/2
                1 placed on node-0
            job.batch/migrate: 1 pod created
                1 placed on node-0

            Healthy.
        "#]]
        .assert_eq(&cluster.output_of_file(&rendered(&new), flags).await);
    }
}

#[tokio::test(start_paused = true)]
async fn a_field_that_another_client_has_changed_is_a_conflict_only_server_side() {
    for (method, expected) in [("ssa", r#"conflict with "other""#), ("csa", "~ spec.replicas: 3 -> 1")] {
        let cluster = TestCluster::start(1, 0).await;
        install(&cluster, "default", method, &[web()]).await;
        let resource = "deployments.apps".into();
        let target =
            Some(Target { resource, namespace: "default".into(), name: "web".into(), ..Default::default() });
        let options = Some(WriteOptions { field_manager: "other".into(), ..Default::default() });
        let json = json!({"spec": {"replicas": 3}}).to_string();
        cluster.admin.patch(PatchRequest { target, json, options, ..Default::default() }).await.unwrap();
        assert_contains(&cluster.output_of_file(&rendered(&[web()]), "").await, &[expected]);
    }
}

#[tokio::test(start_paused = true)]
async fn an_upgrade_fails_where_helm_would() {
    let cluster = TestCluster::start(1, 0).await;
    let needy = using(web(), "configMapKeyRef", "settings", "a");
    install(&cluster, "default", "ssa", &[config_map("settings", json!({"a": "b"})), needy.clone()]).await;
    cluster.apply(&[config_map("foreign", json!({}))]).await;
    let output = async |objects: &[Value]| cluster.output_of_file(&rendered(objects), "").await;

    let stranded =
        ["configmap/settings deleted", "no new pod could start: ConfigMap settings does not exist"];
    assert_contains(&output(&[needy]).await, &stranded);
    assert_contains(
        &output(&[web(), config_map("foreign", json!({}))]).await,
        &["is no part of the release shop"],
    );
    let early = using(hook("pre-upgrade", "migrate"), "configMapKeyRef", "new", "a");
    let too_late = output(&[config_map("new", json!({"a": "b"})), web(), early]).await;
    assert_contains(&too_late, &["1 cannot start: ConfigMap new does not exist", "Not healthy"]);
    assert!(!too_late.contains("configmap/new created"), "{too_late}");
}

#[tokio::test(start_paused = true)]
async fn only_a_rendering_of_one_installed_release_is_taken_for_an_upgrade() {
    let cluster = TestCluster::start(1, 0).await;
    let scaled = [with(web(), "spec.replicas", 2)];
    assert!(cluster.output_of_file(&rendered(&scaled), "").await.starts_with("deployment.apps/web created"));
    for namespace in ["a", "b"] {
        install(&cluster, namespace, "ssa", &[web()]).await;
    }
    assert_contains(
        &cluster.output_of_file(&rendered(&scaled), "").await,
        &["in a and b: choose with --namespace"],
    );
    assert_contains(&cluster.output_of_file(&rendered(&scaled), "-n default").await, &["web created"]);
    assert_contains(&cluster.output(&scaled, "-n b").await, &[r#"conflict with "helm""#]);
    assert_contains(
        &cluster.output(&scaled, "-n b --field-manager helm").await,
        &["release shop in b", "Healthy."],
    );
}

#[tokio::test(start_paused = true)]
async fn without_its_record_a_release_is_planned_from_its_objects() {
    for method in ["ssa", "csa"] {
        let cluster = TestCluster::start(1, 0).await;
        install(&cluster, "default", method, &[web()]).await;
        let record = ObjectKey::new("default", "sh.helm.release.v1.shop.v1");
        let target = Some(Target::new(Secret::resource(), &record));
        cluster.admin.delete(DeleteRequest { target, ..Default::default() }).await.unwrap();
        let output = cluster.output_of_file(&rendered(&[with(web(), "spec.replicas", 2)]), "").await;
        assert_contains(
            &output,
            &["Its record cannot be read", "configured\n    ~ spec.replicas: 1 -> 2\n\n", "Healthy."],
        );
    }
}

#[tokio::test(start_paused = true)]
async fn an_install_runs_no_tests_and_no_hooks_of_other_events() {
    let cluster = TestCluster::start(1, 0).await;
    let hooks = [("test", "probe"), ("pre-delete, pre-upgrade", "farewell"), ("post-install", "seed")];
    let chart = [&[web()][..], &hooks.map(|(events, name)| hook(events, name))].concat();
    let output = cluster.output_of_file(&rendered(&chart), "").await;
    assert_contains(&output, &["web created", "seed created", "Leaves out 2 Helm hooks", "Healthy."]);
    assert!(!output.contains("probe") && !output.contains("farewell"), "{output}");
    // Without Helm's comments, these are plain manifests, all of which `apply` writes.
    assert_contains(&cluster.output(&chart, "").await, &["probe created", "farewell created"]);
}
