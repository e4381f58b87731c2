use proptest::prelude::*;
use serde_json::{Value, json};

use crate::Schema;
use crate::fixtures::{any_object, conformed, custom, pod, seeded};

/// Conforms an object that has only `value` at `pointer`, in which `0` is a list's first item.
fn at(api_version: &str, kind: &str, pointer: &str, value: Value) -> Result<Value, String> {
    let mut object =
        pointer.rsplit('/').filter(|step| !step.is_empty()).fold(value, |inner, step| match step {
            "0" => json!([inner]),
            name => json!({ name: inner }),
        });
    Schema::builtin(api_version, kind).unwrap().conform(&mut object).map_err(|error| error.to_string())?;
    Ok(object.pointer(pointer).cloned().unwrap_or(json!("absent")))
}

#[test]
fn fields_are_dropped_and_filled_as_go_does() {
    let sent = json!({
        "metadata": { "creationTimestamp": null, "labels": {}, "annotations": { "a": null } },
        "spec": {
            "hostNetwork": false, "enableServiceLinks": false, "priority": null, "volumes": [], "affinity": {},
            "containers": [{ "args": [null], "readinessProbe": { "httpGet": {}, "grpc": { "port": 0 } } }],
        },
        "status": { "conditions": [{}] },
    });
    let stored = json!({
        "metadata": { "annotations": { "a": "" } },
        "spec": {
            "enableServiceLinks": false, "affinity": {},
            "containers": [{
                "name": "", "args": [""], "resources": {},
                "readinessProbe": { "httpGet": { "port": 0 }, "grpc": { "port": 0, "service": null } },
            }],
        },
        "status": { "conditions": [{ "type": "", "status": "", "lastProbeTime": null, "lastTransitionTime": null }] },
    });
    assert_eq!(conformed(&pod(), sent), stored);
    let empty = json!({ "metadata": {}, "spec": { "containers": null }, "status": {} });
    assert_eq!(conformed(&pod(), json!({ "spec": { "containers": [] } })), empty);
}

#[test]
fn scalars_become_canonical() {
    for (pointer, sent, stored) in [
        ("/spec/overhead/cpu", json!(0.5), json!("500m")),
        ("/spec/overhead/cpu", json!(" 1000m "), json!("1")),
        ("/spec/overhead/cpu", json!(null), json!("0")),
        ("/spec/overhead/memory", json!("1.5Gi"), json!("1536Mi")),
        ("/spec/priority", json!(2.0), json!(2)),
        ("/spec/activeDeadlineSeconds", json!(1u64 << 40), json!(1u64 << 40)),
        ("/spec/containers/0/livenessProbe/tcpSocket/port", json!("80"), json!("80")),
        ("/status/startTime", json!("2020-01-01T00:00:00.9+01:00"), json!("2019-12-31T23:00:00Z")),
        ("/status/startTime", json!("0001-01-01T00:00:00Z"), json!("absent")),
    ] {
        assert_eq!(at("v1", "Pod", pointer, sent), Ok(stored), "{pointer}");
    }
}

#[test]
fn wrong_types_are_refused_by_path() {
    for (pointer, sent) in [
        ("/spec", json!([])),
        ("/spec/containers", json!({})),
        ("/spec/containers/0/name", json!(true)),
        ("/spec/containers/0/livenessProbe/tcpSocket/port", json!(1.5)),
        ("/spec/hostNetwork", json!("true")),
        ("/spec/priority", json!(1u64 << 31)),
        ("/spec/priority", json!("1")),
        ("/spec/activeDeadlineSeconds", json!(u64::MAX)),
        ("/spec/overhead/cpu", json!("1K")),
        ("/metadata/labels/a", json!(1)),
        ("/status/startTime", json!("")),
        ("/status/startTime", json!("2020-01-01 00:00:00Z")),
        ("/status/startTime", json!("2020-01-01T00:00:00+01")),
        ("/status/startTime", json!("2020-02-30T00:00:00Z")),
        ("/status/startTime", json!("0000-01-01T00:00:00+01:00")),
    ] {
        let path = pointer[1..].replace("/0", "[0]").replace('/', ".");
        let error = at("v1", "Pod", pointer, sent).unwrap_err();
        assert!(error.starts_with(&format!("{path}: ")), "{error}");
    }
    let error = pod().conform(&mut json!([])).unwrap_err();
    assert_eq!(error.to_string(), "the object: expected an object, found a list");
}

#[test]
fn lease_times_have_six_fractional_digits() {
    let renewed = |time| at("coordination.k8s.io/v1", "Lease", "/spec/renewTime", json!(time));
    assert_eq!(renewed("2020-01-01T01:00:00.100000+01:00"), Ok(json!("2020-01-01T00:00:00.100000Z")));
    assert!(renewed("2020-01-01T00:00:00Z").is_err());
    assert!(renewed("2020-01-01T00:00:00.1234567Z").is_err());
}

#[test]
fn bytes_are_base64_and_errors_do_not_show_them() {
    let data = |value| at("v1", "Secret", "/data/a", value);
    assert_eq!(data(json!("YR=\n=")), Ok(json!("YQ==")));
    assert_eq!(data(json!([1, 2])), Ok(json!("AQI=")));
    assert_eq!(data(json!("hunter2")), Err("data.a: expected base64 text".to_owned()));
}

#[test]
fn unknown_fields_are_pruned_and_reported() {
    let mut object = json!({ "Spec": {}, "spec": { "containers": [{ "name": "a", "imgae": "b" }] } });
    let unknown: Vec<_> = pod().conform(&mut object).unwrap().iter().map(ToString::to_string).collect();
    assert_eq!(unknown, [r#"unknown field "Spec""#, r#"unknown field "spec.containers[0].imgae""#]);
    assert_eq!(object["spec"]["containers"], json!([{ "name": "a", "resources": {} }]));

    let mut many: Value = (0..500).map(|number| (number.to_string(), 1)).collect();
    assert_eq!(pod().conform(&mut many).unwrap().len(), super::MAX_REPORTED);
    assert_eq!(many, conformed(&pod(), json!({})));
}

#[test]
fn a_definitions_schema_keeps_its_unions_and_raw_values() {
    let schema =
        json!({ "default": { "a": null }, "additionalProperties": false, "items": { "maximum": 0 } });
    let mut sent = schema.clone();
    sent["items"]["typo"] = 1.into();
    let pointer = "/spec/versions/0/schema/openAPIV3Schema";
    assert_eq!(at("apiextensions.k8s.io/v1", "CustomResourceDefinition", pointer, sent), Ok(schema));
}

#[test]
fn custom_resources_are_pruned_except_where_they_preserve() {
    let schema = custom(json!({ "properties": {
        "size": { "type": "integer" },
        "parts": { "additionalProperties": { "properties": { "id": {} } } },
        "free": { "x-kubernetes-preserve-unknown-fields": true, "properties": { "fixed": { "type": "object" } } },
        "pod": { "x-kubernetes-embedded-resource": true },
    }}));
    let mut object = json!({ "kind": "Widget", "metadata": { "name": "a", "x": 1 }, "x": 1, "spec": {
        "size": "left to validation",
        "parts": { "a": { "id": 1, "x": 1 } },
        "free": { "any": [{ "thing": null }], "fixed": { "x": 1 } },
        "pod": { "kind": "Pod", "metadata": { "labels": {}, "x": 1 }, "x": 1 },
    }});
    let unknown: Vec<_> = schema.conform(&mut object).unwrap().into_iter().map(|field| field.0).collect();
    assert_eq!(
        unknown,
        ["metadata.x", "spec.free.fixed.x", "spec.parts.a.x", "spec.pod.metadata.x", "spec.pod.x", "x"]
    );
    let kept = json!({ "kind": "Widget", "metadata": { "name": "a" }, "spec": {
        "size": "left to validation",
        "parts": { "a": { "id": 1 } },
        "free": { "any": [{ "thing": null }], "fixed": {} },
        "pod": { "kind": "Pod", "metadata": {} },
    }});
    assert_eq!(object, kept);
    assert!(schema.conform(&mut json!({ "metadata": { "labels": { "a": 1 } } })).is_err());
}

#[test]
fn custom_defaults_replace_what_is_missing_or_wrongly_null() {
    let schema = custom(json!({ "default": {}, "properties": {
        "size": { "default": 3 },
        "maybe": { "default": 3, "nullable": true },
        "plain": {},
        "list": { "items": { "default": {}, "properties": { "weight": { "default": 1 } } } },
    }}));
    assert_eq!(conformed(&schema, json!({})), json!({ "spec": { "size": 3, "maybe": 3 } }));
    let sent =
        json!({ "spec": { "size": null, "maybe": null, "plain": null, "list": [null, { "weight": 0 }] } });
    let stored = json!({ "spec": { "size": 3, "maybe": null, "list": [{ "weight": 1 }, { "weight": 0 }] } });
    assert_eq!(conformed(&schema, sent), stored);
}

#[test]
fn defaults_can_add_only_so_many_bytes() {
    let schema = custom(json!({ "items": { "default": "x".repeat(1 << 20) } }));
    let error = schema.conform(&mut json!({ "spec": vec![Value::Null; 100_000] })).unwrap_err();
    assert_eq!(error.path, "spec[2]");
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn conforming_twice_changes_nothing(mut object in any_object()) {
        if pod().conform(&mut object).is_ok() {
            let mut again = object.clone();
            prop_assert_eq!(pod().conform(&mut again), Ok(vec![]));
            prop_assert_eq!(again, object);
        }
    }
}
