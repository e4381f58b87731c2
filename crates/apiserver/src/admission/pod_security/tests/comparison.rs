//! Compares verdicts with those of a real Kubernetes 1.34. `docs/pod-security.md` has the command.
//!
//! Both servers get the same requests, in one namespace whose labels go through every level and version.
//! All are dry runs, but for a few pods that a scheduling gate keeps from running.

mod mutations;

use std::{
    collections::BTreeMap,
    env, fs,
    io::{BufRead, BufReader},
    process::{Child, Command, Stdio},
    time::Duration,
};

use axum::body::Body;
use flyball_api::document::read_all;
use flyball_kinds::Edit;
use http::Request;
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};

use super::*;
use crate::json::{at, items, list_mut};

const NAME: &str = "podsec-comparison";
const SEED: u64 = 1;
const MUTATIONS_PER_POLICY: usize = 60;
const EXISTING_PODS: usize = 10;
/// Each kind that holds a pod: its place in the API, and the path of the template.
const KINDS: [(&str, &str, &str); 9] = [
    ("Pod", "api/v1", ""),
    ("PodTemplate", "api/v1", "template"),
    ("ReplicationController", "api/v1", "spec.template"),
    ("DaemonSet", "apis/apps/v1", "spec.template"),
    ("Deployment", "apis/apps/v1", "spec.template"),
    ("ReplicaSet", "apis/apps/v1", "spec.template"),
    ("StatefulSet", "apis/apps/v1", "spec.template"),
    ("CronJob", "apis/batch/v1", "spec.jobTemplate.spec.template"),
    ("Job", "apis/batch/v1", "spec.template"),
];

#[tokio::test]
#[ignore = "needs kubectl, Kubernetes 1.34 in KUBECONFIG, and a folder of manifests in MANIFESTS"]
async fn verdicts_agree_with_kubernetes() {
    let (manifests, mut random) = (manifests(), fastrand::Rng::with_seed(SEED));
    let pods = Vec::from_iter(manifests.iter().map(pod_of));
    let workloads = Vec::from_iter(manifests.iter().filter(|it| it["kind"] != "Pod"));
    println!("{} pods and {} workloads", pods.len() - workloads.len(), workloads.len());
    let mut both = Comparison::start().await;

    let mut existing = Vec::new();
    while existing.len() < EXISTING_PODS {
        let mut pod = mutations::mutate(pod("{}"), &mut random);
        let name = format!("existing-{}", existing.len());
        pod["metadata"]["name"] = name.as_str().into();
        pod["spec"]["schedulingGates"] = json!([{"name": "example.com/never"}]);
        if both.ask("existing pods", "POST", &url("Pod"), &pod).await.code == 201 {
            existing.push(name);
        }
    }

    for (level, version) in
        itertools::iproduct!(["baseline", "restricted", "privileged"], ["latest", "v1.24", "v1.0"])
    {
        both.relabel(level, version, "").await;
        for object in pods.iter().chain(workloads.iter().copied()) {
            both.try_create("manifests", object).await;
        }
    }

    let versions = (0..=34).chain([99]).map(|minor| format!("v1.{minor}")).chain(["latest".into()]);
    for (version, level) in itertools::iproduct!(versions, ["baseline", "restricted"]) {
        let warn = ["", "warn=restricted", "warn-version=v1.21", "warn=baseline warn-version=v1.33"];
        both.relabel(level, &version, warn[random.usize(..warn.len())]).await;
        for _ in 0..MUTATIONS_PER_POLICY {
            let mut pod = if random.bool() { pod("{}") } else { pods[random.usize(..pods.len())].clone() };
            pod = mutations::mutate(pod, &mut random);
            let object = match random.u8(..4) {
                0 => json!({"kind": "PodTemplate", "metadata": {"name": "one"}, "template": pod}),
                _ => pod.set("kind", "Pod").take(),
            };
            both.try_create("mutations", &object).await;
        }
        for (subresource, patch) in mutations::updates(&mut random) {
            let name = &existing[random.usize(..existing.len())];
            both.ask("updates", "PATCH", &format!("{}/{name}{subresource}?dryRun=All", url("Pod")), &patch)
                .await;
        }
    }

    both.peer.send("DELETE", &format!("/api/v1/namespaces/{NAME}"), &json!({})).await;
    both.counts.iter().for_each(|((group, outcome), count)| println!("{group}, {outcome}: {count}"));
    both.checks.iter().for_each(|(check, count)| println!("failed {check}: {count}"));
    assert_eq!(both.disagreements, 0);
}

struct Comparison {
    ours: Cluster,
    peer: Peer,
    /// By the group of requests, and Kubernetes' answer.
    counts: BTreeMap<(&'static str, &'static str), usize>,
    checks: BTreeMap<String, usize>,
    disagreements: usize,
}

/// What Pod Security has said in an answer, without the details, which Flyball words differently.
#[derive(Debug, PartialEq)]
struct Verdict {
    code: u16,
    refusal: Option<String>,
    warnings: Vec<String>,
}

impl Comparison {
    async fn start() -> Self {
        let (ours, peer) = (Cluster::start().await, Peer::start());
        let mut both =
            Self { ours, peer, counts: BTreeMap::new(), checks: BTreeMap::new(), disagreements: 0 };
        let created =
            both.ask("namespaces", "POST", "/api/v1/namespaces", &json!({"metadata": {"name": NAME}})).await;
        assert_eq!(created.code, 201, "the namespace {NAME} must not exist");
        both.peer.probe_until(|verdict| verdict.code == 201).await;
        both
    }

    /// Returns once Kubernetes' cache shows the labels. They must differ in `enforce` from those before.
    async fn relabel(&mut self, level: &str, version: &str, warn: &str) {
        let patch = labels(&format!("enforce={level} enforce-version={version} warn= warn-version= {warn}"));
        self.ask("namespaces", "PATCH", &format!("/api/v1/namespaces/{NAME}"), &patch).await;
        let standard = format!("\"{level}:{version}\"");
        let is_in_force =
            |it: &Verdict| it.refusal.as_ref().map_or(level == "privileged", |it| it.contains(&standard));
        self.peer.probe_until(is_in_force).await;
    }

    async fn try_create(&mut self, group: &'static str, object: &Value) {
        self.ask(group, "POST", &format!("{}?dryRun=All", url(text(&object["kind"]))), object).await;
    }

    /// Returns Kubernetes' verdict.
    async fn ask(&mut self, group: &'static str, method: &str, url: &str, body: &Value) -> Verdict {
        let caller = self.ours.admin.with("content-type", content_type(method));
        let (ours, theirs) =
            tokio::join!(caller.send(method, url, body.to_string()), self.peer.send(method, url, body));
        let verdict = Verdict::of(&theirs);
        if Verdict::of(&ours) != verdict {
            self.disagreements += 1;
            println!("{method} {url} {body}");
            for (server, reply) in [("Flyball", &ours), ("Kubernetes", &theirs)] {
                println!("  {server}: {:?} {}", Verdict::of(reply), reply.json["message"]);
            }
        }
        let outcome = match &verdict {
            Verdict { refusal: Some(_), .. } => "refused",
            Verdict { code: 400.., .. } => "invalid",
            Verdict { warnings, .. } if !warnings.is_empty() => "warned",
            _ => "allowed",
        };
        *self.counts.entry((group, outcome)).or_default() += 1;
        let failed =
            verdict.refusal.iter().filter_map(|it| it.split_once("\": ")).flat_map(|(_, it)| it.split(", "));
        failed.for_each(|check| *self.checks.entry(check.into()).or_default() += 1);
        verdict
    }
}

impl Verdict {
    fn of(reply: &Reply) -> Self {
        let message = text(&reply.json["message"]);
        let refusal = message.find("violates PodSecurity").map(|start| without_details(&message[start..]));
        let warnings = warnings(reply).into_iter().filter_map(|warning| {
            if warning.starts_with("would violate PodSecurity") {
                Some(without_details(&warning))
            } else {
                warning.starts_with("existing").then_some(warning)
            }
        });
        Self { code: reply.code, refusal, warnings: warnings.collect() }
    }
}

fn without_details(message: &str) -> String {
    message.split(')').map(|check| check.split_once(" (").map_or(check, |(name, _)| name)).collect()
}

/// Kubernetes, through a `kubectl proxy` that sees to TLS and credentials.
struct Peer {
    proxy: Child,
    address: String,
    client: Client<HttpConnector, Body>,
}

impl Peer {
    fn start() -> Self {
        let mut proxy =
            Command::new("kubectl").args(["proxy", "--port=0"]).stdout(Stdio::piped()).spawn().unwrap();
        let mut greeting = String::new();
        BufReader::new(proxy.stdout.as_mut().unwrap()).read_line(&mut greeting).unwrap();
        let address = greeting.split_whitespace().last().expect("kubectl names its address").into();
        Self { proxy, address, client: Client::builder(TokioExecutor::new()).build_http() }
    }

    async fn send(&self, method: &str, url: &str, body: &Value) -> Reply {
        let request = Request::builder().method(method).uri(format!("http://{}{url}", self.address));
        let request = request.header("content-type", content_type(method)).body(body.to_string().into());
        Reply::read(self.client.request(request.unwrap()).await.unwrap().map(Body::new)).await
    }

    /// Offers a pod that only `privileged` allows.
    async fn probe_until(&self, is_expected: impl Fn(&Verdict) -> bool) {
        let (url, pod) = (format!("{}?dryRun=All", url("Pod")), with_host_path());
        for _ in 0..3000 {
            if is_expected(&Verdict::of(&self.send("POST", &url, &pod).await)) {
                return;
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        panic!("Kubernetes does not act on the namespace");
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        drop((self.proxy.kill(), self.proxy.wait()));
    }
}

fn content_type(method: &str) -> &'static str {
    if method == "PATCH" { "application/strategic-merge-patch+json" } else { "application/json" }
}

fn place_of(kind: &str) -> Option<(&'static str, &'static str)> {
    KINDS.iter().find(|(known, ..)| *known == kind).map(|&(_, group, template)| (group, template))
}

fn url(kind: &str) -> String {
    format!("/{}/namespaces/{NAME}/{}s", place_of(kind).unwrap().0, kind.to_lowercase())
}

/// The pods and workloads of the folder's YAML files, for the served version of their kind.
fn manifests() -> Vec<Value> {
    let folder = fs::read_dir(env::var_os("MANIFESTS").expect("MANIFESTS names a folder")).unwrap();
    let mut files = Vec::from_iter(folder.map(|entry| entry.unwrap().path()));
    files.retain(|file| file.extension().is_some_and(|it| it == "yaml"));
    files.sort();
    let documents = files.iter().flat_map(|file| read_all(&fs::read(file).unwrap()).unwrap());
    let mut objects =
        Vec::from_iter(documents.map(|it| it.value).filter(|it| place_of(text(&it["kind"])).is_some()));
    for object in &mut objects {
        object.unset("apiVersion");
        object.unset("metadata.namespace");
    }
    objects
}

/// The pod that a controller would make, less its references to objects that admission looks up.
fn pod_of(object: &Value) -> Value {
    let mut pod = match place_of(text(&object["kind"])).unwrap().1 {
        "" => object.clone(),
        path => at(object, path).clone(),
    };
    pod.ensure("metadata").set("name", "one");
    let spec = pod.set("kind", "Pod").ensure("spec");
    for field in ["serviceAccount", "serviceAccountName", "priorityClassName", "runtimeClassName"] {
        spec.unset(field);
    }
    for name in items(&object["spec"]["volumeClaimTemplates"]).iter().map(|claim| &claim["metadata"]["name"])
    {
        list_mut(spec, "volumes").push(json!({"name": name, "persistentVolumeClaim": {"claimName": name}}));
    }
    pod
}
