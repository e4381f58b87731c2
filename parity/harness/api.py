"""A thin client for the Kubernetes HTTP API, configured from a kubeconfig."""

from __future__ import annotations

import base64
import builtins
import json
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import requests
import yaml

Json = dict[str, Any]

# The kinds that a client has as attributes, by apiVersion and by whether they are namespaced.
GROUPS = [
    ("v1", True, "Pod Service Endpoints ConfigMap Secret Event ServiceAccount ResourceQuota LimitRange"),
    ("v1", True, "ReplicationController PersistentVolumeClaim"),
    ("v1", False, "Namespace Node PersistentVolume"),
    ("apps/v1", True, "Deployment ReplicaSet StatefulSet DaemonSet ControllerRevision"),
    ("batch/v1", True, "Job CronJob"),
    ("autoscaling/v2", True, "HorizontalPodAutoscaler"),
    ("policy/v1", True, "PodDisruptionBudget"),
    ("coordination.k8s.io/v1", True, "Lease"),
    ("discovery.k8s.io/v1", True, "EndpointSlice"),
    ("rbac.authorization.k8s.io/v1", True, "Role RoleBinding"),
    ("rbac.authorization.k8s.io/v1", False, "ClusterRole ClusterRoleBinding"),
    ("storage.k8s.io/v1", False, "StorageClass"),
    ("scheduling.k8s.io/v1", False, "PriorityClass"),
    ("apiextensions.k8s.io/v1", False, "CustomResourceDefinition"),
]
IRREGULAR_PLURALS = {
    "Endpoints": "endpoints",
    "StorageClass": "storageclasses",
    "PriorityClass": "priorityclasses",
}
KINDS = {
    IRREGULAR_PLURALS.get(kind, f"{kind.lower()}s"): (version, kind, namespaced)
    for version, namespaced, kinds in GROUPS
    for kind in kinds.split()
}

PATCH_TYPES = {
    "merge": "application/merge-patch+json",
    "json": "application/json-patch+json",
    "strategic": "application/strategic-merge-patch+json",
    "apply": "application/apply-patch+yaml",
}


class ApiError(Exception):
    """A response outside 2xx; `status` is its Status object."""

    def __init__(self, response: requests.Response) -> None:
        request = f"{response.request.method} {response.url}"
        super().__init__(f"{response.status_code} {request}: {response.text[:600]}")
        self.code = response.status_code
        try:
            self.status = response.json()
        except ValueError:
            self.status = {}
        self.reason = self.status.get("reason")
        self.message = self.status.get("message", "")


class Api:
    """`api.pods` is the pods of this client's namespace; `api.within(None).pods` those of all."""

    def __init__(
        self, kubeconfig: str | Path, namespace: str | None = None, token: str | None = None
    ) -> None:
        self.kubeconfig, self.namespace, self._token = Path(kubeconfig), namespace, token
        config = yaml.safe_load(self.kubeconfig.read_text())
        cluster, user = config["clusters"][0]["cluster"], config["users"][0]["user"]
        self._files: list[IO[bytes]] = []
        self.server: str = cluster["server"]
        self.authority = self._file(cluster, "certificate-authority")
        token = user.get("token") if token is None else token
        self.headers = {"Authorization": f"Bearer {token}"} if token else {}
        self.certificate: tuple[str, str] | None = None
        if token is None:
            self.certificate = self._file(user, "client-certificate"), self._file(user, "client-key")

        self.http = requests.Session()
        self.http.trust_env = False
        self.http.verify, self.http.cert = self.authority, self.certificate
        self.http.headers.update(self.headers)

    def _file(self, section: Json, key: str) -> str:
        if key in section:
            return str(self.kubeconfig.parent / section[key])
        file = tempfile.NamedTemporaryFile(buffering=0)
        file.write(base64.b64decode(section[f"{key}-data"]))
        self._files.append(file)
        return file.name

    def within(self, namespace: str | None) -> Api:
        return Api(self.kubeconfig, namespace, self._token)

    def as_token(self, token: str) -> Api:
        """The same client with a bearer token; the empty token is anonymous."""
        return Api(self.kubeconfig, self.namespace, token)

    def raw(self, method: str, path: str, **options: Any) -> requests.Response:
        return self.http.request(method, self.server + path, **{"timeout": 60, **options})

    def call(self, method: str, path: str, **options: Any) -> Json:
        response = self.raw(method, path, **options)
        if not response.ok:
            raise ApiError(response)
        answer: Json = response.json()
        return answer

    def resource(self, api_version: str, kind: str, plural: str, namespaced: bool = True) -> Resource:
        root = "/api" if api_version == "v1" else "/apis"
        scope = f"/namespaces/{self.namespace}" if namespaced and self.namespace else ""
        return Resource(self, api_version, kind, f"{root}/{api_version}{scope}/{plural}")

    def __getattr__(self, plural: str) -> Resource:
        if plural not in KINDS:
            raise AttributeError(plural)
        version, kind, namespaced = KINDS[plural]
        return self.resource(version, kind, plural, namespaced)


class Resource:
    """One collection. Keyword arguments become query parameters; `name` may end in `/subresource`."""

    def __init__(self, api: Api, api_version: str, kind: str, path: str) -> None:
        self.api, self.path, self._type = api, path, {"apiVersion": api_version, "kind": kind}

    def create(self, body: Json, **query: object) -> Json:
        return self.api.call("POST", self.path, json=self._type | body, params=query)

    def get(self, name: str, **query: object) -> Json:
        return self.api.call("GET", f"{self.path}/{name}", params=query)

    def find(self, name: str) -> Json | None:
        try:
            return self.get(name)
        except ApiError as error:
            if error.code == 404:
                return None
            raise

    def page(self, **query: object) -> Json:
        return self.api.call("GET", self.path, params=query)

    def list(self, **query: object) -> builtins.list[Json]:
        return list(self.page(**query)["items"])

    def live(self, **query: object) -> builtins.list[Json]:
        """The objects that are not being deleted."""
        return [item for item in self.list(**query) if "deletionTimestamp" not in item["metadata"]]

    def replace(self, body: Json, subresource: str = "", **query: object) -> Json:
        path = f"{self.path}/{body['metadata']['name']}/{subresource}".rstrip("/")
        return self.api.call("PUT", path, json=self._type | body, params=query)

    def patch(self, name: str, body: Json | builtins.list[Json], how: str = "merge", **query: object) -> Json:
        if how == "apply" and isinstance(body, dict):
            body = self._type | body
        return self.api.call(
            "PATCH",
            f"{self.path}/{name}",
            data=json.dumps(body),
            params=query,
            headers={"Content-Type": PATCH_TYPES[how]},
        )

    def edit(self, name: str, change: Callable[[Json], object]) -> Json:
        """Read, change in place and replace, again on a conflict."""
        while True:
            body = self.get(name)
            change(body)
            try:
                return self.replace(body)
            except ApiError as error:
                if error.code != 409:
                    raise

    def delete(self, name: str, **delete_options: object) -> Json:
        return self.api.call("DELETE", f"{self.path}/{name}", json=delete_options or None)

    def watch(self, timeoutSeconds: int = 30, **query: object) -> Iterator[Json]:
        """Opens the watch at once and returns its events."""
        response = self.api.raw(
            "GET",
            self.path,
            stream=True,
            timeout=timeoutSeconds + 30,
            params={"watch": "true", "timeoutSeconds": timeoutSeconds, **query},
        )
        if not response.ok:
            raise ApiError(response)

        def events() -> Iterator[Json]:
            with response:
                # With no size, which the annotations leave out, each chunk is handed over as it arrives.
                lines = response.iter_lines(chunk_size=None)  # type: ignore[call-overload]
                yield from (json.loads(line) for line in lines if line)

        return events()
