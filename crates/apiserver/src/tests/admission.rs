use flyball_api::ErrorCause;

use super::*;
use crate::json::items;

async fn admitted(cluster: &Cluster, spec: Value) -> Outcome {
    let dry = cluster.using(|options| options.dry_run = true);
    Ok(dry.create("pods one", pod(spec)).await?["spec"].take())
}

#[tokio::test(start_paused = true)]
async fn a_namespace_takes_objects_only_while_it_is_active() {
    let cluster = Cluster::start().await;
    assert_eq!(refusal(cluster.create("pods team/a", pod(json!({}))).await), ErrorReason::NotFound);
    cluster.create("namespaces team", json!({})).await.unwrap();
    cluster.create("pods team/a", pod(json!({}))).await.expect("the default account need not exist yet");
    assert_eq!(cluster.delete("namespaces team").await.unwrap()["status"]["phase"], "Terminating");
    assert_eq!(refusal(cluster.create("pods team/b", pod(json!({}))).await), ErrorReason::Forbidden);
    cluster.patch("pods team/a", json!({"metadata": {"labels": {"still": "writable"}}})).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_pod_gets_its_accounts_token_and_pull_secrets() {
    let cluster = Cluster::start().await;
    let spec = admitted(&cluster, json!({})).await.unwrap();
    assert_eq!(spec["containers"][0]["volumeMounts"][0]["name"], spec["volumes"][0]["name"]);
    assert_eq!(spec["volumes"][0]["projected"]["sources"][0]["serviceAccountToken"]["path"], "token");

    assert_eq!(
        refusal(admitted(&cluster, json!({"serviceAccountName": "robot"})).await),
        ErrorReason::Forbidden
    );
    let account = json!({"automountServiceAccountToken": false, "imagePullSecrets": [{"name": "registry"}]});
    cluster.create("serviceaccounts robot", account).await.unwrap();
    let spec = admitted(&cluster, json!({"serviceAccountName": "robot"})).await.unwrap();
    assert!(spec["volumes"].is_null() && spec["imagePullSecrets"][0]["name"] == "registry");
    let insistent = json!({"serviceAccountName": "robot", "automountServiceAccountToken": true});
    assert!(admitted(&cluster, insistent).await.unwrap()["volumes"].is_array());
}

#[tokio::test(start_paused = true)]
async fn default_tolerations_yield_to_a_pods_own() {
    let cluster = Cluster::start().await;
    for (own, count) in [
        (json!([]), 2),
        (json!([{"operator": "Exists"}]), 1),
        (json!([{"operator": "Exists", "effect": "NoSchedule"}]), 3),
        (json!([{"operator": "Exists", "key": "node.kubernetes.io/unreachable"}]), 2),
    ] {
        let spec = admitted(&cluster, json!({"tolerations": own})).await.unwrap();
        assert_eq!(items(&spec["tolerations"]).len(), count, "{own}");
    }
}

#[tokio::test(start_paused = true)]
async fn priority_comes_from_a_class() {
    let cluster = Cluster::start().await;
    assert_eq!(admitted(&cluster, json!({})).await.unwrap()["priority"], 0);
    let class = json!({"value": 7, "globalDefault": true, "preemptionPolicy": "Never"});
    cluster.create("priorityclasses.scheduling.k8s.io usual", class.clone()).await.unwrap();
    let second = cluster.create("priorityclasses.scheduling.k8s.io second", class).await;
    assert_eq!(refusal(second), ErrorReason::Forbidden);
    let spec = admitted(&cluster, json!({})).await.unwrap();
    assert!(
        spec["priority"] == 7 && spec["priorityClassName"] == "usual" && spec["preemptionPolicy"] == "Never"
    );
    for wrong in [json!({"priority": 8}), json!({"priorityClassName": "absent"})] {
        assert_eq!(refusal(admitted(&cluster, wrong).await), ErrorReason::Forbidden);
    }
}

#[tokio::test(start_paused = true)]
async fn a_runtime_class_adds_overhead_and_placement() {
    let cluster = Cluster::start().await;
    let scheduling =
        json!({"nodeSelector": {"vm": "yes"}, "tolerations": [{"key": "vm", "operator": "Exists"}]});
    let class = json!({"handler": "vm", "overhead": {"podFixed": {"cpu": "100m"}}, "scheduling": scheduling});
    cluster.create("runtimeclasses.node.k8s.io vm", class).await.unwrap();
    let spec = admitted(&cluster, json!({"runtimeClassName": "vm"})).await.unwrap();
    assert!(spec["overhead"]["cpu"] == "100m" && spec["nodeSelector"]["vm"] == "yes");
    assert_eq!(spec["tolerations"][2]["key"], "vm");
    for wrong in [
        json!({"runtimeClassName": "absent"}),
        json!({"runtimeClassName": "vm", "nodeSelector": {"vm": "no"}}),
        json!({"overhead": {"cpu": "1"}}),
    ] {
        assert_eq!(refusal(admitted(&cluster, wrong).await), ErrorReason::Forbidden);
    }
}

#[tokio::test(start_paused = true)]
async fn limit_ranges_fill_in_and_bound() {
    let cluster = Cluster::start().await;
    let limits = json!([
        {
            "type": "Container", "min": {"cpu": "100m"}, "max": {"cpu": "2"}, "maxLimitRequestRatio": {"cpu": "4"},
            "default": {"cpu": "1"}, "defaultRequest": {"cpu": "250m"},
        },
        {"type": "Pod", "max": {"cpu": "3"}},
        {"type": "PersistentVolumeClaim", "max": {"storage": "1Mi"}},
    ]);
    cluster.create("limitranges bounds", json!({"spec": {"limits": limits}})).await.unwrap();
    let filled = admitted(&cluster, json!({})).await.unwrap();
    assert_eq!(
        filled["containers"][0]["resources"],
        json!({"limits": {"cpu": "1"}, "requests": {"cpu": "250m"}})
    );
    for (resources, complaint) in [
        (json!({"requests": {"cpu": "50m"}}), "minimum cpu usage per Container is 100m, but request is 50m"),
        (json!({"limits": {"cpu": "3"}}), "maximum cpu usage per Container is 2"),
        (json!({"requests": {"cpu": "200m"}}), "cpu max limit to request ratio per Container is 4"),
        (json!({"limits": {"cpu": "2"}}), "maximum cpu usage per Pod is 3"),
    ] {
        let containers =
            ["a", "b"].map(|name| json!({"name": name, "image": "app:1", "resources": resources}));
        let refused = admitted(&cluster, json!({"containers": containers})).await.unwrap_err();
        assert!(refused.reason == ErrorReason::Forbidden && refused.message.contains(complaint), "{refused}");
    }
    let claim = cluster.create("persistentvolumeclaims big", kinds::sample("persistentvolumeclaims")).await;
    assert_eq!(refusal(claim), ErrorReason::Forbidden);
}

#[tokio::test(start_paused = true)]
async fn the_newest_default_class_goes_to_those_that_name_none() {
    let cluster = Cluster::start().await;
    for (classes, mark, users, field) in [
        ("storageclasses.storage.k8s.io", "storageclass", "persistentvolumeclaims", "storageClassName"),
        (
            "ingressclasses.networking.k8s.io",
            "ingressclass",
            "ingresses.networking.k8s.io",
            "ingressClassName",
        ),
    ] {
        for (name, is_default) in [("older", "true"), ("the-newer", "true"), ("plain", "false")] {
            let mut class = kinds::sample(classes);
            class["metadata"]["annotations"] =
                json!({format!("{mark}.kubernetes.io/is-default-class"): is_default});
            cluster.create(&format!("{classes} {name}"), class).await.unwrap();
            pass(1).await;
        }
        let mut object = kinds::sample(users);
        assert_eq!(
            cluster.create(&format!("{users} a"), object.clone()).await.unwrap()["spec"][field],
            "the-newer"
        );
        object["spec"][field] = "own".into();
        assert_eq!(cluster.create(&format!("{users} b"), object).await.unwrap()["spec"][field], "own");
    }
}

#[tokio::test(start_paused = true)]
async fn storage_is_protected_and_grows_only_where_its_class_allows() {
    let cluster = Cluster::start().await;
    let volume = cluster.create("persistentvolumes one", kinds::sample("persistentvolumes")).await.unwrap();
    assert_eq!(volume["metadata"]["finalizers"], json!(["kubernetes.io/pv-protection"]));
    let (path, mut claim) = ("persistentvolumeclaims one", kinds::sample("persistentvolumeclaims"));
    claim["spec"]["storageClassName"] = "elastic".into();
    let claim = cluster.create(path, claim).await.unwrap();
    assert_eq!(claim["metadata"]["finalizers"], json!(["kubernetes.io/pvc-protection"]));

    cluster.patch(&format!("{path} status"), json!({"status": {"phase": "Bound"}})).await.unwrap();
    let grow = || cluster.patch(path, json!({"spec": {"resources": {"requests": {"storage": "2Gi"}}}}));
    assert_eq!(refusal(grow().await), ErrorReason::Forbidden);
    let class = json!({"provisioner": "example.com/a", "allowVolumeExpansion": true});
    cluster.create("storageclasses.storage.k8s.io elastic", class).await.unwrap();
    grow().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn only_a_node_that_is_not_ready_is_tainted() {
    let cluster = Cluster::start().await;
    for (name, ready, taints) in [("a", "True", 0), ("b", "False", 1), ("c", "Unknown", 1)] {
        let node = json!({"status": {"conditions": [{"type": "Ready", "status": ready}]}});
        let node = cluster.create(&format!("nodes {name}"), node).await.unwrap();
        assert_eq!(items(&node["spec"]["taints"]).len(), taints);
    }
}

#[tokio::test(start_paused = true)]
async fn a_volume_notes_when_its_phase_changed() {
    let cluster = Cluster::start().await;
    cluster.create("persistentvolumes one", kinds::sample("persistentvolumes")).await.unwrap();
    let stated = "2020-01-01T00:00:00Z";
    for (status, since) in [
        (json!({"message": "waiting"}), "2030-01-01T00:00:00Z"),
        (json!({"phase": "Available"}), "2030-01-01T00:02:00Z"),
        (json!({"phase": "Bound", "lastPhaseTransitionTime": stated}), stated),
    ] {
        pass(60).await;
        let volume = cluster.patch("persistentvolumes one status", json!({"status": status})).await.unwrap();
        assert_eq!(volume["status"]["lastPhaseTransitionTime"], since);
    }
}

#[tokio::test(start_paused = true)]
async fn an_account_that_enforces_mountable_secrets_lets_its_pods_use_no_others() {
    let cluster = Cluster::start().await;
    let lists = json!({"secrets": [{"name": "own"}], "imagePullSecrets": [{"name": "registry"}]});
    cluster.create("serviceaccounts default", lists).await.unwrap();
    let container =
        |name: &str, field: &str, source: Value| json!([{"name": name, "image": "app:1", field: [source]}]);
    let uses = |name: &str| {
        let variable = json!({"name": "A", "valueFrom": {"secretKeyRef": {"name": name, "key": "a"}}});
        [
            json!({"volumes": [{"name": "a", "secret": {"secretName": name}}]}),
            json!({"volumes": [{"name": "a", "projected": {"sources": [{"secret": {"name": name}}]}}]}),
            json!({"containers": container("main", "env", variable)}),
            json!({"initContainers": container("first", "envFrom", json!({"secretRef": {"name": name}}))}),
        ]
    };
    for (flag, is_enforced) in [("false", false), ("true", true)] {
        let annotations = json!({"kubernetes.io/enforce-mountable-secrets": flag});
        cluster
            .patch("serviceaccounts default", json!({"metadata": {"annotations": annotations}}))
            .await
            .unwrap();
        for spec in uses("own") {
            admitted(&cluster, spec).await.unwrap();
        }
        for spec in uses("registry").into_iter().chain([json!({"imagePullSecrets": [{"name": "own"}]})]) {
            let reason = admitted(&cluster, spec.clone()).await.err().map(|error| error.reason);
            assert_eq!(reason, is_enforced.then_some(ErrorReason::Forbidden), "{spec}");
        }
    }
    cluster.create("pods one", pod(json!({}))).await.unwrap();
    for (name, reason) in [("other", Some(ErrorReason::Forbidden)), ("own", None)] {
        let debugger = container("debug", "envFrom", json!({"secretRef": {"name": name}}));
        let patched =
            cluster.patch("pods one ephemeralcontainers", json!({"spec": {"ephemeralContainers": debugger}}));
        assert_eq!(patched.await.err().map(|error| error.reason), reason);
    }
}

#[tokio::test(start_paused = true)]
async fn a_misspelt_pod_security_label_in_the_store_lets_nothing_in_and_can_be_corrected() {
    const ENFORCE: &str = "pod-security.kubernetes.io/enforce";
    let cluster = Cluster::start().await;
    let mut namespace = cluster.get("namespaces default").await.unwrap();
    namespace["metadata"]["labels"][ENFORCE] = "Baseline".into();
    let key = crate::layout::object(&crate::registry::NAMESPACES, &ObjectKey::cluster_wide("default"));
    let stored = Stored::encode(&namespace, "v1", cluster.api.now());
    cluster.store.commit(Transaction::new().put(key, stored)).await.unwrap();

    let refused = admitted(&cluster, json!({})).await.unwrap_err();
    assert!(refused.message.contains(r#"violates PodSecurity "restricted:latest""#), "{refused}");
    for labels in [json!({"team": "a"}), json!({ENFORCE: "baseline"})] {
        cluster.patch("namespaces default", json!({"metadata": {"labels": labels}})).await.unwrap();
    }
    admitted(&cluster, json!({})).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_cron_job_records_when_its_schedule_or_zone_was_last_changed() {
    const PATH: &str = "cronjobs.batch nightly";
    const SET: &str = flyball_api::kinds::CronJob::SCHEDULE_SET;
    let cluster = Cluster::start().await;
    let template = pod(json!({"restartPolicy": "Never"}));
    let manifest = json!({
        "metadata": {"annotations": {SET: "2999-01-01T00:00:00Z"}},
        "spec": {"schedule": "0 0 * * *", "jobTemplate": {"spec": {"template": {"spec": template["spec"]}}}},
    });
    let mut last = cluster.create(PATH, manifest).await.unwrap()["metadata"]["annotations"][SET].take();
    assert_eq!(last, Value::Null);
    for (edit, moves) in [
        (json!({"spec": {"suspend": true}}), false),
        (json!({"spec": {"schedule": "5 0 * * *"}}), true),
        (json!({"spec": {"suspend": false}, "metadata": {"annotations": null}}), false),
        (json!({"spec": {"timeZone": "Asia/Tokyo"}}), true),
        (json!({"spec": {"schedule": "0 0 * * *"}}), true),
    ] {
        pass(60).await;
        let expected = if moves { crate::json::time(cluster.api.now()) } else { last };
        last = cluster.patch(PATH, edit).await.unwrap()["metadata"]["annotations"][SET].take();
        assert_eq!(last, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_refusal_names_its_cause() {
    let cluster = Cluster::start().await;
    let level = json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "baseline"}}});
    cluster.patch("namespaces default", level).await.unwrap();
    let limits = json!([{"type": "Pod", "max": {"memory": "1Gi"}}]);
    cluster.create("limitranges bounds", json!({"spec": {"limits": limits}})).await.unwrap();
    cluster.create("resourcequotas team", json!({"spec": {"hard": {"limits.cpu": "1"}}})).await.unwrap();
    let limited = |limits: Value| json!({"containers": [{"name": "main", "image": "app:1", "resources": {"limits": limits}}]});
    let mut privileged = limited(json!({"memory": "1Gi"}));
    privileged["hostPID"] = true.into();
    for (spec, cause) in [
        (json!({"serviceAccountName": "absent"}), ErrorCause::ServiceAccountNotFound),
        (json!({"priorityClassName": "absent"}), ErrorCause::PriorityClassNotFound),
        (json!({"runtimeClassName": "absent"}), ErrorCause::RuntimeClassNotFound),
        (limited(json!({"memory": "2Gi"})), ErrorCause::LimitRange),
        (privileged, ErrorCause::PodSecurity),
        (limited(json!({"memory": "1Gi"})), ErrorCause::QuotaUnspecified),
        (limited(json!({"memory": "1Gi", "cpu": "2"})), ErrorCause::QuotaExceeded),
    ] {
        let refused = admitted(&cluster, spec).await.unwrap_err();
        assert_eq!(refused.cause, Some(cause), "{refused}");
    }
}
