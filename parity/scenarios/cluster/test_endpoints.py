"""A Service's Endpoints and EndpointSlices follow the pods that it selects."""

from harness import eventually, pod, stays

WEB = {"app": "web"}


def serve(api, **spec):
    api.services.create(
        {"metadata": {"name": "web"}, "spec": {"selector": WEB, "ports": [{"port": 80}], **spec}}
    )


def slices(api):
    return api.endpointslices.list(labelSelector="kubernetes.io/service-name=web")


def sliced(api):
    """Pod name -> its entry in the EndpointSlices."""
    return {e["targetRef"]["name"]: e for s in slices(api) for e in s.get("endpoints") or []}


def readiness(api):
    return {name: entry["conditions"]["ready"] for name, entry in sliced(api).items()}


def subsets(api):
    return (api.endpoints.find("web") or {}).get("subsets") or []


def listed(api, field="addresses"):
    """Pod name -> its entry in the Endpoints."""
    return {a["targetRef"]["name"]: a for s in subsets(api) for a in s.get(field, [])}


def test_endpoints_carry_the_address_node_and_port_of_selected_pods(api, nodes):
    node = nodes.add()
    serve(api, ports=[{"name": "http", "port": 80, "targetPort": 8080}])
    api.pods.create(pod("stranger", labels={"app": "other"}, **nodes.only))
    api.pods.create(pod("addressless", "idle", WEB, **nodes.only))
    api.pods.create(pod("a", labels=WEB, **nodes.only))
    eventually(lambda: readiness(api) == {"a": True} and set(listed(api)) == {"a"})
    address = api.pods.get("a")["status"]["podIP"]
    assert (sliced(api)["a"]["addresses"], sliced(api)["a"]["nodeName"]) == ([address], node)
    assert (listed(api)["a"]["ip"], listed(api)["a"]["nodeName"]) == (address, node)
    [filled] = [s for s in slices(api) if s.get("endpoints")]
    assert filled["addressType"] == "IPv4"
    for ports in (filled["ports"], subsets(api)[0]["ports"]):
        assert [(p["name"], p["port"], p["protocol"]) for p in ports] == [("http", 8080, "TCP")]


def test_endpoints_follow_pod_readiness(api, nodes):
    def shows(ready, unready):
        return (
            readiness(api) == {ready: True, unready: False}
            and set(listed(api)) == {ready}
            and set(listed(api, "notReadyAddresses")) == {unready}
        )

    nodes.add()
    serve(api)
    api.pods.create(pod("a", "ready", WEB, **nodes.only))
    api.pods.create(pod("b", "unready", WEB, **nodes.only))
    eventually(lambda: shows(ready="a", unready="b"))
    nodes.report("a", "unready")
    nodes.report("b", "ready")
    eventually(lambda: shows(ready="b", unready="a"))


def test_terminating_pod_is_serving_but_not_ready_until_it_is_gone(api, nodes):
    nodes.add()
    nodes.finish_deletions = False
    serve(api)
    api.pods.create(pod("a", labels=WEB, **nodes.only))
    eventually(lambda: readiness(api) == {"a": True} and listed(api))
    api.pods.delete("a")
    eventually(
        lambda: sliced(api)["a"]["conditions"] == {"ready": False, "serving": True, "terminating": True}
    )
    eventually(lambda: not listed(api))
    nodes.finish_deletions = True
    eventually(lambda: not sliced(api))


def test_named_target_port_is_resolved_for_each_pod(api, nodes):
    nodes.add()
    serve(api, ports=[{"port": 80, "targetPort": "http"}])
    expected = {("old", 8080), ("new", 9090)}
    for name, number in expected:
        body = pod(name, labels=WEB, **nodes.only)
        body["spec"]["containers"][0]["ports"] = [
            {"name": "admin", "containerPort": 7000},
            {"name": "http", "containerPort": number},
        ]
        api.pods.create(body)

    def targets(groups, field):
        return {
            (e["targetRef"]["name"], p["port"])
            for g in groups
            for e in g.get(field) or []
            for p in g["ports"]
        }

    eventually(lambda: targets(slices(api), "endpoints") == expected == targets(subsets(api), "addresses"))


def test_headless_service_publishes_hostnames_of_its_own_subdomain(api, nodes):
    nodes.add()
    serve(api, clusterIP="None")
    api.pods.create(pod("member", labels=WEB, hostname="first", subdomain="web", **nodes.only))
    api.pods.create(pod("guest", labels=WEB, hostname="second", subdomain="elsewhere", **nodes.only))
    for view in (sliced, listed):
        eventually(
            lambda: (
                {name: e.get("hostname") for name, e in view(api).items()}
                == {"member": "first", "guest": None}
            )
        )


def test_publish_not_ready_addresses_offers_unready_pods(api, nodes):
    nodes.add()
    serve(api, publishNotReadyAddresses=True)
    api.pods.create(pod("a", "unready", WEB, **nodes.only))
    eventually(lambda: readiness(api) == {"a": True} and set(listed(api)) == {"a"})
    assert sliced(api)["a"]["conditions"]["serving"] is False


def test_changing_the_selector_switches_the_endpoints(api, nodes):
    nodes.add()
    serve(api)
    for colour in ("blue", "green"):
        api.pods.create(pod(colour, labels=WEB | {"colour": colour}, **nodes.only))
    eventually(lambda: set(sliced(api)) == set(listed(api)) == {"blue", "green"})
    for colour in ("blue", "green"):
        api.services.patch("web", {"spec": {"selector": {"colour": colour}}})
        eventually(lambda: set(sliced(api)) == set(listed(api)) == {colour})


def test_service_without_a_selector_keeps_hand_written_endpoints(api, nodes):
    nodes.add()
    serve(api, selector=None)
    written = api.endpoints.create(
        {
            "metadata": {"name": "web"},
            "subsets": [{"addresses": [{"ip": "192.0.2.1"}], "ports": [{"port": 80}]}],
        }
    )
    api.endpointslices.create(
        {
            "metadata": {
                "name": "by-hand",
                "labels": {
                    "kubernetes.io/service-name": "web",
                    "endpointslice.kubernetes.io/managed-by": "example.com",
                },
            },
            "addressType": "IPv4",
            "endpoints": [{"addresses": ["192.0.2.2"]}],
            "ports": [{"port": 80}],
        }
    )
    api.pods.create(pod("a", labels=WEB, **nodes.only))
    address = eventually(lambda: api.pods.get("a")["status"]["podIP"])

    def untouched():
        addresses = {a for s in slices(api) for e in s.get("endpoints") or [] for a in e["addresses"]}
        return subsets(api) == written["subsets"] and "192.0.2.2" in addresses and address not in addresses

    stays(untouched)


def test_large_service_is_split_into_slices_of_at_most_100(api, nodes):
    node = nodes.add(pods="200")
    names = {f"p{n}" for n in range(105)}
    serve(api)
    for name in names:
        api.pods.create(pod(name, labels=WEB, nodeName=node, **nodes.only))
    eventually(lambda: readiness(api) == dict.fromkeys(names, True) and set(listed(api)) == names, within=90)
    assert max(len(s.get("endpoints") or []) for s in slices(api)) <= 100
