//! Admission: the steps that may change or refuse a write in the light of other objects.
//!
//! Every step's `screen` runs in order, then every step's `mutate`, then validation, then every step's
//! `validate`. All of it happens outside the store's writer and again after a lost race, so a step has no
//! effects of its own: what must be atomic with the write, it adds to the write's transaction.

mod claims;
mod classes;
mod cron_job;
pub(crate) mod definitions;
mod limit_range;
mod namespace;
mod node;
mod pod;
mod pod_security;
mod quota;
mod rollouts;
pub(crate) mod service;
mod service_account;

use std::{fmt::Display, sync::Arc};

use flyball_api::{ApiError, FieldError, Kind, ObjectKey, Resource, ResourceId};
use flyball_store::Transaction;
use futures::future::{self, BoxFuture};
use serde_json::Value;

use crate::{Api, AuditAnnotations, Detail, Selection, Served, User, webhook};

type Verdict = Result<(), ApiError>;

pub trait Admission: Send + Sync {
    /// Sees the object as its writer proposes it, before any step has changed it.
    fn screen(&self, _review: &Review<'_>) -> Verdict {
        Ok(())
    }

    /// May change the object, which must then still conform to its schema.
    fn mutate<'a>(&'a self, _review: &'a mut Review<'_>) -> BoxFuture<'a, Verdict> {
        Box::pin(future::ok(()))
    }

    /// Sees the object as it will be stored.
    fn validate<'a>(&'a self, _review: &'a mut Review<'_>) -> BoxFuture<'a, Verdict> {
        Box::pin(future::ok(()))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Create,
    Update,
    Delete,
}

/// One attempt at a write.
pub struct Review<'a> {
    pub api: &'a Api,
    pub user: &'a User,
    pub operation: Operation,
    pub served: &'a Arc<Served>,
    pub resource: &'a Resource,
    pub key: &'a ObjectKey,
    pub subresource: &'a str,
    pub dry_run: bool,
    pub(crate) field_manager: &'a str,
    /// The options of a delete.
    pub(crate) deletion: Option<&'a crate::Deletion>,
    pub old: Option<&'a Value>,
    /// The whole object, also for `scale` and `binding`. For a delete, it is marked as deleted.
    pub object: &'a mut Value,
    /// Whether this write takes the object out of the store. Known only by the time of `validate`.
    pub removes: bool,
    /// Whether webhooks have seen this write already, as the `Binding` or `Eviction` that asked for it.
    pub(crate) is_judged: bool,
    /// What was sent, if that is a patch other than an apply.
    pub(crate) patch: Option<&'a flyball_schema::Patch>,
    pub warnings: &'a mut Vec<String>,
    pub audit: &'a mut AuditAnnotations,
    /// Joins the commit. If one of its conditions fails, the write is attempted afresh.
    pub transaction: &'a mut Transaction,
    /// Dropped when the attempt is over, and the cache shows its outcome.
    pub holds: &'a mut Vec<Box<dyn Send + Sync>>,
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
        Some(self.api.cache().get(resource, key)?.to_value(Detail::WithoutManagedFields))
    }

    /// The objects of a kind in the namespace of the write.
    fn in_namespace<K: Kind>(&self) -> Result<Vec<K>, ApiError> {
        let all = Selection::all(K::resource().id.clone());
        let selected = self.api.cache().select(&Selection { namespace: self.key.namespace.clone(), ..all });
        let decoded = selected.iter().map(|object| K::decode(&object.to_json(Detail::WithoutManagedFields)));
        decoded.collect::<Result<_, _>>().map_err(ApiError::internal)
    }

    fn all(&self, selection: &Selection) -> Vec<Value> {
        let selected = self.api.cache().select(selection);
        selected.iter().map(|object| object.to_value(Detail::WithoutManagedFields)).collect()
    }
}

/// Webhooks see the defaults but not yet an allocated address, and a quota is charged only once they agree.
pub(crate) fn builtin(random: &mut fastrand::Rng) -> Vec<Arc<dyn Admission>> {
    vec![
        Arc::new(Builtin { mutations: &[GUARDS, DEFAULTS], validations: VALIDATIONS }),
        Arc::new(pod_security::PodSecurity),
        Arc::new(webhook::Step),
        Arc::new(Builtin { mutations: &[LAST_WORDS], validations: &[service::claim] }),
        Arc::new(quota::Quotas::new(format!("{:032x}", random.u128(..)))),
    ]
}

/// For an object that a webhook has changed, say by adding a container.
pub(crate) fn fill_defaults(review: &mut Review) -> Verdict {
    DEFAULTS.iter().try_for_each(|step| step(review))
}

/// Steps that read only the cache, and so never wait.
struct Builtin {
    mutations: &'static [&'static [Step]],
    validations: &'static [Step],
}

type Step = fn(&mut Review) -> Verdict;

const GUARDS: &[Step] = &[namespace::follow_lifecycle, definitions::guard_custom_object];

/// Each may run twice.
const DEFAULTS: &[Step] = &[
    limit_range::fill_defaults,
    service_account::attach,
    node::taint_until_ready,
    pod::resolve_priority,
    pod::tolerate_node_trouble,
    pod::apply_runtime_class,
    classes::choose_default,
];

const LAST_WORDS: &[Step] = &[
    definitions::hold_for_cleanup,
    classes::protect_storage,
    classes::date_volume_phase,
    cron_job::date_schedule,
    service::allocate,
    rollouts::look_after,
];

const VALIDATIONS: &[Step] = &[
    definitions::accept_names,
    limit_range::enforce,
    service_account::limit_secrets,
    classes::keep_one_default_priority,
    classes::check_expansion,
];

impl Admission for Builtin {
    fn mutate<'a>(&'a self, review: &'a mut Review<'_>) -> BoxFuture<'a, Verdict> {
        Box::pin(future::ready(self.mutations.iter().copied().flatten().try_for_each(|step| step(review))))
    }

    fn validate<'a>(&'a self, review: &'a mut Review<'_>) -> BoxFuture<'a, Verdict> {
        Box::pin(future::ready(self.validations.iter().try_for_each(|step| step(review))))
    }
}
