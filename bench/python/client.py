"""What the comparison needs besides the parity harness' client."""

import http.client
import json
import ssl
from collections.abc import Callable, Iterator

from harness import Api, Json, Resource

Send = Callable[..., http.client.HTTPResponse]

WATCH_SECONDS = 3000


def connect(api: Api) -> Send:
    """A bare connection, for the measurements in which the cost of `requests` would show."""
    context = ssl.create_default_context(cafile=api.authority)
    if api.certificate:
        context.load_cert_chain(*api.certificate)
    host = api.server.removeprefix("https://")
    connection = http.client.HTTPSConnection(host, context=context, timeout=120)

    def send(method: str, path: str, body: Json | None = None) -> http.client.HTTPResponse:
        payload = json.dumps(body).encode() if body else None
        connection.request(method, path, payload, {"Content-Type": "application/json", **api.headers})
        response = connection.getresponse()
        assert response.status < 300, response.read()
        return response

    return send


def watch_from_now(resource: Resource, fields: str) -> Iterator[Json]:
    """A server may drop a slow watcher, so this watch resumes."""

    def events(revision: str) -> Iterator[Json]:
        while True:
            for event in resource.watch(WATCH_SECONDS, fieldSelector=fields, resourceVersion=revision):
                assert event["type"] != "ERROR", event
                revision = event["object"]["metadata"]["resourceVersion"]
                yield event

    return events(resource.page(limit=1)["metadata"]["resourceVersion"])
