"""Builders and readers for objects. An image's name tells ScriptedNodes how its pod behaves."""

from .api import Json


def pod_spec(image: str = "ready", **spec: object) -> Json:
    return {"containers": [{"name": "main", "image": image}], **spec}


def pod(name: str, image: str = "ready", labels: Json | None = None, **spec: object) -> Json:
    return {"metadata": {"name": name, "labels": labels or {}}, "spec": pod_spec(image, **spec)}


def template(app: str, image: str = "ready", **spec: object) -> Json:
    return {"metadata": {"labels": {"app": app}}, "spec": pod_spec(image, **spec)}


def workload(name: str, image: str = "ready", pod_fields: Json | None = None, **spec: object) -> Json:
    """A Deployment, ReplicaSet, StatefulSet or DaemonSet whose pods are labelled app=name."""
    return {
        "metadata": {"name": name},
        "spec": {
            "selector": {"matchLabels": {"app": name}},
            "template": template(name, image, **(pod_fields or {})),
            **spec,
        },
    }


def condition(body: Json, kind: str) -> Json:
    """The condition of that type, or an empty dict."""
    return next((c for c in body.get("status", {}).get("conditions") or [] if c["type"] == kind), {})


def is_ready(body: Json) -> bool:
    return condition(body, "Ready").get("status") == "True"


def owned_by(owner: Json, **reference: object) -> list[Json]:
    """An ownerReferences list that names `owner`."""
    return [
        {
            "apiVersion": owner["apiVersion"],
            "kind": owner["kind"],
            "name": owner["metadata"]["name"],
            "uid": owner["metadata"]["uid"],
            **reference,
        }
    ]
