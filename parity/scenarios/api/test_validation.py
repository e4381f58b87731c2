"""What the server fills in, normalises, allocates and refuses on a write."""

import base64
import ipaddress
import json

import pytest

from harness import eventually, pod, template, workload
from scenarios.api.support import config, idle_pod, part, refused

JSON = {"Content-Type": "application/json"}


def named(**spec):
    return {"metadata": {"name": "one"}, "spec": spec}


def service(name="one", **spec):
    return {"metadata": {"name": name}, "spec": {"ports": [{"port": 80}], **spec}}


def pod_with(name="one", **container):
    return idle_pod(name, containers=[{"name": "main", "image": "app:1", **container}])


JOB = {"template": template("one", restartPolicy="Never")}

DEFAULTS = {
    "pods": (
        pod("one", containers=[{"name": "main", "image": "app:1", "ports": [{"containerPort": 80}]}]),
        {
            "restartPolicy": "Always",
            "dnsPolicy": "ClusterFirst",
            "terminationGracePeriodSeconds": 30,
            "schedulerName": "default-scheduler",
            "serviceAccountName": "default",
            "enableServiceLinks": True,
            "containers": [
                {
                    "terminationMessagePath": "/dev/termination-log",
                    "terminationMessagePolicy": "File",
                    "ports": [{"protocol": "TCP"}],
                }
            ],
        },
    ),
    "deployments": (
        workload("one"),
        {
            "replicas": 1,
            "revisionHistoryLimit": 10,
            "progressDeadlineSeconds": 600,
            "strategy": {
                "type": "RollingUpdate",
                "rollingUpdate": {"maxSurge": "25%", "maxUnavailable": "25%"},
            },
            "template": {"spec": {"restartPolicy": "Always", "dnsPolicy": "ClusterFirst"}},
        },
    ),
    "statefulsets": (
        workload("one"),
        {
            "replicas": 1,
            "podManagementPolicy": "OrderedReady",
            "revisionHistoryLimit": 10,
            "updateStrategy": {"type": "RollingUpdate", "rollingUpdate": {"partition": 0}},
            "persistentVolumeClaimRetentionPolicy": {"whenDeleted": "Retain", "whenScaled": "Retain"},
        },
    ),
    "daemonsets": (
        workload("one"),
        {
            "revisionHistoryLimit": 10,
            "updateStrategy": {
                "type": "RollingUpdate",
                "rollingUpdate": {"maxUnavailable": 1, "maxSurge": 0},
            },
        },
    ),
    "jobs": (
        named(**JOB),
        {
            "completions": 1,
            "parallelism": 1,
            "backoffLimit": 6,
            "completionMode": "NonIndexed",
            "suspend": False,
            "template": {"metadata": {"labels": {"batch.kubernetes.io/job-name": "one"}}},
        },
    ),
    "cronjobs": (
        named(schedule="0 0 1 1 *", jobTemplate={"spec": JOB}),
        {
            "concurrencyPolicy": "Allow",
            "suspend": False,
            "successfulJobsHistoryLimit": 3,
            "failedJobsHistoryLimit": 1,
        },
    ),
    "services": (
        service(),
        {
            "type": "ClusterIP",
            "sessionAffinity": "None",
            "internalTrafficPolicy": "Cluster",
            "ipFamilyPolicy": "SingleStack",
            "ports": [{"protocol": "TCP", "targetPort": 80}],
        },
    ),
}

# case -> (collection, object, the field that is blamed)
INVALID = {
    "pod without containers": ("pods", pod("one", containers=[]), "spec.containers"),
    "repeated container name": (
        "pods",
        pod("one", containers=[{"name": "a", "image": "app"}] * 2),
        "spec.containers[1].name",
    ),
    "mount of no volume": (
        "pods",
        pod_with(volumeMounts=[{"name": "absent", "mountPath": "/data"}]),
        "spec.containers[0].volumeMounts[0].name",
    ),
    "request above limit": (
        "pods",
        pod_with(resources={"requests": {"cpu": "2"}, "limits": {"cpu": "1"}}),
        "spec.containers[0].resources",
    ),
    "selector misses template": (
        "deployments",
        workload("one", selector={"matchLabels": {"app": "other"}}),
        "spec.template.metadata.labels",
    ),
    "empty selector": ("deployments", workload("one", selector={}), "spec.selector"),
    "job that always restarts": (
        "jobs",
        named(template=template("one", restartPolicy="Always")),
        "spec.template.spec.restartPolicy",
    ),
    "unreadable schedule": (
        "cronjobs",
        named(schedule="61 * * * *", jobTemplate={"spec": JOB}),
        "spec.schedule",
    ),
    "port out of range": ("services", service(ports=[{"port": 65536}]), "spec.ports[0].port"),
    "two unnamed ports": ("services", service(ports=[{"port": 80}, {"port": 81}]), "spec.ports[0].name"),
}

# collection -> (object, a spec patch that is refused, the field that is blamed, one that is accepted)
IMMUTABLE = {
    "pods": (idle_pod("one"), {"restartPolicy": "Never"}, "spec", {"activeDeadlineSeconds": 600}),
    "deployments": (
        workload("one", replicas=0),
        {"selector": {"matchLabels": {"app": "new"}}, "template": template("new")},
        "spec.selector",
        {"template": template("one", "app:2")},
    ),
    "statefulsets": (
        workload("one", replicas=0, serviceName="old"),
        {"serviceName": "new"},
        "spec",
        {"minReadySeconds": 3},
    ),
    "jobs": (named(**JOB), {"template": template("one", "app:2")}, "spec.template", {"parallelism": 2}),
    "services": (
        service(),
        {"clusterIP": "None", "clusterIPs": ["None"]},
        "spec.clusterIP",
        {"selector": {"app": "new"}},
    ),
}


@pytest.mark.parametrize("plural", DEFAULTS)
def test_omitted_fields_get_their_defaults(api, plural):
    body, wanted = DEFAULTS[plural]
    assert part(getattr(api, plural).create(body)["spec"], wanted) == wanted


def test_pull_policy_follows_the_image_tag(api):
    wanted = {
        "app": "Always",
        "app:latest": "Always",
        "app:1": "IfNotPresent",
        "registry.example:5000/app": "Always",
        "app@sha256:" + "a" * 64: "IfNotPresent",
    }
    created = api.pods.create(
        idle_pod("one", containers=[{"name": f"c{n}", "image": image} for n, image in enumerate(wanted)])
    )
    assert {c["image"]: c["imagePullPolicy"] for c in created["spec"]["containers"]} == wanted


@pytest.mark.parametrize("case", INVALID)
def test_invalid_object_is_refused_with_the_field_at_fault(api, case):
    plural, body, field = INVALID[case]
    with refused("Invalid", field):
        getattr(api, plural).create(body)
    assert getattr(api, plural).find("one") is None


@pytest.mark.parametrize("plural", IMMUTABLE)
def test_immutable_fields_cannot_change_while_others_can(api, plural):
    body, forbidden, field, allowed = IMMUTABLE[plural]
    collection = getattr(api, plural)
    collection.create(body)
    with refused("Invalid", field):
        collection.patch("one", {"spec": forbidden})
    assert part(collection.patch("one", {"spec": allowed})["spec"], allowed) == allowed


def test_names_and_labels_follow_their_syntax(api):
    for name in ("dotted.name-1", "1st", "x" * 253):
        api.configmaps.create(config(name, {"example.com/Key_1": "v" * 63, "empty": ""}))
    for name in ("", "Upper", "under_score", "-edge", "x" * 254):
        with refused("Invalid", "metadata.name"):
            api.configmaps.create(config(name))
    for name in ("dotted.name", "x" * 64):
        with refused("Invalid", "metadata.name"):
            api.services.create(service(name))
    for labels in ({"has space": "v"}, {"a/b/c": "v"}, {"key": "v" * 64}, {"key": "a/b"}):
        with refused("Invalid", "metadata.labels"):
            api.configmaps.create(config("one", labels))


def test_quantities_are_stored_in_canonical_form(api):
    wanted = [
        ("cpu", "0.5", "500m"),
        ("cpu", "2000m", "2"),
        ("cpu", 1.5, "1500m"),
        ("memory", "1024Mi", "1Gi"),
        ("memory", "1.5Gi", "1536Mi"),
        ("memory", "1000M", "1G"),
    ]
    for n, (resource, given, canonical) in enumerate(wanted):
        [container] = api.pods.create(pod_with(f"p{n}", resources={"requests": {resource: given}}))["spec"][
            "containers"
        ]
        assert container["resources"]["requests"] == {resource: canonical}
    with refused("BadRequest"):
        api.pods.create(pod_with(resources={"requests": {"memory": "1 gigabyte"}}))


def test_unknown_fields_are_refused_warned_about_or_ignored(api):
    with refused("BadRequest"):
        api.deployments.create(workload("strict", replicas=0, replicaz=2), fieldValidation="Strict")
    for name, level, warns in [("warn", "Warn", True), ("unset", None, True), ("ignore", "Ignore", False)]:
        body = {"apiVersion": "apps/v1", "kind": "Deployment", **workload(name, replicas=0, replicaz=2)}
        response = api.raw("POST", api.deployments.path, json=body, params={"fieldValidation": level})
        assert (response.status_code, "spec.replicaz" in response.headers.get("Warning", "")) == (201, warns)
        assert "replicaz" not in api.deployments.get(name)["spec"]


def test_yaml_is_accepted_as_a_body(api):
    text = (
        "apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: one  # a comment\n"
        "data:\n  text: |\n    two\n    lines\n  port: '80'\n"
    )
    api.call("POST", api.configmaps.path, data=text, headers={"Content-Type": "application/yaml"})
    assert api.configmaps.get("one")["data"] == {"text": "two\nlines\n", "port": "80"}


def test_malformed_bodies_are_refused(api):
    for text in (
        '{"metadata": {"name": "one"',
        "[]",
        json.dumps(config("one") | {"data": {"a": 1}}),
        json.dumps(config("one") | {"apiVersion": "apps/v1", "kind": "Deployment"}),
        json.dumps(config("one") | {"metadata": {"name": "one", "namespace": f"{api.namespace}-other"}}),
    ):
        with refused("BadRequest"):
            api.call("POST", api.configmaps.path, data=text, headers=JSON)
    with refused("UnsupportedMediaType"):
        api.call(
            "POST",
            api.configmaps.path,
            data=json.dumps(config("one")),
            headers={"Content-Type": "text/plain"},
        )
    assert api.configmaps.find("one") is None


def test_oversized_objects_are_refused(api):
    api.configmaps.create(config("fits", text="x" * 1_000_000))
    with refused("Invalid"):
        api.configmaps.create(config("large", text="x" * (2**20 + 1)))
    with refused("RequestEntityTooLarge"):
        api.configmaps.create(config("huge", text="x" * (3 * 2**20 + 1)))


def test_secret_string_data_is_folded_into_data(api):
    def encoded(text):
        return base64.b64encode(text.encode()).decode()

    api.secrets.create(
        {
            "metadata": {"name": "one"},
            "data": {"a": encoded("kept"), "b": encoded("loses")},
            "stringData": {"b": "wins", "c": "größe"},
        }
    )
    stored = api.secrets.get("one")
    assert stored["data"] == {"a": encoded("kept"), "b": encoded("wins"), "c": encoded("größe")}
    assert stored["type"] == "Opaque" and "stringData" not in stored


def test_immutable_config_map_can_only_be_relabelled_or_deleted(api):
    api.configmaps.create(config("one", a="1") | {"immutable": True})
    for field, value in {"data": {"a": "2"}, "immutable": False}.items():
        with refused("Invalid", field):
            api.configmaps.patch("one", {field: value})
    assert api.configmaps.patch("one", {"metadata": {"labels": {"new": "label"}}})["data"] == {"a": "1"}
    api.configmaps.delete("one")
    assert api.configmaps.find("one") is None


def test_each_service_gets_its_own_cluster_ip(api):
    specs = [api.services.create(service(f"s{n}"))["spec"] for n in range(5)]
    assert len({ipaddress.ip_address(spec["clusterIP"]) for spec in specs}) == 5
    assert all(spec["clusterIPs"] == [spec["clusterIP"]] for spec in specs)
    with refused("Invalid", "spec.clusterIP"):
        api.services.create(service("clash", clusterIP=specs[0]["clusterIP"]))
    assert api.services.create(service("headless", clusterIP="None"))["spec"]["clusterIP"] == "None"
    assert (
        "clusterIP"
        not in api.services.create(service("alias", type="ExternalName", externalName="db.example"))["spec"]
    )


def test_each_node_port_is_given_out_once(api):
    created = api.services.create(
        service(type="NodePort", ports=[{"name": "a", "port": 80}, {"name": "b", "port": 81}])
    )
    first, second = (port["nodePort"] for port in created["spec"]["ports"])
    assert first != second and all(30000 <= port <= 32767 for port in (first, second))
    for unavailable in (first, 80):
        with refused("Invalid", "spec.ports[0].nodePort"):
            api.services.create(
                service("clash", type="NodePort", ports=[{"port": 80, "nodePort": unavailable}])
            )


def test_limit_range_fills_in_and_bounds_container_resources(api):
    def admitted(**resources):
        return api.pods.create(pod_with(resources=resources), dryRun="All")["spec"]["containers"][0].get(
            "resources"
        )

    api.limitranges.create(
        named(
            limits=[
                {
                    "type": "Container",
                    "min": {"cpu": "100m"},
                    "max": {"cpu": "2"},
                    "default": {"cpu": "1"},
                    "defaultRequest": {"cpu": "250m"},
                }
            ]
        )
    )
    eventually(lambda: admitted() == {"limits": {"cpu": "1"}, "requests": {"cpu": "250m"}})
    assert admitted(limits={"cpu": "2"}) == {"limits": {"cpu": "2"}, "requests": {"cpu": "2"}}
    for resources in ({"limits": {"cpu": "3"}}, {"requests": {"cpu": "50m"}}):
        with refused("Forbidden"):
            admitted(**resources)


def test_nothing_is_created_in_a_namespace_that_does_not_exist(api):
    nowhere = api.within(f"{api.namespace}-absent")
    with refused("NotFound"):
        nowhere.configmaps.create(config("one"))
    assert nowhere.configmaps.list() == []
