//! The Kubernetes HTTP API, as a protocol: from a method, a URL and a body to a request, and from a reply to bytes.

mod body;
mod list;
mod path;
mod watch;

use std::sync::Arc;

use axum::body::Body;
use flyball_api::ApiError;
use http::{
    HeaderValue, StatusCode,
    header::{CONTENT_TYPE, RETRY_AFTER, WARNING},
    request::Parts,
};
use jiff::Timestamp;
use serde_json::{Value, json};

pub use self::path::{PathStyle, split_proxied};
use super::{
    head::{
        Head, Query,
        media::{self, JSON, YAML},
    },
    limits::{BodyReader, Content},
    reply::{Format, Reply, Style, View},
    request::{Operation, Options, Request, RequestTarget, Verb, no_such_method},
    table::{self, Table},
};
use crate::{
    Answer, Detail, Effect, Object, Progress, User, clock::Clock, registry::no_such_resource, rope::Rope,
};

/// Python's client refuses a response with more than a hundred headers.
const MAX_WARNINGS: usize = 50;
/// Warnings are cut to this length only if together they exceed `MAX_UNCUT_WARNINGS_BYTES`.
const MAX_WARNING_CHARACTERS: usize = 512;
/// Half of what Node.js allows for all of a response's headers.
const MAX_UNCUT_WARNINGS_BYTES: usize = 8192;

type Response = http::Response<Content>;

pub fn parse(user: Arc<User>, parts: Parts, body: Body, style: PathStyle) -> Result<Request, ApiError> {
    let (path, query) = match split_proxied(parts.uri.path()) {
        // The rest of the URL is for another server to read.
        Some((proxy, _)) => (proxy, Query::default()),
        None => (parts.uri.path(), Query::parse(parts.uri.query().unwrap_or_default())?),
    };
    let (verb, named) = path::parse(&parts.method, path, &query, style)?;
    let target = match (&verb, &named) {
        (_, None) => RequestTarget::Path(parts.uri.path().into()),
        (Verb::List | Verb::Watch | Verb::DeleteCollection, Some(target)) => {
            RequestTarget::Collections(vec![query.selection(target)?])
        }
        (_, Some(target)) => RequestTarget::Object(target.clone()),
    };
    let options = Options::Http(Box::new(Head { parts, query, target: named }));
    Ok(Request { user, verb, target, options, body: BodyReader::new(body) })
}

pub fn decode(
    head: &Head,
    verb: &Verb,
    target: RequestTarget,
    body: &[u8],
) -> Result<(Operation, Style), ApiError> {
    let (mut style, query) = (head.negotiate()?, &head.query);
    let only = |mut selections: Vec<_>| selections.pop().ok_or_else(no_such_resource);
    let operation = match (verb, target) {
        (Verb::Get, RequestTarget::Object(target)) => {
            Operation::Get { target, not_older_than: query.revision()?.unwrap_or_default() }
        }
        (Verb::List, RequestTarget::Collections(all)) => Operation::List(only(all)?, query.list_options()?),
        (Verb::Watch, _) if style.format == Format::Yaml => return Err(media::not_acceptable(&[JSON])),
        (Verb::Watch, RequestTarget::Collections(all)) => {
            let start;
            (start, style.watch) = query.watch_options()?;
            Operation::Watch(
                all,
                start,
                if style.watch.bookmarks { Progress::Bookmarks } else { Progress::Never },
            )
        }
        (Verb::Create, RequestTarget::Object(target)) => {
            Operation::Create(target, body::object(head, body)?, body::write_options(head, "CreateOptions")?)
        }
        (Verb::Update, RequestTarget::Object(target)) => {
            Operation::Replace(target, body::object(head, body)?, body::write_options(head, "UpdateOptions")?)
        }
        (Verb::Patch, RequestTarget::Object(target)) => {
            let (how, patch, options) = body::patch(head, body)?;
            Operation::Patch(target, how, patch, options)
        }
        (Verb::Delete, RequestTarget::Object(target)) => {
            let (deletion, options) = body::deletion(head, body)?;
            Operation::Delete(target, deletion, options)
        }
        (Verb::DeleteCollection, RequestTarget::Collections(all)) => {
            let (deletion, options) = body::deletion(head, body)?;
            Operation::DeleteCollection(only(all)?, deletion, options)
        }
        _ => return Err(no_such_method()),
    };
    Ok((operation, style))
}

/// `clock` is for the ages in a table.
pub fn encode(reply: Reply, style: Style, verb: &Verb, clock: &Clock) -> Result<Response, ApiError> {
    let status = reply.status(*verb == Verb::Create);
    let mut response = match reply {
        Reply::Object(_, answer) => respond_with_answer(style, answer, clock.now())?,
        Reply::Page(served, page) | Reply::DeletedCollection(served, page) => {
            list::respond_with_page(style, served, page, clock.now())?
        }
        Reply::Documents(resource, items) => list::respond_with_documents(style.format, resource, items)?,
        Reply::Watch(served, batches) => {
            watch::respond_with_events(style, served.ok_or_else(no_such_resource)?, batches, clock.clone())
        }
        Reply::Written(_, written) => {
            let answer = match written.answer {
                Answer::Object(object)
                    if (verb, written.effect) == (&Verb::Delete, Effect::Removed)
                        && !object.served().definition.rules.returns_deleted_object() =>
                {
                    Answer::Document(removal_status(&object))
                }
                // A review, which is not stored and so has no row.
                Answer::Document(document)
                    if style.needs_table && *verb == Verb::Create && document["kind"] != "Status" =>
                {
                    return Err(media::not_acceptable(&[JSON, YAML]));
                }
                answer => answer,
            };
            let mut response = respond_with_answer(style, answer, clock.now())?;
            add_warnings(&mut response, &written.warnings);
            response
        }
        _ => return Err(no_such_method()),
    };
    *response.status_mut() = status;
    Ok(response)
}

/// An error as a Kubernetes `Status`.
pub fn refusal(error: ApiError) -> Response {
    let mut response = respond(JSON, Content::whole(format!("{}\n", error.to_status()).into_bytes()));
    *response.status_mut() = StatusCode::from_u16(error.http_code()).expect("errors have valid codes");
    if let Some(details) = error.details.filter(|details| details.retry_after_seconds > 0) {
        response.headers_mut().insert(RETRY_AFTER, details.retry_after_seconds.into());
    }
    response
}

pub fn respond(media_type: &'static str, content: Content) -> Response {
    let mut response = Response::new(content);
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(media_type));
    response
}

pub fn respond_with_value(format: Format, value: &Value) -> Result<Response, ApiError> {
    Ok(respond(media_type(format), Content::whole(to_text(format, value)?.into_bytes())))
}

fn respond_with_answer(style: Style, answer: Answer, now: Timestamp) -> Result<Response, ApiError> {
    let value = match (answer, style.view) {
        (Answer::Object(object), view) => {
            let mut json = Rope::for_object_of(object.size());
            write_object(&object, view, now, &mut json);
            if style.format == Format::Json {
                json.push(b"\n");
                return Ok(respond(JSON, Content::whole(json)));
            }
            to_value(json)?
        }
        (Answer::Document(mut document), View::Metadata) if document["kind"] != "Status" => {
            table::partial(document["metadata"].take())
        }
        (Answer::Document(document), _) => document,
    };
    respond_with_value(style.format, &value)
}

fn write_object(object: &Object, view: View, now: Timestamp, out: &mut Rope) {
    match view {
        View::Whole => object.share_json(Detail::Full, out),
        View::Metadata => object.share_json(Detail::Metadata, out),
        View::Table(include) => {
            write_value(&Table::new(object.served().clone(), include, now).of_one(object), out)
        }
    }
}

fn write_value(value: &Value, out: &mut Rope) {
    serde_json::to_writer(&mut out.copied, value).expect("a Value can be written to memory");
}

fn to_value(json: Rope) -> Result<Value, ApiError> {
    serde_json::from_slice(&json.into_vec()).map_err(ApiError::internal)
}

/// It ends with a line break.
fn to_text(format: Format, value: &Value) -> Result<String, ApiError> {
    match format {
        Format::Json => Ok(format!("{value}\n")),
        Format::PrettyJson => Ok(format!("{value:#}\n")),
        Format::Yaml => serde_saphyr::to_string(value).map_err(ApiError::internal),
    }
}

fn media_type(format: Format) -> &'static str {
    if format == Format::Yaml { YAML } else { JSON }
}

fn removal_status(object: &Object) -> Value {
    let resource = &object.served().resource().id;
    let mut details = json!({"name": object.key().name, "kind": resource.plural(), "uid": object.uid()});
    if !resource.group().is_empty() {
        details["group"] = resource.group().into();
    }
    json!({"apiVersion": "v1", "kind": "Status", "metadata": {}, "status": "Success", "details": details})
}

fn add_warnings(response: &mut Response, warnings: &[String]) {
    let are_short = warnings.iter().map(String::len).sum::<usize>() <= MAX_UNCUT_WARNINGS_BYTES;
    let max_characters = if are_short { usize::MAX } else { MAX_WARNING_CHARACTERS };
    for text in warnings.iter().take(MAX_WARNINGS) {
        response.headers_mut().append(WARNING, warning(text, max_characters));
    }
}

/// Warnings quote what users wrote, and clients print them, so no control character gets through.
fn warning(text: &str, max_characters: usize) -> HeaderValue {
    let mut header = String::from("299 - \"");
    for character in text.chars().take(max_characters) {
        header.extend(matches!(character, '"' | '\\').then_some('\\'));
        header.push(if character.is_control() { ' ' } else { character });
    }
    header.push('"');
    HeaderValue::from_bytes(header.as_bytes()).expect("it has no control characters")
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_warning_stays_inside_its_quotes() {
        assert_eq!(
            super::warning("a \"b\"\\\r\nX: \u{1b}[é", 100).as_bytes(),
            r#"299 - "a \"b\"\\  X:  [é""#.as_bytes()
        );
    }
}
