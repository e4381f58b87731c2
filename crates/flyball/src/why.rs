//! `flyball why`: prints what keeps an object from being healthy.

use anyhow::{Result, bail};
use flyball_api::Resource;
use flyball_why::{Health, Style};
use jiff::Timestamp;

use crate::{
    connection::SessionArgs,
    terminal::{Output, Tone},
};

#[derive(clap::Args)]
pub struct Why {
    /// KIND/NAME, such as deployment/web
    #[arg(value_name = "OBJECT", required = true)]
    words: Vec<String>,

    #[command(flatten)]
    output: Output,

    #[command(flatten)]
    session: SessionArgs,
}

impl Why {
    /// Returns whether the object is healthy.
    pub async fn run(self) -> Result<bool> {
        let session = self.session.open().await?;
        let (resource, name) = session.catalog.one(&self.words)?;
        let (served, key) =
            (session.catalog.0.iter().map(Resource::from).collect(), session.key(&resource, name));
        let finding =
            flyball_why::explain(&session.client, served, &resource, &key, Timestamp::now()).await?;
        self.output
            .show(&finding, |palette| finding.to_tree(&|style, text| palette.paint(tone(style), text)))?;
        match finding.health {
            Health::Healthy => Ok(true),
            Health::Unhealthy => Ok(false),
            Health::Unknown => bail!("there is too little evidence to tell whether it is healthy"),
        }
    }
}

fn tone(style: Style) -> Tone {
    match style {
        Style::Plain => Tone::Plain,
        Style::Subject => Tone::Strong,
        Style::Quote => Tone::Faint,
        Style::Fix | Style::Verdict(Health::Healthy) => Tone::Good,
        Style::Verdict(Health::Unknown) => Tone::Warning,
        Style::Verdict(Health::Unhealthy) => Tone::Bad,
    }
}
