"""FlowSchemas, priority levels, and the APIService objects that need no server."""

import pytest

from harness import ApiError, condition, eventually

FLOW_CONTROL = "flowcontrol.apiserver.k8s.io/v1"


@pytest.fixture
def cluster_wide(api):
    """Makes cluster-wide resources, and deletes the test's objects of them at its end."""
    made = []

    def resource(api_version, kind):
        made.append(api.resource(api_version, kind, f"{kind.lower()}s", namespaced=False))
        return made[-1]

    yield resource
    for each in made:
        api.call("DELETE", each.path, params={"labelSelector": f"test={api.namespace}"})


def named(api, name, spec):
    return {"metadata": {"name": name, "labels": {"test": api.namespace}}, "spec": spec}


def test_a_flow_schema_steers_its_user_once_its_level_exists(api, cluster_wide, kubectl):
    schemas = cluster_wide(FLOW_CONTROL, "FlowSchema")
    levels = cluster_wide(FLOW_CONTROL, "PriorityLevelConfiguration")
    name = api.namespace
    rule = {
        "subjects": [{"kind": "User", "user": {"name": name}}],
        "nonResourceRules": [{"verbs": ["*"], "nonResourceURLs": ["*"]}],
    }
    schema = schemas.create(named(api, name, {"priorityLevelConfiguration": {"name": name}, "rules": [rule]}))
    assert schema["spec"]["matchingPrecedence"] == 1000
    eventually(lambda: condition(schemas.get(name), "Dangling")["status"] == "True")

    limited = {"limitResponse": {"type": "Queue", "queuing": {}}}
    level = levels.create(named(api, name, {"type": "Limited", "limited": limited}))
    queuing = {"handSize": 8, "queueLengthLimit": 50, "queues": 64}
    assert level["spec"]["limited"] == {
        "nominalConcurrencyShares": 30,
        "lendablePercent": 0,
        "limitResponse": {"type": "Queue", "queuing": queuing},
    }
    eventually(lambda: condition(schemas.get(name), "Dangling")["status"] == "False")

    def placement():
        headers = api.raw("GET", "/apis", headers={"Impersonate-User": name}).headers
        return [headers.get(f"X-Kubernetes-PF-{kind}-UID") for kind in ("FlowSchema", "PriorityLevel")]

    eventually(lambda: placement() == [schema["metadata"]["uid"], level["metadata"]["uid"]])
    assert kubectl("get", "flowschema", name).stdout.split()[6:10] == [name, name, "1000", "<none>"]


def test_only_the_level_named_exempt_is_exempt(api, cluster_wide):
    levels = cluster_wide(FLOW_CONTROL, "PriorityLevelConfiguration")
    assert levels.get("exempt")["spec"]["type"] == "Exempt"
    with pytest.raises(ApiError, match=r"spec\.type"):
        levels.create(named(api, api.namespace, {"type": "Exempt"}))


def test_an_api_service_is_named_after_its_group_and_version(api, cluster_wide):
    services = cluster_wide("apiregistration.k8s.io/v1", "APIService")
    group = f"{api.namespace}.example.com"
    spec = {"group": group, "version": "v1", "groupPriorityMinimum": 10, "versionPriority": 10}
    spec["service"] = {"namespace": api.namespace, "name": "absent"}
    assert services.create(named(api, f"v1.{group}", spec), dryRun="All")["spec"]["service"]["port"] == 443
    with pytest.raises(ApiError, match=r"metadata\.name"):
        services.create(named(api, f"v2.{group}", spec), dryRun="All")


def test_aggregated_servers_can_learn_whom_to_believe(api):
    system = api.within("kube-system")
    assert system.configmaps.get("extension-apiserver-authentication")["data"]["client-ca-file"]
    rule = system.roles.get("extension-apiserver-authentication-reader")["rules"][0]
    assert rule["resourceNames"] == ["extension-apiserver-authentication"]
