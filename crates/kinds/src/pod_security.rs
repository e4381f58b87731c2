//! The Pod Security Standards. The API server enforces them, and `why` and `plan` predict with them.
//!
//! The phrases of the violations and the names of the checks are Kubernetes', since people and programs match
//! on them.

mod checks;
mod policy;
mod violations;

use flyball_api::Labels;
use serde_json::Value;

pub use self::checks::check;
pub use self::policy::{Level, Policy, Standard, Version};
pub use self::violations::Violations;

/// Why a namespace with these labels would refuse a pod, or the pods of a template.
pub fn pod_security_refusal(namespace: &Labels, pod: &Value) -> Option<String> {
    Policy::of_labels(namespace).enforce.refusal(pod)
}

impl Standard {
    /// `None` if the pod, or pod template, meets the standard.
    pub fn refusal(self, pod: &Value) -> Option<String> {
        check(self, pod).map(|violations| format!("violates PodSecurity \"{self}\": {violations}"))
    }
}
