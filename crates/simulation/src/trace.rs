//! The trace of a run. Commits are formatted only when it is printed.

use std::{
    fmt::{self, Display},
    time::Duration,
};

use itertools::Itertools;
use serde_json::Value;

use crate::{
    Change, Commit,
    state::{items, text},
};

const LINE_BYTES: usize = 400;

/// Every fault, refusal and commit of a run but the heartbeats, one a line.
#[derive(Default)]
pub struct Trace(Vec<(Duration, Step)>);

pub(crate) enum Step {
    Note(String),
    Commit(Commit),
}

impl Trace {
    pub(crate) fn push(&mut self, time: Duration, step: Step) {
        self.0.push((time, step));
    }

    pub fn last(&self, steps: usize) -> impl Display {
        let shown = self.0[self.0.len().saturating_sub(steps)..].iter();
        shown.map(|(time, step)| format!("{:9.3}  {step}\n", time.as_secs_f64())).join("")
    }
}

impl Display for Trace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.last(self.0.len()).fmt(f)
    }
}

impl Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Note(note) => f.write_str(note),
            Self::Commit(Commit { revision, author, changes, .. }) => {
                let author = author.as_ref().map_or("apiserver", |author| &author.name);
                let changes = changes.iter().map(describe).join("; ");
                write!(f, "#{revision} {author} {}", &changes[..changes.floor_char_boundary(LINE_BYTES)])
            }
        }
    }
}

fn describe(change: &Change) -> String {
    let object = change.latest();
    match (&change.old, &change.new) {
        (Some(old), Some(new)) => {
            let mut fields = Vec::new();
            differences("", &old.to_json(), &new.to_json(), &mut fields);
            let verb = if change.deleted().is_some() { "deletes" } else { "changes" };
            format!("{verb} {object}: {}", fields.join(" "))
        }
        (None, _) if object.meta.owner_references.is_empty() => {
            format!("creates {object} {}", object["spec"])
        }
        (None, _) => {
            let owners = object.meta.owner_references.iter().map(|owner| &owner.name);
            format!("creates {object} for {}", owners.format(", "))
        }
        (_, None) => format!("removes {object}"),
    }
}

/// Adds `field=new` for each value that differs, but for the times and revisions that change with everything.
fn differences(field: &str, old: &Value, new: &Value, found: &mut Vec<String>) {
    if old == new || field.ends_with("Time") || ["resourceVersion", "containerStatuses"].contains(&field) {
        return;
    }
    match new {
        Value::Object(fields) => {
            let gone = old.as_object().into_iter().flatten().filter(|(name, _)| !fields.contains_key(*name));
            fields.iter().chain(gone).for_each(|(name, _)| differences(name, &old[name], &new[name], found));
        }
        Value::Array(conditions) if field == "conditions" => {
            for condition in conditions {
                let earlier =
                    items(old).iter().find(|it| it["type"] == condition["type"]).unwrap_or(&Value::Null);
                let part = if earlier["status"] == condition["status"] { "message" } else { "status" };
                differences(text(&condition["type"]), &earlier[part], &condition[part], found);
            }
        }
        _ => found.push(format!("{field}={}", new.to_string().replace('"', ""))),
    }
}
