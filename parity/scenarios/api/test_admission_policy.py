"""ValidatingAdmissionPolicy and its binding. Each policy selects only its test's namespace."""

import pytest

from harness import ApiError, eventually, workload
from scenarios.api.support import config, refused

GROUP = "admissionregistration.k8s.io"
RBAC = "rbac.authorization.k8s.io"


def policies(api):
    return api.resource(f"{GROUP}/v1", "ValidatingAdmissionPolicy", "validatingadmissionpolicies", False)


def bindings(api):
    kind = "ValidatingAdmissionPolicyBinding"
    return api.resource(f"{GROUP}/v1", kind, "validatingadmissionpolicybindings", False)


def policy(api, *validations, on=("", "configmaps"), **spec):
    rule = {"apiGroups": [on[0]], "apiVersions": ["v1"], "resources": [on[1]], "operations": ["CREATE"]}
    constraints = {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": api.namespace}},
        "resourceRules": [rule],
        # The controllers create a ConfigMap in every namespace.
        "excludeResourceRules": [rule | {"resourceNames": ["kube-root-ca.crt"]}],
    }
    spec = {"matchConstraints": constraints, "validations": list(validations), **spec}
    return {"metadata": {"name": api.namespace}, "spec": spec}


def binding(api, action="Deny", **spec):
    spec = {"policyName": api.namespace, "validationActions": [action], **spec}
    return {"metadata": {"name": api.namespace}, "spec": spec}


@pytest.fixture(autouse=True)
def remove_policy(api):
    yield
    for collection in bindings(api), policies(api):
        api.raw("DELETE", f"{collection.path}/{api.namespace}")


def denial(collection, body):
    """The error of a dry run, if it has one."""
    try:
        collection.create(body, dryRun="All")
    except ApiError as error:
        return error
    return None


def is_denied_with(collection, body, text):
    error = denial(collection, body)
    return error is not None and text in error.message


def robot(api, *rules):
    """A client that is a new ServiceAccount, which has these rules everywhere."""
    api.serviceaccounts.create({"metadata": {"name": "robot"}})
    metadata = {"name": api.namespace}
    api.clusterroles.create({"metadata": metadata, "rules": list(rules)})
    subject = {"kind": "ServiceAccount", "name": "robot", "namespace": api.namespace}
    role = {"apiGroup": RBAC, "kind": "ClusterRole", "name": api.namespace}
    api.clusterrolebindings.create({"metadata": metadata, "roleRef": role, "subjects": [subject]})
    request = {"apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest", "spec": {}}
    token = api.call("POST", f"{api.serviceaccounts.path}/robot/token", json=request)["status"]["token"]
    return api.as_token(token)


def test_policy_denies_with_its_message_and_reason(api, kubectl):
    variables = [
        {"name": "size", "expression": "int(object.data.size)"},
        {"name": "isOdd", "expression": "variables.size % 2 == 1"},
        {"name": "neverRead", "expression": "object.data.absent"},
    ]
    validations = [
        {"expression": "variables.size > 1", "messageExpression": "'too small: ' + string(variables.size)"},
        {"expression": "variables.isOdd", "message": "must be odd", "reason": "Forbidden"},
        {"expression": "!has(oldObject.data) && oldObject.?data.size.orValue('none') == 'none'"},
        {"expression": "variables.size < 9 && namespaceObject.metadata.name == request.namespace"},
    ]
    policies(api).create(policy(api, *validations, variables=variables))
    bindings(api).create(binding(api))

    small = eventually(lambda: denial(api.configmaps, config("a", size="1")))
    names = f"ValidatingAdmissionPolicy '{api.namespace}' with binding '{api.namespace}'"
    assert (small.code, small.reason) == (422, "Invalid")
    assert small.message == f'configmaps "a" is forbidden: {names} denied request: too small: 1'
    even = denial(api.configmaps, config("a", size="4"))
    assert (even.code, even.reason) == (403, "Forbidden") and even.message.endswith(": must be odd")
    assert is_denied_with(api.configmaps, config("a", size="9"), ": failed expression: variables.size < 9")
    assert is_denied_with(api.configmaps, config("a", other="1"), "'variables.size > 1' resulted in error")
    api.configmaps.create(config("a", size="3"))
    printed = kubectl("create", "configmap", "b", "--from-literal=size=1", check=False)
    assert "too small: 1" in printed.stderr


def test_policy_warns_where_its_conditions_hold(api):
    conditions = [{"name": "named", "expression": "object.metadata.name != 'spared'"}]
    policies(api).create(policy(api, {"expression": "false", "message": "no"}, matchConditions=conditions))
    bindings(api).create(binding(api, "Warn"))

    def warning(name):
        response = api.raw("POST", api.configmaps.path, json=config(name), params={"dryRun": "All"})
        assert response.status_code == 201
        return response.headers.get("Warning")

    names = f"ValidatingAdmissionPolicy '{api.namespace}' with binding '{api.namespace}'"
    assert eventually(lambda: warning("a")) == f'299 - "Validation failed for {names}: no"'
    assert warning("spared") is None


def test_policy_is_evaluated_for_each_parameter(api):
    validation = {
        "expression": "object.metadata.name != params.data.banned",
        "messageExpression": "'banned by ' + params.metadata.name",
    }
    kind = {"apiVersion": "v1", "kind": "ConfigMap"}
    policies(api).create(policy(api, validation, on=("", "secrets"), paramKind=kind))
    reference = {"selector": {"matchLabels": {"bans": "yes"}}, "parameterNotFoundAction": "Deny"}
    bindings(api).create(binding(api, paramRef=reference))

    def secret(name):
        return {"metadata": {"name": name}}

    eventually(lambda: is_denied_with(api.secrets, secret("c"), "no params found for policy binding"))
    api.configmaps.create(config("first", {"bans": "yes"}, banned="a"))
    api.configmaps.create(config("second", {"bans": "yes"}, banned="b"))
    eventually(lambda: is_denied_with(api.secrets, secret("b"), "banned by second"))
    assert is_denied_with(api.secrets, secret("a"), "banned by first")
    api.secrets.create(secret("c"))


def test_policy_asks_the_authorizer(api):
    validations = [
        {"expression": "authorizer.requestResource.check('create').allowed()"},
        {"expression": "authorizer.path('/version').check('get').allowed()"},
        {
            "expression": "authorizer.group('').resource('secrets').namespace(request.namespace)"
            ".check('get').allowed()",
            "message": "only for readers of Secrets",
        },
    ]
    client = robot(api, {"apiGroups": [""], "resources": ["configmaps"], "verbs": ["create"]})
    policies(api).create(policy(api, *validations))
    bindings(api).create(binding(api))
    eventually(lambda: is_denied_with(client.configmaps, config("a"), "only for readers of Secrets"))
    api.configmaps.create(config("a"))


def test_policy_parameters_must_be_readable_by_the_author(api):
    client = robot(
        api,
        {"apiGroups": [GROUP], "resources": ["*"], "verbs": ["create"]},
        {"apiGroups": [""], "resources": ["configmaps"], "verbs": ["get"]},
    )

    def taking(kind):
        return policy(api, {"expression": "true"}, paramKind={"apiVersion": "v1", "kind": kind})

    eventually(lambda: denial(policies(client), taking("ConfigMap")) is None)
    with refused("Invalid", "spec.paramKind"):
        policies(client).create(taking("Secret"))
    policies(api).create(taking("Secret"))
    with refused("Invalid", "spec.paramRef"):
        bindings(client).create(binding(api, paramRef={"name": "a", "parameterNotFoundAction": "Deny"}))


def test_policy_status_reports_type_errors(api):
    confused = {
        "expression": "object.spec.replicas > '1'",
        "messageExpression": "'got ' + object.spec.replicas",
    }
    policies(api).create(policy(api, {"expression": "object.spec.replicas > 1"}, on=("apps", "deployments")))

    def checked(generation):
        status = policies(api).get(api.namespace)["status"]
        return status["observedGeneration"] == generation and status

    assert eventually(lambda: checked(1))["typeChecking"] == {}
    policies(api).patch(api.namespace, {"spec": {"validations": [confused]}})
    first, second = eventually(lambda: checked(2))["typeChecking"]["expressionWarnings"]
    assert first["fieldRef"] == "spec.validations[0].expression"
    assert "found no matching overload for '_>_' applied to '(int, string)'" in first["warning"]
    assert second["fieldRef"] == "spec.validations[0].messageExpression"
    assert "found no matching overload for '_+_' applied to '(string, int)'" in second["warning"]

    # A warning does not keep the policy from being enforced.
    bindings(api).create(binding(api))
    eventually(lambda: is_denied_with(api.deployments, workload("web"), "no such overload"))


def test_policy_and_binding_are_defaulted_and_validated(api, kubectl):
    spec = policies(api).create(policy(api, {"expression": "true"}))["spec"]
    constraints = spec["matchConstraints"]
    assert (spec["failurePolicy"], constraints["matchPolicy"]) == ("Fail", "Equivalent")
    assert (constraints["objectSelector"], constraints["resourceRules"][0]["scope"]) == ({}, "*")
    bindings(api).create(binding(api, paramRef={"name": "a", "parameterNotFoundAction": "Allow"}))
    for kind, cells in ("policy", ["1", "<unset>"]), ("policybinding", [api.namespace, "*/a"]):
        row = kubectl("get", f"validatingadmission{kind}", api.namespace, "--no-headers").stdout
        assert row.split()[1:3] == cells

    for field, validation in [
        ("expression", {"expression": "1 +"}),
        ("expression", {"expression": "params.a == 1"}),
        ("expression", {"expression": "variables.a == 1"}),
        ("expression", {"expression": "request.nothing == 1"}),
        ("message", {"expression": "true", "message": "a\nb"}),
        ("messageExpression", {"expression": "true", "messageExpression": "1"}),
        ("reason", {"expression": "true", "reason": "Unauthorized"}),
    ]:
        with refused("Invalid", f"spec.validations[0].{field}"):
            policies(api).patch(api.namespace, {"spec": {"validations": [validation]}})
    for field, change in [
        ("validationActions", {"validationActions": ["Deny", "Warn"]}),
        ("paramRef.name", {"paramRef": {"selector": {}}}),
        ("paramRef.parameterNotFoundAction", {"paramRef": {"parameterNotFoundAction": None}}),
    ]:
        with refused("Invalid", f"spec.{field}"):
            bindings(api).patch(api.namespace, {"spec": change})
