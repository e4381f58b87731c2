"""A DaemonSet keeps one pod on each eligible node."""

from collections import Counter

import pytest

from harness import eventually, is_ready, stays, workload
from scenarios.workloads.support import (
    assert_invalid,
    ever_seen,
    history,
    image_of,
    images,
    name_of,
    reaches,
    running,
    serving,
    set_image,
    uid_of,
    uids,
)


def rolling(surge, unavailable):
    return {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": surge, "maxUnavailable": unavailable}}


def node_of(pod):
    return pod["spec"].get("nodeName", "")


def covers(api, *wanted):
    """Exactly these nodes have a ready pod, one each, and there is no other live pod."""

    def check():
        pods = api.pods.live()
        assert sorted(map(node_of, pods)) == sorted(wanted) and all(map(is_ready, pods))
        return True

    eventually(check)
    reaches(api.daemonsets, "agent", desiredNumberScheduled=len(wanted), numberReady=len(wanted))
    stays(check, 0.5)


def deploy(api, nodes, count, **spec):
    pool = [nodes.add() for _ in range(count)]
    api.daemonsets.create(workload("agent", "ready:1", nodes.only, **spec))
    covers(api, *pool)
    return pool


def test_every_node_gets_exactly_one_pod_including_new_nodes(api, nodes):
    with history(api.pods) as states:
        pool = deploy(api, nodes, 3)
        covers(api, *pool, nodes.add())
    assert len(ever_seen(states)) == 4


def test_pods_follow_node_labels(api, nodes):
    first, second = nodes.add({"disk": "ssd"}), nodes.add()
    fields = nodes.only | {"nodeSelector": nodes.only["nodeSelector"] | {"disk": "ssd"}}
    api.daemonsets.create(workload("agent", pod_fields=fields))
    covers(api, first)
    api.nodes.patch(second, {"metadata": {"labels": {"disk": "ssd"}}})
    covers(api, first, second)
    api.nodes.patch(first, {"metadata": {"labels": {"disk": "hdd"}}})
    covers(api, second)


@pytest.mark.slow
def test_pod_of_a_removed_node_is_cleaned_up_and_not_moved(api, nodes):
    kept, removed = deploy(api, nodes, 2)
    nodes.silent.add(removed)
    api.nodes.delete(removed)
    eventually(lambda: [node_of(p) for p in api.pods.list()] == [kept], within=120)
    covers(api, kept)


def test_tainted_nodes_get_a_pod_only_if_it_tolerates_them(api, nodes):
    plain = nodes.add()
    tolerated = nodes.add(taints=[{"key": "gpu", "effect": "NoSchedule"}])
    discouraged = nodes.add(taints=[{"key": "spot", "effect": "PreferNoSchedule"}])
    nodes.add(taints=[{"key": "reserved", "effect": "NoSchedule"}])
    fields = nodes.only | {"tolerations": [*nodes.only["tolerations"], {"key": "gpu", "operator": "Exists"}]}
    api.daemonsets.create(workload("agent", pod_fields=fields))
    covers(api, plain, tolerated, discouraged)


def test_no_schedule_taint_spares_a_running_pod_and_no_execute_removes_it(api, nodes):
    spared, cleared = deploy(api, nodes, 2)
    [survivor] = [p for p in api.pods.list() if node_of(p) == spared]
    for node, effect in [(spared, "NoSchedule"), (cleared, "NoExecute")]:
        api.nodes.edit(node, lambda body: body["spec"]["taints"].append({"key": "repair", "effect": effect}))
    eventually(lambda: uids(api.pods.list()) == {uid_of(survivor)})
    stays(lambda: uids(api.pods.live()) == {uid_of(survivor)})


def test_cordoned_node_gets_a_pod_that_tolerates_node_trouble(api, nodes, kubectl):
    node = nodes.add()
    kubectl("cordon", node)
    api.daemonsets.create(workload("agent", pod_fields=nodes.only))
    covers(api, node)
    [daemon] = api.pods.list()
    lasting = {
        (t.get("key"), t.get("effect")) for t in daemon["spec"]["tolerations"] if "tolerationSeconds" not in t
    }
    assert lasting >= {
        (f"node.kubernetes.io/{key}", effect)
        for effect, keys in [
            ("NoExecute", "not-ready unreachable"),
            ("NoSchedule", "unschedulable disk-pressure memory-pressure pid-pressure"),
        ]
        for key in keys.split()
    }


@pytest.mark.parametrize("loss", ["deleted", "failed"])
def test_lost_pod_is_replaced_on_the_same_node(api, nodes, loss):
    pool = deploy(api, nodes, 2)
    lost, kept = api.pods.list()
    if loss == "deleted":
        api.pods.delete(name_of(lost))
    else:
        nodes.report(name_of(lost), "failed")
    covers(api, *pool)
    assert uids(api.pods.live()) & uids([lost, kept]) == {uid_of(kept)}


def test_status_counts_nodes_by_the_state_of_their_pod(api, nodes):
    for _ in range(3):
        nodes.add()
    api.daemonsets.create(workload("agent", "unready", nodes.only))
    nodes.report(name_of(running(api, 3)[0]), "ready")
    reaches(
        api.daemonsets,
        "agent",
        desiredNumberScheduled=3,
        currentNumberScheduled=3,
        updatedNumberScheduled=3,
        numberReady=1,
        numberAvailable=1,
        numberUnavailable=2,
        numberMisscheduled=0,
    )


@pytest.mark.parametrize("surge, unavailable, old, new", [(0, 1, 3, 1), (0, "30%", 2, 2), (2, 0, 4, 2)])
def test_unready_update_spreads_no_further_than_the_strategy_allows(api, nodes, surge, unavailable, old, new):
    deploy(api, nodes, 4, updateStrategy=rolling(surge, unavailable))
    set_image(api.daemonsets, "agent", "unready:2")
    wanted = ["ready:1"] * old + ["unready:2"] * new
    eventually(lambda: images(api.pods.live()) == wanted)
    stays(lambda: images(api.pods.live()) == wanted)


@pytest.mark.parametrize("surge, unavailable", [(0, 1), (1, 0)])
def test_rolling_update_stays_within_its_bounds_throughout(api, nodes, surge, unavailable):
    pool = deploy(api, nodes, 3, updateStrategy=rolling(surge, unavailable))
    with history(api.pods) as states:
        set_image(api.daemonsets, "agent", "ready:2")
        eventually(lambda: images(api.pods.list()) == ["ready:2"] * 3)
        covers(api, *pool)
    for state in states:
        assert len({node_of(p) for p in serving(state)}) >= 3 - unavailable
        assert max(Counter(map(node_of, serving(state))).values()) <= 1 + surge


def test_on_delete_updates_only_the_pods_that_are_deleted(api, nodes):
    pool = deploy(api, nodes, 2, updateStrategy={"type": "OnDelete"})
    set_image(api.daemonsets, "agent", "ready:2")
    reaches(api.daemonsets, "agent", updatedNumberScheduled=0)
    stays(lambda: images(api.pods.live()) == ["ready:1"] * 2, 1)
    chosen = api.pods.list()[0]
    api.pods.delete(name_of(chosen))
    covers(api, *pool)
    assert [node_of(p) for p in api.pods.live() if image_of(p) == "ready:2"] == [node_of(chosen)]


def test_kubectl_undoes_a_bad_update(api, nodes, kubectl):
    deploy(api, nodes, 2)
    set_image(api.daemonsets, "agent", "missing:2")
    eventually(lambda: images(api.pods.live()) == ["missing:2", "ready:1"])
    kubectl("rollout", "undo", "daemonset/agent")
    kubectl("rollout", "status", "daemonset/agent", "--timeout=60s")
    assert images(serving(api.pods.list())) == ["ready:1"] * 2


def test_strategy_needs_exactly_one_of_surge_and_unavailability(api, nodes):
    for both in (0, 1):
        assert_invalid(
            api.daemonsets.create,
            workload("agent", pod_fields=nodes.only, updateStrategy=rolling(both, both)),
        )
