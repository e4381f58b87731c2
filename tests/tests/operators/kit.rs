//! The parts of the kit that need a real API server: derived schemas, the typed client and plain informers.

use std::collections::{BTreeMap, BTreeSet};

use flyball_control_loop::{
    Api, Clock, Conditions, CustomKind, ErrorReason, Kind, Manager, Observer,
    kinds::Event,
    proto::{Candidacy, CreateRequest, Target, WriteOptions},
};
use flyball_sample_controller::{Website, Websites};
use flyball_tests::{Cluster, until};
use k8s_openapi::{api::core::v1::PodTemplateSpec, apimachinery::pkg::util::intstr::IntOrString};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::mpsc;

use crate::{
    NO_NODES,
    memo::{Memo, MemoSpec},
};

/// Holds each shape of Rust type that a spec is likely to.
#[derive(CustomKind, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kind(group = "example.com", version = "v1", cluster_wide)]
#[serde(default, deny_unknown_fields)]
struct MedleySpec {
    count: u32,
    ratio: f64,
    level: Option<Level>,
    levels: Vec<Option<Level>>,
    source: Option<Source>,
    switch: Option<Switch>,
    mixed: Vec<Mixed>,
    loose: Vec<Loose>,
    flat: Option<Flat>,
    pair: (i32, String),
    names: BTreeSet<String>,
    by_number: BTreeMap<u8, bool>,
    anything: BTreeMap<String, Value>,
    port: Option<IntOrString>,
    template: Option<PodTemplateSpec>,
    conditions: Conditions,
    inner: Option<Box<MedleySpec>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
enum Level {
    /// Has a comment.
    Low,
    High,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
enum Source {
    Git { url: String },
    Local(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "type")]
enum Switch {
    Off,
    On { level: Level },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
enum Mixed {
    Plain,
    Sized(u8),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
enum Loose {
    Number(i64),
    Text(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
struct Flat {
    name: String,
    #[serde(flatten)]
    source: Source,
}

/// Creates an object whatever its spec holds.
async fn post<K: Kind>(cluster: &Cluster, name: &str, spec: Value) -> Result<(), ErrorReason> {
    let namespace = if K::resource().is_namespaced() { "default" } else { "" };
    let target =
        Some(Target { namespace: namespace.into(), ..Target::new(K::resource(), &Default::default()) });
    let json = json!({"metadata": {"name": name}, "spec": spec}).to_string();
    let options = Some(WriteOptions { strict: true, ..Default::default() });
    cluster
        .client()
        .create(CreateRequest { target, json, options })
        .await
        .map(drop)
        .map_err(|error| error.reason)
}

#[tokio::test]
async fn a_derived_schema_keeps_what_its_type_holds_and_refuses_the_rest() {
    let cluster = Cluster::up(NO_NODES);
    cluster.apply(&Medley::definition().to_string());
    let spec = json!({
        "count": u32::MAX, "ratio": 0.5, "level": "Low", "levels": ["High", null],
        "source": {"Git": {"url": "u"}}, "switch": {"type": "On", "level": "High"},
        "mixed": ["Plain", {"Sized": 3}], "loose": [1, "one"], "flat": {"name": "n", "Local": "l"},
        "pair": [1, "a"], "names": ["a"], "by_number": {"1": true}, "anything": {"a": {"b": [1]}}, "port": "http",
        "template": {"metadata": {"labels": {"a": "b"}}, "spec": {"containers": [{"name": "c"}]}},
        "conditions": [{"type": "Ready", "status": "True"}], "inner": {"count": 1},
    });
    let medleys = Api::<Medley>::new(&cluster.client(), "ignored");
    for (name, spec) in [("full", serde_json::from_value(spec).unwrap()), ("empty", MedleySpec::default())] {
        assert_eq!(medleys.create(Medley::new(name, spec.clone())).await.unwrap().spec, spec);
    }
    for wrong in [
        json!({"count": -1}),
        json!({"count": 1_u64 << 32}),
        json!({"level": "Middling"}),
        json!({"source": {"Git": {"url": "u"}, "Local": "l"}}),
        json!({"switch": {"type": "On"}}),
        json!({"flat": {"name": "n"}}),
        json!({"loose": [true]}),
    ] {
        assert_eq!(
            post::<Medley>(&cluster, "wrong", wrong.clone()).await,
            Err(ErrorReason::Invalid),
            "{wrong}"
        );
    }
}

#[tokio::test]
async fn an_observer_hears_of_what_the_typed_client_does() {
    let cluster = Cluster::up(NO_NODES);
    cluster.apply(&Memo::definition().to_string());
    let (client, (tell, mut heard)) = (cluster.client(), mpsc::unbounded_channel());
    let memos = Api::<Memo>::new(&client, "default");
    let say = |line: String| tell.send(line).unwrap();
    let observer = Observer::default()
        .on_add(|memo: &Memo| say(format!("+{}", memo.spec.text)))
        .on_update(|old: &Memo, new| {
            say(format!("{}>{}/{}", old.spec.text, new.spec.text, new.status.copied))
        })
        .on_delete(|memo: &Memo| say(format!("-{}", memo.spec.text)));
    let script = async {
        memos.create(Memo::new("note", MemoSpec { text: "a".into() })).await.unwrap();
        assert_eq!(heard.recv().await.unwrap(), "+a");
        let append = || memos.update("note", |memo| memo.spec.text.push('a'));
        futures::try_join!(append(), append()).unwrap();
        memos.update_status("note", |memo| memo.status.copied = "yes".into()).await.unwrap();
        memos.delete("note").await.unwrap();
        for line in ["a>aa/", "aa>aaa/", "aaa>aaa/yes", "-aaa"] {
            assert_eq!(heard.recv().await.unwrap(), line);
        }
    };
    tokio::select! {
        never = observer.run(&client) => match never {},
        () = script => {}
    }
}

#[tokio::test]
async fn an_object_that_cannot_be_read_is_reported_and_holds_up_no_other() {
    let cluster = Cluster::up(NO_NODES);
    let mut definition = Website::definition();
    definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"]["port"] =
        json!({"x-kubernetes-int-or-string": true});
    cluster.apply(&definition.to_string());
    post::<Website>(&cluster, "odd", json!({"image": "i", "port": "http"})).await.unwrap();
    post::<Website>(&cluster, "plain", json!({"image": "i", "port": 80})).await.unwrap();

    let (namespace, lease, identity) = ("default".into(), "websites".into(), "only".into());
    let candidacy = Candidacy { namespace, lease, identity, duration_seconds: 60 };
    let mut manager = Manager::new(cluster.client(), candidacy, Clock::System);
    manager.add(Websites);
    tokio::spawn(manager.run(|| ()));
    for (name, reason) in [("odd", "Unreadable"), ("plain", "Created")] {
        let tells = |event: &Event| event.reason == reason && event.involved_object.name == Some(name.into());
        until(reason, async || cluster.list::<Event>().await.iter().any(tells)).await;
    }
    assert_eq!(Api::<Website>::new(&cluster.client(), "").list("").await.unwrap().len(), 1);
}

#[tokio::test]
async fn an_update_through_a_view_erases_nothing() {
    use flyball_api::kinds::{Pod, PodView};

    let cluster = Cluster::up(NO_NODES);
    cluster.apply(
        "{apiVersion: v1, kind: Pod, metadata: {name: web}, spec: {containers: [{name: main, image: one}], \
         tolerations: [{key: gpu, operator: Exists, effect: NoExecute, tolerationSeconds: 5}]}}",
    );
    let (views, pods) =
        (Api::<PodView>::new(&cluster.client(), "default"), Api::<Pod>::new(&cluster.client(), "default"));
    let running = serde_json::json!([{"name": "main", "image": "one", "imageID": "id", "ready": true, "restartCount": 0}]);
    let statuses = serde_json::from_value(running).unwrap();
    let mut expected =
        pods.update_status("web", |pod| pod.status.container_statuses.clone_from(&statuses)).await.unwrap();

    views.update_status("web", |pod| pod.status.container_statuses[0].restart_count = 1).await.unwrap();
    views.update("web", |pod| pod.spec.tolerations[0].toleration_seconds = Some(9)).await.unwrap();
    expected.status.container_statuses.as_mut().unwrap()[0].restart_count = 1;
    expected.spec.tolerations.as_mut().unwrap()[0].toleration_seconds = Some(9);
    let stored = pods.get("web").await.unwrap().unwrap();
    assert_eq!((stored.spec, stored.status), (expected.spec, expected.status));
}
