"""Every namespace has an identity for its pods and the certificate that they trust."""

import pytest

from harness import eventually, pod

CREDENTIALS = "/var/run/secrets/kubernetes.io/serviceaccount"


def credential_mounts(container):
    return [mount for mount in container.get("volumeMounts", []) if mount["mountPath"] == CREDENTIALS]


@pytest.mark.parametrize("plural, name", [("serviceaccounts", "default"), ("configmaps", "kube-root-ca.crt")])
def test_built_in_object_is_recreated(api, plural, name):
    collection = getattr(api, plural)
    first = eventually(lambda: collection.find(name))
    collection.delete(name)
    assert eventually(lambda: collection.find(name))["metadata"]["uid"] != first["metadata"]["uid"]


def test_published_root_certificate_verifies_the_api_server(api, tmp_path):
    bundle = tmp_path / "ca.crt"
    bundle.write_text(eventually(lambda: api.configmaps.find("kube-root-ca.crt"))["data"]["ca.crt"])
    assert api.within(None).raw("GET", "/version", verify=str(bundle)).ok


def test_every_container_gets_the_token_certificate_and_namespace(api, nodes):
    spec = api.pods.create(pod("a", initContainers=[{"name": "setup", "image": "idle"}], **nodes.only))[
        "spec"
    ]
    assert spec["serviceAccountName"] == "default"
    for container in spec["initContainers"] + spec["containers"]:
        [mount] = credential_mounts(container)
        assert mount["readOnly"]
        [volume] = [v for v in spec["volumes"] if v["name"] == mount["name"]]
        sources = {kind: source for entry in volume["projected"]["sources"] for kind, source in entry.items()}
        assert sources["serviceAccountToken"]["path"] == "token"
        assert sources["configMap"]["name"] == "kube-root-ca.crt"
        assert [item["path"] for item in sources["configMap"]["items"]] == ["ca.crt"]
        assert [
            (item["path"], item["fieldRef"]["fieldPath"]) for item in sources["downwardAPI"]["items"]
        ] == [("namespace", "metadata.namespace")]


@pytest.mark.parametrize(
    "on_account, on_pod, mounted", [(False, None, False), (True, False, False), (False, True, True)]
)
def test_automount_follows_the_pod_and_else_the_account(api, nodes, on_account, on_pod, mounted):
    api.serviceaccounts.create({"metadata": {"name": "app"}, "automountServiceAccountToken": on_account})
    spec = api.pods.create(
        pod("a", serviceAccountName="app", automountServiceAccountToken=on_pod, **nodes.only)
    )["spec"]
    assert bool(credential_mounts(spec["containers"][0])) == bool(spec.get("volumes")) == mounted
