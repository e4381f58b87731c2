"""The four kinds of patch: merge, JSON, strategic merge and server-side apply."""

from concurrent.futures import ThreadPoolExecutor

from harness import workload
from scenarios.api.support import config, refused, version


def container(name, **fields):
    return {"name": name, "image": f"{name}:1", **fields}


def create_web(api, *containers, **pod_fields):
    api.deployments.create(
        workload("web", replicas=0, pod_fields={"containers": list(containers), **pod_fields})
    )


def patch_pods(api, how, **pod_fields):
    """Patches the pod spec of the Deployment `web` and returns the result."""
    return api.deployments.patch("web", {"spec": {"template": {"spec": pod_fields}}}, how)["spec"][
        "template"
    ]["spec"]


def order(items):
    return [item["name"] for item in items]


def apply(api, manager, data, **query):
    return api.configmaps.patch(
        "one", {"metadata": {"name": "one"}, "data": data}, "apply", fieldManager=manager, **query
    )


def owners(body, key):
    """The managers of one key of a ConfigMap's data."""
    return {
        entry["manager"]
        for entry in body["metadata"]["managedFields"]
        if f"f:{key}" in entry["fieldsV1"].get("f:data", {})
    }


def test_merge_patch_merges_maps_drops_nulls_and_replaces_lists(api):
    create_web(api, container("a"), container("b"), nodeSelector={"keep": "1", "change": "1", "drop": "1"})
    spec = patch_pods(
        api, "merge", containers=[container("c")], nodeSelector={"change": "2", "drop": None, "add": "2"}
    )
    assert spec["nodeSelector"] == {"keep": "1", "change": "2", "add": "2"}
    assert order(spec["containers"]) == ["c"]


def test_json_patch_applies_operations_in_order(api):
    create_web(api, container("a", args=["one", "two", "three"]))
    args = "/spec/template/spec/containers/0/args"
    patched = api.deployments.patch(
        "web",
        [
            {"op": "remove", "path": f"{args}/0"},
            {"op": "test", "path": f"{args}/0", "value": "two"},
            {"op": "add", "path": f"{args}/1", "value": "inserted"},
            {"op": "add", "path": f"{args}/-", "value": "appended"},
            {"op": "replace", "path": f"{args}/2", "value": "3"},
        ],
        "json",
    )
    assert patched["spec"]["template"]["spec"]["containers"][0]["args"] == [
        "two",
        "inserted",
        "3",
        "appended",
    ]


def test_json_patch_with_a_failing_step_changes_nothing(api):
    stored = api.configmaps.create(config("one", a="1"))
    for failing in (
        {"op": "test", "path": "/data/a", "value": "other"},
        {"op": "remove", "path": "/data/absent"},
    ):
        with refused("Invalid"):
            api.configmaps.patch("one", [{"op": "add", "path": "/data/b", "value": "2"}, failing], "json")
    assert api.configmaps.get("one") == stored


def test_patches_conflict_only_when_they_carry_a_stale_version(api):
    created = api.configmaps.create(config("one"))
    with ThreadPoolExecutor(4) as pool:
        list(
            pool.map(
                lambda n: api.within(api.namespace).configmaps.patch("one", {"data": {f"k{n}": "set"}}),
                range(16),
            )
        )
    with refused("Conflict"):
        api.configmaps.patch(
            "one", {"metadata": {"resourceVersion": version(created)}, "data": {"late": "set"}}
        )
    assert api.configmaps.get("one")["data"] == {f"k{n}": "set" for n in range(16)}


def test_strategic_patch_merges_keyed_lists_and_replaces_the_others(api):
    create_web(
        api,
        container("a", args=["x", "y"], env=[{"name": "KEEP", "value": "1"}, {"name": "SET", "value": "1"}]),
        container("b"),
        tolerations=[{"key": "old", "operator": "Exists"}],
    )
    spec = patch_pods(
        api,
        "strategic",
        tolerations=[{"key": "new", "operator": "Exists"}],
        containers=[{"name": "a", "args": ["z"], "env": [{"name": "SET", "value": "2"}]}, container("c")],
    )
    containers = {c["name"]: c for c in spec["containers"]}
    assert {name: c["image"] for name, c in containers.items()} == {"a": "a:1", "b": "b:1", "c": "c:1"}
    assert {e["name"]: e["value"] for e in containers["a"]["env"]} == {"KEEP": "1", "SET": "2"}
    assert containers["a"]["args"] == ["z"]
    assert [t["key"] for t in spec["tolerations"]] == ["new"]


def test_strategic_patch_directives_delete_replace_and_reorder(api):
    create_web(api, *map(container, "abcd"), nodeSelector={"old": "1"})
    assert order(
        patch_pods(api, "strategic", containers=[{"name": "b", "$patch": "delete"}])["containers"]
    ) == ["a", "c", "d"]
    reordered = patch_pods(
        api, "strategic", **{"$setElementOrder/containers": [{"name": name} for name in "dac"]}
    )
    assert order(reordered["containers"]) == ["d", "a", "c"]
    replaced = patch_pods(
        api,
        "strategic",
        containers=[container("e"), {"$patch": "replace"}],
        nodeSelector={"$patch": "replace", "new": "1"},
    )
    assert (order(replaced["containers"]), replaced["nodeSelector"]) == (["e"], {"new": "1"})


def test_strategic_patch_retain_keys_clears_the_other_fields(api):
    create_web(api, container("a"))
    with refused("Invalid", "spec.strategy.rollingUpdate"):
        api.deployments.patch("web", {"spec": {"strategy": {"type": "Recreate"}}}, "strategic")
    patched = api.deployments.patch(
        "web", {"spec": {"strategy": {"$retainKeys": ["type"], "type": "Recreate"}}}, "strategic"
    )
    assert patched["spec"]["strategy"] == {"type": "Recreate"}


def test_apply_creates_records_its_manager_and_is_idempotent(api):
    created = apply(api, "alice", {"a": "1"})
    [entry] = created["metadata"]["managedFields"]
    assert (entry["manager"], entry["operation"], entry["apiVersion"], entry["fieldsType"]) == (
        "alice",
        "Apply",
        "v1",
        "FieldsV1",
    )
    assert entry["fieldsV1"] == {"f:data": {"f:a": {}}}
    assert version(apply(api, "alice", {"a": "1"})) == version(created)
    with refused("Invalid", "fieldManager"):
        apply(api, None, {"a": "2"})


def test_apply_to_a_field_of_another_manager_conflicts_unless_forced(api):
    apply(api, "alice", {"a": "1", "b": "1"})
    with refused("Conflict", ".data.a"):
        apply(api, "bob", {"a": "2", "c": "2"})
    assert api.configmaps.get("one")["data"] == {"a": "1", "b": "1"}
    forced = apply(api, "bob", {"a": "2"}, force="true")
    assert forced["data"] == {"a": "2", "b": "1"}
    assert (owners(forced, "a"), owners(forced, "b")) == ({"bob"}, {"alice"})


def test_apply_removes_the_fields_its_manager_stops_sending(api):
    apply(api, "alice", {"a": "1", "b": "1"})
    apply(api, "bob", {"c": "1"})
    assert apply(api, "alice", {"a": "1"})["data"] == {"a": "1", "c": "1"}


def test_field_applied_with_the_same_value_is_shared_until_all_let_go(api):
    apply(api, "alice", {"shared": "1", "a": "1"})
    assert owners(apply(api, "bob", {"shared": "1", "b": "1"}), "shared") == {"alice", "bob"}
    with refused("Conflict", ".data.shared"):
        apply(api, "alice", {"shared": "2", "a": "1"})
    assert "shared" in apply(api, "alice", {"a": "1"})["data"]
    assert "shared" not in apply(api, "bob", {"b": "1"})["data"]


def test_ordinary_write_takes_a_field_from_its_applier(api):
    apply(api, "alice", {"a": "1", "b": "1"})
    patched = api.configmaps.patch("one", {"data": {"a": "2"}}, fieldManager="editor")
    assert {e["manager"]: e["operation"] for e in patched["metadata"]["managedFields"]} == {
        "alice": "Apply",
        "editor": "Update",
    }
    assert (owners(patched, "a"), owners(patched, "b")) == ({"editor"}, {"alice"})
    with refused("Conflict", ".data.a"):
        apply(api, "alice", {"a": "1", "b": "1"})


def test_appliers_own_separate_items_of_a_keyed_list(api):
    def apply_images(manager, body):
        spec = api.deployments.patch("web", body, "apply", fieldManager=manager)["spec"]["template"]["spec"]
        return {c["name"]: c["image"] for c in spec["containers"]}

    def injected(*containers):
        return {"metadata": {"name": "web"}, "spec": {"template": {"spec": {"containers": list(containers)}}}}

    apply_images("team", workload("web", "app:1", replicas=0))
    assert apply_images("injector", injected(container("proxy"))) == {"main": "app:1", "proxy": "proxy:1"}
    assert apply_images("team", workload("web", "app:2", replicas=0)) == {"main": "app:2", "proxy": "proxy:1"}
    assert apply_images("injector", injected(container("logger"))) == {"main": "app:2", "logger": "logger:1"}
