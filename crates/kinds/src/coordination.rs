//! Leases.

use flyball_api::{Resource, Scope::Namespaced};
use serde_json::Value;

use crate::{Column, Definition, Edit, Field, Rules};

pub fn definitions() -> Vec<Definition> {
    vec![Definition::new(
        Resource::new("coordination.k8s.io/v1", "Lease", "leases.coordination.k8s.io", Namespaced),
        Lease,
    )]
}

struct Lease;

impl Rules for Lease {
    fn drop_disabled_fields(&self, lease: &mut Value) {
        lease.unset("spec.strategy");
        lease.unset("spec.preferredHolder");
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

#[cfg(test)]
mod tests {
    use crate::testing::assert_invalid_fields;

    #[test]
    fn a_lease_lasts_some_time() {
        let lease = "{apiVersion: coordination.k8s.io/v1, kind: Lease}";
        assert_invalid_fields(
            lease,
            &[("spec: {leaseDurationSeconds: 0}", "spec.leaseDurationSeconds")],
            &[],
        );
    }
}
