use proptest::prelude::*;
use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint};
use serde_json::{Value, json};

use super::wire::{Envelope, TypeMeta};
use super::{MAGIC, MAX_DEPTH, ProtobufError, decode};
use crate::fixtures::{conformed, pod, seeded};

fn number(field: u32, value: i64) -> Vec<u8> {
    let mut bytes = Vec::new();
    encode_key(field, WireType::Varint, &mut bytes);
    encode_varint(value as u64, &mut bytes);
    bytes
}

fn text(field: u32, content: impl AsRef<[u8]>) -> Vec<u8> {
    let mut bytes = Vec::new();
    prost::encoding::bytes::encode(field, &content.as_ref().to_vec(), &mut bytes);
    bytes
}

fn message(field: u32, fields: &[Vec<u8>]) -> Vec<u8> {
    text(field, fields.concat())
}

fn body(api_version: &str, kind: &str, raw: Vec<u8>) -> Vec<u8> {
    let type_meta = Some(TypeMeta { api_version: api_version.into(), kind: kind.into() });
    [MAGIC, &Envelope { type_meta, raw }.encode_to_vec()].concat()
}

/// The `openAPIV3Schema` of a definition that has these fields in it.
fn decode_custom_schema(fields: Vec<u8>) -> Result<Value, ProtobufError> {
    let raw = [1, 4, 7, 2].into_iter().fold(fields, |inner, field| text(field, inner));
    let definition = decode(&body("apiextensions.k8s.io/v1", "CustomResourceDefinition", raw))?;
    Ok(definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"].clone())
}

fn sample_pod() -> Vec<u8> {
    let metadata = message(1, &[text(1, "web"), text(8, ""), message(11, &[text(1, "app"), text(2, "a")])]);
    let limits = message(8, &[message(1, &[text(1, "cpu"), message(2, &[text(1, "100m")])])]);
    let probe = message(
        10,
        &[message(1, &[message(3, &[message(1, &[number(1, 1), text(3, "http")])])]), number(2, 5)],
    );
    let container = message(2, &[text(1, "main"), text(4, "x"), text(4, "y"), number(16, 0), limits, probe]);
    let volume = message(1, &[text(1, "v"), message(2, &[message(19, &[message(1, &[text(1, "config")])])])]);
    let groups = message(14, &[number(4, 1), text(4, [2, 3])]);
    let spec = message(2, &[volume, container, groups, number(25, -7), number(9999, 1)]);
    body("v1", "Pod", [metadata, spec, message(3, &[message(7, &[number(1, 60)])])].concat())
}

#[test]
fn a_pod_decodes_with_its_inlined_structs_and_special_types() {
    let expected = json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": { "name": "web", "labels": { "app": "a" } },
        "spec": {
            "containers": [{
                "name": "main", "args": ["x", "y"], "resources": { "limits": { "cpu": "100m" } },
                "livenessProbe": { "tcpSocket": { "port": "http" }, "initialDelaySeconds": 5 },
            }],
            "volumes": [{ "name": "v", "configMap": { "name": "config" } }],
            "securityContext": { "supplementalGroups": [1, 2, 3] },
            "priority": -7,
        },
        "status": { "startTime": "1970-01-01T00:01:00Z" },
    });
    assert_eq!(conformed(&pod(), decode(&sample_pod()).unwrap()), expected);
}

#[test]
fn maps_hold_bytes_and_lists() {
    let secret = body("v1", "Secret", message(2, &[text(1, "key"), text(2, [0xff])]));
    assert_eq!(decode(&secret).unwrap()["data"], json!({ "key": "/w==" }));
    let extra = message(5, &[text(1, "scopes"), message(2, &[text(1, "a"), text(1, "b")])]);
    let review = body("authorization.k8s.io/v1", "SubjectAccessReview", text(2, extra));
    assert_eq!(decode(&review).unwrap()["spec"]["extra"], json!({ "scopes": ["a", "b"] }));
}

#[test]
fn a_custom_schema_has_unions_and_raw_json() {
    let items = message(24, &[message(1, &[text(5, "string")])]);
    let fields = [message(8, &[text(1, "[1]")]), items, message(30, &[number(1, 1)])].concat();
    let expected = json!({ "default": [1], "items": { "type": "string" }, "additionalProperties": true });
    assert_eq!(decode_custom_schema(fields).unwrap(), expected);
}

#[test]
fn nesting_is_limited() {
    let negations = (0..2000).fold(Vec::new(), |inner, _| text(28, inner));
    let default = |levels| message(8, &[text(1, "[".repeat(levels) + &"]".repeat(levels))]);
    for fields in [negations, default(MAX_DEPTH)] {
        assert!(matches!(decode_custom_schema(fields), Err(ProtobufError::TooDeep)));
    }
    assert!(decode_custom_schema(default(MAX_DEPTH + 1)).unwrap_err().to_string().contains("levels deep"));
}

#[test]
fn bad_bodies_say_what_is_wrong() {
    for (body, cause) in [
        (b"{}".to_vec(), "does not start with"),
        (body("example.com/v1", "Widget", Vec::new()), "has no protobuf form"),
        (body("v1", "Pod", number(1, 1)), "wrong wire type"),
        (body("v1", "Pod", vec![0x0a, 0x7f]), "cut short"),
        (body("v1", "Pod", message(1, &[text(1, [0xff])])), "utf-8"),
        (body("v1", "Pod", message(1, &[message(8, &[number(1, i64::MAX)])])), "range"),
    ] {
        let error = decode(&body).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_damaged_body_is_refused_or_has_only_known_fields(damage in any::<[(prop::sample::Index, u8); 2]>()) {
        let mut body = sample_pod();
        for (position, byte) in damage {
            *position.get_mut(&mut body) = byte;
        }
        if let Ok(mut object) = decode(&body) {
            prop_assert_eq!(pod().conform(&mut object).unwrap_or_default(), []);
        }
    }

    #[test]
    fn a_map_of_any_text_survives(data in any::<std::collections::BTreeMap<String, String>>()) {
        let entries = data.iter().flat_map(|(key, value)| message(2, &[text(1, key), text(2, value)]));
        let decoded = decode(&body("v1", "ConfigMap", entries.collect())).unwrap();
        prop_assert_eq!(decoded.get("data").cloned().unwrap_or(json!({})), json!(data));
    }
}
