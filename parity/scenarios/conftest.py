"""The fixtures of every scenario. KUBECONFIG names the cluster, which must have no nodes of its own."""

import os
import secrets
import subprocess

import pytest

from harness import Api, ScriptedNodes, eventually


@pytest.fixture
def api():
    """An administrator's client in a new namespace. Cluster-wide names should start with api.namespace."""
    name = f"t{secrets.token_hex(4)}"
    client = Api(os.environ["KUBECONFIG"], name)
    client.namespaces.create({"metadata": {"name": name}})
    eventually(lambda: client.serviceaccounts.find("default"))
    yield client
    client.raw("DELETE", f"/api/v1/namespaces/{name}")
    client.raw("DELETE", client.pods.path, json={"gracePeriodSeconds": 0})


@pytest.fixture
def nodes(api):
    """Scripted nodes for the test's namespace; there are none until `nodes.add()`."""
    scripted = ScriptedNodes(api)
    yield scripted
    scripted.close()


def _program(name, api, tmp_path):
    def run(*args, stdin=None, check=True):
        result = subprocess.run(
            [name, "--namespace", api.namespace, *map(str, args)],
            input=stdin,
            text=True,
            capture_output=True,
            timeout=120,
            env=os.environ | {"HOME": str(tmp_path)},
        )
        assert not check or result.returncode == 0, f"{name} {args}: {result.stderr}"
        return result

    return run


@pytest.fixture
def kubectl(api, tmp_path):
    """Runs the real kubectl in the test's namespace and returns the CompletedProcess."""
    return _program("kubectl", api, tmp_path)


@pytest.fixture
def helm(api, tmp_path):
    """Runs the real helm in the test's namespace and returns the CompletedProcess."""
    return _program("helm", api, tmp_path)
