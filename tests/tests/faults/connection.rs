//! The same four calls on either protocol. Key N is the ConfigMap `kN`, and its value is in its data.

use axum::http::{Method, Request};
use flyball_api::{ApiError, ErrorReason, Kind, ObjectKey, kinds::ConfigMap, proto};
use flyball_client::{Client, Kubeconfig};
use futures::{StreamExt, TryStreamExt, stream, stream::LocalBoxStream};
use serde::Deserialize;
use serde_json::{Value as Json, json};

use crate::{
    history::{Change, Key, Revision, Value},
    rest::RestClient,
};

const PATH: &str = "/api/v1/namespaces/default/configmaps";
const LABEL: &str = "workload";

pub enum Connection {
    Grpc(Client),
    Rest(Box<RestClient>),
}

#[derive(Debug)]
pub enum Failure {
    /// The server says that it did nothing. This is its HTTP code.
    Refused(u16),
    Unanswered,
}

pub const NOT_FOUND: u16 = 404;
pub const EXPIRED: u16 = 410;

impl Connection {
    pub fn rest(config: &Kubeconfig, server: &str) -> Self {
        Self::Rest(Box::new(RestClient::new(config, server)))
    }

    pub async fn get(&self, key: Key) -> Result<Change, Failure> {
        let object = match self {
            Self::Grpc(client) => {
                parse(&client.get(proto::GetRequest { target: target(key), ..Default::default() }).await?)
            }
            Self::Rest(client) => client.request(request(Method::GET, &format!("/k{key}"), "")).await?,
        };
        Ok(read(&object))
    }

    pub async fn list(&self) -> Result<(Revision, Vec<Change>), Failure> {
        match self {
            Self::Grpc(client) => {
                let mut request =
                    proto::ListRequest { selection: Some(selection()), limit: 4, ..Default::default() };
                let mut found = Vec::new();
                loop {
                    let page = client.list(request.clone()).await?;
                    found.extend(page.objects.iter().map(|object| read(&parse(object))));
                    if page.continue_token.is_empty() {
                        return Ok((page.revision, found));
                    }
                    request.continue_token = page.continue_token;
                }
            }
            Self::Rest(client) => {
                let list: Json =
                    client.request(request(Method::GET, &format!("?labelSelector={LABEL}"), "")).await?;
                Ok((revision_of(&list), list["items"].as_array().unwrap().iter().map(read).collect()))
            }
        }
    }

    /// Creates the key if it `replaces` nothing.
    pub async fn put(
        &self,
        key: Key,
        value: Value,
        bytes: usize,
        replaces: Option<Revision>,
    ) -> Result<Revision, Failure> {
        let version = replaces.map(|revision| revision.to_string());
        let json = json!({
            "apiVersion": "v1", "kind": "ConfigMap",
            "metadata": {"name": format!("k{key}"), "labels": {LABEL: ""}, "resourceVersion": version},
            "data": {"value": value.to_string(), "bytes": bytes.to_string(), "padding": padding(value, bytes)},
        });
        let (target, json, options) = (target(key), json.to_string(), None);
        Ok(match (self, replaces) {
            (Self::Grpc(client), None) => {
                client.create(proto::CreateRequest { target, json, options }).await?.revision
            }
            (Self::Grpc(client), _) => {
                client.replace(proto::ReplaceRequest { target, json, options }).await?.revision
            }
            (Self::Rest(client), None) => {
                revision_of(&client.request(request(Method::POST, "", &json)).await?)
            }
            (Self::Rest(client), _) => {
                revision_of(&client.request(request(Method::PUT, &format!("/k{key}"), &json)).await?)
            }
        })
    }

    /// Only gRPC tells the revision of a deletion.
    pub async fn delete(&self, key: Key, replaces: Revision) -> Result<Option<Revision>, Failure> {
        match self {
            Self::Grpc(client) => {
                let deletion = Some(proto::Deletion { if_revision: Some(replaces), ..Default::default() });
                let request = proto::DeleteRequest { target: target(key), deletion, options: None };
                Ok(Some(client.delete(request).await?.revision))
            }
            Self::Rest(client) => {
                let options = json!({"preconditions": {"resourceVersion": replaces.to_string()}}).to_string();
                client.request(request(Method::DELETE, &format!("/k{key}"), &options)).await?;
                Ok(None)
            }
        }
    }

    pub async fn watch(
        &self,
        after: Revision,
    ) -> Result<LocalBoxStream<'_, Result<Change, Failure>>, Failure> {
        let deleted = |object: &Json| Change { value: None, ..read(object) };
        match self {
            Self::Grpc(client) => {
                let request = proto::WatchRequest {
                    selections: vec![selection()],
                    resume_after: after,
                    ..Default::default()
                };
                let change =
                    move |change: proto::Change| match (change.r#type(), parse(&change.object.unwrap())) {
                        (proto::change::Type::Deleted, object) => Ok(deleted(&object)),
                        (_, object) => Ok(read(&object)),
                    };
                let messages =
                    client.watch(request).await?.map_err(|status| Failure::from(ApiError::from(status)));
                Ok(messages
                    .map_ok(move |it| stream::iter(it.changes).map(change))
                    .try_flatten()
                    .boxed_local())
            }
            Self::Rest(client) => {
                let query = format!("?watch=true&labelSelector={LABEL}&resourceVersion={after}");
                let events = client.watch(request(Method::GET, &query, "")).await?;
                let change = move |event: Result<Json, Failure>| {
                    let event = event?;
                    let object = &event["object"];
                    match event["type"].as_str().unwrap() {
                        "ADDED" | "MODIFIED" => Ok(read(object)),
                        "DELETED" => Ok(deleted(object)),
                        "ERROR" => Err(Failure::Refused(u16::deserialize(&object["code"]).unwrap())),
                        other => panic!("{other} was not asked for"),
                    }
                };
                Ok(events.map(change).boxed_local())
            }
        }
    }
}

/// Differs from value to value, so that a mixture of two shows.
fn padding(value: Value, bytes: usize) -> String {
    format!("{value:08}").repeat(bytes / 8)
}

fn read(object: &Json) -> Change {
    let field = |name| object["data"][name].as_str().unwrap();
    let value = field("value").parse().unwrap();
    assert!(field("padding") == padding(value, field("bytes").parse().unwrap()), "value {value} is damaged");
    let key = object["metadata"]["name"].as_str().unwrap()[1..].parse().unwrap();
    Change { key, value: Some(value), revision: revision_of(object) }
}

fn revision_of(object: &Json) -> Revision {
    object["metadata"]["resourceVersion"].as_str().unwrap().parse().unwrap()
}

fn parse(object: &proto::Object) -> Json {
    serde_json::from_str(&object.json).unwrap()
}

fn target(key: Key) -> Option<proto::Target> {
    Some(proto::Target::new(ConfigMap::resource(), &ObjectKey::new("default", format!("k{key}"))))
}

fn selection() -> proto::Selection {
    proto::Selection::all(ConfigMap::resource()).namespace("default").labels(LABEL)
}

fn request(method: Method, rest_of_path: &str, body: &str) -> Request<String> {
    let head = Request::builder().method(method).uri(format!("{PATH}{rest_of_path}"));
    head.header("content-type", "application/json").body(body.into()).unwrap()
}

impl From<ApiError> for Failure {
    fn from(error: ApiError) -> Self {
        assert_ne!(error.reason, ErrorReason::InternalError, "{error}");
        if error.is_outcome_unknown() { Self::Unanswered } else { Self::Refused(error.reason.http_code()) }
    }
}
