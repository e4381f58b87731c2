//! What a pod's failure means for its Job, by the first rule of `podFailurePolicy` that matches.

use flyball_api::kinds::{Job, PodView};
use k8s_openapi::api::batch::v1::{
    PodFailurePolicyOnExitCodesRequirement as OnExitCodes,
    PodFailurePolicyOnPodConditionsPattern as OnCondition,
};

#[derive(Debug, PartialEq, Eq)]
pub enum Action {
    Count,
    Ignore,
    FailIndex,
    /// With the explanation for the Job's condition.
    FailJob(String),
}

pub fn action(job: &Job, pod: &PodView) -> Action {
    let rules = job.spec.pod_failure_policy.iter().flat_map(|policy| &policy.rules);
    let mut actions = rules.enumerate().filter_map(|(position, rule)| {
        let evidence = match &rule.on_exit_codes {
            Some(codes) => matching_exit(codes, pod)?,
            None => rule
                .on_pod_conditions
                .iter()
                .flatten()
                .find_map(|pattern| matching_condition(pattern, pod))?,
        };
        match rule.action.as_str() {
            "Count" => Some(Action::Count),
            "Ignore" => Some(Action::Ignore),
            "FailIndex" => Some(Action::FailIndex),
            "FailJob" => {
                Some(Action::FailJob(format!("{evidence} matching FailJob rule at index {position}")))
            }
            _ => None,
        }
    });
    actions.next().unwrap_or(Action::Count)
}

/// A container that exited with 0 matches no rule.
fn matching_exit(rule: &OnExitCodes, pod: &PodView) -> Option<String> {
    let containers = pod.status.container_statuses.iter().chain(&pod.status.init_container_statuses);
    let mut named = containers
        .filter(|container| rule.container_name.as_ref().is_none_or(|name| *name == container.name));
    named.find_map(|container| {
        let code = container.state.terminated.as_ref()?.exit_code;
        (code != 0 && rule.values.contains(&code) == (rule.operator == "In")).then(|| {
            format!(
                "Container {} for pod {} failed with exit code {code}",
                container.name,
                pod.metadata.key()
            )
        })
    })
}

fn matching_condition(pattern: &OnCondition, pod: &PodView) -> Option<String> {
    let condition = pod.status.conditions.get(&pattern.type_)?;
    (format!("{:?}", condition.status) == pattern.status)
        .then(|| format!("Pod {} has condition {}", pod.metadata.key(), condition.type_))
}
