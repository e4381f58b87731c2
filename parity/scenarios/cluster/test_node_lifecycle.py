"""What becomes of a node's pods when it falls silent, is tainted, is cordoned or is deleted."""

import time

import pytest

from harness import condition, eventually, is_ready, pod, stays, workload

NOTICED = 150  # seconds; covers the grace period for heartbeats and the pacing of evictions
UNREACHABLE = "node.kubernetes.io/unreachable"


def add_node(nodes):
    """Evictions are paced, and halted in an outage, zone by zone; so each test has a zone of its own."""
    return nodes.add({"topology.kubernetes.io/zone": nodes.api.namespace})


def effects(api, node, key):
    return {taint["effect"] for taint in api.nodes.get(node)["spec"]["taints"] if taint["key"] == key}


def tolerating(nodes, key, **toleration):
    extra = {"key": key, "operator": "Exists", "effect": "NoExecute", **toleration}
    return nodes.only | {"tolerations": [*nodes.only["tolerations"], extra]}


def ready_on(api):
    """Pod name -> node, for the pods that are ready and not being deleted."""
    return {p["metadata"]["name"]: p["spec"]["nodeName"] for p in api.pods.live() if is_ready(p)}


@pytest.mark.slow
def test_silent_node_is_marked_unreachable_until_it_answers_again(api, nodes):
    lost, *healthy = (add_node(nodes) for _ in range(3))
    for node in nodes.names:
        api.pods.create(pod(node, nodeName=node, **nodes.only))
    eventually(lambda: len(ready_on(api)) == 3)
    nodes.silent.add(lost)
    stays(lambda: is_ready(api.nodes.get(lost)), 6)  # one missed heartbeat is no outage
    eventually(lambda: condition(api.nodes.get(lost), "Ready")["status"] == "Unknown", within=NOTICED)
    eventually(lambda: effects(api, lost, UNREACHABLE) == {"NoSchedule", "NoExecute"}, within=60)
    eventually(lambda: set(ready_on(api)) == set(healthy))
    stays(lambda: len(api.pods.live()) == 3)  # the default toleration has minutes left
    assert all(is_ready(api.nodes.get(node)) and not effects(api, node, UNREACHABLE) for node in healthy)
    nodes.revive(lost)
    eventually(lambda: not effects(api, lost, UNREACHABLE))
    api.pods.create(pod("newcomer", **nodes.only | {"nodeSelector": {"kubernetes.io/hostname": lost}}))
    eventually(lambda: ready_on(api)["newcomer"] == lost)


def test_pods_tolerate_a_lost_node_for_five_minutes_unless_they_say_otherwise(api, nodes):
    def tolerations(body):
        return sorted(
            (t["key"], t.get("tolerationSeconds"))
            for t in body["spec"]["tolerations"]
            if t["effect"] == "NoExecute"
        )

    not_ready = ("node.kubernetes.io/not-ready", 300)
    assert tolerations(api.pods.create(pod("plain", **nodes.only))) == [not_ready, (UNREACHABLE, 300)]
    hasty = api.pods.create(pod("hasty", **tolerating(nodes, UNREACHABLE, tolerationSeconds=7)))
    assert tolerations(hasty) == [not_ready, (UNREACHABLE, 7)]


@pytest.mark.slow
def test_pod_of_a_silent_node_is_evicted_and_replaced_elsewhere(api, nodes):
    lost = add_node(nodes)
    api.replicasets.create(
        workload("web", replicas=1, pod_fields=tolerating(nodes, UNREACHABLE, tolerationSeconds=2))
    )
    [stranded] = eventually(lambda: ready_on(api))
    healthy = {add_node(nodes), add_node(nodes)}
    nodes.silent.add(lost)
    eventually(lambda: set(ready_on(api).values()) & healthy, within=NOTICED)
    assert len(api.pods.live()) == 1
    stays(lambda: api.pods.find(stranded))  # only its node can confirm that it has stopped
    assert "deletionTimestamp" in api.pods.get(stranded)["metadata"]
    nodes.revive(lost)
    eventually(lambda: not api.pods.find(stranded))


def test_no_execute_taint_evicts_each_pod_when_its_toleration_runs_out(api, nodes):
    node, key = add_node(nodes), "example.com/repair"
    api.pods.create(pod("intolerant", **nodes.only))
    api.pods.create(pod("brief", **tolerating(nodes, key, tolerationSeconds=6)))
    api.pods.create(pod("forever", **tolerating(nodes, key)))
    eventually(lambda: len(ready_on(api)) == 3)
    tainted = time.monotonic()
    api.nodes.edit(node, lambda body: body["spec"]["taints"].append({"key": key, "effect": "NoExecute"}))
    eventually(lambda: not api.pods.find("intolerant"))
    eventually(lambda: "brief" not in ready_on(api))
    assert time.monotonic() - tainted >= 5
    stays(lambda: set(ready_on(api)) == {"forever"})


def test_cordoned_node_keeps_its_pods_and_takes_no_new_ones(api, nodes, kubectl):
    node, key = add_node(nodes), "node.kubernetes.io/unschedulable"
    api.pods.create(pod("resident", **nodes.only))
    eventually(lambda: ready_on(api))
    kubectl("cordon", node)
    eventually(lambda: effects(api, node, key) == {"NoSchedule"})
    api.pods.create(pod("newcomer", **nodes.only))
    eventually(lambda: condition(api.pods.get("newcomer"), "PodScheduled")["reason"] == "Unschedulable")
    stays(lambda: set(ready_on(api)) == {"resident"}, 1)
    kubectl("uncordon", node)
    eventually(lambda: set(ready_on(api)) == {"resident", "newcomer"} and not effects(api, node, key))


@pytest.mark.slow
def test_pods_of_a_deleted_node_are_removed(api, nodes):
    doomed, kept = add_node(nodes), add_node(nodes)
    for node in (doomed, kept):
        api.pods.create(pod(node, nodeName=node, **nodes.only))
    eventually(lambda: len(ready_on(api)) == 2)
    nodes.silent.add(doomed)
    api.nodes.delete(doomed)
    eventually(lambda: not api.pods.find(doomed), within=NOTICED)
    assert ready_on(api) == {kept: kept}
