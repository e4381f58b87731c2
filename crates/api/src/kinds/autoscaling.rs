//! Autoscalers, the `scale` subresource that they set, and the metrics that they read.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::autoscaling::v2::{HorizontalPodAutoscalerSpec, MetricStatus};
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::null_as_default;
use crate::{ApiError, Conditions, Meta, Resources, kind};

kind! {
    HorizontalPodAutoscaler("autoscaling/v2", "HorizontalPodAutoscaler", "horizontalpodautoscalers.autoscaling", Namespaced) {
        spec: HorizontalPodAutoscalerSpec,
        status: AutoscalerStatus,
    }
    PodMetrics("metrics.k8s.io/v1beta1", "PodMetrics", "pods.metrics.k8s.io", Namespaced) {
        /// The end of the window.
        timestamp: Timestamp,
        window: SignedDuration,
        containers: Vec<ContainerMetrics>,
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AutoscalerStatus {
    pub observed_generation: i64,
    pub current_replicas: i32,
    pub desired_replicas: i32,
    pub last_scale_time: Option<Timestamp>,
    #[serde(deserialize_with = "null_as_default")]
    pub current_metrics: Vec<MetricStatus>,
    pub conditions: Conditions,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ContainerMetrics {
    pub name: SmolStr,
    pub usage: Resources,
}

/// The `scale` subresource of any kind. Its metadata is that of the scaled object.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Scale {
    pub metadata: Meta,
    pub spec: ScaleReplicas,
    pub status: ScaleReplicas,
}

impl Scale {
    /// Decodes the answer to a read of the subresource. The error is a message for the user.
    pub fn read(answer: &Result<Vec<String>, ApiError>) -> Result<Self, String> {
        let json = answer.as_ref().map_err(ApiError::to_string)?.concat();
        serde_json::from_str(&json).map_err(|error| error.to_string())
    }
}

/// The spec or the status of a [`Scale`].
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct ScaleReplicas {
    pub replicas: i32,
    /// Only in the status.
    pub selector: String,
}
