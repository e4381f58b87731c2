//! Pods.

mod columns;
mod preparation;
mod resize;
mod status;
#[cfg(test)]
mod tests;
mod update;

use flyball_api::well_known::annotations::MIRROR_POD;
use serde_json::Value;

use crate::{Column, Edit, Field, Part, Rules, Selectable, pod_spec, workload};

pub struct Pod;

impl Rules for Pod {
    fn set_defaults(&self, pod: &mut Value) {
        preparation::set_defaults(pod.ensure("spec"));
        pod.at_mut("status").into_iter().for_each(status::mirror_pod_ip);
    }

    fn drop_disabled_fields(&self, pod: &mut Value) {
        pod_spec::drop_disabled_fields(pod.ensure("spec"));
        status::drop_disabled_fields(pod.ensure("status"));
    }

    fn initial_status(&self, pod: Field) -> Value {
        status::initial(pod)
    }

    fn prepare_create(&self, pod: &mut Value) {
        preparation::complete(pod);
    }

    fn prepare_update(&self, new: &mut Value, old: &Value, part: Part) {
        match part {
            Part::Object => {}
            Part::Status => status::carry_over(new, old),
            Part::Other("resize") => update::keep_only(new, old, resize::copy_resources),
            Part::Other(_) => {
                update::keep_only(new, old, |spec, from| _ = spec.copy_from(from, "ephemeralContainers"))
            }
        }
    }

    fn validate(&self, pod: Field) {
        pod_spec::validate_pod(pod);
    }

    fn validate_create(&self, pod: Field) {
        pod_spec::validate_new_pod(pod);
    }

    fn validate_status(&self, new: Field, old: Field) {
        update::validate_annotations(new, old);
        status::validate(new, old);
    }

    fn validate_update(&self, new: Field, old: Field, part: Part) {
        let Part::Other(subresource) = part else { return update::validate(new, old) };
        pod_spec::validate_pod(new);
        if old.at("metadata.annotations").key(MIRROR_POD).is_set() {
            new.get("spec").forbid("a static pod cannot be changed");
        } else if subresource == "resize" {
            resize::validate(new, old);
        } else {
            update::validate_ephemeral_containers(new, old);
        }
    }

    fn warn(&self, pod: Field) {
        workload::warn_of_name(pod);
        pod_spec::warn(pod);
    }

    fn columns(&self) -> Vec<Column> {
        columns::all()
    }

    fn selectable_fields(&self) -> Vec<Selectable> {
        vec![
            Selectable::at("spec.nodeName"),
            Selectable::at("spec.restartPolicy"),
            Selectable::at("spec.schedulerName"),
            Selectable::at("spec.serviceAccountName"),
            Selectable::at("spec.hostNetwork").or("false"),
            Selectable::at("status.phase"),
            Selectable::at("status.podIP"),
            Selectable::at("status.nominatedNodeName"),
        ]
    }

    fn counts_generations(&self) -> bool {
        true
    }

    /// Only a pod that may be running on a node needs time to stop.
    fn grace_period(&self, pod: Field, requested: Option<i64>) -> Option<i64> {
        if !pod.at("spec.nodeName").is_set() || status::is_finished(pod) {
            return Some(0);
        }
        let seconds = requested.unwrap_or(pod.at("spec.terminationGracePeriodSeconds").int());
        Some(if seconds < 0 { 1 } else { seconds })
    }

    fn returns_deleted_object(&self) -> bool {
        true
    }
}
