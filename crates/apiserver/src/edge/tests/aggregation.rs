//! APIServices, on the real clock, against an HTTPS server on loopback that believes only the front proxy.

use std::{collections::BTreeMap, sync::Arc};

use axum::{
    Router,
    body::Body,
    extract::Request,
    response::{IntoResponse, Redirect},
};
use base64::prelude::{BASE64_STANDARD, Engine};
use flyball_api::{Kind, ObjectKey, kinds::PodMetrics, proto::Selection};
use flyball_daemon::tls::provider;
use futures::{StreamExt, stream};
use hyper::server::conn::http1;
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use itertools::Itertools;
use rustls::{
    RootCertStore,
    pki_types::{CertificateDer, pem::PemObject},
    server::WebPkiClientVerifier,
};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy, split},
    net::TcpListener,
    sync::mpsc,
};
use tokio_rustls::TlsAcceptor;

use super::{Cluster, named};
use crate::{
    Detail, Target,
    json::{items, text},
    pki::FrontProxy,
    registry::API_SERVICES,
    write::Intent,
};

const REGISTRATIONS: &str = "/apis/apiregistration.k8s.io/v1/apiservices";
const AUTHENTICATION: &str = "/api/v1/namespaces/kube-system/configmaps/extension-apiserver-authentication";
const SERVICES: &str = "/api/v1/namespaces/default/services";
const THINGS: &str = "/apis/a.io/v1/namespaces/default/things";
const ALL_IN_ONE: &str = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList";

impl Cluster {
    fn serve_api_services(&self) {
        self.server.serve_api_services(FrontProxy::derive(b"key").unwrap(), "root".into());
    }

    /// Registers `a.io/v1` for a Service that does not exist. It makes no request, so no limit is in its way.
    pub async fn add_absent_extension(&self) {
        self.serve_api_services();
        let (target, object) =
            (Target::new(API_SERVICES, ObjectKey::default()), registration("a.io", "v1", json!({})));
        self.server.api().writer().write_as_server(target, Intent::Create(object.into())).await.unwrap();
        self.await_reason("v1.a.io", "ServiceNotFound").await;
    }

    /// Returns the message of the condition.
    async fn await_reason(&self, name: &str, reason: &str) -> String {
        let cache = self.server.api().cache();
        let condition = || {
            let object = cache.get(&API_SERVICES, &ObjectKey::cluster_wide(name)).unwrap();
            object.to_value(Detail::Full)["status"]["conditions"][0].clone()
        };
        cache.wait_until(|| condition()["reason"] == reason).await;
        text(&condition()["message"]).into()
    }

    /// A version of a group, as discovery lists it all in one.
    async fn listed(&self, group: &str) -> Value {
        let groups = self.admin.with("accept", ALL_IN_ONE).get("/apis").await.json;
        items(&groups["items"])
            .iter()
            .find(|it| it["metadata"]["name"] == group)
            .map_or(Value::Null, |it| it["versions"][0].clone())
    }
}

fn registration(group: &str, version: &str, mut spec: Value) -> Value {
    (spec["group"], spec["version"]) = (group.into(), version.into());
    (spec["groupPriorityMinimum"], spec["versionPriority"]) = (100.into(), 100.into());
    spec["service"]["namespace"] = "default".into();
    spec["service"]["name"] = "extension".into();
    json!({"metadata": {"name": format!("{version}.{group}")}, "spec": spec})
}

struct Rig {
    cluster: Cluster,
    port: u16,
    bundle: String,
    deleted: mpsc::UnboundedReceiver<String>,
}

impl Rig {
    async fn start() -> Self {
        let cluster = Cluster::start().await;
        let mut published = cluster.admin.watch("/api/v1/namespaces/kube-system/configmaps?watch=1").await;
        cluster.serve_api_services();
        let authority =
            published.next().await.unwrap()["object"]["data"]["requestheader-client-ca-file"].take();
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_slice(text(&authority).as_bytes()).unwrap()).unwrap();
        let clients = WebPkiClientVerifier::builder_with_provider(roots.into(), provider()).build().unwrap();
        let own = rcgen::generate_simple_self_signed(["extension.default.svc".into()]).unwrap();
        let tls = rustls::ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .unwrap();
        let tls = tls
            .with_client_cert_verifier(clients)
            .with_single_cert(vec![own.cert.der().clone()], own.signing_key.into());

        let (acceptor, (deletions, deleted)) =
            (TlsAcceptor::from(Arc::new(tls.unwrap())), mpsc::unbounded_channel());
        let routes =
            TowerToHyperService::new(Router::new().fallback(move |request| answer(request, deletions)));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                let Ok(stream) = acceptor.accept(socket).await else { continue };
                tokio::spawn(
                    http1::Builder::new()
                        .serve_connection(TokioIo::new(stream), routes.clone())
                        .with_upgrades(),
                );
            }
        });
        let rig = Self { cluster, port, bundle: BASE64_STANDARD.encode(own.cert.pem()), deleted };
        rig.add_service().await;
        rig
    }

    async fn add_service(&self) {
        let spec = json!({"type": "ExternalName", "externalName": "localhost"});
        self.cluster.admin.create(SERVICES, json!({"metadata": {"name": "extension"}, "spec": spec})).await;
    }

    async fn register(&self, group: &str, version: &str) {
        let spec = json!({"service": {"port": self.port}, "caBundle": self.bundle});
        self.cluster.admin.create(REGISTRATIONS, registration(group, version, spec)).await;
        self.cluster.await_reason(&format!("{version}.{group}"), "Passed").await;
    }
}

/// Describes itself, and otherwise says what it was asked.
async fn answer(mut request: Request, deletions: mpsc::UnboundedSender<String>) -> axum::response::Response {
    let url = request.uri().to_string();
    let document = match url.rsplit_once('/').unwrap() {
        ("/apis/a.io", _) => json!({"resources": [
            {"name": "things", "kind": "Thing", "namespaced": true, "verbs": ["get", "deletecollection", 7], "shortNames": 1},
            {"name": "pods/load", "kind": "MetricValueList", "namespaced": true, "verbs": ["get"]},
        ]}),
        ("/openapi", "v2") => json!({
            "paths": {"/apis/a.io/v1/things": {"parameters": [{"$ref": "#/parameters/p"}]}, "/api/v1/pods": {}},
            "parameters": {"p": {"name": "body", "in": "body", "schema": {"$ref": "#/definitions/io.a.Thing"}}},
            "definitions": {"io.a.Thing": {"type": "object"}, "io.k8s.api.core.v1.Pod": {}},
        }),
        ("/openapi", "v3") => {
            json!({"paths": {"apis/a.io/v1": {"serverRelativeURL": "/openapi/v3/apis/a.io/v1?hash=1"}}})
        }
        (_, "away") => return Redirect::temporary("https://localhost/").into_response(),
        (_, "things?watch=1") => {
            let events = stream::iter([Ok::<_, String>("{\"type\": \"ADDED\"}\n")]).chain(stream::pending());
            return Body::from_stream(events).into_response();
        }
        (_, "console") => {
            let upgraded = hyper::upgrade::on(&mut request);
            tokio::spawn(async move {
                let (mut reader, mut writer) = split(TokioIo::new(upgraded.await.unwrap()));
                copy(&mut reader, &mut writer).await
            });
            let headers = [("connection", "Upgrade"), ("upgrade", "echo")];
            return (http::StatusCode::SWITCHING_PROTOCOLS, headers).into_response();
        }
        _ => {
            let sent = request.headers().clone();
            let values = |name| sent.get_all(name).iter().map(|value| value.to_str().unwrap()).join(", ");
            let headers: BTreeMap<_, _> = sent.keys().map(|name| (name.to_string(), values(name))).collect();
            let method = request.method().to_string();
            let body = axum::body::to_bytes(request.into_body(), 1 << 20).await.unwrap();
            if method == "DELETE" {
                deletions.send(url.clone()).unwrap();
            }
            let measured = json!([{"metadata": {"name": "theirs"}, "containers": []}]);
            json!({"request": format!("{method} {url} {}", body.escape_ascii()), "headers": headers, "items": measured})
        }
    };
    document.to_string().into_response()
}

#[tokio::test]
async fn a_request_arrives_as_its_user_and_only_if_that_user_may_send_it() {
    let rig = Rig::start().await;
    rig.register("a.io", "v1").await;
    let Cluster { admin, .. } = &rig.cluster;
    let rule = json!({"apiGroups": ["a.io"], "resources": ["*"], "verbs": ["get", "list", "create"]});
    let rbac = "/apis/rbac.authorization.k8s.io/v1/namespaces/default";
    admin.create(&format!("{rbac}/roles"), json!({"metadata": {"name": "a"}, "rules": [rule]})).await;
    let binding = json!({"metadata": {"name": "a"}, "roleRef": {"kind": "Role", "name": "a"}, "subjects": [{"kind": "User", "name": "ada"}]});
    admin.create(&format!("{rbac}/rolebindings"), binding).await;

    let ada = rig
        .cluster
        .user("ada", &["staff"])
        .with("x-remote-group", "system:masters")
        .with("x-remote-extra-a", "b");
    let seen = ada
        .with("authorization", "Bearer secret")
        .send("POST", &format!("{THINGS}?dryRun=All"), "body")
        .await
        .json;
    assert_eq!(seen["request"], format!("POST {THINGS}?dryRun=All body"));
    let about_user = ["x-remote-user", "x-remote-group", "x-remote-extra-a", "authorization"]
        .map(|it| text(&seen["headers"][it]));
    assert_eq!(about_user, ["ada", "staff, system:authenticated", "", ""]);

    for (path, code) in [
        ("default/ingresses.networking.k8s.io/web/hits", 200),
        ("default/pods/*/load", 200),
        ("default/things/a/ports/22/tcp", 200),
        ("default/things/a/b/../../../../other/things", 400),
        ("default/things/a/b%2F..", 400),
        ("default/things/away", 503),
        ("default/things?watch=1", 403),
        ("other/things", 403),
    ] {
        assert_eq!(ada.get(&format!("/apis/a.io/v1/namespaces/{path}")).await.code, code, "{path}");
    }
    // Go would drop a parameter with a semicolon, which may be the selector by which the request was authorized.
    let seen = ada.get(&format!("{THINGS}?fieldSelector=metadata.name=a;b")).await.json;
    assert_eq!(seen["request"], format!("GET {THINGS}?fieldSelector=metadata.name%3Da%3Bb "));
    let padded = rig.cluster.user("ada", &[" system:masters"]).get(THINGS).await;
    assert!(padded.text.contains("cannot be sent in a header"), "{}", padded.text);
}

#[tokio::test]
async fn watches_and_upgrades_pass_through_and_end_with_the_server() {
    let rig = Rig::start().await;
    rig.register("a.io", "v1").await;
    let mut watch = rig.cluster.admin.watch(&format!("{THINGS}?watch=1")).await;
    assert_eq!(watch.next().await.unwrap()["type"], "ADDED");
    let mut console = rig.cluster.admin.upgrade(&format!("{THINGS}/a/console"), "Upgrade: echo").await;
    console.write_all(b"!").await.unwrap();
    assert_eq!(console.read_u8().await.unwrap(), b'!');
    rig.cluster.server.shut_down();
    assert!(watch.next().await.is_none() && console.read_u8().await.is_err());
}

#[tokio::test]
async fn discovery_and_openapi_follow_the_servers_availability() {
    let rig = Rig::start().await;
    rig.register("a.io", "v1").await;
    let (cluster, admin) = (&rig.cluster, &rig.cluster.admin);
    assert_eq!(admin.get("/apis/a.io").await.json["preferredVersion"]["groupVersion"], "a.io/v1");
    assert_eq!(admin.get("/apis/a.io/v1").await.json["resources"][0]["name"], "things");
    let listed = cluster.listed("a.io").await;
    assert_eq!(listed["resources"][0]["subresources"][0]["subresource"], "load");
    assert_eq!(
        listed["resources"][1]["responseKind"],
        json!({"group": "a.io", "version": "v1", "kind": "Thing"})
    );
    assert_eq!(listed["resources"][1]["verbs"], json!(["get", "deletecollection"]));
    let v2 = admin.get("/openapi/v2").await.json;
    assert_eq!(v2["paths"]["/apis/a.io/v1/things"]["parameters"][0]["name"], "body");
    assert!(v2["definitions"]["io.a.Thing"].is_object() && v2["paths"]["/api/v1/pods"]["get"].is_object());
    assert!(v2["definitions"]["io.k8s.api.core.v1.Pod"]["properties"].is_object());
    let url = admin.get("/openapi/v3").await.json["paths"]["apis/a.io/v1"]["serverRelativeURL"].take();
    assert_eq!(admin.get(text(&url)).await.json["request"], "GET /openapi/v3/apis/a.io/v1 ");

    admin.delete(&format!("{SERVICES}/extension")).await;
    cluster.await_reason("v1.a.io", "ServiceNotFound").await;
    let refusal = admin.get(THINGS).await;
    assert!(refusal.code == 503 && refusal.text.contains("v1.a.io is unavailable"), "{}", refusal.text);
    assert_eq!(cluster.listed("a.io").await, json!({"version": "v1", "freshness": "Stale", "resources": []}));
    assert!(admin.get("/openapi/v2").await.json["definitions"]["io.a.Thing"].is_null());
    assert!(admin.get("/openapi/v3").await.json["paths"]["apis/a.io/v1"].is_null());

    admin.delete(&format!("{REGISTRATIONS}/v1.a.io")).await;
    while admin.get(THINGS).await.code != 404 {
        tokio::task::yield_now().await;
    }
    assert!(cluster.listed("a.io").await.is_null());
}

#[tokio::test]
async fn the_condition_says_what_is_wrong() {
    let rig = Rig::start().await;
    let (cluster, url) = (&rig.cluster, format!("{REGISTRATIONS}/v1.a.io"));
    let stranger = rcgen::generate_simple_self_signed(["extension.default.svc".into()]).unwrap().cert.pem();
    let spec = json!({"service": {"port": rig.port}, "caBundle": BASE64_STANDARD.encode(stranger)});
    cluster.admin.create(REGISTRATIONS, registration("a.io", "v1", spec)).await;
    let message = cluster.await_reason("v1.a.io", "FailedDiscoveryCheck").await;
    assert!(message.contains("certificate"), "{message}");
    cluster.admin.merge(&url, json!({"spec": {"caBundle": null, "insecureSkipTLSVerify": true}})).await;
    cluster.await_reason("v1.a.io", "Passed").await;

    let service = format!("{SERVICES}/extension");
    let ports =
        |port: u16| json!({"spec": {"type": "ClusterIP", "externalName": null, "ports": [{"port": port}]}});
    cluster.admin.merge(&service, ports(1)).await;
    cluster.await_reason("v1.a.io", "ServicePortError").await;
    cluster.admin.merge(&service, ports(rig.port)).await;
    cluster.await_reason("v1.a.io", "MissingEndpoints").await;
    cluster.admin.merge(&url, json!({"spec": {"service": null, "insecureSkipTLSVerify": null}})).await;
    cluster.await_reason("v1.a.io", "Local").await;
    assert_eq!(cluster.admin.get(THINGS).await.code, 404);

    cluster.admin.create(REGISTRATIONS, registration("batch", "v1", json!({}))).await;
    cluster.await_reason("v1.batch", "BuiltIn").await;
    assert_eq!(cluster.admin.get("/apis/batch/v1/jobs").await.json["kind"], "JobList");
}

#[tokio::test]
async fn a_metrics_server_takes_over_on_both_protocols_while_it_is_available() {
    let rig = Rig::start().await;
    rig.register("metrics.k8s.io", "v1beta1").await;
    let admin = &rig.cluster.admin;
    let counts = async || {
        let over_http = admin.get("/apis/metrics.k8s.io/v1beta1/pods").await;
        let over_grpc = admin.grpc().list_all(Selection::all(PodMetrics::resource())).await.unwrap();
        (over_http.code, items(&over_http.json["items"]).len(), over_grpc.len())
    };
    assert_eq!(counts().await, (200, 1, 1));
    admin.delete(&format!("{SERVICES}/extension")).await;
    rig.cluster.await_reason("v1beta1.metrics.k8s.io", "ServiceNotFound").await;
    assert_eq!(counts().await, (200, 0, 0));
    assert_eq!(rig.cluster.listed("metrics.k8s.io").await["freshness"], "Current");
}

#[tokio::test]
async fn a_deleted_namespace_is_cleared_once_the_server_is_back() {
    let mut rig = Rig::start().await;
    rig.register("a.io", "v1").await;
    let admin = rig.cluster.admin.clone();
    admin.create("/api/v1/namespaces", named("shop")).await;
    admin.delete(&format!("{SERVICES}/extension")).await;
    rig.cluster.await_reason("v1.a.io", "ServiceNotFound").await;
    admin.delete("/api/v1/namespaces/shop").await;
    admin.merge(&format!("{REGISTRATIONS}/v1.a.io"), json!({"spec": {"service": {"name": "absent"}}})).await;
    rig.add_service().await;
    admin
        .merge(&format!("{REGISTRATIONS}/v1.a.io"), json!({"spec": {"service": {"name": "extension"}}}))
        .await;
    assert_eq!(rig.deleted.recv().await.unwrap(), "/apis/a.io/v1/namespaces/shop/things");
}

#[tokio::test]
async fn the_front_proxys_authority_is_put_back() {
    let Rig { cluster, .. } = Rig::start().await;
    let mut changes = cluster.admin.watch("/api/v1/namespaces/kube-system/configmaps?watch=1").await;
    let original = changes.next().await.unwrap()["object"]["data"].take();
    cluster.admin.merge(AUTHENTICATION, json!({"data": {"requestheader-allowed-names": "[]"}})).await;
    assert_ne!(changes.next().await.unwrap()["object"]["data"], original);
    assert_eq!(changes.next().await.unwrap()["object"]["data"], original);
    cluster.admin.delete(AUTHENTICATION).await;
    assert_eq!(changes.skip(1).next().await.unwrap()["object"]["data"], original);
}
