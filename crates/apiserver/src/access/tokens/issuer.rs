//! The name under which ServiceAccount tokens are issued, and how others discover their keys.

use serde_json::{Value, json};

/// It is always an audience that means this server.
const DEFAULT_ISSUER: &str = "https://kubernetes.default.svc.cluster.local";
pub const CONFIGURATION_PATH: &str = "/.well-known/openid-configuration";
pub const KEYS_PATH: &str = "/openid/v1/jwks";

#[derive(Clone, Debug, clap::Args)]
pub struct Issuer {
    /// The issuer and default audience of new ServiceAccount tokens; earlier tokens stay valid
    #[arg(long = "service-account-issuer", env = "FLYBALL_SERVICE_ACCOUNT_ISSUER", value_name = "URL")]
    #[arg(id = "service_account_issuer", default_value = DEFAULT_ISSUER, value_parser = issuer_url)]
    pub url: String,

    /// Where OIDC discovery says that the keys of those tokens are [default: /openid/v1/jwks under the issuer]
    #[arg(long = "service-account-jwks-uri", env = "FLYBALL_SERVICE_ACCOUNT_JWKS_URI", value_name = "URL")]
    #[arg(value_parser = issuer_url)]
    pub keys_url: Option<String>,
}

impl Default for Issuer {
    fn default() -> Self {
        Self { url: DEFAULT_ISSUER.into(), keys_url: None }
    }
}

impl Issuer {
    /// Whether this audience means the API server.
    pub fn is_own(&self, audience: &str) -> bool {
        audience == self.url || audience == DEFAULT_ISSUER
    }

    /// The document of OpenID Connect Discovery.
    pub fn configuration(&self) -> Value {
        json!({
            "issuer": self.url,
            "jwks_uri": self.keys_url.clone().unwrap_or_else(|| under(&self.url, KEYS_PATH)),
            "response_types_supported": ["id_token"],
            "subject_types_supported": ["public"],
            "id_token_signing_alg_values_supported": ["ES256", "RS256"],
        })
    }
}

/// The URL of an absolute `path` below an issuer, whose own URL may end with a slash.
pub fn under(issuer: &str, path: &str) -> String {
    [issuer.trim_end_matches('/'), path].concat()
}

/// Keeps the text as it was typed, since issuers are compared letter by letter.
pub fn issuer_url(text: &str) -> Result<String, &'static str> {
    let is_valid = flyball_daemon::flags::https_url(text).is_ok() && !text.contains(['?', '#', '@']);
    is_valid.then(|| text.into()).ok_or("expected an https:// URL with no user, query or fragment")
}
