//! The flags, and parsers of flags, that the API server and the command line both have.

use std::path::PathBuf;

use axum::http::Uri;

/// The arguments of `restore`.
#[derive(Debug, clap::Args)]
pub struct RestoreArgs {
    /// A file from `flyball backup`
    pub file: PathBuf,

    /// Replace the data and keys that are there
    #[arg(long)]
    pub force: bool,

    /// The cluster's encryption.key, for a backup that was taken without it
    #[arg(long, value_name = "FILE")]
    pub encryption_keys: Option<PathBuf>,
}

/// Parses the address of an API server.
pub fn https_url(text: &str) -> Result<Uri, &'static str> {
    text.parse()
        .ok()
        .filter(|url: &Uri| url.scheme_str() == Some("https"))
        .ok_or("expected https://HOST:PORT")
}
