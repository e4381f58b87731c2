//! `flyball history`: who changed what and when, the latest change first.

use std::num::NonZeroUsize;

use anyhow::{Context, Result, ensure};
use flyball_api::{
    Resource,
    proto::{HistoryRequest, Record, Target, record::Action},
};
use flyball_manifests::{
    Catalog, Session, Targets,
    diff::{Change, HIDDEN, between},
};
use itertools::Itertools;
use jiff::Timestamp;
use serde::Serialize;

use crate::{
    connection::SessionArgs,
    credentials::seconds,
    diff,
    terminal::{self, Output, Palette, Tone},
};

#[derive(clap::Args)]
pub struct History {
    /// TYPE, TYPE/NAME or TYPE NAME [default: every object]
    #[arg(value_name = "OBJECT")]
    words: Vec<String>,

    /// Show only the changes that are this recent, such as 90s, 1h or 2d
    #[arg(long, value_name = "TIME", value_parser = seconds)]
    since: Option<u32>,

    /// The most changes to show [default: 50, or all with --since]
    #[arg(long, value_name = "N")]
    limit: Option<NonZeroUsize>,

    /// Show the changes in every namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,

    #[command(flatten)]
    output: Output,

    #[command(flatten)]
    session: SessionArgs,
}

const DEFAULT_LIMIT: usize = 50;

#[derive(Serialize)]
struct Report {
    entries: Vec<Entry>,
    /// Whether the limit has left earlier changes out.
    more: bool,
}

/// One change to one object.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    id: u64,
    time: Timestamp,
    user: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    impersonator: String,
    /// The field manager, which is usually the program's name.
    #[serde(skip_serializing_if = "String::is_empty")]
    client: String,
    action: &'static str,
    #[serde(flatten)]
    subject: Subject,
    #[serde(skip_serializing_if = "String::is_empty")]
    subresource: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    undoes: Option<u64>,
    /// Nothing, for an update of an object that was too large to keep.
    changes: Option<Vec<Change>>,
    /// Values take the right to change the object.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    values_hidden: bool,
}

/// The object that a change is about.
#[derive(Serialize)]
pub struct Subject {
    /// As kubectl names it.
    object: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    namespace: String,
}

impl History {
    pub async fn run(self) -> Result<()> {
        let session = self.session.open().await?;
        let default = if self.since.is_some() { usize::MAX } else { DEFAULT_LIMIT };
        let limit = self.limit.map_or(default, NonZeroUsize::get);
        let (mut request, mut entries) = (self.request(&session)?, Vec::new());
        let more = loop {
            request.limit = (limit - entries.len()).try_into().unwrap_or(u32::MAX);
            let page = session.client.history(request.clone()).await?;
            for record in page.records {
                entries.push(Entry::of(record, &session.catalog)?);
            }
            request.continue_token = page.continue_token;
            if request.continue_token.is_empty() || entries.len() >= limit {
                break !request.continue_token.is_empty();
            }
        };
        let report = Report { entries, more };
        self.output.show(&report, |palette| report.entries.iter().map(|it| it.render(palette)).collect())?;
        if report.entries.iter().any(|entry| entry.values_hidden) {
            terminal::remark("Values are shown only to those who may change the object.");
        }
        if report.entries.is_empty() {
            terminal::remark("The history has no such change, or none that you may see.");
        } else if more {
            terminal::remark("There are earlier changes, which a higher --limit shows.");
        }
        Ok(())
    }

    fn request(&self, session: &Session) -> Result<HistoryRequest> {
        let namespace = if self.all_namespaces { String::new() } else { session.namespace.clone() };
        let since_seconds = self.since.unwrap_or_default().into();
        let everything = HistoryRequest { namespace, since_seconds, ..Default::default() };
        if self.words.is_empty() {
            return Ok(everything);
        }
        if let Targets::All(resources) = session.catalog.targets(&self.words)? {
            let resource = resources.iter().exactly_one().ok().context("name one type of object")?;
            return Ok(HistoryRequest { resource: resource.id.to_string(), ..everything });
        }
        ensure!(!self.all_namespaces, "-A takes no name");
        let (resource, name) = session.catalog.one(&self.words)?;
        let Target { resource, namespace, name, .. } = Target::new(&resource, &session.key(&resource, name));
        Ok(HistoryRequest { resource, namespace, name, ..everything })
    }
}

impl Entry {
    pub fn of(record: Record, catalog: &Catalog) -> Result<Self> {
        let (action, mut changes) = match record.action() {
            Action::Created => ("created", Some(Vec::new())),
            Action::Deleted => ("deleted", Some(Vec::new())),
            Action::Evicted => ("evicted", Some(Vec::new())),
            _ if record.before.is_empty() => ("updated", None),
            _ => ("updated", Some(changes(&record.before, &record.after)?)),
        };
        for change in changes.iter_mut().flatten().filter(|_| record.values_hidden) {
            [&mut change.before, &mut change.after].into_iter().flatten().for_each(|it| *it = HIDDEN.into());
        }
        let target = record.target.unwrap_or_default();
        Ok(Self {
            id: record.id,
            time: Timestamp::from_second(record.unix_seconds)?,
            user: record.user,
            impersonator: record.impersonator,
            client: record.field_manager,
            action,
            subject: Subject::of(&target, catalog),
            subresource: target.subresource,
            undoes: Some(record.undoes).filter(|&id| id != 0),
            changes,
            values_hidden: record.values_hidden,
        })
    }

    /// Such as `#41  2030-01-01T09:00:00Z  ann updated deployment.apps/web in shop (kubectl-set)`.
    pub fn headline(&self, palette: Palette) -> String {
        let who = match self.impersonator.as_str() {
            "" => self.user.clone(),
            impersonator => format!("{impersonator} as {}", self.user),
        };
        let verb = match (self.action, self.subresource.as_str()) {
            ("created", _) if self.undoes.is_some() => "restored".to_owned(),
            (action, "") => action.to_owned(),
            (_, "scale") => "scaled".to_owned(),
            (action, part) => format!("{action} the {part} of"),
        };
        let suffix = match (self.undoes, self.client.as_str()) {
            (Some(id), _) => palette.paint(Tone::Faint, format_args!(" (undoing #{id})")),
            (None, "") => String::new(),
            (None, client) => palette.paint(Tone::Faint, format_args!(" ({client})")),
        };
        format!(
            "{}  {} {}{suffix}",
            palette.paint(Tone::Faint, format_args!("#{}  {}", self.id, self.time)),
            palette.paint(Tone::Plain, format_args!("{who} {verb}")),
            palette.paint(Tone::Strong, &self.subject),
        )
    }

    fn render(&self, palette: Palette) -> String {
        let details = match &self.changes {
            Some(changes) => diff::render(changes, "    ", palette),
            None => "    The object was too large for the history to keep, or the store was full.\n".into(),
        };
        format!("{}\n{details}", self.headline(palette))
    }
}

/// Between two states that the server has sent.
pub fn changes(before: &str, after: &str) -> Result<Vec<Change>> {
    Ok(between(&serde_json::from_str(before)?, &serde_json::from_str(after)?))
}

impl Subject {
    /// A kind whose definition is gone is named by its resource.
    pub fn of(target: &Target, catalog: &Catalog) -> Self {
        let object = match catalog.0.iter().find(|served| served.resource == target.resource) {
            Some(served) => Resource::from(served).kubectl_name(&target.name),
            None => format!("{}/{}", target.resource, target.name),
        };
        Self { object, namespace: target.namespace.clone() }
    }
}

impl std::fmt::Display for Subject {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.namespace.as_str() {
            "" => write!(f, "{}", self.object),
            namespace => write!(f, "{} in {namespace}", self.object),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_says_who_did_what_and_cannot_forge_another() {
        let target = Target { resource: "gone.example.com".into(), name: "a".into(), ..Default::default() };
        let record = Record {
            id: 7,
            action: Action::Updated.into(),
            target: Some(target.subresource("scale")),
            user: "ann\n#8".into(),
            impersonator: "admin".into(),
            field_manager: "kubectl".into(),
            before: r#"{"spec": {"size": 1}}"#.into(),
            after: r#"{"spec": {"size": 2}}"#.into(),
            ..Default::default()
        };
        expect_test::expect![[r##"
            #7  1970-01-01T00:00:00Z  admin as ann\n#8 scaled gone.example.com/a (kubectl)
                ~ spec.size: 1 -> 2
        "##]]
        .assert_eq(&Entry::of(record, &Catalog(Vec::new())).unwrap().render(Palette::default()));
    }
}
