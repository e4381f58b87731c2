"""Finds where Flyball's defaults and validation differ from Kubernetes'.

Each object of the manifests is created on both as a dry run, and the verdicts and the defaulted results are
compared. With --mutations, seeded edits of one field of the accepted objects are compared by verdict alone.
"""

import argparse
import copy
import json
import random
import re
import sys
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from harness import Api, Json
from harness.clusters import FLYBALL, KUBERNETES, running

FieldPath = tuple[str | int, ...]
# Each object, with the words that name it in a report.
Objects = list[tuple[str, Json]]

# Values that each cluster chooses for itself.
GENERATED_FIELDS = {
    "uid",
    "creationTimestamp",
    "resourceVersion",
    "managedFields",
    "clusterIP",
    "clusterIPs",
    "nodePort",
    "healthCheckNodePort",
    "controller-uid",
    "batch.kubernetes.io/controller-uid",
}
# What a mutation puts into a field. None removes the field.
MUTATED_VALUES: list[object] = [None, "", "Not Valid!", "x" * 300, "10", -1, 0, 70000, 1.5, True, [], {}]
# Kubernetes checks a few things, such as a node port's range, only outside a dry run.
MIN_SHARE_OF_MUTATIONS = 0.99


def main() -> None:
    parser = argparse.ArgumentParser(prog="cargo xtask differ", description=__doc__)
    parser.add_argument("paths", type=Path, nargs="+", help="YAML files, or folders of them")
    parser.add_argument("--mutations", type=int, default=0)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    objects = list(load(args.paths))
    if not objects:
        sys.exit("found no object in those paths")

    with running(KUBERNETES) as theirs, running(FLYBALL) as ours:
        clusters = [Api(theirs), Api(ours)]
        for api in clusters:
            prepare(api, [body for _, body in objects])
        agreed, accepted = compare_objects(clusters, objects)
        print(f"{agreed}/{len(objects)} objects agree ({len(accepted)} valid)")
        if args.mutations and not accepted:
            sys.exit("found no valid object to mutate")
        mutants_agreed, refused = compare_mutations(clusters, accepted, args.mutations, args.seed)
        print(f"{mutants_agreed}/{args.mutations} mutations agree ({refused} invalid)")
    sys.exit(agreed < len(objects) or mutants_agreed < MIN_SHARE_OF_MUTATIONS * args.mutations)


def compare_objects(clusters: list[Api], objects: Objects) -> tuple[int, Objects]:
    """Returns how many agree, and the objects that Kubernetes accepts."""
    agreed, accepted = 0, []
    for label, body in objects:
        (expected, theirs), (verdict, ours) = (submit(api, body, body) for api in clusters)
        if expected == "accepted":
            accepted.append((label, body))
        if verdict != expected:
            print(f"{label}: {verdict}, but Kubernetes: {expected}. {message(ours, theirs)}")
        elif verdict == "accepted" and (want := comparable(body, theirs)) != (got := comparable(body, ours)):
            print(f"{label}:")
            for path in want | got:
                if want.get(path) != got.get(path):
                    print(f"  {dotted(path)}: {got.get(path)!r}, but Kubernetes: {want.get(path)!r}")
        else:
            agreed += 1
    return agreed, accepted


def compare_mutations(clusters: list[Api], objects: Objects, count: int, seed: int) -> tuple[int, int]:
    """Returns how many agree, and how many Kubernetes does not accept."""
    rng, agreed, refused = random.Random(seed), 0, 0
    for _ in range(count):
        label, body = rng.choice(objects)
        edit, mutant = mutate(body, rng)
        (expected, theirs), (verdict, ours) = (submit(api, body, mutant) for api in clusters)
        refused += expected != "accepted"
        if verdict == expected or (expected, verdict) == ("crashed", "refused"):
            agreed += 1
        else:
            print(
                f"{label} with {edit}: {verdict}, but Kubernetes: {expected}. {message(ours, theirs)[:200]}"
            )
    return agreed, refused


class Loader(yaml.SafeLoader):
    """Reads dates and a bare `=` as the strings that they are to Kubernetes."""


for tag in ("timestamp", "value"):
    Loader.add_constructor(f"tag:yaml.org,2002:{tag}", lambda loader, node: node.value)


def load(paths: list[Path]) -> Iterator[tuple[str, Json]]:
    for path in paths:
        for file in sorted(path.rglob("*.yaml")) if path.is_dir() else [path]:
            for document in filter(None, yaml.load_all(file.read_text(), Loader)):
                for body in document.get("items") or [document]:
                    yield f"{file.name}: {body['kind']}/{body['metadata'].get('name')}", body


def prepare(api: Api, objects: list[Json]) -> None:
    """Creates the namespaces and definitions that the objects need in order to be admitted."""
    for namespace in {body["metadata"].get("namespace", "default") for body in objects}:
        api.raw("POST", api.namespaces.path, json={"metadata": {"name": namespace}})
    for body in objects:
        if (body["apiVersion"], body["kind"]) == ("apiextensions.k8s.io/v1", "CustomResourceDefinition"):
            submit(api, body, body, dry_run=False)
            await_served(api, body["spec"])
    # Controllers give each namespace its ServiceAccount, and Kubernetes' admission reads from caches.
    time.sleep(3)
    served.cache_clear()


def await_served(api: Api, definition: Json) -> None:
    """Gives up after 20 s, since the definition may have been refused."""
    names = [version["name"] for version in definition.get("versions", []) if version.get("served")]
    for _ in range(100):
        served.cache_clear()
        kinds = (served(api, f"{definition['group']}/{name}")[1] for name in names)
        if all(definition["names"]["kind"] in each for each in kinds):
            return
        time.sleep(0.2)


@cache
def served(api: Api, version: str) -> tuple[str, Json]:
    """The path of an API version, and its resources by kind."""
    root = "/api/v1" if version == "v1" else f"/apis/{version}"
    response = api.raw("GET", root)
    resources = response.json()["resources"] if response.ok else []
    return root, {resource["kind"]: resource for resource in resources if "/" not in resource["name"]}


def submit(api: Api, original: Json, body: Json, dry_run: bool = True) -> tuple[str, Json]:
    """Posts `body` to where `original` belongs, and returns the verdict and the answer."""
    root, kinds = served(api, original["apiVersion"])
    if not (resource := kinds.get(original["kind"])):
        return "not served", {}
    scope = (
        f"/namespaces/{original['metadata'].get('namespace', 'default')}" if resource["namespaced"] else ""
    )
    query = {"fieldValidation": "Strict"} | ({"dryRun": "All"} if dry_run else {})
    response = api.raw("POST", f"{root}{scope}/{resource['name']}", json=body, params=query)
    verdict = "accepted" if response.ok else "crashed" if response.status_code >= 500 else "refused"
    return verdict, response.json()


def comparable(sent: Json, stored: Json) -> dict[FieldPath, object]:
    """The stored object's values, without its status, zero values and what a cluster chooses for itself."""
    stored = json.loads(re.sub(r"kube-api-access-\w+", "kube-api-access", json.dumps(stored)))
    ignored = GENERATED_FIELDS.copy()
    if "storageClassName" not in sent.get("spec", {}):
        ignored.add("storageClassName")
    if sent["kind"] == "Service":
        ignored.add("finalizers")
    if "name" not in sent["metadata"]:
        del stored["metadata"]["name"]
    kept = ((path, value) for path, value in leaves(stored) if value and path[0] != "status")
    return {path: value for path, value in kept if ignored.isdisjoint(path)}


def mutate(body: Json, rng: random.Random) -> tuple[str, Json]:
    """Returns the edit in words, and the edited copy."""
    body = copy.deepcopy(body)
    paths = [path for path, _ in leaves(body) if path[0] not in ("apiVersion", "kind", "status")]
    path = rng.choice([path for path in paths if path != ("metadata", "namespace")])
    value = rng.choice(MUTATED_VALUES)
    parent: Any = body
    for key in path[:-1]:
        parent = parent[key]
    if value is None:
        del parent[path[-1]]
        return f"{dotted(path)} = absent", body
    parent[path[-1]] = value
    return f"{dotted(path)} = {json.dumps(value)[:20]}", body


def leaves(value: object, path: FieldPath = ()) -> Iterator[tuple[FieldPath, object]]:
    if isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(child, (*path, key))
    else:
        yield path, value


def dotted(path: FieldPath) -> str:
    return ".".join(map(str, path))


def message(ours: Json, theirs: Json) -> str:
    return str(ours.get("message") or theirs.get("message") or "")


if __name__ == "__main__":
    main()
