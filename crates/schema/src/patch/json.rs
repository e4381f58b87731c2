//! JSON patch, as lenient as in Kubernetes, which clients rely on: a missing field may be replaced
//! and tests equal to `null`, a missing `value` is `null`, and a negative index counts from the end.

use json_patch::PatchOperation::{self, Add, Copy, Move, Replace, Test};
use json_patch::jsonptr::PointerBuf;
use json_patch::{AddOperation, CopyOperation, MoveOperation, ReplaceOperation};
use serde_json::{Map, Value};

use super::{Budget, PatchError};
use crate::nesting::{MAX_DEPTH, depth};

const MAX_OPERATIONS: usize = 10_000;
const MAX_COPIED_BYTES: usize = 3 << 20;
const MAX_SHIFTED_ITEMS: usize = 20_000_000;

pub fn apply(object: &mut Value, operations: &Value) -> Result<(), PatchError> {
    let malformed = || PatchError::Malformed("expected a list of operations".into());
    let operations = operations.as_array().ok_or_else(malformed)?;
    Budget::new(MAX_OPERATIONS, "operations").spend(operations.len())?;
    let mut costs = Costs {
        copied: Budget::new(MAX_COPIED_BYTES, "bytes copied or moved"),
        shifted: Budget::new(MAX_SHIFTED_ITEMS, "list items shifted"),
    };
    for (index, operation) in operations.iter().enumerate() {
        let failed = |cause: String| PatchError::Failed(format!("operation {index}: {cause}"));
        let operation = operation.as_object().ok_or_else(malformed)?;
        let Some(operation) = to_standard(object, operation).map_err(|error| failed(error.to_string()))?
        else {
            continue;
        };
        costs.charge(object, &operation)?;
        json_patch::patch_unsafe(object, &[operation])
            .map_err(|error| failed(format!("{:?}: {}", error.path.as_str(), error.kind)))?;
    }
    Ok(())
}

/// The RFC 6902 operation with the same effect on `object`, if one is needed.
fn to_standard(object: &Value, operation: &Map<String, Value>) -> serde_json::Result<Option<PatchOperation>> {
    let mut operation = operation.clone();
    operation.entry("value").or_insert(Value::Null);
    let inserts = operation.get("op").is_some_and(|op| op == "add");
    if let Some(Value::String(path)) = operation.get_mut("path")
        && let Some(absolute) = resolve_negative_index(object, path, inserts)
    {
        *path = absolute;
    }
    let is_missing_field = |path: &PointerBuf| {
        parent(object, path).is_some_and(Value::is_object) && object.pointer(path.as_str()).is_none()
    };
    Ok(match serde_json::from_value(operation.into())? {
        Test(test) if test.value.is_null() && is_missing_field(&test.path) => None,
        Replace(ReplaceOperation { path, value }) if is_missing_field(&path) => {
            Some(Add(AddOperation { path, value }))
        }
        standard => Some(standard),
    })
}

fn resolve_negative_index(object: &Value, path: &str, inserts: bool) -> Option<String> {
    let (list, from_end) = path.rsplit_once("/-")?;
    let from_end = from_end.parse().ok()?;
    let positions = object.pointer(list)?.as_array()?.len() + usize::from(inserts);
    Some(format!("{list}/{}", positions.checked_sub(from_end)?))
}

fn parent<'a>(object: &'a Value, path: &PointerBuf) -> Option<&'a Value> {
    object.pointer(path.parent()?.as_str())
}

struct Costs {
    copied: Budget,
    shifted: Budget,
}

impl Costs {
    fn charge(&mut self, object: &Value, operation: &PatchOperation) -> Result<(), PatchError> {
        let mut shift = |path| self.shifted.spend(items_after(object, path).unwrap_or(0));
        let placed = match operation {
            Test(_) => None,
            Replace(replace) => Some(&replace.value),
            Add(add) => shift(&add.path).map(|()| Some(&add.value))?,
            PatchOperation::Remove(remove) => shift(&remove.path).map(|()| None)?,
            Copy(CopyOperation { from, path }) | Move(MoveOperation { from, path }) => {
                shift(from).and(shift(path))?;
                let source = object.pointer(from.as_str());
                self.copied.spend(source.map_or(0, |source| source.to_string().len()))?;
                source
            }
        };
        let levels = placed.map_or(0, |value| operation.path().count() + depth(value));
        Budget::new(MAX_DEPTH, "levels of nesting").spend(levels)
    }
}

fn items_after(object: &Value, path: &PointerBuf) -> Option<usize> {
    parent(object, path)?.as_array()?.len().checked_sub(path.last()?.encoded().parse().ok()?)
}
