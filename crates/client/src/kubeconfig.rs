//! The current context of a kubeconfig file: where the server is, and how to prove who is calling.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde::Deserialize;

/// Holds secrets, so it has no `Debug`.
#[derive(Clone)]
pub struct Kubeconfig {
    pub server: String,
    /// The context's default namespace.
    pub namespace: Option<String>,
    /// The certificate authority, as PEM.
    pub authority: Vec<u8>,
    /// A client certificate and its key, as PEM.
    pub identity: Option<(Vec<u8>, Vec<u8>)>,
    pub token: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum KubeconfigError {
    #[error("cannot read {}", .0.display())]
    Unreadable(PathBuf, #[source] io::Error),
    #[error("{} is not a usable kubeconfig: {}", .0.display(), .1)]
    Malformed(PathBuf, String),
    #[error("the kubeconfig's token has characters that a header cannot carry")]
    Token,
    #[error("the kubeconfig's server address or certificates are unusable")]
    Tls(#[from] tonic::transport::Error),
}

impl Kubeconfig {
    pub fn load(path: &Path) -> Result<Self, KubeconfigError> {
        let malformed = |why: String| KubeconfigError::Malformed(path.into(), why);
        // The parser's own message would quote the file, keys and all.
        let file: File = serde_saphyr::from_slice(&read(path)?).map_err(|error| {
            malformed(
                error.location().map_or("bad YAML".into(), |at| format!("bad YAML at line {}", at.line())),
            )
        })?;
        let context = find(file.contexts, "context", &file.current_context).map_err(malformed)?;
        let cluster = find(file.clusters, "cluster", &context.cluster).map_err(malformed)?;
        let user = find(file.users, "user", &context.user).map_err(malformed)?;

        let beside = |file: PathBuf| read(&path.with_file_name("").join(file));
        let pem = |data: Option<String>, file: Option<PathBuf>| match data {
            Some(data) => BASE64_STANDARD.decode(data).map(Some).map_err(|_| malformed("bad base64".into())),
            None => file.map(beside).transpose(),
        };
        Ok(Self {
            server: cluster.server,
            namespace: context.namespace,
            authority: pem(cluster.certificate_authority_data, cluster.certificate_authority)?
                .ok_or_else(|| malformed("its cluster has no certificate authority".into()))?,
            identity: pem(user.client_certificate_data, user.client_certificate)?
                .zip(pem(user.client_key_data, user.client_key)?),
            token: user.token,
        })
    }
}

fn read(path: &Path) -> Result<Vec<u8>, KubeconfigError> {
    fs::read(path).map_err(|error| KubeconfigError::Unreadable(path.into(), error))
}

fn find<T>(entries: Option<Vec<Named<T>>>, what: &str, name: &str) -> Result<T, String> {
    let entry = entries.into_iter().flatten().find(|entry| entry.name == name);
    entry.map(|entry| entry.value).ok_or_else(|| format!("it has no {what} named {name:?}"))
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct File {
    #[serde(default)]
    current_context: String,
    contexts: Option<Vec<Named<Context>>>,
    clusters: Option<Vec<Named<Cluster>>>,
    users: Option<Vec<Named<User>>>,
}

#[derive(Deserialize)]
struct Named<T> {
    name: String,
    #[serde(alias = "context", alias = "cluster", alias = "user")]
    value: T,
}

#[derive(Deserialize)]
struct Context {
    cluster: String,
    user: String,
    namespace: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Cluster {
    server: String,
    certificate_authority: Option<PathBuf>,
    certificate_authority_data: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct User {
    client_certificate: Option<PathBuf>,
    client_certificate_data: Option<String>,
    client_key: Option<PathBuf>,
    client_key_data: Option<String>,
    token: Option<String>,
}

#[cfg(test)]
mod tests {
    use super::*;

    const TWO_CONTEXTS: &str = "
current-context: b
contexts:
- {name: a, context: {cluster: other, user: other}}
- {name: b, context: {cluster: c, user: u, namespace: shop}}
clusters: [{name: c, cluster: {server: 'https://localhost:1', certificate-authority: ca.pem}}]
users: [{name: u, user: {client-certificate-data: Y2VydA==, client-key-data: c2VjcmV0}}]
";

    fn load(text: &str) -> Result<Kubeconfig, String> {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("ca.pem"), "authority").unwrap();
        fs::write(folder.path().join("config"), text).unwrap();
        Kubeconfig::load(&folder.path().join("config")).map_err(|error| error.to_string())
    }

    #[test]
    fn reads_the_current_context_with_files_beside_it() {
        let config = load(TWO_CONTEXTS).unwrap();
        assert_eq!((config.namespace.as_deref(), &config.authority[..]), (Some("shop"), &b"authority"[..]));
        assert_eq!(config.identity, Some((b"cert".into(), b"secret".into())));
    }

    #[test]
    fn errors_name_the_cause_and_quote_no_key() {
        let error = |from, to| load(&TWO_CONTEXTS.replace(from, to)).err().unwrap();
        assert!(error("context: b", "context: a").ends_with(r#"it has no cluster named "other""#));
        assert!(error("c2VjcmV0}", "c2VjcmV0]").ends_with("bad YAML at line 7"));
    }
}
