//! A Job's success or failure, and the reason for it.

use flyball_api::kinds::Job;

pub const SUCCESS_CRITERIA_MET: &str = "SuccessCriteriaMet";
pub const FAILURE_TARGET: &str = "FailureTarget";

#[derive(Clone, Debug)]
pub struct Verdict {
    pub reason: VerdictReason,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VerdictReason {
    CompletionsReached,
    SuccessPolicy,
    PodFailurePolicy,
    BackoffLimitExceeded,
    DeadlineExceeded,
    MaxFailedIndexesExceeded,
    FailedIndexes,
}

impl Verdict {
    pub fn is_failure(&self) -> bool {
        self.reason.is_failure()
    }

    /// The condition that announces the verdict, and the one that follows when the last pod has stopped.
    pub fn conditions(&self) -> [&'static str; 2] {
        if self.is_failure() { [FAILURE_TARGET, Job::FAILED] } else { [SUCCESS_CRITERIA_MET, Job::COMPLETE] }
    }
}

impl VerdictReason {
    pub const ALL: [Self; 7] = [
        Self::CompletionsReached,
        Self::SuccessPolicy,
        Self::PodFailurePolicy,
        Self::BackoffLimitExceeded,
        Self::DeadlineExceeded,
        Self::MaxFailedIndexesExceeded,
        Self::FailedIndexes,
    ];

    pub fn reason(self) -> &'static str {
        match self {
            Self::CompletionsReached => "CompletionsReached",
            Self::SuccessPolicy => "SuccessPolicy",
            Self::PodFailurePolicy => "PodFailurePolicy",
            Self::BackoffLimitExceeded => "BackoffLimitExceeded",
            Self::DeadlineExceeded => "DeadlineExceeded",
            Self::MaxFailedIndexesExceeded => "MaxFailedIndexesExceeded",
            Self::FailedIndexes => "FailedIndexes",
        }
    }

    pub fn is_failure(self) -> bool {
        !matches!(self, Self::CompletionsReached | Self::SuccessPolicy)
    }

    pub fn with(self, message: impl Into<String>) -> Verdict {
        Verdict { reason: self, message: message.into() }
    }
}
