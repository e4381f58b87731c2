"""The real kubectl works unchanged. Its `create` subcommands send protobuf bodies."""

import base64
import json
import re
import subprocess

from harness import eventually, pod, workload
from scenarios.api.support import config, idle_pod, part


def web_manifest(container, **spec):
    body = workload(
        "web", pod_fields={"containers": [{"name": "main", "image": "app:1", **container}]}, **spec
    )
    return json.dumps({"apiVersion": "apps/v1", "kind": "Deployment", **body})


def table(text):
    """The rows of kubectl's output as dicts."""
    header, *rows = (re.split(r"\s{2,}", line.strip()) for line in text.splitlines())
    return [dict(zip(header, row, strict=False)) for row in rows]


def test_create_makes_workloads(api, kubectl):
    kubectl("create", "deployment", "web", "--image=app:1", "--replicas=2", "--port=8080")
    wanted = {
        "replicas": 2,
        "selector": {"matchLabels": {"app": "web"}},
        "template": {"spec": {"containers": [{"image": "app:1", "ports": [{"containerPort": 8080}]}]}},
    }
    assert part(api.deployments.get("web")["spec"], wanted) == wanted
    kubectl("create", "job", "once", "--image=app:1", "--", "echo", "two words")
    wanted = {
        "backoffLimit": 6,
        "template": {"spec": {"restartPolicy": "Never", "containers": [{"command": ["echo", "two words"]}]}},
    }
    assert part(api.jobs.get("once")["spec"], wanted) == wanted
    again = kubectl("create", "job", "once", "--image=app:1", check=False)
    assert again.returncode == 1 and "once" in again.stderr


def test_create_makes_namespaces_config_maps_and_secrets(api, kubectl, tmp_path):
    (tmp_path / "blob").write_bytes(b"\x00\xff\xfe")
    kubectl("create", "configmap", "settings", "--from-literal=mode=fast", f"--from-file={tmp_path / 'blob'}")
    stored = api.configmaps.get("settings")
    assert (stored["data"], stored["binaryData"]) == ({"mode": "fast"}, {"blob": "AP/+"})
    kubectl("create", "secret", "generic", "login", "--from-literal=user=ada")
    assert base64.b64decode(api.secrets.get("login")["data"]["user"]) == b"ada"
    name = f"{api.namespace}-made"
    kubectl("create", "namespace", name)
    try:
        assert api.namespaces.get(name)["status"]["phase"] == "Active"
    finally:
        kubectl("delete", "namespace", name, "--wait=false")


def test_get_prints_the_usual_columns_and_get_all_covers_workloads(api, nodes, kubectl):
    node = nodes.add()
    api.deployments.create(workload("web", "ready:1", nodes.only, replicas=1))
    address = api.services.create({"metadata": {"name": "web"}, "spec": {"ports": [{"port": 80}]}})["spec"][
        "clusterIP"
    ]
    api.configmaps.create(config("settings"))
    eventually(lambda: api.deployments.get("web")["status"]["availableReplicas"] == 1)
    [running] = api.pods.list()
    for resource, wanted in {
        "po": {
            "READY": "1/1",
            "STATUS": "Running",
            "RESTARTS": "0",
            "IP": running["status"]["podIP"],
            "NODE": node,
        },
        "deploy": {
            "NAME": "web",
            "READY": "1/1",
            "UP-TO-DATE": "1",
            "AVAILABLE": "1",
            "IMAGES": "ready:1",
            "SELECTOR": "app=web",
        },
        "svc": {"TYPE": "ClusterIP", "CLUSTER-IP": address, "PORT(S)": "80/TCP"},
        f"node/{node}": {"NAME": node, "STATUS": "Ready"},
    }.items():
        assert part(table(kubectl("get", resource, "-o", "wide").stdout), [wanted]) == [wanted]
    kinds = {line.split("/")[0] for line in kubectl("get", "all", "-o", "name").stdout.split()}
    assert {"pod", "service", "deployment.apps", "replicaset.apps"} <= kinds and "configmap" not in kinds


def test_get_watch_prints_a_row_for_each_change(api, tmp_path):
    api.configmaps.create(config("one", {"mine": "yes"}))
    command = [
        "kubectl",
        "--namespace",
        api.namespace,
        "--cache-dir",
        tmp_path,
        "--request-timeout=60s",
        "get",
        "configmaps",
        "-l",
        "mine",
        "-w",
        "--output-watch-events",
        "--no-headers",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watcher:
        try:
            assert watcher.stdout.readline().split()[:3] == ["ADDED", "one", "0"]
            api.configmaps.patch("one", {"data": {"a": "1", "b": "2"}})
            assert watcher.stdout.readline().split()[:3] == ["MODIFIED", "one", "2"]
            api.configmaps.delete("one")
            assert watcher.stdout.readline().split()[:2] == ["DELETED", "one"]
        finally:
            watcher.kill()


def test_describe_and_get_events_show_the_events_of_an_object(api, kubectl):
    for name, reason in {"one": "Overheated", "two": "Unrelated"}.items():
        uid = api.pods.create(idle_pod(name, image=f"{name}:7"))["metadata"]["uid"]
        api.events.create(
            {
                "metadata": {"name": f"{name}.1"},
                "type": "Warning",
                "reason": reason,
                "message": "fan stopped",
                "involvedObject": {
                    "apiVersion": "v1",
                    "kind": "Pod",
                    "namespace": api.namespace,
                    "name": name,
                    "uid": uid,
                },
            }
        )
    described = kubectl("describe", "pod", "one").stdout
    assert "one:7" in described and "Overheated" in described and "Unrelated" not in described
    wanted = {"TYPE": "Warning", "REASON": "Overheated", "OBJECT": "pod/one", "MESSAGE": "fan stopped"}
    rows = table(kubectl("get", "events", "--field-selector=involvedObject.name=one").stdout)
    assert wanted in part(rows, [wanted] * len(rows)) and {row["OBJECT"] for row in rows} == {"pod/one"}


def test_explain_and_api_resources_describe_the_api(kubectl):
    assert re.search(r"FIELD:\s+replicas <integer>", kubectl("explain", "deployment.spec.replicas").stdout)
    assert re.search(r"^\s+image\s+<string>", kubectl("explain", "pod.spec.containers").stdout, re.MULTILINE)
    assert kubectl("explain", "pod.spec.absent", check=False).returncode == 1
    rows = {tuple(line.split()) for line in kubectl("api-resources").stdout.splitlines()}
    assert {
        ("pods", "po", "v1", "true", "Pod"),
        ("nodes", "no", "v1", "false", "Node"),
        ("jobs", "batch/v1", "true", "Job"),
        ("deployments", "deploy", "apps/v1", "true", "Deployment"),
    } <= rows


def test_apply_removes_what_left_the_file_and_keeps_what_others_set(api, kubectl):
    def apply(*variables, check=True, **spec):
        manifest = web_manifest({"env": [{"name": name, "value": "1"} for name in variables]}, **spec)
        return kubectl("apply", "-f", "-", stdin=manifest, check=check)

    apply("A", "B", minReadySeconds=5)
    api.deployments.patch("web", {"spec": {"replicas": 0}})
    apply("C", "A")
    spec = api.deployments.get("web")["spec"]
    assert [variable["name"] for variable in spec["template"]["spec"]["containers"][0]["env"]] == ["C", "A"]
    assert (spec["replicas"], spec.get("minReadySeconds", 0)) == (0, 0)
    misspelt = apply("C", "A", replicaz=2, check=False)
    assert misspelt.returncode == 1 and "replicaz" in misspelt.stderr


def test_server_side_apply_stops_at_a_conflict_until_forced(api, kubectl):
    def apply(*flags):
        body = json.dumps(config("one", mode="file"))
        code = kubectl("apply", "--server-side", *flags, "-f", "-", stdin=body, check=False).returncode
        return code, api.configmaps.get("one")["data"]["mode"]

    assert apply() == (0, "file")
    api.configmaps.patch("one", {"data": {"mode": "by hand"}}, fieldManager="editor")
    assert apply() == (1, "by hand")
    assert apply("--force-conflicts") == (0, "file")


def test_diff_shows_a_change_without_making_it(api, kubectl):
    before, after = (json.dumps(config("one", mode=mode)) for mode in ("slow", "fast"))
    kubectl("apply", "-f", "-", stdin=before)
    assert kubectl("diff", "-f", "-", stdin=before).stdout == ""
    result = kubectl("diff", "-f", "-", stdin=after, check=False)
    assert result.returncode == 1 and {"-  mode: slow", "+  mode: fast"} <= set(result.stdout.splitlines())
    assert api.configmaps.get("one")["data"] == {"mode": "slow"}


def test_label_annotate_patch_set_image_and_expose_act_on_a_deployment(api, kubectl):
    api.deployments.create(workload("web", replicas=0))
    kubectl("label", "deployment/web", "tier=front", "draft=yes")
    kubectl("label", "deployment/web", "draft-")
    kubectl("annotate", "deployment/web", "example.com/note=any text")
    kubectl("patch", "deployment/web", "-p", '{"spec": {"minReadySeconds": 4}}')
    kubectl("set", "image", "deployment/web", "main=app:2")
    stored = api.deployments.get("web")
    wanted = {
        "metadata": {"labels": {"tier": "front"}, "annotations": {"example.com/note": "any text"}},
        "spec": {"minReadySeconds": 4, "template": {"spec": {"containers": [{"image": "app:2"}]}}},
    }
    assert part(stored, wanted) == wanted and "draft" not in stored["metadata"]["labels"]
    kubectl("expose", "deployment/web", "--port=80", "--target-port=8080")
    wanted = {"selector": {"app": "web"}, "ports": [{"port": 80, "targetPort": 8080}]}
    assert part(api.services.get("web")["spec"], wanted) == wanted


def test_wait_returns_when_the_condition_holds_and_fails_when_it_does_not(api, nodes, kubectl):
    api.pods.create(pod("one", **nodes.only))
    assert kubectl("wait", "pod/one", "--for=condition=Ready", "--timeout=1s", check=False).returncode == 1
    nodes.add()
    kubectl("wait", "pod/one", "--for=condition=Ready", "--timeout=60s")
    api.pods.delete("one")
    kubectl("wait", "pod/one", "--for=delete", "--timeout=60s")
    assert api.pods.find("one") is None


def test_kustomization_is_applied_and_deleted(api, kubectl, tmp_path):
    (tmp_path / "web.json").write_text(
        web_manifest({"envFrom": [{"configMapRef": {"name": "settings"}}]}, replicas=0)
    )
    (tmp_path / "kustomization.yaml").write_text(
        json.dumps(
            {
                "namePrefix": "blue-",
                "resources": ["web.json"],
                "images": [{"name": "app", "newTag": "2"}],
                "configMapGenerator": [{"name": "settings", "literals": ["mode=fast"]}],
            }
        )
    )
    kubectl("apply", "-k", tmp_path)
    [container] = api.deployments.get("blue-web")["spec"]["template"]["spec"]["containers"]
    settings = container["envFrom"][0]["configMapRef"]["name"]
    assert (container["image"], api.configmaps.get(settings)["data"]) == ("app:2", {"mode": "fast"})
    kubectl("delete", "-k", tmp_path)
    assert api.deployments.find("blue-web") is None and api.configmaps.find(settings) is None
