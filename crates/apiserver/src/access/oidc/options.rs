//! The flags for sign-in with an OIDC provider, which are named as in Kubernetes.

use std::path::PathBuf;

use clap::builder::NonEmptyStringValueParser;
use jsonwebtoken::Algorithm;

use crate::access::tokens::issuer_url;

#[derive(Clone, Debug, clap::Args)]
pub struct OidcOptions {
    /// The OpenID Connect provider whose ID tokens are accepted
    #[arg(long, env = "FLYBALL_OIDC_ISSUER_URL", value_name = "URL", value_parser = issuer_url, requires = "oidc_client_id")]
    pub oidc_issuer_url: Option<String>,

    /// The audience that those tokens must have
    #[arg(long, env = "FLYBALL_OIDC_CLIENT_ID", value_name = "ID", value_parser = NonEmptyStringValueParser::new(), requires = "oidc_issuer_url")]
    pub oidc_client_id: Option<String>,

    /// The authorities that the provider's certificate may come from [default: the machine's]
    #[arg(long, env = "FLYBALL_OIDC_CA_FILE", value_name = "FILE", requires = "oidc_issuer_url")]
    pub oidc_ca_file: Option<PathBuf>,

    /// The claim that holds the user's name
    #[arg(long, env = "FLYBALL_OIDC_USERNAME_CLAIM", default_value = "sub", value_name = "CLAIM")]
    pub oidc_username_claim: String,

    /// What goes before each user's name, or - for nothing [default: the issuer and #, unless the claim is email]
    #[arg(long, env = "FLYBALL_OIDC_USERNAME_PREFIX", value_name = "TEXT", requires = "oidc_issuer_url")]
    pub oidc_username_prefix: Option<String>,

    /// The claim that holds the user's groups
    #[arg(long, env = "FLYBALL_OIDC_GROUPS_CLAIM", value_name = "CLAIM", requires = "oidc_issuer_url")]
    pub oidc_groups_claim: Option<String>,

    /// What goes before each group's name
    #[arg(long, env = "FLYBALL_OIDC_GROUPS_PREFIX", value_name = "TEXT", requires = "oidc_issuer_url")]
    pub oidc_groups_prefix: Option<String>,

    /// A claim that every token must have, with this value; may be repeated
    #[arg(long, env = "FLYBALL_OIDC_REQUIRED_CLAIM", value_delimiter = ',', value_name = "CLAIM=VALUE", value_parser = required_claim, requires = "oidc_issuer_url")]
    pub oidc_required_claim: Vec<(String, String)>,

    /// The algorithms that the provider may sign with
    #[arg(long, env = "FLYBALL_OIDC_SIGNING_ALGS", value_delimiter = ',', default_value = "RS256", value_name = "NAME", value_parser = public_key_algorithm)]
    pub oidc_signing_algs: Vec<Algorithm>,
}

fn required_claim(text: &str) -> Result<(String, String), &'static str> {
    let (claim, value) = text.split_once('=').filter(|it| !it.0.is_empty()).ok_or("expected CLAIM=VALUE")?;
    Ok((claim.into(), value.into()))
}

/// With an HMAC, whoever can read the provider's keys could sign.
fn public_key_algorithm(name: &str) -> Result<Algorithm, &'static str> {
    let algorithm = name.parse().ok().filter(|_| !name.starts_with("HS"));
    algorithm.ok_or("expected RS256, RS384, RS512, PS256, PS384, PS512, ES256, ES384 or EdDSA")
}
