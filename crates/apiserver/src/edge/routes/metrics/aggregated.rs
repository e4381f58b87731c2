//! The metrics of an aggregated server, for a caller over gRPC. A request over HTTP is simply passed on.

use flyball_api::{ApiError, ErrorReason, document};
use http::{Method, StatusCode};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;

use super::{API_VERSION, find};
use crate::{
    Answer, User,
    aggregator::Extension,
    edge::{
        reply::Reply,
        request::{Operation, no_such_method},
    },
    json::{items, text},
};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-');

pub async fn ask(extension: &Extension, user: &User, operation: Operation) -> Result<Reply, ApiError> {
    let collection = |namespace: &str, plural: &str| match namespace {
        "" => format!("/apis/{API_VERSION}/{plural}"),
        _ => format!("/apis/{API_VERSION}/namespaces/{}/{plural}", utf8_percent_encode(namespace, ESCAPED)),
    };
    match operation {
        Operation::Get { target, .. } => {
            let collection = collection(&target.key.namespace, target.resource.plural());
            let path = format!("{collection}/{}", utf8_percent_encode(&target.key.name, ESCAPED));
            Ok(Reply::Object(target.resource, Answer::Document(get(extension, user, &path).await?)))
        }
        Operation::List(selection, _) => {
            let query = [
                ("labelSelector", selection.labels.to_string()),
                ("fieldSelector", selection.fields.to_string()),
            ];
            let query = serde_urlencoded::to_string(query).map_err(ApiError::internal)?;
            let path = format!("{}?{query}", collection(&selection.namespace, selection.resource.plural()));
            Ok(Reply::Documents(
                find(&selection.resource)?,
                items(&get(extension, user, &path).await?["items"]).to_vec(),
            ))
        }
        _ => Err(no_such_method()),
    }
}

async fn get(extension: &Extension, user: &User, path: &str) -> Result<Value, ApiError> {
    let answer = extension.available()?.client.exchange(user, Method::GET, path).await;
    let answer = answer.map_err(|error| extension.unavailable(error))?;
    let body = document::read_json(answer.body()).map_err(|error| extension.unavailable(error))?.value;
    match answer.status() {
        StatusCode::OK if body.is_object() => Ok(body),
        StatusCode::NOT_FOUND => Err(ApiError::new(ErrorReason::NotFound, text(&body["message"]))),
        status => {
            Err(extension.unavailable(format_args!("it answered {status}: {}", text(&body["message"]))))
        }
    }
}
