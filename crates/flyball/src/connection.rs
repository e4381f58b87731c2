//! The flags that say which cluster a command talks to.

use std::{env, path::PathBuf};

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
        let config = Kubeconfig::load_and_sign_in(&self.kubeconfig()?)?;
        let client = Client::new(&config)?;
        Ok((config, client))
    }

    pub fn kubeconfig(&self) -> Result<PathBuf> {
        let path = match (&self.kubeconfig, &self.dir, env::var_os("KUBECONFIG")) {
            (Some(file), ..) => return Ok(file.clone()),
            (None, Some(dir), _) => Folder::at(dir)?.kubeconfig(),
            (None, None, Some(list)) if !list.is_empty() => {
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
