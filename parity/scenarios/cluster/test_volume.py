"""Claims bind to volumes that an administrator made, one to one."""

import pytest

from harness import condition, eventually, is_ready, pod, stays

RETRIED = 60  # seconds; a binder may revisit waiting claims only now and then


class Storage:
    """Volumes and claims of a class without a provisioner. Volumes go by short names."""

    def __init__(self, api, create_global, mode):
        self.api, self._create, self.prefix = api, create_global, f"{api.namespace}-"
        create_global(
            api.storageclasses,
            {
                "metadata": {"name": api.namespace},
                "provisioner": "kubernetes.io/no-provisioner",
                "volumeBindingMode": mode,
            },
        )

    def offer(self, name, size="1Gi", labels=None, **spec):
        source = {"local" if "nodeAffinity" in spec else "hostPath": {"path": f"/parity/{self.prefix}{name}"}}
        self._create(
            self.api.persistentvolumes,
            {
                "metadata": {"name": self.prefix + name, "labels": labels or {}},
                "spec": {
                    "storageClassName": self.api.namespace,
                    "capacity": {"storage": size},
                    "accessModes": ["ReadWriteOnce"],
                    "persistentVolumeReclaimPolicy": "Retain",
                    **source,
                    **spec,
                },
            },
        )
        eventually(lambda: self.phase(name) in ("Available", "Bound"))

    def claim(self, name, size="1Gi", **spec):
        return self.api.persistentvolumeclaims.create(
            {
                "metadata": {"name": name},
                "spec": {
                    "storageClassName": self.api.namespace,
                    "resources": {"requests": {"storage": size}},
                    "accessModes": ["ReadWriteOnce"],
                    **spec,
                },
            }
        )

    def volume(self, name):
        return self.api.persistentvolumes.find(self.prefix + name)

    def phase(self, volume):
        return self.volume(volume)["status"]["phase"]

    def bindings(self):
        """Claim -> volume, for the claims that are Bound."""
        return {
            c["metadata"]["name"]: c["spec"]["volumeName"].removeprefix(self.prefix)
            for c in self.api.persistentvolumeclaims.list()
            if c["status"]["phase"] == "Bound"
        }

    def bound(self, claim):
        return eventually(lambda: self.bindings()[claim], within=RETRIED)


@pytest.fixture
def storage(api, create_global):
    return Storage(api, create_global, "Immediate")


def user_of(claim, name, **spec):
    return pod(name, volumes=[{"name": "data", "persistentVolumeClaim": {"claimName": claim}}], **spec)


def test_claim_binds_to_the_smallest_volume_that_fits(api, storage):
    for name, size in [("huge", "20Gi"), ("snug", "5Gi"), ("tiny", "1Gi"), ("roomy", "10Gi")]:
        storage.offer(name, size)
    claim = storage.claim("data", "3Gi")
    assert storage.bound("data") == "snug"
    assert api.persistentvolumeclaims.get("data")["status"]["capacity"] == {"storage": "5Gi"}
    eventually(lambda: storage.phase("snug") == "Bound")
    reference = storage.volume("snug")["spec"]["claimRef"]
    assert (reference["namespace"], reference["name"], reference["uid"]) == (
        api.namespace,
        "data",
        claim["metadata"]["uid"],
    )
    assert {storage.phase(name) for name in ("huge", "tiny", "roomy")} == {"Available"}


@pytest.mark.parametrize("mismatch", ["class", "access mode", "labels"])
def test_claim_passes_over_a_closer_size_that_does_not_match(api, storage, mismatch):
    matching = {"labels": {"tier": "gold"}, "accessModes": ["ReadWriteOnce", "ReadWriteMany"]}
    storage.offer(
        "decoy",
        "1Gi",
        **matching
        | {
            "class": {"storageClassName": f"{api.namespace}-other"},
            "access mode": {"accessModes": ["ReadWriteOnce", "ReadOnlyMany"]},
            "labels": {"labels": {"tier": "tin"}},
        }[mismatch],
    )
    storage.offer("match", "9Gi", **matching)
    storage.claim("data", accessModes=["ReadWriteMany"], selector={"matchLabels": {"tier": "gold"}})
    assert storage.bound("data") == "match"


def test_binding_can_be_arranged_from_either_side(api, storage):
    storage.offer("reserved", "1Gi", claimRef={"namespace": api.namespace, "name": "expected"})
    for name, size in [("plain", "2Gi"), ("spare", "3Gi"), ("wanted", "9Gi")]:
        storage.offer(name, size)
    for claim, spec, volume in [
        ("choosy", {"volumeName": storage.prefix + "wanted"}, "wanted"),
        ("stranger", {}, "plain"),
        ("expected", {}, "reserved"),
    ]:
        storage.claim(claim, **spec)
        assert storage.bound(claim) == volume


def test_two_claims_never_share_a_volume(storage):
    for name in ("one", "two"):
        storage.offer(name)
    for name in "abcdef":
        storage.claim(name)
    bindings = eventually(lambda: len(found := storage.bindings()) >= 2 and found, within=RETRIED)
    assert sorted(bindings.values()) == ["one", "two"]
    stays(lambda: storage.bindings() == bindings)
    assert {
        storage.volume(volume)["spec"]["claimRef"]["name"]: volume for volume in ("one", "two")
    } == bindings


def test_retained_volume_is_released_and_not_handed_to_a_namesake_claim(api, storage):
    storage.offer("disk")
    storage.claim("data")
    storage.bound("data")
    api.persistentvolumeclaims.delete("data")
    eventually(
        lambda: not api.persistentvolumeclaims.find("data") and storage.phase("disk") == "Released",
        within=RETRIED,
    )
    storage.claim("data")
    stays(lambda: not storage.bindings() and storage.phase("disk") == "Released", 3)


def test_claim_and_volume_in_use_outlast_their_deletion(api, nodes, storage):
    nodes.add()
    storage.offer("disk")
    storage.claim("data")
    storage.bound("data")
    api.pods.create(user_of("data", "a", **nodes.only))
    eventually(lambda: is_ready(api.pods.get("a")))
    api.persistentvolumes.delete(storage.prefix + "disk")
    api.persistentvolumeclaims.delete("data")
    stays(lambda: storage.volume("disk") and api.persistentvolumeclaims.find("data"))
    assert "kubernetes.io/pv-protection" in storage.volume("disk")["metadata"]["finalizers"]
    assert "kubernetes.io/pvc-protection" in api.persistentvolumeclaims.get("data")["metadata"]["finalizers"]
    api.pods.delete("a")
    eventually(
        lambda: not api.persistentvolumeclaims.find("data") and not storage.volume("disk"), within=RETRIED
    )


def test_wait_for_first_consumer_binds_a_volume_on_a_node_that_suits_the_pod(api, nodes, create_global):
    storage = Storage(api, create_global, "WaitForFirstConsumer")
    unsuitable, suitable = nodes.add(), nodes.add({"role": "db"})
    nodes.add({"role": "db"})  # suits the pod, but has no volume
    for name, size, node in [("far", "1Gi", unsuitable), ("near", "5Gi", suitable)]:
        storage.offer(
            name,
            size,
            nodeAffinity={
                "required": {
                    "nodeSelectorTerms": [
                        {
                            "matchExpressions": [
                                {"key": "kubernetes.io/hostname", "operator": "In", "values": [node]}
                            ]
                        }
                    ]
                }
            },
        )
    for claim in ("first", "second"):
        storage.claim(claim)
    stays(lambda: not storage.bindings())
    on_db_nodes = nodes.only | {"nodeSelector": nodes.only["nodeSelector"] | {"role": "db"}}
    api.pods.create(user_of("first", "a", **on_db_nodes))
    assert storage.bound("first") == "near"
    assert eventually(lambda: api.pods.get("a")["spec"]["nodeName"]) == suitable
    api.pods.create(user_of("second", "b", **on_db_nodes))
    eventually(lambda: condition(api.pods.get("b"), "PodScheduled")["reason"] == "Unschedulable")
    assert storage.bindings() == {"first": "near"}
