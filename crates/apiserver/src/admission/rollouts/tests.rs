use std::sync::Arc;

use flyball_api::Kind;
use flyball_store::MemoryStore;

use super::*;
use crate::edge::tests::{CONFIGMAPS, Caller, Cluster, SECRETS};
use crate::{Api, Config};

const KINDS: [&str; 3] = ["Deployment", "StatefulSet", "DaemonSet"];
const APPLY: &str = "application/apply-patch+yaml";
const STRATEGIC: &str = "application/strategic-merge-patch+json";

/// One workload, which needs the ConfigMap `app` and can do without the Secret `app`.
struct App {
    cluster: Cluster,
    kind: &'static str,
    url: String,
}

impl App {
    async fn start(kind: &'static str) -> Self {
        let url = format!("/apis/apps/v1/namespaces/default/{}s/app", kind.to_lowercase());
        let app = Self { cluster: Cluster::start().await, kind, url };
        app.recreate(CONFIGMAPS, "AAAA").await;
        app.apply("app:1").await;
        app
    }

    fn manifest(&self, image: &str) -> Value {
        let from =
            json!([{"configMapRef": {"name": "app"}}, {"secretRef": {"name": "app", "optional": true}}]);
        json!({
            "apiVersion": "apps/v1", "kind": self.kind,
            "metadata": {"name": "app", "annotations": {RESTART_ON_CONFIG_CHANGE: "true", AUTO_ROLLBACK: "true"}},
            "spec": {"selector": {"matchLabels": {"a": "b"}}, "template": {
                "metadata": {"labels": {"a": "b"}},
                "spec": {"containers": [{"name": "main", "image": image, "envFrom": from}]},
            }},
        })
    }

    async fn send(&self, caller: &Caller, method: &str, type_: &str, body: Value) -> Value {
        let url = format!("{}?fieldManager=test", self.url);
        let reply = caller.with("content-type", type_).send(method, &url, body.to_string()).await;
        assert!(reply.code < 300, "{}", reply.text);
        reply.json
    }

    async fn apply(&self, image: &str) -> Value {
        self.send(&self.cluster.admin, "PATCH", APPLY, self.manifest(image)).await
    }

    async fn merge_as_manager(&self, patch: Value) -> Value {
        let reply = self.cluster.user(CONTROLLER_MANAGER, &[]).merge(&self.url, patch).await;
        assert_eq!(reply.code, 200, "{}", reply.text);
        reply.json
    }

    /// The last restart, after the empty patch that the controller sends.
    async fn check(&self) -> Value {
        at(&self.merge_as_manager(json!({})).await, TEMPLATE)[RESTARTED].clone()
    }

    async fn recreate(&self, collection: &str, value: &str) {
        self.cluster.admin.delete(&format!("{collection}/app")).await;
        self.cluster
            .admin
            .create(collection, json!({"metadata": {"name": "app"}, "data": {"k": value}}))
            .await;
    }

    async fn edit_config(&self, patch: Value) {
        assert_eq!(self.cluster.admin.merge(&format!("{CONFIGMAPS}/app"), patch).await.code, 200);
    }

    async fn become_available(&self) -> String {
        let live = self.cluster.admin.get(&self.url).await.json;
        let status = json!({
            "observedGeneration": live["metadata"]["generation"],
            "replicas": 1, "updatedReplicas": 1, "readyReplicas": 1, "availableReplicas": 1,
            "desiredNumberScheduled": 1, "updatedNumberScheduled": 1, "numberAvailable": 1,
        });
        let reply =
            self.cluster.admin.merge(&format!("{}/status", self.url), json!({"status": status})).await;
        assert_eq!(reply.code, 200, "{}", reply.text);
        Deployment::decode(&json!({"spec": live["spec"]}).to_string()).unwrap().template_id()
    }
}

#[tokio::test]
async fn each_change_of_data_restarts_once_and_nothing_else_does() {
    for kind in KINDS {
        let app = App::start(kind).await;
        app.edit_config(json!({"metadata": {"labels": {"c": "d"}}, "data": {"k": "AAAA"}})).await;
        app.recreate(CONFIGMAPS, "AAAA").await;
        assert_eq!(app.check().await, Value::Null);
        app.cluster.admin.delete(&format!("{CONFIGMAPS}/app")).await;
        assert_eq!(app.check().await, Value::Null);

        app.recreate(CONFIGMAPS, "BBBB").await;
        assert_eq!(app.check().await, "generation 2: ConfigMap app changed");
        assert_eq!(app.check().await, "generation 2: ConfigMap app changed");
        app.edit_config(json!({"data": {"k": "AAAA"}})).await;
        assert_eq!(app.check().await, "generation 3: ConfigMap app changed");
        app.recreate(SECRETS, "AAAA").await;
        assert_eq!(app.check().await, "generation 4: Secret app changed");
        app.recreate(SECRETS, "BBBB").await;
        app.edit_config(json!({"binaryData": {"b": "AAAA"}})).await;
        assert_eq!(app.check().await, "generation 5: ConfigMap app and Secret app changed");
    }
}

#[tokio::test]
async fn a_required_source_that_comes_late_and_a_new_annotation_restart_nothing() {
    let app = App::start("Deployment").await;
    let setting = |value: &str| json!({"metadata": {"annotations": {RESTART_ON_CONFIG_CHANGE: value}}});
    let off = app.cluster.admin.merge(&app.url, setting("false")).await.json;
    assert_eq!(at(&off, OWN)[CONFIG_DIGESTS], Value::Null);
    app.recreate(SECRETS, "AAAA").await;
    app.cluster.admin.delete(&format!("{CONFIGMAPS}/app")).await;
    app.cluster.admin.merge(&app.url, setting("true")).await;
    app.recreate(CONFIGMAPS, "BBBB").await;
    assert_eq!(app.check().await, Value::Null);
}

#[tokio::test]
async fn an_unchanged_manifest_changes_nothing_and_an_undo_takes_the_restart_back() {
    for kind in KINDS {
        let app = App::start(kind).await;
        let (admin, first) = (&app.cluster.admin, app.apply("app:1").await);
        app.recreate(CONFIGMAPS, "BBBB").await;
        let restarted = app.merge_as_manager(json!({})).await;

        let mut forged = app.manifest("app:1");
        forged["metadata"]["annotations"][CONFIG_DIGESTS] = at(&first, OWN)[CONFIG_DIGESTS].clone();
        let blank = json!({"spec": {"template": {"metadata": {"annotations": null}}}});
        for (method, type_, body) in [
            ("PATCH", APPLY, app.manifest("app:1")),
            ("PATCH", STRATEGIC, blank),
            ("PUT", "application/json", app.manifest("app:1")),
            ("PUT", "application/json", forged),
        ] {
            let after = app.send(admin, method, type_, body).await;
            assert_eq!(
                (&after["spec"], at(&after, OWN)),
                (&restarted["spec"], at(&restarted, OWN)),
                "{type_}"
            );
        }

        let mut undo = json!({"spec": {"template": first["spec"]["template"]}});
        undo["spec"]["template"]["$patch"] = "replace".into();
        assert_eq!(app.send(admin, "PATCH", STRATEGIC, undo).await["spec"], first["spec"]);
        assert_eq!(app.check().await, Value::Null);
    }
}

#[tokio::test]
async fn digests_depend_on_the_key_and_another_key_restarts_nothing() {
    let app = App::start("Deployment").await;
    app.recreate(SECRETS, "AAAA").await;
    let web = Deployment::decode(&app.merge_as_manager(json!({})).await.to_string()).unwrap();

    let other = Api::start(Arc::new(MemoryStore::new()), Config::default()).await.unwrap();
    let secret = json!({"metadata": {"name": "app"}, "data": {"k": "AAAA"}});
    let target = crate::Target::new("secrets", web.metadata.key());
    other.create(&crate::User::system(), target, secret.into(), crate::WriteOptions::own()).await.unwrap();

    let (theirs, changed) =
        Digests::compute(other.cache(), &Rollouts::new(b"another").digest_key, &web, "default");
    let (ours, _) =
        Digests::compute(app.cluster.server.api().cache(), &Rollouts::new(b"").digest_key, &web, "default");
    let [theirs, ours] = [theirs, ours].map(|digests| json!(digests)["sources"]["Secret app"].clone());
    assert!(changed.is_empty() && theirs.is_string() && ours.is_string() && theirs != ours);
}

#[tokio::test]
async fn the_template_that_is_left_while_available_is_recorded() {
    for kind in KINDS {
        let app = App::start(kind).await;
        let recorded = |workload: Value| at(&workload, OWN)[LAST_AVAILABLE].clone();
        assert_eq!(recorded(app.apply("app:2").await), Value::Null);
        let second = app.become_available().await;
        assert_eq!(recorded(app.apply("app:3").await), second);
        assert_eq!(recorded(app.apply("app:4").await), second);

        // Pods that crash may be ready for a moment, just as they are rolled back.
        app.become_available().await;
        let back = json!({"spec": {"template": app.manifest("app:2")["spec"]["template"]}});
        assert_eq!(recorded(app.merge_as_manager(back).await), second);
        // This would be a conflict, had the rollback taken the image over.
        app.apply("app:5").await;
        let fifth = app.become_available().await;
        assert_eq!(recorded(app.apply("app:6").await), fifth);
    }
}

#[tokio::test]
async fn an_unchanged_manifest_writes_nothing_while_the_first_template_is_on_trial() {
    for kind in KINDS {
        let app = App::start(kind).await;
        let first = app.become_available().await;
        let before = app.cluster.admin.get(&app.url).await.json;
        assert_eq!(app.apply("app:1").await["metadata"], before["metadata"]);
        assert_eq!(app.merge_as_manager(json!({})).await["metadata"], before["metadata"]);

        app.recreate(CONFIGMAPS, "BBBB").await;
        assert_eq!(at(&app.merge_as_manager(json!({})).await, OWN)[LAST_AVAILABLE], first);
    }
}

#[tokio::test]
async fn replacing_a_workload_with_its_own_manifest_records_no_template() {
    for kind in KINDS {
        let app = App::start(kind).await;
        app.become_available().await;
        let before = app.cluster.admin.get(&app.url).await.json;
        // A DaemonSet's manifest lacks an annotation that the server keeps.
        let after = app.send(&app.cluster.admin, "PUT", "application/json", app.manifest("app:1")).await;
        for path in [OWN, "metadata.generation"] {
            assert_eq!(at(&after, path), at(&before, path), "{kind}");
        }
    }
}

#[tokio::test]
async fn a_restart_that_is_rolled_back_is_on_record_until_another_template_is_available() {
    for kind in KINDS {
        let app = App::start(kind).await;
        let good = app.become_available().await;
        let mut back = json!({"spec": {"template": app.manifest("app:1")["spec"]["template"]}});
        back["spec"]["template"]["metadata"]["annotations"] = Value::Null;
        let recorded = |workload: Value| {
            let record: FailedRestart =
                serde_json::from_str(at(&workload, OWN)[FAILED_RESTART].as_str()?).unwrap();
            assert_eq!(record.template, good);
            Some((Vec::from_iter(record.sources).join(", "), record.same_spec))
        };
        app.recreate(CONFIGMAPS, "BBBB").await;
        app.check().await;
        let blamed = Some(("ConfigMap app".to_owned(), true));
        assert_eq!(recorded(app.merge_as_manager(back.clone()).await), blamed);
        let replaced = app.send(&app.cluster.admin, "PUT", "application/json", app.manifest("app:1")).await;
        assert_eq!(recorded(replaced), blamed);
        app.become_available().await;
        app.apply("app:2").await;
        assert_eq!(recorded(app.merge_as_manager(back.clone()).await), blamed);

        app.recreate(SECRETS, "AAAA").await;
        app.apply("app:3").await;
        assert_eq!(
            recorded(app.merge_as_manager(back).await),
            Some(("ConfigMap app, Secret app".into(), false))
        );

        app.apply("app:4").await;
        app.become_available().await;
        assert_eq!(recorded(app.apply("app:5").await), None);
    }
}
