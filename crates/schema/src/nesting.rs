//! The limit on nesting, for the ways in which an object can get deeper than the text it was parsed from.

pub use flyball_api::document::MAX_DEPTH;
use serde_json::Value;

pub fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(fields) => 1 + fields.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}
