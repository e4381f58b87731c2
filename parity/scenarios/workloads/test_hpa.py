"""What a HorizontalPodAutoscaler does in a cluster that has no source of metrics."""

import pytest

from harness import condition, eventually, stays, workload
from scenarios.workloads.support import assert_invalid, gets_condition, reaches

A_FEW_PERIODS = 60  # an autoscaler may look at its target only every 15 s


def cpu(percent):
    return {
        "type": "Resource",
        "resource": {"name": "cpu", "target": {"type": "Utilization", "averageUtilization": percent}},
    }


def autoscaler(name, low, high, kind="Deployment", **spec):
    return {
        "metadata": {"name": name},
        "spec": {
            "scaleTargetRef": {"apiVersion": "apps/v1", "kind": kind, "name": name},
            "minReplicas": low,
            "maxReplicas": high,
            **spec,
        },
    }


@pytest.mark.slow
def test_target_outside_the_bounds_is_scaled_to_the_nearest(api, nodes):
    nodes.add()
    for resource, kind, name, replicas in [
        (api.deployments, "Deployment", "small", 1),
        (api.replicasets, "ReplicaSet", "large", 6),
    ]:
        resource.create(workload(name, replicas=replicas, pod_fields=nodes.only))
        api.horizontalpodautoscalers.create(autoscaler(name, 2, 4, kind))
    for resource, name, wanted in [(api.deployments, "small", 2), (api.replicasets, "large", 4)]:
        eventually(lambda: resource.get(f"{name}/scale")["spec"]["replicas"] == wanted, within=A_FEW_PERIODS)
        reaches(resource, name, readyReplicas=wanted)
        status = eventually(
            lambda: (s := api.horizontalpodautoscalers.get(name)["status"])["lastScaleTime"] and s
        )
        assert status["desiredReplicas"] == wanted


@pytest.mark.slow
def test_conditions_say_why_it_leaves_a_target_alone(api, nodes):
    nodes.add()
    autoscalers = api.horizontalpodautoscalers
    for name, replicas in [("unmeasured", 3), ("parked", 0)]:
        api.deployments.create(workload(name, replicas=replicas, pod_fields=nodes.only))
    table = [
        ("unmeasured", "ScalingActive", "FailedGetResourceMetric"),
        ("parked", "ScalingActive", "ScalingDisabled"),
        ("absent", "AbleToScale", "FailedGetScale"),
    ]
    for name, _, _ in table:
        autoscalers.create(autoscaler(name, 1, 5))
    for name, kind, reason in table:
        gets_condition(autoscalers, name, kind, "False", reason, within=A_FEW_PERIODS)
    unmeasured = autoscalers.get("unmeasured")
    assert (condition(unmeasured, "AbleToScale")["status"], unmeasured["status"]["currentReplicas"]) == (
        "True",
        3,
    )
    stays(
        lambda: [api.deployments.get(name)["spec"]["replicas"] for name in ("unmeasured", "parked")] == [3, 0]
    )


def test_v1_shows_the_cpu_target_and_writing_it_keeps_what_only_v2_has(api):
    v1, v2 = (
        api.resource("autoscaling/v1", "HorizontalPodAutoscaler", "horizontalpodautoscalers"),
        api.horizontalpodautoscalers,
    )
    memory = {
        "type": "Resource",
        "resource": {"name": "memory", "target": {"type": "AverageValue", "averageValue": "1Gi"}},
    }
    v2.create(
        autoscaler(
            "web", 1, 5, metrics=[cpu(60), memory], behavior={"scaleDown": {"stabilizationWindowSeconds": 30}}
        )
    )
    assert v1.get("web")["spec"] == autoscaler("web", 1, 5, targetCPUUtilizationPercentage=60)["spec"]
    v1.edit("web", lambda body: body["spec"].update(targetCPUUtilizationPercentage=45))
    spec = v2.get("web")["spec"]
    assert sorted(spec["metrics"], key=lambda metric: metric["resource"]["name"]) == [cpu(45), memory]
    assert spec["behavior"]["scaleDown"]["stabilizationWindowSeconds"] == 30


def test_kubectl_autoscale_creates_one_with_the_default_cpu_target(api, kubectl):
    api.deployments.create(workload("web", replicas=0))
    kubectl("autoscale", "deployment/web", "--min=2", "--max=7")
    assert (
        api.horizontalpodautoscalers.get("web")["spec"] == autoscaler("web", 2, 7, metrics=[cpu(80)])["spec"]
    )
    assert "Deployment/web" in kubectl("get", "hpa").stdout


def test_impossible_bounds_and_targets_are_refused(api):
    for body in [autoscaler("web", 5, 2), autoscaler("web", 0, 2), autoscaler("web", 1, 2, metrics=[cpu(0)])]:
        assert_invalid(api.horizontalpodautoscalers.create, body)
