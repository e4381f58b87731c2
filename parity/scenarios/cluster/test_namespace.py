"""A deleted namespace accepts nothing new, is emptied, and only then goes away."""

import pytest

from harness import ApiError, condition, eventually, is_ready, stays, workload

EMPTIED = 90  # seconds
HELD = {"metadata": {"name": "held", "finalizers": ["example.com/hold"]}}


def test_deletion_removes_everything_inside(api, nodes, widgets):
    nodes.add()
    api.deployments.create(workload("web", replicas=2, pod_fields=nodes.only))
    api.services.create(
        {"metadata": {"name": "web"}, "spec": {"selector": {"app": "web"}, "ports": [{"port": 80}]}}
    )
    for collection in (api.configmaps, api.secrets, api.roles, widgets):
        collection.create({"metadata": {"name": "thing"}})
    eventually(lambda: sum(map(is_ready, api.pods.list())) == 2)
    api.namespaces.delete(api.namespace)
    eventually(lambda: not api.namespaces.find(api.namespace), within=EMPTIED)
    for collection in (
        api.deployments,
        api.replicasets,
        api.pods,
        api.services,
        api.endpointslices,
        api.configmaps,
        api.secrets,
        api.roles,
        api.serviceaccounts,
        widgets,
    ):
        assert collection.list() == [], collection.path


def test_terminating_namespace_refuses_new_objects_but_allows_updates(api):
    def refusal():
        try:
            api.secrets.create({"metadata": {"generateName": "late-"}})
        except ApiError as error:
            return error

    api.configmaps.create(HELD)
    api.namespaces.delete(api.namespace)
    assert api.namespaces.get(api.namespace)["status"]["phase"] == "Terminating"
    error = eventually(refusal, within=5)
    assert (error.code, error.reason) == (403, "Forbidden")
    assert "NamespaceTerminating" in [cause["reason"] for cause in error.status["details"]["causes"]]
    assert api.configmaps.patch("held", {"data": {"still": "writable"}})["data"] == {"still": "writable"}
    api.configmaps.patch("held", {"metadata": {"finalizers": None}})


def test_finalizer_on_content_holds_the_namespace_and_shows_in_its_conditions(api):
    api.configmaps.create(HELD)
    api.secrets.create({"metadata": {"name": "loose"}})
    api.namespaces.delete(api.namespace)
    for kind in ("NamespaceContentRemaining", "NamespaceFinalizersRemaining"):
        eventually(
            lambda: condition(api.namespaces.get(api.namespace), kind)["status"] == "True", within=EMPTIED
        )
    eventually(lambda: not api.secrets.find("loose"))
    stays(lambda: api.namespaces.find(api.namespace))
    api.configmaps.patch("held", {"metadata": {"finalizers": None}})
    eventually(lambda: not api.namespaces.find(api.namespace), within=EMPTIED)


@pytest.mark.parametrize("name", ["default", "kube-system", "kube-public"])
def test_system_namespace_cannot_be_deleted(api, name):
    with pytest.raises(ApiError) as refused:
        api.namespaces.delete(name, dryRun=["All"])  # a dry run, so that a failure spares the other tests
    assert refused.value.code == 403
    assert api.namespaces.get(name)["status"]["phase"] == "Active"


def test_namespace_always_carries_its_name_as_a_label(api):
    label = "kubernetes.io/metadata.name"
    [found] = api.namespaces.list(labelSelector=f"{label}={api.namespace}")
    assert found["metadata"]["name"] == api.namespace
    for value in ("other", None):
        patched = api.namespaces.patch(api.namespace, {"metadata": {"labels": {label: value}}})
        assert patched["metadata"]["labels"][label] == api.namespace
