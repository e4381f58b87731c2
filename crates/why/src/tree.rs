//! Lays a finding out as a tree of text, which stays short however many objects it covers.

use std::collections::HashSet;

use crate::{Finding, Health};

/// Under one finding. The rest are counted.
const MAX_CAUSES_SHOWN: usize = 20;
/// The objects that share a finding are named if that takes at most this many characters, and counted otherwise.
const MAX_NAMES_WIDTH: usize = 40;

/// The role of a piece of text in the tree.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Style {
    Plain,
    Subject,
    Quote,
    Fix,
    Verdict(Health),
}

impl Finding {
    /// All text that comes from the cluster passes through `paint`, which must escape it for its destination. A fix
    /// that serves several causes is shown with the first.
    pub fn to_tree(&self, paint: &dyn Fn(Style, &str) -> String) -> String {
        let verdict = match self.health {
            Health::Healthy => "is healthy",
            Health::Unknown => "cannot be judged",
            Health::Unhealthy => "is not healthy",
        };
        let subject = paint(Style::Subject, self.subject.as_deref().unwrap_or("it"));
        let verdict = paint(Style::Verdict(self.health), verdict);
        let mut tree = Tree { paint, text: String::new(), shown_fixes: HashSet::new() };
        tree.line("", &format!("{subject} {verdict}: {}", paint(Style::Plain, &self.summary)));
        tree.body(self, "");
        tree.text
    }
}

struct Tree<'a> {
    paint: &'a dyn Fn(Style, &str) -> String,
    text: String,
    shown_fixes: HashSet<&'a str>,
}

impl<'a> Tree<'a> {
    fn body(&mut self, finding: &'a Finding, margin: &str) {
        let paint = self.paint;
        for line in &finding.quote {
            self.line(margin, &paint(Style::Quote, &format!("> {line}")));
        }
        if let Some(fix) = &finding.fix
            && self.shown_fixes.insert(fix.as_str())
        {
            self.line(margin, &paint(Style::Fix, &format!("fix: {fix}")));
        }
        let count = finding.causes.len();
        for (index, cause) in finding.causes.iter().enumerate().take(MAX_CAUSES_SHOWN) {
            let (branch, stem) = if index + 1 == count { ("└─ ", "   ") } else { ("├─ ", "│  ") };
            self.line(&format!("{margin}{branch}"), &self.heading(cause));
            self.body(cause, &format!("{margin}{stem}"));
        }
        if count > MAX_CAUSES_SHOWN {
            self.line(margin, &format!("└─ and {} more, which -o json shows", count - MAX_CAUSES_SHOWN));
        }
    }

    fn heading(&self, finding: &Finding) -> String {
        let (style, label) = match finding.health {
            Health::Healthy => (Style::Plain, "note: "),
            Health::Unhealthy if finding.reason.is_none() => (Style::Plain, ""),
            health => (Style::Verdict(health), ""),
        };
        let others = match finding.alike.as_slice() {
            [] => String::new(),
            [other] => format!(" and {other}"),
            others @ [rest @ .., last]
                if others.iter().map(|it| it.len() + 2).sum::<usize>() <= MAX_NAMES_WIDTH =>
            {
                format!(", {} and {last}", rest.join(", "))
            }
            others => format!(" and {} more", others.len()),
        };
        let paint = self.paint;
        let subject =
            finding.subject.as_ref().map(|it| paint(Style::Subject, &format!("{it}{others}")) + ": ");
        format!("{label}{}{}", subject.unwrap_or_default(), paint(style, &finding.summary))
    }

    fn line(&mut self, margin: &str, text: &str) {
        self.text.extend([margin, text, "\n"]);
    }
}
