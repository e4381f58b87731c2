//! From what the pods use to the number of them that would bring each metric to its target.

use std::collections::BTreeMap;

use flyball_api::{
    ConditionStatus, Quantity, SmolStr,
    kinds::{Phase, PodMetrics, PodView},
};
use flyball_control_loop::{Context, after_seconds};
use k8s_openapi::{
    api::autoscaling::v2::{
        ContainerResourceMetricStatus, MetricSpec, MetricStatus, MetricTarget, MetricValueStatus,
        ResourceMetricStatus,
    },
    apimachinery::pkg::api::resource,
};

use super::ScalingError;

/// A ratio of usage to target this close to one changes nothing.
const TOLERANCE: f64 = 0.1;
/// For this long after a pod's start, its CPU use counts only once it has been ready for a whole window.
const WARM_UP_SECONDS: i32 = 300;
/// A pod that turned unready this soon after its start has never been ready.
const NEVER_READY_SECONDS: i32 = 30;

/// The target's pods, and what they use.
pub struct PodUsage<'a> {
    pods: Vec<&'a PodView>,
    measured: Result<BTreeMap<SmolStr, PodMetrics>, String>,
    replicas: i32,
    cx: &'a Context<'a>,
}

pub struct Recommendation {
    /// One for each metric, empty where it cannot be measured.
    pub statuses: Vec<MetricStatus>,
    /// The size, and the name of the metric that asks for it.
    pub verdict: Result<(i32, String), ScalingError>,
}

/// A metric of type Resource or ContainerResource.
struct ResourceMetric<'a> {
    resource: &'a str,
    container: Option<&'a str>,
    target: &'a MetricTarget,
}

/// Sums over some pods, in thousandths.
#[derive(Clone, Copy, Default)]
struct Load {
    pods: f64,
    usage: f64,
    /// What they would use at exactly the target.
    target: f64,
}

impl<'a> PodUsage<'a> {
    pub fn new(
        mut pods: Vec<&'a PodView>,
        measured: Result<Vec<PodMetrics>, String>,
        replicas: i32,
        cx: &'a Context,
    ) -> Self {
        pods.retain(|pod| pod.is_active());
        let measured =
            measured.map(|all| all.into_iter().map(|pod| (pod.metadata.name.clone(), pod)).collect());
        Self { pods, measured, replicas, cx }
    }

    /// The largest size wins. A metric that cannot be measured might have asked for more, so it
    /// stops the others from scaling down.
    pub fn recommend(&self, metrics: &[MetricSpec]) -> Recommendation {
        let (mut statuses, mut largest, mut obstacle) = (Vec::new(), None, None);
        for metric in metrics {
            let reading = ResourceMetric::of(metric).and_then(|resource_metric| {
                Ok((
                    self.read(&resource_metric).map_err(|why| resource_metric.failure(&why))?,
                    resource_metric,
                ))
            });
            statuses.push(
                reading
                    .as_ref()
                    .map(|((_, value), resource_metric)| resource_metric.status(metric, value))
                    .unwrap_or_default(),
            );
            match reading {
                Ok(((replicas, _), resource_metric)) => {
                    largest = largest.max(Some((replicas, resource_metric.name())))
                }
                Err(failure) => obstacle = obstacle.or(Some(failure)),
            }
        }
        let verdict = match (largest, obstacle) {
            (Some(largest), obstacle) if obstacle.is_none() || largest.0 >= self.replicas => Ok(largest),
            (_, obstacle) => Err(obstacle
                .unwrap_or_else(|| ScalingError::inactive("InvalidMetricSourceType", "There is no metric."))),
        };
        Recommendation { statuses, verdict }
    }

    fn read(&self, resource_metric: &ResourceMetric) -> Result<(i32, MetricValueStatus), String> {
        let measured = self.measured.as_ref()?;
        let [mut known, mut unmeasured, mut warming] = [Load::default(); 3];
        for pod in &self.pods {
            let sample = measured.get(&pod.metadata.name);
            let usage = sample.and_then(|sample| resource_metric.usage(sample));
            let load = match sample.filter(|_| usage.is_some()) {
                _ if pod.status.phase == Phase::Pending => &mut warming,
                None => &mut unmeasured,
                Some(sample) if resource_metric.resource == "cpu" && self.is_warming(pod, sample) => {
                    &mut warming
                }
                Some(_) => &mut known,
            };
            *load = load.plus(Load {
                pods: 1.0,
                usage: usage.unwrap_or_default(),
                target: resource_metric.target_for(pod)?,
            });
        }
        if known.pods == 0.0 {
            return Err("no ready pod has been measured yet".into());
        }
        if known.target <= 0.0 {
            return Err("the pods request none of it".into());
        }
        let percent = resource_metric.target.average_utilization.map(f64::from);
        let value = MetricValueStatus {
            average_utilization: percent.map(|percent| (known.usage * percent / known.target) as i32),
            average_value: Some(resource::Quantity(
                Quantity::from_millis((known.usage / known.pods) as i64).to_string(),
            )),
            value: None,
        };
        // An unmeasured pod is assumed to use its whole request, or its target if that is more.
        let busy = unmeasured.target * percent.map_or(1.0, |percent| (100.0 / percent).max(1.0));
        Ok((self.size(known, Load { usage: busy, ..unmeasured }, warming), value))
    }

    /// Pods without usable metrics count against the change: as idle when the others are above the target, and
    /// as busy when they are below.
    fn size(&self, known: Load, unmeasured_as_busy: Load, warming: Load) -> i32 {
        let is_above = known.ratio() > 1.0;
        let cautious = if is_above {
            known.plus(unmeasured_as_busy.idle()).plus(warming.idle())
        } else {
            known.plus(unmeasured_as_busy)
        };
        let size = (cautious.ratio() * cautious.pods - 1e-9).ceil() as i32;
        match cautious.ratio() - 1.0 {
            excess if is_above && excess > TOLERANCE + 1e-9 => size.max(self.replicas),
            // During a surge there are more pods than replicas, which must not cause a scale-up.
            excess if !is_above && -excess > TOLERANCE + 1e-9 => size.min(self.replicas),
            _ => self.replicas,
        }
    }

    fn is_warming(&self, pod: &PodView, sample: &PodMetrics) -> bool {
        let (Some(started), Some(ready)) = (pod.status.start_time, pod.status.conditions.get("Ready")) else {
            return true;
        };
        let (is_unready, since) =
            (ready.status == ConditionStatus::False, ready.last_transition_time.unwrap_or(started));
        if self.cx.now < after_seconds(self.cx.happened_at(started), WARM_UP_SECONDS) {
            is_unready || sample.timestamp.duration_since(since) < sample.window
        } else {
            is_unready && since < after_seconds(started, NEVER_READY_SECONDS)
        }
    }
}

impl Load {
    fn ratio(self) -> f64 {
        self.usage / self.target
    }

    fn idle(self) -> Self {
        Self { usage: 0.0, ..self }
    }

    fn plus(self, other: Self) -> Self {
        Self {
            pods: self.pods + other.pods,
            usage: self.usage + other.usage,
            target: self.target + other.target,
        }
    }
}

impl<'a> ResourceMetric<'a> {
    fn of(metric: &'a MetricSpec) -> Result<Self, ScalingError> {
        let unsupported = |reason| {
            let message = format!(
                "Metrics of type {} are not supported; use Resource or ContainerResource.",
                metric.type_
            );
            Err(ScalingError::inactive(reason, message))
        };
        match (metric.type_.as_str(), &metric.resource, &metric.container_resource) {
            ("Resource", Some(pod), _) => {
                Ok(Self { resource: &pod.name, container: None, target: &pod.target })
            }
            ("ContainerResource", _, Some(one)) => {
                Ok(Self { resource: &one.name, container: Some(&one.container), target: &one.target })
            }
            ("Pods", ..) => unsupported("FailedGetPodsMetric"),
            ("Object", ..) => unsupported("FailedGetObjectMetric"),
            ("External", ..) => unsupported("FailedGetExternalMetric"),
            _ => unsupported("InvalidMetricSourceType"),
        }
    }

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
            let value = self.target.average_value.as_ref().and_then(|value| value.0.parse::<Quantity>().ok());
            return value.map(|value| value.millis() as f64).ok_or_else(|| "its target has no value".into());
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

    fn status(&self, metric: &MetricSpec, value: &MetricValueStatus) -> MetricStatus {
        let (name, current) = (self.resource.to_owned(), value.clone());
        let mut status = MetricStatus { type_: metric.type_.clone(), ..MetricStatus::default() };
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
