"""Readers and waits that the workload scenarios share."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from datetime import datetime

import pytest

from harness import ApiError, Resource, condition, eventually, is_ready


def name_of(body: dict) -> str:
    return body["metadata"]["name"]


def uid_of(body: dict) -> str:
    return body["metadata"]["uid"]


def names(bodies: list[dict]) -> set[str]:
    return set(map(name_of, bodies))


def uids(bodies: list[dict]) -> set[str]:
    return set(map(uid_of, bodies))


def image_of(body: dict) -> str:
    """The image of a pod, or of a workload's template."""
    return body["spec"].get("template", body)["spec"]["containers"][0]["image"]


def images(bodies: list[dict]) -> list[str]:
    return sorted(map(image_of, bodies))


def controller_of(body: dict) -> str | None:
    """The uid of the controlling owner."""
    return next(
        (r["uid"] for r in body["metadata"].get("ownerReferences") or [] if r.get("controller")), None
    )


def is_live(body: dict) -> bool:
    return "deletionTimestamp" not in body["metadata"]


def serving(pods: list[dict]) -> list[dict]:
    return [p for p in pods if is_live(p) and is_ready(p)]


def seconds(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp.replace("Z", "+00:00")).timestamp()


def scale(resource: Resource, name: str, replicas: int) -> None:
    resource.patch(f"{name}/scale", {"spec": {"replicas": replicas}})


def set_image(resource: Resource, name: str, image: str) -> None:
    resource.patch(
        name,
        {"spec": {"template": {"spec": {"containers": [{"name": "main", "image": image}]}}}},
        how="strategic",
    )


def reaches(resource: Resource, name: str, **wanted) -> dict:
    """Waits for a status that describes the current spec and has these fields. An absent count is 0."""

    def check():
        body = resource.get(name)
        status = body["status"]
        if body["kind"] != "Job":
            assert status["observedGeneration"] == body["metadata"]["generation"], status
        assert {field: status.get(field, 0) for field in wanted} == wanted, f"wanted {wanted} in {status}"
        return body

    return eventually(check)


def gets_condition(
    resource: Resource, name: str, kind: str, status: str = "True", reason: str | None = None, **wait
) -> dict:
    def check():
        body = resource.get(name)
        found = condition(body, kind)
        assert found.get("status") == status and reason in (None, found.get("reason")), body["status"]
        return body

    return eventually(check, **wait)


def running(api, count: int) -> list[dict]:
    """Waits for exactly that many live pods in phase Running, and returns them."""

    def check():
        pods = [p for p in api.pods.live() if p["status"].get("phase") == "Running"]
        assert len(pods) == count, f"wanted {count} running pods, found {names(pods)}"
        return pods

    return eventually(check)


def set_state(nodes, name: str, state: str) -> None:
    """Reports a pod's state once its node has started it."""
    eventually(
        lambda: (p := nodes.api.pods.find(name)) and is_live(p) and p["status"].get("phase") == "Running"
    )
    nodes.report(name, state)


def assert_invalid(write: Callable, *args) -> None:
    with pytest.raises(ApiError) as refusal:
        write(*args)
    assert (refusal.value.code, refusal.value.reason) == (422, "Invalid"), refusal.value


@contextlib.contextmanager
def history(resource: Resource) -> Iterator[list[list[dict]]]:
    """Records every state of a collection from a watch. The list is complete when the block ends."""
    page = resource.page()
    states, ended = [page["items"]], threading.Event()
    events = resource.watch(timeoutSeconds=240, resourceVersion=page["metadata"]["resourceVersion"])

    def record():
        current = {uid_of(body): body for body in page["items"]}
        with contextlib.suppress(OSError), contextlib.closing(events):
            for event in events:
                if ended.is_set() or event["type"] == "ERROR":
                    return
                if event["type"] == "DELETED":
                    del current[uid_of(event["object"])]
                else:
                    current[uid_of(event["object"])] = event["object"]
                states.append(list(current.values()))

    def versions(bodies):
        return {(uid_of(body), body["metadata"]["resourceVersion"]) for body in bodies}

    def caught_up():
        assert versions(resource.list()) == versions(states[-1]), (
            "the watch does not lead to the listed state"
        )
        return True

    threading.Thread(target=record, daemon=True).start()
    try:
        yield states
        eventually(caught_up)
    finally:
        ended.set()


def ever_seen(states: list[list[dict]]) -> list[dict]:
    """The last version of each object in a history, in order of appearance."""
    return list({uid_of(body): body for state in states for body in state}.values())
