"""A Job runs pods until enough succeed, or until its rules say that it has failed."""

import time

import pytest

from harness import condition, eventually, pod_spec, stays
from scenarios.workloads.support import (
    assert_invalid,
    controller_of,
    ever_seen,
    gets_condition,
    history,
    name_of,
    reaches,
    running,
    seconds,
    uid_of,
    uids,
)

INDEX = "batch.kubernetes.io/job-completion-index"


def job(image, pod_fields=None, **spec):
    fields = {"restartPolicy": "Never", **(pod_fields or {})}
    return {"metadata": {"name": "work"}, "spec": {"template": {"spec": pod_spec(image, **fields)}, **spec}}


def start(api, nodes, image, **spec):
    return api.jobs.create(job(image, nodes.only | {"nodeName": nodes.add()}, **spec))


def indexed(completions):
    return {"completionMode": "Indexed", "completions": completions, "parallelism": completions}


def by_index(pods):
    return {int(p["metadata"]["annotations"][INDEX]): name_of(p) for p in pods}


def exit_code_rule(action, operator, *values):
    return {"action": action, "onExitCodes": {"operator": operator, "values": values}}


def ends(api, outcome, reason=None):
    finished = gets_condition(api.jobs, "work", outcome, reason=reason)
    assert condition(finished, "Failed" if outcome == "Complete" else "Complete").get("status") != "True"
    assert ("completionTime" in finished["status"]) == (outcome == "Complete")
    assert not finished["status"].get("active")
    return finished["status"]


def unfinished(api):
    body = api.jobs.get("work")
    return all(condition(body, kind).get("status") != "True" for kind in ("Complete", "Failed"))


def test_plain_job_runs_one_labelled_pod_and_keeps_it(api, nodes, kubectl):
    nodes.add()
    created = api.jobs.create(job("succeed", nodes.only))
    assert [created["spec"][field] for field in ("completions", "parallelism", "backoffLimit")] == [1, 1, 6]
    kubectl("wait", "--for=condition=Complete", "job/work", "--timeout=60s")
    status = ends(api, "Complete")
    assert status["succeeded"] == 1 and status["startTime"] <= status["completionTime"]
    [worker] = api.pods.live(labelSelector="batch.kubernetes.io/job-name=work")
    assert (
        controller_of(worker)
        == worker["metadata"]["labels"]["batch.kubernetes.io/controller-uid"]
        == uid_of(created)
    )


def test_runs_exactly_its_completions_and_never_exceeds_parallelism(api, nodes):
    with history(api.pods) as states:
        start(api, nodes, "succeed", completions=7, parallelism=3)
        assert ends(api, "Complete")["succeeded"] == 7
    assert len(ever_seen(states)) == 7
    assert max(sum(p["status"].get("phase") != "Succeeded" for p in state) for state in states) <= 3


def test_work_queue_starts_nothing_after_a_success_and_waits_for_the_rest(api, nodes):
    start(api, nodes, "ready", parallelism=2)
    first, second = running(api, 2)
    reaches(api.jobs, "work", active=2, ready=2)
    nodes.report(name_of(first), "succeeded")
    reaches(api.jobs, "work", active=1, succeeded=1)
    stays(lambda: unfinished(api) and len(api.pods.live()) == 2)
    nodes.report(name_of(second), "succeeded")
    assert ends(api, "Complete")["succeeded"] == 2


@pytest.mark.parametrize("limit", [0, 1])
def test_fails_after_backoff_limit_retries(api, nodes, limit):
    start(api, nodes, "fail", backoffLimit=limit)
    assert ends(api, "Failed", "BackoffLimitExceeded")["failed"] == limit + 1
    stays(lambda: len(api.pods.list()) == limit + 1, 1)


def test_container_restarts_count_towards_the_backoff_limit(api, nodes):
    api.jobs.create(
        job("ready", nodes.only | {"nodeName": nodes.add(), "restartPolicy": "OnFailure"}, backoffLimit=3)
    )
    [worker] = running(api, 1)

    def restarted(times):
        api.pods.patch(
            f"{name_of(worker)}/status",
            how="json",
            body=[{"op": "replace", "path": "/status/containerStatuses/0/restartCount", "value": times}],
        )

    restarted(2)
    stays(lambda: uids(api.pods.live()) == {uid_of(worker)})
    restarted(4)
    ends(api, "Failed", "BackoffLimitExceeded")
    assert not api.pods.live()


def test_active_deadline_stops_running_pods(api, nodes):
    start(api, nodes, "ready", parallelism=2, activeDeadlineSeconds=4)
    status = ends(api, "Failed", "DeadlineExceeded")
    assert time.time() - seconds(status["startTime"]) >= 4
    eventually(lambda: not api.pods.list())


def test_failure_is_final_only_when_the_last_pod_has_stopped(api, nodes):
    nodes.finish_deletions = False
    start(api, nodes, "ready", parallelism=2, completions=2, backoffLimit=0)
    nodes.report(name_of(running(api, 2)[0]), "failed")
    gets_condition(api.jobs, "work", "FailureTarget", reason="BackoffLimitExceeded")
    reaches(api.jobs, "work", active=0, terminating=1)
    stays(lambda: unfinished(api))
    nodes.finish_deletions = True
    assert not ends(api, "Failed", "BackoffLimitExceeded").get("terminating")


def test_suspending_stops_pods_and_resuming_carries_on(api, nodes):
    start(api, nodes, "ready", completions=2, suspend=True)
    assert "startTime" not in gets_condition(api.jobs, "work", "Suspended")["status"]
    assert not api.pods.list()
    api.jobs.patch("work", {"spec": {"suspend": False}})
    nodes.report(name_of(running(api, 1)[0]), "succeeded")
    running(api, 1)
    api.jobs.patch("work", {"spec": {"suspend": True}})
    eventually(lambda: [p["status"]["phase"] for p in api.pods.list()] == ["Succeeded"])
    reaches(api.jobs, "work", active=0, succeeded=1, failed=0)
    api.jobs.patch("work", {"spec": {"suspend": False}})
    gets_condition(api.jobs, "work", "Suspended", "False")
    nodes.report(name_of(running(api, 1)[0]), "succeeded")
    assert ends(api, "Complete")["succeeded"] == 2


def test_indexed_pods_are_told_their_index(api, nodes):
    start(api, nodes, "ready", **indexed(3))
    workers = by_index(running(api, 3))
    assert set(workers) == {0, 1, 2}
    for index, name in workers.items():
        worker = api.pods.get(name)
        assert worker["metadata"]["labels"][INDEX] == str(index)
        assert worker["spec"]["hostname"] == f"work-{index}"
        [variable] = [
            v for v in worker["spec"]["containers"][0]["env"] if v["name"] == "JOB_COMPLETION_INDEX"
        ]
        assert variable.get("value") == str(index) or INDEX in variable["valueFrom"]["fieldRef"]["fieldPath"]


def test_completed_indexes_are_listed_as_ranges(api, nodes):
    start(api, nodes, "ready", **indexed(6))
    workers = by_index(running(api, 6))
    for indexes, listed in [((0, 2, 3, 4), "0,2-4"), ((1, 5), "0-5")]:
        for index in indexes:
            nodes.report(workers[index], "succeeded")
        reaches(api.jobs, "work", completedIndexes=listed)
    assert ends(api, "Complete")["succeeded"] == 6


def test_failure_policy_fails_the_job_on_a_fatal_exit_code(api, nodes):
    start(
        api,
        nodes,
        "ready",
        parallelism=3,
        completions=3,
        podFailurePolicy={"rules": [exit_code_rule("FailJob", "In", 42)]},
    )
    ordinary, fatal, _ = map(name_of, running(api, 3))
    nodes.report(ordinary, "failed", exit_code=1)
    assert not condition(reaches(api.jobs, "work", failed=1), "FailureTarget")
    nodes.report(fatal, "failed", exit_code=42)
    ends(api, "Failed", "PodFailurePolicy")


def test_first_matching_failure_rule_can_ignore_a_failure(api, nodes):
    rules = [exit_code_rule("Ignore", "In", 75), exit_code_rule("FailJob", "NotIn", 1)]
    start(api, nodes, "ready", backoffLimit=0, podFailurePolicy={"rules": rules})
    nodes.report(name_of(running(api, 1)[0]), "failed", exit_code=75)
    nodes.report(name_of(running(api, 1)[0]), "succeeded")
    assert not ends(api, "Complete").get("failed")


def test_backoff_limit_per_index_lets_the_other_indexes_finish(api, nodes):
    start(api, nodes, "ready", **indexed(3), backoffLimitPerIndex=1)
    workers = by_index(running(api, 3))
    nodes.report(workers[1], "failed")
    retry = by_index(running(api, 3))[1]
    nodes.report(retry, "failed")
    reaches(api.jobs, "work", failedIndexes="1", failed=2, active=2)
    for index in (0, 2):
        nodes.report(workers[index], "succeeded")
    assert ends(api, "Failed", "FailedIndexes")["completedIndexes"] == "0,2"


def test_success_policy_completes_the_job_and_stops_the_other_pods(api, nodes):
    start(api, nodes, "ready", **indexed(3), successPolicy={"rules": [{"succeededIndexes": "0"}]})
    workers = by_index(running(api, 3))
    nodes.report(workers[2], "succeeded")
    assert not condition(reaches(api.jobs, "work", succeeded=1), "SuccessCriteriaMet")
    nodes.report(workers[0], "succeeded")
    assert ends(api, "Complete", "SuccessPolicy")["completedIndexes"] == "0,2"
    eventually(lambda: api.pods.find(workers[1]) is None)


def test_replacement_policy_failed_waits_for_a_terminating_pod(api, nodes):
    nodes.finish_deletions = False
    start(api, nodes, "ready", podReplacementPolicy="Failed")
    [worker] = running(api, 1)
    api.pods.delete(name_of(worker))
    reaches(api.jobs, "work", active=0, terminating=1, failed=0)
    stays(lambda: not api.pods.live())
    nodes.finish_deletions = True
    reaches(api.jobs, "work", active=1, terminating=0, failed=1)


def test_ttl_deletes_the_job_and_its_pods_counting_from_the_finish(api, nodes):
    start(api, nodes, "ready", ttlSecondsAfterFinished=3)
    [worker] = running(api, 1)
    stays(api.jobs.live, 4)
    finished = time.time()
    nodes.report(name_of(worker), "succeeded")
    eventually(lambda: not api.jobs.live())
    assert time.time() - finished >= 2  # timestamps hold whole seconds
    eventually(lambda: not api.jobs.list() and not api.pods.list())


def test_successes_are_counted_even_if_their_pods_are_deleted_at_once(api, nodes):
    with history(api.pods) as states:
        start(api, nodes, "ready", completions=4)
        for _ in range(4):
            [worker] = running(api, 1)
            nodes.report(name_of(worker), "succeeded")
            api.pods.delete(name_of(worker), gracePeriodSeconds=0)
        status = ends(api, "Complete")
        eventually(lambda: not api.pods.list())
    assert (status["succeeded"], status.get("failed", 0), len(ever_seen(states))) == (4, 0, 4)


def test_unworkable_specs_and_changes_are_refused(api):
    for body in [
        job("ready", {"restartPolicy": "Always"}),
        job("ready", completionMode="Indexed", parallelism=2),
        job("ready", backoffLimitPerIndex=1),
        job("ready", successPolicy={"rules": [{"succeededCount": 1}]}),
        job(
            "ready",
            {"restartPolicy": "OnFailure"},
            podFailurePolicy={"rules": [exit_code_rule("FailJob", "In", 1)]},
        ),
    ]:
        assert_invalid(api.jobs.create, body)
    api.jobs.create(job("ready", completions=2, parallelism=0))
    for spec in [{"completions": 3}, {"template": {"spec": pod_spec("ready:2")}}]:
        assert_invalid(api.jobs.patch, "work", {"spec": spec})
