//! The subcommands that make credentials from the folder of keys, whether or not a server runs.

use std::{io::Write, path::PathBuf};

use clap::builder::NonEmptyStringValueParser;
use flyball_credentials::{files, join_token::Role};

use crate::{Lineage, pki::PkiOptions};

#[derive(Debug, clap::Args)]
pub struct Issue {
    #[command(flatten)]
    pki: PkiOptions,

    /// Where the holder will find an API server, such as https://127.0.0.1:6443; may be repeated
    #[arg(long, required = true, value_name = "URL", value_parser = https_url)]
    server: Vec<String>,

    /// The holder's name
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    user: String,

    /// A group that the holder is in; may be repeated
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    group: Vec<String>,

    /// The kubeconfig to write
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
}

impl Issue {
    pub fn run(self) -> anyhow::Result<()> {
        let pki = self.pki.open()?;
        let credentials = pki.issue_client(&self.user, &self.group)?;
        Ok(files::refresh(&self.out, &pki.kubeconfig(&self.server, &self.user, &credentials))?)
    }
}

#[derive(Debug, clap::Args)]
pub struct Invite {
    #[command(flatten)]
    pki: PkiOptions,

    /// How long the token lasts
    #[arg(long, value_name = "N")]
    seconds: u32,
}

impl Invite {
    pub fn run(self) -> anyhow::Result<()> {
        let pki = self.pki.open()?;
        let token = pki.invite(Role::Node, self.seconds, &pki.revocations()?, &Lineage::default());
        Ok(writeln!(std::io::stdout(), "{}", token.reveal())?)
    }
}

/// Keeps the text as it was typed, since it goes into a kubeconfig.
pub fn https_url(text: &str) -> Result<String, &'static str> {
    flyball_daemon::flags::https_url(text).map(|_| text.into())
}
