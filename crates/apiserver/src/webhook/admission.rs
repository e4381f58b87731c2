//! Which admission webhooks are called, and in what order.
//!
//! Mutating ones go one by one. If any changes the object, the built-in defaults are filled in again, and those
//! that ask for reinvocation are called a second and last time if the object has changed since they saw it.
//! Validating ones are called all at once.
//!
//! No webhook sees what a cluster needs in order to get rid of it: Leases, the webhook configurations themselves,
//! the reviews by which callers learn their rights, and the server's own writes.

use std::{
    borrow::Cow,
    collections::BTreeSet,
    sync::{Arc, OnceLock},
};

use flyball_api::{ApiError, Revision};
use futures::future::{BoxFuture, try_join_all};
use parking_lot::Mutex;
use serde_json::Value;

use super::client::WebhookClient;
use super::conversion::Converter;
use super::hook::Hook;
use super::request::AdmissionRequest;
use super::review::{Phase, Reviewer};
use super::{MUTATING, VALIDATING};
use crate::admission::{self, AdmissionResult};
use crate::registry::LEASES;
use crate::{Admission, Cache, Detail, Operation, Review, Selection, Served, Target, User};

const REVIEW_GROUPS: [&str; 2] = ["authentication.k8s.io", "authorization.k8s.io"];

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
    pub fn new(cache: Cache, client: Arc<WebhookClient>, converter: Converter) -> Self {
        Self { cache, reviewer: Reviewer { client, converter }, configured: Mutex::default() }
    }

    /// Calls the webhooks for a request whose document is not itself stored, such as an `Eviction` or the
    /// options of an exec. Returns their warnings.
    pub async fn admit_document(
        &self,
        user: &User,
        operation: Operation,
        target: &Target,
        document: &mut Value,
        dry_run: bool,
    ) -> Result<Vec<String>, ApiError> {
        let registry = self.cache.registry();
        let Ok(served) = registry.find(&target.resource, &target.version) else { return Ok(Vec::new()) };
        let Some(configured) = self.for_request(user, served) else { return Ok(Vec::new()) };
        let request = AdmissionRequest {
            cache: &self.cache,
            user,
            operation,
            served,
            key: &target.key,
            subresource: &target.subresource,
            dry_run,
            field_manager: "",
            deletion: None,
            old: None,
            other_versions: OnceLock::new(),
        };
        let mut mutation = Mutation::new(&self.reviewer, &configured.mutating, &request);
        let mut warnings = Vec::new();
        if mutation.run(document, &mut warnings).await? {
            mutation.run(document, &mut warnings).await?;
        }
        warnings.extend(self.call_validating(&configured, &request, document).await?);
        Ok(warnings)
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
        let resource = served.resource();
        if [LEASES, MUTATING, VALIDATING].contains(&resource.id) || REVIEW_GROUPS.contains(&resource.group())
        {
            return None;
        }
        let configured = self.configured();
        let is_empty = configured.mutating.is_empty() && configured.validating.is_empty();
        (!is_empty && *user != User::system()).then_some(configured)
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

fn request_of<'a, 'r: 'a>(review: &Review<'r>, old: Option<&'a Value>) -> AdmissionRequest<'a> {
    let &Review {
        cache, user, operation, served, key, subresource, dry_run, field_manager, deletion, ..
    } = review;
    let other_versions = OnceLock::new();
    AdmissionRequest {
        cache,
        user,
        operation,
        served,
        key,
        subresource,
        dry_run,
        field_manager,
        deletion,
        old,
        other_versions,
    }
}

/// A deletion proposes no object.
fn proposed<'a>(review: &'a Review) -> Cow<'a, Value> {
    match review.operation {
        Operation::Delete => Cow::Owned(Value::Null),
        _ => projected(review, review.object),
    }
}

/// The object as the request's subresource shows it.
fn projected<'a>(review: &Review, object: &'a Value) -> Cow<'a, Value> {
    let projection = review.served.projection(review.subresource);
    projection.map_or(Cow::Borrowed(object), |projection| Cow::Owned(projection.read(object)))
}
