"""The `pool` fixture: a test's own nodes, and what the scheduler does with pods sent to them."""

import pytest

from harness import condition, eventually, pod, stays


class Pool:
    def __init__(self, api, nodes):
        self.api, self.nodes = api, nodes

    def add(self, labels=None, taints=(), **allocatable):
        """Adds a node and returns its name once the scheduler has shown that it can use it."""
        name = self.nodes.add(labels, taints, **allocatable)
        self.place("probe", on=name, tolerations=taints)
        self.api.pods.delete("probe", gracePeriodSeconds=0)
        return name

    def submit(self, name, requests=None, labels=None, on=None, tolerations=(), ports=(), **spec):
        """Creates a pod that stays Pending on its node. `on` selects one node by its hostname label."""
        body = pod(
            name,
            "idle",
            labels,
            **spec,
            tolerations=[*self.nodes.only["tolerations"], *tolerations],
            nodeSelector=self.nodes.only["nodeSelector"] | ({"kubernetes.io/hostname": on} if on else {}),
        )
        requests = requests or {}
        extended = {
            key: amount for key, amount in requests.items() if "/" in key
        }  # these need an equal limit
        body["spec"]["containers"][0] |= {
            "resources": {"requests": requests, "limits": extended},
            "ports": list(ports),
        }
        return self.api.pods.create(body)

    def node_of(self, name):
        return eventually(lambda: self.api.pods.get(name)["spec"]["nodeName"])

    def place(self, name, *args, **fields):
        """Submits a pod and returns the node that it gets."""
        self.submit(name, *args, **fields)
        return self.node_of(name)

    def reject(self, name, *args, **fields):
        """Submits a pod and asserts that the scheduler finds no node for it."""
        self.submit(name, *args, **fields)
        eventually(lambda: condition(self.api.pods.get(name), "PodScheduled")["reason"] == "Unschedulable")
        stays(lambda: name not in self.placements(), 0.5)

    def placements(self):
        """Pod name -> node, for the pods that have one and are not being deleted."""
        return {
            p["metadata"]["name"]: p["spec"]["nodeName"]
            for p in self.api.pods.live()
            if p["spec"].get("nodeName")
        }


@pytest.fixture
def pool(api, nodes):
    return Pool(api, nodes)
