//! ControllerRevisions: the immutable earlier templates of StatefulSets and DaemonSets.

use crate::{Column, Field, Part, Rules};

pub struct ControllerRevision;

impl Rules for ControllerRevision {
    fn validate(&self, revision: Field) {
        revision.get("revision").non_negative();
    }

    fn validate_create(&self, revision: Field) {
        let data = revision.get("data").required();
        data.must(data.value().is_object(), "must be an object");
    }

    fn validate_update(&self, new: Field, old: Field, _: Part) {
        new.immutable_fields(old, &["data"]);
    }

    fn columns(&self) -> Vec<Column> {
        vec![
            Column::text("Controller", controller),
            Column::integer_at("Revision", "revision").declared_as_text(),
            Column::age(),
        ]
    }
}

/// Such as `statefulset.apps/web`.
fn controller(revision: Field) -> String {
    let mut owners = revision.at("metadata.ownerReferences").items();
    let Some(owner) = owners.find(|owner| owner.get("controller").is_true()) else { return "<none>".into() };
    let (kind, name) = (owner.get("kind").str().to_lowercase(), owner.get("name").str());
    match owner.get("apiVersion").str().split_once('/') {
        Some((group, _)) => format!("{kind}.{group}/{name}"),
        None => format!("{kind}/{name}"),
    }
}
