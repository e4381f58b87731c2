//! Watches: one line of JSON for each event. The headers go out at once.

use std::{convert::Infallible, time::Duration};

use axum::{body::Body, response::Response};
use flyball_api::{ApiError, Revision};
use futures::{StreamExt, future::ready};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::{
    Call,
    media::{self, Format, View},
    read::write_value,
};
use crate::{
    Batch, ChangeKind, Part, Progress, Served, Target,
    edge::table::{self, Table},
};

/// A watch that names no timeout gets one of these, so that clients do not all return together.
const DEFAULT_SECONDS: std::ops::Range<u64> = 1800..3600;

impl Call {
    pub(super) async fn watch(self, target: &Target) -> Result<Response, ApiError> {
        let (format, view) = self.negotiate()?;
        if format == Format::Yaml {
            return Err(media::not_acceptable(&[media::JSON]));
        }
        let (selection, options) = (self.query.selection(target)?, self.query.watch_options()?);
        let progress = if options.bookmarks { Progress::Bookmarks } else { Progress::Never };
        let batches = self.edge.watch(self.user, vec![selection], options.start, progress).await?;
        let served = self.edge.api.registry().find(&target.resource, &target.version)?.clone();
        let events = Events {
            served,
            view,
            marks_initial_end: options.marks_initial_end,
            bookmarks: options.bookmarks,
        };
        let timeout = options.timeout.unwrap_or_else(|| Duration::from_secs(fastrand::u64(DEFAULT_SECONDS)));
        let lines = batches
            .take_until(tokio::time::sleep(timeout))
            .map(move |batch| events.encode(batch, self.edge.api.now()))
            .filter(|lines| ready(!lines.is_empty()));
        Ok(media::respond(media::JSON, Body::from_stream(lines.map(Ok::<_, Infallible>))))
    }
}

struct Events {
    served: std::sync::Arc<Served>,
    view: View,
    bookmarks: bool,
    marks_initial_end: bool,
}

impl Events {
    fn encode(&self, batch: Result<Batch, ApiError>, now: Timestamp) -> Vec<u8> {
        let mut out = Vec::new();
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
            event(name, &mut out, |out| self.view.write(&change.object, now, out));
        }
        let ends_initial = batch.part == Part::SnapshotEnd && self.marks_initial_end;
        if ends_initial || (batch.part == Part::Changes && batch.changes.is_empty() && self.bookmarks) {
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

fn event(name: &str, out: &mut Vec<u8>, write_object: impl FnOnce(&mut Vec<u8>)) {
    for text in [r#"{"type":""#, name, r#"","object":"#] {
        out.extend_from_slice(text.as_bytes());
    }
    write_object(out);
    out.extend_from_slice(b"}\n");
}
