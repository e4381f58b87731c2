//! `flyball up` and `flyball down`: a cluster on this machine, as background processes.
//!
//! All that the launcher knows is in the state folder, and only one launcher works on a folder at a
//! time. An `up` that fails or is interrupted stops the daemons that it started, and touches no data.

mod containerd;
mod daemon;
mod etcd;
mod folder;
mod network;
mod nodes;
mod process;
mod programs;
mod restore;
mod settings;
mod startup;

use std::{path::PathBuf, time::Instant};

use anyhow::{Context, Result, anyhow};
use futures::future::join_all;
use itertools::Itertools;
use tokio::signal::unix::{SignalKind, signal};

pub(crate) use self::programs::arguments;
pub use self::{
    containerd::Load,
    daemon::Role,
    folder::Folder,
    process::Process,
    programs::{apiserver, run},
    restore::restore,
    settings::Overrides,
};
use self::{daemon::Daemon, settings::Runtime, startup::Startup};
use crate::terminal;

pub const DEFAULT_FOLDER: &str = ".flyball";

#[derive(clap::Args)]
#[command(after_help = "The folder remembers these settings for the next `up`.")]
pub struct Up {
    /// The state folder, which holds the kubeconfig, the data and the logs
    #[arg(long, default_value = DEFAULT_FOLDER)]
    dir: PathBuf,

    #[command(flatten)]
    overrides: Overrides,
}

impl Up {
    pub async fn run(self) -> Result<()> {
        let began = Instant::now();
        programs::close_inherited_descriptors_on_exec().context("cannot read /proc")?;
        let folder = Folder::at(&self.dir)?;
        folder.create()?;
        let _lock = folder.lock()?;
        let saved = folder.settings()?;
        let mut settings = self.overrides.resolve(saved.as_ref())?;
        if settings.runtime == Runtime::Cri {
            containerd::check_machine()?;
        }
        let may_move = saved.is_none() && settings.runtime == Runtime::Process;
        let network_lock = may_move.then(|| settings.network.lock_first_free()).flatten();

        let startup = Startup::new(&folder, &settings);
        let server = match unless_interrupted(startup.run(saved, network_lock)).await {
            Ok(server) => server,
            Err(error) => {
                startup.stop_started().await;
                return Err(error);
            }
        };
        match startup.started().as_slice() {
            [] => terminal::say("Every daemon is already running.")?,
            started => {
                let names = started.iter().join(", ");
                terminal::say(format_args!("Started {names} in {} ms.", began.elapsed().as_millis()))?;
            }
        }
        terminal::say(format_args!(
            "Flyball is up at {server}; its kubeconfig is {}",
            folder.kubeconfig().display()
        ))
    }
}

#[derive(clap::Args)]
pub struct Down {
    /// The state folder
    #[arg(long, default_value = DEFAULT_FOLDER)]
    dir: PathBuf,
}

impl Down {
    pub async fn run(self) -> Result<()> {
        let folder = Folder::at(&self.dir)?;
        if !folder.holds_a_cluster()? {
            return terminal::say(format_args!("There is no cluster in {folder}."));
        }
        let _lock = folder.lock()?;
        // The servers go last, so that the other daemons can release their Leases. A step that fails does
        // not keep the later ones from being tried.
        let (servers, clients): (Vec<_>, Vec<_>) = folder.daemons()?.into_iter().partition(Daemon::is_server);
        let clients = stop_all(&folder, clients).await;
        let pods = containerd::with_containerd(&folder, nodes::stop_pods(&folder, 0)).await;
        let (members, servers): (Vec<_>, Vec<_>) = servers.into_iter().partition(|it| it.role == Role::Etcd);
        let mut servers = stop_all(&folder, servers).await;
        // One by one: etcd's leader waits to transfer leadership, which fails while the others are stopping too.
        for member in members {
            servers = servers.and(stop_all(&folder, [member]).await);
        }
        clients.and(pods).and(servers)?;
        terminal::say(format_args!("Flyball is down; its data stays in {folder}"))
    }
}

/// Fails on SIGINT or SIGTERM, so that the caller can clean up.
pub async fn unless_interrupted<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    tokio::select! {
        outcome = work => outcome,
        _ = interrupt.recv() => Err(anyhow!("interrupted")),
        _ = terminate.recv() => Err(anyhow!("interrupted")),
    }
}

/// Stops those of `daemons` that run, side by side, and removes their pid files.
async fn stop_all(folder: &Folder, daemons: impl IntoIterator<Item = Daemon>) -> Result<()> {
    let stop = async |daemon| {
        if let Some(process) = Process::find(folder, daemon).await? {
            process.stop().await?;
        }
        folder.remove_pid_file(daemon)
    };
    join_all(daemons.into_iter().map(stop)).await.into_iter().collect()
}
