mod cluster;
mod helm;
mod random;

use std::time::Duration;

use expect_test::expect;
use flyball_api::{
    Kind, ObjectKey,
    kinds::Deployment,
    proto::{CreateRequest, Target, WriteOptions},
    volumes::FOLDER_MISSING,
};
use flyball_memory_cluster::Identity;
use serde_json::{Value, json};
use tokio::time::sleep;

use self::cluster::{IMAGE, TestCluster, budget, object, pod_spec, quota, urgent_class, with, workload};

#[track_caller]
fn assert_contains(output: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(output.contains(phrase), "expected {phrase:?} in:\n{output}");
    }
}

fn config_map(name: &str, data: Value) -> Value {
    object("v1", "ConfigMap", name, json!({"data": data}))
}

fn secret(name: &str, value: &str) -> Value {
    object("v1", "Secret", name, json!({"stringData": {"password": value}}))
}

fn using(app: Value, reference: &str, name: &str, key: &str) -> Value {
    let variable = json!({"name": "A", "valueFrom": {reference: {"name": name, "key": key}}});
    with(app, "spec.template.spec.containers.0.env", json!([variable]))
}

#[tokio::test(start_paused = true)]
async fn a_rollout_is_followed_to_its_end_or_to_where_it_stops() {
    let (cluster, web) = (TestCluster::start(1, 0).await, workload("Deployment", "web", 2, 10));
    cluster.apply(std::slice::from_ref(&web)).await;
    let slow = with(with(with(web.clone(), IMAGE, "app:2"), "spec.replicas", 3), "spec.minReadySeconds", 400);
    expect![[r#"
        deployment.apps/web configured
            + spec.minReadySeconds: 400
            ~ spec.replicas: 2 -> 3
            ~ spec.template.spec.containers[main].image: app:1 -> app:2

        deployment.apps/web: 2 pods replaced, 1 created; ready 2/2 -> 3/3
            3 placed on node-0 (3)
            2 removed from node-0 (2)

        Healthy.
    "#]]
    .assert_eq(&cluster.output(&[slow], "").await);

    let output = cluster.output(&[workload("Deployment", "web", 2, 50)], "").await;
    assert_contains(
        &output,
        &["1 unschedulable: 0/1 nodes", "needs 50, at most 44 free", "2 still to replace"],
    );
    let output = cluster.output(&[quota(json!({"pods": 2})), with(web, IMAGE, "app:2")], "").await;
    assert_contains(&output, &["refused: pods", "exceeded quota: limits", "Not healthy: 2 problems."]);

    cluster.apply(&[quota(json!({"pods": 4}))]).await;
    let patient = with(workload("Deployment", "web", 6, 10), "spec.minReadySeconds", 400);
    assert_contains(&cluster.output(&[patient], "").await, &["ready 2/2 -> 4/6", "    refused: pods"]);
}

#[tokio::test(start_paused = true)]
async fn pods_that_name_their_node_must_fit_there() {
    let cluster = TestCluster::start(2, 0).await;
    let pinned =
        |replicas| with(workload("Deployment", "web", replicas, 30), "spec.template.spec.nodeName", "node-0");
    let output = cluster.output(&[pinned(3)], "").await;
    assert_contains(
        &output,
        &["ready 2/3", "cannot start: node node-0 refuses it", "requested: 30, used: 60"],
    );

    cluster.apply(&[pinned(2)]).await;
    let renewed = with(pinned(2), IMAGE, "app:2");
    assert_contains(
        &cluster.output(std::slice::from_ref(&renewed), "").await,
        &["refuses it", "Not healthy"],
    );
    let making_room = with(renewed, "spec.strategy.rollingUpdate.maxUnavailable", 1);
    assert_contains(&cluster.output(&[making_room], "").await, &["2 pods replaced; ready 2/2", "Healthy."]);
}

#[tokio::test(start_paused = true)]
async fn refusals_come_when_they_would_for_apply() {
    let (cluster, web) = (TestCluster::start(1, 0).await, workload("Deployment", "web", 1, 1));
    cluster.apply(&[web.clone(), quota(json!({"count/deployments.apps": 1}))]).await;
    let relabelled = with(web, "spec.template.metadata.labels.tier", "a");
    let reselected = with(relabelled, "spec.selector.matchLabels.tier", "a");
    let output = cluster.output(&[config_map("a", json!({})), reselected], "").await;
    assert_contains(
        &output,
        &["deployment.apps/web refused (file)", "immutable", "Nothing would be applied"],
    );

    let [second, third] = ["second", "third"].map(|name| workload("Deployment", name, 1, 1));
    let output = cluster.output(&[quota(json!({"count/deployments.apps": 2})), second, third], "").await;
    assert_contains(
        &output,
        &["second created", "second: 1 pod created", "third refused", "Not healthy: 1 problem.\n"],
    );
}

#[tokio::test(start_paused = true)]
async fn what_kubectl_applied_is_taken_over_and_nothing_else() {
    const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";
    let cluster = TestCluster::start(1, 0).await;
    for (name, manager) in [("web", "kubectl-client-side-apply"), ("api", "helm")] {
        let mut app = with(workload("Deployment", name, 1, 1), "spec.minReadySeconds", 1);
        if name == "web" {
            app["metadata"]["annotations"][LAST_APPLIED] = app.to_string().into();
        }
        let target = Some(Target::new(Deployment::resource(), &ObjectKey::new("default", name)));
        let options = Some(WriteOptions { field_manager: manager.into(), ..Default::default() });
        cluster.admin.create(CreateRequest { target, json: app.to_string(), options }).await.unwrap();
    }
    sleep(Duration::from_secs(5)).await;
    let [web, api] = ["web", "api"].map(|name| [workload("Deployment", name, 2, 1)]);
    let changes = "configured\n    - spec.minReadySeconds: 1\n    ~ spec.replicas: 1 -> 2\n\n";
    assert_contains(&cluster.output(&web, "").await, &[changes, "1 pod created; ready 1/1 -> 2/2"]);
    assert_contains(&cluster.output(&web, "--field-manager other").await, &["refused", "--force-conflicts"]);
    assert_contains(&cluster.output(&api, "").await, &["refused", r#"conflict with "helm""#]);
    assert_contains(&cluster.output(&api, "--force-conflicts").await, &["1 pod created"]);

    cluster.apply(&web).await;
    let applied = cluster.all::<Deployment>().await.pop().unwrap();
    assert!(applied.metadata.annotation(LAST_APPLIED).unwrap().contains(r#""replicas":2"#));
}

#[tokio::test(start_paused = true)]
async fn an_object_that_comes_twice_is_changed_by_its_second_manifest() {
    let cluster = TestCluster::start(1, 0).await;
    let output = cluster.output(&[1, 2].map(|replicas| workload("Deployment", "web", replicas, 1)), "").await;
    assert_contains(
        &output,
        &["web created", "web configured\n    ~ spec.replicas: 1 -> 2", "2 pods created"],
    );
}

#[tokio::test(start_paused = true)]
async fn the_work_of_another_scheduler_is_said_to_be_assumed() {
    let cluster = TestCluster::start(1, 0).await;
    let web = with(workload("Deployment", "web", 2, 1), "spec.template.spec.schedulerName", "other");
    assert_contains(&cluster.output(&[web], "").await, &["2 taken to find a node", "\nHealthy."]);
}

#[tokio::test(start_paused = true)]
async fn preemption_names_its_victims() {
    let cluster = TestCluster::start(1, 0).await;
    cluster.apply(&[urgent_class(), workload("Deployment", "web", 2, 30)]).await;
    let db = with(workload("StatefulSet", "db", 1, 30), "spec.template.spec.priorityClassName", "urgent");
    let output = cluster.output(&[db], "").await;
    assert_contains(
        &output,
        &["ready 2/2 -> 1/2", "1 preempted by statefulset.apps/db on node-0", "1 unschedulable"],
    );
}

#[tokio::test(start_paused = true)]
async fn a_drain_moves_what_it_can() {
    let cluster = TestCluster::start(2, 0).await;
    let bare = object("v1", "Pod", "bare", json!({"spec": with(pod_spec(1), "nodeName", "node-0")}));
    let on_first = |app| {
        let term = json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["node-0"]}]});
        let path = "spec.template.spec.affinity.nodeAffinity.preferredDuringSchedulingIgnoredDuringExecution";
        with(app, path, json!([{"weight": 100, "preference": term}]))
    };
    let apps =
        [("StatefulSet", "db", 1), ("Deployment", "web", 2), ("Job", "slow", 1), ("DaemonSet", "agent", 0)];
    cluster.apply(&apps.map(|(kind, name, replicas)| on_first(workload(kind, name, replicas, 1)))).await;
    cluster.apply(&[bare, budget("db", 1), budget("web", 1)]).await;
    expect![[r#"
        node/node-0 drained

        deployment.apps/web: 2 pods replaced; ready 2/2
            2 placed on node-1 (2)
            2 evicted from node-0 (2)
        job.batch/slow: 1 pod replaced
            1 placed on node-1
            1 evicted from node-0
        pod/bare: 1 pod deleted
            1 evicted from node-0
            lost: it has no controller to replace it
        statefulset.apps/db: no pod changes; ready 1/1
            db-0 cannot be evicted: The disruption budget db needs 1 healthy pods and has 1 currently

        Not healthy: 2 problems.
    "#]]
    .assert_eq(&cluster.output(&[], "--drain node-0").await);
    assert_eq!(cluster.plan(&[], "--drain node/node-0 --drain node-0").await.unwrap().drained, ["node-0"]);
    let unknown = cluster.plan(&[], "--drain node-9").await.err().unwrap();
    assert_eq!(unknown.to_string(), r#"nodes "node-9" not found"#);
}

#[tokio::test(start_paused = true)]
async fn existing_problems_count_only_in_what_the_manifests_name() {
    let cluster = TestCluster::start(3, 0).await;
    let doomed = with(workload("Job", "slow", 1, 1), "spec.activeDeadlineSeconds", 200);
    let job = json!({"spec": workload("Job", "tick", 1, 1)["spec"]});
    let cron =
        object("batch/v1", "CronJob", "tick", json!({"spec": {"schedule": "@hourly", "jobTemplate": job}}));
    let (crash, huge) = (workload("Deployment", "crash", 1, 1), workload("Deployment", "huge", 1, 99));
    let troubled = [doomed, cron, crash, huge, workload("Deployment", "spread", 3, 1)];
    cluster.apply(&troubled).await;
    cluster.agents[2].abort();
    sleep(Duration::from_secs(70)).await;

    let output = cluster.output(&troubled, "").await;
    assert_contains(
        &output,
        &[
            "crash: no pod changes; ready 0/1\n    stalled",
            "huge: no pod changes; ready 0/1\n    1 unschedulable",
        ],
    );
    assert_contains(&cluster.output(&troubled[..2], "").await, &["Healthy. No pod would change."]);
    let patient = with(workload("StatefulSet", "db", 3, 1), "spec.minReadySeconds", 3600);
    let report = cluster.plan(&[patient], "").await.unwrap();
    let affected: Vec<_> =
        report.workloads.iter().map(|it| (it.id.name.as_str(), it.created.len())).collect();
    assert_eq!((affected, report.healthy), (vec![("db", 3)], true));

    let output = cluster.output(&[workload("Deployment", "crash", 2, 1)], "").await;
    assert_contains(&output, &["ready 0/1 -> 1/2", "stalled: pods that are not ready now stay so"]);
    assert_contains(
        &cluster.output(&[], "--drain node-2").await,
        &["left terminating: node node-2 is not ready"],
    );
}

#[tokio::test(start_paused = true)]
async fn a_new_pod_needs_what_it_names() {
    let (cluster, web) = (TestCluster::start(1, 0).await, workload("Deployment", "web", 1, 1));
    cluster.apply(&[config_map("settings", json!({"colour": "red"})), secret("login", "hunter2")]).await;
    let claim = json!([{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]);
    for (app, expected) in [
        (using(web.clone(), "configMapKeyRef", "settings", "colour"), "\nHealthy."),
        (using(web.clone(), "secretKeyRef", "login", "password"), "\nHealthy."),
        (
            using(web.clone(), "configMapKeyRef", "other", "a"),
            "1 cannot start: ConfigMap other does not exist",
        ),
        (using(web.clone(), "secretKeyRef", "other", "a"), "1 cannot start: Secret other does not exist"),
        (using(web.clone(), "secretKeyRef", "login", "user"), "1 cannot start: Secret login has no key user"),
        (with(web.clone(), "spec.template.spec.volumes", claim), r#""data" not found"#),
    ] {
        assert_contains(&cluster.output(&[app], "").await, &[expected]);
    }
    let late = [using(web, "configMapKeyRef", "late", "a"), config_map("late", json!({"a": ""}))];
    assert_contains(&cluster.output(&late, "").await, &["\nHealthy."]);

    let report = cluster.plan(&[secret("login", "correct-horse")], "").await.unwrap();
    let changes = json!([{"path": "data.password", "before": "(hidden)", "after": "(hidden)"}]);
    assert_eq!(json!(report)["objects"][0]["changes"], changes);
}

#[tokio::test(start_paused = true)]
async fn a_pod_waits_only_for_the_volumes_that_are_used() {
    let cluster = TestCluster::start(1, 0).await;
    let claim = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    let late = object("v1", "PersistentVolumeClaim", "late", json!({"spec": claim}));
    cluster.apply(&[config_map("settings", json!({"a": "b"})), late]).await;
    let item = json!([{"key": "absent", "path": "a"}]);
    let [absent_claim, late_claim] =
        ["absent", "late"].map(|it| json!({"persistentVolumeClaim": {"claimName": it}}));
    let cases = [
        // The volume, whether it is mounted, whether the pod names its node, and whether it starts.
        (json!({"configMap": {"name": "absent"}}), false, false, true),
        (json!({"configMap": {"name": "settings", "items": item}}), false, false, true),
        (json!({"configMap": {"name": "absent"}}), true, false, false),
        (json!({"configMap": {"name": "settings", "items": item}}), true, false, false),
        (json!({"configMap": {"name": "settings", "items": item, "optional": true}}), true, false, true),
        (absent_claim.clone(), false, false, false),
        (absent_claim.clone(), false, true, true),
        (absent_claim, true, true, false),
        (late_claim, true, true, false),
    ];
    for (number, (volume, is_mounted, is_pinned, starts)) in cases.into_iter().enumerate() {
        let mut spec = with(pod_spec(1), "volumes", json!([with(volume, "name", "v")]));
        spec["imagePullSecrets"] = json!([{"name": "absent"}]);
        if is_mounted {
            spec["containers"][0]["volumeMounts"] = json!([{"name": "v", "mountPath": "/v"}]);
        }
        if is_pinned {
            spec["nodeName"] = "node-0".into();
        }
        let pod = [object("v1", "Pod", &format!("p{number}"), json!({"spec": spec}))];
        assert_eq!(cluster.plan(&pod, "").await.unwrap().healthy, starts, "{spec}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_change_that_leaves_a_running_workload_unable_to_start_a_pod_is_a_problem() {
    let cluster = TestCluster::start(1, 0).await;
    let web = using(workload("Deployment", "web", 1, 1), "configMapKeyRef", "settings", "colour");
    cluster.apply(&[config_map("settings", json!({"colour": "red"})), web.clone()]).await;
    let renamed = [config_map("settings", json!({"color": "red"}))];
    let problem =
        "web: no pod changes; ready 1/1\n    no new pod could start: ConfigMap settings has no key colour";
    assert_contains(&cluster.output(&renamed, "").await, &[problem, "Not healthy"]);

    cluster.apply(&renamed).await;
    assert_contains(
        &cluster.output(&[config_map("other", json!({}))], "").await,
        &["Healthy. No pod would change."],
    );
    assert_contains(&cluster.output(&[web], "").await, &[problem]);
}

#[tokio::test(start_paused = true)]
async fn pod_security_leaves_the_pods_that_exist_and_refuses_the_next() {
    let (cluster, web) = (TestCluster::start(1, 0).await, workload("Deployment", "web", 1, 1));
    cluster.apply(std::slice::from_ref(&web)).await;
    let labels = json!({"pod-security.kubernetes.io/enforce": "restricted"});
    let strict = [object("v1", "Namespace", "default", json!({"metadata": {"labels": labels}}))];
    let refusal = r#"violates PodSecurity "restricted:latest""#;
    assert_contains(
        &cluster.output(&strict, "").await,
        &["ready 1/1", &format!("no new pod could start: {refusal}")],
    );

    cluster.apply(&strict).await;
    assert_contains(
        &cluster.output(&[with(web, "spec.replicas", 2)], "").await,
        &["ready 1/1 -> 1/2", "refused: pods", refusal],
    );
}

#[tokio::test(start_paused = true)]
async fn claims_get_volumes_from_any_provisioner() {
    let cluster = TestCluster::start(1, 0).await;
    cluster
        .apply(&[object(
            "storage.k8s.io/v1",
            "StorageClass",
            "far",
            json!({"provisioner": "example.com/far"}),
        )])
        .await;
    let with_claim = |class: &str| {
        let resources = json!({"requests": {"storage": "1Gi"}});
        let spec =
            json!({"storageClassName": class, "accessModes": ["ReadWriteOnce"], "resources": resources});
        let claims = json!([{"metadata": {"name": "data"}, "spec": spec}]);
        with(workload("StatefulSet", class, 2, 1), "spec.volumeClaimTemplates", claims)
    };
    let output = cluster.output(&["local", "far", "none"].map(with_claim), "").await;
    assert_contains(
        &output,
        &["local: 2 pods created; ready 2/2", "far: 2 pods created; ready 2/2", "1 problem"],
    );
}

#[tokio::test(start_paused = true)]
async fn a_pod_cannot_start_on_a_volume_whose_folder_is_missing() {
    let cluster = TestCluster::start(1, 0).await;
    let (modes, size) = (json!(["ReadWriteOnce"]), json!({"storage": "1Gi"}));
    let spec = json!({"accessModes": modes, "capacity": size, "hostPath": {"path": "/disk"}});
    let volume = object("v1", "PersistentVolume", "disk", json!({"spec": spec}));
    let spec = json!({"accessModes": modes, "resources": {"requests": size}, "storageClassName": ""});
    cluster
        .apply(&[volume.clone(), object("v1", "PersistentVolumeClaim", "data", json!({"spec": spec}))])
        .await;
    let spec =
        with(pod_spec(1), "volumes", json!([{"name": "v", "persistentVolumeClaim": {"claimName": "data"}}]));
    let spec = with(spec, "containers.0.volumeMounts", json!([{"name": "v", "mountPath": "/v"}]));
    let pod = [object("v1", "Pod", "user", json!({"spec": spec}))];
    assert_contains(&cluster.output(&pod, "").await, &["\nHealthy."]);

    cluster.apply(&[with(volume, "metadata.annotations", json!({FOLDER_MISSING: "gone"}))]).await;
    assert_contains(
        &cluster.output(&pod, "").await,
        &["cannot start: the folder of PersistentVolumeClaim data is missing"],
    );
}

#[tokio::test(start_paused = true)]
async fn a_change_of_configuration_restarts_those_that_ask_for_it() {
    let cluster = TestCluster::start(1, 0).await;
    let asking = |name, reference, source, key| {
        let app = using(workload("Deployment", name, 1, 1), reference, source, key);
        with(app, "metadata.annotations", json!({"flyball/restart-on-config-change": "true"}))
    };
    let (web, api) =
        (asking("web", "configMapKeyRef", "map", "a"), asking("api", "secretKeyRef", "login", "password"));
    let all = [config_map("map", json!({"a": "1"})), secret("login", "one"), web, api];
    cluster.apply(&all).await;
    assert_contains(&cluster.output(&all, "").await, &["No pod would change"]);
    for (change, restarted) in
        [(config_map("map", json!({"a": "2"})), "web"), (secret("login", "two"), "api")]
    {
        let report = cluster.plan(&[change], "").await.unwrap();
        let affected: Vec<_> =
            report.workloads.iter().map(|it| (it.id.name.as_str(), it.deleted.len())).collect();
        assert_eq!(affected, [(restarted, 1)]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_user_is_told_what_they_may_not_see_or_do() {
    let mut cluster = TestCluster::start(1, 0).await;
    let inside = |namespace: &str, object| with(object, "metadata.namespace", namespace);
    let web = with(workload("Deployment", "web", 1, 1), "spec.template.spec.priorityClassName", "urgent");
    let edit = json!({"roleRef": {"kind": "ClusterRole", "name": "edit"}, "subjects": [{"kind": "User", "name": "ada"}]});
    let edit = object("rbac.authorization.k8s.io/v1", "RoleBinding", "ada", edit);
    let shop = object("v1", "Namespace", "shop", json!({}));
    cluster.apply(&[shop, urgent_class(), web.clone(), inside("shop", edit.clone()), edit]).await;
    cluster.user = cluster.server.client(Identity::new("ada", &[]));

    let output = cluster.output(&[with(web.clone(), IMAGE, "app:2"), inside("shop", web.clone())], "").await;
    assert_contains(
        &output,
        &[
            "web: 1 pod replaced; ready 1/1",
            "web in shop: 1 pod created; ready 1/1",
            "You may not watch pods of other namespaces, so",
            "so every pod is taken to find a node",
            "\nHealthy.",
        ],
    );
    let output = cluster.output(&[web, quota(json!({"pods": 9}))], "").await;
    assert_contains(&output, &["resourcequota/limits refused", r#"User "ada" cannot patch"#]);
    for (objects, flags) in [(vec![workload("DaemonSet", "agent", 0, 1)], ""), (Vec::new(), "--drain node-0")]
    {
        assert_contains(
            &cluster.plan(&objects, flags).await.err().unwrap().to_string(),
            &["needs the right", "nodes"],
        );
    }
}

/// The copy's runtime has no I/O, so a call from there would fail the write.
#[tokio::test(start_paused = true)]
async fn the_copy_calls_no_webhook() {
    let cluster = TestCluster::start(1, 0).await;
    let client_config = json!({"service": {"namespace": "default", "name": "absent"}});
    let rules =
        json!([{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["*"], "resources": ["pods"]}]);
    let hook = json!({"name": "pods.example.com", "admissionReviewVersions": ["v1"], "sideEffects": "None",
        "clientConfig": client_config, "rules": rules});
    let hooks = |name| {
        object(
            "admissionregistration.k8s.io/v1",
            "ValidatingWebhookConfiguration",
            name,
            json!({"webhooks": [hook]}),
        )
    };
    cluster.apply(&[hooks("old")]).await;
    let schema = json!({"openAPIV3Schema": {"type": "object", "properties": {"hue": {"type": "integer"}}}});
    let version = |name| json!({"name": name, "served": true, "storage": name == "v1", "schema": schema});
    let conversion = json!({"strategy": "Webhook", "webhook": {"conversionReviewVersions": ["v1"], "clientConfig": client_config}});
    let spec = json!({"group": "example.com", "scope": "Namespaced", "names": {"kind": "Colour", "plural": "colours"},
        "versions": [version("v1"), version("v2")], "conversion": conversion});
    let objects = [
        object(
            "apiextensions.k8s.io/v1",
            "CustomResourceDefinition",
            "colours.example.com",
            json!({"spec": spec}),
        ),
        object("example.com/v2", "Colour", "red", json!({"hue": 0})),
        object("example.com/v2", "Colour", "odd", json!({"hue": "none"})),
        hooks("new"),
        workload("Deployment", "web", 1, 1),
    ];
    let output = cluster.output(&objects, "").await;
    assert_contains(
        &output,
        &["red created", "odd refused", "new created", "1 pod created; ready 1/1", "1 problem"],
    );
}
