"""A ReplicaSet keeps an exact number of the pods that its selector matches."""

import time

import pytest

from harness import condition, eventually, owned_by, pod, stays, workload
from scenarios.workloads.support import (
    assert_invalid,
    controller_of,
    ever_seen,
    gets_condition,
    history,
    images,
    name_of,
    names,
    reaches,
    running,
    scale,
    seconds,
    serving,
    set_image,
    uid_of,
    uids,
)

WEB = {"app": "web"}


def test_scaling_never_creates_or_deletes_a_pod_too_many(api):
    with history(api.pods) as growth:
        replica_set = api.replicasets.create(workload("web", replicas=7))
        scale(api.replicasets, "web", 25)
        reaches(api.replicasets, "web", replicas=25)
        stays(lambda: len(api.pods.list()) == 25, 1)
    assert len(ever_seen(growth)) == 25
    assert {controller_of(p) for p in ever_seen(growth)} == {uid_of(replica_set)}

    with history(api.pods) as shrinkage:
        scale(api.replicasets, "web", 4)
        reaches(api.replicasets, "web", replicas=4)
        stays(lambda: len(api.pods.live()) == 4, 1)
    assert uids(ever_seen(shrinkage)) == uids(ever_seen(growth))


def test_adopts_only_matching_pods_without_a_controller(api):
    other = api.configmaps.create({"metadata": {"name": "other"}})
    taken = pod("taken", labels=WEB)
    taken["metadata"]["ownerReferences"] = owned_by(other, controller=True)
    for body in (taken, pod("stranger", labels={"app": "db"}), pod("orphan", labels=WEB)):
        api.pods.create(body)
    replica_set = api.replicasets.create(workload("web", replicas=2))

    def mine():
        return names([p for p in api.pods.live() if controller_of(p) == uid_of(replica_set)])

    eventually(lambda: len(mine()) == 2 and "orphan" in mine())
    assert controller_of(api.pods.get("taken")) == uid_of(other)
    assert controller_of(api.pods.get("stranger")) is None


def test_relabelled_pod_is_released_and_replaced(api, nodes):
    nodes.add()
    api.replicasets.create(workload("web", replicas=2, pod_fields=nodes.only))
    released = name_of(running(api, 2)[0])
    api.pods.patch(released, {"metadata": {"labels": {"app": "debugging"}}})
    running(api, 3)
    eventually(lambda: controller_of(api.pods.get(released)) is None)
    scale(api.replicasets, "web", 0)
    eventually(lambda: names(api.pods.list()) == {released})


def test_scale_down_takes_unscheduled_then_unready_then_cheapest_pods(api, nodes):
    node = nodes.add()
    placed = nodes.only | {"nodeName": node}
    for name, image, fields, cost in [
        ("cheap", "ready", placed, "-5"),
        ("unscheduled", "ready", {}, "50"),
        ("dear", "ready", placed, "100"),
        ("unready", "unready", placed, "-5"),
        ("plain", "ready", placed, "0"),
    ]:
        body = pod(name, image, WEB, **fields)
        body["metadata"]["annotations"] = {"controller.kubernetes.io/pod-deletion-cost": cost}
        api.pods.create(body)
    left = names(api.pods.list())
    running(api, 4)
    api.replicasets.create(workload("web", replicas=5))
    reaches(api.replicasets, "web", replicas=5, readyReplicas=3)
    for victim in ("unscheduled", "unready", "cheap", "plain"):
        left.remove(victim)
        scale(api.replicasets, "web", len(left))
        reaches(api.replicasets, "web", replicas=len(left))
        assert names(api.pods.live()) == left


def test_failed_pod_is_replaced(api, nodes):
    nodes.add()
    api.replicasets.create(workload("web", replicas=2, pod_fields=nodes.only))
    failed, healthy = names(running(api, 2))
    nodes.report(failed, "failed")
    eventually(lambda: len(serving(api.pods.list())) == 2)
    assert healthy in names(serving(api.pods.list()))
    reaches(api.replicasets, "web", replicas=2, readyReplicas=2)


def test_template_change_affects_only_later_pods(api, nodes):
    nodes.add()
    api.replicasets.create(workload("web", "ready:1", nodes.only, replicas=2))
    before = uids(running(api, 2))
    set_image(api.replicasets, "web", "ready:2")
    scale(api.replicasets, "web", 3)
    after = running(api, 3)
    assert images(after) == ["ready:1", "ready:1", "ready:2"]
    assert before < uids(after)


def test_replica_failure_lasts_while_pods_are_refused(api):
    api.replicasets.create(workload("web", replicas=2, pod_fields={"serviceAccountName": "late"}))
    gets_condition(api.replicasets, "web", "ReplicaFailure", reason="FailedCreate")
    assert not api.pods.list()
    api.serviceaccounts.create({"metadata": {"name": "late"}})
    reaches(api.replicasets, "web", replicas=2)
    eventually(lambda: condition(api.replicasets.get("web"), "ReplicaFailure").get("status") != "True")


def test_ready_pod_becomes_available_after_min_ready_seconds(api, nodes):
    nodes.add()
    api.replicasets.create(workload("web", replicas=1, minReadySeconds=5, pod_fields=nodes.only))
    reaches(api.replicasets, "web", readyReplicas=1, availableReplicas=1)
    [only] = api.pods.list()
    assert time.time() - seconds(condition(only, "Ready")["lastTransitionTime"]) >= 5
    nodes.report(name_of(only), "unready")
    reaches(api.replicasets, "web", replicas=1, readyReplicas=0, availableReplicas=0)


@pytest.mark.parametrize(
    "spec",
    [
        pytest.param({"replicas": -1}, id="negative-replicas"),
        pytest.param({"selector": {"matchLabels": {"app": "db"}}}, id="selector-misses-template"),
        pytest.param({"pod_fields": {"restartPolicy": "Never"}}, id="pods-that-do-not-restart"),
    ],
)
def test_unworkable_spec_is_refused(api, spec):
    assert_invalid(api.replicasets.create, workload("web", **spec))
