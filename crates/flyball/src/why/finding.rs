//! What the judges make, and its text: a tree that stays short however much it stands for.

use std::collections::HashSet;

use flyball_api::{Kind, Meta};
use serde::Serialize;

use super::evidence::Gap;
use crate::{
    session::title,
    terminal::{Palette, Tone},
};

/// The JSON has them all.
const MOST_CAUSES_SHOWN: usize = 20;
/// Others in the same state are named if that takes no more than this many characters, and else counted.
const ROOM_FOR_NAMES: usize = 40;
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
        self.about(title(K::resource(), &object.name))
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

    /// The text, escaped. A fix that serves several causes is given with the first.
    pub fn render(&self, palette: Palette) -> String {
        let (tone, verdict) = match self.health {
            Health::Healthy => (Tone::Good, "is healthy"),
            Health::Unknown => (Tone::Warning, "cannot be judged"),
            Health::Unhealthy => (Tone::Bad, "is not healthy"),
        };
        let mut page = Page { palette, text: String::new(), fixes: HashSet::new() };
        let subject = palette.paint(Tone::Strong, self.subject.as_deref().unwrap_or("it"));
        let summary = palette.paint(Tone::Plain, &self.summary);
        page.line("", &format!("{subject} {}: {summary}", palette.paint(tone, verdict)));
        page.body(self, "");
        page.text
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

struct Page<'a> {
    palette: Palette,
    text: String,
    fixes: HashSet<&'a str>,
}

impl<'a> Page<'a> {
    fn body(&mut self, finding: &'a Finding, margin: &str) {
        let palette = self.palette;
        for line in &finding.quote {
            self.line(margin, &palette.paint(Tone::Faint, format_args!("> {line}")));
        }
        if let Some(fix) = &finding.fix
            && self.fixes.insert(fix.as_str())
        {
            self.line(margin, &palette.paint(Tone::Good, format_args!("fix: {fix}")));
        }
        let count = finding.causes.len();
        for (index, cause) in finding.causes.iter().enumerate().take(MOST_CAUSES_SHOWN) {
            let (branch, stem) = if index + 1 == count { ("└─ ", "   ") } else { ("├─ ", "│  ") };
            self.line(&format!("{margin}{branch}"), &heading(cause, palette));
            self.body(cause, &format!("{margin}{stem}"));
        }
        if count > MOST_CAUSES_SHOWN {
            self.line(margin, &format!("└─ and {} more, which -o json shows", count - MOST_CAUSES_SHOWN));
        }
    }

    fn line(&mut self, margin: &str, text: &str) {
        self.text.extend([margin, text, "\n"]);
    }
}

fn heading(finding: &Finding, palette: Palette) -> String {
    let (tone, label) = match finding.health {
        Health::Healthy => (Tone::Plain, "note: "),
        Health::Unknown => (Tone::Warning, ""),
        Health::Unhealthy if finding.reason.is_some() => (Tone::Bad, ""),
        Health::Unhealthy => (Tone::Plain, ""),
    };
    let others = match finding.alike.as_slice() {
        [] => String::new(),
        [other] => format!(" and {other}"),
        others @ [rest @ .., last]
            if others.iter().map(|it| it.len() + 2).sum::<usize>() <= ROOM_FOR_NAMES =>
        {
            format!(", {} and {last}", rest.join(", "))
        }
        others => format!(" and {} more", others.len()),
    };
    let subject =
        finding.subject.as_ref().map(|it| palette.paint(Tone::Strong, format!("{it}{others}")) + ": ");
    format!("{label}{}{}", subject.unwrap_or_default(), palette.paint(tone, &finding.summary))
}
