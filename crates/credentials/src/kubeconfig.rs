//! The file from which kubectl, and every other client, learns where the cluster is and who it is.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

const CLUSTER: &str = "flyball";

/// A user's name, with a certificate and its key as PEM.
pub struct UserCredentials<'a> {
    pub user: &'a str,
    pub certificate: &'a str,
    pub key: &'a str,
}

/// A kubeconfig that needs no other file. It is JSON, which every reader of YAML accepts.
///
/// Other clients use the first of `servers`, and Flyball's own fail over to the rest.
pub fn render(servers: &[String], root_pem: &[u8], credentials: &UserCredentials) -> String {
    let mut cluster =
        json!({"server": servers.first(), "certificate-authority-data": BASE64_STANDARD.encode(root_pem)});
    if let [_, others @ ..] = servers
        && !others.is_empty()
    {
        cluster["extensions"] = json!([{"name": "flyball", "extension": {"servers": others}}]);
    }
    let config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": CLUSTER,
        "contexts": [{"name": CLUSTER, "context": {"cluster": CLUSTER, "user": credentials.user}}],
        "clusters": [{"name": CLUSTER, "cluster": cluster}],
        "users": [{"name": credentials.user, "user": {
            "client-certificate-data": BASE64_STANDARD.encode(credentials.certificate),
            "client-key-data": BASE64_STANDARD.encode(credentials.key),
        }}],
    });
    format!("{config:#}\n")
}

/// `kubeconfig` with nothing changed but the certificate `old`, if it holds that.
pub fn with_certificate(kubeconfig: &str, old: &[u8], new: &[u8]) -> Option<String> {
    let (before, after) = kubeconfig.split_once(&BASE64_STANDARD.encode(old))?;
    Some([before, &BASE64_STANDARD.encode(new), after].concat())
}
