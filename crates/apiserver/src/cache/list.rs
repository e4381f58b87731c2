//! Lists and their pages. A past revision is read from a paged list's snapshot, or else by undoing the later
//! changes on a copy of the present.

use std::{ops::ControlFlow, sync::Arc};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use flyball_api::{ApiError, ErrorReason, ObjectKey, Revision};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;
use tokio::task::yield_now;

use super::Cache;
use super::contents::Contents;
use super::filter::Filter;
use super::scan::{Scan, Step};
use super::watch_cache::{Transition, expired};
use crate::{ListOptions, Page, RevisionMatch, Selection};

/// How many changes are undone before other tasks get a turn.
const UNDO_SLICE: usize = 256;
/// As on Kubernetes, a list's pages must be read within this time, even if nothing has changed.
const MAX_LIST_SECONDS: i64 = 300;

/// Where the next page starts.
#[derive(Serialize, Deserialize)]
struct Continuation {
    /// Zero for the latest.
    revision: Revision,
    namespace: SmolStr,
    name: SmolStr,
    /// Carried along, so that only the first page has to count.
    remaining: Option<usize>,
    /// When the first page was read, in seconds since 1970.
    began: i64,
}

impl Cache {
    pub(crate) async fn list(
        &self,
        selection: &Selection,
        options: &ListOptions,
        now: Timestamp,
    ) -> Result<Page, ApiError> {
        let resumed = Continuation::parse(&options.continue_token)?;
        self.page(selection, options, resumed.as_ref(), now).await.map_err(|mut error| {
            if let Some(resumed) = resumed.filter(|_| error.reason == ErrorReason::Expired) {
                let latest = Continuation { revision: Revision::ZERO, remaining: None, ..resumed };
                error.details.get_or_insert_default().continue_token = Some(latest.to_token());
            }
            error
        })
    }

    async fn page(
        &self,
        selection: &Selection,
        options: &ListOptions,
        resumed: Option<&Continuation>,
        now: Timestamp,
    ) -> Result<Page, ApiError> {
        let after = resumed.map(|at| ObjectKey::new(at.namespace.clone(), at.name.clone()));
        let resumed = resumed.filter(|resumed| !resumed.revision.is_zero());
        let began = resumed.map_or(now.as_second(), |resumed| resumed.began);
        if now.as_second().saturating_sub(began) > MAX_LIST_SECONDS {
            let message = format_args!("the continue token is over {MAX_LIST_SECONDS} seconds old");
            return Err(ApiError::new(ErrorReason::Expired, message));
        }
        let revision_match =
            resumed.map_or(options.revision_match, |resumed| RevisionMatch::Exactly(resumed.revision));
        if let RevisionMatch::Exactly(revision) = revision_match {
            self.check_not_skipped(revision)?;
        }
        if let RevisionMatch::NotOlderThan(revision) | RevisionMatch::Exactly(revision) = revision_match {
            self.wait_for_requested(revision).await?;
        }
        let served = self.registry().find(&selection.resource, &selection.version)?.clone();
        let filter = Arc::new(Filter::new(served, selection)?);
        let (revision, contents) = self.contents_at(&filter, revision_match).await?;

        let mut scan = Scan { filter, contents, after: after.unwrap_or_default() };
        let (mut objects, mut bytes) = (Vec::new(), 0);
        let has_room = |used, limit| limit == 0 || used < limit;
        let has_more = loop {
            let step = scan.advance(&mut |object| {
                if !(has_room(objects.len(), options.limit) && has_room(bytes, options.limit_bytes)) {
                    return ControlFlow::Break(());
                }
                bytes += object.size();
                objects.push(object);
                ControlFlow::Continue(())
            });
            match step {
                Step::Paused => yield_now().await,
                step => break step == Step::Stopped,
            }
        };

        let Scan { filter, contents, .. } = scan;
        let resource = filter.served.storage();
        let Some(last) = objects.last().filter(|_| has_more) else {
            if resumed.is_some() {
                self.0.state.write().collection(resource).watch_cache.close_paged_list(revision);
            }
            return Ok(Page { revision, objects, continue_token: String::new(), remaining: None });
        };
        let is_unfiltered = selection.labels.is_empty() && selection.fields.0.is_empty();
        let remaining = match resumed {
            Some(resumed) => resumed.remaining.and_then(|remaining| remaining.checked_sub(objects.len())),
            None => is_unfiltered.then(|| contents.scan(&filter.topic, last.key()).count()),
        };
        // The contents of a past revision may be right only for this list's topic.
        if !matches!(revision_match, RevisionMatch::Exactly(_)) {
            self.0.state.write().collection(resource).watch_cache.open_paged_list(revision, contents);
        }
        let ObjectKey { namespace, name } = last.key().clone();
        let continue_token = Continuation { revision, namespace, name, remaining, began }.to_token();
        Ok(Page { revision, objects, continue_token, remaining })
    }

    /// Only the objects of the filter's topic are sure to be at that revision.
    async fn contents_at(
        &self,
        filter: &Filter,
        revision_match: RevisionMatch,
    ) -> Result<(Revision, Contents), ApiError> {
        let RevisionMatch::Exactly(revision) = revision_match else {
            let state = self.0.state.read();
            return Ok((state.revision, state.contents(filter.served.storage())));
        };
        let (mut contents, later) = self.contents_and_changes_since(filter, revision)?;
        for slice in later.rchunks(UNDO_SLICE) {
            for change in slice.iter().rev() {
                contents.set(change.key(), change.before.clone());
            }
            yield_now().await;
        }
        Ok((revision, contents))
    }

    fn contents_and_changes_since(
        &self,
        filter: &Filter,
        revision: Revision,
    ) -> Result<(Contents, Vec<Arc<Transition>>), ApiError> {
        let state = self.0.state.read();
        let Some(collection) = state.collections.get(filter.served.storage()) else {
            let is_known = revision >= state.loaded_at;
            return if is_known { Ok(Default::default()) } else { Err(expired(revision, state.loaded_at)) };
        };
        if let Some(snapshot) = collection.watch_cache.snapshot(revision) {
            return Ok((snapshot.clone(), Vec::new()));
        }
        let later = collection.watch_cache.after(&filter.topic, revision)?;
        Ok((collection.contents.clone(), later.cloned().collect()))
    }
}

impl Continuation {
    fn parse(token: &str) -> Result<Option<Self>, ApiError> {
        if token.is_empty() {
            return Ok(None);
        }
        let parsed = URL_SAFE_NO_PAD.decode(token).ok().and_then(|json| serde_json::from_slice(&json).ok());
        parsed
            .map(Some)
            .ok_or_else(|| ApiError::bad_request("the continue token is not one from this server"))
    }

    fn to_token(&self) -> String {
        URL_SAFE_NO_PAD.encode(serde_json::json!(self).to_string())
    }
}
