//! Metrics of the types Pods, Object and External, from the servers that APIServices register for
//! `custom.metrics.k8s.io` and `external.metrics.k8s.io`.

use std::{collections::BTreeMap, fmt::Display};

use flyball_api::{
    ErrorReason, Quantity, Selector,
    kinds::{PodView, null_as_default},
};
use flyball_control_loop::{ApiPath, Query};
use k8s_openapi::api::autoscaling::v2::{
    ExternalMetricSource, ExternalMetricStatus, MetricIdentifier, MetricStatus, MetricTarget,
    MetricValueStatus, ObjectMetricSource, ObjectMetricStatus, PodsMetricSource, PodsMetricStatus,
};
use serde::{Deserialize, de::DeserializeOwned};

use super::{EarlyExit, Load, Measurer, Reading, Sample, ScalingError, millis, quantity};

const CUSTOM: &str = "custom.metrics.k8s.io";
const EXTERNAL: &str = "external.metrics.k8s.io";

/// One metric, and the reason under which its failures are reported.
struct Source<'a> {
    measurer: &'a Measurer<'a>,
    metric: &'a MetricIdentifier,
    group: &'static str,
    reason: &'static str,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ApiGroup {
    preferred_version: GroupVersion,
}

#[derive(Deserialize)]
struct GroupVersion {
    version: String,
}

/// What the lists of both groups have in common, in every version.
#[derive(Deserialize)]
struct Values {
    #[serde(default, deserialize_with = "null_as_default")]
    items: Vec<MetricValue>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct MetricValue {
    #[serde(default)]
    described_object: Described,
    value: Quantity,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Described {
    name: String,
}

pub fn of_pods(
    measurer: &Measurer,
    PodsMetricSource { metric, target }: &PodsMetricSource,
) -> Result<Reading, EarlyExit> {
    let source = Source { measurer, metric, group: CUSTOM, reason: "FailedGetPodsMetric" };
    let path = source.path(&["pods", "*", &metric.name])?.with("labelSelector", measurer.selector);
    let values = source.values(path, "metricLabelSelector")?.into_iter();
    let values: BTreeMap<_, _> =
        values.map(|it| (it.described_object.name, it.value.millis() as f64)).collect();
    let sample_of = |pod: &PodView| {
        let usage = values.get(pod.metadata.name.as_str()).copied();
        Ok(Sample { usage, target: millis(target.average_value.as_ref())?, is_warming: false })
    };
    let (replicas, current) = measurer.average(None, &sample_of).map_err(|why| source.failure(why))?;
    let pods = Some(PodsMetricStatus { metric: metric.clone(), current });
    Ok(source.reading(replicas, MetricStatus { pods, ..MetricStatus::default() }))
}

pub fn of_object(measurer: &Measurer, spec: &ObjectMetricSource) -> Result<Reading, EarlyExit> {
    let ObjectMetricSource { described_object: object, metric, target } = spec;
    let source = Source { measurer, metric, group: CUSTOM, reason: "FailedGetObjectMetric" };
    let api_version = object.api_version.as_deref().unwrap_or("v1");
    let resource = measurer.cx.cluster.served().iter().find(|it| it.is_named_by(api_version, &object.kind));
    let resource = resource
        .ok_or_else(|| source.failure(format_args!("{api_version:?} has no kind {}", object.kind)))?;
    let path = match resource.id.as_str() {
        // An autoscaler sees only its own namespace.
        "namespaces" => source.path(&["metrics", &metric.name])?,
        resource => source.path(&[resource, &object.name, &metric.name])?,
    };
    let (replicas, current) = source.total(&source.values(path, "metricLabelSelector")?, target)?;
    let object =
        Some(ObjectMetricStatus { described_object: object.clone(), metric: metric.clone(), current });
    Ok(source.reading(replicas, MetricStatus { object, ..MetricStatus::default() }))
}

pub fn external(
    measurer: &Measurer,
    ExternalMetricSource { metric, target }: &ExternalMetricSource,
) -> Result<Reading, EarlyExit> {
    let source = Source { measurer, metric, group: EXTERNAL, reason: "FailedGetExternalMetric" };
    // The name takes the place of a resource, which Kubernetes' client sends in lower case.
    let values = source.values(source.path(&[&metric.name.to_lowercase()])?, "labelSelector")?;
    let (replicas, current) = source.total(&values, target)?;
    let external = Some(ExternalMetricStatus { metric: metric.clone(), current });
    Ok(source.reading(replicas, MetricStatus { external, ..MetricStatus::default() }))
}

impl Source<'_> {
    /// Below the autoscaler's namespace, in the group's preferred version.
    fn path(&self, segments: &[&str]) -> Result<ApiPath, EarlyExit> {
        let discovery = ApiPath::new(["apis", self.group]);
        let answer = self.measurer.cx.ask(Query::Path(discovery.clone()))?;
        if answer.as_ref().is_err_and(|error| error.reason == ErrorReason::NotFound) {
            return Err(self.failure(format_args!("no APIService serves {}", self.group)).into());
        }
        let version = self.get::<ApiGroup>(discovery)?.preferred_version.version;
        Ok(ApiPath::new(
            ["apis", self.group, &version, "namespaces", self.measurer.namespace]
                .iter()
                .chain(segments)
                .copied(),
        ))
    }

    /// The metric's own selector is sent as `parameter`.
    fn values(&self, path: ApiPath, parameter: &str) -> Result<Vec<MetricValue>, EarlyExit> {
        let selector = self.metric.selector.as_ref().map(Selector::try_from).transpose();
        let selector = selector.map_err(|error| self.failure(error))?.unwrap_or_default();
        Ok(self.get::<Values>(path.with(parameter, selector))?.items)
    }

    fn get<T: DeserializeOwned>(&self, path: ApiPath) -> Result<T, EarlyExit> {
        let answer =
            self.measurer.cx.ask(Query::Path(path))?.as_ref().map_err(|error| self.failure(error))?;
        Ok(serde_json::from_str(&answer.concat()).map_err(|error| self.failure(error))?)
    }

    /// For a metric that is one number for the whole target.
    fn total(
        &self,
        values: &[MetricValue],
        target: &MetricTarget,
    ) -> Result<(i32, MetricValueStatus), ScalingError> {
        if values.is_empty() {
            return Err(self.failure("its server has no value for it"));
        }
        let (usage, mut status) =
            (values.iter().map(|it| it.value.millis() as f64).sum(), MetricValueStatus::default());
        let load = if target.average_value.is_some() && (target.value.is_none() || target.type_ != "Value") {
            let pods = f64::from(self.measurer.replicas());
            status.average_value = Some(quantity(f64::ceil(usage / pods)));
            Load {
                pods,
                usage,
                target: pods * millis(target.average_value.as_ref()).map_err(|why| self.failure(why))?,
            }
        } else {
            let pods = self.measurer.pods.iter().filter(|pod| pod.is_ready()).count() as f64;
            if pods == 0.0 {
                return Err(self.failure("no pod is ready"));
            }
            status.value = Some(quantity(usage));
            Load { pods, usage, target: millis(target.value.as_ref()).map_err(|why| self.failure(why))? }
        };
        Ok((self.measurer.size(load, Load::default(), Load::default()), status))
    }

    fn reading(&self, replicas: i32, status: MetricStatus) -> Reading {
        Reading { replicas, name: self.name(), status }
    }

    fn name(&self) -> String {
        format!("the metric {}", self.metric.name)
    }

    fn failure(&self, why: impl Display) -> ScalingError {
        ScalingError::inactive(self.reason, format_args!("Cannot measure {}: {why}", self.name()))
    }
}
