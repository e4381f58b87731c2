//! Evicting a pod: a delete that its PodDisruptionBudget may refuse.
//!
//! The budget is lowered in the commit that marks the pod. Its controller writes only over the revision that it
//! saw, so it can never give back a disruption that it has not seen.

use flyball_api::kinds::{BudgetStatus, PodDisruptionBudget, PodView};
use flyball_api::{ApiError, Condition, ErrorCause, ErrorReason, Kind, ObjectKey, StatusCause};
use flyball_kinds::Edit;
use flyball_store::{Key, Transaction, Write};
use serde_json::{Value, json};

use super::{Action, Call, Decision};
use crate::commit::require_unchanged;
use crate::json::{has_condition, set_condition, text};
use crate::options::DeleteOptions;
use crate::write::{Current, Input, Proposer, check_identity};
use crate::{ActionRoute, Body, Deletion, Detail, Object, Operation, Selection, Stored, Target, layout};

pub struct EvictAction;

impl Action for EvictAction {
    fn route(&self) -> ActionRoute {
        let resource = PodView::resource().clone();
        ActionRoute { resource, subresource: "eviction", api_version: "policy/v1", kind: "Eviction" }
    }

    fn read(
        &self,
        input: &Input,
        target: &Target,
        mut body: Body,
        warnings: &mut Vec<String>,
    ) -> Result<Value, ApiError> {
        // That version has the same fields, and Kubernetes takes it from older clients.
        if body.value["apiVersion"] == "policy/v1beta1" {
            body.value.unset("apiVersion");
        }
        let mut eviction = input.read(body, warnings)?;
        check_identity(&mut eviction, &target.key)?;
        Ok(eviction)
    }

    fn decide(&self, call: &Call, eviction: Value) -> Result<Decision, ApiError> {
        let options = DeleteOptions::read(&eviction["deleteOptions"])?;
        let dry_run = options.is_dry_run()? || call.dry_run;
        Ok(Decision::Write { proposer: Box::new(Eviction(options.into_deletion()?)), dry_run })
    }
}

struct Eviction(Deletion);

impl Proposer for Eviction {
    fn operation(&self) -> Operation {
        Operation::Delete
    }

    fn propose(&self, current: &Current, transaction: &mut Transaction) -> Result<Value, ApiError> {
        let (old, mut pod) = (current.object, current.mark_deleted(&self.0)?);
        let is_running = old["metadata"]["deletionTimestamp"].is_null()
            && !matches!(text(&old["status"]["phase"]), "Pending" | "Succeeded" | "Failed");
        if is_running && let Some((stored, budget)) = budget_of(current)? {
            require_unchanged(&stored, transaction);
            if has_condition(old, "Ready") || !allows_unready_evictions(&budget) {
                check_disruption_allowed(&budget)?;
                let (served, mut lowered) = (stored.served(), stored.to_value(Detail::Full));
                lowered.ensure("status").set("disruptionsAllowed", budget.status.disruptions_allowed - 1);
                transaction.writes.push(Write::Put {
                    key: layout::object(served.storage(), stored.key()),
                    value: Stored::encode(&lowered, served.storage_version(), current.now),
                });
            }
        }
        let disrupted = json!({
            "type": Condition::DISRUPTION_TARGET, "status": "True", "lastProbeTime": null,
            "reason": "EvictionByEvictionAPI", "message": "It was evicted through the API.",
        });
        set_condition(&mut pod, disrupted, current.now);
        Ok(pod)
    }

    /// Evictions that share a budget would otherwise race each other for it.
    fn shared_lock(&self, pod: &ObjectKey) -> Option<Key> {
        Some(format!("evictions/{}", pod.namespace).into())
    }
}

/// The one budget that covers the pod.
fn budget_of(
    &Current { cache, key, .. }: &Current,
) -> Result<Option<(Object, PodDisruptionBudget)>, ApiError> {
    let Some(pod) = cache.get(&PodView::resource().id, key) else { return Ok(None) };
    let all = Selection::all(PodDisruptionBudget::resource().id.clone());
    let mut covering = Vec::new();
    for stored in cache.select(&Selection { namespace: key.namespace.clone(), ..all }) {
        let json = stored.to_json(Detail::WithoutManagedFields);
        let budget = PodDisruptionBudget::decode(&json).map_err(ApiError::internal)?;
        if budget.selector().is_some_and(|selector| selector.matches(pod.labels())) {
            covering.push((stored, budget));
        }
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

fn allows_unready_evictions(PodDisruptionBudget { spec, status, .. }: &PodDisruptionBudget) -> bool {
    spec.unhealthy_pod_eviction_policy.as_deref() == Some("AlwaysAllow")
        || (status.current_healthy >= status.desired_healthy && status.desired_healthy > 0)
}

fn check_disruption_allowed(
    PodDisruptionBudget { metadata, status, .. }: &PodDisruptionBudget,
) -> Result<(), ApiError> {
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
