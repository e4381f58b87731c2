//! Walks the route table, so that a new route or resource is covered without a change here.

use std::{collections::HashMap, sync::Arc};

use expect_test::expect;
use flyball_api::{
    ApiError, ErrorReason, ResourceId,
    proto::{self, batched_write, write_outcome},
};
use futures::{FutureExt, StreamExt};
use prost::Message;
use serde_json::Value;

use super::{AuditFile, Caller, Cluster, framed, named};
use crate::{
    EdgeConfig, Limits,
    access::Access,
    edge::{
        grpc::Method,
        routes::{Credentials, Pattern, Permission, Route, Routes},
    },
    json::{items, text},
    registry::LEASES,
};

#[derive(Clone, Debug)]
enum Sample {
    Http(&'static str, String),
    Grpc(&'static str, Vec<u8>),
    Batched(Box<batched_write::Verb>),
}

/// A resource or subresource, as discovery lists it.
struct Listed {
    target: proto::Target,
    verbs: Vec<String>,
}

struct Walk {
    routes: Routes,
    listed: Vec<Listed>,
}

impl Walk {
    async fn new() -> Self {
        let cluster = Cluster::start().await;
        let access = Arc::new(Access::new(&crate::new_key().unwrap(), Default::default()));
        let routes = Routes::new(
            cluster.server.api(),
            &access,
            &Arc::default(),
            &Arc::default(),
            &Arc::default(),
            &Default::default(),
        );
        let mut listed = Vec::new();
        for path in cluster.admin.get("/openapi/v3").await.json["paths"].as_object().unwrap().keys() {
            let list = cluster.admin.get(&format!("/{path}")).await.json;
            let api_version = text(&list["groupVersion"]);
            let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
            for resource in items(&list["resources"]) {
                let name = text(&resource["name"]);
                let (plural, subresource) = name.split_once('/').unwrap_or((name, ""));
                let target = proto::Target {
                    resource: ResourceId::new(group, plural).to_string(),
                    version: version.into(),
                    namespace: if resource["namespaced"] == true { "default" } else { "" }.into(),
                    name: "sample".into(),
                    subresource: subresource.into(),
                };
                let verbs = items(&resource["verbs"]).iter().map(|verb| text(verb).into()).collect();
                listed.push(Listed { target, verbs });
            }
        }
        Self { routes, listed }
    }

    /// Requests for every route. `call_id` is that of a call which waits for a node's answer.
    fn samples(&self, call_id: &str) -> Vec<(&Route, Sample)> {
        let is_for = |route: &Route, target: &proto::Target| {
            matches!(route.pattern, Pattern::Resource { resource, subresource, .. }
                if (resource, subresource) == (&*target.resource, &*target.subresource))
        };
        let has_own_route = |target| self.routes.iter().any(|route| is_for(route, target));
        let mut all = Vec::new();
        for route in self.routes.iter() {
            let listed = |is_wanted: &dyn Fn(&Listed, &str) -> bool| -> Vec<Sample> {
                let uses = self.listed.iter().flat_map(|it| it.verbs.iter().map(move |verb| (it, verb)));
                uses.filter(|(it, verb)| is_wanted(it, verb))
                    .flat_map(|(it, verb)| on_each_protocol(&it.target, verb))
                    .collect()
            };
            let samples = match route.pattern {
                Pattern::Paths(paths) => paths
                    .iter()
                    .map(|&path| {
                        if path.starts_with("/grpc.") {
                            Sample::Grpc(path, vec![])
                        } else {
                            Sample::Http("GET", path.into())
                        }
                    })
                    .collect(),
                Pattern::Call(method) => vec![Sample::Grpc(method.path(), message(method, call_id))],
                Pattern::Resource { .. } => listed(&|it, _| is_for(route, &it.target)),
                Pattern::Aggregated => {
                    ["/apis/a.io/v1", "/apis/a.io/v1/things", "/apis/a.io/v1/things/b/c/d"]
                        .into_iter()
                        .flat_map(|path| ["GET", "POST"].map(|method| Sample::Http(method, path.into())))
                        .collect()
                }
                Pattern::AnyWatch => listed(&|_, verb| verb == "watch"),
                Pattern::AnyResource => {
                    let others: Vec<_> =
                        self.listed.iter().map(|it| &it.target).filter(|it| !has_own_route(it)).collect();
                    listed(&|it, verb| verb != "watch" && others.contains(&&it.target))
                }
                Pattern::AnyPath => ["/", "/apis", "/openapi/v3/api/v1", "/absent"]
                    .map(|path| Sample::Http("GET", path.into()))
                    .into(),
            };
            assert!(!samples.is_empty(), "discovery lists nothing for {:?}", route.pattern);
            all.extend(samples.into_iter().map(|sample| (route, sample)));
        }
        all
    }
}

fn on_each_protocol(target: &proto::Target, verb: &str) -> Vec<Sample> {
    let proto::Target { resource, version, namespace, name, subresource } = target.clone();
    let id = ResourceId::from(resource.as_str());
    let root = if id.group().is_empty() { "api".into() } else { format!("apis/{}", id.group()) };
    let scope = if namespace.is_empty() { String::new() } else { format!("namespaces/{namespace}/") };
    let collection = format!("/{root}/{version}/{scope}{}", id.plural());
    let object = format!("{collection}/{name}/{subresource}");
    let (target, json) = (Some(target.clone()), named("sample").to_string());
    let selection = Some(proto::Selection { resource, version, namespace, ..Default::default() });
    let grpc = |method: Method, message| Sample::Grpc(method.path(), message);
    match verb {
        "get" => {
            let request = proto::GetRequest { target, ..Default::default() };
            vec![Sample::Http("GET", object), grpc(Method::Get, request.encode_to_vec())]
        }
        "list" => {
            let request = proto::ListRequest { selection, ..Default::default() };
            vec![Sample::Http("GET", collection), grpc(Method::List, request.encode_to_vec())]
        }
        "watch" => {
            let request = proto::WatchRequest { selections: Vec::from_iter(selection), ..Default::default() };
            vec![Sample::Http("GET", collection + "?watch=1"), grpc(Method::Watch, request.encode_to_vec())]
        }
        "create" => {
            let request = proto::CreateRequest { target, json, options: None };
            vec![
                Sample::Http("POST", if subresource.is_empty() { collection } else { object }),
                grpc(Method::Create, request.encode_to_vec()),
                Sample::Batched(batched_write::Verb::Create(request).into()),
            ]
        }
        "update" => {
            let request = proto::ReplaceRequest { target, json, options: None };
            vec![Sample::Http("PUT", object), grpc(Method::Replace, request.encode_to_vec())]
        }
        "patch" => {
            let request = proto::PatchRequest { target, json, ..Default::default() };
            let alone = grpc(Method::Patch, request.encode_to_vec());
            vec![
                Sample::Http("PATCH", object),
                alone,
                Sample::Batched(batched_write::Verb::Patch(request).into()),
            ]
        }
        "delete" => {
            let request = proto::DeleteRequest { target, ..Default::default() };
            let alone = grpc(Method::Delete, request.encode_to_vec());
            vec![
                Sample::Http("DELETE", object),
                alone,
                Sample::Batched(batched_write::Verb::Delete(request).into()),
            ]
        }
        "deletecollection" => {
            let request = proto::DeleteCollectionRequest { selection, ..Default::default() };
            vec![Sample::Http("DELETE", collection), grpc(Method::DeleteCollection, request.encode_to_vec())]
        }
        _ => panic!("no sample has the verb {verb}"),
    }
}

/// Empty, unless the method needs a target.
fn message(method: Method, call_id: &str) -> Vec<u8> {
    let node = proto::Target { resource: "nodes".into(), name: "b".into(), ..Default::default() };
    match method {
        Method::Undo => proto::UndoRequest { target: Some(node), ..Default::default() }.encode_to_vec(),
        Method::Attend => proto::AttendRequest { nodes: vec![node.name] }.encode_to_vec(),
        Method::Answer => {
            proto::AnswerFrame { call_id: call_id.into(), ..Default::default() }.encode_to_vec()
        }
        _ => Vec::new(),
    }
}

impl Sample {
    /// Returns the reason of its refusal, if it is refused, and the audit id of the request.
    async fn send(&self, caller: &Caller) -> (Option<String>, String) {
        let response = match self {
            Self::Http(method, url) => caller.open(method, url, "{}").await,
            Self::Grpc(path, message) => caller.call(path, framed(message)).await,
            Self::Batched(write) => {
                let writes = vec![proto::BatchedWrite { verb: Some(*write.clone()) }];
                caller
                    .call(Method::Batch.path(), framed(&proto::BatchRequest { writes }.encode_to_vec()))
                    .await
            }
        };
        let header = |name| Some(response.headers().get(name)?.to_str().unwrap().to_owned());
        let (id, reason) = (header("audit-id").unwrap_or_default(), header("flyball-reason"));
        let reason = match self {
            Self::Http(..) if !response.status().is_success() => {
                Some(text(&super::Reply::read(response).await.json["reason"]).to_owned())
            }
            Self::Batched(_) if reason.is_none() => {
                let message = response.into_body().into_data_stream().next().await.unwrap().unwrap();
                match proto::BatchResponse::decode(&message[5..]).unwrap().outcomes.remove(0).result.unwrap()
                {
                    write_outcome::Result::Refused(refusal) => {
                        Some(ApiError::from(refusal).reason.as_str().into())
                    }
                    write_outcome::Result::Done(_) => None,
                }
            }
            _ => reason,
        };
        (reason, id)
    }

    fn is_for_leases(&self) -> bool {
        let encoded = match self {
            Self::Http(_, url) => return url.starts_with("/apis/coordination.k8s.io/"),
            Self::Grpc(path, _) if *path == Method::Campaign.path() => return true,
            Self::Grpc(_, message) => message.clone(),
            Self::Batched(write) => proto::BatchedWrite { verb: Some(*write.clone()) }.encode_to_vec(),
        };
        String::from_utf8_lossy(&encoded).contains(LEASES.as_str())
    }
}

/// Opens a node's tunnel, and leaves a call waiting in it for as long as the first value lives.
async fn pending_call(cluster: &Cluster) -> (impl Sized + use<>, String) {
    cluster.admin.create("/api/v1/nodes", named("a")).await;
    let request = proto::AttendRequest { nodes: vec!["a".into()] };
    let mut calls = cluster.node("a").grpc().nodes().attend(request).await.unwrap().into_inner();
    let admin = cluster.admin.clone();
    let mut usage = async move { admin.get("/apis/metrics.k8s.io/v1beta1/nodes/a").await }.boxed();
    assert!((&mut usage).now_or_never().is_none());
    let id = calls.message().await.unwrap().unwrap().id;
    ((calls, usage), id)
}

fn is_open_to_any_user(permission: Permission) -> bool {
    use Permission::{Authenticated, JoinToken, PerItem, Public};
    matches!(permission, Public | JoinToken | Authenticated | PerItem)
}

#[tokio::test(start_paused = true)]
async fn every_route_is_authenticated_authorized_and_audited() {
    let (walk, audit) = (Walk::new().await, AuditFile::new());
    let cluster = Cluster::start_with(audit.config()).await;
    cluster.add_absent_extension().await;
    let (_pending, call_id) = pending_call(&cluster).await;
    // Without these, a user may not even read discovery or ask about its own rights.
    assert_eq!(
        cluster.admin.delete("/apis/rbac.authorization.k8s.io/v1/clusterrolebindings").await.code,
        200
    );

    let mut sent = Vec::new();
    for (route, sample) in walk.samples(&call_id) {
        let (reason, id) = sample.send(&cluster.anonymous()).await;
        let is_needed = route.permission.credentials() != Credentials::None;
        assert_eq!(reason.as_deref() == Some("Unauthorized"), is_needed, "{sample:?}: {reason:?}");
        sent.push((id, None, reason, sample.clone()));

        let (reason, id) = sample.send(&cluster.user("nobody", &[])).await;
        let is_forbidden = reason.as_deref() == Some("Forbidden");
        assert_eq!(is_forbidden, !is_open_to_any_user(route.permission), "{sample:?}: {reason:?}");
        sent.push((id, is_needed.then_some("nobody"), reason, sample));
    }

    let events = audit.events();
    let by_id: HashMap<&str, &Value> = events.iter().map(|event| (text(&event["auditID"]), event)).collect();
    let by_batch: HashMap<&str, &Value> =
        events.iter().map(|event| (text(&event["annotations"]["flyball/batch"]), event)).collect();
    assert_eq!(by_id.len(), events.len());
    for (id, user, reason, sample) in sent {
        let is_batched = matches!(sample, Sample::Batched(_)) && user.is_some();
        let event = if is_batched { by_batch[&*id] } else { by_id[&*id] };
        assert_eq!(event["responseStatus"]["reason"].as_str(), reason.as_deref(), "{sample:?}");
        assert!(user.is_none_or(|user| event["user"]["username"] == user), "{event}");
    }
}

#[tokio::test(start_paused = true)]
async fn every_route_is_limited() {
    type IsLimited = fn(&Route, &Sample) -> bool;
    let (walk, limits) = (Walk::new().await, Limits::default());
    let cases: [(Limits, IsLimited); 3] = [
        (Limits { open_requests: 0, ..limits }, |route, _| route.permission != Permission::Public),
        (Limits { requests_in_flight: 0, ..limits }, |route, sample| {
            route.class.is_queued() && !sample.is_for_leases()
        }),
        // The tunnel of the pending call takes the only one.
        (Limits { open_streams: 1, ..limits }, |route, _| route.class.is_stream()),
    ];
    for (limits, is_limited) in cases {
        let cluster = Cluster::start_with(EdgeConfig { limits, audit_log: None }).await;
        cluster.add_absent_extension().await;
        let pending = if limits.open_streams == 1 { Some(pending_call(&cluster).await) } else { None };
        let allowed_everything = cluster.user("system:kube-scheduler", &["system:masters"]);
        for (route, sample) in walk.samples(pending.as_ref().map_or("", |(_, id)| id)) {
            if is_limited(route, &sample) {
                let (reason, _) = sample.send(&allowed_everything).await;
                assert_eq!(
                    reason.as_deref(),
                    Some(ErrorReason::TooManyRequests.as_str()),
                    "{sample:?} {limits:?}"
                );
            }
        }
    }
}

/// The two tests above believe the table, so each exception in it is spelled out here.
#[tokio::test]
async fn few_routes_need_no_role_or_skip_the_queue() {
    let routes = Walk::new().await.routes;
    let exceptions =
        routes.iter().filter(|route| is_open_to_any_user(route.permission) || !route.class.is_queued());
    let lines = exceptions.map(|Route { pattern, permission, class, .. }| match pattern {
        Pattern::Paths(paths) => format!("{permission:?} {class:?} {}\n", paths.join(" ")),
        _ => format!("{permission:?} {class:?} {pattern:?}\n"),
    });
    expect![[r#"
        Public Probe /healthz /readyz /livez /healthz/ping /readyz/ping /livez/ping /version /version/
        Role Probe /metrics
        Authenticated Stream /grpc.health.v1.Health/Check /grpc.health.v1.Health/Watch /grpc.reflection.v1.ServerReflection/ServerReflectionInfo /grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo
        PerItem Batch Call(Batch)
        PerItem Unary Call(History)
        Role Tunnel Call(Attend)
        Role Tunnel Call(Answer)
        JoinToken Unary Call(Join)
    "#]]
    .assert_eq(&lines.collect::<String>());
}

#[tokio::test]
async fn every_call_in_proto_has_a_sample() {
    let walk = Walk::new().await;
    let samples = walk.samples("");
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../proto/flyball/v1");
    let files =
        std::fs::read_dir(folder).unwrap().map(|file| std::fs::read_to_string(file.unwrap().path()).unwrap());
    let source: String = files.collect();
    let calls: Vec<_> = source
        .lines()
        .filter_map(|line| Some(line.trim().strip_prefix("rpc ")?.split_once('(')?.0))
        .collect();
    assert_eq!(calls.len(), Method::ALL.len());
    for call in calls {
        let is_call =
            |sample: &Sample| matches!(sample, Sample::Grpc(path, _) if path.ends_with(&format!("/{call}")));
        assert!(samples.iter().any(|(_, sample)| is_call(sample)), "{call}");
    }
}
