"""A thin client for the Kubernetes HTTP API, which is all that the comparison knows of either side."""

import base64
import http.client
import json
import ssl
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import requests
import yaml

Json = dict[str, Any]
Send = Callable[..., http.client.HTTPResponse]

WATCH_SECONDS = 3000


class Api:
    """The administrator's session. It keeps its connections alive."""

    def __init__(self, kubeconfig: Path) -> None:
        config = yaml.safe_load(kubeconfig.read_text())
        cluster, user = config["clusters"][0]["cluster"], config["users"][0]["user"]
        self._folder = kubeconfig.parent
        self._scratch_files: list[IO[bytes]] = []
        self._server: str = cluster["server"]
        self._authority = self._file(cluster, "certificate-authority")
        self._certificate: tuple[str, str] | None = None
        self._headers: dict[str, str] = {}
        if "token" in user:
            self._headers["Authorization"] = f"Bearer {user['token']}"
        else:
            self._certificate = self._file(user, "client-certificate"), self._file(user, "client-key")

        self._session = requests.Session()
        self._session.trust_env = False
        self._session.verify, self._session.cert = self._authority, self._certificate
        self._session.headers.update(self._headers)

        self.namespaces = Collection(self, "v1", "Namespace")
        self.nodes = Collection(self, "v1", "Node")
        self.pods = Collection(self, "v1", "Pod", "default")
        self.config_maps = Collection(self, "v1", "ConfigMap", "default")
        self.public_config_maps = Collection(self, "v1", "ConfigMap", "kube-public")
        self.deployments = Collection(self, "apps/v1", "Deployment", "default")
        self.node_leases = Collection(self, "coordination.k8s.io/v1", "Lease", "kube-node-lease")

    def request(self, method: str, path: str, timeout: int = 60, **options: Any) -> requests.Response:
        response = self._session.request(method, self._server + path, timeout=timeout, **options)
        if not response.ok:
            raise requests.HTTPError(f"{method} {path}: {response.text}", response=response)
        return response

    def connect(self) -> Send:
        """A bare connection, for the measurements in which the cost of `requests` would show."""
        context = ssl.create_default_context(cafile=self._authority)
        if self._certificate:
            context.load_cert_chain(*self._certificate)
        host = self._server.removeprefix("https://")
        connection = http.client.HTTPSConnection(host, context=context, timeout=120)

        def send(method: str, path: str, body: Json | None = None) -> http.client.HTTPResponse:
            payload = json.dumps(body).encode() if body else None
            connection.request(method, path, payload, {"Content-Type": "application/json", **self._headers})
            response = connection.getresponse()
            assert response.status < 300, response.read()
            return response

        return send

    def _file(self, section: Json, key: str) -> str:
        if key in section:
            return str(self._folder / section[key])
        file = tempfile.NamedTemporaryFile(buffering=0)
        file.write(base64.b64decode(section[f"{key}-data"]))
        self._scratch_files.append(file)
        return file.name


class Collection:
    """The objects of one kind in one namespace. Keyword arguments become query parameters."""

    def __init__(self, api: Api, api_version: str, kind: str, namespace: str | None = None) -> None:
        root = "/api" if api_version == "v1" else "/apis"
        scope = f"/namespaces/{namespace}" if namespace else ""
        self.path = f"{root}/{api_version}{scope}/{kind.lower()}s"
        self._api, self._type = api, {"apiVersion": api_version, "kind": kind}

    def create(self, body: Json) -> Json:
        return self._call("POST", self.path, json=self._type | body)

    def exists(self, name: str) -> bool:
        try:
            return bool(self._call("GET", f"{self.path}/{name}"))
        except requests.HTTPError as error:
            if error.response is not None and error.response.status_code == 404:
                return False
            raise

    def page(self, **query: object) -> Json:
        return self._call("GET", self.path, params=query)

    def merge(self, name: str, patch: Json) -> None:
        headers = {"Content-Type": "application/merge-patch+json"}
        self._call("PATCH", f"{self.path}/{name}", data=json.dumps(patch), headers=headers)

    def delete(self, name: str) -> None:
        self._call("DELETE", f"{self.path}/{name}")

    def watch(self, **query: str) -> Iterator[Json]:
        params = {"watch": "true", "timeoutSeconds": WATCH_SECONDS, **query}
        with self._api.request("GET", self.path, WATCH_SECONDS + 30, stream=True, params=params) as response:
            # With no size, which the annotations leave out, each chunk is handed over as it arrives.
            lines = response.iter_lines(chunk_size=None)  # type: ignore[call-overload]
            yield from (json.loads(line) for line in lines if line)

    def follow(self, fields: str) -> Iterator[Json]:
        """The events from now on. A server may drop a slow watcher, so the watch resumes."""

        def events(revision: str) -> Iterator[Json]:
            while True:
                for event in self.watch(fieldSelector=fields, resourceVersion=revision):
                    assert event["type"] != "ERROR", event
                    revision = event["object"]["metadata"]["resourceVersion"]
                    yield event

        return events(self.page(limit=1)["metadata"]["resourceVersion"])

    def _call(self, method: str, path: str, **options: Any) -> Json:
        answer: Json = self._api.request(method, path, **options).json()
        return answer
