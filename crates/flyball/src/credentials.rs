//! `flyball kubeconfig` and `flyball token`: issue credentials to a user, or a join token to a machine.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::builder::NonEmptyStringValueParser;
use flyball_api::{
    ApiError,
    proto::{InviteRequest, IssueRequest},
};
use flyball_credentials::{
    files::AtomicFile,
    kubeconfig::{self, UserCredentials},
};
use itertools::Itertools;
use jiff::{Span, SpanRelativeTo};
use rcgen::{KeyPair, PublicKeyData};

use crate::{connection::ClusterArgs, terminal};

pub const NODE_TOKEN_SECONDS: u32 = 24 * 3600;
/// Shorter, since its holder receives the cluster's keys.
const CONTROL_PLANE_TOKEN_SECONDS: u32 = 3600;

#[derive(clap::Args)]
#[command(
    after_help = "The user may do nothing until a role is bound to that name, or to one of the groups."
)]
pub struct Kubeconfig {
    /// The user's name
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    user: String,

    /// A group that the user is in; may be repeated
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    group: Vec<String>,

    /// How long the credentials last, such as 8h or 30d [default: a year]
    #[arg(long, value_name = "TIME", value_parser = seconds)]
    valid_for: Option<u32>,

    /// A new file to write, which only its owner can read [default: standard output]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,

    #[command(flatten)]
    cluster: ClusterArgs,
}

impl Kubeconfig {
    pub async fn run(self) -> Result<()> {
        let (config, client) = self.cluster.connect()?;
        let key = KeyPair::generate()?;
        let request = IssueRequest {
            user: self.user.clone(),
            groups: self.group,
            public_key: key.subject_public_key_info().into(),
            seconds: self.valid_for.unwrap_or_default(),
        };
        let issued = client.cluster().issue(request).await.map_err(ApiError::from)?.into_inner();
        let holder =
            UserCredentials { user: &self.user, certificate: &issued.certificate, key: &key.serialize_pem() };
        let servers = config.servers().into_iter().map(String::from).collect_vec();
        let text = kubeconfig::render(&servers, &config.authority, &holder);
        let Some(file) = self.out else { return terminal::print(&terminal::escape_json(&text)) };
        let mut draft = AtomicFile::new(&file)?;
        draft.append(text.as_bytes())?;
        Ok(draft.create()?)
    }
}

#[derive(clap::Args)]
pub struct Token {
    /// For a replica of the control plane, which receives the cluster's keys
    #[arg(long)]
    control_plane: bool,

    /// How long the token lasts, such as 10m or 7d [default: 24h; with --control-plane, 1h]
    #[arg(long, value_name = "TIME", value_parser = seconds)]
    valid_for: Option<u32>,

    #[command(flatten)]
    cluster: ClusterArgs,
}

impl Token {
    pub async fn run(self) -> Result<()> {
        let Self { control_plane, valid_for, cluster } = self;
        let (config, client) = cluster.connect()?;
        let default = if control_plane { CONTROL_PLANE_TOKEN_SECONDS } else { NODE_TOKEN_SECONDS };
        let request = InviteRequest { control_plane, seconds: valid_for.unwrap_or(default) };
        let token = client.cluster().invite(request).await.map_err(ApiError::from)?.into_inner().token;
        terminal::say(join_line(&config.servers(), &token, control_plane)?)
    }
}

/// For a shell on the machine that is to join.
pub fn join_line(servers: &[&str], token: &str, control_plane: bool) -> Result<String> {
    let words = ["flyball", "join"].iter().chain(servers).copied().chain(["--token", token]);
    Ok(shlex::try_join(words.chain(control_plane.then_some("--control-plane")))?)
}

pub fn seconds(text: &str) -> Result<u32> {
    let span: Span = text.parse().context("expected a time such as 90m, 12h or 30d")?;
    let seconds =
        span.to_duration(SpanRelativeTo::days_are_24_hours()).context("give it in days or less")?.as_secs();
    ensure!(seconds > 0, "expected a second or more");
    seconds.try_into().context("that is too long")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_positive_and_have_a_unit() {
        let read = ["1s", "90m", "30d", "0s", "-1h", "7", "1y", "99999d"].map(|text| seconds(text).ok());
        assert_eq!(read, [Some(1), Some(5400), Some(2_592_000), None, None, None, None, None]);
    }
}
