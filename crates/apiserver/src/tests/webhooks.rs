//! These run on the real clock, against an HTTPS server on loopback.

use axum::{Router, body::Bytes, extract::Path, routing::post};
use base64::prelude::{BASE64_STANDARD, Engine};
use tokio::net::TcpListener;

use super::*;
use crate::json::items;
use crate::webhook::{MUTATING, VALIDATING};

/// Serves with one self-signed certificate, and answers by the path and the request.
struct Hooks {
    port: u16,
    bundle: String,
    asked: Arc<Mutex<Vec<(String, Value)>>>,
}

impl Hooks {
    async fn start(answer: fn(&str, &Value) -> Value) -> Self {
        let asked = Arc::<Mutex<Vec<_>>>::default();
        let log = asked.clone();
        let handle = move |Path(path): Path<String>, body: Bytes| {
            let request = serde_json::from_slice::<Value>(&body).unwrap()["request"].take();
            let mut response = answer(&path, &request);
            response["uid"] = request["uid"].clone();
            log.lock().push((path, request));
            std::future::ready(json!({"response": response}).to_string())
        };
        let routes = Router::new().route("/{path}", post(handle));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        Self { port, bundle: BASE64_STANDARD.encode(https::serve(listener, routes)), asked }
    }

    fn client_config(&self, path: &str) -> Value {
        json!({"url": format!("https://127.0.0.1:{}/{path}", self.port), "caBundle": self.bundle})
    }

    /// For every operation on `resource`, unless `more` says otherwise.
    fn hook(&self, path: &str, resource: &str, more: Value) -> Value {
        let mut hook = json!({
            "name": format!("{path}.example.com"), "clientConfig": self.client_config(path),
            "admissionReviewVersions": ["v1"], "sideEffects": "None", "timeoutSeconds": 30,
            "rules": [{"operations": ["*"], "apiGroups": ["*"], "apiVersions": ["*"], "resources": [resource]}],
        });
        hook.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        hook
    }

    /// What it was asked since the last look, as told by `summary`.
    fn heard(&self, summary: impl Fn(&str, &Value) -> String) -> Vec<String> {
        self.asked.lock().drain(..).map(|(path, request)| summary(&path, &request)).collect()
    }
}

async fn configure(cluster: &Cluster, resource: flyball_api::ResourceId, hooks: Value) {
    cluster.create(&format!("{resource} hooks"), json!({"webhooks": hooks})).await.unwrap();
}

fn allow(_: &str, _: &Value) -> Value {
    json!({"allowed": true})
}

fn patching(operations: Value) -> Value {
    json!({"allowed": true, "patchType": "JSONPatch", "patch": BASE64_STANDARD.encode(operations.to_string())})
}

#[tokio::test]
async fn an_injected_container_gets_its_defaults_and_is_shown_to_whoever_asks_again() {
    let server = Hooks::start(|path, _| match path {
        "inject" => patching(json!([
            {"op": "add", "path": "/spec/containers/-", "value": {"name": "proxy", "image": "proxy:1", "odd": 1}},
            {"op": "add", "path": "/metadata/deletionTimestamp", "value": "2030-01-01T00:00:00Z"},
        ])),
        _ => json!({"allowed": true}),
    })
    .await;
    let cluster = Cluster::start().await;
    let again = json!({"reinvocationPolicy": "IfNeeded"});
    let hooks = [("once", json!({})), ("again", again), ("inject", json!({}))];
    configure(&cluster, MUTATING, hooks.map(|(path, more)| server.hook(path, "pods", more)).into()).await;

    let pod = cluster.create("pods a", pod(json!({}))).await.unwrap();
    let proxy = &pod["spec"]["containers"][1];
    assert_eq!((text(&proxy["imagePullPolicy"]), items(&proxy["volumeMounts"]).len()), ("IfNotPresent", 1));
    assert!(proxy["odd"].is_null() && pod["metadata"]["deletionTimestamp"].is_null());
    let heard =
        server.heard(|path, it| format!("{path} {}", items(&it["object"]["spec"]["containers"]).len()));
    assert_eq!(heard, ["once 1", "again 1", "inject 1", "again 2"]);
}

#[tokio::test]
async fn a_denial_keeps_its_code_and_message() {
    let server = Hooks::start(|_, request| match text(&request["name"]) {
        "teapot" => json!({"allowed": false, "status": {"code": 418, "message": "no coffee"}}),
        "gone" => json!({"allowed": false, "status": {"code": 404}}),
        _ => patching(json!([])),
    })
    .await;
    let cluster = Cluster::start().await;
    configure(&cluster, VALIDATING, json!([server.hook("judge", "configmaps", json!({}))])).await;
    let refused = async |name| cluster.create(&format!("configmaps {name}"), json!({})).await.unwrap_err();

    let teapot = refused("teapot").await;
    assert_eq!(teapot.message, r#"admission webhook "judge.example.com" denied the request: no coffee"#);
    assert_eq!(teapot.to_status()["code"], 418);
    assert!(!refused("gone").await.is_stale_view());
    assert!(refused("patched").await.message.ends_with("a validating webhook may not return a patch"));
}

#[tokio::test]
async fn a_patch_cannot_turn_an_object_into_another() {
    let server = Hooks::start(|_, request| match text(&request["name"]) {
        "renamed" => patching(json!([{"op": "replace", "path": "/metadata/name", "value": "other"}])),
        "replaced" => patching(json!([{"op": "replace", "path": "", "value": 1}])),
        _ => patching(json!([{"op": "add", "path": "/data", "value": 1}])),
    })
    .await;
    let cluster = Cluster::start().await;
    let lenient = json!({"failurePolicy": "Ignore"});
    configure(&cluster, MUTATING, json!([server.hook("edit", "configmaps", lenient)])).await;
    for name in ["renamed", "replaced", "mistyped"] {
        let refusal = cluster.create(&format!("configmaps {name}"), json!({})).await.unwrap_err();
        assert!(refusal.message.contains("cannot apply the patch of webhook"), "{refusal}");
    }
}

#[tokio::test]
async fn selectors_and_conditions_narrow_what_is_asked() {
    let (server, cluster) = (Hooks::start(allow).await, Cluster::start().await);
    let tagged = json!({"metadata": {"labels": {"tag": "yes"}}});
    cluster.create("namespaces tagged", tagged.clone()).await.unwrap();
    let selector = json!({"matchLabels": {"tag": "yes"}});
    let conditions = json!([
        {"name": "broken", "expression": "request.name == 'c' || object.nothing == 1"},
        {"name": "named", "expression": "request.name == 'c'"},
    ]);
    let hooks = [
        server.hook("namespace", "configmaps", json!({"namespaceSelector": selector})),
        server.hook("object", "configmaps", json!({"objectSelector": selector})),
        server.hook("condition", "configmaps", json!({"matchConditions": conditions})),
    ];
    configure(&cluster, VALIDATING, hooks.into()).await;

    for (name, body) in [("plain", json!({})), ("tagged/a", json!({})), ("b", tagged), ("c", json!({}))] {
        cluster.create(&format!("configmaps {name}"), body).await.unwrap();
    }
    cluster.patch("configmaps b", json!({"metadata": {"labels": null}})).await.unwrap();
    cluster.delete("configmaps tagged/a").await.unwrap();
    let heard = server.heard(|path, it| format!("{path} {} {}", text(&it["operation"]), text(&it["name"])));
    let expected = [
        "namespace CREATE a",
        "object CREATE b",
        "condition CREATE c",
        "object UPDATE b",
        "namespace DELETE a",
    ];
    assert_eq!(heard, expected);
}

#[tokio::test]
async fn subresources_are_shown_as_their_own_documents() {
    let server = Hooks::start(|_, request| match text(&request["subResource"]) {
        "scale" => patching(json!([{"op": "add", "path": "/spec/replicas", "value": 4}])),
        _ => json!({"allowed": true}),
    })
    .await;
    let cluster = Cluster::start().await;
    cluster.create("pods a", pod(json!({}))).await.unwrap();
    cluster.create("deployments.apps a", kinds::sample("deployments")).await.unwrap();
    configure(&cluster, MUTATING, json!([server.hook("all", "*/*", json!({}))])).await;

    let scale = cluster.patch("deployments.apps a scale", json!({"spec": {"replicas": 9}})).await.unwrap();
    assert_eq!(scale["spec"]["replicas"], 4);
    cluster.create("pods a binding", json!({"target": {"name": "node"}})).await.unwrap();
    cluster.create("pods a eviction", json!({})).await.unwrap();
    let heard = server
        .heard(|_, it| [&it["operation"], &it["kind"]["kind"], &it["object"]["kind"]].map(text).join(" "));
    assert_eq!(heard, ["UPDATE Scale Scale", "CREATE Binding Binding", "CREATE Eviction Eviction"]);
}

#[tokio::test]
async fn a_dead_webhook_blocks_neither_leases_nor_its_removal_nor_a_restart() {
    let (server, cluster) = (Hooks::start(allow).await, Cluster::start().await);
    let nowhere = json!({"service": {"namespace": "default", "name": "hooks"}, "caBundle": server.bundle});
    let lenient = json!({"clientConfig": nowhere, "failurePolicy": "Ignore"});
    configure(&cluster, MUTATING, json!([server.hook("lenient", "*/*", lenient)])).await;
    cluster.create("configmaps a", json!({})).await.unwrap();
    configure(&cluster, VALIDATING, json!([server.hook("strict", "*/*", json!({"clientConfig": nowhere}))]))
        .await;

    let cluster = cluster.after_crash(config()).await;
    let refused = cluster.create("configmaps b", json!({})).await.unwrap_err();
    assert!(refused.message.ends_with("the Service default/hooks does not exist"), "{refused}");
    assert!(!refused.is_outcome_unknown());
    cluster.create("leases.coordination.k8s.io a", json!({})).await.unwrap();
    let policies = crate::registry::ADMISSION_POLICIES;
    cluster.create(&format!("{policies} a"), kinds::sample(policies.as_str())).await.unwrap();
    cluster.delete(&format!("{VALIDATING} hooks")).await.unwrap();
    cluster.create("configmaps b", json!({})).await.unwrap();
}

#[tokio::test]
async fn only_the_bundle_is_trusted() {
    let (server, other, cluster) =
        (Hooks::start(allow).await, Hooks::start(allow).await, Cluster::start().await);
    let mut hook = server.hook("judge", "configmaps", json!({}));
    hook["clientConfig"]["caBundle"] = other.bundle.into();
    configure(&cluster, VALIDATING, json!([hook])).await;
    let refused = cluster.create("configmaps a", json!({})).await.unwrap_err();
    assert!(refused.message.contains("certificate"), "{refused}");
    assert!(server.asked.lock().is_empty());
}

#[tokio::test]
async fn a_webhook_sees_the_options_of_a_request() {
    let (server, cluster) = (Hooks::start(allow).await, Cluster::start().await);
    configure(&cluster, VALIDATING, json!([server.hook("judge", "configmaps", json!({}))])).await;
    cluster.create("configmaps a", json!({})).await.unwrap();
    let propagation = Some(Propagation::Background);
    let forced = Deletion { grace_period_seconds: Some(0), propagation, ..Deletion::default() };
    cluster.delete_as("configmaps a", forced).await.unwrap();
    let names = ["fieldManager", "gracePeriodSeconds", "propagationPolicy"];
    let heard = server.heard(|_, request| json!(names.map(|name| &request["options"][name])).to_string());
    assert_eq!(heard, [r#"["test",null,null]"#, r#"[null,0,"Background"]"#]);
}

/// Version v2 counts in tens.
fn convert(path: &str, request: &Value) -> Value {
    if path != "convert" {
        return patching(json!([{"op": "replace", "path": "/spec/size", "value": 7}]));
    }
    let (mut objects, version) = (items(&request["objects"]).to_vec(), &request["desiredAPIVersion"]);
    for object in &mut objects {
        let size = object["spec"]["size"].as_i64().unwrap();
        object["spec"]["size"] = if version == "example.com/v2" { size / 10 } else { size * 10 }.into();
        object["apiVersion"] = version.clone();
        object["metadata"]["finalizers"] = json!(["example.com/smuggled"]);
    }
    json!({"result": {"status": "Success"}, "convertedObjects": objects})
}

async fn define_converted(cluster: &Cluster, client_config: Value) {
    let mut definition = custom::definition("widgets", "Widget");
    let webhook = json!({"conversionReviewVersions": ["v1"], "clientConfig": client_config});
    definition["spec"]["conversion"] = json!({"strategy": "Webhook", "webhook": webhook});
    cluster.create("customresourcedefinitions.apiextensions.k8s.io", definition).await.unwrap();
}

#[tokio::test]
async fn every_verb_converts_between_versions() {
    let (server, cluster) = (Hooks::start(convert).await, Cluster::start().await);
    define_converted(&cluster, server.client_config("convert")).await;
    let (v1, v2) = ("widgets.example.com@v1 a", "widgets.example.com@v2 a");
    let size = |object: Outcome| object.unwrap()["spec"]["size"].clone();

    assert_eq!(size(cluster.create(v2, json!({"spec": {"size": 2}})).await), 2);
    server.asked.lock().clear();
    assert_eq!(size(cluster.get(v1).await), 20);
    assert!(server.asked.lock().is_empty(), "the stored version needs no webhook");
    assert_eq!(size(cluster.patch(v1, json!({"spec": {"size": 30}})).await), 30);
    assert_eq!(size(cluster.patch(v2, json!({"metadata": {"labels": {"a": "b"}}})).await), 3);
    assert_eq!(cluster.get(&format!("{v2} scale")).await.unwrap()["spec"]["replicas"], 3);
    let all = Selection { version: "v2".into(), ..Selection::all("widgets.example.com") };
    let listed = cluster.api.list(&user(), &all, &ListOptions::default()).await.unwrap().objects;
    assert_eq!(size(Ok(listed[0].to_value(Detail::Full))), 3);
    assert_eq!(size(cluster.delete(v2).await), 3);
    assert_eq!(refusal(cluster.get(v1).await), ErrorReason::NotFound);
}

#[tokio::test]
async fn a_field_selector_reads_the_version_that_is_asked_for() {
    let (server, cluster) = (Hooks::start(convert).await, Cluster::start().await);
    define_converted(&cluster, server.client_config("convert")).await;
    let (path, sized) =
        (|name| format!("widgets.example.com@v1 {name}"), |size| json!({"spec": {"size": size}}));
    cluster.create(&path("a"), sized(20)).await.unwrap();
    cluster.create(&path("b"), sized(2)).await.unwrap();
    let fields = flyball_api::FieldSelector::equal("spec.size", "2");
    let all = Selection::all("widgets.example.com");
    let twos = Selection { version: "v2".into(), namespace: "default".into(), fields, ..all };
    let names = |page: crate::Page| page.objects.iter().map(|it| it.key().name.clone()).collect::<Vec<_>>();
    assert_eq!(names(cluster.api.list(&user(), &twos, &ListOptions::default()).await.unwrap()), ["a"]);

    let mut watch =
        cluster.watch([twos.clone()], WatchStart::Snapshot { not_older_than: Revision::ZERO }).await;
    for (name, size) in [("b", 3), ("b", 21), ("b", 22), ("a", 2)] {
        cluster.patch(&path(name), sized(size)).await.unwrap();
    }
    let deleted =
        cluster.api.delete_collection(&user(), &twos, Deletion::default(), WriteOptions::own()).await;
    assert_eq!(names(deleted.unwrap()), ["b"]);
    let mut seen = Vec::new();
    while seen.len() < 5 {
        let mut batch = watch.next().await.unwrap().unwrap();
        cluster.api.show_batch(&mut batch).await.unwrap();
        seen.extend(batch.changes.iter().map(|it| format!("{:?} {}", it.kind, it.object.key().name)));
    }
    assert_eq!(seen, ["Added a", "Added b", "Modified b", "Deleted a", "Deleted b"]);
}

#[tokio::test]
async fn a_webhook_sees_the_version_that_its_rule_names() {
    let (server, cluster) = (Hooks::start(convert).await, Cluster::start().await);
    define_converted(&cluster, server.client_config("convert")).await;
    let mut hook = server.hook("resize", "widgets", json!({}));
    hook["rules"][0]["apiVersions"] = json!(["v2"]);
    configure(&cluster, MUTATING, json!([hook])).await;

    let created = cluster.create("widgets.example.com@v1 a", json!({"spec": {"size": 20}})).await.unwrap();
    assert_eq!(created["spec"]["size"], 70);
    let (_, request) = server.asked.lock().iter().find(|(path, _)| path == "resize").cloned().unwrap();
    let seen =
        [&request["object"]["spec"]["size"], &request["kind"]["version"], &request["requestKind"]["version"]];
    assert_eq!(seen, [&json!(2), &json!("v2"), &json!("v1")]);
}

#[tokio::test]
async fn pod_security_judges_what_a_webhook_has_made_of_the_pod() {
    let server = Hooks::start(|_, request| {
        patching(json!([{"op": "add", "path": "/spec/hostPID", "value": request["name"] == "spoiled"}]))
    })
    .await;
    let cluster = Cluster::start().await;
    configure(&cluster, MUTATING, json!([server.hook("edit", "pods", json!({}))])).await;
    let labels = json!({"pod-security.kubernetes.io/enforce": "baseline"});
    cluster.patch("namespaces default", json!({"metadata": {"labels": labels}})).await.unwrap();
    assert_eq!(refusal(cluster.create("pods spoiled", pod(json!({}))).await), ErrorReason::Forbidden);
    cluster.create("pods mended", pod(json!({"hostPID": true}))).await.unwrap();
}
