"""A StatefulSet gives each pod a lasting name and storage, and changes pods in order."""

import pytest

from harness import eventually, stays, workload
from scenarios.workloads.support import (
    assert_invalid,
    controller_of,
    ever_seen,
    history,
    image_of,
    images,
    name_of,
    names,
    reaches,
    running,
    scale,
    serving,
    set_image,
    set_state,
    uid_of,
    uids,
)


def create(api, nodes, replicas, image="ready:1", **spec):
    # The pods name their node, so that claims need no volumes behind them.
    fields = nodes.only | {"nodeName": nodes.add()}
    return api.statefulsets.create(
        workload("db", image, fields, replicas=replicas, serviceName="peers", **spec)
    )


def deploy(api, nodes, replicas, **spec):
    create(api, nodes, replicas, **spec)
    return reaches(api.statefulsets, "db", replicas=replicas, readyReplicas=replicas)


def claim_templates(api):
    return [
        {
            "metadata": {"name": "data"},
            "spec": {
                "storageClassName": api.namespace,
                "accessModes": ["ReadWriteOnce"],
                "resources": {"requests": {"storage": "1Gi"}},
            },
        }
    ]


def rests_at(api, *wanted):
    """The live pods are db-0, db-1 and so on with these images, and nothing moves on."""

    def check():
        assert {name_of(p): image_of(p) for p in api.pods.live()} == {
            f"db-{n}": image for n, image in enumerate(wanted)
        }
        return True

    eventually(check)
    stays(check, 1)


def test_pods_have_ordinal_names_hostnames_and_labels(api, nodes):
    stateful_set = deploy(api, nodes, 3)
    assert names(api.pods.list()) == {"db-0", "db-1", "db-2"}
    for ordinal in range(3):
        member = api.pods.get(f"db-{ordinal}")
        assert (member["spec"]["hostname"], member["spec"]["subdomain"]) == (f"db-{ordinal}", "peers")
        assert member["metadata"]["labels"]["statefulset.kubernetes.io/pod-name"] == f"db-{ordinal}"
        assert member["metadata"]["labels"]["apps.kubernetes.io/pod-index"] == str(ordinal)
        assert controller_of(member) == uid_of(stateful_set)


def test_pod_is_created_only_when_all_before_it_are_ready(api, nodes):
    create(api, nodes, 3, "unready")
    rests_at(api, "unready")
    set_state(nodes, "db-0", "ready")
    rests_at(api, "unready", "unready")
    set_state(nodes, "db-0", "unready")
    set_state(nodes, "db-1", "ready")
    rests_at(api, "unready", "unready")
    set_state(nodes, "db-0", "ready")
    rests_at(api, "unready", "unready", "unready")


def test_scale_down_removes_one_pod_at_a_time_from_the_top(api, nodes):
    deploy(api, nodes, 4)
    nodes.finish_deletions = False
    scale(api.statefulsets, "db", 1)
    for top in (3, 2, 1):
        rests_at(api, *["ready:1"] * top)
        api.pods.delete(f"db-{top}", gracePeriodSeconds=0)
    reaches(api.statefulsets, "db", replicas=1)


def test_parallel_policy_waits_neither_to_create_nor_to_delete(api, nodes):
    create(api, nodes, 4, "unready", podManagementPolicy="Parallel")
    running(api, 4)
    nodes.finish_deletions = False
    scale(api.statefulsets, "db", 1)
    rests_at(api, "unready")
    assert len(api.pods.list()) == 4


@pytest.mark.parametrize("policy", ["OrderedReady", "Parallel"])
def test_terminating_pod_has_no_stand_in_until_it_is_gone(api, nodes, policy):
    deploy(api, nodes, 2, podManagementPolicy=policy)
    before = uids(api.pods.list())
    nodes.finish_deletions = False
    api.pods.delete("db-0", gracePeriodSeconds=1)
    stays(lambda: uids(api.pods.list()) == before, 3)
    nodes.finish_deletions = True
    after = running(api, 2)
    assert names(after) == {"db-0", "db-1"}
    assert uids(after) & before == {uid_of(api.pods.get("db-1"))}


def test_each_pod_has_its_own_claim_and_gets_it_back(api, nodes):
    deploy(api, nodes, 2, volumeClaimTemplates=claim_templates(api))
    claims = api.persistentvolumeclaims.list()
    assert names(claims) == {"data-db-0", "data-db-1"}
    for claim in claims:
        assert claim["spec"]["resources"]["requests"] == {"storage": "1Gi"}
        assert claim["metadata"]["labels"]["app"] == "db"
    for replicas in (0, 2):
        scale(api.statefulsets, "db", replicas)
        reaches(api.statefulsets, "db", replicas=replicas)
    for member in api.pods.list():
        [volume] = [v for v in member["spec"]["volumes"] if v["name"] == "data"]
        assert volume["persistentVolumeClaim"]["claimName"] == f"data-{name_of(member)}"
    assert uids(api.persistentvolumeclaims.live()) == uids(claims)


@pytest.mark.parametrize(
    "policy, after_scaling, after_deletion",
    [
        pytest.param({}, {"data-db-0", "data-db-1"}, {"data-db-0", "data-db-1"}, id="default"),
        pytest.param({"whenScaled": "Delete"}, {"data-db-0"}, {"data-db-0"}, id="when-scaled"),
        pytest.param({"whenScaled": "Delete", "whenDeleted": "Delete"}, {"data-db-0"}, set(), id="always"),
        pytest.param({"whenDeleted": "Delete"}, {"data-db-0", "data-db-1"}, set(), id="when-deleted"),
    ],
)
def test_retention_policy_decides_which_claims_outlive_their_pods(
    api, nodes, policy, after_scaling, after_deletion
):
    def settles(pods, claims):
        eventually(
            lambda: names(api.pods.list()) == pods and names(api.persistentvolumeclaims.live()) == claims
        )
        stays(lambda: names(api.persistentvolumeclaims.live()) == claims, 1)

    deploy(
        api, nodes, 2, volumeClaimTemplates=claim_templates(api), persistentVolumeClaimRetentionPolicy=policy
    )
    scale(api.statefulsets, "db", 1)
    settles({"db-0"}, after_scaling)
    api.statefulsets.delete("db")
    settles(set(), after_deletion)


def test_rolling_update_replaces_one_pod_at_a_time_from_the_top(api, nodes):
    deploy(api, nodes, 3)
    with history(api.pods) as states:
        set_image(api.statefulsets, "db", "ready:2")
        reaches(api.statefulsets, "db", updatedReplicas=3, readyReplicas=3)
    assert [name_of(p) for p in ever_seen(states) if image_of(p) == "ready:2"] == ["db-2", "db-1", "db-0"]
    assert min(len(serving(state)) for state in states) == 2


def test_rolling_update_halts_at_a_pod_that_is_not_ready(api, nodes):
    deploy(api, nodes, 3)
    set_image(api.statefulsets, "db", "unready:2")
    rests_at(api, "ready:1", "ready:1", "unready:2")
    status = reaches(api.statefulsets, "db", currentReplicas=2, updatedReplicas=1, readyReplicas=2)["status"]
    assert status["currentRevision"] != status["updateRevision"]
    set_state(nodes, "db-2", "ready")
    rests_at(api, "ready:1", "unready:2", "unready:2")


def test_pods_below_the_partition_keep_the_old_template_even_when_recreated(api, nodes):
    deploy(api, nodes, 3, updateStrategy={"type": "RollingUpdate", "rollingUpdate": {"partition": 2}})
    set_image(api.statefulsets, "db", "ready:2")
    rests_at(api, "ready:1", "ready:1", "ready:2")
    api.pods.delete("db-0")
    rests_at(api, "ready:1", "ready:1", "ready:2")
    api.statefulsets.patch("db", {"spec": {"updateStrategy": {"rollingUpdate": {"partition": 0}}}})
    rests_at(api, "ready:2", "ready:2", "ready:2")


def test_on_delete_updates_only_the_pods_that_are_deleted(api, nodes):
    deploy(api, nodes, 2, updateStrategy={"type": "OnDelete"})
    set_image(api.statefulsets, "db", "ready:2")
    reaches(api.statefulsets, "db", updatedReplicas=0)
    rests_at(api, "ready:1", "ready:1")
    api.pods.delete("db-0")
    rests_at(api, "ready:2", "ready:1")
    reaches(api.statefulsets, "db", updatedReplicas=1)


def test_start_ordinal_shifts_the_range_of_pods(api, nodes):
    deploy(api, nodes, 2, ordinals={"start": 5})
    assert names(api.pods.list()) == {"db-5", "db-6"}
    common = uid_of(api.pods.get("db-6"))
    api.statefulsets.patch("db", {"spec": {"ordinals": {"start": 6}}})
    eventually(lambda: names(api.pods.list()) == {"db-6", "db-7"})
    assert uid_of(api.pods.get("db-6")) == common


def test_controller_revisions_record_templates_and_serve_undo(api, nodes, kubectl):
    def current_revision():
        status = reaches(api.statefulsets, "db", updatedReplicas=1, readyReplicas=1)["status"]
        eventually(
            lambda: api.statefulsets.get("db")["status"]["currentRevision"] == status["updateRevision"]
        )
        assert (
            api.pods.get("db-0")["metadata"]["labels"]["controller-revision-hash"] == status["updateRevision"]
        )
        return status["updateRevision"]

    def numbers():
        return {
            name_of(r): r["revision"]
            for r in api.controllerrevisions.list()
            if controller_of(r) == uid_of(stateful_set)
        }

    stateful_set = deploy(api, nodes, 1)
    first = current_revision()
    set_image(api.statefulsets, "db", "ready:2")
    second = current_revision()
    assert numbers() == {first: 1, second: 2}
    kubectl("rollout", "undo", "statefulset/db")
    assert current_revision() == first
    assert images(api.pods.list()) == ["ready:1"]
    assert numbers() == {first: 3, second: 2}


def test_min_ready_seconds_delays_the_next_pod(api, nodes):
    create(api, nodes, 2, minReadySeconds=3600)
    reaches(api.statefulsets, "db", readyReplicas=1, availableReplicas=0)
    rests_at(api, "ready:1")
    api.statefulsets.patch("db", {"spec": {"minReadySeconds": 0}})
    reaches(api.statefulsets, "db", availableReplicas=2)


def test_fields_that_fix_pod_identity_cannot_change(api, nodes):
    create(api, nodes, 0)
    for spec in [
        {"serviceName": "others"},
        {"podManagementPolicy": "Parallel"},
        {"volumeClaimTemplates": claim_templates(api)},
    ]:
        assert_invalid(api.statefulsets.patch, "db", {"spec": spec})
