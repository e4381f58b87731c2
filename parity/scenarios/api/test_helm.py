"""The real helm manages the chart that `helm create` writes."""

import json

import pytest

from harness import eventually, is_ready

WAIT = ("--wait", "--timeout=90s")


@pytest.fixture
def release(helm, nodes, tmp_path):
    """Runs `helm install` or `helm upgrade` for the release `web`, whose pods go to a scripted node."""
    nodes.add()
    chart, values = tmp_path / "web", tmp_path / "values.json"
    helm("create", chart)
    values.write_text(json.dumps({"image": {"repository": "ready", "tag": "1"}, **nodes.only}))
    return lambda action, *flags, **options: helm(action, "web", chart, "--values", values, *flags, **options)


def ready_images(api):
    return [p["spec"]["containers"][0]["image"] for p in api.pods.live() if is_ready(p)]


def history(helm):
    return [
        (entry["revision"], entry["status"])
        for entry in json.loads(helm("history", "web", "-o", "json").stdout)
    ]


def test_install_waits_for_ready_pods_and_uninstall_removes_everything(api, helm, release):
    release("install", "--set=replicaCount=2", *WAIT)
    assert ready_images(api) == ["ready:1"] * 2
    assert api.services.find("web") and api.serviceaccounts.find("web")
    assert [(r["name"], r["status"]) for r in json.loads(helm("list", "-o", "json").stdout)] == [
        ("web", "deployed")
    ]
    helm("uninstall", "web", *WAIT)
    assert not any(
        collection.find("web") for collection in (api.deployments, api.services, api.serviceaccounts)
    )
    assert json.loads(helm("list", "-o", "json").stdout) == []
    eventually(lambda: not api.pods.list())


def test_upgrade_and_rollback_change_the_pods_and_extend_the_history(api, helm, release):
    release("install", *WAIT)
    address = api.services.get("web")["spec"]["clusterIP"]
    release("upgrade", "--set=image.tag=2,replicaCount=2", *WAIT)
    eventually(lambda: ready_images(api) == ["ready:2"] * 2)
    helm("rollback", "web", 1, *WAIT)
    eventually(lambda: ready_images(api) == ["ready:1"])
    assert history(helm) == [(1, "superseded"), (2, "superseded"), (3, "deployed")]
    assert api.services.get("web")["spec"]["clusterIP"] == address


def test_upgrade_adds_and_removes_objects(api, release):
    release("install")
    release("upgrade", "--set=autoscaling.enabled=true")
    assert api.horizontalpodautoscalers.get("web")["spec"]["scaleTargetRef"]["name"] == "web"
    release("upgrade", "--set=serviceAccount.create=false")
    eventually(
        lambda: api.horizontalpodautoscalers.find("web") is None and api.serviceaccounts.find("web") is None
    )


def test_upgrade_that_never_gets_ready_fails_and_leaves_the_old_pods(api, helm, release):
    release("install", *WAIT)
    assert (
        release("upgrade", "--set=image.repository=unready", "--wait", "--timeout=5s", check=False).returncode
        == 1
    )
    assert history(helm) == [(1, "deployed"), (2, "failed")]
    assert ready_images(api) == ["ready:1"]
