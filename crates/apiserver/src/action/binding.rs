//! Binding a pod to a node, the one way to set `spec.nodeName` after its creation.

use flyball_api::{ApiError, FieldError, Kind, Problem, Resource, Scope, kinds::PodView, names};
use flyball_kinds::Edit;
use flyball_store::Transaction;
use serde_json::{Value, json};

use super::{Action, Call, Decision};
use crate::json::{items, set_condition, text};
use crate::write::{Current, Input, Proposer, check_identity};
use crate::{ActionRoute, Body, Operation, Target};

const BINDING: Resource = Resource::new("v1", "Binding", "bindings", Scope::Namespaced);

pub struct BindAction;

impl Action for BindAction {
    fn route(&self) -> ActionRoute {
        let resource = PodView::resource().clone();
        ActionRoute { resource, subresource: "binding", api_version: "v1", kind: "Binding" }
    }

    fn read(
        &self,
        input: &Input,
        target: &Target,
        body: Body,
        warnings: &mut Vec<String>,
    ) -> Result<Value, ApiError> {
        let mut binding = input.read(body, warnings)?;
        check_identity(&mut binding, &target.key)?;
        Ok(binding)
    }

    fn decide(&self, call: &Call, binding: Value) -> Result<Decision, ApiError> {
        Ok(Decision::Write { proposer: Box::new(Binding(binding)), dry_run: call.dry_run })
    }
}

struct Binding(Value);

impl Proposer for Binding {
    fn operation(&self) -> Operation {
        Operation::Update
    }

    fn propose(&self, current: &Current, _: &mut Transaction) -> Result<Value, ApiError> {
        let (Self(binding), name) = (self, &current.key.name);
        let node = node_of(binding).map_err(|error| ApiError::invalid(&BINDING, name, error))?;
        current.check_meant_for(&binding["metadata"])?;
        if let Some(why) = why_unbindable(current.object) {
            return Err(current.conflict(format_args!("pod {name} {why}")));
        }
        let mut pod = current.object.clone();
        pod.ensure("spec").set("nodeName", node);
        for (key, value) in binding["metadata"]["annotations"].as_object().into_iter().flatten() {
            pod.ensure("metadata.annotations").set(key, value.clone());
        }
        let scheduled = json!({"type": "PodScheduled", "status": "True", "lastProbeTime": null});
        set_condition(&mut pod, scheduled, current.now);
        Ok(pod)
    }
}

fn why_unbindable(pod: &Value) -> Option<String> {
    let node = text(&pod["spec"]["nodeName"]);
    if !pod["metadata"]["deletionTimestamp"].is_null() {
        Some("is being deleted, cannot be assigned to a host".into())
    } else if !node.is_empty() {
        Some(format!("is already assigned to node {node:?}"))
    } else if !items(&pod["spec"]["schedulingGates"]).is_empty() {
        Some("has non-empty .spec.schedulingGates".into())
    } else {
        None
    }
}

fn node_of(binding: &Value) -> Result<&str, FieldError> {
    let (kind, name) = (&binding["target"]["kind"], &binding["target"]["name"]);
    if !matches!(text(kind), "" | "Node") {
        return Err(FieldError::new("target.kind", Problem::NotSupported, r#"supported values: "Node""#)
            .showing(kind));
    }
    if text(name).is_empty() {
        return Err(FieldError::new("target.name", Problem::Required, ""));
    }
    let malformed = |expected| FieldError::new("target.name", Problem::Invalid, expected).showing(name);
    names::dns_subdomain(text(name)).map_err(malformed)?;
    Ok(text(name))
}
