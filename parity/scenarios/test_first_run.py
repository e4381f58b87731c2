"""The main job: declare a Deployment, and the cluster makes it so and keeps it so."""

from harness import eventually, is_ready, workload

MANIFEST = """
apiVersion: apps/v1
kind: Deployment
metadata: {{name: web}}
spec:
  replicas: {replicas}
  selector: {{matchLabels: {{app: web}}}}
  template:
    metadata: {{labels: {{app: web}}}}
    spec:
      nodeSelector: {{parity/pool: {pool}}}
      tolerations: [{{key: parity/pool, value: {pool}}}]
      containers: [{{name: main, image: "{image}"}}]
"""


def ready_names(api):
    return {p["metadata"]["name"] for p in api.pods.live() if is_ready(p)}


def test_deployment_gets_ready_pods_on_nodes(api, nodes):
    names = {nodes.add(), nodes.add()}
    api.deployments.create(workload("web", replicas=3, pod_fields=nodes.only))
    eventually(lambda: api.deployments.get("web")["status"]["availableReplicas"] == 3)
    [replica_set] = api.replicasets.list()
    pods = api.pods.list()
    assert len(pods) == 3
    assert {p["spec"]["nodeName"] for p in pods} <= names
    assert {p["metadata"]["ownerReferences"][0]["uid"] for p in pods} == {replica_set["metadata"]["uid"]}


def test_deleted_pod_is_replaced(api, nodes):
    nodes.add()
    api.deployments.create(workload("web", replicas=2, pod_fields=nodes.only))
    eventually(lambda: len(ready_names(api)) == 2)
    victim, survivor = ready_names(api)
    api.pods.delete(victim)
    eventually(lambda: api.pods.find(victim) is None and len(ready_names(api)) == 2)
    assert survivor in ready_names(api)


def test_kubectl_applies_rolls_scales_and_deletes(api, nodes, kubectl):
    nodes.add()

    def apply(replicas, image):
        return kubectl(
            "apply", "-f", "-", stdin=MANIFEST.format(replicas=replicas, image=image, pool=api.namespace)
        ).stdout

    assert "created" in apply(2, "ready:1")
    kubectl("rollout", "status", "deployment/web", "--timeout=60s")
    assert "unchanged" in apply(2, "ready:1")
    assert "configured" in apply(2, "ready:2")
    kubectl("rollout", "status", "deployment/web", "--timeout=60s")
    assert {p["spec"]["containers"][0]["image"] for p in api.pods.live()} == {"ready:2"}
    kubectl("scale", "deployment/web", "--replicas=4")
    eventually(lambda: "4/4" in kubectl("get", "deployments").stdout)
    kubectl("delete", "deployment/web")
    eventually(lambda: not api.replicasets.list() and not api.pods.list())
