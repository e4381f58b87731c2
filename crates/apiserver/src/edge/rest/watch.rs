//! Watches: one line of JSON for each event. The headers go out at once.

use std::{ops::Range, sync::Arc, time::Duration};

use flyball_api::{ApiError, Revision};
use futures::{StreamExt, future::ready};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::{JSON, Response, respond, write_object, write_value};
use crate::{
    ChangeKind, Part, Served, WatchBatch,
    clock::Clock,
    edge::{
        limits::Content,
        reply::{Outgoing, Style, View, WatchStyle},
        table::{self, Table},
    },
    rope::Rope,
};

/// A watch that names no timeout gets one of these, so that clients do not all return together.
const DEFAULT_TIMEOUT_SECONDS: Range<u64> = 1800..3600;

pub fn respond_with_events(
    style: Style,
    served: Arc<Served>,
    batches: Outgoing<WatchBatch>,
    clock: Clock,
) -> Response {
    let events = Events { served, view: style.view, style: style.watch };
    let timeout =
        style.watch.timeout.unwrap_or_else(|| Duration::from_secs(fastrand::u64(DEFAULT_TIMEOUT_SECONDS)));
    let lines = batches
        .take_until(tokio::time::sleep(timeout))
        .map(move |batch| events.encode(batch, clock.now()))
        .filter(|lines| ready(!lines.is_empty()));
    respond(JSON, Content::streamed(lines.map(Ok)))
}

struct Events {
    served: Arc<Served>,
    view: View,
    style: WatchStyle,
}

impl Events {
    fn encode(&self, batch: Result<WatchBatch, ApiError>, now: Timestamp) -> Rope {
        let mut out = Rope::default();
        let batch = match batch {
            Ok(batch) => batch,
            Err(error) => {
                event("ERROR", &mut out, |out| write_value(&error.to_status(), out));
                return out;
            }
        };
        for change in &batch.changes {
            let name = match change.kind {
                ChangeKind::Added => "ADDED",
                ChangeKind::Modified => "MODIFIED",
                ChangeKind::Deleted => "DELETED",
            };
            event(name, &mut out, |out| write_object(&change.object, self.view, now, out));
        }
        let ends_initial = batch.part == Part::SnapshotEnd && self.style.marks_initial_end;
        if ends_initial || (batch.part == Part::Changes && batch.changes.is_empty() && self.style.bookmarks) {
            event("BOOKMARK", &mut out, |out| {
                write_value(&self.bookmark(batch.revision, ends_initial, now), out)
            });
        }
        out
    }

    fn bookmark(&self, revision: Revision, ends_initial: bool, now: Timestamp) -> Value {
        let mut metadata = json!({"resourceVersion": revision});
        if ends_initial {
            metadata["annotations"] = json!({"k8s.io/initial-events-end": "true"});
        }
        let resource = self.served.resource();
        match self.view {
            View::Whole => {
                json!({"apiVersion": resource.api_version, "kind": resource.kind, "metadata": metadata})
            }
            View::Metadata => table::partial(metadata),
            View::Table(include) => {
                let mut table = Table::new(self.served.clone(), include, now).of(revision, &[]);
                // A Table has no annotations, so clients look for the mark in its only row.
                if ends_initial {
                    let cells = vec![Value::Null; self.served.definition.columns.len()];
                    table["rows"] = json!([{"cells": cells, "object": table::partial(metadata)}]);
                }
                table
            }
        }
    }
}

fn event(name: &str, out: &mut Rope, write_object: impl FnOnce(&mut Rope)) {
    for text in [r#"{"type":""#, name, r#"","object":"#] {
        out.push(text.as_bytes());
    }
    write_object(out);
    out.push(b"}\n");
}
