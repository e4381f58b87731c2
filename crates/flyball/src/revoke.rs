//! `flyball revoke`: invalidates the credentials of a user or a node, or a join token.

use anyhow::Result;
use clap::builder::NonEmptyStringValueParser;
use flyball_api::{
    ApiError,
    proto::{Credential, ListCredentialsRequest, RevokeRequest, revoke_request::Subject},
};
use flyball_client::Client;
use jiff::Timestamp;

use crate::{connection::ClusterArgs, terminal};

#[derive(clap::Subcommand)]
pub enum Revoke {
    /// Revoke every certificate of a user, and the credentials that were issued with them
    User {
        #[arg(value_parser = NonEmptyStringValueParser::new())]
        name: String,

        /// Leave the certificates and tokens that this user has issued valid
        #[arg(long)]
        keep_issued: bool,

        /// Revoke the name even if the cluster does not know it
        #[arg(long)]
        force: bool,

        #[command(flatten)]
        cluster: ClusterArgs,
    },
    /// Revoke a node's certificate and key, and the tokens that it fetched for its pods
    Node {
        #[arg(value_parser = NonEmptyStringValueParser::new())]
        name: String,

        /// Revoke the name even if the cluster does not know it
        #[arg(long)]
        force: bool,

        #[command(flatten)]
        cluster: ClusterArgs,
    },
    /// Revoke a join token. The nodes that have joined with it stay
    Token {
        /// The token, or its id from `flyball revoke list`
        #[arg(required_unless_present = "all")]
        token: Option<String>,

        /// Revoke every join token that has been made so far
        #[arg(long, conflicts_with = "token")]
        all: bool,

        #[command(flatten)]
        cluster: ClusterArgs,
    },
    /// Show the credentials that are valid, and the revocations
    List {
        #[command(flatten)]
        cluster: ClusterArgs,
    },
}

impl Revoke {
    pub async fn run(self) -> Result<()> {
        let (subject, keep_issued, force, cluster) = match self {
            Self::User { name, keep_issued, force, cluster } => {
                (Subject::User(name), keep_issued, force, cluster)
            }
            Self::Node { name, force, cluster } => (Subject::Node(name), false, force, cluster),
            Self::Token { token, all, cluster } => {
                let subject =
                    token.map_or(Subject::AllTokens(all), |token| Subject::Token(token.trim().into()));
                (subject, false, false, cluster)
            }
            Self::List { cluster } => return list(&cluster.connect()?.1).await,
        };
        let (_, client) = cluster.connect()?;
        let request = RevokeRequest { subject: Some(subject), keep_issued, force };
        let reply = client.cluster().revoke(request).await.map_err(ApiError::from)?.into_inner();
        let revocation = reply.revocation.unwrap_or_default();
        terminal::say(format_args!("Revoked {} {}", revocation.kind, revocation.name))?;
        for Credential { kind, name, issuer, .. } in reply.also_revoked {
            let source = if issuer.is_empty() { issuer } else { format!(", from {issuer}") };
            terminal::say(format_args!("    and {kind} {name}{source}"))?;
        }
        reply.notes.iter().try_for_each(|note| terminal::say(format_args!("    note: {note}")))
    }
}

async fn list(client: &Client) -> Result<()> {
    let reply = client.cluster().list_credentials(ListCredentialsRequest {}).await;
    let reply = reply.map_err(ApiError::from)?.into_inner();
    let time = |seconds| Timestamp::from_second(seconds).map(|time| time.to_string());

    let mut valid = vec![["VALID", "GROUPS", "ISSUED BY", "EXPIRES"].map(String::from).to_vec()];
    for Credential { kind, name, groups, control_plane, issuer, expiry_unix_seconds } in reply.valid {
        let expiry = if expiry_unix_seconds == 0 { "never".into() } else { time(expiry_unix_seconds)? };
        let groups = if control_plane { "(control plane)".into() } else { groups.join(",") };
        valid.push(vec![format!("{kind} {name}"), groups, issuer, expiry]);
    }
    let mut revoked = vec![["REVOKED", "BY", "AT"].map(String::from).to_vec()];
    for revocation in reply.revocations {
        let subject = format!("{} {}", revocation.kind, revocation.name);
        revoked.push(vec![subject, revocation.by, time(revocation.unix_seconds)?]);
    }
    terminal::print(&format!("{}\n{}", terminal::table(valid)?, terminal::table(revoked)?))
}
