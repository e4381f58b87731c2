//! The file from which kubectl, and every other client, learns where the cluster is and who it is.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use super::{Credentials, certificate};

const CLUSTER: &str = "flyball";

/// In JSON, which every reader of YAML accepts.
pub fn render(server: &str, root_pem: &str, user: &str, credentials: &Credentials) -> String {
    let config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": CLUSTER,
        "contexts": [{"name": CLUSTER, "context": {"cluster": CLUSTER, "user": user}}],
        "clusters": [{"name": CLUSTER, "cluster": {
            "server": server,
            "certificate-authority-data": BASE64_STANDARD.encode(root_pem),
        }}],
        "users": [{"name": user, "user": {
            "client-certificate-data": BASE64_STANDARD.encode(certificate::to_pem(&credentials.certificate)),
            "client-key-data": BASE64_STANDARD.encode(credentials.key.serialize_pem()),
        }}],
    });
    format!("{config:#}\n")
}
