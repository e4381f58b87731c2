"""Nodes played by the test: they heartbeat and report pod status, and run nothing."""

import itertools
import threading
import time
from datetime import UTC, datetime

from .api import Api, ApiError, Json

HEARTBEAT_SECONDS = 5
# The first container's image, up to its tag, picks the state; any other image is left Pending.
STATE_OF_IMAGE = {"ready": "ready", "unready": "unready", "succeed": "succeeded", "fail": "failed"}


def now(fraction: str = "") -> str:
    return datetime.now(UTC).strftime(f"%Y-%m-%dT%H:%M:%S{fraction}Z")


class ScriptedNodes:
    """Plays the node agent for one namespace.

    The nodes carry a label and a taint that are private to the namespace, so tests can share a
    cluster. `self.only` holds the pod spec fields that send a pod to these nodes.
    """

    def __init__(self, api: Api) -> None:
        self.api = api.within(api.namespace)
        self.names: list[str] = []
        self.silent: set[str] = set()  # nodes that have stopped answering
        self.finish_deletions = True
        self.only = {
            "nodeSelector": {"parity/pool": api.namespace},
            "tolerations": [{"key": "parity/pool", "value": api.namespace, "effect": "NoSchedule"}],
        }
        self._leases = api.within("kube-node-lease").leases
        self._addresses = (f"10.244.{n // 250}.{n % 250 + 2}" for n in itertools.count())
        self._stop = threading.Event()
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def add(self, labels: Json | None = None, taints: list[Json] | None = None, **allocatable: str) -> str:
        """Registers a Ready node and returns its name."""
        pool, name = self.api.namespace, f"{self.api.namespace}-n{len(self.names)}"
        capacity = {"cpu": "64", "memory": "256Gi", "pods": "110", **allocatable}
        self.api.nodes.create(
            {
                "metadata": {
                    "name": name,
                    "labels": {"parity/pool": pool, "kubernetes.io/hostname": name, **(labels or {})},
                },
                "spec": {
                    "taints": [{"key": "parity/pool", "value": pool, "effect": "NoSchedule"}, *(taints or [])]
                },
                "status": {"capacity": capacity, "allocatable": capacity, "conditions": [self._node_ready()]},
            }
        )
        self._leases.create(
            {
                "metadata": {"name": name},
                "spec": {"holderIdentity": name, "leaseDurationSeconds": 40, "renewTime": now(".%f")},
            }
        )
        self.names.append(name)
        return name

    def revive(self, name: str) -> None:
        self.silent.discard(name)
        self.api.nodes.patch(f"{name}/status", {"status": {"conditions": [self._node_ready()]}})

    def report(self, name: str, state: str, exit_code: int = 1) -> None:
        """Sets a pod to ready, unready, succeeded or failed."""
        self._report(self.api.pods.get(name), state, exit_code)

    def close(self) -> None:
        self._stop.set()
        self._thread.join()
        for name in self.names:
            for collection in (self.api.nodes, self._leases):
                self.api.raw("DELETE", f"{collection.path}/{name}")
        if self._error:
            raise self._error

    @staticmethod
    def _node_ready() -> Json:
        return {
            "type": "Ready",
            "status": "True",
            "reason": "KubeletReady",
            "lastHeartbeatTime": now(),
            "lastTransitionTime": now(),
        }

    def _report(self, pod: Json, state: str, exit_code: int = 1) -> None:
        done, ready = state in ("succeeded", "failed"), state == "ready"
        address = pod["status"].get("podIP") or next(self._addresses)
        container_state = (
            {"running": {"startedAt": now()}}
            if not done
            else {
                "terminated": {
                    "exitCode": exit_code if state == "failed" else 0,
                    "startedAt": now(),
                    "finishedAt": now(),
                }
            }
        )
        self.api.pods.patch(
            f"{pod['metadata']['name']}/status",
            {
                "metadata": {"uid": pod["metadata"]["uid"]},
                "status": {
                    "phase": state.title() if done else "Running",
                    "podIP": address,
                    "podIPs": [{"ip": address}],
                    "startTime": pod["status"].get("startTime") or now(),
                    "conditions": [
                        {"type": kind, "status": str(ready), "lastTransitionTime": now()}
                        for kind in ("Ready", "ContainersReady")
                    ],
                    "containerStatuses": [
                        {
                            "name": c["name"],
                            "image": c["image"],
                            "imageID": "",
                            "ready": ready,
                            "restartCount": 0,
                            "state": container_state,
                        }
                        for c in pod["spec"]["containers"]
                    ],
                },
            },
            how="strategic",
        )

    def _sync_pod(self, pod: Json) -> None:
        meta, phase = pod["metadata"], pod["status"].get("phase")
        if "deletionTimestamp" in meta:
            if not self.finish_deletions:
                return
            if phase not in ("Succeeded", "Failed"):
                self._report(pod, "failed", 143)
            if meta.get("deletionGracePeriodSeconds"):
                self.api.pods.delete(meta["name"], gracePeriodSeconds=0, preconditions={"uid": meta["uid"]})
        elif phase == "Pending" and (
            state := STATE_OF_IMAGE.get(pod["spec"]["containers"][0]["image"].split(":")[0])
        ):
            self._report(pod, state)

    def _run(self) -> None:
        last_heartbeat = time.monotonic()
        while not self._stop.wait(0.1):
            answering = set(self.names) - self.silent
            try:
                if time.monotonic() - last_heartbeat > HEARTBEAT_SECONDS:
                    last_heartbeat = time.monotonic()
                    for name in answering:
                        self._leases.patch(name, {"spec": {"renewTime": now(".%f")}})
                for pod in self.api.pods.list():
                    if pod["spec"].get("nodeName") in answering:
                        self._sync_pod(pod)
            except ApiError as error:
                # The pod was deleted or replaced after it was listed; the next round sees it afresh.
                if error.code not in (404, 409, 422):
                    self._error = error
            except OSError:
                pass  # some scenarios restart the API server
