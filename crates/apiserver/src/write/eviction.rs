//! Evicting a pod: a delete that its PodDisruptionBudget may refuse.
//!
//! The budget is spent in the very commit that marks the pod. Its controller writes only over the
//! revision that it saw, so it can never give back a disruption that it has not seen.

use flyball_api::{
    ApiError, ErrorCause, ErrorReason, Kind, StatusCause,
    kinds::{BudgetStatus, PodDisruptionBudget, PodView},
};
use flyball_kinds::Edit;
use flyball_store::{Expected, Transaction};
use futures::future::BoxFuture;
use serde_json::{Value, json};

use super::{Intent, Write, input::check_identity};
use crate::json::{has_condition, set_condition, text};
use crate::object::Stored;
use crate::options::DeleteOptions;
use crate::{
    Action, ActionRoute, Api, Deletion, Detail, Object, Selection, Target, User, WriteOptions, layout,
};

pub struct Eviction;

impl Action for Eviction {
    fn route(&self) -> ActionRoute {
        let resource = PodView::resource().clone();
        ActionRoute { resource, subresource: "eviction", api_version: "policy/v1", kind: "Eviction" }
    }

    fn perform<'a>(
        &'a self,
        api: &'a Api,
        user: &'a User,
        target: &'a Target,
        mut body: Value,
        options: &'a WriteOptions,
    ) -> BoxFuture<'a, Result<Value, ApiError>> {
        Box::pin(async move {
            check_identity(&mut body, &target.key)?;
            let asked = DeleteOptions::read(&body["deleteOptions"])?;
            let options = WriteOptions { dry_run: asked.is_dry_run()? || options.dry_run, ..options.clone() };
            let deletion = asked.into_deletion()?;
            // Evictions that share a budget would otherwise race each other for it.
            let _turn = api.0.queues.enter(format!("evictions/{}", target.key.namespace).into()).await;
            Write::new(api, user, target.clone().subresource(""), Intent::Evict(deletion), options)?
                .run()
                .await?;
            Ok(
                json!({"apiVersion": "v1", "kind": "Status", "metadata": {}, "status": "Success", "code": 201}),
            )
        })
    }
}

impl Write {
    pub(super) fn evict(
        &self,
        old: &Value,
        deletion: &Deletion,
        transaction: &mut Transaction,
    ) -> Result<Value, ApiError> {
        let mut pod = self.mark_deleted(old, deletion)?;
        let is_serving = old["metadata"]["deletionTimestamp"].is_null()
            && !matches!(text(&old["status"]["phase"]), "Pending" | "Succeeded" | "Failed");
        if is_serving && let Some((stored, budget)) = self.budget()? {
            let key = layout::object(stored.served().storage(), stored.key());
            *transaction =
                std::mem::take(transaction).require(key.clone(), Expected::Revision(stored.revision().0));
            if has_condition(old, "Ready") || !lets_unready_pods_go(&budget) {
                require_room(&budget)?;
                *transaction = std::mem::take(transaction).put(key, self.spent(&stored, &budget.status));
            }
        }
        let disrupted = json!({
            "type": "DisruptionTarget", "status": "True", "lastProbeTime": null,
            "reason": "EvictionByEvictionAPI", "message": "It was evicted through the API.",
        });
        set_condition(&mut pod, disrupted, self.api.now());
        Ok(pod)
    }

    /// The one budget that covers the pod.
    fn budget(&self) -> Result<Option<(Object, PodDisruptionBudget)>, ApiError> {
        let (cache, key) = (self.api.cache(), &self.target.key);
        let Some(pod) = cache.get_as(&self.served, key) else { return Ok(None) };
        let all = Selection {
            namespace: key.namespace.clone(),
            ..Selection::all(PodDisruptionBudget::resource().id.clone())
        };
        let mut covering = Vec::new();
        for stored in cache.select(&all) {
            let budget = PodDisruptionBudget::decode(&stored.to_json(Detail::WithoutManagedFields))
                .map_err(ApiError::internal)?;
            covering.extend(
                budget
                    .selector()
                    .is_some_and(|selector| selector.matches(pod.labels()))
                    .then_some((stored, budget)),
            );
        }
        match &covering[..] {
            [(first, _), (second, _), ..] => Err(ApiError::internal(format_args!(
                "pod {key} has more than one PodDisruptionBudget ({} and {}), so it cannot be evicted",
                first.key().name,
                second.key().name
            ))),
            _ => Ok(covering.pop()),
        }
    }

    fn spent(&self, stored: &Object, status: &BudgetStatus) -> bytes::Bytes {
        let (mut budget, now) = (stored.to_value(Detail::Full), self.api.now());
        budget.ensure("status").set("disruptionsAllowed", status.disruptions_allowed - 1);
        Stored::encode(&budget, stored.served().storage_version(), now)
    }
}

fn lets_unready_pods_go(PodDisruptionBudget { spec, status, .. }: &PodDisruptionBudget) -> bool {
    spec.unhealthy_pod_eviction_policy.as_deref() == Some("AlwaysAllow")
        || (status.current_healthy >= status.desired_healthy && status.desired_healthy > 0)
}

fn require_room(PodDisruptionBudget { metadata, status, .. }: &PodDisruptionBudget) -> Result<(), ApiError> {
    let (name, BudgetStatus { desired_healthy, current_healthy, .. }) = (&metadata.name, status);
    let why = if status.observed_generation < metadata.generation {
        format!("The disruption budget {name} has not been counted yet")
    } else if status.disruptions_allowed <= 0 {
        format!(
            "The disruption budget {name} needs {desired_healthy} healthy pods and has {current_healthy} currently"
        )
    } else {
        return Ok(());
    };
    let refusal = ApiError::new(
        ErrorReason::TooManyRequests,
        "Cannot evict pod as it would violate the pod's disruption budget.",
    );
    let cause = ErrorCause::DisruptionBudget;
    Err(refusal.with_cause(cause).with_status_cause(StatusCause {
        reason: cause.as_str(),
        message: why,
        field: String::new(),
    }))
}
