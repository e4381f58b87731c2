//! Sizes anything that has a `scale` subresource to its metrics: the CPU and memory that its pods use, or others.
//!
//! Metrics cannot be watched, so each autoscaler is evaluated once every period. In a new term its history
//! starts with the current size, so a failover never scales anything down.

mod behavior;
mod metrics;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use flyball_api::{
    Condition, ObjectKey, Resource, Selector,
    kinds::{AutoscalerStatus, HorizontalPodAutoscaler as Autoscaler, PodView, Scale},
    proto::Target,
};
use flyball_control_loop::{
    Context, Controller, Note, Outcome, Plan, Query, Reason, Watches, Write, after_seconds,
};
use serde_json::json;

use self::{behavior::History, metrics::Measurer};

const ABLE_TO_SCALE: &str = "AbleToScale";
const SCALING_ACTIVE: &str = "ScalingActive";

#[derive(Clone)]
pub struct Autoscalers {
    period_seconds: u32,
    histories: BTreeMap<ObjectKey, History>,
    /// The selector of each autoscaler's target, as of its last evaluation.
    selectors: BTreeMap<ObjectKey, Selector>,
}

#[derive(Debug)]
enum Why {
    Rescale { to: i32, because: String },
    Stuck(ScalingError),
    Status,
    NextLook,
}

/// What keeps an autoscaler from deciding: a condition that is false, and why.
#[derive(Clone, Debug)]
struct ScalingError {
    condition: &'static str,
    reason: &'static str,
    message: String,
}

impl ScalingError {
    fn inactive(reason: &'static str, message: impl ToString) -> Self {
        Self { condition: SCALING_ACTIVE, reason, message: message.to_string() }
    }
}

impl Reason for Why {
    fn note(&self, outcome: Outcome) -> Option<Note> {
        match (self, outcome) {
            (Self::Rescale { to, because }, Outcome::Done(_)) => {
                Some(Note::normal("SuccessfulRescale", format_args!("New size: {to}; reason: {because}")))
            }
            (Self::Rescale { .. }, Outcome::Refused(error)) => Some(Note::warning("FailedRescale", error)),
            (Self::Stuck(obstacle), _) => Some(Note::warning(obstacle.reason, &obstacle.message)),
            _ => None,
        }
    }
}

/// Why an evaluation ends before it has a size.
enum EarlyExit {
    Asking(Box<Plan>),
    Stuck(ScalingError),
}

impl From<Box<Plan>> for EarlyExit {
    fn from(asking: Box<Plan>) -> Self {
        Self::Asking(asking)
    }
}

impl From<ScalingError> for EarlyExit {
    fn from(obstacle: ScalingError) -> Self {
        Self::Stuck(obstacle)
    }
}

impl Autoscalers {
    pub fn every(period_seconds: u32) -> Self {
        Self { period_seconds, histories: BTreeMap::new(), selectors: BTreeMap::new() }
    }
}

impl Controller for Autoscalers {
    const NAME: &'static str = "horizontal-pod-autoscaler";
    type Key = ObjectKey;

    fn watches(watches: &mut Watches<Self>) {
        watches.reads::<PodView>();
        watches.reads_any();
        // The controller's own status writes must not trigger another evaluation.
        watches.on::<Autoscaler>(|this, change, trigger| {
            let key = change.latest().metadata.key();
            if change.affects(|autoscaler| &autoscaler.spec.scale_target_ref) {
                this.histories.remove(&key);
                this.selectors.remove(&key);
            }
            if change.affects(|autoscaler| &autoscaler.spec) {
                trigger.queue(key);
            }
        });
    }

    fn plan(&mut self, key: &ObjectKey, cx: &Context) -> Plan {
        let Some(autoscaler) = cx.cluster.get::<Autoscaler>(key) else { return Plan::idle() };
        let status = AutoscalerStatus {
            observed_generation: autoscaler.metadata.generation,
            ..autoscaler.status.clone()
        };
        let mut evaluation = Evaluation {
            autoscaler,
            cx,
            selectors: &mut self.selectors,
            status,
            reported: autoscaler.clone(),
            plan: Plan::about(autoscaler),
        };
        match evaluation.decide(self.histories.entry(key.clone()).or_default()) {
            Ok(()) => {}
            Err(EarlyExit::Asking(plan)) => return *plan,
            Err(EarlyExit::Stuck(obstacle)) => {
                evaluation.set(obstacle.condition, false, obstacle.reason, &obstacle.message);
                evaluation.plan.wait(Why::Stuck(obstacle));
            }
        }
        evaluation.report();
        evaluation.plan.wake_at(after_seconds(cx.now, self.period_seconds), Why::NextLook);
        evaluation.plan
    }
}

/// One evaluation of one autoscaler, which fills in a status and a plan.
struct Evaluation<'a> {
    autoscaler: &'a Autoscaler,
    cx: &'a Context<'a>,
    selectors: &'a mut BTreeMap<ObjectKey, Selector>,
    status: AutoscalerStatus,
    /// The autoscaler as the plan so far leaves it.
    reported: Autoscaler,
    plan: Plan,
}

impl<'a> Evaluation<'a> {
    fn decide(&mut self, history: &mut History) -> Result<(), EarlyExit> {
        let (resource, scale) = self.target()?;
        let (spec, current) = (&self.autoscaler.spec, scale.spec.replicas);
        let bounds = spec.min_replicas.unwrap_or(1)..=spec.max_replicas;
        history.observe(current, self.cx.now);
        self.status.current_replicas = current;
        self.set(ABLE_TO_SCALE, true, "SucceededGetScale", "The target's scale can be read.");

        let (to, because) = if current == 0 {
            self.status.desired_replicas = 0;
            self.set(
                SCALING_ACTIVE,
                false,
                "ScalingDisabled",
                "The target is scaled to zero, which turns autoscaling off.",
            );
            return Ok(());
        } else if current > *bounds.end() {
            (*bounds.end(), "above maxReplicas".into())
        } else if current < *bounds.start() {
            (*bounds.start(), "below minReplicas".into())
        } else {
            let (wanted, because) = self.recommend(&scale)?;
            let verdict =
                history.apply_behavior(wanted, current, bounds, spec.behavior.as_ref(), self.cx.now);
            verdict
                .conditions
                .into_iter()
                .for_each(|condition| self.status.conditions.set(condition, self.cx.now));
            (verdict.replicas, because)
        };

        self.status.desired_replicas = to;
        if to != current {
            history.rescaling(current, to, self.cx.now);
            let write =
                Write::patch(resource, &scale.metadata, json!({"spec": {"replicas": to}})).through("scale");
            if let Some(refusal) =
                self.cx.refusal.filter(|last| matches!(last.reason(), Some(Why::Rescale { .. })))
            {
                self.set(ABLE_TO_SCALE, false, "FailedUpdateScale", &refusal.error.message);
                self.report();
            }
            self.plan.write(write, Why::Rescale { to, because });
            self.plan.then();
            self.set(ABLE_TO_SCALE, true, "SucceededRescale", &format!("The target was scaled to {to}."));
            self.status.last_scale_time = Some(self.cx.now);
        }
        Ok(())
    }

    /// At any revision: the status is this controller's alone, and a conflict would cost a fresh set of metrics.
    fn report(&mut self) {
        let write =
            Write::update_status(&self.reported, |autoscaler| autoscaler.status = self.status.clone());
        self.plan.write(write.map(Write::at_any_revision), Why::Status);
        self.reported.status = self.status.clone();
    }

    fn target(&self) -> Result<(&'a Resource, Scale), EarlyExit> {
        let reference = &self.autoscaler.spec.scale_target_ref;
        let unreadable = |why: &str| ScalingError {
            condition: ABLE_TO_SCALE,
            reason: "FailedGetScale",
            message: format!("Cannot read the scale of {} {}: {why}", reference.kind, reference.name),
        };
        let api_version = reference.api_version.as_deref().unwrap_or_default();
        let resource = self
            .cx
            .cluster
            .served()
            .iter()
            .find(|resource| resource.is_named_by(api_version, &reference.kind));
        let resource = resource.filter(|resource| resource.is_namespaced());
        let resource =
            resource.ok_or_else(|| unreadable(&format!("{api_version:?} has no such namespaced kind")))?;

        let target = Target::new(resource, &self.autoscaler.metadata.key().sibling(&reference.name))
            .subresource("scale");
        let scale = Scale::read(self.cx.ask(Query::Get(target))?);
        Ok((resource, scale.map_err(|why| unreadable(&why))?))
    }

    /// The size that the metrics ask for, and which of them does.
    fn recommend(&mut self, scale: &Scale) -> Result<(i32, String), EarlyExit> {
        let (cluster, namespace) = (self.cx.cluster, &self.autoscaler.metadata.namespace);
        let selector = scale.status.selector.parse().ok().filter(|selector: &Selector| !selector.is_empty());
        let selector = selector.ok_or_else(|| {
            ScalingError::inactive("InvalidSelector", "The target's scale has no usable selector.")
        })?;
        let mut pods = cluster.matching(namespace, &selector);
        self.require_unique_selector(&selector, &pods)?;

        pods.retain(|pod| pod.is_active());
        let measurer = Measurer { cx: self.cx, namespace, selector: &selector, pods, scale };
        let recommendation =
            measurer.recommend(self.autoscaler.spec.metrics.as_deref().unwrap_or_default())?;
        self.status.current_metrics = recommendation.statuses;
        let (replicas, metric) = recommendation.verdict?;
        self.set(SCALING_ACTIVE, true, "ValidMetricFound", &format!("The size follows {metric}."));
        let side = if replicas > scale.spec.replicas { "above" } else { "below" };
        Ok((replicas, format!("{metric} {side} target")))
    }

    /// Two autoscalers that measure the same pods would undo each other's work.
    fn require_unique_selector(
        &mut self,
        selector: &Selector,
        pods: &[&PodView],
    ) -> Result<(), ScalingError> {
        let key = self.autoscaler.metadata.key();
        self.selectors.insert(key.clone(), selector.clone());
        let other_autoscaler = self
            .selectors
            .range(key.sibling("")..)
            .take_while(|(other, _)| other.namespace == key.namespace)
            .find(|(other, theirs)| {
                **other != key && pods.iter().any(|pod| theirs.matches(&pod.metadata.labels))
            });
        other_autoscaler.map_or(Ok(()), |(other, _)| {
            Err(ScalingError::inactive(
                "AmbiguousSelector",
                format_args!("The autoscaler {} measures the same pods.", other.name),
            ))
        })
    }

    fn set(&mut self, condition: &str, holds: bool, reason: &str, message: &str) {
        self.status.conditions.set(Condition::new(condition, holds).because(reason, message), self.cx.now);
    }
}
