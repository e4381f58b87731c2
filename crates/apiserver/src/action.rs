//! Resources and subresources that can only be created, and store nothing under their own name: bindings,
//! evictions, token requests and reviews.
//!
//! Each is a value with its own route. It decides, from its document and the cache, on an answer or on a change
//! to its object. Reading the document, asking webhooks and policies, and making the write are the same for all.

mod binding;
mod eviction;

use std::sync::Arc;

use flyball_api::ApiError;
use flyball_schema::Schema;
use futures::future::{BoxFuture, ready};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::dynamic_admission::DynamicAdmission;
use crate::registry::{ActionRoute, no_such_resource};
use crate::write::{Input, Intent, Proposer, Write, Writer};
use crate::{Answer, Body, Cache, Effect, Operation, Target, User, WriteOptions, Written};

pub trait Action: Send + Sync {
    fn route(&self) -> ActionRoute;

    /// Turns the request's body into the document that webhooks and then [`decide`](Self::decide) see.
    fn read(
        &self,
        input: &Input,
        _target: &Target,
        body: Body,
        warnings: &mut Vec<String>,
    ) -> Result<Value, ApiError> {
        input.read(body, warnings)
    }

    /// Waits for whatever deciding on `document` needs besides the cache.
    fn prepare<'a>(&'a self, _document: &'a Value) -> BoxFuture<'a, Result<(), ApiError>> {
        Box::pin(ready(Ok(())))
    }

    fn decide(&self, call: &Call, document: Value) -> Result<Decision, ApiError>;
}

/// A request for an action, from a user who is authorized to create `target`.
pub struct Call<'a> {
    pub user: &'a User,
    pub target: &'a Target,
    pub dry_run: bool,
    pub cache: &'a Cache,
    pub now: Timestamp,
}

pub enum Decision {
    Answer(Value),
    /// Change the object that the action is a subresource of, and answer with a `Status`.
    Write {
        proposer: Box<dyn Proposer>,
        dry_run: bool,
    },
}

/// The actions of the built-in kinds. Access control adds those that need its keys and its policy.
pub fn builtin() -> Vec<Arc<dyn Action>> {
    vec![Arc::new(binding::BindAction), Arc::new(eviction::EvictAction)]
}

impl ActionRoute {
    pub(crate) fn leads_to(&self, target: &Target) -> bool {
        self.subresource == target.subresource
            && self.resource.id == target.resource
            && (target.version.is_empty() || target.version == self.resource.version())
    }
}

/// An action, with what it takes to serve it.
pub struct ActionHandler {
    route: ActionRoute,
    action: Arc<dyn Action>,
    admission: Arc<DynamicAdmission>,
    writer: Arc<Writer>,
}

impl ActionHandler {
    pub fn new(action: Arc<dyn Action>, admission: Arc<DynamicAdmission>, writer: Arc<Writer>) -> Self {
        Self { route: action.route(), action, admission, writer }
    }

    pub fn serves(&self, target: &Target) -> bool {
        self.route.leads_to(target)
    }

    pub async fn handle(
        self: Arc<Self>,
        user: User,
        target: Target,
        body: Body,
        options: WriteOptions,
    ) -> Result<Written, ApiError> {
        let ActionRoute { api_version, kind, .. } = self.route;
        let schema = Schema::builtin(api_version, kind).ok_or_else(no_such_resource)?;
        let input = Input { api_version, kind, schema: &schema, validation: options.field_validation };
        let (cache, dry_run, mut warnings) = (self.writer.cache(), options.dry_run, Vec::new());
        let mut document = self.action.read(&input, &target, body, &mut warnings)?;
        warnings.extend(
            self.admission.admit_document(&user, Operation::Create, &target, &mut document, dry_run).await?,
        );

        self.action.prepare(&document).await?;
        let call = Call { user: &user, target: &target, dry_run, cache, now: self.writer.clock().now() };
        let (revision, answer) = match self.action.decide(&call, document)? {
            Decision::Answer(answer) => (cache.revision(), answer),
            Decision::Write { proposer, dry_run } => {
                let (intent, options) = (Intent::Action(proposer), WriteOptions { dry_run, ..options });
                let written = Write::new(&self.writer, &user, target, intent, options)?.run().await?;
                let status = json!({"apiVersion": "v1", "kind": "Status", "metadata": {}, "status": "Success", "code": 201});
                (written.revision, status)
            }
        };
        Ok(Written { revision, effect: Effect::Created, answer: Answer::Document(answer), warnings })
    }
}
