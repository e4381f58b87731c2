//! Validating admission policies. What depends on roles is in `access/tests/policies.rs`.

use flyball_api::ErrorCause;

use super::*;
use crate::json::items;
use crate::registry::{ADMISSION_POLICIES, ADMISSION_POLICY_BINDINGS};

const DEFINITIONS: &str = "customresourcedefinitions.apiextensions.k8s.io";

fn rule(resource: &str) -> Value {
    json!({"operations": ["*"], "apiGroups": ["*"], "apiVersions": ["*"], "resources": [resource]})
}

/// For every operation on `resource`, unless `spec` has rules of its own.
pub fn policy(resource: &str, mut spec: Value) -> Value {
    if spec["matchConstraints"]["resourceRules"].is_null() {
        spec["matchConstraints"]["resourceRules"] = json!([rule(resource)]);
    }
    json!({"spec": spec})
}

fn requiring(expression: &str) -> Value {
    json!({"validations": [{"expression": expression}]})
}

impl Cluster {
    /// Creates the policy `p` and its binding `b`, which denies unless `binding` says otherwise.
    async fn enforce(&self, policy: Value, binding: Value) {
        self.create(&format!("{ADMISSION_POLICIES} p"), policy).await.unwrap();
        self.bind("b", binding).await;
    }

    async fn bind(&self, name: &str, mut spec: Value) {
        spec["policyName"] = "p".into();
        if spec["validationActions"].is_null() {
            spec["validationActions"] = json!(["Deny"]);
        }
        self.create(&format!("{ADMISSION_POLICY_BINDINGS} {name}"), json!({"spec": spec})).await.unwrap();
    }

    async fn edit_policy(&self, spec: Value) -> Value {
        self.patch(&format!("{ADMISSION_POLICIES} p"), json!({"spec": spec})).await.unwrap()
    }

    async fn edit_binding(&self, spec: Value) {
        self.patch(&format!("{ADMISSION_POLICY_BINDINGS} b"), json!({"spec": spec})).await.unwrap();
    }

    /// The verdict on a dry run of a create.
    async fn trial(&self, path: &str, body: Value) -> String {
        verdict(self.using(|options| options.dry_run = true).create(path, body).await)
    }
}

/// `ok`, or why a policy has denied the request.
#[track_caller]
fn verdict(outcome: Outcome) -> String {
    let Err(error) = outcome else { return "ok".into() };
    assert_eq!(error.cause, Some(ErrorCause::AdmissionPolicy), "{error}");
    error.message.split_once(" denied request: ").unwrap().1.into()
}

fn sized(size: &str) -> Value {
    json!({"data": {"size": size}})
}

#[tokio::test(start_paused = true)]
async fn a_policy_counts_while_it_is_bound_and_as_it_was_last_written() {
    let cluster = Cluster::start().await;
    cluster
        .create(&format!("{ADMISSION_POLICIES} p"), policy("configmaps", requiring("false")))
        .await
        .unwrap();
    assert_eq!(cluster.trial("configmaps a", json!({})).await, "ok");
    cluster.bind("b", json!({})).await;

    let cluster = cluster.after_crash(config()).await;
    let refused = cluster.create("configmaps a", json!({})).await.unwrap_err();
    let denial = "ValidatingAdmissionPolicy 'p' with binding 'b' denied request: failed expression: false";
    assert_eq!(refused.message, format!(r#"configmaps "a" is forbidden: {denial}"#));
    assert_eq!(refused.reason, ErrorReason::Invalid);
    assert_eq!(
        refused.to_status()["details"]["causes"],
        json!([{"reason": "AdmissionPolicy", "message": denial}])
    );

    cluster.edit_policy(json!({"validations": [{"expression": "false", "reason": "Forbidden"}]})).await;
    assert_eq!(refusal(cluster.create("configmaps a", json!({})).await), ErrorReason::Forbidden);
    cluster.delete(&format!("{ADMISSION_POLICIES} p")).await.unwrap();
    assert_eq!(cluster.trial("configmaps a", json!({})).await, "ok");
}

#[tokio::test(start_paused = true)]
async fn a_policy_that_denies_everything_can_be_changed_and_removed() {
    let cluster = Cluster::start().await;
    cluster.enforce(policy("*/*", requiring("false")), json!({})).await;
    let cluster = cluster.after_crash(config()).await;
    assert_eq!(cluster.trial("namespaces a", json!({})).await, "failed expression: false");
    cluster.edit_policy(json!({"failurePolicy": "Ignore"})).await;
    cluster.delete(&format!("{ADMISSION_POLICY_BINDINGS} b")).await.unwrap();
    assert_eq!(cluster.trial("namespaces a", json!({})).await, "ok");
}

#[tokio::test(start_paused = true)]
async fn a_request_must_match_both_the_policy_and_the_binding() {
    let cluster = Cluster::start().await;
    let tagged = json!({"metadata": {"labels": {"tag": "yes"}}});
    cluster.create("namespaces tagged", tagged.clone()).await.unwrap();
    let (mut spec, mut spared) = (requiring("false"), rule("configmaps"));
    spared["resourceNames"] = json!(["spared"]);
    let selector = json!({"matchLabels": {"tag": "yes"}});
    spec["matchConstraints"] = json!({"excludeResourceRules": [spared], "namespaceSelector": selector});
    spec["matchConditions"] = json!([{"name": "named", "expression": "request.name != 'skipped'"}]);
    let narrowed = json!({"resourceRules": [rule("configmaps")], "objectSelector": selector});
    cluster.enforce(policy("*", spec), json!({"matchResources": narrowed})).await;

    assert_ne!(cluster.trial("configmaps tagged/a", tagged.clone()).await, "ok");
    assert_eq!(cluster.trial("configmaps tagged/a", json!({})).await, "ok");
    for path in ["configmaps a", "configmaps tagged/spared", "configmaps tagged/skipped", "secrets tagged/a"]
    {
        assert_eq!(cluster.trial(path, tagged.clone()).await, "ok", "{path}");
    }
}

#[tokio::test(start_paused = true)]
async fn expressions_see_each_operation_and_its_namespace() {
    let cluster = Cluster::start().await;
    cluster.create("configmaps a", sized("1")).await.unwrap();
    let summary = "[request.operation, request.userInfo.username, object == null ? '-' : object.?data.size.orValue('?'),
        oldObject == null ? '-' : oldObject.data.size, namespaceObject == null ? '-' : namespaceObject.metadata.name
    ].join(' ')";
    let spec = json!({"validations": [{"expression": "false", "messageExpression": summary}]});
    cluster.enforce(policy("*", spec), json!({})).await;
    assert_eq!(cluster.trial("configmaps b", sized("2")).await, "CREATE tester 2 - default");
    assert_eq!(verdict(cluster.patch("configmaps a", sized("2")).await), "UPDATE tester 2 1 default");
    assert_eq!(verdict(cluster.delete("configmaps a").await), "DELETE tester - 1 default");
    assert_eq!(cluster.trial("namespaces a", json!({})).await, "CREATE tester ? - -");
}

#[tokio::test(start_paused = true)]
async fn subresources_and_streams_are_judged_by_their_own_documents() {
    let cluster = Cluster::start().await;
    cluster.create("pods a", pod(json!({}))).await.unwrap();
    cluster.create("deployments.apps a", kinds::sample("deployments.apps")).await.unwrap();
    let summary = "request.subResource + ' ' + object.kind";
    let spec = json!({"validations": [{"expression": "false", "messageExpression": summary}]});
    cluster.enforce(policy("*/*", spec), json!({})).await;

    let scaled = cluster.patch("deployments.apps a scale", json!({"spec": {"replicas": 2}})).await;
    assert_eq!(verdict(scaled), "scale Scale");
    assert_eq!(cluster.trial("pods a eviction", json!({})).await, "eviction Eviction");
    let mut options = json!({"apiVersion": "v1", "kind": "PodExecOptions"});
    let exec = cluster.api.admit_connect(&user(), &cluster.target("pods a exec"), &mut options).await;
    assert_eq!(verdict(exec.map(|()| options)), "exec PodExecOptions");
}

#[tokio::test(start_paused = true)]
async fn a_policy_sees_the_version_that_its_rule_names() {
    let cluster = Cluster::start().await;
    custom::define(&cluster).await;
    let spec =
        json!({"validations": [{"expression": "false", "messageExpression": "string(object.apiVersion)"}]});
    let mut policy = policy("widgets", spec);
    policy["spec"]["matchConstraints"]["resourceRules"][0]["apiVersions"] = json!(["v2"]);
    cluster.enforce(policy, json!({})).await;
    assert_eq!(cluster.trial("widgets.example.com@v1 a", json!({})).await, "example.com/v2");
    cluster.edit_policy(json!({"matchConstraints": {"matchPolicy": "Exact"}})).await;
    assert_eq!(cluster.trial("widgets.example.com@v1 a", json!({})).await, "ok");
}

#[tokio::test(start_paused = true)]
async fn parameters_are_found_by_name_or_by_selector() {
    let cluster = Cluster::start().await;
    for (path, banned) in
        [("configmaps one", "a"), ("configmaps two", "b"), ("configmaps kube-system/one", "c")]
    {
        cluster.create(path, json!({"data": {"banned": banned}})).await.unwrap();
    }
    let validation = json!({
        "expression": "params != null && object.metadata.name != params.data.banned",
        "messageExpression": "params.metadata.namespace + '/' + params.metadata.name", "message": "no params",
    });
    let spec = json!({"paramKind": {"apiVersion": "v1", "kind": "ConfigMap"}, "validations": [validation]});
    cluster.enforce(policy("*", spec), json!({})).await;
    assert_eq!(cluster.trial("secrets a", json!({})).await, "no params");

    let missing =
        "failed to configure binding: no params found for policy binding with `Deny` parameterNotFoundAction";
    let unplaced =
        "failed to configure binding: paramRef.namespace is needed for a request that is in no namespace";
    for (change, path, expected) in [
        (json!({"name": "one", "parameterNotFoundAction": "Deny"}), "secrets a", "default/one"),
        (json!({}), "secrets b", "ok"),
        (json!({}), "secrets kube-system/c", "kube-system/one"),
        (json!({}), "secrets kube-public/a", missing),
        (json!({}), "nodes a", unplaced),
        (json!({"parameterNotFoundAction": "Allow"}), "secrets kube-public/a", "ok"),
        (json!({"name": null, "selector": {}}), "secrets b", "default/two"),
        (json!({"namespace": "kube-system"}), "nodes c", "kube-system/one"),
        (json!({"selector": {"matchLabels": {"a": "b"}}}), "nodes c", "ok"),
    ] {
        cluster.edit_binding(json!({"paramRef": change})).await;
        assert_eq!(cluster.trial(path, json!({})).await, expected, "{path} after {change}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_kind_of_parameters_may_be_defined_after_its_policy() {
    let cluster = Cluster::start().await;
    let mut spec = requiring("int(object.data.size) <= params.spec.size");
    spec["paramKind"] = json!({"apiVersion": "example.com/v2", "kind": "Widget"});
    let reference = json!({"name": "limit", "parameterNotFoundAction": "Deny"});
    cluster.enforce(policy("configmaps", spec), json!({"paramRef": reference})).await;
    assert!(cluster.trial("configmaps a", sized("1")).await.starts_with("failed to configure policy"));
    custom::define(&cluster).await;
    cluster.create("widgets.example.com@v1 limit", json!({"spec": {"size": 1}})).await.unwrap();
    assert_eq!(cluster.trial("configmaps a", sized("1")).await, "ok");
    assert!(cluster.trial("configmaps a", sized("2")).await.starts_with("failed expression"));
}

#[tokio::test(start_paused = true)]
async fn the_failure_policy_ignores_errors_but_no_violation() {
    let costly = "object.data.size.split('').all(a, object.data.size.split('').all(b, a == b))";
    let broken = json!({"name": "broken", "expression": "object.nothing == 1"});
    let annotation = json!({"key": "a", "valueExpression": "string(object.nothing)"});
    for (spec, expected) in [
        (
            requiring("object.nothing == 1"),
            "expression 'object.nothing == 1' resulted in error: no such key: nothing",
        ),
        (requiring(costly), "cost limit exceeded"),
        (
            json!({"matchConditions": [broken], "validations": [{"expression": "false"}]}),
            "no such key: nothing",
        ),
        (json!({"auditAnnotations": [annotation]}), "no such key: nothing"),
        (
            json!({"paramKind": {"apiVersion": "v1", "kind": "Odd"}, "validations": [{"expression": "false"}]}),
            "Kind=Odd'",
        ),
    ] {
        let (cluster, large) = (Cluster::start().await, sized(&"1".repeat(1000)));
        cluster.enforce(policy("configmaps", spec), json!({})).await;
        let found = cluster.trial("configmaps a", large.clone()).await;
        assert!(found.ends_with(expected), "{found}");
        cluster.edit_policy(json!({"failurePolicy": "Ignore"})).await;
        assert_eq!(cluster.trial("configmaps a", large).await, "ok", "{expected}");
    }
    let cluster = Cluster::start().await;
    let validations = json!([{"expression": "object.nothing == 1"}, {"expression": "false"}]);
    cluster
        .enforce(
            policy("configmaps", json!({"failurePolicy": "Ignore", "validations": validations})),
            json!({}),
        )
        .await;
    assert_eq!(cluster.trial("configmaps a", json!({})).await, "failed expression: false");
}

#[tokio::test(start_paused = true)]
async fn each_binding_has_its_own_actions() {
    let cluster = Cluster::start().await;
    let spec = json!({"validations": [{"expression": "false", "message": "no"}]});
    cluster.enforce(policy("configmaps", spec), json!({"validationActions": ["Warn"]})).await;
    cluster.bind("c", json!({"validationActions": ["Audit"]})).await;
    let (target, body) = (cluster.target("configmaps a"), cluster.body("configmaps a", json!({})));
    let written = cluster.api.create(&user(), target, body, WriteOptions::default()).await.unwrap();
    assert_eq!(
        written.warnings,
        ["Validation failed for ValidatingAdmissionPolicy 'p' with binding 'b': no"]
    );
    cluster.bind("d", json!({})).await;
    assert!(cluster.delete("configmaps a").await.unwrap_err().message.contains("with binding 'd' denied"));
}

#[tokio::test(start_paused = true)]
async fn the_status_has_the_type_errors_of_the_present_generation() {
    let cluster = Cluster::start().await;
    custom::define(&cluster).await;
    let rules = json!([{
        "operations": ["CREATE"], "apiGroups": ["apps", "example.com", "apiextensions.k8s.io"], "apiVersions": ["v1"],
        "resources": ["deployments", "widgets", "customresourcedefinitions"],
    }]);
    let mut spec = requiring("object.metadata.labels.a == params.data.a");
    spec["paramKind"] = json!({"apiVersion": "v1", "kind": "ConfigMap"});
    spec["matchConstraints"] = json!({"resourceRules": rules});
    let created = cluster.create(&format!("{ADMISSION_POLICIES} p"), json!({"spec": spec})).await.unwrap();
    assert_eq!(created["status"], json!({"observedGeneration": 1, "typeChecking": {}}));

    let validation = json!({"expression": "object.spec.size > '1'", "messageExpression": "params.date"});
    let status =
        cluster.edit_policy(json!({"validations": [{"expression": "true"}, validation]})).await["status"]
            .take();
    assert_eq!(status["observedGeneration"], 2);
    let [first, second] = items(&status["typeChecking"]["expressionWarnings"]) else { panic!("{status}") };
    let expected = [
        "apps/v1, Kind=Deployment: undefined field 'size'",
        "apiextensions.k8s.io/v1, Kind=CustomResourceDefinition: undefined field 'size'",
        "example.com/v1, Kind=Widget: found no matching overload for '_>_' applied to '(int, string)'",
    ];
    assert_eq!(*first, json!({"fieldRef": "spec.validations[1].expression", "warning": expected.join("\n")}));
    assert_eq!(second["fieldRef"], "spec.validations[1].messageExpression");
}

/// In the manner of Gateway API's `safe-upgrades`.
#[tokio::test(start_paused = true)]
async fn a_policy_guards_the_upgrade_of_a_definition() {
    let cluster = Cluster::start().await;
    let keeps_channel =
        "object.spec.group != 'example.com' || oldObject == null || (has(object.metadata.annotations)
        && object.metadata.annotations.exists(k, k == 'example.com/channel')
        && object.metadata.annotations['example.com/channel'] == 'standard')";
    let is_recent = r"!matches(object.metadata.annotations['example.com/version'], 'v1.[0-4].\\d+')";
    let spec = json!({
        "matchConstraints": {"resourceRules": [{
            "apiGroups": ["apiextensions.k8s.io"], "apiVersions": ["v1"], "operations": ["CREATE", "UPDATE"], "resources": ["*"],
        }]},
        "validations": [
            {"expression": keeps_channel, "message": "channel", "reason": "Invalid"},
            {"expression": is_recent, "message": "version", "reason": "Invalid"},
        ],
    });
    cluster.enforce(json!({"spec": spec}), json!({"matchResources": spec["matchConstraints"]})).await;
    let release = |channel, version| json!({"example.com/channel": channel, "example.com/version": version});
    let mut definition = custom::definition("widgets", "Widget");
    definition["metadata"]["annotations"] = release("standard", "v1.5.0");
    cluster.create(DEFINITIONS, definition).await.unwrap();
    let path = format!("{DEFINITIONS} widgets.example.com");
    for (channel, version, expected) in [
        ("experimental", "v1.5.0", "channel"),
        ("standard", "v1.4.1", "version"),
        ("standard", "v1.6.0", "ok"),
    ] {
        let patch = json!({"metadata": {"annotations": release(channel, version)}});
        assert_eq!(verdict(cluster.patch(&path, patch).await), expected);
    }
}
