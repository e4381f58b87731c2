"""A ResourceQuota reports what a namespace uses and refuses what would exceed it."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import ApiError, condition, eventually, is_ready, pod, stays, workload


def limit(api, hard, **spec):
    api.resourcequotas.create({"metadata": {"name": "quota"}, "spec": {"hard": hard, **spec}})
    eventually(
        lambda: api.resourcequotas.get("quota")["status"]["hard"] == hard and used(api).keys() == hard.keys()
    )
    time.sleep(0.5)  # enforcement may trail the status by a moment


def used(api):
    return api.resourcequotas.get("quota")["status"]["used"]


def sized(name, nodes, **resources):
    body = pod(name, **nodes.only)
    body["spec"]["containers"][0]["resources"] = resources
    return body


def outcome(collection, body):
    try:
        collection.create(body)
        return 201
    except ApiError as error:
        return error.code


def test_status_sums_the_requests_and_limits_of_pods(api, nodes):
    limit(api, {"pods": "5", "requests.cpu": "2", "requests.memory": "4Gi", "limits.memory": "8Gi"})
    assert set(used(api).values()) == {"0"}
    api.pods.create(sized("a", nodes, requests={"cpu": "250m", "memory": "256Mi"}, limits={"memory": "1Gi"}))
    api.pods.create(sized("b", nodes, requests={"cpu": "1", "memory": "768Mi"}, limits={"memory": "2Gi"}))
    eventually(
        lambda: (
            used(api)
            == {"pods": "2", "requests.cpu": "1250m", "requests.memory": "1Gi", "limits.memory": "3Gi"}
        )
    )


def test_pod_is_refused_if_it_exceeds_the_quota_or_does_not_state_its_share(api, nodes):
    limit(api, {"requests.cpu": "1"})
    for name, requests, code in [
        ("first", {"cpu": "600m"}, 201),
        ("too-big", {"cpu": "401m"}, 403),
        ("unstated", {}, 403),
        ("exact", {"cpu": "400m"}, 201),
    ]:
        assert outcome(api.pods, sized(name, nodes, requests=requests)) == code, name
    assert {p["metadata"]["name"] for p in api.pods.list()} == {"first", "exact"}


def test_concurrent_creates_never_exceed_the_quota(api, nodes):
    limit(api, {"pods": "5"})
    clients = [api.within(api.namespace) for _ in range(20)]
    with ThreadPoolExecutor(len(clients)) as pool:
        codes = list(
            pool.map(lambda n: outcome(clients[n].pods, pod(f"p{n}", **nodes.only)), range(len(clients)))
        )
    assert set(codes) <= {201, 403, 409}
    assert 1 <= codes.count(201) == len(api.pods.list()) <= 5


@pytest.mark.parametrize("ending", ["deleted", "succeeded", "failed"])
def test_pod_gives_its_share_back_when_it_ends(api, nodes, ending):
    nodes.add()
    limit(api, {"pods": "1", "requests.cpu": "1"})
    successor = sized("b", nodes, requests={"cpu": "1"})
    api.pods.create(sized("a", nodes, requests={"cpu": "1"}))
    eventually(lambda: is_ready(api.pods.get("a")))
    assert outcome(api.pods, successor) == 403
    if ending == "deleted":
        api.pods.delete("a")
    else:
        nodes.report("a", ending)
    eventually(lambda: used(api) == {"pods": "0", "requests.cpu": "0"})
    eventually(lambda: outcome(api.pods, successor) == 201)


@pytest.mark.parametrize(
    "key, plural, build",
    [
        ("count/deployments.apps", "deployments", lambda name: workload(name, replicas=0)),
        (
            "count/services",
            "services",
            lambda name: {"metadata": {"name": name}, "spec": {"ports": [{"port": 80}]}},
        ),
    ],
    ids=["deployments", "services"],
)
def test_count_quota_limits_the_objects_of_a_kind(api, key, plural, build):
    collection = getattr(api, plural)
    limit(api, {key: "2"})
    assert [outcome(collection, build(name)) for name in "abc"] == [201, 201, 403]
    eventually(lambda: used(api) == {key: "2"})
    collection.delete("a")
    eventually(lambda: outcome(collection, build("c")) == 201)


@pytest.mark.parametrize(
    "scope, covered, exempt",
    [
        ("BestEffort", "plain", "requesting"),
        ("NotBestEffort", "requesting", "plain"),
        ("Terminating", "deadline", "plain"),
        ("NotTerminating", "plain", "deadline"),
    ],
)
def test_scoped_quota_counts_only_the_pods_in_its_scope(api, nodes, scope, covered, exempt):
    build = {
        "plain": lambda name: pod(name, **nodes.only),
        "requesting": lambda name: sized(name, nodes, requests={"cpu": "100m"}),
        "deadline": lambda name: pod(name, activeDeadlineSeconds=600, **nodes.only),
    }
    limit(api, {"pods": "1"}, scopes=[scope])
    attempts = zip("abcd", [exempt, covered, covered, exempt], strict=True)
    assert [outcome(api.pods, build[sort](name)) for name, sort in attempts] == [201, 201, 403, 201]
    eventually(lambda: used(api) == {"pods": "1"})


def test_replica_set_stalls_at_the_quota_and_resumes_when_it_is_raised(api, nodes):
    def failure():
        return condition(api.replicasets.get("web"), "ReplicaFailure")

    limit(api, {"pods": "2"})
    api.replicasets.create(workload("web", replicas=4, pod_fields=nodes.only))
    eventually(
        lambda: (
            (failure()["status"], failure()["reason"]) == ("True", "FailedCreate")
            and len(api.pods.list()) == 2
        )
    )
    stays(lambda: len(api.pods.list()) == 2, 1)
    api.resourcequotas.patch("quota", {"spec": {"hard": {"pods": "4"}}})
    eventually(lambda: len(api.pods.list()) == 4 and failure().get("status") != "True", within=90)
