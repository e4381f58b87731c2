//! `flyball undo`: has the server revert a recorded change, and says what came of it.

use std::num::NonZeroU64;

use anyhow::{Result, ensure};
use flyball_api::proto::{Target, UndoRequest};
use flyball_manifests::diff::Change;
use serde::Serialize;

use crate::{
    connection::SessionArgs,
    diff,
    history::{self, Entry, Subject},
    terminal::{Output, Palette, Tone},
};

#[derive(clap::Args)]
pub struct Undo {
    /// TYPE/NAME or TYPE NAME
    #[arg(value_name = "OBJECT", required = true)]
    words: Vec<String>,

    /// The change to revert, by its number in `flyball history` [default: the last]
    #[arg(long, value_name = "N", value_parser = |text: &str| text.trim_start_matches('#').parse::<NonZeroU64>())]
    change: Option<NonZeroU64>,

    /// Show what would happen, and change nothing
    #[arg(long)]
    dry_run: bool,

    #[command(flatten)]
    output: Output,

    #[command(flatten)]
    session: SessionArgs,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    undone: Entry,
    dry_run: bool,
    /// What the undo of an update changed.
    changes: Vec<Change>,
    /// What the undo of a deletion brought back, the object itself first.
    restored: Vec<Subject>,
    caveats: Vec<String>,
    failures: Vec<String>,
}

impl Undo {
    pub async fn run(self) -> Result<()> {
        let session = self.session.open().await?;
        let (resource, name) = session.catalog.one(&self.words)?;
        let target = Target::new(&resource, &session.key(&resource, name));
        let id = self.change.map_or(0, NonZeroU64::get);
        let request = UndoRequest { target: Some(target.clone()), id, dry_run: self.dry_run };
        let reply = session.client.undo(request).await?;

        let was_deleted = reply.before.is_empty();
        let restored = was_deleted.then_some(&target).into_iter().chain(&reply.restored);
        let report = Report {
            undone: Entry::of(reply.undone.unwrap_or_default(), &session.catalog)?,
            dry_run: self.dry_run,
            changes: if was_deleted { Vec::new() } else { history::changes(&reply.before, &reply.after)? },
            restored: restored.map(|target| Subject::of(target, &session.catalog)).collect(),
            caveats: reply.caveats,
            failures: reply.failures,
        };
        self.output.show(&report, |palette| report.render(palette))?;
        ensure!(report.failures.is_empty(), "not all that was deleted comes back");
        Ok(())
    }
}

impl Report {
    fn render(&self, palette: Palette) -> String {
        let line = |tone, text: String| format!("    {}\n", palette.paint(tone, text));
        let verb = if self.dry_run { "Would undo" } else { "Undid" };
        let mut text = format!("{verb} {}\n", self.undone.headline(palette));
        text += &diff::render(&self.changes, "    ", palette);
        text.extend(self.restored.iter().map(|subject| line(Tone::Good, format!("+ {subject}"))));
        text.extend(self.caveats.iter().map(|caveat| line(Tone::Warning, format!("note: {caveat}"))));
        text.extend(self.failures.iter().map(|failure| line(Tone::Bad, format!("not restored: {failure}"))));
        text
    }
}
