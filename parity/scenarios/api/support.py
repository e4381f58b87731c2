"""What the API scenarios share."""

from contextlib import contextmanager

import pytest

from harness import ApiError, pod

CODES = {
    "BadRequest": 400,
    "Unauthorized": 401,
    "Forbidden": 403,
    "NotFound": 404,
    "AlreadyExists": 409,
    "Conflict": 409,
    "RequestEntityTooLarge": 413,
    "UnsupportedMediaType": 415,
    "Invalid": 422,
}


@contextmanager
def refused(reason: str, field: str | None = None):
    """The block must fail with that reason and its HTTP code, and name `field` or a part of it as a cause."""
    with pytest.raises(ApiError) as caught:
        yield caught
    error = caught.value
    assert (error.code, error.reason) == (CODES[reason], reason), f"expected {reason}, got {error}"
    if field:
        blamed = [cause.get("field", "") for cause in error.status.get("details", {}).get("causes", [])]
        assert any(path.startswith(field) for path in blamed), f"expected {field} among {blamed}"


def config(name: str, labels: dict | None = None, **data: str) -> dict:
    return {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": name, "labels": labels or {}},
        "data": data,
    }


def idle_pod(name: str, **fields) -> dict:
    """A pod that no scheduler picks up, so only the test writes to it."""
    return pod(name, schedulerName="nobody", **fields)


def names(items: list[dict]) -> list[str]:
    return sorted(item["metadata"]["name"] for item in items)


def version(body: dict) -> str:
    return body["metadata"]["resourceVersion"]


def part(actual, wanted):
    """`actual` cut down to the keys of `wanted`, so that `part(a, w) == w` allows further fields."""
    if isinstance(actual, dict) and isinstance(wanted, dict):
        return {key: part(actual[key], value) for key, value in wanted.items() if key in actual}
    if isinstance(actual, list) and isinstance(wanted, list) and len(actual) == len(wanted):
        return [part(*pair) for pair in zip(actual, wanted, strict=True)]
    return actual
