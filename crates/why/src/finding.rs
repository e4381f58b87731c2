//! The result of a diagnosis: a tree of findings, whose leaves are the root causes.

use flyball_api::{Kind, Meta};
use serde::Serialize;

use crate::Gap;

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

    /// All can be read, and nothing shows whether it works.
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
        const LONGEST_LINE: usize = 400;
        const MOST_LINES: usize = 10;
        let shorten = |line: &str| match line.char_indices().nth(LONGEST_LINE) {
            Some((end, _)) => format!("{}…", &line[..end]),
            None => line.to_owned(),
        };
        self.quote.extend(text.lines().filter(|line| !line.trim().is_empty()).take(MOST_LINES).map(shorten));
        self
    }

    /// A cause that is the same as the one before it counts once.
    pub fn because(mut self, causes: impl IntoIterator<Item = Finding>) -> Self {
        self.causes.extend(causes);
        self.causes.dedup();
        self.health = self.causes.iter().map(|cause| cause.health).fold(self.health, Health::max);
        self
    }

    pub fn is_fault(&self) -> bool {
        self.health == Health::Unhealthy
    }

    /// Whether it falls short of healthy only by what is [unproven](Self::unproven).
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

impl From<Gap> for Finding {
    fn from(gap: Gap) -> Self {
        Self::unknown(gap.to_string())
    }
}

/// The findings, or else the gap that there is in their place.
pub fn or_gap(findings: Result<impl IntoIterator<Item = Finding>, Gap>) -> Vec<Finding> {
    findings.map_or_else(|gap| vec![gap.into()], Vec::from_iter)
}
