"""Listing and watching: what every controller and cache is built on."""

from concurrent.futures import ThreadPoolExecutor
from itertools import islice

from scenarios.api.support import config, idle_pod, names, refused, version

MINE = {"mine": "yes"}


def summary(events, count):
    return [(event["type"], event["object"]["metadata"]["name"]) for event in islice(events, count)]


def read_as(api, path, kind, **query):
    return api.call(
        "GET", path, params=query, headers={"Accept": f"application/json;as={kind};g=meta.k8s.io;v=v1"}
    )


def test_label_selectors_filter_lists(api):
    for name, labels in {
        "a": {"env": "prod", "rank": "1"},
        "b": {"env": "prod"},
        "c": {"env": "dev"},
        "d": {},
    }.items():
        api.configmaps.create(config(name, MINE | labels))
    wanted = {
        "env=prod": "ab",
        "env==dev": "c",
        "env!=prod": "cd",
        "env in (dev, prod)": "abc",
        "env notin (dev)": "abd",
        "env": "abc",
        "!env": "d",
        "env=prod,!rank": "b",
        "env=prod,env=dev": "",
        "env=": "",
    }
    assert {
        text: "".join(names(api.configmaps.list(labelSelector=f"mine,{text}"))) for text in wanted
    } == wanted


def test_field_selectors_filter_lists(api):
    api.pods.create(idle_pod("a", restartPolicy="Never"))
    api.pods.create(idle_pod("b"))
    api.pods.create(idle_pod("c"))
    api.pods.patch("c/status", {"status": {"phase": "Running"}})
    wanted = {
        "metadata.name=a": "a",
        "metadata.name!=a": "bc",
        "status.phase=Running": "c",
        "spec.nodeName=": "abc",
        "spec.nodeName=elsewhere": "",
        "status.phase==Pending,spec.restartPolicy=Always": "b",
    }
    assert {text: "".join(names(api.pods.list(fieldSelector=text))) for text in wanted} == wanted


def test_unusable_list_options_are_refused(api):
    for query in (
        {"labelSelector": "env in prod"},
        {"labelSelector": "=x"},
        {"fieldSelector": "spec.colour=red"},
        {"limit": "many"},
        {"limit": 1, "continue": "not-a-token"},
    ):
        with refused("BadRequest"):
            api.pods.list(**query)


def test_list_covers_one_namespace_or_all(api):
    other = api.within(f"{api.namespace}-other")
    api.namespaces.create({"metadata": {"name": other.namespace}})
    try:
        for client in (api, other):
            client.configmaps.create(config("same", {"owner": api.namespace}))

        def homes(client):
            return sorted(
                c["metadata"]["namespace"]
                for c in client.configmaps.list(labelSelector=f"owner={api.namespace}")
            )

        assert homes(api) == [api.namespace]
        assert homes(api.within(None)) == [api.namespace, other.namespace]
    finally:
        api.namespaces.delete(other.namespace)


def test_pages_show_one_moment_while_objects_change(api):
    before = [api.secrets.create({"metadata": {"name": f"s{n}", "labels": MINE}}) for n in range(9)]
    pages = [api.secrets.page(limit=4, labelSelector="mine")]
    api.secrets.delete("s7")
    api.secrets.patch("s6", {"stringData": {"changed": "later"}})
    api.secrets.create({"metadata": {"name": "s5-later", "labels": MINE}})
    while token := pages[-1]["metadata"].get("continue"):
        pages.append(api.secrets.page(limit=4, labelSelector="mine", **{"continue": token}))
    assert all(len(page["items"]) <= 4 for page in pages)
    assert {version(page) for page in pages} == {version(pages[0])}
    seen = [item for page in pages for item in page["items"]]
    assert names(seen) == names(before)
    assert {version(item) for item in seen} == {version(item) for item in before}


def test_watch_from_a_list_has_no_gap_duplicate_or_reordering(api):
    def write(name):
        configmaps = api.within(api.namespace).configmaps
        history = [("ADDED", version(configmaps.create(config(name, MINE))))]
        return history + [
            ("MODIFIED", version(configmaps.patch(name, {"data": {"n": str(n)}}))) for n in range(15)
        ]

    api.configmaps.create(config("earlier", MINE))
    start = version(api.configmaps.page())
    written = {"past": write("past")}
    with ThreadPoolExecutor(3) as pool:
        racing = pool.map(write, "abc")
        events = api.configmaps.watch(resourceVersion=start, labelSelector="mine")
        written |= zip("abc", racing, strict=True)
    api.configmaps.delete("earlier")
    seen = {}
    for event in islice(events, 4 * 16):
        seen.setdefault(event["object"]["metadata"]["name"], []).append(
            (event["type"], version(event["object"]))
        )
    assert seen == written
    assert summary(events, 1) == [("DELETED", "earlier")]


def test_watch_without_a_version_starts_from_the_present_state(api):
    for name in ("kept", "gone"):
        api.configmaps.create(config(name, MINE, n="1"))
    api.configmaps.delete("gone")
    latest = version(api.configmaps.patch("kept", {"data": {"n": "2"}}))
    api.configmaps.list(
        resourceVersion=latest, resourceVersionMatch="NotOlderThan"
    )  # lets a server's cache catch up
    events = api.configmaps.watch(labelSelector="mine")
    first = next(events)
    assert (first["type"], first["object"]["kind"], first["object"]["data"]) == (
        "ADDED",
        "ConfigMap",
        {"n": "2"},
    )
    api.configmaps.delete("kept")
    last = next(events)
    assert (last["type"], last["object"]["data"]) == ("DELETED", {"n": "2"})


def test_entering_and_leaving_a_selector_look_like_added_and_deleted(api):
    start = version(api.configmaps.create(config("one", {"state": "off"})))
    events = api.configmaps.watch(resourceVersion=start, labelSelector="state=on")
    for patch in (
        {"data": {"n": "unseen"}},
        {"metadata": {"labels": {"state": "on"}}},
        {"data": {"n": "seen"}},
        {"metadata": {"labels": {"state": "off"}}},
        {"data": {"n": "unseen again"}},
    ):
        api.configmaps.patch("one", patch)
    api.configmaps.create(config("last", {"state": "on"}))
    assert summary(events, 4) == [
        ("ADDED", "one"),
        ("MODIFIED", "one"),
        ("DELETED", "one"),
        ("ADDED", "last"),
    ]


def test_streamed_list_ends_with_a_bookmark_and_goes_on_as_a_watch(api):
    for name in "abc":
        api.configmaps.create(config(name, MINE))
    events = api.configmaps.watch(
        labelSelector="mine",
        sendInitialEvents="true",
        allowWatchBookmarks="true",
        resourceVersionMatch="NotOlderThan",
    )
    assert sorted(summary(events, 3)) == [("ADDED", name) for name in "abc"]
    mark = next(events)
    assert mark["type"] == "BOOKMARK", mark
    assert mark["object"]["metadata"]["annotations"]["k8s.io/initial-events-end"] == "true"
    api.configmaps.delete("b")
    assert summary((event for event in events if event["type"] != "BOOKMARK"), 1) == [("DELETED", "b")]
    resumed = api.configmaps.watch(labelSelector="mine", resourceVersion=version(mark["object"]))
    assert summary(resumed, 1) == [("DELETED", "b")]


def test_watch_ends_cleanly_at_its_timeout(api):
    api.configmaps.create(config("one", MINE))
    assert [event["type"] for event in api.configmaps.watch(timeoutSeconds=2, labelSelector="mine")] == [
        "ADDED"
    ]


def test_metadata_can_be_read_without_the_rest(api):
    created = api.configmaps.create(config("one", MINE, bulky="content"))
    single = read_as(api, f"{api.configmaps.path}/one", "PartialObjectMetadata")
    listed = read_as(api, api.configmaps.path, "PartialObjectMetadataList", labelSelector="mine")
    assert (single["apiVersion"], single["kind"]) == ("meta.k8s.io/v1", "PartialObjectMetadata")
    assert listed["kind"] == "PartialObjectMetadataList"
    assert [(item["metadata"], "data" in item) for item in (single, *listed["items"])] == [
        (created["metadata"], False)
    ] * 2


def test_server_renders_tables(api):
    api.pods.create(idle_pod("one"))
    table = read_as(api, api.pods.path, "Table")
    [row] = table["rows"]
    cells = dict(zip((column["name"] for column in table["columnDefinitions"]), row["cells"], strict=True))
    assert (table["kind"], cells["Name"], cells["Ready"], cells["Status"]) == (
        "Table",
        "one",
        "0/1",
        "Pending",
    )
    assert row["object"]["metadata"]["name"] == "one" and "spec" not in row["object"]
    assert read_as(api, f"{api.pods.path}/one", "Table", includeObject="Object")["rows"][0]["object"]["spec"][
        "containers"
    ]
    assert not read_as(api, api.pods.path, "Table", includeObject="None")["rows"][0].get("object")
