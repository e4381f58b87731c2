//! The kinds that run pods to completion.

use jiff::Timestamp;
use k8s_openapi::api::{
    batch::v1::{CronJobSpec, JobSpec},
    core::v1::ObjectReference,
};
use serde::{Deserialize, Serialize};

use super::is_default;
use crate::{Condition, Conditions, Uid, kind};

kind! {
    Job("batch/v1", "Job", "jobs.batch", Namespaced) {
        spec: JobSpec,
        status: JobStatus,
    }
    CronJob("batch/v1", "CronJob", "cronjobs.batch", Namespaced) {
        spec: CronJobSpec,
        status: CronJobStatus,
    }
}

impl CronJob {
    /// The annotation in which the API server keeps the time of the last change to `schedule` or `timeZone`.
    pub const SCHEDULE_SET: &str = "flyball/schedule-set";

    /// Only scheduled times after this one are still to be run.
    pub fn scheduled_until(&self) -> Timestamp {
        let set = self.metadata.annotation(Self::SCHEDULE_SET).and_then(|time| time.parse().ok());
        self.status.last_schedule_time.max(set).unwrap_or(self.metadata.creation_timestamp)
    }
}

impl Job {
    pub const COMPLETE: &str = "Complete";
    pub const FAILED: &str = "Failed";
    /// The `spec.managedBy` that leaves a Job to the built-in controller.
    pub const BUILT_IN_MANAGER: &str = "kubernetes.io/job-controller";

    /// The condition with which a finished Job ended.
    pub fn ending(&self) -> Option<&Condition> {
        let conditions = [Self::COMPLETE, Self::FAILED].map(|type_| self.status.conditions.get(type_));
        conditions.into_iter().flatten().find(|condition| condition.is_true())
    }

    pub fn is_finished(&self) -> bool {
        self.ending().is_some()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct JobStatus {
    pub conditions: Conditions,
    pub start_time: Option<Timestamp>,
    pub completion_time: Option<Timestamp>,
    pub active: i32,
    pub succeeded: i32,
    pub failed: i32,
    /// The API shows a zero here, as in `terminating`.
    pub ready: Option<i32>,
    pub terminating: Option<i32>,
    pub completed_indexes: String,
    pub failed_indexes: Option<String>,
    pub uncounted_terminated_pods: Option<UncountedPods>,
}

/// Finished pods that `succeeded` and `failed` do not count yet.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct UncountedPods {
    #[serde(skip_serializing_if = "is_default")]
    pub succeeded: Vec<Uid>,
    #[serde(skip_serializing_if = "is_default")]
    pub failed: Vec<Uid>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CronJobStatus {
    pub active: Vec<ObjectReference>,
    pub last_schedule_time: Option<Timestamp>,
    pub last_successful_time: Option<Timestamp>,
}
