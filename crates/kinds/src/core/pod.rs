//! Pods.

use serde_json::{Value, json};

use crate::{Field, Rules, Selectable};

pub struct Pod;

impl Rules for Pod {
    fn initial_status(&self, _pod: Field) -> Value {
        json!({"phase": "Pending"})
    }

    fn selectable_fields(&self) -> Vec<Selectable> {
        vec![Selectable::at("spec.nodeName"), Selectable::at("status.phase")]
    }
}
