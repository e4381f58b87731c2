//! The reader of YAML and JSON.

use flyball_api::document::{MAX_DEPTH, read_all, read_json, read_yaml};
use serde_json::Value;

pub fn check(input: &[u8]) {
    if let (Ok(ours), Ok(theirs)) = (read_json(input), serde_json::from_slice::<Value>(input)) {
        assert_eq!(ours.value, theirs);
    }
    for document in read_all(input).into_iter().flatten() {
        assert!(depth(&document.value) <= MAX_DEPTH);
        let json = document.value.to_string();
        let again = read_json(json.as_bytes()).expect("what was read can be read again as JSON");
        assert!(again.value == document.value && again.repeated.is_empty());
        if document.value.is_object() {
            assert_eq!(read_yaml(json.as_bytes()).map(|it| it.value), Ok(again.value));
        }
    }
}

pub fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(fields) => 1 + fields.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}
