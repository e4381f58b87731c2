//! Which admission webhooks are called, and in what order.
//!
//! Mutating ones go one by one. If any changes the object, the built-in defaults are filled in again, and those
//! that ask for reinvocation are called a second and last time if the object has changed since they saw it.
//! Validating ones are called all at once.
//!
//! No webhook sees what a cluster needs in order to get rid of it: Leases, the webhook configurations themselves,
//! and whatever [`is_exempt`].

use std::{collections::BTreeSet, sync::Arc};

use flyball_api::{ApiError, Revision};
use futures::future::{BoxFuture, try_join_all};
use parking_lot::Mutex;
use serde_json::Value;

use super::client::WebhookClient;
use super::conversion::Converter;
use super::hook::Hook;
use super::review::{Phase, Reviewer};
use super::{MUTATING, VALIDATING};
use crate::admission::request::{AdmissionRequest, is_exempt, projected, proposed, request_of};
use crate::admission::{self, AdmissionResult};
use crate::registry::LEASES;
use crate::{Admission, Authorizer, Cache, Detail, Review, Selection, Served, User};

pub struct AdmissionWebhooks {
    cache: Cache,
    reviewer: Reviewer,
    configured: Mutex<Arc<Configured>>,
}

/// The webhooks, ordered by the names of their configurations and then as those list them.
#[derive(Default)]
struct Configured {
    changed_at: [Revision; 2],
    mutating: Vec<Hook>,
    validating: Vec<Hook>,
}

impl Admission for AdmissionWebhooks {
    fn mutate<'a>(&'a self, review: &'a mut Review<'_>) -> BoxFuture<'a, AdmissionResult> {
        Box::pin(async {
            let Some(configured) = self.for_write(review).filter(|it| !it.mutating.is_empty()) else {
                return Ok(());
            };
            let old = review.old.map(|old| projected(review, old));
            let request = request_of(review, old.as_deref());
            let mut mutation = Mutation::new(&self.reviewer, &configured.mutating, &request);
            if !mutation.run_for_write(review).await? {
                return Ok(());
            }
            let before = review.object.clone();
            admission::fill_defaults(review)?;
            if *review.object != before {
                mutation.note_change();
            }
            mutation.run_for_write(review).await.map(drop)
        })
    }

    fn validate<'a>(&'a self, review: &'a mut Review<'_>) -> BoxFuture<'a, AdmissionResult> {
        Box::pin(async {
            let Some(configured) = self.for_write(review).filter(|it| !it.validating.is_empty()) else {
                return Ok(());
            };
            let old = review.old.map(|old| projected(review, old));
            let request = request_of(review, old.as_deref());
            let warnings = self.call_validating(&configured, &request, &proposed(review)).await?;
            review.warnings.extend(warnings);
            Ok(())
        })
    }

    fn reads_managed_fields(&self, user: &User, served: &Served) -> bool {
        self.for_request(user, served).is_some()
    }
}

impl AdmissionWebhooks {
    pub fn new(
        cache: Cache,
        client: Arc<WebhookClient>,
        converter: Converter,
        authorizer: Arc<dyn Authorizer>,
    ) -> Self {
        Self { cache, reviewer: Reviewer { client, converter, authorizer }, configured: Mutex::default() }
    }

    /// Calls the mutating webhooks for a request whose document is not itself stored. Returns their warnings.
    pub async fn mutate_document(
        &self,
        request: &AdmissionRequest<'_>,
        document: &mut Value,
    ) -> Result<Vec<String>, ApiError> {
        let Some(configured) = self.for_request(request.user, request.served) else { return Ok(Vec::new()) };
        let mut mutation = Mutation::new(&self.reviewer, &configured.mutating, request);
        let mut warnings = Vec::new();
        if mutation.run(document, &mut warnings).await? {
            mutation.run(document, &mut warnings).await?;
        }
        Ok(warnings)
    }

    /// Calls the validating webhooks for such a request. Returns their warnings.
    pub async fn validate_document(
        &self,
        request: &AdmissionRequest<'_>,
        document: &Value,
    ) -> Result<Vec<String>, ApiError> {
        match self.for_request(request.user, request.served) {
            Some(configured) => self.call_validating(&configured, request, document).await,
            None => Ok(Vec::new()),
        }
    }

    /// Returns their warnings.
    async fn call_validating(
        &self,
        configured: &Configured,
        request: &AdmissionRequest<'_>,
        object: &Value,
    ) -> Result<Vec<String>, ApiError> {
        let reviews = configured
            .validating
            .iter()
            .map(|hook| self.reviewer.review(hook, Phase::Validating, request, object));
        let approvals = try_join_all(reviews).await?;
        Ok(approvals.into_iter().flatten().flat_map(|approval| approval.warnings).collect())
    }

    fn for_write(&self, review: &Review) -> Option<Arc<Configured>> {
        if review.is_action { None } else { self.for_request(review.user, review.served) }
    }

    /// Nothing if there are no webhooks, or if the request is exempt.
    fn for_request(&self, user: &User, served: &Served) -> Option<Arc<Configured>> {
        if [LEASES, MUTATING, VALIDATING].contains(&served.resource().id) {
            return None;
        }
        let configured = self.configured();
        let is_empty = configured.mutating.is_empty() && configured.validating.is_empty();
        (!is_empty && !is_exempt(user, served)).then_some(configured)
    }

    /// A configuration counts from the moment that its write is acknowledged.
    fn configured(&self) -> Arc<Configured> {
        let changed_at = [MUTATING, VALIDATING].map(|resource| self.cache.last_change(&resource));
        let mut configured = self.configured.lock();
        if configured.changed_at != changed_at {
            let [mutating, validating] = [MUTATING, VALIDATING].map(|resource| {
                let configurations = self.cache.select(&Selection::all(resource)).into_iter();
                configurations
                    .flat_map(|it| Hook::all_of(&it.to_value(Detail::WithoutManagedFields)))
                    .collect()
            });
            *configured = Arc::new(Configured { changed_at, mutating, validating });
        }
        configured.clone()
    }
}

/// The one or two passes over the mutating webhooks for one request.
struct Mutation<'a> {
    reviewer: &'a Reviewer,
    hooks: &'a [Hook],
    request: &'a AdmissionRequest<'a>,
    is_first_pass: bool,
    /// Of the hooks that ask for reinvocation: those that have seen the object as it is, and those that have not.
    up_to_date: Vec<usize>,
    outdated: BTreeSet<usize>,
}

impl<'a> Mutation<'a> {
    fn new(reviewer: &'a Reviewer, hooks: &'a [Hook], request: &'a AdmissionRequest<'a>) -> Self {
        Self {
            reviewer,
            hooks,
            request,
            is_first_pass: true,
            up_to_date: Vec::new(),
            outdated: BTreeSet::new(),
        }
    }

    /// Makes a pass, and returns whether it changed the object.
    async fn run(&mut self, object: &mut Value, warnings: &mut Vec<String>) -> Result<bool, ApiError> {
        let (hooks, mut has_changed) = (self.hooks, false);
        for (index, hook) in hooks.iter().enumerate() {
            if !self.is_first_pass && !self.outdated.contains(&index) {
                continue;
            }
            let Some(approval) = self.reviewer.review(hook, Phase::Mutating, self.request, object).await?
            else {
                continue;
            };
            warnings.extend(approval.warnings);
            if let Some(patched) = approval.patched {
                (*object, has_changed) = (patched, true);
                self.note_change();
            }
            self.up_to_date.extend(hook.is_reinvoked.then_some(index));
        }
        self.is_first_pass = false;
        Ok(has_changed)
    }

    async fn run_for_write(&mut self, review: &mut Review<'_>) -> Result<bool, ApiError> {
        let mut document = proposed(review).into_owned();
        let has_changed = self.run(&mut document, review.warnings).await?;
        match review.served.projection(review.subresource) {
            _ if !has_changed => {}
            Some(projection) => projection.write(&document, review.object),
            None => *review.object = document,
        }
        Ok(has_changed)
    }

    fn note_change(&mut self) {
        self.outdated.extend(self.up_to_date.drain(..));
    }
}
