"""Taints, affinities and spreading decide among the nodes that have room."""

from collections import Counter

import pytest

from harness import eventually, workload

HOST, ZONE = "kubernetes.io/hostname", "topology.kubernetes.io/zone"
REQUIRED, PREFERRED = (
    "requiredDuringSchedulingIgnoredDuringExecution",
    "preferredDuringSchedulingIgnoredDuringExecution",
)


def has(key, operator, *values):
    return {"key": key, "operator": operator, "values": list(values)}


def near(app, topology):
    return {"labelSelector": {"matchLabels": {"app": app}}, "topologyKey": topology}


def add_zones(api, pool, letters):
    """Adds a node for each letter and returns node -> letter."""
    return {pool.add({ZONE: f"{api.namespace}-{letter}"}): letter for letter in letters}


def test_no_schedule_taint_admits_only_pods_that_tolerate_it(pool):
    node = pool.add(taints=[{"key": "team", "value": "red", "effect": "NoSchedule"}])
    for name, tolerations in {
        "none": [],
        "other-value": [{"key": "team", "value": "blue"}],
        "other-effect": [{"key": "team", "value": "red", "effect": "NoExecute"}],
    }.items():
        pool.reject(name, tolerations=tolerations)
    for name, toleration in {
        "exact": {"key": "team", "value": "red", "effect": "NoSchedule"},
        "any-effect": {"key": "team", "value": "red"},
        "any-value": {"key": "team", "operator": "Exists"},
    }.items():
        assert pool.place(name, tolerations=[toleration]) == node


def test_prefer_no_schedule_taint_makes_a_node_the_last_resort(pool):
    reluctant = pool.add(taints=[{"key": "spare", "effect": "PreferNoSchedule"}])
    willing = pool.add(pods="3")
    assert [pool.place(name) for name in "abcd"] == [willing, willing, willing, reluctant]


def test_required_node_affinity_ands_expressions_and_ors_terms(pool):
    def requiring(*terms):
        return {
            "nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [{"matchExpressions": term} for term in terms]}}
        }

    ssd, hdd, bare = (
        pool.add({"disk": "ssd", "rank": "10"}),
        pool.add({"disk": "hdd", "rank": "9"}),
        pool.add(),
    )
    for name, terms, expected in [
        ("in", [[has("disk", "In", "tape", "hdd")]], hdd),
        ("not-in", [[has("disk", "NotIn", "ssd", "hdd")]], bare),
        ("absent", [[has("disk", "DoesNotExist")]], bare),
        ("greater", [[has("rank", "Gt", "9")]], ssd),
        ("less", [[has("rank", "Lt", "10")]], hdd),
        ("and", [[has("disk", "Exists"), has("disk", "NotIn", "hdd")]], ssd),
        ("or", [[has("disk", "In", "tape")], [has("disk", "In", "ssd")]], ssd),
    ]:
        assert pool.place(name, affinity=requiring(*terms)) == expected, name
    pool.reject("nowhere", affinity=requiring([has("disk", "In", "ssd"), has("rank", "Lt", "10")]))


def test_preferred_node_affinity_is_followed_by_weight_while_there_is_room(pool):
    second, best, last = (
        pool.add({"disk": "hdd"}, pods="2"),
        pool.add({"disk": "ssd"}, pods="2"),
        pool.add(pods="2"),
    )
    affinity = {
        "nodeAffinity": {
            PREFERRED: [
                {"weight": weight, "preference": {"matchExpressions": [has("disk", "In", disk)]}}
                for disk, weight in [("hdd", 50), ("ssd", 100)]
            ]
        }
    }
    assert [pool.place(name, affinity=affinity) for name in "abcde"] == [best, best, second, second, last]


def test_pod_affinity_waits_for_its_partner_and_joins_its_zone(api, pool):
    zones = add_zones(api, pool, "abbc")
    affinity = {"podAffinity": {REQUIRED: [near("db", ZONE)]}}
    pool.reject("early", affinity=affinity)
    _, host, neighbour, _ = zones
    pool.place("db", labels={"app": "db"}, on=host)
    assert zones[pool.node_of("early")] == "b"
    assert {zones[pool.place(name, affinity=affinity)] for name in "xyz"} == {"b"}
    assert pool.place("next-door", affinity=affinity, on=neighbour) == neighbour


@pytest.mark.parametrize("topology, domains", [(HOST, 3), (ZONE, 2)])
def test_pod_anti_affinity_allows_one_pod_in_each_domain(api, pool, topology, domains):
    zones = add_zones(api, pool, "aab")
    fields = {"labels": {"app": "db"}, "affinity": {"podAntiAffinity": {REQUIRED: [near("db", topology)]}}}
    for n in range(domains):
        pool.submit(f"p{n}", **fields)
    chosen = {pool.node_of(f"p{n}") for n in range(domains)}
    assert len(chosen) == domains and {zones[node] for node in chosen} == {"a", "b"}
    pool.reject("surplus", **fields)


def test_topology_spread_keeps_zones_within_the_allowed_skew(api, pool):
    zones = add_zones(api, pool, "aaab")
    small = pool.add({ZONE: f"{api.namespace}-c"}, pods="2")
    zones[small] = "c"
    pool.add()  # in no zone, so it takes none of these pods

    def spread(otherwise):
        return {
            "labels": {"app": "web"},
            "topologySpreadConstraints": [near("web", ZONE) | {"maxSkew": 1, "whenUnsatisfiable": otherwise}],
        }

    for n in range(8):
        pool.submit(f"p{n}", **spread("DoNotSchedule"))
    assert Counter(zones.get(pool.node_of(f"p{n}")) for n in range(8)) == {"a": 3, "b": 3, "c": 2}
    pool.reject("strict", **spread("DoNotSchedule"))
    assert pool.place("lenient", **spread("ScheduleAnyway")) != small


def test_replicas_are_spread_over_nodes_by_default(api, nodes, pool):
    everywhere = {pool.add() for _ in range(3)}
    api.replicasets.create(workload("web", "idle", nodes.only, replicas=9))
    eventually(lambda: len(pool.placements()) == 9)
    load = Counter(pool.placements().values())
    assert set(load) == everywhere and max(load.values()) <= 5
