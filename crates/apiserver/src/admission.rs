//! Admission: the steps that may change or refuse a write in the light of other objects.
//!
//! Every step's `check_proposal` runs in order, then every step's `mutate`, then validation, then every step's
//! `validate`. All of it runs again after a lost race. So a step gets a [`Review`], through which it can read the
//! cluster but not write to it: what must be atomic with the write, it adds to the write's transaction.

pub(crate) mod access_check;
mod allocations;
mod certificates;
mod classes;
mod cron_job;
pub(crate) mod definitions;
mod limit_range;
pub(crate) mod matching;
mod namespace;
mod node;
mod pod;
mod pod_security;
mod quota;
pub(crate) mod request;
mod rollouts;
pub(crate) mod service;
pub(crate) mod service_account;

use std::{fmt::Display, sync::Arc};

use flyball_api::{ApiError, FieldError, Kind, ObjectKey, Resource, ResourceId};
use flyball_store::Transaction;
use futures::future::{self, BoxFuture};
use serde_json::Value;

pub use self::{quota::Quotas, rollouts::Rollouts, service::ServiceAllocator};
use crate::{
    AuditAnnotations, Cache, Deletion, Detail, Selection, Served, User, clock::Clock, random::Random,
};

pub type AdmissionResult = Result<(), ApiError>;

pub trait Admission: Send + Sync {
    /// Sees the object as its writer proposes it, before any step has changed it.
    fn check_proposal(&self, _review: &Review<'_>) -> AdmissionResult {
        Ok(())
    }

    /// May change the object, which must then still conform to its schema.
    fn mutate<'a>(&'a self, _review: &'a mut Review<'_>) -> BoxFuture<'a, AdmissionResult> {
        Box::pin(future::ok(()))
    }

    /// Sees the object as it will be stored.
    fn validate<'a>(&'a self, _review: &'a mut Review<'_>) -> BoxFuture<'a, AdmissionResult> {
        Box::pin(future::ok(()))
    }

    /// Whether it needs `managedFields` in the objects of a delete. Otherwise they are not parsed.
    fn reads_managed_fields(&self, _user: &User, _served: &Served) -> bool {
        false
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Create,
    Update,
    Delete,
    /// Opens a stream to a pod. Only webhooks and policies see this, since nothing is written.
    Connect,
}

/// One attempt at a write.
pub struct Review<'a> {
    pub cache: &'a Cache,
    pub(crate) clock: &'a Clock,
    pub(crate) random: &'a Random,
    pub user: &'a User,
    pub operation: Operation,
    pub served: &'a Arc<Served>,
    pub resource: &'a Resource,
    pub key: &'a ObjectKey,
    pub subresource: &'a str,
    pub dry_run: bool,
    pub(crate) field_manager: &'a str,
    /// The options of a delete.
    pub(crate) deletion: Option<&'a Deletion>,
    pub old: Option<&'a Value>,
    /// The whole object, also for a write to a subresource. For a delete, it is marked as deleted.
    pub object: &'a mut Value,
    /// Whether this write takes the object out of the store. Known only by the time of `validate`.
    pub removes: bool,
    /// Whether an action, such as a binding, asked for this write. Webhooks have then seen its document.
    pub(crate) is_action: bool,
    /// What was sent, if that is a patch other than an apply.
    pub(crate) patch: Option<&'a flyball_schema::Patch>,
    pub warnings: &'a mut Vec<String>,
    pub audit: &'a mut AuditAnnotations,
    /// Joins the commit. If one of its conditions fails, the write is attempted afresh.
    pub transaction: &'a mut Transaction,
    /// Dropped when the attempt is over, and the cache shows its outcome.
    pub reservations: &'a mut Vec<Box<dyn Send + Sync>>,
}

impl Review<'_> {
    pub fn is(&self, resource: &ResourceId) -> bool {
        self.resource.id == *resource
    }

    pub fn creates(&self, resource: &ResourceId) -> bool {
        self.operation == Operation::Create && self.is(resource)
    }

    /// Whether this creates or updates such an object itself, and not through a subresource.
    pub fn writes(&self, resource: &ResourceId) -> bool {
        self.operation != Operation::Delete && self.subresource.is_empty() && self.is(resource)
    }

    pub fn forbid(&self, why: impl Display) -> ApiError {
        ApiError::forbidden(&self.resource.id, &self.key.name, why)
    }

    pub fn invalid(&self, error: FieldError) -> ApiError {
        ApiError::invalid(self.resource, &self.key.name, error)
    }

    fn lookup(&self, resource: &ResourceId, key: &ObjectKey) -> Option<Value> {
        Some(self.cache.get(resource, key)?.to_value(Detail::WithoutManagedFields))
    }

    /// The objects of a kind in the namespace of the write.
    fn in_namespace<K: Kind>(&self) -> Result<Vec<K>, ApiError> {
        let all = Selection::all(K::resource().id.clone());
        let selected = self.cache.select(&Selection { namespace: self.key.namespace.clone(), ..all });
        let decoded = selected.iter().map(|object| K::decode(&object.to_json(Detail::WithoutManagedFields)));
        decoded.collect::<Result<_, _>>().map_err(ApiError::internal)
    }

    fn all(&self, selection: &Selection) -> Vec<Value> {
        let selected = self.cache.select(selection);
        selected.iter().map(|object| object.to_value(Detail::WithoutManagedFields)).collect()
    }
}

/// The steps in their order. Webhooks see the defaults but not yet an allocated address, and a quota is charged
/// only once they have agreed.
pub(crate) fn chain(
    webhooks_and_policies: Arc<dyn Admission>,
    services: ServiceAllocator,
    rollouts: Rollouts,
    quotas: Quotas,
) -> Vec<Arc<dyn Admission>> {
    vec![
        Arc::new(Builtin { mutations: &[LIFECYCLE, DEFAULTS], validations: VALIDATIONS }),
        Arc::new(pod_security::PodSecurity),
        webhooks_and_policies,
        Arc::new(Builtin { mutations: &[SERVER_FIELDS], validations: &[] }),
        Arc::new(services),
        Arc::new(rollouts),
        Arc::new(quotas),
    ]
}

/// For an object that a webhook has changed, say by adding a container.
pub(crate) fn fill_defaults(review: &mut Review) -> AdmissionResult {
    DEFAULTS.iter().try_for_each(|step| step(review))
}

/// Steps that have no settings and never wait.
struct Builtin {
    mutations: &'static [&'static [Step]],
    validations: &'static [Step],
}

type Step = fn(&mut Review) -> AdmissionResult;

const LIFECYCLE: &[Step] = &[namespace::check_lifecycle, definitions::require_definition];

/// These run again if a webhook changes the object.
const DEFAULTS: &[Step] = &[
    limit_range::fill_defaults,
    service_account::attach,
    node::taint_until_ready,
    pod::resolve_priority,
    pod::add_default_tolerations,
    pod::apply_runtime_class,
    classes::choose_default,
];

/// These run after the webhooks, so that none can undo them.
const SERVER_FIELDS: &[Step] = &[
    definitions::add_cleanup_finalizer,
    classes::protect_storage,
    classes::set_phase_transition_time,
    cron_job::record_schedule_change,
    certificates::record_requester,
    certificates::date_conditions,
];

const VALIDATIONS: &[Step] = &[
    definitions::accept_names,
    limit_range::enforce,
    service_account::limit_secrets,
    classes::keep_one_default_priority,
    classes::check_expansion,
];

impl Admission for Builtin {
    fn mutate<'a>(&'a self, review: &'a mut Review<'_>) -> BoxFuture<'a, AdmissionResult> {
        Box::pin(future::ready(self.mutations.iter().copied().flatten().try_for_each(|step| step(review))))
    }

    fn validate<'a>(&'a self, review: &'a mut Review<'_>) -> BoxFuture<'a, AdmissionResult> {
        Box::pin(future::ready(self.validations.iter().try_for_each(|step| step(review))))
    }
}
