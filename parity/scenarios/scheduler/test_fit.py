"""A pod goes only where there is room for it, and otherwise waits and says why."""

from collections import Counter

import pytest

from harness import ApiError, condition, eventually, stays, workload


@pytest.mark.parametrize(
    "resource, little, enough",
    [
        ("cpu", "1999m", "2"),
        ("memory", "1G", "1Gi"),
        ("ephemeral-storage", "9Gi", "10Gi"),
        ("example.com/gpu", "1", "2"),
    ],
)
def test_requests_must_fit_what_is_left_of_a_node(pool, resource, little, enough):
    pool.add(**{resource: little})
    large = pool.add(**{resource: enough})
    assert pool.place("a", {resource: enough}) == large
    pool.reject("b", {resource: enough})


@pytest.mark.parametrize(
    "before_main, needed",
    [
        ([("init", 3), ("init", 2)], 3),
        ([("sidecar", 2)], 3),
        ([("sidecar", 1), ("init", 3)], 4),
        ([("init", 3), ("sidecar", 1)], 3),
    ],
    ids=[
        "largest init",
        "sidecar adds up",
        "sidecar runs beside a later init",
        "but not beside an earlier one",
    ],
)
def test_pod_needs_the_peak_of_its_init_sidecar_and_main_containers(pool, before_main, needed):
    containers = [
        {
            "name": f"c{n}",
            "image": "idle",
            "resources": {"requests": {"cpu": str(cpu)}},
            "restartPolicy": "Always" if role == "sidecar" else None,
        }
        for n, (role, cpu) in enumerate(before_main)
    ]
    pool.add(cpu=f"{needed * 1000 - 1}m")
    pool.reject("a", {"cpu": "1"}, initContainers=containers)
    exact = pool.add(cpu=str(needed))
    assert pool.node_of("a") == exact


def test_burst_of_pods_fills_nodes_without_overcommitting_them(api, nodes, pool):
    room = {pool.add(cpu=str(cpu)): cpu * 2 for cpu in (2, 3, 5)}
    body = workload("web", "idle", nodes.only, replicas=30)
    body["spec"]["template"]["spec"]["containers"][0]["resources"] = {"requests": {"cpu": "500m"}}
    api.replicasets.create(body)
    eventually(
        lambda: (
            Counter(condition(p, "PodScheduled")["status"] for p in api.pods.list())
            == {"True": 20, "False": 10}
        )
    )
    stays(lambda: Counter(pool.placements().values()) == room)


def test_full_node_takes_a_waiting_pod_when_another_leaves(api, pool):
    node = pool.add(pods="2")
    assert pool.place("a") == pool.place("b") == node
    pool.reject("c")
    api.pods.delete("a")
    assert pool.node_of("c") == node


def test_host_port_is_given_out_once_for_each_node_and_protocol(pool):
    def port(number, protocol="TCP"):
        return [{"containerPort": 80, "hostPort": number, "protocol": protocol}]

    both = {pool.add(), pool.add()}
    assert {pool.place(name, ports=port(8080)) for name in "ab"} == both
    pool.reject("clash", ports=port(8080))
    assert pool.place("other-protocol", ports=port(8080, "UDP")) in both
    assert pool.place("other-number", ports=port(8081)) in both


def test_unschedulable_pod_says_so_and_is_placed_when_a_node_appears(api, nodes, pool):
    pool.add(cpu="1")
    pool.reject("a", {"cpu": "2"})
    waiting = api.pods.get("a")
    assert (waiting["status"]["phase"], condition(waiting, "PodScheduled")["status"]) == ("Pending", "False")

    def events():
        return {(e["type"], e["reason"]) for e in api.events.list(fieldSelector="involvedObject.name=a")}

    eventually(lambda: ("Warning", "FailedScheduling") in events())
    large = nodes.add(cpu="2")
    assert pool.node_of("a") == large
    assert condition(api.pods.get("a"), "PodScheduled")["status"] == "True"
    eventually(lambda: ("Normal", "Scheduled") in events())


def test_gated_pod_waits_until_its_last_gate_is_removed(api, pool):
    node = pool.add()
    pool.submit("a", schedulingGates=[{"name": "example.com/one"}, {"name": "example.com/two"}])
    eventually(lambda: condition(api.pods.get("a"), "PodScheduled")["reason"] == "SchedulingGated")
    api.pods.patch("a", {"spec": {"schedulingGates": [{"name": "example.com/two"}]}})
    stays(lambda: not pool.placements())
    api.pods.patch("a", {"spec": {"schedulingGates": None}})
    assert pool.node_of("a") == node


def test_pod_of_another_scheduler_is_left_alone(api, pool):
    node = pool.add()
    pool.submit("foreign", schedulerName="another")
    pool.place("ordinary")
    stays(lambda: pool.placements() == {"ordinary": node})
    assert not condition(api.pods.get("foreign"), "PodScheduled")


def test_binding_assigns_a_node_once(api, pool):
    def bind(node):
        api.call(
            "POST",
            f"{api.pods.path}/a/binding",
            json={
                "apiVersion": "v1",
                "kind": "Binding",
                "metadata": {"name": "a"},
                "target": {"kind": "Node", "name": node},
            },
        )

    first, second = pool.add(), pool.add()
    pool.submit("a", schedulerName="another")
    bind(first)
    assert condition(api.pods.get("a"), "PodScheduled")["status"] == "True"
    with pytest.raises(ApiError) as refused:
        bind(second)
    assert refused.value.code == 409
    assert pool.placements() == {"a": first}
