//! From each metric's value to the number of pods that would bring it to its target.

mod custom;
mod resource;

use flyball_api::{
    Quantity, Selector,
    kinds::{Phase, PodView, Scale},
};
use flyball_control_loop::Context;
use k8s_openapi::{
    api::autoscaling::v2::{MetricSpec, MetricStatus, MetricValueStatus},
    apimachinery::pkg::api::resource::Quantity as QuantityText,
};

use super::{EarlyExit, ScalingError};

/// A ratio of usage to target this close to one changes nothing.
const TOLERANCE: f64 = 0.1;

/// The target's pods, and where to ask about them.
pub struct Measurer<'a> {
    pub cx: &'a Context<'a>,
    pub namespace: &'a str,
    pub selector: &'a Selector,
    /// The active ones.
    pub pods: Vec<&'a PodView>,
    pub scale: &'a Scale,
}

pub struct Recommendation {
    /// One for each metric, empty where it cannot be measured.
    pub statuses: Vec<MetricStatus>,
    /// The size, and the name of the metric that asks for it.
    pub verdict: Result<(i32, String), ScalingError>,
}

/// What one metric asks for.
struct Reading {
    replicas: i32,
    name: String,
    status: MetricStatus,
}

/// What is known of one pod, in thousandths.
struct Sample {
    usage: Option<f64>,
    /// What it would use at exactly the target.
    target: f64,
    is_warming: bool,
}

/// Sums over some pods, in thousandths.
#[derive(Clone, Copy, Default)]
struct Load {
    pods: f64,
    usage: f64,
    /// What they would use at exactly the target.
    target: f64,
}

impl Measurer<'_> {
    /// The largest size wins. A metric that cannot be measured might have asked for more, so it
    /// stops the others from scaling down.
    pub fn recommend(&self, metrics: &[MetricSpec]) -> Result<Recommendation, EarlyExit> {
        let (mut statuses, mut largest, mut obstacle) = (Vec::new(), None, None);
        for metric in metrics {
            match self.read(metric) {
                Ok(Reading { replicas, name, status }) => {
                    statuses.push(MetricStatus { type_: metric.type_.clone(), ..status });
                    largest = largest.max(Some((replicas, name)));
                }
                Err(EarlyExit::Stuck(failure)) => {
                    statuses.push(MetricStatus::default());
                    obstacle = obstacle.or(Some(failure));
                }
                Err(asking) => return Err(asking),
            }
        }
        let verdict = match (largest, obstacle) {
            (Some(largest), obstacle) if obstacle.is_none() || largest.0 >= self.replicas() => Ok(largest),
            (_, obstacle) => Err(obstacle
                .unwrap_or_else(|| ScalingError::inactive("InvalidMetricSourceType", "There is no metric."))),
        };
        Ok(Recommendation { statuses, verdict })
    }

    fn read(&self, metric: &MetricSpec) -> Result<Reading, EarlyExit> {
        match metric {
            MetricSpec { resource: Some(it), .. } => resource::read(self, &it.name, None, &it.target),
            MetricSpec { container_resource: Some(it), .. } => {
                resource::read(self, &it.name, Some(&it.container), &it.target)
            }
            MetricSpec { pods: Some(source), .. } => custom::of_pods(self, source),
            MetricSpec { object: Some(source), .. } => custom::of_object(self, source),
            MetricSpec { external: Some(source), .. } => custom::external(self, source),
            _ => Err(ScalingError::inactive("InvalidMetricSourceType", "A metric has no source.").into()),
        }
    }

    fn replicas(&self) -> i32 {
        self.scale.spec.replicas
    }

    /// For a metric that each pod has. `percent` is the target, if that is a share of the pods' requests.
    fn average(
        &self,
        percent: Option<f64>,
        sample_of: &dyn Fn(&PodView) -> Result<Sample, String>,
    ) -> Result<(i32, MetricValueStatus), String> {
        let [mut known, mut unmeasured, mut warming] = [Load::default(); 3];
        for pod in &self.pods {
            let Sample { usage, target, is_warming } = sample_of(pod)?;
            let load = match usage {
                _ if pod.status.phase == Phase::Pending => &mut warming,
                None => &mut unmeasured,
                Some(_) if is_warming => &mut warming,
                Some(_) => &mut known,
            };
            *load = load.plus(Load { pods: 1.0, usage: usage.unwrap_or_default(), target });
        }
        if known.pods == 0.0 {
            return Err("no ready pod has been measured yet".into());
        }
        if known.target <= 0.0 {
            return Err("the pods request none of it".into());
        }
        let value = MetricValueStatus {
            average_utilization: percent.map(|percent| (known.usage * percent / known.target) as i32),
            average_value: Some(quantity(known.usage / known.pods)),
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
            excess if is_above && excess > TOLERANCE + 1e-9 => size.max(self.replicas()),
            // During a surge there are more pods than replicas, which must not cause a scale-up.
            excess if !is_above && -excess > TOLERANCE + 1e-9 => size.min(self.replicas()),
            _ => self.replicas(),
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

fn quantity(millis: f64) -> QuantityText {
    QuantityText(Quantity::from_millis(millis as i64).to_string())
}

/// A target's value, in thousandths.
fn millis(value: Option<&QuantityText>) -> Result<f64, String> {
    let value = value.and_then(|value| value.0.parse::<Quantity>().ok()).filter(|value| value.millis() > 0);
    value.map(|value| value.millis() as f64).ok_or_else(|| "its target has no value".into())
}
