//! A binding grants nothing without its role, or without somebody to grant it to.

use flyball_api::{
    Kind, Meta, ObjectKey,
    kinds::{ServiceAccount, null_as_default},
};
use k8s_openapi::api::rbac::v1::{RoleRef, Subject};
use serde::Deserialize;

use crate::{Evidence, Finding, Health, finding::or_unknown, references, wording};

pub const ROLE_BINDINGS: &str = "rolebindings.rbac.authorization.k8s.io";

/// A RoleBinding or a ClusterRoleBinding.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Binding {
    metadata: Meta,
    role_ref: RoleRef,
    #[serde(default, deserialize_with = "null_as_default")]
    subjects: Vec<Subject>,
}

pub fn binding(evidence: &Evidence, Binding { metadata, role_ref, subjects }: &Binding) -> Finding {
    let role = evidence.resource("rbac.authorization.k8s.io/v1", &role_ref.kind).map(|resource| {
        let namespace = if resource.is_namespaced() { metadata.namespace.as_str() } else { "" };
        match references::absence(
            evidence,
            resource,
            &ObjectKey::new(namespace, role_ref.name.as_str()),
            "roleRef",
        ) {
            // A namespace's own administrator may not read the ClusterRoles that its bindings name.
            Err(error) => vec![Finding::unproven(error.to_string())],
            absence => or_unknown(absence),
        }
    });
    let accounts = subjects.iter().filter(|subject| subject.kind == "ServiceAccount").filter_map(|account| {
        let key = ObjectKey::new(
            account.namespace.as_deref().unwrap_or(&metadata.namespace),
            account.name.as_str(),
        );
        references::absence(evidence, ServiceAccount::resource(), &key, "a subject").ok()?
    });
    let mut absent: Vec<Finding> = accounts.collect();
    if absent.len() < subjects.len() {
        absent.iter_mut().for_each(|finding| finding.health = Health::Healthy);
    }
    let summary = format!(
        "it binds {} {} to {}",
        role_ref.kind,
        role_ref.name,
        wording::count(subjects.len(), "subject")
    );
    Finding::state(true, summary).because(role.unwrap_or_default()).because(absent)
}
