//! A selection, checked against its kind and matched with the narrowest index.

use std::sync::Arc;

use flyball_api::{ApiError, ObjectKey};
use serde_json::Value;
use smol_str::SmolStr;

use super::contents::{Contents, Topic};
use crate::object::Stored;
use crate::registry::PODS;
use crate::{Detail, Object, Selection, Served};

const NAME: &str = "metadata.name";
const NAMESPACE: &str = "metadata.namespace";
const NODE: &str = "spec.nodeName";

pub struct Filter {
    pub served: Arc<Served>,
    pub topic: Topic,
    pub selection: Selection,
}

impl Filter {
    pub fn new(served: Arc<Served>, selection: &Selection) -> Result<Self, ApiError> {
        let Selection { namespace, fields, .. } = selection;
        let is_known = |field: &str| field == NAME || field == NAMESPACE || served.selects_by(field);
        if let Some(term) = fields.0.iter().find(|term| !is_known(&term.field)) {
            return Err(ApiError::bad_request(format_args!("field label not supported: {}", term.field)));
        }
        served.check_namespace(namespace)?;
        let namespace = Some(namespace).filter(|name| !name.is_empty()).or(fields.required(NAMESPACE));
        let node = fields.required(NODE).filter(|_| *served.storage() == PODS);
        let topic = match (namespace.filter(|name| !name.is_empty()), fields.required(NAME), node) {
            (Some(namespace), Some(name), _) => {
                Topic::Object(ObjectKey::new(namespace.clone(), name.clone()))
            }
            (None, Some(name), _) if !served.resource().is_namespaced() => {
                Topic::Object(ObjectKey::cluster_wide(name.clone()))
            }
            (_, _, Some(node)) => Topic::Node(node.clone()),
            (Some(namespace), ..) => Topic::Namespace(namespace.clone()),
            _ => Topic::All,
        };
        Ok(Self { served, topic, selection: selection.clone() })
    }

    pub fn matches(&self, object: &Arc<Stored>) -> bool {
        let Selection { namespace, labels, fields, .. } = &self.selection;
        (namespace.is_empty() || *namespace == object.key.namespace)
            && labels.matches(&object.labels)
            && fields.0.iter().all(|term| {
                let is_equal = match (term.field.as_str(), &object.node) {
                    (NAME, _) => object.key.name == term.value,
                    (NAMESPACE, _) => object.key.namespace == term.value,
                    (NODE, Some(node)) => *node == term.value,
                    (field, _) => self.value_of(field, object) == term.value,
                };
                is_equal == term.equal
            })
    }

    fn value_of(&self, field: &str, stored: &Arc<Stored>) -> SmolStr {
        let fields = &self.served.definition.selectable_fields;
        let Some(index) = fields.iter().position(|selectable| selectable.name == field) else {
            return SmolStr::default();
        };
        if !self.served.shows_verbatim(stored) {
            let object =
                Object::new(self.served.clone(), stored.clone()).to_value(Detail::WithoutManagedFields);
            return self.served.definition.selectable_values(&object).swap_remove(index);
        }
        match fields[index].paths.iter().find_map(|path| stored.field(path).filter(|value| !value.is_null()))
        {
            Some(Value::String(text)) => text.into(),
            Some(other) => other.to_string().into(),
            None => fields[index].when_absent.into(),
        }
    }

    pub fn scan<'a>(
        &'a self,
        contents: &'a Contents,
        after: &ObjectKey,
    ) -> impl Iterator<Item = Object> + use<'a> {
        let matching = contents.scan(&self.topic, after).filter(|object| self.matches(object));
        matching.map(|object| Object::new(self.served.clone(), object.clone()))
    }
}
