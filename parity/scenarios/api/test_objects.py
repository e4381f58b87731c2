"""The life of an object: identity, versions, subresources, deletion and errors."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import eventually, stays, workload
from scenarios.api.support import config, idle_pod, names, part, refused, version

SAMPLES = {
    "configmaps": {"data": {"greeting": "héllo ☃\n", "empty": ""}, "binaryData": {"blob": "AAH/"}},
    "secrets": {"type": "example.com/custom", "data": {"key": "AAH/"}},
    "serviceaccounts": {"automountServiceAccountToken": False},
    "services": {"spec": {"ports": [{"port": 80, "targetPort": "http"}], "selector": {"app": "web"}}},
    "deployments": {"spec": workload("web", replicas=0)["spec"]},
    "leases": {"spec": {"holderIdentity": "one", "renewTime": "2030-01-02T03:04:05.678901Z"}},
    "roles": {"rules": [{"apiGroups": [""], "resources": ["pods"], "verbs": ["get"]}]},
}


def test_objects_are_created_read_replaced_and_deleted(api):
    for plural, fields in SAMPLES.items():
        collection = getattr(api, plural)
        collection.create({"metadata": {"name": "one"}, **fields})
        stored = collection.get("one")
        assert part(stored, fields) == fields
        assert stored["metadata"]["namespace"] == api.namespace
        collection.edit("one", lambda body: body["metadata"].update(labels={"edited": "yes"}))
        assert names(collection.list(labelSelector="edited=yes")) == ["one"]
        collection.delete("one")
        eventually(lambda: collection.find("one") is None)


def test_identity_is_set_by_the_server_and_never_reused(api):
    claimed = {
        "name": "one",
        "uid": "11111111-1111-4111-8111-111111111111",
        "creationTimestamp": "2001-01-01T00:00:00Z",
    }
    first = api.configmaps.create({"metadata": claimed})["metadata"]
    assert first["uid"] != claimed["uid"]
    assert first["creationTimestamp"] > claimed["creationTimestamp"]
    replaced = api.configmaps.replace(config("one", a="1"))["metadata"]
    assert (replaced["uid"], replaced["creationTimestamp"]) == (first["uid"], first["creationTimestamp"])
    api.configmaps.delete("one")
    assert api.configmaps.create(config("one"))["metadata"]["uid"] != first["uid"]


def test_generate_name_gives_distinct_names_with_the_prefix(api):
    made = names([api.configmaps.create({"metadata": {"generateName": "run-"}}) for _ in range(10)])
    assert len(set(made)) == 10
    assert all(name.startswith("run-") and name != "run-" and api.configmaps.find(name) for name in made)
    assert names([api.configmaps.create({"metadata": {"name": "exact", "generateName": "run-"}})]) == [
        "exact"
    ]


def test_generation_counts_changes_of_the_spec_only(api):
    def generation_after(path, patch):
        return api.statefulsets.patch(path, patch)["metadata"]["generation"]

    assert api.statefulsets.create(workload("db", replicas=0))["metadata"]["generation"] == 1
    assert generation_after("db", {"metadata": {"labels": {"tier": "back"}}}) == 1
    assert generation_after("db/status", {"status": {"collisionCount": 1}}) == 1
    assert generation_after("db", {"spec": {"minReadySeconds": 5}}) == 2
    assert generation_after("db", {"spec": {"minReadySeconds": 5}}) == 2
    assert generation_after("db", {"metadata": {"generation": 40}}) == 2


def test_replace_from_a_stale_read_is_a_conflict(api):
    read = api.configmaps.create(config("one", by="nobody"))
    assert version(api.configmaps.replace(read | {"data": {"by": "first"}})) != version(read)
    with refused("Conflict"):
        api.configmaps.replace(read | {"data": {"by": "second"}})
    assert api.configmaps.get("one")["data"] == {"by": "first"}


def test_racing_writers_lose_no_update(api):
    def count_ten(_):
        configmaps = api.within(api.namespace).configmaps
        for _ in range(10):
            configmaps.edit("counter", lambda body: body["data"].update(n=str(int(body["data"]["n"]) + 1)))

    api.configmaps.create(config("counter", n="0"))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(count_ten, range(4)))
    assert api.configmaps.get("counter")["data"] == {"n": "40"}


def test_write_that_changes_nothing_keeps_the_resource_version(api):
    created = api.configmaps.create(config("one", a="1"))
    assert version(api.configmaps.replace(created)) == version(created)
    assert version(api.configmaps.patch("one", {"data": {"a": "1"}})) == version(created)
    assert version(api.configmaps.get("one")) == version(created)


def test_status_subresource_writes_only_status_and_the_object_only_the_rest(api):
    created = api.pods.create(idle_pod("one") | {"status": {"phase": "Succeeded"}})
    assert created["status"]["phase"] == "Pending"

    def write(subresource, image, message):
        body = api.pods.get("one")
        body["spec"]["containers"][0]["image"], body["status"]["message"] = image, message
        api.pods.replace(body, subresource)
        stored = api.pods.get("one")
        return stored["spec"]["containers"][0]["image"], stored["status"].get("message")

    assert write("status", "ignored", "kept") == ("ready", "kept")
    assert write("", "kept", "ignored") == ("kept", "kept")


@pytest.mark.parametrize("plural", ["deployments", "replicasets", "statefulsets"])
def test_scale_subresource_reads_and_sets_replicas(api, plural):
    collection = getattr(api, plural)
    collection.create(workload("web", replicas=1))
    scale = collection.get("web/scale")
    assert (scale["apiVersion"], scale["kind"]) == ("autoscaling/v1", "Scale")
    assert (scale["spec"]["replicas"], scale["status"]["selector"]) == (1, "app=web")
    assert collection.patch("web/scale", {"spec": {"replicas": 2}})["spec"]["replicas"] == 2
    assert collection.get("web")["spec"]["replicas"] == 2
    with refused("Conflict"):
        collection.replace(scale | {"spec": {"replicas": 3}}, "scale")
    with refused("Invalid", "spec.replicas"):
        collection.patch("web/scale", {"spec": {"replicas": -1}})


def test_delete_honours_its_preconditions(api):
    old = api.configmaps.create(config("one"))
    new = api.configmaps.patch("one", {"data": {"a": "1"}})
    for wrong in ({"uid": "11111111-1111-4111-8111-111111111111"}, {"resourceVersion": version(old)}):
        with refused("Conflict"):
            api.configmaps.delete("one", preconditions=wrong)
    api.configmaps.delete(
        "one", preconditions={"uid": new["metadata"]["uid"], "resourceVersion": version(new)}
    )
    assert api.configmaps.find("one") is None


def test_finalizers_hold_a_deleted_object_until_the_last_is_removed(api):
    api.configmaps.create({"metadata": {"name": "one", "finalizers": ["example.com/a", "example.com/b"]}})
    assert api.configmaps.delete("one")["metadata"]["deletionTimestamp"]
    with refused("Invalid", "metadata.finalizers"):
        api.configmaps.patch("one", {"metadata": {"finalizers": ["example.com/a", "example.com/late"]}})
    api.configmaps.patch("one", {"metadata": {"finalizers": ["example.com/b"]}})
    stays(lambda: api.configmaps.get("one")["metadata"]["deletionTimestamp"], 1)
    api.configmaps.patch("one", {"metadata": {"finalizers": None}})
    eventually(lambda: api.configmaps.find("one") is None)


def test_dry_run_answers_in_full_and_stores_nothing(api):
    assert api.deployments.create(workload("web"), dryRun="All")["spec"]["replicas"] == 1
    assert api.deployments.find("web") is None
    with refused("Invalid", "spec.replicas"):
        api.deployments.create(workload("web", replicas=-1), dryRun="All")
    stored = api.configmaps.create(config("one", a="1"))
    with refused("AlreadyExists"):
        api.configmaps.create(config("one"), dryRun="All")
    assert api.configmaps.replace(config("one", a="2"), dryRun="All")["data"] == {"a": "2"}
    assert api.configmaps.patch("one", {"data": {"a": "3"}}, dryRun="All")["data"] == {"a": "3"}
    api.configmaps.delete("one", dryRun=["All"])
    assert api.configmaps.get("one") == stored


def test_delete_collection_removes_what_the_selector_matches(api):
    for name, batch in {"a": "old", "b": "old", "c": "new"}.items():
        api.configmaps.create(config(name, {"batch": batch}))
    api.call("DELETE", api.configmaps.path, params={"labelSelector": "batch=old"})
    assert names(api.configmaps.list(labelSelector="batch")) == ["c"]


def test_errors_are_status_objects_that_name_the_object(api):
    api.configmaps.create(config("taken"))
    path = api.configmaps.path
    for method, url, body, code, reason, name in [
        ("GET", f"{path}/absent", None, 404, "NotFound", "absent"),
        ("DELETE", f"{path}/absent", None, 404, "NotFound", "absent"),
        ("POST", path, config("taken"), 409, "AlreadyExists", "taken"),
        ("POST", path, config("Not_Valid"), 422, "Invalid", "Not_Valid"),
    ]:
        response = api.raw(method, url, json=body)
        wanted = {
            "apiVersion": "v1",
            "kind": "Status",
            "status": "Failure",
            "code": code,
            "reason": reason,
            "details": {"name": name},
        }
        assert (response.status_code, part(response.json(), wanted)) == (code, wanted)
        assert response.json()["message"]
