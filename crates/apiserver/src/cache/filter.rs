//! A selection, checked against its kind and prepared for matching.
//!
//! The terms on one label or field are merged, and an object's fields are extracted together. So a selector
//! of a thousand terms costs about as much as one with a single term.

use std::sync::Arc;

use flyball_api::{ApiError, Constraint, MergedSelector, ObjectKey};
use flyball_kinds::Selectable;
use parking_lot::Mutex;
use serde_json::Value;
use smol_str::SmolStr;

use super::contents::Topic;
use crate::registry::PODS;
use crate::{Detail, Object, Selection, Served, Stored};

const NAME: &str = "metadata.name";
const NAMESPACE: &str = "metadata.namespace";
const NODE: &str = "spec.nodeName";

/// Costs are in bytes of JSON that take as long to scan.
const OBJECT_COST: usize = 128;
const LABEL_COST: usize = 16;

pub struct Filter {
    pub served: Arc<Served>,
    /// The narrowest index that has every match.
    pub topic: Topic,
    pub metadata_only: bool,
    namespace: SmolStr,
    labels: Arc<MergedSelector>,
    header_fields: Vec<(HeaderField, Constraint)>,
    /// By their positions among the kind's selectable fields.
    body_fields: Vec<(usize, Constraint)>,
}

/// A field that is known without parsing the object.
#[derive(Clone, Copy)]
enum HeaderField {
    Name,
    Namespace,
    Node,
}

/// The selectable fields of one state of an object, for each version in which somebody has selected it.
#[derive(Default)]
pub struct FieldCache(Mutex<Vec<(Arc<Served>, Vec<SmolStr>)>>);

impl Filter {
    pub fn new(served: Arc<Served>, selection: &Selection) -> Result<Self, ApiError> {
        Self::with_labels(served, selection, Arc::new(selection.labels.merged()))
    }

    /// `labels` is the selection's label selector, merged once for many resources.
    pub fn with_labels(
        served: Arc<Served>,
        selection: &Selection,
        labels: Arc<MergedSelector>,
    ) -> Result<Self, ApiError> {
        let (mut header_fields, mut body_fields) = (Vec::new(), Vec::new());
        for (field, constraint) in selection.fields.merged() {
            match field.as_str() {
                NAME => header_fields.push((HeaderField::Name, constraint)),
                NAMESPACE => header_fields.push((HeaderField::Namespace, constraint)),
                NODE if *served.storage() == PODS => header_fields.push((HeaderField::Node, constraint)),
                _ => body_fields.push((position_of(&field, &served)?, constraint)),
            }
        }
        served.check_namespace(&selection.namespace)?;
        Ok(Self {
            topic: narrowest_topic(&served, selection),
            served,
            metadata_only: selection.metadata_only,
            namespace: selection.namespace.clone(),
            labels,
            header_fields,
            body_fields,
        })
    }

    pub fn object(&self, stored: &Arc<Stored>) -> Object {
        Object::new(self.served.clone(), stored.clone())
    }

    pub fn matches(&self, object: &Arc<Stored>) -> bool {
        self.matches_header(object)
            && (!self.reads_body_of(object) || self.matches_body(&self.selectable_values(object)))
    }

    /// Whether only a conversion webhook can tell the selected fields of `object`. The cache asks none, so such an
    /// object counts as a match, and is judged again once it is converted.
    pub fn is_undecided(&self, object: &Stored) -> bool {
        !self.body_fields.is_empty() && self.served.needs_webhook(&object.api_version)
    }

    fn reads_body_of(&self, object: &Stored) -> bool {
        !self.body_fields.is_empty() && !self.is_undecided(object)
    }

    /// As [`Self::matches`], where many filters are about to judge the same object.
    pub fn matches_cached(&self, object: &Arc<Stored>, cache: &FieldCache) -> bool {
        if !self.matches_header(object) {
            return false;
        }
        if !self.reads_body_of(object) {
            return true;
        }
        let mut versions = cache.0.lock();
        let known = versions.iter().position(|(served, _)| Arc::ptr_eq(served, &self.served));
        let position = known.unwrap_or_else(|| {
            versions.push((self.served.clone(), self.selectable_values(object)));
            versions.len() - 1
        });
        self.matches_body(&versions[position].1)
    }

    /// The most that matching `object` costs.
    pub fn cost(&self, object: &Stored) -> usize {
        let parsed = if self.body_fields.is_empty() { 0 } else { object.size() };
        OBJECT_COST + self.labels.len().min(object.labels.len()) * LABEL_COST + parsed
    }

    fn matches_header(&self, object: &Stored) -> bool {
        let value = |field| match field {
            HeaderField::Name => object.key.name.as_str(),
            HeaderField::Namespace => &object.key.namespace,
            HeaderField::Node => object.node.as_deref().unwrap_or_default(),
        };
        (self.namespace.is_empty() || self.namespace == object.key.namespace)
            && self.header_fields.iter().all(|(field, constraint)| constraint.admits(value(*field)))
            && self.labels.matches(&object.labels)
    }

    fn matches_body(&self, values: &[SmolStr]) -> bool {
        self.body_fields.iter().all(|(position, constraint)| constraint.admits(&values[*position]))
    }

    fn selectable_values(&self, stored: &Arc<Stored>) -> Vec<SmolStr> {
        let definition = &self.served.definition;
        if !self.served.shows_verbatim(&stored.api_version, stored.revision) {
            return definition.selectable_values(&self.object(stored).to_value(Detail::WithoutManagedFields));
        }
        let mut reader = stored.field_reader();
        let value = |field: &Selectable| match field
            .paths
            .iter()
            .find_map(|path| reader.get(path).filter(|value| !value.is_null()))
        {
            Some(Value::String(text)) => text.into(),
            Some(other) => other.to_string().into(),
            None => field.when_absent.into(),
        };
        definition.selectable_fields.iter().map(value).collect()
    }
}

fn position_of(field: &str, served: &Served) -> Result<usize, ApiError> {
    let position = served.definition.selectable_fields.iter().position(|selectable| selectable.name == field);
    position.ok_or_else(|| ApiError::bad_request(format_args!("field label not supported: {field}")))
}

fn narrowest_topic(served: &Served, Selection { namespace, fields, .. }: &Selection) -> Topic {
    let namespace = Some(namespace).filter(|name| !name.is_empty()).or(fields.required(NAMESPACE));
    let node = fields.required(NODE).filter(|_| *served.storage() == PODS);
    match (namespace.filter(|name| !name.is_empty()), fields.required(NAME), node) {
        (Some(namespace), Some(name), _) => Topic::Object(ObjectKey::new(namespace.clone(), name.clone())),
        (None, Some(name), _) if !served.resource().is_namespaced() => {
            Topic::Object(ObjectKey::cluster_wide(name.clone()))
        }
        (_, _, Some(node)) => Topic::Node(node.clone()),
        (Some(namespace), ..) => Topic::Namespace(namespace.clone()),
        _ => Topic::All,
    }
}
