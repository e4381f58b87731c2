//! Metrics of the types Resource and ContainerResource, from `metrics.k8s.io`.

use std::collections::BTreeMap;

use flyball_api::{
    ConditionStatus, Kind, Quantity,
    kinds::{PodMetrics, PodView},
    proto::Selection,
};
use flyball_control_loop::{Context, Query, after_seconds};
use k8s_openapi::api::autoscaling::v2::{
    ContainerResourceMetricStatus, MetricStatus, MetricTarget, MetricValueStatus, ResourceMetricStatus,
};

use super::{EarlyExit, Measurer, Reading, Sample, ScalingError, millis};

/// For this long after a pod's start, its CPU use counts only once it has been ready for a whole window.
const WARM_UP_SECONDS: i32 = 300;
/// A pod that turned unready this soon after its start has never been ready.
const NEVER_READY_SECONDS: i32 = 30;

struct ResourceMetric<'a> {
    resource: &'a str,
    container: Option<&'a str>,
    target: &'a MetricTarget,
}

pub fn read(
    measurer: &Measurer,
    resource: &str,
    container: Option<&str>,
    target: &MetricTarget,
) -> Result<Reading, EarlyExit> {
    let (metric, cx) = (ResourceMetric { resource, container, target }, measurer.cx);
    let selection =
        Selection::all(PodMetrics::resource()).namespace(measurer.namespace).labels(measurer.selector);
    let answer =
        cx.ask(Query::List(selection))?.as_ref().map_err(|error| metric.failure(&error.to_string()))?;
    let measured = answer.iter().filter_map(|json| PodMetrics::decode(json).ok());
    let measured: BTreeMap<_, _> = measured.map(|pod| (pod.metadata.name.clone(), pod)).collect();
    let sample_of = |pod: &PodView| {
        let sample = measured.get(&pod.metadata.name);
        Ok(Sample {
            usage: sample.and_then(|sample| metric.usage(sample)),
            target: metric.target_for(pod)?,
            is_warming: resource == "cpu" && sample.is_some_and(|sample| is_warming(cx, pod, sample)),
        })
    };
    let average = measurer.average(target.average_utilization.map(f64::from), &sample_of);
    let (replicas, value) = average.map_err(|why| metric.failure(&why))?;
    Ok(Reading { replicas, name: metric.name(), status: metric.status(value) })
}

fn is_warming(cx: &Context, pod: &PodView, sample: &PodMetrics) -> bool {
    let (Some(started), Some(ready)) = (pod.status.start_time, pod.status.conditions.get("Ready")) else {
        return true;
    };
    let (is_unready, since) =
        (ready.status == ConditionStatus::False, ready.last_transition_time.unwrap_or(started));
    if cx.now < after_seconds(cx.happened_at(started), WARM_UP_SECONDS) {
        is_unready || sample.timestamp.duration_since(since) < sample.window
    } else {
        is_unready && since < after_seconds(started, NEVER_READY_SECONDS)
    }
}

impl ResourceMetric<'_> {
    fn name(&self) -> String {
        let measure = if self.target.average_utilization.is_some() { "utilization" } else { "usage" };
        let part = self.container.map(|container| format!(" of container {container}"));
        format!("{} {measure}{}", self.resource, part.unwrap_or_default())
    }

    fn failure(&self, why: &str) -> ScalingError {
        let reason = if self.container.is_some() {
            "FailedGetContainerResourceMetric"
        } else {
            "FailedGetResourceMetric"
        };
        ScalingError::inactive(reason, format_args!("Cannot measure {}: {why}", self.name()))
    }

    fn covers(&self, container: &str) -> bool {
        self.container.is_none_or(|only| only == container)
    }

    fn usage(&self, sample: &PodMetrics) -> Option<f64> {
        let containers = sample.containers.iter().filter(|container| self.covers(&container.name));
        let amounts: Vec<_> =
            containers.map(|container| container.usage.get(self.resource).copied()).collect::<Option<_>>()?;
        (!amounts.is_empty()).then(|| amounts.into_iter().sum::<Quantity>().millis() as f64)
    }

    /// What the pod would use at exactly the target.
    fn target_for(&self, pod: &PodView) -> Result<f64, String> {
        let Some(percent) = self.target.average_utilization else {
            return millis(self.target.average_value.as_ref());
        };
        let requests =
            pod.spec.lasting_containers().filter(|container| self.covers(&container.name)).map(|container| {
                let request = container.resources.requests.get(self.resource).copied();
                request.ok_or_else(|| {
                    format!(
                        "missing request for {} in container {} of Pod {}",
                        self.resource, container.name, pod.metadata.name
                    )
                })
            });
        let of_whole_pod =
            pod.spec.resources.requests.get(self.resource).filter(|_| self.container.is_none());
        let request: Quantity = of_whole_pod.map_or_else(|| requests.sum(), |request| Ok(*request))?;
        Ok(request.millis() as f64 * f64::from(percent) / 100.0)
    }

    fn status(&self, current: MetricValueStatus) -> MetricStatus {
        let (name, mut status) = (self.resource.to_owned(), MetricStatus::default());
        match self.container {
            None => status.resource = Some(ResourceMetricStatus { name, current }),
            Some(container) => {
                status.container_resource =
                    Some(ContainerResourceMetricStatus { name, current, container: container.into() })
            }
        }
        status
    }
}
