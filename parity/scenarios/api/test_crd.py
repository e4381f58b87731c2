"""Custom resources: a CustomResourceDefinition adds a kind that behaves like a built-in one."""

import pytest

from harness import condition, eventually
from scenarios.api.support import names, refused, version

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
ANYTHING = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}


def fields(**properties):
    return {"type": "object", "properties": properties}


def served(spec=ANYTHING, name="v1", **options):
    """One entry of a definition's `versions`."""
    return {
        "name": name,
        "served": True,
        "storage": True,
        "schema": {"openAPIV3Schema": fields(spec=spec, status=ANYTHING)},
        **options,
    }


def widget(name="one", **spec):
    return {"metadata": {"name": name}, "spec": spec}


@pytest.fixture
def group(api):
    return f"{api.namespace}.example.com"


@pytest.fixture
def define(api, group):
    """Defines the kind Widget with the given versions and returns its v1 collection."""
    name = f"widgets.{group}"

    def establish(*versions):
        api.customresourcedefinitions.create(
            {
                "metadata": {"name": name},
                "spec": {
                    "group": group,
                    "scope": "Namespaced",
                    "versions": list(versions),
                    "names": {"kind": "Widget", "plural": "widgets", "shortNames": [f"{api.namespace}w"]},
                },
            }
        )
        eventually(
            lambda: condition(api.customresourcedefinitions.get(name), "Established").get("status") == "True"
        )
        widgets = api.resource(f"{group}/v1", "Widget", "widgets")
        eventually(lambda: api.raw("GET", widgets.path, params={"resourceVersion": "0"}).ok)
        return widgets

    yield establish
    api.raw("DELETE", f"{api.customresourcedefinitions.path}/{name}")


def test_defined_kind_is_stored_listed_and_watched(define):
    widgets = define(served())
    listed = widgets.page()
    assert (listed["kind"], listed["items"]) == ("WidgetList", [])
    events = widgets.watch(resourceVersion=version(listed))
    created = widgets.create(widget(size=1, parts=[{"big": 2**53 + 1, "ratio": 0.5}]))
    assert widgets.patch("one", {"spec": {"size": 2}})["spec"] == {
        "size": 2,
        "parts": [{"big": 2**53 + 1, "ratio": 0.5}],
    }
    with refused("Conflict"):
        widgets.replace(created)
    with refused("UnsupportedMediaType"):
        widgets.patch("one", {"spec": {"size": 3}}, "strategic")
    widgets.delete("one")
    assert [next(events)["type"] for _ in range(3)] == ["ADDED", "MODIFIED", "DELETED"]


def test_defined_kind_appears_in_discovery(api, group, define):
    define(served())
    entry = eventually(lambda: {g["name"]: g for g in api.call("GET", "/apis")["groups"]}[group])
    assert entry["preferredVersion"]["groupVersion"] == f"{group}/v1"
    [resource] = eventually(
        lambda: api.raw("GET", f"/apis/{group}/v1").ok and api.call("GET", f"/apis/{group}/v1")["resources"]
    )
    assert (resource["name"], resource["singularName"], resource["kind"]) == ("widgets", "widget", "Widget")
    assert (resource["namespaced"], resource["shortNames"]) == (True, [f"{api.namespace}w"])
    assert {"create", "get", "list", "watch", "update", "patch", "delete", "deletecollection"} <= set(
        resource["verbs"]
    )


def test_unsound_definitions_are_refused(define):
    for versions, field in [
        ([served(fields(untyped={"minimum": 1}))], "spec"),
        ([served(fields(size=INTEGER | {"default": "large"}))], "spec"),
        (
            [served(fields(size=INTEGER) | {"x-kubernetes-validations": [{"rule": "self.absent > 1"}]})],
            "spec",
        ),
        ([served(), served(name="v2")], "spec.versions"),
    ]:
        with refused("Invalid", field):
            define(*versions)


def test_schema_is_enforced_on_create_and_update(define):
    widgets = define(
        served(
            fields(
                size=INTEGER | {"minimum": 1, "maximum": 9},
                colour=STRING | {"enum": ["red", "blue"]},
                code=STRING | {"pattern": "^[A-Z]+$", "maxLength": 3},
                tags={"type": "array", "items": STRING, "maxItems": 2},
            )
            | {"required": ["size"]}
        )
    )
    widgets.create(widget(size=9, colour="red", code="ABC", tags=["a", "b"]))
    with refused("Invalid", "spec.size"):
        widgets.create(widget("two", colour="red"))
    for field, value in [
        ("size", 0),
        ("size", 10),
        ("size", "1"),
        ("size", 1.5),
        ("colour", "green"),
        ("code", "abc"),
        ("code", "ABCD"),
        ("tags", ["a", "b", "c"]),
        ("tags", [1]),
    ]:
        with refused("Invalid", f"spec.{field}"):
            widgets.create(widget("two", **{"size": 1, field: value}))
        with refused("Invalid", f"spec.{field}"):
            widgets.patch("one", {"spec": {field: value}})


def test_fields_outside_the_schema_are_pruned(define):
    widgets = define(
        served(fields(size=INTEGER, free=ANYTHING, parts={"type": "array", "items": fields(id=STRING)}))
    )
    body = widget(size=1, stray=1, free={"any": {"thing": 1}}, parts=[{"id": "a", "stray": 1}]) | {"stray": 1}
    with refused("BadRequest"):
        widgets.create(body, fieldValidation="Strict")
    widgets.create(body)
    stored = widgets.get("one")
    assert stored["spec"] == {"size": 1, "free": {"any": {"thing": 1}}, "parts": [{"id": "a"}]}
    assert "stray" not in stored


def test_schema_defaults_fill_omitted_fields(define):
    widgets = define(
        served(
            fields(
                size=INTEGER | {"default": 3},
                parts={"type": "array", "items": fields(weight=INTEGER | {"default": 1})},
                always=fields(mode=STRING | {"default": "auto"}) | {"default": {}},
                optional=fields(mode=STRING | {"default": "auto"}),
            )
        )
    )
    assert widgets.create(widget(parts=[{}, {"weight": 0}]))["spec"] == {
        "size": 3,
        "parts": [{"weight": 1}, {"weight": 0}],
        "always": {"mode": "auto"},
    }
    assert widgets.patch("one", {"spec": {"size": 0}})["spec"]["size"] == 0
    assert widgets.patch("one", {"spec": {"size": None}})["spec"]["size"] == 3


def test_cel_rules_guard_values_and_changes(define):
    widgets = define(
        served(
            fields(
                low=INTEGER,
                high=INTEGER,
                owner=STRING | {"maxLength": 20, "x-kubernetes-validations": [{"rule": "self == oldSelf"}]},
            )
            | {
                "required": ["low", "high"],
                "x-kubernetes-validations": [
                    {"rule": "self.low <= self.high", "message": "the range is upside down"},
                    {"rule": "!has(self.owner) || self.owner.startsWith('team-')"},
                ],
            }
        )
    )
    with refused("Invalid", "spec") as refusal:
        widgets.create(widget(low=2, high=1))
    assert "the range is upside down" in refusal.value.message
    with refused("Invalid", "spec"):
        widgets.create(widget(low=1, high=2, owner="someone"))
    widgets.create(widget(low=1, high=2, owner="team-a"))
    with refused("Invalid", "spec.owner"):
        widgets.patch("one", {"spec": {"owner": "team-b"}})
    assert widgets.patch("one", {"spec": {"high": 5}})["spec"] == {"low": 1, "high": 5, "owner": "team-a"}


def test_status_subresource_separates_spec_from_status(define):
    def state(body):
        return body["spec"]["size"], body.get("status", {}).get("size"), body["metadata"]["generation"]

    widgets = define(served(subresources={"status": {}}))
    assert state(widgets.create(widget(size=1) | {"status": {"size": 1}})) == (1, None, 1)
    assert state(widgets.patch("one/status", {"spec": {"size": 2}, "status": {"size": 2}})) == (1, 2, 1)
    assert state(widgets.patch("one", {"spec": {"size": 3}, "status": {"size": 3}})) == (3, 2, 2)


def test_scale_subresource_maps_to_the_declared_paths(define):
    widgets = define(
        served(
            subresources={
                "scale": {
                    "specReplicasPath": ".spec.wanted",
                    "statusReplicasPath": ".status.running",
                    "labelSelectorPath": ".status.pods",
                }
            }
        )
    )
    widgets.create(widget(wanted=2, other="kept") | {"status": {"running": 1, "pods": "app=one"}})
    scale = widgets.get("one/scale")
    assert (scale["kind"], scale["spec"], scale["status"]) == (
        "Scale",
        {"replicas": 2},
        {"replicas": 1, "selector": "app=one"},
    )
    widgets.replace(scale | {"spec": {"replicas": 5}}, "scale")
    assert widgets.get("one")["spec"] == {"wanted": 5, "other": "kept"}


def test_kubectl_prints_the_declared_columns(api, define, kubectl):
    define(
        served(
            additionalPrinterColumns=[
                {"name": "Size", "type": "integer", "jsonPath": ".spec.size"},
                {
                    "name": "Ready",
                    "type": "string",
                    "jsonPath": '.status.conditions[?(@.type=="Ready")].status',
                },
                {"name": "Colour", "type": "string", "jsonPath": ".spec.colour", "priority": 1},
            ]
        )
    ).create(
        widget(size=7, colour="red")
        | {
            "status": {
                "conditions": [{"type": "Stuck", "status": "False"}, {"type": "Ready", "status": "True"}]
            }
        }
    )

    def table(*flags):
        return [
            line.split()
            for line in kubectl("get", f"{api.namespace}w", *flags, check=False).stdout.splitlines()
        ]

    assert eventually(table) == [["NAME", "SIZE", "READY"], ["one", "7", "True"]]
    assert table("-o", "wide") == [["NAME", "SIZE", "READY", "COLOUR"], ["one", "7", "True", "red"]]


def test_every_served_version_shows_the_same_objects(api, group, define):
    v1 = define(
        served(), served(name="v2", storage=False), served(name="v1beta1", storage=False, served=False)
    )
    v2 = api.resource(f"{group}/v2", "Widget", "widgets")
    created = v2.create(widget(size=1))
    old = v1.patch("one", {"spec": {"size": 2}})
    assert (created["apiVersion"], old["apiVersion"]) == (f"{group}/v2", f"{group}/v1")
    assert old["metadata"]["uid"] == created["metadata"]["uid"]
    assert [(item["apiVersion"], item["spec"]) for item in v2.list()] == [(f"{group}/v2", {"size": 2})]
    assert api.raw("GET", api.resource(f"{group}/v1beta1", "Widget", "widgets").path).status_code == 404
    assert api.customresourcedefinitions.get(f"widgets.{group}")["status"]["storedVersions"] == ["v1"]


def test_deleting_a_definition_deletes_its_objects(api, group, define):
    widgets = define(served())
    widgets.create(widget())
    assert names(widgets.list()) == ["one"]
    api.customresourcedefinitions.delete(f"widgets.{group}")
    eventually(lambda: api.customresourcedefinitions.find(f"widgets.{group}") is None)
    eventually(lambda: api.raw("GET", widgets.path).status_code == 404)
    assert define(served()).list() == []
