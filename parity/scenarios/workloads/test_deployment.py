"""A Deployment moves pods between ReplicaSets within the bounds of its strategy."""

import pytest

from harness import condition, eventually, is_ready, stays, workload
from scenarios.workloads.support import (
    assert_invalid,
    controller_of,
    gets_condition,
    history,
    image_of,
    images,
    is_live,
    name_of,
    reaches,
    scale,
    serving,
    set_image,
    uid_of,
    uids,
)

REVISION = "deployment.kubernetes.io/revision"


def rolling(surge, unavailable):
    return {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": surge, "maxUnavailable": unavailable}}


def rolled_out(api):
    wanted = api.deployments.get("web")["spec"]["replicas"]
    return reaches(api.deployments, "web", replicas=wanted, updatedReplicas=wanted, availableReplicas=wanted)


def deploy(api, nodes, replicas, **spec):
    nodes.add()
    api.deployments.create(workload("web", "ready:1", nodes.only, replicas=replicas, **spec))
    return rolled_out(api)


def roll(api, image):
    set_image(api.deployments, "web", image)
    return rolled_out(api)


def sizes(api):
    return {image_of(r): r["spec"]["replicas"] for r in api.replicasets.live()}


def rests_at(api, wanted):
    """The ReplicaSets reach these sizes, by image, and so do their pods, and nothing moves on."""
    pods = sorted(image for image, count in wanted.items() for _ in range(count))

    def check():
        assert (sizes(api), images(api.pods.live())) == (wanted, pods)
        return True

    eventually(check)
    stays(check, 1)


def test_defaults_describe_a_rolling_update(api):
    spec = api.deployments.create(workload("web"))["spec"]
    assert spec["strategy"] == rolling("25%", "25%")
    assert (spec["replicas"], spec["revisionHistoryLimit"], spec["progressDeadlineSeconds"]) == (1, 10, 600)


def test_unworkable_changes_are_refused(api):
    api.deployments.create(workload("web", replicas=0))
    db = {"app": "db"}
    for spec in [
        {"strategy": rolling(0, 0)},
        {"strategy": rolling(1, "101%")},
        {"strategy": rolling(1, 1) | {"type": "Recreate"}},
        {"minReadySeconds": 30, "progressDeadlineSeconds": 30},
        {"selector": {"matchLabels": db}, "template": {"metadata": {"labels": db}}},
    ]:
        assert_invalid(api.deployments.patch, "web", {"spec": spec})


def test_each_template_has_its_own_replicaset_and_hash_label(api, nodes):
    deployment = deploy(api, nodes, 1)
    roll(api, "ready:2")
    sets = {image_of(r): r for r in api.replicasets.list()}
    hashes = {image: r["spec"]["selector"]["matchLabels"]["pod-template-hash"] for image, r in sets.items()}
    assert hashes["ready:1"] != hashes["ready:2"]
    for image, replica_set in sets.items():
        assert name_of(replica_set) == f"web-{hashes[image]}"
        assert controller_of(replica_set) == uid_of(deployment)
    assert [p["metadata"]["labels"]["pod-template-hash"] for p in api.pods.live()] == [hashes["ready:2"]]


@pytest.mark.parametrize("surge, unavailable", [(1, 0), (0, 1), (2, 1)])
def test_rolling_update_stays_within_its_bounds_throughout(api, nodes, surge, unavailable):
    deploy(api, nodes, 4, strategy=rolling(surge, unavailable))

    def next_waiting_pod():
        for replica_set in api.replicasets.list():
            assert replica_set["status"]["replicas"] == replica_set["spec"]["replicas"]
        pods = api.pods.live()
        assert len(pods) <= 4 + surge
        return [p for p in pods if p["status"].get("phase") == "Running" and not is_ready(p)][0]

    with history(api.pods) as pod_states, history(api.replicasets) as set_states:
        set_image(api.deployments, "web", "unready:2")
        for _ in range(4):
            nodes.report(name_of(eventually(next_waiting_pod)), "ready")
        rolled_out(api)
    assert max(sum(r["spec"]["replicas"] for r in state) for state in set_states) <= 4 + surge
    assert min(len(serving(state)) for state in pod_states) >= 4 - unavailable
    assert images(api.pods.live()) == ["unready:2"] * 4


@pytest.mark.parametrize(
    "replicas, surge, unavailable, old, new",
    [
        (5, "30%", "30%", 4, 3),
        (3, "1%", "33%", 3, 1),
        (3, 0, "10%", 2, 1),  # both come to zero, so one pod may be unavailable
    ],
)
def test_surge_rounds_up_and_unavailability_rounds_down(api, nodes, replicas, surge, unavailable, old, new):
    deploy(api, nodes, replicas, strategy=rolling(surge, unavailable))
    set_image(api.deployments, "web", "unready:2")
    rests_at(api, {"ready:1": old, "unready:2": new})


def test_bad_image_never_takes_down_the_available_pods(api, nodes):
    deploy(api, nodes, 3)
    original = uids(api.pods.list())
    with history(api.pods) as states:
        set_image(api.deployments, "web", "missing:2")
        rests_at(api, {"ready:1": 3, "missing:2": 1})
        stuck = reaches(
            api.deployments, "web", replicas=4, updatedReplicas=1, availableReplicas=3, unavailableReplicas=1
        )
        roll(api, "ready:1")
    assert condition(stuck, "Available")["status"] == "True"
    assert all(uids(serving(state)) == original for state in states)


def test_recreate_waits_until_the_old_pods_are_gone(api, nodes):
    deploy(api, nodes, 2, strategy={"type": "Recreate"})
    nodes.finish_deletions = False
    with history(api.pods) as states:
        set_image(api.deployments, "web", "ready:2")
        eventually(lambda: not any(is_live(p) for p in api.pods.list() if image_of(p) == "ready:1"))
        stays(lambda: images(api.pods.list()) == ["ready:1"] * 2)
        nodes.finish_deletions = True
        rolled_out(api)
    for state in states:
        assert len({image_of(p) for p in state if p["status"].get("phase") != "Failed"}) <= 1
    assert images(api.pods.live()) == ["ready:2"] * 2


def test_changes_made_while_paused_roll_out_as_one_revision(api, nodes, kubectl):
    deploy(api, nodes, 2)
    kubectl("rollout", "pause", "deployment/web")
    for image in ("ready:2", "ready:3"):
        set_image(api.deployments, "web", image)
        rests_at(api, {"ready:1": 2})
    kubectl("rollout", "resume", "deployment/web")
    assert rolled_out(api)["metadata"]["annotations"][REVISION] == "2"
    assert sizes(api) == {"ready:1": 0, "ready:3": 2}


def test_new_template_supersedes_an_unfinished_rollout(api, nodes):
    deploy(api, nodes, 3, strategy=rolling(1, 1))
    set_image(api.deployments, "web", "unready:2")
    rests_at(api, {"ready:1": 2, "unready:2": 2})
    roll(api, "ready:3")
    rests_at(api, {"ready:1": 0, "unready:2": 0, "ready:3": 3})


def test_scaling_during_a_rollout_is_shared_in_proportion(api, nodes):
    deploy(api, nodes, 4, strategy=rolling(2, 0))
    set_image(api.deployments, "web", "unready:2")
    rests_at(api, {"ready:1": 4, "unready:2": 2})
    scale(api.deployments, "web", 10)
    rests_at(api, {"ready:1": 8, "unready:2": 4})


def test_only_template_changes_make_a_revision(api, nodes):
    deploy(api, nodes, 1)
    before = uids(api.pods.list())
    api.deployments.patch(
        "web", {"metadata": {"labels": {"team": "blue"}}, "spec": {"replicas": 2, "strategy": rolling(3, 0)}}
    )
    assert rolled_out(api)["metadata"]["annotations"][REVISION] == "1"
    assert before < uids(api.pods.live())
    api.deployments.patch("web", {"spec": {"template": {"metadata": {"annotations": {"config": "b"}}}}})
    assert rolled_out(api)["metadata"]["annotations"][REVISION] == "2"
    assert not before & uids(api.pods.live())


@pytest.mark.parametrize("limit, kept", [(0, {"ready:4"}), (2, {"ready:2", "ready:3", "ready:4"})])
def test_history_limit_drops_the_oldest_replicasets(api, nodes, limit, kept):
    deploy(api, nodes, 1, revisionHistoryLimit=limit)
    for version in (2, 3, 4):
        roll(api, f"ready:{version}")
    eventually(lambda: set(sizes(api)) == kept)


def test_kubectl_lists_revisions_and_undoes_to_any_of_them(api, nodes, kubectl):
    def revisions():
        rows = [line.split() for line in kubectl("rollout", "history", "deployment/web").stdout.splitlines()]
        return {int(row[0]): row[1] for row in rows if row and row[0].isdigit()}

    deploy(api, nodes, 1)
    for version in (2, 3):
        api.deployments.patch(
            "web",
            {
                "metadata": {"annotations": {"kubernetes.io/change-cause": f"release-{version}"}},
                "spec": {
                    "template": {"spec": {"containers": [{"name": "main", "image": f"ready:{version}"}]}}
                },
            },
            how="strategic",
        )
        rolled_out(api)
    assert revisions() == {1: "<none>", 2: "release-2", 3: "release-3"}
    for flags, image in [([], "ready:2"), (["--to-revision=1"], "ready:1")]:
        kubectl("rollout", "undo", "deployment/web", *flags)
        rolled_out(api)
        assert images(api.pods.live()) == [image]
    assert set(revisions()) == {3, 4, 5}


def test_kubectl_restart_replaces_every_pod(api, nodes, kubectl):
    deploy(api, nodes, 3)
    before = uids(api.pods.list())
    kubectl("rollout", "restart", "deployment/web")
    kubectl("rollout", "status", "deployment/web", "--timeout=60s")
    assert images(serving(api.pods.list())) == ["ready:1"] * 3
    assert not before & uids(api.pods.live())


def test_missed_progress_deadline_is_reported_but_not_final(api, nodes, kubectl):
    deploy(api, nodes, 1, progressDeadlineSeconds=3)
    set_image(api.deployments, "web", "unready:2")
    gets_condition(api.deployments, "web", "Progressing", "False", "ProgressDeadlineExceeded")
    assert kubectl("rollout", "status", "deployment/web", check=False).returncode == 1
    rests_at(api, {"ready:1": 1, "unready:2": 1})
    [late] = [p for p in api.pods.live() if image_of(p) == "unready:2"]
    nodes.report(name_of(late), "ready")
    gets_condition(api.deployments, "web", "Progressing", "True", "NewReplicaSetAvailable")
    eventually(lambda: images(api.pods.live()) == ["unready:2"])


def test_available_condition_allows_for_max_unavailable(api, nodes):
    deploy(api, nodes, 3, strategy=rolling(1, 1))
    first, second, _ = map(name_of, api.pods.list())
    for name, state, available, verdict in [
        (first, "unready", 2, "True"),
        (second, "unready", 1, "False"),
        (first, "ready", 2, "True"),
    ]:
        nodes.report(name, state)
        deployment = reaches(
            api.deployments, "web", availableReplicas=available, unavailableReplicas=3 - available
        )
        assert condition(deployment, "Available")["status"] == verdict
