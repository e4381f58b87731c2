//! Lists and their pages. A past revision is read by undoing history on a copy of the present.

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use flyball_api::{ApiError, ObjectKey, Revision};
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::contents::Contents;
use super::filter::Filter;
use super::{Cache, history};
use crate::{ListOptions, Page, RevisionMatch, Selection};

/// Where the next page starts.
#[derive(Serialize, Deserialize)]
struct Continuation {
    revision: Revision,
    namespace: SmolStr,
    name: SmolStr,
    /// Carried along, so that only the first page has to count.
    remaining: Option<usize>,
}

impl Cache {
    pub(crate) async fn list(&self, selection: &Selection, options: &ListOptions) -> Result<Page, ApiError> {
        let resumed = Continuation::parse(&options.continue_token)?;
        let revision_match = resumed
            .as_ref()
            .map_or(options.revision_match, |resumed| RevisionMatch::Exactly(resumed.revision));
        if let RevisionMatch::Exactly(revision) = revision_match {
            self.check_not_skipped(revision)?;
        }
        if let RevisionMatch::NotOlderThan(revision) | RevisionMatch::Exactly(revision) = revision_match {
            self.catch_up(revision).await?;
        }
        let served = self.registry().find(&selection.resource, &selection.version)?.clone();
        let filter = Filter::new(served, selection)?;
        let (revision, contents) = self.contents_at(&filter, revision_match)?;

        let after = resumed.as_ref().map(|at| ObjectKey::new(at.namespace.clone(), at.name.clone()));
        let mut matching = filter.scan(&contents, &after.unwrap_or_default()).peekable();
        let (mut objects, mut bytes) = (Vec::new(), 0);
        let has_room = |used, limit| limit == 0 || used < limit;
        while has_room(objects.len(), options.limit)
            && has_room(bytes, options.limit_bytes)
            && let Some(object) = matching.next()
        {
            bytes += object.size();
            objects.push(object);
        }
        let Some(last) = matching.peek().and(objects.last()) else {
            return Ok(Page { revision, objects, continue_token: String::new(), remaining: None });
        };
        let is_unfiltered = selection.labels.is_empty() && selection.fields.0.is_empty();
        let remaining = match resumed {
            Some(resumed) => resumed.remaining.and_then(|remaining| remaining.checked_sub(objects.len())),
            None => is_unfiltered.then(|| contents.scan(&filter.topic, last.key()).count()),
        };
        let ObjectKey { namespace, name } = last.key().clone();
        let continue_token = Continuation { revision, namespace, name, remaining }.to_token();
        Ok(Page { revision, objects, continue_token, remaining })
    }

    /// Only the objects of the filter's topic are turned back.
    fn contents_at(
        &self,
        filter: &Filter,
        revision_match: RevisionMatch,
    ) -> Result<(Revision, Contents), ApiError> {
        let state = self.0.state.read();
        let mut contents = state.contents(filter.served.storage());
        let RevisionMatch::Exactly(revision) = revision_match else { return Ok((state.revision, contents)) };
        let later: Vec<_> = match state.tables.get(filter.served.storage()) {
            Some(table) => table.history.after(&filter.topic, revision)?.cloned().collect(),
            None if revision < state.loaded_at => return Err(history::expired(revision, state.loaded_at)),
            None => Vec::new(),
        };
        drop(state);
        for change in later.iter().rev() {
            contents.set(change.key(), change.before.clone());
        }
        Ok((revision, contents))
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
