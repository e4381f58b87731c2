use serde_json::{Value, json};

use super::match_condition;
use crate::testing::{create, invalid_fields, yaml};

fn configuration(patch: &str) -> Value {
    let mut webhook = yaml(
        "{name: a.b.c, admissionReviewVersions: [v1], sideEffects: None, clientConfig: {url: 'https://a.io'}}",
    );
    webhook.as_object_mut().unwrap().append(yaml(patch).as_object_mut().unwrap());
    json!({
        "apiVersion": "admissionregistration.k8s.io/v1", "kind": "MutatingWebhookConfiguration",
        "webhooks": [webhook],
    })
}

#[test]
fn a_webhook_fails_closed_unless_it_says_otherwise() {
    let stored = create(&configuration("clientConfig: {service: {name: a, namespace: b}}")).unwrap();
    let webhook = &stored["webhooks"][0];
    assert_eq!(webhook["failurePolicy"], "Fail");
    assert_eq!(webhook["timeoutSeconds"], 10);
    assert_eq!(webhook["clientConfig"]["service"]["port"], 443);
}

#[test]
fn each_invalid_field_of_a_webhook_is_reported() {
    let rule = |resources| {
        format!("rules: [{{operations: ['*'], apiGroups: [''], apiVersions: [v1], resources: {resources}}}]")
    };
    for (patch, field) in [
        ("name: a.b", "name"),
        ("sideEffects: Some", "sideEffects"),
        ("timeoutSeconds: 31", "timeoutSeconds"),
        ("admissionReviewVersions: [v2]", "admissionReviewVersions"),
        ("clientConfig: {url: 'http://a.io'}", "clientConfig.url"),
        ("matchConditions: [{name: a, expression: '1'}]", "matchConditions[0].expression"),
        ("matchConditions: [{name: a, expression: 'self == 1'}]", "matchConditions[0].expression"),
        (&rule("['*', pods]"), "rules[0].resources"),
        (&rule("['*/*', pods/log]"), "rules[0].resources"),
        (&rule("['pods/*', pods/log]"), "rules[0].resources[1]"),
    ] {
        assert_eq!(invalid_fields(create(&configuration(patch))), format!("webhooks[0].{field}"), "{patch}");
    }
    assert_eq!(invalid_fields(create(&configuration(&rule("['*', pods/log]")))), "");
}

#[test]
fn a_match_condition_reads_the_objects_and_the_request() {
    let condition = match_condition("oldObject == null && request.name.startsWith(object.prefix)").unwrap();
    let holds = |object| condition.holds([&object, &Value::Null, &json!({"name": "web-1"})]);
    assert_eq!(holds(json!({"prefix": "web"})), Ok(true));
    assert_eq!(holds(json!({"prefix": "db"})), Ok(false));
    assert_eq!(holds(json!({})), Err("no such key: prefix".into()));
}
