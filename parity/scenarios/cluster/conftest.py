"""Fixtures for objects that outlive the test's namespace."""

import pytest

from harness import condition, eventually


@pytest.fixture
def create_global(api):
    """`create_global(collection, body)` creates a cluster-wide object and deletes it after the test."""
    paths = []

    def create(collection, body):
        paths.append(f"{collection.path}/{body['metadata']['name']}")
        return collection.create(body)

    yield create
    for path in reversed(paths):
        api.raw("DELETE", path)


@pytest.fixture
def widgets(api, create_global):
    """The collection of a namespaced custom resource that only this test knows."""
    group = f"{api.namespace}.example.com"
    name = f"widgets.{group}"
    create_global(
        api.customresourcedefinitions,
        {
            "metadata": {"name": name},
            "spec": {
                "group": group,
                "scope": "Namespaced",
                "names": {"plural": "widgets", "kind": "Widget"},
                "versions": [
                    {
                        "name": "v1",
                        "served": True,
                        "storage": True,
                        "schema": {"openAPIV3Schema": {"type": "object"}},
                    }
                ],
            },
        },
    )
    eventually(lambda: condition(api.customresourcedefinitions.get(name), "Established")["status"] == "True")
    collection = api.resource(f"{group}/v1", "Widget", "widgets")
    eventually(lambda: api.raw("GET", collection.path).ok)
    return collection
