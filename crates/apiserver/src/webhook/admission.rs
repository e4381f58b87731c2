//! The order in which admission webhooks are asked.
//!
//! Mutating ones go one by one. If any changes the object, the built-in defaults are filled in again, and
//! those that want it and have been overtaken by a change are asked a second and last time. Validating
//! ones are asked all at once.

use std::{
    borrow::Cow,
    collections::BTreeSet,
    sync::{Arc, OnceLock},
};

use flyball_api::ApiError;
use futures::future::{BoxFuture, try_join_all};
use serde_json::Value;

use super::Configured;
use super::hook::Hook;
use super::review::Phase;
use super::subject::{Subject, Verb};
use crate::write::scale;
use crate::{Admission, Api, Operation, Review, Target, User, admission};

/// The webhooks' place among the steps of admission.
pub struct Step;

impl Admission for Step {
    fn mutate<'a>(&'a self, review: &'a mut Review<'_>) -> BoxFuture<'a, Result<(), ApiError>> {
        Box::pin(async {
            let Some(configured) = concerned(review).filter(|it| !it.mutating.is_empty()) else {
                return Ok(());
            };
            let old = review.old.map(|old| shown(review, old));
            let (subject, mut rounds) = (subject(review, old.as_deref()), Rounds::over(&configured.mutating));
            if !mutate(&mut rounds, &subject, review).await? {
                return Ok(());
            }
            let before = review.object.clone();
            admission::fill_defaults(review)?;
            if *review.object != before {
                rounds.note_change();
            }
            mutate(&mut rounds, &subject, review).await.map(drop)
        })
    }

    fn validate<'a>(&'a self, review: &'a mut Review<'_>) -> BoxFuture<'a, Result<(), ApiError>> {
        Box::pin(async {
            let Some(configured) = concerned(review).filter(|it| !it.validating.is_empty()) else {
                return Ok(());
            };
            let old = review.old.map(|old| shown(review, old));
            let warnings =
                validate(&configured.validating, &subject(review, old.as_deref()), &proposed(review)).await?;
            review.warnings.extend(warnings);
            Ok(())
        })
    }
}

impl Api {
    /// Puts to the webhooks a request whose document is not itself stored, such as an `Eviction` or the
    /// options of an exec. Returns their warnings.
    pub(crate) async fn admit_document(
        &self,
        user: &User,
        verb: Verb,
        target: &Target,
        document: &mut Value,
        dry_run: bool,
    ) -> Result<Vec<String>, ApiError> {
        let registry = self.registry();
        let Ok(served) = registry.find(&target.resource, &target.version) else { return Ok(Vec::new()) };
        let Some(configured) = self.webhooks_for(user, served) else { return Ok(Vec::new()) };
        let Target { key, subresource, .. } = target;
        let other_versions = OnceLock::new();
        let subject = Subject {
            api: self,
            user,
            verb,
            served,
            key,
            subresource,
            dry_run,
            field_manager: "",
            deletion: None,
            old: None,
            other_versions,
        };
        let (mut rounds, mut warnings) = (Rounds::over(&configured.mutating), Vec::new());
        if rounds.run(&subject, document, &mut warnings).await? {
            rounds.run(&subject, document, &mut warnings).await?;
        }
        warnings.extend(validate(&configured.validating, &subject, document).await?);
        Ok(warnings)
    }
}

fn concerned(review: &Review) -> Option<Arc<Configured>> {
    if review.is_judged { None } else { review.api.webhooks_for(review.user, review.served) }
}

/// One round for a write. Returns whether it changed the object.
async fn mutate(
    rounds: &mut Rounds<'_>,
    subject: &Subject<'_>,
    review: &mut Review<'_>,
) -> Result<bool, ApiError> {
    let mut object = proposed(review).into_owned();
    let has_changed = rounds.run(subject, &mut object, review.warnings).await?;
    match scale_paths(review) {
        _ if !has_changed => {}
        Some(paths) => scale::set_replicas(paths, review.object, &object),
        None => *review.object = object,
    }
    Ok(has_changed)
}

async fn validate(hooks: &[Hook], subject: &Subject<'_>, object: &Value) -> Result<Vec<String>, ApiError> {
    let consents =
        try_join_all(hooks.iter().map(|hook| hook.review(Phase::Validating, subject, object))).await?;
    Ok(consents.into_iter().flatten().flat_map(|consent| consent.warnings).collect())
}

struct Rounds<'a> {
    hooks: &'a [Hook],
    is_first: bool,
    /// Of the hooks that want to be asked again: those that have seen the object as it is, and the others.
    current: Vec<usize>,
    overtaken: BTreeSet<usize>,
}

impl<'a> Rounds<'a> {
    fn over(hooks: &'a [Hook]) -> Self {
        Self { hooks, is_first: true, current: Vec::new(), overtaken: BTreeSet::new() }
    }

    /// Returns whether the object has changed.
    async fn run(
        &mut self,
        subject: &Subject<'_>,
        object: &mut Value,
        warnings: &mut Vec<String>,
    ) -> Result<bool, ApiError> {
        let (hooks, mut has_changed) = (self.hooks, false);
        for (index, hook) in hooks.iter().enumerate() {
            if !self.is_first && !self.overtaken.contains(&index) {
                continue;
            }
            let Some(consent) = hook.review(Phase::Mutating, subject, object).await? else { continue };
            warnings.extend(consent.warnings);
            if let Some(patched) = consent.patched {
                (*object, has_changed) = (patched, true);
                self.note_change();
            }
            self.current.extend(hook.is_reinvoked.then_some(index));
        }
        self.is_first = false;
        Ok(has_changed)
    }

    fn note_change(&mut self) {
        self.overtaken.extend(self.current.drain(..));
    }
}

fn subject<'a, 'r: 'a>(review: &Review<'r>, old: Option<&'a Value>) -> Subject<'a> {
    let &Review { api, user, served, key, subresource, dry_run, field_manager, deletion, .. } = review;
    let verb = match review.operation {
        Operation::Create => Verb::Create,
        Operation::Update => Verb::Update,
        Operation::Delete => Verb::Delete,
    };
    let other_versions = OnceLock::new();
    Subject {
        api,
        user,
        verb,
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
        _ => shown(review, review.object),
    }
}

fn shown<'a>(review: &Review, object: &'a Value) -> Cow<'a, Value> {
    scale_paths(review).map_or(Cow::Borrowed(object), |paths| Cow::Owned(scale::of(paths, object)))
}

fn scale_paths<'a>(review: &Review<'a>) -> Option<&'a flyball_kinds::Scale> {
    review.served.definition.scale.as_ref().filter(|_| review.subresource == "scale")
}
