//! Applies `spec.behavior` to the size that the metrics ask for: stabilization windows, then the policies'
//! rates, then the bounds.

use std::ops::RangeInclusive;

use flyball_api::Condition;
use flyball_control_loop::after_seconds;
use jiff::Timestamp;
use k8s_openapi::api::autoscaling::v2::{
    HPAScalingPolicy, HPAScalingRules, HorizontalPodAutoscalerBehavior as Behavior,
};

use super::ABLE_TO_SCALE;

const DEFAULT_DOWN_WINDOW_SECONDS: i32 = 300;
/// No window or period is longer.
const MAX_WINDOW_SECONDS: i32 = 3600;

/// What one autoscaler has seen and done lately.
#[derive(Clone, Default)]
pub struct History {
    recommendations: Vec<(Timestamp, i32)>,
    /// Each change of size, negative for a shrinking.
    changes: Vec<(Timestamp, i32)>,
    /// The size before the last change, until the next evaluation shows whether that change was made.
    unconfirmed_from: Option<i32>,
    has_begun: bool,
}

pub struct LimitedSize {
    pub replicas: i32,
    pub conditions: [Condition; 2],
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Up,
    Down,
}

impl History {
    pub fn observe(&mut self, replicas: i32, now: Timestamp) {
        if !std::mem::replace(&mut self.has_begun, true) {
            self.recommendations.push((now, replicas));
        }
        if self.unconfirmed_from.take() == Some(replicas) {
            self.changes.pop();
        }
        for entries in [&mut self.recommendations, &mut self.changes] {
            entries.retain(|(time, _)| now < after_seconds(*time, MAX_WINDOW_SECONDS));
        }
    }

    pub fn rescaling(&mut self, from: i32, to: i32, now: Timestamp) {
        self.changes.push((now, to - from));
        self.unconfirmed_from = Some(from);
    }

    /// `current` is within the bounds.
    pub fn apply_behavior(
        &mut self,
        wanted: i32,
        current: i32,
        bounds: RangeInclusive<i32>,
        behavior: Option<&Behavior>,
        now: Timestamp,
    ) -> LimitedSize {
        let up = behavior.and_then(|behavior| behavior.scale_up.as_ref());
        let down = behavior.and_then(|behavior| behavior.scale_down.as_ref());
        let recent = |rules: Option<&HPAScalingRules>, default| {
            within(
                &self.recommendations,
                rules.and_then(|rules| rules.stabilization_window_seconds).unwrap_or(default),
                now,
            )
        };
        let steady = current.clamp(
            recent(up, 0).fold(wanted, i32::min),
            recent(down, DEFAULT_DOWN_WINDOW_SECONDS).fold(wanted, i32::max),
        );
        self.recommendations.push((now, wanted));

        let fastest_up = up.map_or(current.saturating_mul(2).max(4), |rules| {
            self.furthest(rules, Direction::Up, current, now)
        });
        let fastest_down = down.map_or(0, |rules| self.furthest(rules, Direction::Down, current, now));
        let (lowest, highest) = (fastest_down.max(*bounds.start()), fastest_up.min(*bounds.end()));
        let (reason, message) = match steady {
            _ if steady > highest && highest == *bounds.end() => {
                ("TooManyReplicas", "More than maxReplicas are wanted.")
            }
            _ if steady > highest => ("ScaleUpLimit", "More are wanted than may be added at once."),
            _ if steady < lowest && lowest == *bounds.start() => {
                ("TooFewReplicas", "Fewer than minReplicas are wanted.")
            }
            _ if steady < lowest => ("ScaleDownLimit", "Fewer are wanted than may be removed at once."),
            _ => ("DesiredWithinRange", "The size that is wanted is allowed."),
        };
        let replicas = steady.clamp(lowest, highest);
        let limited = Condition::new("ScalingLimited", replicas != steady).because(reason, message);
        let (reason, message) = match steady.cmp(&wanted) {
            std::cmp::Ordering::Less => {
                ("ScaleUpStabilized", "Fewer were wanted within the stabilization window.")
            }
            std::cmp::Ordering::Greater => {
                ("ScaleDownStabilized", "More were wanted within the stabilization window.")
            }
            std::cmp::Ordering::Equal => ("ReadyForNewScale", "Nothing holds a change of size back."),
        };
        LimitedSize {
            replicas,
            conditions: [Condition::new(ABLE_TO_SCALE, true).because(reason, message), limited],
        }
    }

    /// The size to which the policies let the target go now.
    fn furthest(&self, rules: &HPAScalingRules, direction: Direction, current: i32, now: Timestamp) -> i32 {
        let sign = if direction == Direction::Up { 1 } else { -1 };
        let allowed_step = |policy: &HPAScalingPolicy| {
            let changed: i64 = within(&self.changes, policy.period_seconds, now).map(i64::from).sum();
            let (at_period_start, value) = ((i64::from(current) - changed).max(0), i64::from(policy.value));
            let in_period = if policy.type_ == "Percent" {
                at_period_start.saturating_mul(value).saturating_add(99) / 100
            } else {
                value
            };
            (in_period - sign * changed).max(0)
        };
        let steps = rules.policies.iter().flatten().map(allowed_step);
        let step = match rules.select_policy.as_deref() {
            Some("Disabled") => None,
            Some("Min") => steps.min(),
            _ => steps.max(),
        };
        (i64::from(current) + sign * step.unwrap_or_default()).clamp(0, i32::MAX.into()) as i32
    }
}

fn within(entries: &[(Timestamp, i32)], seconds: i32, now: Timestamp) -> impl Iterator<Item = i32> {
    entries.iter().filter(move |(time, _)| now < after_seconds(*time, seconds)).map(|(_, value)| *value)
}
