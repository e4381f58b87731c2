"""Black-box tools for any cluster that speaks the Kubernetes HTTP API."""

from .api import Api, ApiError, Json, Resource
from .nodes import ScriptedNodes
from .objects import condition, is_ready, owned_by, pod, pod_spec, template, workload
from .waiting import eventually, stays

__all__ = [
    "Api",
    "ApiError",
    "Json",
    "Resource",
    "ScriptedNodes",
    "condition",
    "eventually",
    "is_ready",
    "owned_by",
    "pod",
    "pod_spec",
    "stays",
    "template",
    "workload",
]
