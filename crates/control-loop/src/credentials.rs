//! Finds the API server's address and the credentials for it.

use std::{
    env,
    net::Ipv6Addr,
    path::{Path, PathBuf},
};

use flyball_client::{Client, Kubeconfig, KubeconfigError};

/// Relative to the home folder in a pod on the `process` runtime, and to the root in any other.
const ACCOUNT_FOLDER: &str = "var/run/secrets/kubernetes.io/serviceaccount";

/// A client for the cluster that the environment points to.
///
/// The first of these counts: the file `$FLYBALL_KUBECONFIG`, the first file in `$KUBECONFIG`, the
/// ServiceAccount of the pod that the program runs in, and `~/.kube/config`. Call it within a tokio runtime.
pub fn connect() -> Result<Client, KubeconfigError> {
    Client::new(&find(variable("FLYBALL_KUBECONFIG").map(PathBuf::from))?)
}

pub(crate) fn find(named: Option<PathBuf>) -> Result<Kubeconfig, KubeconfigError> {
    let home = env::home_dir().unwrap_or_default();
    if let Some(file) = named.or_else(|| env::split_paths(&variable("KUBECONFIG")?).next()) {
        Kubeconfig::load(&file)
    } else if let Some(server) = server_in_cluster() {
        let below_home = Some(home.join(ACCOUNT_FOLDER)).filter(|folder| folder.is_dir());
        Kubeconfig::in_cluster(&below_home.unwrap_or(Path::new("/").join(ACCOUNT_FOLDER)), server)
    } else {
        Kubeconfig::load(&home.join(".kube/config"))
    }
}

fn server_in_cluster() -> Option<String> {
    let (host, port) = (variable("KUBERNETES_SERVICE_HOST")?, variable("KUBERNETES_SERVICE_PORT")?);
    Some(match host.parse::<Ipv6Addr>() {
        Ok(_) => format!("https://[{host}]:{port}"),
        Err(_) => format!("https://{host}:{port}"),
    })
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}
