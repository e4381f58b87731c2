//! Lists. In every format, a list is encoded a chunk at a time, as the client reads it.

use std::sync::Arc;

use flyball_api::{ApiError, Resource};
use futures::stream;
use http::header::CONTENT_LENGTH;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::{Response, media_type, respond, to_text, to_value, write_value};
use crate::{
    Detail, Object, Page, Served,
    edge::{
        limits::Content,
        reply::{Format, Style, View},
        table::{META_VERSION, Table},
    },
    rope::Rope,
};

const CHUNK_BYTES: usize = 64 << 10;

pub fn respond_with_page(
    style: Style,
    served: Arc<Served>,
    page: Page,
    now: Timestamp,
) -> Result<Response, ApiError> {
    let mut metadata = json!({"resourceVersion": page.revision});
    if !page.continue_token.is_empty() {
        metadata["continue"] = page.continue_token.into();
        if let Some(remaining) = page.remaining {
            metadata["remainingItemCount"] = remaining.into();
        }
    }
    let (count, objects) = (page.objects.len(), page.objects);
    let items_length = (style.view == View::Whole).then(|| json_length(&objects)).flatten();
    let (api_version, kind, detail) = match style.view {
        View::Whole => (&*served.resource().api_version, served.list_kind(), Detail::Full),
        View::Metadata => (META_VERSION, "PartialObjectMetadataList", Detail::Metadata),
        View::Table(include) => {
            let table = Table::new(served, include, now);
            let head = table.head(metadata);
            let write_row = move |index: usize, out: &mut Rope| write_value(&table.row(&objects[index]), out);
            return Ok(List::new(style.format, &head, "rows", count, Box::new(write_row))?.respond());
        }
    };
    let head = json!({"apiVersion": api_version, "kind": kind, "metadata": metadata});
    let write_item = move |index: usize, out: &mut Rope| objects[index].share_json(detail, out);
    let list = List::new(style.format, &head, "items", count, Box::new(write_item))?;
    // A client that knows the length reads into one buffer, with no chunks to join.
    let length = items_length.filter(|_| style.format == Format::Json);
    let length =
        length.map(|items| list.opening.len() + items + count.saturating_sub(1) + list.closing().len());
    let mut response = list.respond();
    response.headers_mut().extend(length.map(|length| (CONTENT_LENGTH, length.into())));
    Ok(response)
}

pub fn respond_with_documents(
    format: Format,
    resource: &Resource,
    items: Vec<Value>,
) -> Result<Response, ApiError> {
    let head =
        json!({"apiVersion": resource.api_version, "kind": format!("{}List", resource.kind), "metadata": {}});
    let count = items.len();
    Ok(List::new(format, &head, "items", count, Box::new(move |index, out| write_value(&items[index], out)))?
        .respond())
}

fn json_length(objects: &[Object]) -> Option<usize> {
    objects.iter().map(|object| object.json_length(Detail::Full)).sum()
}

/// Writes the JSON of the item at an index.
type WriteItem = Box<dyn Fn(usize, &mut Rope) + Send>;

/// Yields the chunks of a document whose last field is a list.
struct List {
    format: Format,
    /// All that precedes the first item, until it has been yielded.
    opening: String,
    write_item: WriteItem,
    count: usize,
    /// Absent after the last chunk.
    next: Option<usize>,
}

impl List {
    /// `head` holds the other fields.
    fn new(
        format: Format,
        head: &Value,
        field: &str,
        count: usize,
        write_item: WriteItem,
    ) -> Result<Self, ApiError> {
        let head = to_text(format, head)?;
        let unclosed = head.strip_suffix("}\n").unwrap_or(&head).trim_end();
        let opening = match format {
            Format::Json => format!("{unclosed},\"{field}\":["),
            Format::PrettyJson => format!("{unclosed},\n  \"{field}\": ["),
            Format::Yaml if count == 0 => format!("{head}{field}: []\n"),
            Format::Yaml => format!("{head}{field}:\n"),
        };
        Ok(Self { format, opening, write_item, count, next: Some(0) })
    }

    fn respond(self) -> Response {
        respond(media_type(self.format), Content::streamed(stream::iter(self)))
    }

    fn closing(&self) -> &'static str {
        match self.format {
            Format::Json => "]}\n",
            Format::PrettyJson if self.count == 0 => "]\n}\n",
            Format::PrettyJson => "\n  ]\n}\n",
            Format::Yaml => "",
        }
    }

    fn write(&self, index: usize, chunk: &mut Rope) -> Result<(), ApiError> {
        if index > 0 && self.format != Format::Yaml {
            chunk.push(b",");
        }
        let value = || {
            let mut json = Rope::default();
            (self.write_item)(index, &mut json);
            to_value(json)
        };
        match self.format {
            Format::Json => (self.write_item)(index, chunk),
            // A JSON string holds no line break, so each of these is the start of a line.
            Format::PrettyJson => chunk.push(format!("\n{:#}", value()?).replace('\n', "\n    ").as_bytes()),
            // Sequences of one item each, one after the other, read as one sequence.
            Format::Yaml => chunk.push(to_text(Format::Yaml, &Value::Array(vec![value()?]))?.as_bytes()),
        }
        Ok(())
    }
}

impl Iterator for List {
    type Item = Result<Rope, ApiError>;

    fn next(&mut self) -> Option<Self::Item> {
        let start = self.next.take()?;
        let mut chunk = Rope::from(std::mem::take(&mut self.opening).into_bytes());
        if start > 0 {
            chunk.copied.reserve(CHUNK_BYTES + Rope::MIN_SHARED_BYTES);
        }
        for index in start..self.count {
            if let Err(error) = self.write(index, &mut chunk) {
                return Some(Err(error));
            }
            if chunk.len() >= CHUNK_BYTES {
                self.next = Some(index + 1);
                return Some(Ok(chunk));
            }
        }
        chunk.push(self.closing().as_bytes());
        Some(Ok(chunk))
    }
}
