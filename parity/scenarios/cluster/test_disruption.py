"""A PodDisruptionBudget limits how many pods evictions may take down."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import condition, eventually, is_ready, pod, stays, workload

WEB = {"app": "web"}


def protect(api, **spec):
    api.poddisruptionbudgets.create(
        {"metadata": {"name": "web"}, "spec": {"selector": {"matchLabels": WEB}, **spec}}
    )


def budget(api):
    """(expected, healthy, desired, allowed)"""
    status = api.poddisruptionbudgets.get("web")["status"]
    return tuple(
        status[key] for key in ("expectedPods", "currentHealthy", "desiredHealthy", "disruptionsAllowed")
    )


def evict(api, name):
    return api.raw(
        "POST",
        f"{api.pods.path}/{name}/eviction",
        json={"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}},
    )


def start(api, nodes, names):
    for name in names:
        api.pods.create(pod(name, labels=WEB, **nodes.only))


@pytest.mark.parametrize(
    "spec, desired",
    [({"minAvailable": 2}, 2), ({"maxUnavailable": 1}, 4), ({"minAvailable": "50%"}, 3)],
    ids=str,
)
def test_status_follows_the_health_of_the_selected_pods(api, nodes, spec, desired):
    nodes.add()
    api.pods.create(pod("stranger", **nodes.only))
    api.replicasets.create(workload("web", replicas=5, pod_fields=nodes.only))
    protect(api, **spec)
    eventually(lambda: budget(api) == (5, 5, desired, 5 - desired))
    nodes.report(api.pods.list(labelSelector="app=web")[0]["metadata"]["name"], "unready")
    eventually(lambda: budget(api) == (5, 4, desired, 4 - desired))
    allowed = condition(api.poddisruptionbudgets.get("web"), "DisruptionAllowed")
    assert allowed["status"] == str(desired < 4)


def test_eviction_is_refused_until_the_budget_has_room(api, nodes):
    nodes.add()
    nodes.finish_deletions = False
    start(api, nodes, "ab")
    protect(api, minAvailable=2)
    eventually(lambda: budget(api) == (2, 2, 2, 0))
    refused = evict(api, "a")
    assert (refused.status_code, refused.json()["reason"]) == (429, "TooManyRequests")
    assert len(api.pods.live()) == 2
    start(api, nodes, "c")
    eventually(lambda: budget(api) == (3, 3, 2, 1))
    assert evict(api, "a").ok
    leaving = api.pods.get("a")
    assert "deletionTimestamp" in leaving["metadata"]
    assert condition(leaving, "DisruptionTarget")["reason"] == "EvictionByEvictionAPI"
    assert evict(api, "b").status_code == 429


def test_concurrent_evictions_never_exceed_the_budget(api, nodes):
    nodes.add()
    clients = {f"p{n}": api.within(api.namespace) for n in range(8)}
    start(api, nodes, clients)
    protect(api, minAvailable=6)
    eventually(lambda: budget(api) == (8, 8, 6, 2))
    with ThreadPoolExecutor(len(clients)) as pool:
        responses = list(pool.map(evict, clients.values(), clients))
    evicted = sum(response.ok for response in responses)
    assert 1 <= evicted <= 2
    assert {response.status_code for response in responses if not response.ok} <= {409, 429}
    stays(lambda: len(api.pods.live()) == 8 - evicted, 1)


def test_kubectl_drain_waits_for_replacements_to_be_ready(api, nodes, kubectl):
    def ready_nodes():
        return [p["spec"]["nodeName"] for p in api.pods.live() if is_ready(p)]

    old = nodes.add()
    api.deployments.create(workload("web", replicas=2, pod_fields=nodes.only))
    protect(api, minAvailable=1)
    eventually(lambda: budget(api) == (2, 2, 1, 1))
    assert (
        kubectl("drain", old, "--ignore-daemonsets", "--timeout=4s", check=False).returncode != 0
    )  # nowhere to go
    eventually(lambda: ready_nodes() == [old])
    new = nodes.add()
    kubectl("drain", old, "--ignore-daemonsets", "--timeout=90s")
    eventually(lambda: ready_nodes() == [new, new])
    assert api.nodes.get(old)["spec"]["unschedulable"]
