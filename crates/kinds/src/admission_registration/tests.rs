use std::sync::Arc;

use serde_json::{Value, json};

use super::{AccessCheck, AccessQuestion, Inputs, MatchConditions, PolicyProgram};
use crate::Document;
use crate::testing::{assert_invalid_fields, create, invalid_fields, patched, row, stored, yaml};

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

/// Passes `evaluate` the inputs for a create of `object`, by a user who may do everything.
fn creating<T>(object: &Value, evaluate: impl FnOnce(&Inputs) -> T) -> T {
    let (access, null): (AccessCheck, _) = (Arc::new(|_: &AccessQuestion| true), &Value::Null);
    let request = &json!({"name": "web-1"});
    evaluate(&Inputs {
        object,
        old_object: null,
        request,
        namespace_object: null,
        params: null,
        access: &access,
    })
}

#[test]
fn a_match_condition_reads_the_objects_and_the_request() {
    let source = "oldObject == null && request.name.startsWith(object.prefix)";
    let conditions =
        MatchConditions::compile(Document::new(&json!([{"expression": source}])).root()).unwrap();
    let holds = |object| creating(&object, |inputs| conditions.hold(inputs));
    assert_eq!(holds(json!({"prefix": "web"})), Ok(true));
    assert_eq!(holds(json!({"prefix": "db"})), Ok(false));
    assert_eq!(
        holds(json!({})),
        Err(format!("expression '{source}' resulted in error: no such key: prefix"))
    );
}

const POLICY: &str = "
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
spec:
  matchConstraints: {resourceRules: [{operations: ['*'], apiGroups: [''], apiVersions: [v1], resources: [pods]}]}
  validations: [{expression: 'true'}]";

const BINDING: &str = "
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
spec: {policyName: a, validationActions: [Deny], paramRef: {name: b, parameterNotFoundAction: Deny}}";

#[test]
fn each_invalid_field_of_a_policy_is_reported() {
    let creates = [
        ("spec: {matchConstraints: null}", "spec.matchConstraints"),
        ("spec: {matchConstraints: {resourceRules: null}}", "spec.matchConstraints.resourceRules"),
        ("spec: {failurePolicy: Maybe}", "spec.failurePolicy"),
        ("spec: {paramKind: {apiVersion: a/b/c}}", "spec.paramKind.apiVersion spec.paramKind.kind"),
        ("spec: {validations: null}", "spec.validations spec.auditAnnotations"),
        ("spec: {validations: [{expression: ' '}]}", "spec.validations[0].expression"),
        ("spec: {validations: [{expression: '1'}]}", "spec.validations[0].expression"),
        ("spec: {validations: [{expression: 'params == null'}]}", "spec.validations[0].expression"),
        ("spec: {validations: [{expression: 'true', reason: NotFound}]}", "spec.validations[0].reason"),
        (
            r#"spec: {validations: [{expression: 'true', messageExpression: 'authorizer.path("/").check("get").reason()'}]}"#,
            "spec.validations[0].messageExpression",
        ),
        ("spec: {variables: [{name: a-b, expression: '1'}]}", "spec.variables[0].name"),
        ("spec: {variables: [{name: a, expression: variables.a}]}", "spec.variables[0].expression"),
        (
            "spec: {variables: [{name: a, expression: 'true'}], matchConditions: [{name: a, expression: variables.a}]}",
            "spec.matchConditions[0].expression",
        ),
        (
            "spec: {auditAnnotations: [{key: a/b, valueExpression: '1'}]}",
            "spec.auditAnnotations[0].key spec.auditAnnotations[0].valueExpression",
        ),
    ];
    let updates = [
        ("spec: {failurePolicy: Ignore}", ""),
        (
            "status: {typeChecking: {expressionWarnings: [{fieldRef: a}]}}",
            "status.typeChecking.expressionWarnings[0].warning",
        ),
    ];
    assert_invalid_fields(POLICY, &creates, &updates);
    assert_eq!(row(&stored(POLICY)), "one | 1 | <unset> | 60m");
}

#[test]
fn each_invalid_field_of_a_binding_is_reported() {
    let creates = [
        ("spec: {policyName: null}", "spec.policyName"),
        ("spec: {validationActions: null}", "spec.validationActions"),
        ("spec: {validationActions: [Deny, Warn]}", "spec.validationActions"),
        ("spec: {validationActions: [Log]}", "spec.validationActions[0]"),
        ("spec: {paramRef: {name: null}}", "spec.paramRef"),
        ("spec: {paramRef: {selector: {}}}", "spec.paramRef.name spec.paramRef.selector"),
        ("spec: {paramRef: {parameterNotFoundAction: null}}", "spec.paramRef.parameterNotFoundAction"),
        ("spec: {matchResources: {matchPolicy: Near}}", "spec.matchResources.matchPolicy"),
    ];
    assert_invalid_fields(BINDING, &creates, &[("spec: {policyName: b}", "")]);
    assert_eq!(row(&stored(BINDING)), "one | a | */b | 60m");
}

fn violations(spec: &Value) -> Vec<String> {
    let document = Document::new(spec);
    let program = PolicyProgram::compile(document.root());
    assert!(document.into_errors().into_result().is_ok());
    let violations = creating(&json!({"a": 1}), |inputs| program.evaluate(inputs).violations);
    violations.into_iter().map(|it| it.message).collect()
}

#[test]
fn a_message_that_cannot_be_computed_or_shown_falls_back() {
    for (computed, expected) in
        [("' a '", "a"), ("object.b", "fixed"), ("' '", "fixed"), (r"'a\nb'", "fixed")]
    {
        let validation = json!({"expression": "false", "message": "fixed", "messageExpression": computed});
        assert_eq!(violations(&json!({"validations": [validation]})), [expected], "{computed}");
    }
}

/// A check of a right costs so much that an expression can afford two, and a policy 28.
#[test]
fn a_variable_is_evaluated_once_and_only_if_it_is_read() {
    let check = "authorizer.path('/').check('get').allowed()";
    let verdict = |expression: &str, times: usize| {
        let variables = json!([
            {"name": "broken", "expression": "object.b"}, {"name": "costly", "expression": format!("{check} && {check}")},
        ]);
        violations(
            &json!({"variables": variables, "validations": vec![json!({"expression": expression}); times]}),
        )
        .join("; ")
    };
    assert_eq!(verdict("variables.costly", 30), "");
    assert_eq!(verdict(&format!("{check} && variables.costly && {check}"), 1), "");
    assert_eq!(verdict("[{'costly': 1}].all(variables, variables.costly == 1)", 1), "");
    assert_eq!(verdict("has(variables.costly) && variables.?costly.orValue(false)", 1), "");
    assert!(verdict("variables.broken == 1", 1).ends_with("variables.broken: no such key: b"));
    assert!(verdict(&[check; 3].join(" && "), 1).ends_with("cost limit exceeded"));
    assert!(verdict(check, 30).ends_with("cost limit exceeded"));
}

#[test]
fn a_chain_of_variables_is_refused_before_it_can_exhaust_the_stack() {
    let chain = |length: usize| {
        let links = (1..length)
            .map(|n| json!({"name": format!("v{n}"), "expression": format!("variables.v{}", n - 1)}));
        let variables: Vec<_> =
            [json!({"name": "v0", "expression": "true"})].into_iter().chain(links).collect();
        json!({"variables": variables, "validations": [{"expression": format!("variables.v{}", length - 1)}]})
    };
    assert_eq!(violations(&chain(99)), [""; 0]);
    let loops = |core: &str| format!("{}{core}{}", "object.all(x, ".repeat(90), ")".repeat(90));
    let variables = json!([{"name": "inner", "expression": loops("true")}]);
    let deepest = json!({"variables": variables, "validations": [{"expression": loops("variables.inner")}]});
    assert_eq!(violations(&deepest), [""; 0]);
    let too_long = patched(&yaml(POLICY), &json!({"spec": chain(101)}).to_string());
    assert_eq!(invalid_fields(create(&too_long)), "spec.variables[100].expression");
}
