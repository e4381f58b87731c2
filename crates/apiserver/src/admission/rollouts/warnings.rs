//! Warnings for annotations that their author must think have an effect, and that have none.

use std::num::NonZeroU32;

use flyball_api::rollouts::{AUTO_ROLLBACK, PROGRESS_DEADLINE, RESTART_ON_CONFIG_CHANGE};
use serde_json::Value;

use super::{OWN, Review, TEMPLATE};
use crate::json::at;

pub fn add_new(review: &mut Review) {
    let known = review.old.map(ignored_annotations).unwrap_or_default();
    review.warnings.extend(ignored_annotations(review.object).into_iter().filter(|it| !known.contains(it)));
}

fn ignored_annotations(workload: &Value) -> Vec<String> {
    let (own, template, mut found) = (at(workload, OWN), at(workload, TEMPLATE), Vec::new());
    for key in [RESTART_ON_CONFIG_CHANGE, AUTO_ROLLBACK] {
        if own[key].as_str().is_some_and(|value| !matches!(value, "true" | "false")) {
            found.push(format!(r#"{OWN}[{key}]: ignored, because it is neither "true" nor "false""#));
        }
    }
    if own[PROGRESS_DEADLINE].as_str().is_some_and(|value| value.parse::<NonZeroU32>().is_err()) {
        found.push(format!("{OWN}[{PROGRESS_DEADLINE}]: ignored, because it is not a positive whole number"));
    }
    for key in [RESTART_ON_CONFIG_CHANGE, AUTO_ROLLBACK, PROGRESS_DEADLINE] {
        if own[key].is_null() && !template[key].is_null() {
            found.push(format!("{TEMPLATE}[{key}]: ignored, because it belongs in {OWN}"));
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_wrong_value_or_place_is_named() {
        let workload = |own: Value, template: Value| json!({"metadata": {"annotations": own}, "spec": {"template": {"metadata": {"annotations": template}}}});
        let right =
            json!({AUTO_ROLLBACK: "true", RESTART_ON_CONFIG_CHANGE: "false", PROGRESS_DEADLINE: "30"});
        assert_eq!(ignored_annotations(&workload(right.clone(), right)), [""; 0]);
        let wrong = json!({AUTO_ROLLBACK: "yes", PROGRESS_DEADLINE: "5m"});
        assert_eq!(
            ignored_annotations(&workload(wrong, json!({RESTART_ON_CONFIG_CHANGE: "true"}))),
            [
                r#"metadata.annotations[flyball/auto-rollback]: ignored, because it is neither "true" nor "false""#,
                "metadata.annotations[flyball/progress-deadline-seconds]: ignored, because it is not a positive whole number",
                "spec.template.metadata.annotations[flyball/restart-on-config-change]: ignored, because it belongs in metadata.annotations",
            ]
        );
    }
}
