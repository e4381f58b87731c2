//! Loads a backup into a state folder, and leaves that for the next `up`.

use anyhow::{Result, ensure};
use clap::ValueEnum;

use super::{
    Folder, Process, Role, apiserver, arguments,
    network::Network,
    settings::{Overrides, Runtime},
    startup::Startup,
    unless_interrupted,
};
use crate::{backup::BackupFile, terminal};

pub async fn restore(folder: &Folder, mut overrides: Overrides, backup: &BackupFile) -> Result<()> {
    super::programs::close_inherited_descriptors_on_exec()?;
    folder.create()?;
    let _lock = folder.lock()?;
    for daemon in folder.daemons()?.into_iter().filter(|daemon| daemon.role != Role::Etcd) {
        let runs = Process::find(folder, daemon).await?.is_some();
        ensure!(
            !runs,
            "a cluster is running in {folder}; stop it with `flyball down`, or choose another --dir"
        );
    }

    let (range, nodes) = (&backup.summary.service_range, backup.summary.nodes.try_into().unwrap_or(u16::MAX));
    let (saved, network) = (folder.settings()?, Network::with_services(range));
    overrides.nodes.get_or_insert(nodes);
    if saved.is_none() {
        let as_before = backup.summary.runtime.as_ref().and_then(|name| Runtime::from_str(name, false).ok());
        overrides.runtime = overrides.runtime.or(as_before);
    }
    let mut settings = overrides.resolve(saved.as_ref())?;
    settings.network = network.unwrap_or(settings.network);
    if saved.is_none() {
        folder.save_settings(&settings)?;
    }

    let startup = Startup::new(folder, &settings);
    let load = async {
        let place = [startup.ensure_store().await?, arguments!["--pki-dir", folder.pki()]];
        apiserver([backup.arguments.clone(), place.concat()].concat(), []).await
    };
    let outcome = unless_interrupted(load).await;
    startup.stop_started().await;
    outcome?;
    if settings.runtime == Runtime::Process && network.is_none() {
        terminal::warn(format_args!("the Services keep addresses in {range}, which pods here cannot reach"));
    }
    folder.save_settings(&settings)
}
