//! `flyball plan`: prints what `flyball apply`, `helm upgrade` or a drain would do.

#[cfg(test)]
mod tests;
mod text;

use anyhow::{Result, bail};
use flyball_forecast::plan::plan;
use jiff::Timestamp;

use crate::{apply::ApplyArgs, terminal::Output};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("change").args(["paths", "drain"]).required(true).multiple(true))]
pub struct Plan {
    /// Cordon this node and evict its pods, after any manifests; may be repeated
    #[arg(long, value_name = "NODE", value_parser = node_name)]
    drain: Vec<String>,

    #[command(flatten)]
    output: Output,

    #[command(flatten)]
    args: ApplyArgs,
}

impl Plan {
    /// Returns whether the result would be healthy.
    pub async fn run(self) -> Result<bool> {
        let (session, manifests) = self.args.load().await?;
        let report = plan(session, manifests, self.args.options(), &self.drain, Timestamp::now()).await?;
        self.output.show(&report, |palette| text::render(&report, palette))?;
        Ok(report.healthy)
    }
}

/// From `NAME`, or from `node/NAME` as kubectl prints it.
fn node_name(word: &str) -> Result<String> {
    match word.split_once('/').unwrap_or(("node", word)) {
        ("node" | "nodes" | "no", name) if !name.is_empty() => Ok(name.into()),
        _ => bail!("expected the name of a node"),
    }
}
