//! Query parameters, and the options of each verb that they spell.

use std::{fmt::Display, str::FromStr, time::Duration};

use flyball_api::{ApiError, FieldSelector, Problem, Revision};

use crate::edge::reply::WatchStyle;
use crate::options::{invalid, is_dry_run};
use crate::{FieldValidation, ListOptions, RevisionMatch, Selection, Target, WatchStart, WriteOptions};

const MATCH: &str = "resourceVersionMatch";

#[derive(Default)]
pub struct Query(Vec<(String, String)>);

impl Query {
    pub fn parse(text: &str) -> Result<Self, ApiError> {
        // The decoder would replace such bytes, and so run another command in a pod than the one asked for.
        if percent_encoding::percent_decode_str(text).decode_utf8().is_err() {
            return Err(ApiError::bad_request("the query is not valid UTF-8"));
        }
        serde_urlencoded::from_str(text).map(Self).map_err(ApiError::bad_request)
    }

    /// Spells the parameters so that every server reads them alike.
    pub fn encode(&self) -> Result<String, ApiError> {
        serde_urlencoded::to_string(&self.0).map_err(ApiError::bad_request)
    }

    pub fn all(&self, name: &str) -> impl Iterator<Item = &str> {
        self.0.iter().filter(move |(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    /// Empty if absent.
    pub fn text(&self, name: &str) -> &str {
        self.all(name).next().unwrap_or_default()
    }

    /// As in Kubernetes, anything but `false` and `0` is true.
    pub fn choice(&self, name: &str) -> Option<bool> {
        self.all(name).next().map(|value| value != "0" && !value.eq_ignore_ascii_case("false"))
    }

    pub fn flag(&self, name: &str) -> bool {
        self.choice(name) == Some(true)
    }

    pub fn value<T: FromStr<Err: Display>>(&self, name: &str) -> Result<Option<T>, ApiError> {
        let value = Some(self.text(name)).filter(|text| !text.is_empty()).map(str::parse).transpose();
        value
            .map_err(|error| ApiError::bad_request(format_args!("cannot read the parameter {name}: {error}")))
    }

    pub fn revision(&self) -> Result<Option<Revision>, ApiError> {
        self.value("resourceVersion")
    }

    pub fn selection(&self, target: &Target) -> Result<Selection, ApiError> {
        let mut fields: FieldSelector = self.value("fieldSelector")?.unwrap_or_default();
        if !target.key.name.is_empty() {
            fields.0.splice(..0, FieldSelector::equal("metadata.name", &target.key.name).0);
        }
        Ok(Selection {
            version: target.version.clone(),
            namespace: target.key.namespace.clone(),
            labels: self.value("labelSelector")?.unwrap_or_default(),
            fields,
            ..Selection::all(target.resource.clone())
        })
    }

    pub fn list_options(&self) -> Result<ListOptions, ApiError> {
        let forbidden = |field, why| Err(invalid("ListOptions", field, Problem::Forbidden, why));
        let limit = self.value::<i64>("limit")?.and_then(|limit| limit.try_into().ok()).unwrap_or(0);
        let continue_token = self.text("continue").to_owned();
        let continues = !continue_token.is_empty();
        if self.choice("sendInitialEvents").is_some() {
            return forbidden("sendInitialEvents", "only a watch takes it");
        }
        let revision_match = match (self.text(MATCH), self.revision()?) {
            ("", None | Some(Revision::ZERO)) => RevisionMatch::Latest,
            ("", Some(_)) if continues => {
                return Err(ApiError::bad_request(
                    "specifying resource version is not allowed when using continue",
                ));
            }
            ("", Some(revision)) if limit > 0 => RevisionMatch::Exactly(revision),
            (_, None) => return forbidden(MATCH, "it needs a resourceVersion"),
            _ if continues => return forbidden(MATCH, "it cannot be combined with continue"),
            ("Exact", Some(Revision::ZERO)) => return forbidden(MATCH, "resourceVersion 0 is never exact"),
            ("Exact", Some(revision)) => RevisionMatch::Exactly(revision),
            ("" | "NotOlderThan", Some(revision)) => RevisionMatch::NotOlderThan(revision),
            _ => {
                return Err(invalid(
                    "ListOptions",
                    MATCH,
                    Problem::NotSupported,
                    "expected Exact or NotOlderThan",
                ));
            }
        };
        Ok(ListOptions { revision_match, limit, limit_bytes: 0, continue_token })
    }

    pub fn watch_options(&self) -> Result<(WatchStart, WatchStyle), ApiError> {
        let initial_events = self.choice("sendInitialEvents");
        if self.text(MATCH) != initial_events.map_or("", |_| "NotOlderThan") {
            let why = "a watch takes NotOlderThan together with sendInitialEvents, or neither";
            return Err(invalid("ListOptions", MATCH, Problem::Forbidden, why));
        }
        let revision = self.revision()?.unwrap_or_default();
        let start = match (initial_events, revision.is_zero()) {
            (Some(true), _) | (None, true) => WatchStart::Snapshot { not_older_than: revision },
            (Some(false), true) => WatchStart::Now,
            (_, false) => WatchStart::After(revision),
        };
        let bookmarks = self.flag("allowWatchBookmarks");
        let seconds = self.value::<u64>("timeoutSeconds")?.filter(|&seconds| seconds > 0);
        let marks_initial_end = bookmarks && initial_events == Some(true);
        Ok((start, WatchStyle { bookmarks, marks_initial_end, timeout: seconds.map(Duration::from_secs) }))
    }

    /// `kind` is what Kubernetes calls the options of this verb.
    pub fn write_options(&self, kind: &'static str) -> Result<WriteOptions, ApiError> {
        let field_validation = match self.text("fieldValidation") {
            "" | "Warn" => FieldValidation::Warn,
            "Ignore" => FieldValidation::Ignore,
            "Strict" => FieldValidation::Strict,
            _ => {
                return Err(invalid(
                    kind,
                    "fieldValidation",
                    Problem::NotSupported,
                    "expected Ignore, Warn or Strict",
                ));
            }
        };
        Ok(WriteOptions {
            field_manager: self.text("fieldManager").into(),
            field_validation,
            dry_run: is_dry_run(kind, self.all("dryRun"))?,
            ..WriteOptions::default()
        })
    }
}
