//! The flags that say which cluster a command talks to.

use std::{
    env,
    ffi::OsString,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use flyball_client::{Client, Kubeconfig};
use flyball_manifests::Session;

use crate::{
    launcher::{DEFAULT_FOLDER, Folder},
    machine::Machine,
};

/// Which cluster to talk to.
#[derive(clap::Args)]
pub struct ClusterArgs {
    /// The kubeconfig to use [default: that of --dir, then $KUBECONFIG, then .flyball/kubeconfig, then that of `flyball init`]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,

    /// The state folder of a local cluster
    #[arg(long)]
    dir: Option<PathBuf>,
}

impl ClusterArgs {
    pub fn connect(&self) -> Result<(Kubeconfig, Client)> {
        let config = self.load(&self.kubeconfig()?)?;
        let client = Client::new(&config)?;
        Ok((config, client))
    }

    /// Runs a credential plugin only from a file that the user has named. A state folder may have come with a
    /// repository, and must not be able to run a program.
    pub fn load(&self, path: &Path) -> Result<Kubeconfig> {
        let is_named = self.kubeconfig.is_some() || (self.dir.is_none() && kubeconfig_variable().is_some());
        Ok(if is_named { Kubeconfig::load_and_sign_in(path)? } else { Kubeconfig::load(path)? })
    }

    pub fn kubeconfig(&self) -> Result<PathBuf> {
        let path = match (&self.kubeconfig, &self.dir, kubeconfig_variable()) {
            (Some(file), ..) => return Ok(file.clone()),
            (None, Some(dir), _) => Folder::at(dir)?.kubeconfig(),
            (None, None, Some(list)) => {
                let found = env::split_paths(&list).find(|file| file.exists());
                return found
                    .with_context(|| format!("KUBECONFIG names no file that exists: {}", list.display()));
            }
            _ => match Machine::installed_unless_local_cluster() {
                Some(machine) => machine.admin_kubeconfig(),
                None => Folder::at(DEFAULT_FOLDER.as_ref())?.kubeconfig(),
            },
        };
        ensure!(
            path.try_exists().unwrap_or(true),
            "there is no {}: start a cluster with `flyball up`, or name one with --dir or --kubeconfig",
            path.display()
        );
        Ok(path)
    }
}

fn kubeconfig_variable() -> Option<OsString> {
    env::var_os("KUBECONFIG").filter(|list| !list.is_empty())
}

/// The flags of every command that works on objects.
#[derive(clap::Args)]
#[command(next_help_heading = "Cluster")]
pub struct SessionArgs {
    /// The namespace [default: that of the kubeconfig]
    #[arg(short, long, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub namespace: Option<String>,

    #[command(flatten)]
    cluster: ClusterArgs,
}

impl SessionArgs {
    pub async fn open(&self) -> Result<Session> {
        let (config, client) = self.cluster.connect()?;
        let session = Session::open(client, self.namespace.clone(), config.namespace.clone()).await;
        session.with_context(|| connection_error(&config))
    }
}

pub fn connection_error(config: &Kubeconfig) -> String {
    format!("cannot use the Flyball cluster at {} (`flyball up` starts a local one)", config.server)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_plugin_is_run_only_from_a_kubeconfig_that_was_named() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("kubeconfig");
        let text = "
current-context: a
contexts: [{name: a, context: {cluster: a, user: a}}]
clusters: [{name: a, cluster: {server: 'https://localhost:1', certificate-authority-data: Y2E=}}]
users: [{name: a, user: {exec: {apiVersion: client.authentication.k8s.io/v1, command: 'false'}}}]";
        fs::write(&path, text).unwrap();
        assert!(ClusterArgs { kubeconfig: None, dir: Some(folder.path().into()) }.load(&path).is_ok());
        let refusal = ClusterArgs { kubeconfig: Some(path.clone()), dir: None }.load(&path).err().unwrap();
        assert!(refusal.to_string().contains("it ended with"), "{refusal}");
    }
}
