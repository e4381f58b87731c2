"""The one workload, and the figures that are taken of it. Less is better in each."""

import collections
import json
import statistics
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPResponse
from pathlib import Path

from client import WATCH_SECONDS, connect, watch_from_now
from cluster import Cluster
from harness import ApiError, Json, eventually
from harness.nodes import now

PODS_PER_DEPLOYMENT = 100
PODS_PER_NODE = 50
MAX_PODS_PER_NODE = 110
# With few nodes to a thread, each is renewed within its grace period even when the API is slow.
NODES_PER_HEARTBEAT = 25
BOUND = "spec.nodeName!="
POD = json.loads((Path(__file__).parents[1] / "pod.json").read_text())


def run(cluster: Cluster, pods: int) -> None:
    names = [f"burst-{n}" for n in range(pods // PODS_PER_DEPLOYMENT)]
    measure_start(cluster)
    measure_idle(cluster)
    add_nodes(cluster, max(pods // PODS_PER_NODE, 10))
    measure_reaction(cluster)
    measure_burst(cluster, names)
    measure_list(cluster)
    measure_restart(cluster)
    measure_failover(cluster)
    measure_cascade(cluster, names)
    measure_writes(cluster)
    measure_fanout(cluster)


def measure_start(cluster: Cluster) -> None:
    with cluster.timed("start_to_first_pod"):
        cluster.up()
        eventually(lambda: cluster.api.namespaces.find("default"), 30)
        deploy_one(cluster, "first", fields="")


def measure_idle(cluster: Cluster) -> None:
    time.sleep(cluster.scaled(10))
    before, seconds = cluster.cpu_seconds(), cluster.scaled(20)
    time.sleep(seconds)
    cluster.figures["idle_cpu_percent"] = (cluster.cpu_seconds() - before) / seconds * 100
    cluster.figures["idle_mib"] = cluster.memory_mib()


def add_nodes(cluster: Cluster, count: int) -> None:
    """The nodes renew their Leases and run nothing."""
    nodes, leases = cluster.api.nodes, cluster.new_session("kube-node-lease").leases
    names = [f"node-{n}" for n in range(count)]
    capacity = {"cpu": "16", "memory": "64Gi", "pods": str(MAX_PODS_PER_NODE)}
    for n, name in enumerate(names):
        labels = {"kubernetes.io/hostname": name, "topology.kubernetes.io/zone": f"zone-{n % 3}"}
        ready = {"type": "Ready", "status": "True", "lastHeartbeatTime": now()}
        status = {"capacity": capacity, "allocatable": capacity, "conditions": [ready]}
        nodes.create({"metadata": {"name": name, "labels": labels}, "status": status})
        leases.create({"metadata": {"name": name}, "spec": {"holderIdentity": name, "renewTime": now(".%f")}})

    def heartbeat(share: list[str]) -> None:
        own = cluster.new_session("kube-node-lease").leases
        while not cluster.stopped.wait(10):
            with suppress(OSError, ApiError):  # The restart takes the API away.
                for name in share:
                    own.patch(name, {"spec": {"renewTime": now(".%f")}})

    def are_untainted() -> bool:
        return not any(node.get("spec", {}).get("taints") for node in nodes.page()["items"])

    for start in range(0, count, NODES_PER_HEARTBEAT):
        share = names[start : start + NODES_PER_HEARTBEAT]
        threading.Thread(target=heartbeat, args=(share,), daemon=True).start()
    eventually(are_untainted, 3000)


def measure_reaction(cluster: Cluster) -> None:
    """From posting a Deployment to seeing its pod on a node, 100 times."""
    events, send, samples = watch_from_now(cluster.new_session().pods, BOUND), connect(cluster.api), []
    # A quantile takes two samples.
    for name in (f"single-{n}" for n in range(max(cluster.scaled(100), 2))):
        began = time.monotonic()
        send("POST", cluster.api.deployments.path, deployment(name, 1)).read()
        next(event for event in events if app(event["object"]) == name)
        samples.append((time.monotonic() - began) * 1000)
        time.sleep(0.05)
    cluster.figures["reaction_p50_ms"] = statistics.median(samples)
    cluster.figures["reaction_p95_ms"] = statistics.quantiles(samples, n=20)[-1]


def measure_burst(cluster: Cluster, names: list[str]) -> None:
    """From posting the Deployments to seeing every pod on a node."""
    events, total = watch_from_now(cluster.new_session().pods, BOUND), len(names) * PODS_PER_DEPLOYMENT
    with cluster.metered("burst"), cluster.timed("burst"), ThreadPoolExecutor(1) as pool:
        done = pool.submit(await_events, events, "ADDED", total)
        for name in names:
            cluster.api.deployments.create(deployment(name, PODS_PER_DEPLOYMENT))
        done.result()
    cluster.figures["loaded_mib"] = cluster.memory_mib()
    pods = [pod for pod in cluster.api.pods.page()["items"] if is_of_burst(pod)]
    assert len(pods) == total, f"{len(pods)} pods for {total} replicas"
    pods_by_node = collections.Counter(pod["spec"]["nodeName"] for pod in pods)
    assert max(pods_by_node.values()) <= MAX_PODS_PER_NODE, "a node is overfull"


def measure_list(cluster: Cluster) -> None:
    send, samples = connect(cluster.api), []
    for _ in range(7):
        began = time.monotonic()
        send("GET", cluster.api.pods.path).read()
        samples.append((time.monotonic() - began) * 1000)
    cluster.figures["list_pods_ms"] = statistics.median(samples)


def measure_restart(cluster: Cluster) -> None:
    cluster.check()
    cluster.kill("*")
    time.sleep(1)
    with cluster.timed("crash_restart"):
        cluster.up()
        deploy_one(cluster, "after-restart", fields=BOUND)


def measure_failover(cluster: Cluster) -> None:
    cluster.up(managers=2)
    time.sleep(cluster.scaled(10))
    with cluster.timed("leader_failover"):
        cluster.kill("controller-manager-0")
        deploy_one(cluster, "after-failover", fields="")
    time.sleep(cluster.scaled(10))


def measure_cascade(cluster: Cluster, names: list[str]) -> None:
    events = watch_from_now(cluster.new_session().pods, "")
    with cluster.metered("cascade_delete"), cluster.timed("cascade_delete"), ThreadPoolExecutor(1) as pool:
        done = pool.submit(await_events, events, "DELETED", len(names) * PODS_PER_DEPLOYMENT)
        for name in names:
            cluster.api.deployments.delete(name)
        done.result()


def measure_writes(cluster: Cluster) -> None:
    """16 clients create 8,000 ConfigMaps of 1 KiB. The driver bounds the time, so CPU is the figure."""

    def write(client: int) -> None:
        send = connect(cluster.api)
        for n in range(cluster.scaled(500)):
            send("POST", cluster.api.configmaps.path, config_map(f"write-{client}-{n}", "")).read()

    with cluster.metered("writes"), ThreadPoolExecutor(16) as pool:
        list(pool.map(write, range(16)))


def measure_fanout(cluster: Cluster) -> None:
    """200 watchers each receive 300 updates."""
    maps = cluster.new_session("kube-public").configmaps
    watchers, updates = cluster.scaled(200), cluster.scaled(300)
    first = maps.create(config_map("shared", ""))["metadata"]["resourceVersion"]

    def watch(revision: str) -> HTTPResponse:
        query = f"watch=true&fieldSelector=metadata.name%3Dshared&resourceVersion={revision}"
        return connect(cluster.api)("GET", f"{maps.path}?{query}")

    def drain(stream: HTTPResponse) -> None:
        last = b""
        for _ in range(updates):
            while not (line := stream.readline()):  # It was dropped as slow.
                stream = watch(json.loads(last)["object"]["metadata"]["resourceVersion"] if last else first)
            assert b"MODIFIED" in line, line
            last = line
        stream.close()

    streams, send = [watch(first) for _ in range(watchers)], connect(cluster.api)
    with cluster.metered("fanout"), ThreadPoolExecutor(watchers) as pool:
        drained = pool.map(drain, streams)
        for n in range(updates):
            send("PUT", f"{maps.path}/shared", config_map("shared", str(n))).read()
        list(drained)


def deploy_one(cluster: Cluster, name: str, fields: str) -> None:
    """Returns once the Deployment has a pod that matches `fields`."""
    cluster.api.deployments.create(deployment(name, 1))
    event = next(cluster.api.pods.watch(WATCH_SECONDS, labelSelector=f"app={name}", fieldSelector=fields))
    assert event["type"] == "ADDED", event


def await_events(events: Iterator[Json], kind: str, count: int) -> None:
    seen: set[str] = set()
    while len(seen) < count:
        event = next(events)
        if event["type"] == kind and is_of_burst(event["object"]):
            seen.add(event["object"]["metadata"]["uid"])


def deployment(name: str, replicas: int) -> Json:
    labels = {"app": name}
    template = {"metadata": {"labels": labels}, "spec": POD}
    spec = {"replicas": replicas, "selector": {"matchLabels": labels}, "template": template}
    return {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}, "spec": spec}


def config_map(name: str, value: str) -> Json:
    data = {"value": value.ljust(1024, "x")}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data}


def app(pod: Json) -> str:
    return str(pod["metadata"]["labels"]["app"])


def is_of_burst(pod: Json) -> bool:
    return app(pod).startswith("burst-")
