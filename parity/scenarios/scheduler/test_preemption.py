"""A pod that finds no room takes it from pods of lower priority."""

import pytest

from harness import condition, eventually, pod, stays

ONE_CPU = {"cpu": "1"}


@pytest.fixture
def priority(api):
    """`priority(value)` makes a PriorityClass and returns the pod spec field that names it."""
    names = []

    def create(value, **fields):
        names.append(f"{api.namespace}-{len(names)}")
        api.priorityclasses.create({"metadata": {"name": names[-1]}, "value": value, **fields})
        probe = {"apiVersion": "v1", "kind": "Pod", **pod("probe", priorityClassName=names[-1])}
        eventually(
            lambda: api.raw("POST", api.pods.path, params={"dryRun": "All"}, json=probe).ok
        )  # the class is usable
        return {"priorityClassName": names[-1]}

    yield create
    for name in names:
        api.priorityclasses.delete(name)


def test_preemption_takes_the_lowest_priorities_and_no_more_than_needed(pool, priority):
    node = pool.add(cpu="4")
    for value in (30, 10, 40, 20):
        pool.place(f"p{value}", ONE_CPU, **priority(value))
    assert pool.place("urgent", {"cpu": "2"}, **priority(100)) == node
    stays(lambda: set(pool.placements()) == {"urgent", "p30", "p40"}, 1)


def test_preemptor_is_nominated_and_waits_for_its_victim_to_stop(api, nodes, pool, priority):
    node = pool.add(cpu="1")
    pool.place("victim", ONE_CPU)
    nodes.finish_deletions = False
    assert pool.submit("urgent", ONE_CPU, **priority(100))["spec"]["priority"] == 100
    eventually(lambda: api.pods.get("urgent")["status"]["nominatedNodeName"] == node)
    eventually(lambda: api.pods.get("victim")["metadata"]["deletionTimestamp"])
    assert condition(api.pods.get("victim"), "DisruptionTarget")["reason"] == "PreemptionByScheduler"
    pool.submit("opportunist", ONE_CPU)
    stays(lambda: not pool.placements())
    nodes.finish_deletions = True
    assert pool.node_of("urgent") == node
    assert pool.placements() == {"urgent": node}


@pytest.mark.parametrize(
    "value, policy", [(50, "PreemptLowerPriority"), (100, "Never")], ids=["equal priority", "never preempts"]
)
def test_pod_without_the_right_to_preempt_waits(pool, priority, value, policy):
    node = pool.add(cpu="1")
    pool.place("resident", ONE_CPU, **priority(50))
    pool.reject("newcomer", ONE_CPU, **priority(value, preemptionPolicy=policy))
    stays(lambda: pool.placements() == {"resident": node})
