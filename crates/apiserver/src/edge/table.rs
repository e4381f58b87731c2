//! `meta.k8s.io` Tables: objects as the rows that `kubectl get` prints.

use std::sync::Arc;

use flyball_api::Revision;
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::{Detail, Object, Served};

pub const META_VERSION: &str = "meta.k8s.io/v1";

/// How much of its object a row carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Include {
    None,
    Metadata,
    Object,
}

pub struct Table {
    served: Arc<Served>,
    include: Include,
    now: Timestamp,
}

impl Table {
    pub fn new(served: Arc<Served>, include: Include, now: Timestamp) -> Self {
        Self { served, include, now }
    }

    pub fn of(&self, revision: Revision, objects: &[Object]) -> Value {
        let mut table = self.head(json!({"resourceVersion": revision}));
        table["rows"] = objects.iter().map(|object| self.row(object)).collect();
        table
    }

    pub fn of_one(&self, object: &Object) -> Value {
        self.of(object.revision(), std::slice::from_ref(object))
    }

    /// All but the rows.
    pub fn head(&self, metadata: Value) -> Value {
        let columns: Value = self.served.definition.columns.iter().map(|column| column.to_json()).collect();
        json!({"apiVersion": META_VERSION, "kind": "Table", "metadata": metadata, "columnDefinitions": columns})
    }

    pub fn row(&self, object: &Object) -> Value {
        let mut value = object.to_value(Detail::Full);
        let mut row = json!({"cells": self.served.definition.cells(&value, self.now)});
        row["object"] = match self.include {
            Include::None => Value::Null,
            Include::Metadata => partial(value["metadata"].take()),
            Include::Object => value,
        };
        row
    }
}

pub fn partial(metadata: Value) -> Value {
    let mut partial = json!({"apiVersion": META_VERSION, "kind": "PartialObjectMetadata"});
    partial["metadata"] = metadata;
    partial
}
