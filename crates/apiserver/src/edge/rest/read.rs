//! Get and list. A list is encoded a chunk at a time, as the client reads it.

use std::{convert::Infallible, iter};

use axum::{body::Body, response::Response};
use flyball_api::{ApiError, Resource};
use futures::stream;
use http::header::CONTENT_LENGTH;
use serde_json::{Value, json};

use super::{
    Call, Verb,
    media::{self, Format, View},
    no_such_method, no_such_resource,
};
use crate::{
    Answer, Detail, Object, Page, Target,
    edge::table::{self, META_VERSION, Table},
};

const CHUNK_BYTES: usize = 64 * 1024;
const CLOSING: &[u8] = b"]}\n";

impl Call {
    pub(super) async fn get(&self, target: &Target) -> Result<Response, ApiError> {
        let style = self.negotiate()?;
        let _seat = self.edge.limits.seat(&target.resource)?;
        let not_older_than = self.query.revision()?.unwrap_or_default();
        self.answer(style, self.edge.api.get(&self.user, target, not_older_than).await?)
    }

    pub(super) async fn list(&self, target: &Target) -> Result<Response, ApiError> {
        let style = self.negotiate()?;
        let (selection, options) = (self.query.selection(target)?, self.query.list_options()?);
        let _seat = self.edge.limits.seat(&target.resource)?;
        self.page(style, target, self.edge.api.list(&self.user, &selection, &options).await?)
    }

    pub(super) async fn measure(
        &self,
        measured: &Resource,
        verb: Verb,
        target: &Target,
    ) -> Result<Response, ApiError> {
        let (format, _) = self.negotiate()?;
        let _seat = self.edge.limits.seat(&target.resource)?;
        let document = match verb {
            _ if !target.subresource.is_empty() => return Err(no_such_resource()),
            Verb::Get => self.edge.measure_one(&self.user, measured, target).await?,
            Verb::List => {
                let items = self.edge.measure(&self.user, measured, &self.query.selection(target)?).await?;
                let kind = format!("{}List", measured.kind);
                json!({"apiVersion": measured.api_version, "kind": kind, "metadata": {}, "items": items})
            }
            _ => return Err(no_such_method()),
        };
        Ok(format.respond(&document))
    }

    pub(super) fn answer(
        &self,
        (format, view): (Format, View),
        answer: Answer,
    ) -> Result<Response, ApiError> {
        match (answer, view) {
            (Answer::Object(object), _) => {
                let mut json = Vec::with_capacity(object.size());
                view.write(&object, self.edge.api.now(), &mut json);
                json.push(b'\n');
                format.respond_with_json(json)
            }
            (Answer::Document(mut document), View::Metadata) if document["kind"] != "Status" => {
                Ok(format.respond(&table::partial(document["metadata"].take())))
            }
            (Answer::Document(document), _) => Ok(format.respond(&document)),
        }
    }

    pub(super) fn page(
        &self,
        (format, view): (Format, View),
        target: &Target,
        page: Page,
    ) -> Result<Response, ApiError> {
        let served = self.edge.api.registry().find(&target.resource, &target.version)?.clone();
        let mut metadata = json!({"resourceVersion": page.revision});
        if !page.continue_token.is_empty() {
            metadata["continue"] = page.continue_token.into();
            if let Some(remaining) = page.remaining {
                metadata["remainingItemCount"] = remaining.into();
            }
        }
        let items = |api_version: &str, kind: &str, detail| -> (Value, &str, WriteItem) {
            let head = json!({"apiVersion": api_version, "kind": kind, "metadata": metadata});
            (head, "items", Box::new(move |object, out| object.write_json(detail, out)))
        };
        let (head, field, write_item): (_, _, WriteItem) = match view {
            View::Whole => items(&served.resource().api_version, served.list_kind(), Detail::Full),
            View::Metadata => items(META_VERSION, "PartialObjectMetadataList", Detail::Metadata),
            View::Table(include) => {
                let table = Table::new(served, include, self.edge.api.now());
                (
                    table.head(metadata),
                    "rows",
                    Box::new(move |object, out| write_value(&table.row(object), out)),
                )
            }
        };
        let mut opening = head.to_string();
        opening.pop();
        let opening = format!("{opening},\"{field}\":[");
        let length = (view == View::Whole).then(|| length(&opening, &page.objects)).flatten();
        let chunks = chunks(opening, page.objects, write_item);
        if format != Format::Json {
            return format.respond_with_json(chunks.flatten().collect());
        }
        let body = Body::from_stream(stream::iter(chunks.map(Ok::<_, Infallible>)));
        let mut response = media::respond(media::JSON, body);
        response.headers_mut().extend(length.map(|length| (CONTENT_LENGTH, length.into())));
        Ok(response)
    }
}

impl View {
    pub fn write(self, object: &Object, now: jiff::Timestamp, out: &mut Vec<u8>) {
        match self {
            Self::Whole => object.write_json(Detail::Full, out),
            Self::Metadata => object.write_json(Detail::Metadata, out),
            Self::Table(include) => {
                write_value(&Table::new(object.served().clone(), include, now).of_one(object), out)
            }
        }
    }
}

pub fn write_value(value: &Value, out: &mut Vec<u8>) {
    serde_json::to_writer(out, value).expect("a Value can be written to memory");
}

type WriteItem = Box<dyn Fn(&Object, &mut Vec<u8>) + Send>;

/// Of a list of whole objects. A client that knows it reads into one buffer, with no chunks to join.
fn length(opening: &str, objects: &[Object]) -> Option<usize> {
    let items: usize = objects.iter().map(|object| object.json_length(Detail::Full)).sum::<Option<_>>()?;
    let commas = objects.len().saturating_sub(1);
    Some(opening.len() + items + commas + CLOSING.len())
}

fn chunks(opening: String, objects: Vec<Object>, write_item: WriteItem) -> impl Iterator<Item = Vec<u8>> {
    let mut next = Some(opening.into_bytes());
    let mut objects = objects.into_iter().enumerate();
    iter::from_fn(move || {
        let mut chunk = next.take()?;
        for (index, object) in objects.by_ref() {
            chunk.extend((index > 0).then_some(b','));
            write_item(&object, &mut chunk);
            if chunk.len() >= CHUNK_BYTES {
                next = Some(Vec::with_capacity(CHUNK_BYTES + object.size()));
                return Some(chunk);
            }
        }
        chunk.extend(CLOSING);
        Some(chunk)
    })
}
