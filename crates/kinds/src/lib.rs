//! What sets each kind apart: its defaults, validation and table columns.
//!
//! The API server sees a kind as a [`Definition`]; a kind is written as [`Rules`]. Objects are JSON
//! that already conforms to its schema, read through a [`Field`] and changed through [`Edit`].

mod address;
mod admission_registration;
mod api_registration;
mod apps;
mod autoscaling;
mod batch;
mod cel_type;
mod cells;
pub mod certificates;
mod classes;
mod column;
mod coordination;
mod core;
mod custom;
mod definition;
mod discovery;
mod edit;
mod events;
mod field;
mod flow_control;
mod formats;
pub mod json;
mod metadata;
mod networking;
pub mod pod_security;
mod pod_spec;
mod policy;
mod rbac;
mod rules;
mod selectable;
mod storage;
#[cfg(test)]
mod testing;
mod workload;

pub use column::Column;
pub use custom::custom;
pub use definition::{Conversion, Definition, Scale, Subresource};
pub use edit::Edit;
pub use field::{Document, Field, Format};
pub use rules::{Part, Rules};
pub use selectable::Selectable;

/// The expressions of admission policies and of webhooks' match conditions.
pub mod expressions {
    pub use crate::admission_registration::{
        AccessCheck, AccessQuestion, AccessTarget, CheckedKind, Evaluation, Inputs, MatchConditions,
        PolicyProgram, ResourceAccess, Violation, type_warnings,
    };
}

/// The keys of the pod annotations that admission reads.
pub mod pod_annotations {
    pub use crate::pod_spec::{APPARMOR_PREFIX, SECCOMP_POD, SECCOMP_PREFIX};
}

/// Every built-in resource, in the order of discovery.
pub fn builtin() -> Vec<Definition> {
    let groups = [
        // One list for each API group.
        core::definitions(),
        api_registration::definitions(),
        apps::definitions(),
        events::definitions(),
        autoscaling::definitions(),
        batch::definitions(),
        certificates::definitions(),
        networking::definitions(),
        policy::definitions(),
        rbac::definitions(),
        storage::definitions(),
        admission_registration::definitions(),
        custom::definitions(),
        classes::definitions(),
        coordination::definitions(),
        discovery::definitions(),
        flow_control::definitions(),
    ];
    groups.into_iter().flatten().collect()
}
