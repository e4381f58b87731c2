"""A CronJob starts Jobs on the clock. The slow scenarios share each minute among several CronJobs."""

import time
from datetime import datetime, timedelta, timezone

import pytest

from harness import eventually, pod_spec, stays
from scenarios.workloads.support import (
    assert_invalid,
    controller_of,
    ever_seen,
    gets_condition,
    history,
    image_of,
    name_of,
    names,
    seconds,
    uid_of,
)


def cron_job(name, image="ready", pod_fields=None, schedule="* * * * *", **spec):
    return {
        "metadata": {"name": name},
        "spec": {
            "schedule": schedule,
            **spec,
            "jobTemplate": {
                "metadata": {"labels": {"cron": name}},
                "spec": {
                    "backoffLimit": 0,
                    "template": {"spec": pod_spec(image, restartPolicy="Never", **(pod_fields or {}))},
                },
            },
        },
    }


def next_tick():
    """The start of a minute that is far enough off to set a scenario up."""
    if time.time() % 60 > 52:
        time.sleep(61 - time.time() % 60)
    return (time.time() // 60 + 1) * 60


def sleep_until(moment):
    time.sleep(max(0, moment - time.time()))


def ticks(jobs, name):
    """The times for which one CronJob's Jobs were scheduled."""
    return sorted(
        seconds(j["metadata"]["annotations"]["batch.kubernetes.io/cronjob-scheduled-timestamp"])
        for j in jobs
        if j["metadata"]["labels"]["cron"] == name
    )


@pytest.mark.slow
def test_two_minutes_of_concurrency_policies_and_history_limits(api, nodes):
    nodes.add()
    first = next_tick()
    second = first + 60
    table = {  # name: image, spec, the ticks that start a Job, the ticks whose Job remains
        "allow": ("ready", {}, [first, second], [first, second]),
        "forbid": ("ready", {"concurrencyPolicy": "Forbid"}, [first], [first]),
        "forbid-brief": ("succeed", {"concurrencyPolicy": "Forbid"}, [first, second], [first, second]),
        "replace": ("ready", {"concurrencyPolicy": "Replace"}, [first, second], [second]),
        "keep-one": ("succeed", {"successfulJobsHistoryLimit": 1}, [first, second], [second]),
        "keep-none": ("succeed", {"successfulJobsHistoryLimit": 0}, [first, second], []),
        "failing": ("fail", {}, [first, second], [second]),
    }

    def remaining_jobs_match():
        jobs = api.jobs.live()
        assert {name: ticks(jobs, name) for name in table} == {name: row[3] for name, row in table.items()}
        return True

    with history(api.jobs) as states:
        for name, (image, spec, _, _) in table.items():
            api.cronjobs.create(cron_job(name, image, nodes.only, **spec))
        sleep_until(second)
        eventually(lambda: ticks(ever_seen(states), "keep-none") == [first, second])
        eventually(remaining_jobs_match)
        stays(remaining_jobs_match)
    assert {name: ticks(ever_seen(states), name) for name in table} == {
        name: row[2] for name, row in table.items()
    }
    eventually(
        lambda: (
            {r["name"] for r in api.cronjobs.get("allow")["status"]["active"]}
            == names(api.jobs.list(labelSelector="cron=allow"))
        )
    )
    eventually(lambda: seconds(api.cronjobs.get("keep-one")["status"]["lastSuccessfulTime"]) >= second)
    assert "lastSuccessfulTime" not in api.cronjobs.get("failing")["status"]


@pytest.mark.slow
def test_fires_on_time_in_its_time_zone_and_catches_up_after_suspension(api, nodes):
    nodes.add()
    tick = next_tick()
    in_tokyo = datetime.fromtimestamp(tick, timezone(timedelta(hours=9)))
    daily = f"{in_tokyo.minute} {in_tokyo.hour} * * *"
    tokyo = api.cronjobs.create(cron_job("tokyo", "succeed", nodes.only, daily, timeZone="Asia/Tokyo"))
    api.cronjobs.create(cron_job("utc", "succeed", nodes.only, daily, timeZone="Etc/UTC"))
    api.cronjobs.create(cron_job("suspended", "succeed", nodes.only, suspend=True))
    sleep_until(tick)
    [started] = eventually(api.jobs.list)
    assert controller_of(started) == uid_of(tokyo)
    assert seconds(started["metadata"]["creationTimestamp"]) >= tick
    eventually(lambda: seconds(api.cronjobs.get("tokyo")["status"]["lastScheduleTime"]) == tick)
    stays(lambda: names(api.jobs.list()) == {name_of(started)}, 3)
    api.cronjobs.patch("suspended", {"spec": {"suspend": False}})
    eventually(lambda: ticks(api.jobs.list(), "suspended") == [tick])


def test_usual_schedules_are_accepted_with_defaults(api):
    for number, schedule in enumerate(
        ["*/15 0-6,22 * * *", "0 9 * JAN-MAR mon", "0 0 ? * 0", "@hourly", "@weekly"]
    ):
        spec = api.cronjobs.create(cron_job(f"cron-{number}", schedule=schedule), dryRun="All")["spec"]
        assert (spec["schedule"], spec["concurrencyPolicy"], spec["suspend"]) == (schedule, "Allow", False)
        assert (spec["successfulJobsHistoryLimit"], spec["failedJobsHistoryLimit"]) == (3, 1)


def test_invalid_schedules_zones_and_names_are_refused(api):
    for schedule in [
        "often",
        "* * * *",
        "* * * * * *",
        "60 * * * *",
        "0 0 * 13 *",
        "*/0 * * * *",
        "TZ=UTC 0 0 * * *",
    ]:
        assert_invalid(api.cronjobs.create, cron_job("nightly", schedule=schedule))
    assert_invalid(api.cronjobs.create, cron_job("nightly", timeZone="Moon/Tycho"))
    assert_invalid(api.cronjobs.create, cron_job("n" * 53))


def test_kubectl_runs_a_job_from_a_suspended_cronjob(api, nodes, kubectl):
    nodes.add()
    api.cronjobs.create(cron_job("nightly", "succeed:7", nodes.only, "@daily", suspend=True))
    kubectl("create", "job", "by-hand", "--from=cronjob/nightly")
    finished = gets_condition(api.jobs, "by-hand", "Complete")
    assert (image_of(finished), finished["metadata"]["labels"]["cron"]) == ("succeed:7", "nightly")
    kubectl("delete", "cronjob/nightly")
    eventually(lambda: not api.jobs.list() and not api.pods.list())
