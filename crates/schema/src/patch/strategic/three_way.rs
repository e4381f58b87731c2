//! Makes the patch that a client sends when it keeps its last manifest itself, as Helm 3 does.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::{DELETE_FROM, DIRECTIVE, Identity, Object, RETAIN_KEYS, SET_ORDER, merges};
use crate::schema::{Node, Schema};

impl Schema {
    /// The strategic merge patch that gives `live` all that `new` states, and removes what only `old` states.
    pub fn three_way_patch(&self, old: &Value, new: &Value, live: &Value) -> Value {
        object(self.node(), old, new, live).into()
    }
}

fn object(node: &Node, old: &Value, new: &Value, live: &Value) -> Object {
    let dropped = fields(old).filter(|(name, _)| new.get(name).is_none());
    let mut patch: Object = dropped.map(|(name, _)| (name.clone(), Value::Null)).collect();
    for (name, value) in fields(new) {
        let (old, live) = (&old[name], &live[name]);
        if old == value && is_within(value, live) {
            continue;
        }
        let tags = node.field(name).map(|field| &field.tags);
        let strategy = tags.and_then(|tags| tags.patch_strategy).unwrap_or_default();
        let merge = |node, old: &Value, new: &Value, live: &Value| {
            let mut patch = object(node, old, new, live);
            let kept: Vec<_> = fields(new).map(|(name, _)| name).collect();
            if strategy.contains("retainKeys") && !kept.is_empty() {
                patch.insert(RETAIN_KEYS.into(), json!(kept));
            }
            patch
        };
        let value = match value {
            Value::Object(_) if strategy != "replace" => merge(node.child(name), old, value, live).into(),
            Value::Array(items) if tags.is_some_and(merges) => {
                let identity = Identity { list: name, merge_key: tags.and_then(|tags| tags.merge_key) };
                let [before, after, present] = [old, value, live].map(|list| index(list, &identity));
                let gone = old.as_array().into_iter().flatten().map(|item| identity.of(item));
                let gone = gone.filter(|id| !after.contains_key(id));
                if let Some(key) = identity.merge_key {
                    let order = items.iter().map(|item| json!({key: item[key]}));
                    patch.insert(format!("{SET_ORDER}{name}"), order.collect());
                    let merged = items.iter().map(|item| {
                        let [old, live] =
                            [&before, &present].map(|it| *it.get(&item[key]).unwrap_or(&&Value::Null));
                        let mut patch = merge(node.child(name).item(), old, item, live);
                        patch.insert(key.into(), item[key].clone());
                        Value::from(patch)
                    });
                    merged.chain(gone.map(|id| json!({key: id, DIRECTIVE: "delete"}))).collect()
                } else {
                    patch.insert(format!("{DELETE_FROM}{name}"), gone.cloned().collect());
                    value.clone()
                }
            }
            _ => value.clone(),
        };
        patch.insert(name.clone(), value);
    }
    patch
}

fn fields(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten()
}

fn index<'a>(list: &'a Value, identity: &Identity) -> HashMap<&'a Value, &'a Value> {
    list.as_array().into_iter().flatten().map(|item| (identity.of(item), item)).collect()
}

/// Whether `whole` is `part`, with more fields at most.
fn is_within(part: &Value, whole: &Value) -> bool {
    match (part, whole) {
        (Value::Object(fields), _) => fields.iter().all(|(name, value)| is_within(value, &whole[name])),
        (Value::Array(part), Value::Array(whole)) => {
            part.len() == whole.len() && part.iter().zip(whole).all(|(part, whole)| is_within(part, whole))
        }
        _ => part == whole,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Patch;

    fn pod(finalizers: &[&str], env: Value, volume: Value) -> Value {
        let ports =
            json!([{"containerPort": 53, "protocol": "TCP"}, {"containerPort": 53, "protocol": "UDP"}]);
        let containers = json!([{"name": "main", "image": "app:1", "env": env, "ports": ports}]);
        json!({"metadata": {"finalizers": finalizers}, "spec": {"containers": containers, "volumes": [volume]}})
    }

    #[test]
    fn what_the_manifest_drops_goes_and_what_others_added_stays() {
        let [a, b, c, theirs] = ["A", "B", "C", "THEIRS"].map(|name| json!({"name": name, "value": "1"}));
        let (scratch, secret) = (json!({"name": "v", "emptyDir": {}}), json!({"name": "v", "secret": {}}));
        let old = pod(&["a", "b"], json!([a, b]), scratch.clone());
        let new = pod(&["b"], json!([c, b]), secret.clone());
        let mut live = pod(&["a", "b", "theirs"], json!([a, b, theirs]), scratch);
        live["spec"]["containers"][0]["image"] = "drifted".into();

        let schema = Schema::builtin("v1", "Pod").unwrap();
        Patch::Strategic(schema.three_way_patch(&old, &new, &live)).apply(&schema, &mut live).unwrap();
        // The order of the variables is the one that Kubernetes gives.
        assert_eq!(live, pod(&["b", "theirs"], json!([theirs, c, b]), secret));
        assert_eq!(schema.three_way_patch(&old, &old, &old), json!({}));
    }
}
