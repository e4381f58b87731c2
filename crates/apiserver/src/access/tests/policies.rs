//! Roles, as the expressions and the authors of admission policies and webhooks meet them.

use super::*;
use crate::edge::tests::named;

const GROUP: &str = "admissionregistration.k8s.io";
const POLICIES: &str = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies";
const BINDINGS: &str = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicybindings";
const WEBHOOKS: &str = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations";
const CONFIG_MAPS: &str = "/api/v1/namespaces/default/configmaps";

fn creating_config_maps() -> Value {
    json!([{"operations": ["CREATE"], "apiGroups": [""], "apiVersions": ["v1"], "resources": ["configmaps"]}])
}

fn policy(name: &str, param_kind: Value) -> Value {
    let constraints = json!({"resourceRules": creating_config_maps()});
    let spec = json!({"matchConstraints": constraints, "paramKind": param_kind, "validations": [{"expression": "true"}]});
    json!({"metadata": {"name": name}, "spec": spec})
}

fn policy_binding(policy: &str, param_ref: Value) -> Value {
    let spec = json!({"policyName": policy, "validationActions": ["Deny"], "paramRef": param_ref});
    json!({"metadata": {"generateName": "b"}, "spec": spec})
}

#[tokio::test]
async fn the_authorizer_of_an_expression_answers_as_the_roles_do() {
    let cluster = Cluster::start().await;
    let mut one_log = rule(&["get"], "", "pods/log");
    one_log["resourceNames"] = json!(["web"]);
    let ada = cluster.holder("ada", &[rule(&["create"], "", "configmaps"), one_log]).await;
    let for_robot = binding("Role", "ada", "system:serviceaccount:default:robot");
    cluster.admin.create(&in_default("rolebindings"), for_robot).await;
    cluster.admin.create(POLICIES, policy("p", Value::Null)).await;
    cluster.admin.create(BINDINGS, policy_binding("p", Value::Null)).await;

    let logs = "group('').resource('pods').subresource('log')";
    for (check, is_allowed) in [
        ("requestResource.check('create')", true),
        ("requestResource.check('delete')", false),
        ("requestResource.namespace('other').check('create')", false),
        (&format!("{logs}.namespace('default').name('web').check('get')"), true),
        (&format!("{logs}.namespace('default').name('db').check('get')"), false),
        (&format!("{logs}.name('web').check('get')"), false),
        (
            &format!(
                "serviceAccount('default', 'robot').{logs}.namespace('default').name('web').check('get')"
            ),
            true,
        ),
        (
            &format!(
                "serviceAccount('default', 'other').{logs}.namespace('default').name('web').check('get')"
            ),
            false,
        ),
        ("path('/version').check('get')", true),
        ("path('/metrics').check('get')", false),
    ] {
        let validation = json!({"expression": format!("authorizer.{check}.allowed() == {is_allowed}")});
        let edited = cluster
            .admin
            .merge(&format!("{POLICIES}/p"), json!({"spec": {"validations": [validation]}}))
            .await;
        assert_eq!(edited.code, 200, "{}", edited.text);
        let reply = ada.post(&format!("{CONFIG_MAPS}?dryRun=All"), named("a")).await;
        assert_eq!(reply.code, 201, "{}", reply.text);
    }
}

#[tokio::test]
async fn a_match_condition_spares_those_with_a_right_from_a_webhook() {
    let cluster = Cluster::start().await;
    let ada = cluster.holder("ada", &[rule(&["create", "bypass"], "", "configmaps")]).await;
    let bob = cluster.holder("bob", &[rule(&["create"], "", "configmaps")]).await;
    let webhook = json!({
        "name": "dead.example.com", "admissionReviewVersions": ["v1"], "sideEffects": "None",
        "clientConfig": {"service": {"namespace": "default", "name": "absent"}}, "rules": creating_config_maps(),
        "matchConditions": [{"name": "a", "expression": "!authorizer.requestResource.check('bypass').allowed()"}],
    });
    cluster.admin.create(WEBHOOKS, json!({"metadata": {"name": "a"}, "webhooks": [webhook]})).await;
    ada.create(CONFIG_MAPS, named("a")).await;
    let refused = bob.post(CONFIG_MAPS, named("b")).await;
    assert!(refused.text.contains("the Service default/absent does not exist"), "{}", refused.text);
}

#[tokio::test]
async fn an_author_must_be_allowed_to_read_the_parameters() {
    let cluster = Cluster::start().await;
    let everywhere = [rule(&["create", "patch"], GROUP, "*"), rule(&["get"], "", "configmaps")];
    let ada = cluster.cluster_holder("ada", &everywhere).await;
    cluster.holder("ada", &[rule(&["get"], "", "secrets")]).await;
    let taking = |kind: &str| policy(&kind.to_lowercase(), json!({"apiVersion": "v1", "kind": kind}));
    let blamed = async |url, body| ada.post(url, body).await.json["details"]["causes"][0]["field"].take();

    ada.create(POLICIES, taking("ConfigMap")).await;
    assert_eq!(blamed(POLICIES, taking("Secret")).await, "spec.paramKind");
    assert_eq!(blamed(POLICIES, taking("Unknown")).await, "spec.paramKind");
    cluster.admin.create(POLICIES, taking("Secret")).await;
    let edit = async |name, spec| ada.merge(&format!("{POLICIES}/{name}"), json!({"spec": spec})).await.code;
    assert_eq!(edit("secret", json!({"failurePolicy": "Ignore"})).await, 200);
    assert_eq!(edit("configmap", json!({"paramKind": {"kind": "Secret"}})).await, 422);

    let referring = |policy, mut reference: Value| {
        reference["parameterNotFoundAction"] = "Allow".into();
        policy_binding(policy, reference)
    };
    ada.create(BINDINGS, referring("secret", json!({"namespace": "default", "name": "a"}))).await;
    for (policy, reference) in [
        ("secret", json!({"name": "a"})),
        ("secret", json!({"namespace": "default", "selector": {}})),
        ("absent", json!({"namespace": "default", "name": "a"})),
    ] {
        assert_eq!(blamed(BINDINGS, referring(policy, reference)).await, "spec.paramRef");
    }
}
