//! Between the messages of `proto/` and the server's own types.

use flyball_api::{ApiError, ObjectKey, ResourceId, Revision, proto};
use serde_json::Value;

use crate::{Deletion, FieldValidation, Owner, Propagation, Registry, Selection, Target, Term, WriteOptions};

/// For a write that names no manager.
const FIELD_MANAGER: &str = "grpc";

pub fn target(target: Option<proto::Target>) -> Result<Target, ApiError> {
    let target = target.ok_or_else(|| ApiError::bad_request("the request has no target"))?;
    Ok(Target {
        resource: target.resource.as_str().into(),
        version: target.version.into(),
        key: ObjectKey::new(target.namespace, target.name),
        subresource: target.subresource.into(),
    })
}

pub fn selection(selection: Option<proto::Selection>) -> Result<Selection, ApiError> {
    let selection = selection.ok_or_else(|| ApiError::bad_request("the request has no selection"))?;
    Ok(Selection {
        resource: selection.resource.as_str().into(),
        version: selection.version.into(),
        namespace: selection.namespace.into(),
        labels: selection.label_selector.parse().map_err(ApiError::bad_request)?,
        fields: selection.field_selector.parse().map_err(ApiError::bad_request)?,
        metadata_only: selection.metadata_only || selection.resource == proto::EVERY_OTHER_RESOURCE,
    })
}

impl From<proto::WriteOptions> for WriteOptions {
    fn from(options: proto::WriteOptions) -> Self {
        let manager = Some(options.field_manager.as_str()).filter(|manager| !manager.is_empty());
        Self {
            field_manager: manager.unwrap_or(FIELD_MANAGER).into(),
            field_validation: if options.strict { FieldValidation::Strict } else { FieldValidation::Warn },
            dry_run: options.dry_run,
            seen_json: options.seen_json,
            term: options.term.map(|term| Term {
                lease: ObjectKey::new(term.namespace, term.lease),
                revision: Revision(term.revision),
            }),
            live_owner: options.live_owner.map(|owner| Owner {
                resource: owner.resource.as_str().into(),
                key: ObjectKey::new(owner.namespace, owner.name),
                uid: owner.uid.as_str().into(),
            }),
        }
    }
}

pub fn deletion(deletion: Option<proto::Deletion>) -> Result<Deletion, ApiError> {
    use proto::deletion::Propagation as Asked;
    let deletion = deletion.unwrap_or_default();
    Ok(Deletion {
        grace_period_seconds: deletion.grace_period_seconds,
        propagation: match Asked::try_from(deletion.propagation).map_err(ApiError::bad_request)? {
            Asked::Default => None,
            Asked::Background => Some(Propagation::Background),
            Asked::Foreground => Some(Propagation::Foreground),
            Asked::Orphan => Some(Propagation::Orphan),
        },
        if_uid: deletion.if_uid.as_deref().map(Into::into),
        if_revision: deletion.if_revision.map(Revision),
    })
}

impl From<Term> for proto::Term {
    fn from(Term { lease, revision }: Term) -> Self {
        Self { namespace: lease.namespace.into(), lease: lease.name.into(), revision: revision.0 }
    }
}

/// For what is not stored, such as a Scale or a measurement.
pub fn document(resource: &ResourceId, document: &Value) -> proto::Object {
    let text = |field| document["metadata"][field].as_str().unwrap_or_default();
    proto::Object {
        resource: resource.to_string(),
        namespace: text("namespace").into(),
        name: text("name").into(),
        revision: text("resourceVersion").parse().unwrap_or_default(),
        json: document.to_string(),
    }
}

pub fn served(registry: &Registry) -> Vec<proto::ServedResource> {
    let resources = registry.stored().map(|served| proto::ServedResource {
        resource: served.resource().id.to_string(),
        api_version: served.resource().api_version.to_string(),
        kind: served.resource().kind.to_string(),
        namespaced: served.resource().is_namespaced(),
        singular: served.definition.singular.to_string(),
        short_names: served.definition.short_names.iter().map(ToString::to_string).collect(),
    });
    resources.collect()
}
