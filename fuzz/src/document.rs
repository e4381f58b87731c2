//! The reader of YAML and JSON.

use flyball_api::document::{MAX_DEPTH, read_all, read_json, read_yaml};
use serde_json::Value;

pub fn check(input: &[u8]) {
    if let (Ok(ours), Ok(theirs)) = (read_json(input), serde_json::from_slice::<Value>(input)) {
        assert!(agree(&ours.value, &theirs), "{} is not {theirs}", ours.value);
    }
    for document in read_all(input).into_iter().flatten() {
        assert!(depth(&document.value) <= MAX_DEPTH);
        let json = document.value.to_string();
        let again = read_json(json.as_bytes()).expect("what was read can be read again as JSON");
        assert!(agree(&again.value, &document.value) && again.repeated.is_empty());
        if document.value.is_object() {
            assert_eq!(read_yaml(json.as_bytes()).map(|it| it.value), Ok(again.value));
        }
    }
}

/// Equal but for the last bits of floats, which serde_json does not read exactly.
fn agree(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Array(a), Value::Array(b)) => a.len() == b.len() && a.iter().zip(b).all(|(a, b)| agree(a, b)),
        (Value::Object(a), Value::Object(b)) => {
            a.keys().eq(b.keys()) && a.values().zip(b.values()).all(|(a, b)| agree(a, b))
        }
        _ => match a.as_f64().zip(b.as_f64()).filter(|_| a.is_f64() || b.is_f64()) {
            Some((a, b)) => (a - b).abs() <= a.abs() * 1e-14 + f64::MIN_POSITIVE,
            None => a == b,
        },
    }
}

pub fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(fields) => 1 + fields.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}
