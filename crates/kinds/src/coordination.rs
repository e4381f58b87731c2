//! Leases.

use flyball_api::{Resource, Scope::Namespaced};
use serde_json::Value;

use crate::{Column, Definition, Edit, Field, Part, Rules};

pub fn definitions() -> Vec<Definition> {
    vec![Definition::new(
        Resource::new("coordination.k8s.io/v1", "Lease", "leases.coordination.k8s.io", Namespaced),
        Lease,
    )]
}

struct Lease;

impl Rules for Lease {
    /// Coordinated election is off by default in Kubernetes, which then drops its fields.
    fn prepare_create(&self, lease: &mut Value) {
        lease.ensure("spec").set("strategy", Value::Null).unset("preferredHolder");
    }

    fn prepare_update(&self, new: &mut Value, _old: &Value, _part: Part) {
        self.prepare_create(new);
    }

    fn validate(&self, lease: Field) {
        lease.at("spec.leaseDurationSeconds").positive();
        lease.at("spec.leaseTransitions").non_negative();
    }

    fn columns(&self) -> Vec<Column> {
        vec![Column::text_at("Holder", "spec.holderIdentity", ""), Column::age()]
    }

    fn allows_create_on_update(&self) -> bool {
        true
    }

    fn allows_unconditional_update(&self) -> bool {
        false
    }
}
