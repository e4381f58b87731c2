//! The result of a diagnosis: a tree of findings, whose leaves are the root causes.

use flyball_api::{Kind, Meta};
use serde::Serialize;

use crate::ReadError;

const NO_EVIDENCE: &str = "NoEvidence";

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Finding {
    /// An object, as kubectl names it, or a part of one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subject: Option<String>,
    /// The names of others of its kind that are in the same state.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub alike: Vec<String>,
    /// No better than that of any cause.
    pub health: Health,
    /// One word, for programs. A finding that only leads to others has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<&'static str>,
    pub summary: String,
    /// Lines of a log or a message, as they were written.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub quote: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fix: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub causes: Vec<Finding>,
}

/// From the best to the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Health {
    Healthy,
    Unknown,
    Unhealthy,
}

impl Finding {
    pub fn state(is_healthy: bool, summary: impl Into<String>) -> Self {
        Self {
            subject: None,
            alike: Vec::new(),
            health: if is_healthy { Health::Healthy } else { Health::Unhealthy },
            reason: None,
            summary: summary.into(),
            quote: Vec::new(),
            fix: None,
            causes: Vec::new(),
        }
    }

    pub fn fault(reason: &'static str, summary: impl Into<String>) -> Self {
        Self { reason: Some(reason), ..Self::state(false, summary) }
    }

    /// Worth knowing, and no fault.
    pub fn note(reason: &'static str, summary: impl Into<String>) -> Self {
        Self { reason: Some(reason), ..Self::state(true, summary) }
    }

    pub fn unknown(summary: impl Into<String>) -> Self {
        Self { health: Health::Unknown, ..Self::note("Unreadable", summary) }
    }

    /// Everything could be read, and nothing shows whether the object works.
    pub fn unproven(summary: impl Into<String>) -> Self {
        Self { health: Health::Unknown, ..Self::note(NO_EVIDENCE, summary) }
    }

    pub fn about(self, subject: impl Into<String>) -> Self {
        Self { subject: Some(subject.into()), ..self }
    }

    pub fn of<K: Kind>(self, object: &Meta) -> Self {
        self.about(K::resource().kubectl_name(&object.name))
    }

    pub fn and_alike(mut self, names: impl IntoIterator<Item = impl ToString>) -> Self {
        self.alike.extend(names.into_iter().map(|name| name.to_string()));
        self
    }

    pub fn fix(self, fix: impl Into<String>) -> Self {
        Self { fix: Some(fix.into()), ..self }
    }

    pub fn quoting(mut self, text: &str) -> Self {
        const MAX_LINE_CHARS: usize = 400;
        const MAX_LINES: usize = 10;
        let shorten = |line: &str| match line.char_indices().nth(MAX_LINE_CHARS) {
            Some((end, _)) => format!("{}…", &line[..end]),
            None => line.to_owned(),
        };
        self.quote.extend(text.lines().filter(|line| !line.trim().is_empty()).take(MAX_LINES).map(shorten));
        self
    }

    /// Adds causes, and lowers the health to that of the worst. Consecutive duplicates count once.
    pub fn because(mut self, causes: impl IntoIterator<Item = Finding>) -> Self {
        self.causes.extend(causes);
        self.causes.dedup();
        self.health = self.causes.iter().map(|cause| cause.health).fold(self.health, Health::max);
        self
    }

    pub fn is_fault(&self) -> bool {
        self.health == Health::Unhealthy
    }

    /// Whether the only thing that keeps it from being healthy is [unproven](Self::unproven).
    pub fn is_unproven(&self) -> bool {
        let mut doubts = self.causes.iter().filter(|cause| cause.health != Health::Healthy).peekable();
        self.health == Health::Unknown
            && (self.reason == Some(NO_EVIDENCE) || doubts.peek().is_some())
            && doubts.all(Self::is_unproven)
    }

    /// Whether it, or any cause below it, passes the test.
    pub fn includes(&self, test: &impl Fn(&Self) -> bool) -> bool {
        test(self) || self.causes.iter().any(|cause| cause.includes(test))
    }

    pub fn unless_healthy(self) -> Option<Self> {
        (self.health != Health::Healthy).then_some(self)
    }
}

impl From<ReadError> for Finding {
    fn from(error: ReadError) -> Self {
        Self::unknown(error.to_string())
    }
}

/// The findings, or one finding that says what could not be read.
pub fn or_unknown(findings: Result<impl IntoIterator<Item = Finding>, ReadError>) -> Vec<Finding> {
    findings.map_or_else(|error| vec![error.into()], Vec::from_iter)
}
