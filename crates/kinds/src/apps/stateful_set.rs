//! StatefulSets.

use flyball_api::names;
use serde_json::{Value, json};

use crate::{Column, Edit, Field, Format, Part, Rules, pod_spec, storage, workload};

const IMMUTABLE: [&str; 4] = ["selector", "serviceName", "podManagementPolicy", "volumeClaimTemplates"];

pub struct StatefulSet;

impl Rules for StatefulSet {
    fn set_defaults(&self, set: &mut Value) {
        let spec = set.ensure("spec");
        spec.or_insert("replicas", 1)
            .or_insert("revisionHistoryLimit", 10)
            .or_replace_zero("podManagementPolicy", "OrderedReady");
        spec.ensure("persistentVolumeClaimRetentionPolicy")
            .or_replace_zero("whenDeleted", "Retain")
            .or_replace_zero("whenScaled", "Retain");

        let strategy = spec.ensure("updateStrategy");
        if strategy["type"].is_null() {
            strategy.set("type", "RollingUpdate").ensure("rollingUpdate");
        }
        if strategy["type"] == "RollingUpdate"
            && let Some(rolling) = strategy.at_mut("rollingUpdate")
        {
            rolling.or_insert("partition", 0);
        }
        for claim in spec.each_mut("volumeClaimTemplates") {
            claim.set("apiVersion", "v1").set("kind", "PersistentVolumeClaim");
            claim.ensure("status").or_replace_zero("phase", "Pending");
            storage::default_claim_spec(claim.ensure("spec"));
        }
        workload::set_template_defaults(set);
    }

    fn stale_defaults(&self, new: &Value, old: &Value) -> Vec<String> {
        workload::stale_defaults(new, old)
    }

    fn drop_disabled_fields(&self, set: &mut Value) {
        set.unset("spec.updateStrategy.rollingUpdate.maxUnavailable");
        workload::drop_disabled_fields(set);
    }

    fn initial_status(&self, _: Field) -> Value {
        json!({"replicas": 0, "availableReplicas": 0})
    }

    /// The name goes into the hostnames of the pods.
    fn name_format(&self) -> Format {
        names::dns_label
    }

    fn validate(&self, set: Field) {
        let spec = set.get("spec");
        let claims: Vec<_> =
            spec.get("volumeClaimTemplates").items().map(|claim| claim.at("metadata.name").str()).collect();
        workload::validate_spec(spec, &claims);
        spec.get("replicas").non_negative();
        spec.at("ordinals.start").non_negative();
        spec.get("podManagementPolicy").one_of(&["OrderedReady", "Parallel"]);
        for (_, policy) in spec.get("persistentVolumeClaimRetentionPolicy").entries() {
            policy.one_of(&["Retain", "Delete"]);
        }
        let rolling = spec.at("updateStrategy.rollingUpdate");
        rolling.get("partition").non_negative();
        if spec.at("updateStrategy.type").one_of(&["RollingUpdate", "OnDelete"]).str() == "OnDelete" {
            rolling.must(false, "only allowed for updateStrategy 'RollingUpdate'");
        }
    }

    fn validate_create(&self, set: Field) {
        set.at("spec.serviceName").unless_zero().format(names::dns_label);
        for claim in set.at("spec.volumeClaimTemplates").items() {
            claim.at("metadata.name").required().format(names::dns_label);
            storage::validate_claim_spec(claim.get("spec"));
        }
    }

    fn validate_status(&self, new: Field, old: Field) {
        workload::validate_replica_counts(new.get("status"), &["currentReplicas", "updatedReplicas"]);
        workload::validate_collision_count(new, old);
    }

    fn validate_update(&self, new: Field, old: Field, _: Part) {
        let (new, old) = (new.get("spec"), old.get("spec"));
        for name in IMMUTABLE.into_iter().filter(|name| new.get(name) != old.get(name)) {
            new.forbid(format_args!("updates to statefulset spec for the field '{name}' are forbidden"));
        }
    }

    fn warn(&self, set: Field) {
        pod_spec::warn(set.at("spec.template"));
        if set.at("spec.revisionHistoryLimit").int() < 0 {
            set.at("spec.revisionHistoryLimit").warn("a negative value keeps every revision");
        }
    }

    fn columns(&self) -> Vec<Column> {
        [vec![workload::ready_column()], workload::template_columns("spec.template")].concat()
    }

    fn counts_generations(&self) -> bool {
        true
    }
}
