//! The current context of a kubeconfig file: where the servers are, and how to prove who is calling.
//!
//! A cluster with several API servers names the others in an extension, which kubectl ignores:
//!
//! ```yaml
//! cluster:
//!   server: https://one.example:6443
//!   extensions:
//!   - name: flyball
//!     extension: {servers: ["https://two.example:6443", "https://three.example:6443"]}
//! ```

mod plugin;

use std::{
    collections::HashSet,
    fs, io,
    path::{Path, PathBuf},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use flyball_api::document;
use serde::{Deserialize, de::IgnoredAny};

use self::plugin::Plugin;

const EXTENSION: &str = "flyball";

/// Holds secrets, so it has no `Debug`.
#[derive(Clone, PartialEq, Eq)]
pub struct Kubeconfig {
    pub server: String,
    /// The API servers to turn to when `server` fails.
    pub other_servers: Vec<String>,
    /// The context's default namespace.
    pub namespace: Option<String>,
    /// The certificate authority, as PEM.
    pub authority: Vec<u8>,
    /// A client certificate and its key, as PEM.
    pub identity: Option<(Vec<u8>, Vec<u8>)>,
    pub token: Option<String>,
    /// Where a client looks for renewed credentials.
    pub origin: Option<Origin>,
}

/// From where a [`Kubeconfig`] was loaded.
#[derive(Clone, PartialEq, Eq)]
pub enum Origin {
    File { path: PathBuf, context: String },
    ServiceAccount { folder: PathBuf },
}

#[derive(Debug, thiserror::Error)]
pub enum KubeconfigError {
    #[error("cannot read {}", .0.display())]
    Unreadable(PathBuf, #[source] io::Error),
    #[error("{} is not a usable kubeconfig: {}", .0.display(), .1)]
    Malformed(PathBuf, String),
    #[error("the kubeconfig's credential plugin {0:?} has failed: {1}")]
    Plugin(String, String),
    #[error("the kubeconfig's token has characters that a header cannot carry")]
    Token,
    #[error("the kubeconfig's server address or certificates are unusable")]
    Tls(#[from] tonic::transport::Error),
}

impl Kubeconfig {
    pub fn load(path: &Path) -> Result<Self, KubeconfigError> {
        Ok(Self::load_context(path, None)?.0)
    }

    /// Also runs the user's `exec` plugin, if it has no other credentials, and waits for that.
    pub fn load_and_sign_in(path: &Path) -> Result<Self, KubeconfigError> {
        match Self::load_context(path, None)? {
            (config @ Self { token: None, identity: None, .. }, Some(plugin)) => {
                // The parser's message could quote a secret.
                let why = "its user's `exec` is missing a field or has the wrong type";
                let plugin = Plugin::deserialize(plugin);
                plugin.map_err(|_| KubeconfigError::Malformed(path.into(), why.into()))?.run(config, path)
            }
            (config, _) => Ok(config),
        }
    }

    /// The credentials that a pod is given: `folder` holds `token`, `ca.crt` and `namespace`.
    pub fn in_cluster(folder: &Path, server: String) -> Result<Self, KubeconfigError> {
        Ok(Self {
            server,
            other_servers: Vec::new(),
            namespace: read_trimmed(&folder.join("namespace")).ok(),
            authority: read(&folder.join("ca.crt"))?,
            identity: None,
            token: Some(read_trimmed(&folder.join("token"))?),
            origin: Some(Origin::ServiceAccount { folder: folder.into() }),
        })
    }

    /// Each of the API servers once, in the order in which a client tries them.
    pub fn servers(&self) -> Vec<&str> {
        let mut seen = HashSet::new();
        let all = [&self.server].into_iter().chain(&self.other_servers);
        all.map(String::as_str).filter(|server| seen.insert(*server)).collect()
    }

    /// Reads the same context again, even if the file's current context has changed.
    pub(crate) fn reload(&self) -> Option<Self> {
        match self.origin.as_ref()? {
            Origin::File { path, context } => Some(Self::load_context(path, Some(context)).ok()?.0),
            Origin::ServiceAccount { folder } => Self::in_cluster(folder, self.server.clone()).ok(),
        }
    }

    fn load_context(
        path: &Path,
        name: Option<&str>,
    ) -> Result<(Self, Option<serde_json::Value>), KubeconfigError> {
        let malformed = |why: String| KubeconfigError::Malformed(path.into(), why);
        // The messages of both errors could quote a key or a token.
        let documents = document::read_all(&read(path)?);
        let documents = documents.map_err(|error| malformed(format!("bad YAML at line {}", error.line)))?;
        let first = documents.into_iter().next().ok_or_else(|| malformed("it is empty".into()))?;
        let file: File = serde_path_to_error::deserialize(first.value).map_err(|error| {
            malformed(format!("{} is missing a field or has the wrong type", error.path()))
        })?;
        let name = name.map_or(file.current_context, String::from);
        let context = find(file.contexts, "context", &name).map_err(malformed)?;
        let cluster = find(file.clusters, "cluster", &context.cluster).map_err(malformed)?;
        let user = find(file.users, "user", &context.user).map_err(malformed)?;

        let resolve = |file: PathBuf| path.with_file_name("").join(file);
        let pem = |data: Option<String>, file: Option<PathBuf>| match data {
            Some(data) => BASE64_STANDARD.decode(data).map(Some).map_err(|_| malformed("bad base64".into())),
            None => file.map(|file| read(&resolve(file))).transpose(),
        };
        let other_servers = match find(cluster.extensions, "extension", EXTENSION) {
            Ok(Extension::Servers { servers }) => servers,
            Ok(Extension::Foreign(_)) => {
                return Err(malformed(format!("its extension {EXTENSION:?} should hold a list, `servers`")));
            }
            Err(_) => Vec::new(),
        };
        let config = Self {
            server: cluster.server,
            other_servers,
            namespace: context.namespace,
            authority: pem(cluster.certificate_authority_data, cluster.certificate_authority)?
                .ok_or_else(|| malformed("its cluster has no certificate authority".into()))?,
            identity: pem(user.client_certificate_data, user.client_certificate)?
                .zip(pem(user.client_key_data, user.client_key)?),
            token: user.token_file.map(|file| read_trimmed(&resolve(file))).transpose()?.or(user.token),
            origin: Some(Origin::File { path: path.into(), context: name }),
        };
        Ok((config, user.exec))
    }
}

fn read(path: &Path) -> Result<Vec<u8>, KubeconfigError> {
    fs::read(path).map_err(|error| KubeconfigError::Unreadable(path.into(), error))
}

fn read_trimmed(path: &Path) -> Result<String, KubeconfigError> {
    read(path).map(|bytes| String::from_utf8_lossy(&bytes).trim().into())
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
    #[serde(alias = "context", alias = "cluster", alias = "user", alias = "extension")]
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
    extensions: Option<Vec<Named<Extension>>>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Extension {
    Servers { servers: Vec<String> },
    Foreign(IgnoredAny),
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct User {
    client_certificate: Option<PathBuf>,
    client_certificate_data: Option<String>,
    client_key: Option<PathBuf>,
    client_key_data: Option<String>,
    token: Option<String>,
    #[serde(rename = "tokenFile")]
    token_file: Option<PathBuf>,
    /// Read only when it is run, so that another user's cannot spoil the file.
    exec: Option<serde_json::Value>,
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
    fn further_servers_come_from_an_extension() {
        let with =
            |extensions| load(&TWO_CONTEXTS.replace("ca.pem", &format!("ca.pem, extensions: {extensions}")));
        let listed = "[{name: other, extension: 7}, \
                      {name: flyball, extension: {servers: ['https://b', 'https://localhost:1']}}]";
        assert_eq!(with(listed).unwrap().servers(), ["https://localhost:1", "https://b"]);
        let misspelled = with("[{name: flyball, extension: {server: 'https://b'}}]");
        assert!(misspelled.err().unwrap().ends_with("should hold a list, `servers`"));
    }

    #[test]
    fn a_token_in_a_file_is_read_again() {
        let folder = tempfile::tempdir().unwrap();
        let write = |name, text: &str| fs::write(folder.path().join(name), text).unwrap();
        write(
            "config",
            &TWO_CONTEXTS.replace("ca.pem", "ca.crt").replace("user: {", "user: {tokenFile: token, "),
        );
        write("ca.crt", "authority");
        write("token", "old");
        let of_a_pod = Kubeconfig::in_cluster(folder.path(), "https://api".into()).unwrap();
        let loaded = Kubeconfig::load(&folder.path().join("config")).unwrap();
        write("token", "new\n");
        assert_eq!([of_a_pod, loaded].map(|config| config.reload().unwrap().token.unwrap()), ["new", "new"]);
    }

    #[test]
    fn errors_name_the_cause_and_quote_no_key() {
        let error = |from, to| load(&TWO_CONTEXTS.replace(from, to)).err().unwrap();
        assert!(error("context: b", "context: a").ends_with(r#"it has no cluster named "other""#));
        assert!(error(TWO_CONTEXTS, "# Nothing yet\n").ends_with("it is empty"));
        assert!(error("c2VjcmV0}", "c2VjcmV0]").ends_with("bad YAML at line 7"));
        assert!(
            error("clusters: [", "clusters: [c2VjcmV0, ")
                .ends_with("clusters[0] is missing a field or has the wrong type")
        );
    }
}
